"""The safeguards that depend on data stored with a version, which an older or imported version can lack."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rulewood.audit.findings import Finding
from rulewood.core.schema import Feature
from rulewood.errors import format_list
from rulewood.model import Model

SAFEGUARDS_CHECK_NAME = "safeguards"


class Safeguard(NamedTuple):
    """One safeguard, and how to detect that a model lacks it."""

    description: str
    """Completes "This version lacks". `{}` is replaced by the affected fields."""
    list_affected_fields: Callable[[Model], list[str]]
    """Returns the names of the fields for which the model lacks the safeguard."""
    remedy: str = ""
    """An alternative to retraining. Completes "train it again, or"."""
    remedy_requires_rules: bool = True
    renewal: str = "train it again"


def _list_trained_inputs(model: Model, predicate: Callable[[Feature], bool]) -> list[str]:
    """List the inputs that are columns of the training data and satisfy `predicate`, by name.

    A field that only derived features read is not checked itself: they are.
    """
    names, excluded_names = (
        {feature.name for feature in model.input_features},
        model.provenance.data.get("left_out", ()),
    )
    features = {feature.name: feature for feature in model.inputs if feature.name in excluded_names}
    features |= {feature.name: feature for feature in (*model.schema.features, *model.schema.protected)}
    return [name for name, feature in features.items() if name in names and predicate(feature)]


def _list_inputs_without_domain(model: Model) -> list[str]:
    """List the inputs without a value domain, if `model` was imported from another producer's PMML."""
    # The import of a Rulewood export does not record the `model` element, and its features have no domains.
    if model.provenance.algorithm != "pmml" or "model" not in model.provenance.options:
        return []
    return [feature.name for feature in model.body.get_input_features(model.schema) if not feature.domain]


_IMPORT_WITH_DATA = "export it as a rule file and import that with `data`, which keeps its rules"
SAFEGUARDS = (
    Safeguard(
        "the training range of {}, so an extreme number is not flagged and can be approved",
        partial(_list_trained_inputs, predicate=lambda field: field.is_numeric and not field.training_range),
        _IMPORT_WITH_DATA,
    ),
    Safeguard(
        "the number notation of {}, so a percentage or a currency in another notation is not rejected",
        partial(_list_trained_inputs, predicate=lambda field: field.is_numeric and not field.notation),
        _IMPORT_WITH_DATA,
    ),
    Safeguard(
        "the boolean type of {}, so 1 and 0 do not match true and false",
        partial(_list_trained_inputs, predicate=lambda field: field.mark_boolean() != field),
    ),
    Safeguard(
        "quote normalization for {}, so a typographic apostrophe does not match an ASCII one",
        partial(_list_trained_inputs, predicate=lambda field: field.mark_quotes() != field),
    ),
    Safeguard(
        "value-specific reasons for {}, so a reason's text can be false and a decline can have no reason",
        lambda model: (
            [field.name for field in model.inputs]
            if model.policy and not model.policy.has_specific_reasons
            else []
        ),
        "attach its policy again, which keeps its predictions",
        remedy_requires_rules=False,
    ),
    Safeguard(
        "the value domain of {}, so a value that the PMML file declares invalid is scored",
        _list_inputs_without_domain,
        renewal="import the PMML file again",
    ),
)


def find_missing_safeguards(model: Model) -> Iterator[Finding]:
    """Yield a finding, with the remedy, for each of `SAFEGUARDS` that `model` lacks."""
    for description, list_affected_fields, remedy, requires_rules, renewal in SAFEGUARDS:
        if names := list_affected_fields(model):
            alternative = f", or {remedy}" if remedy and (model.rule_set or not requires_rules) else ""
            yield Finding(
                f"This version lacks {description.format(format_list(names))}. "
                f"To renew it, {renewal}{alternative}."
            )
