"""Export of a rule set model as a rule file that can be imported without loss."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from rulewood.core.schema import Feature
from rulewood.core.values import format_exact_number
from rulewood.derivation.parser import format_step
from rulewood.model import Model
from rulewood.rules.language.formatting import format_rules, quote_name, quote_value


class ParentVersion(NamedTuple):
    """The stored version that a rule file was exported from."""

    version: str
    digest: str


def to_rules(model: Model, parent: ParentVersion | None = None) -> str:
    """Export a model's schema, rules and policy as a rule file.

    Args:
        model: A rule set model.
        parent: The stored version of `model`, to write in the PARENT statement.

    Returns:
        The text of the file.

    Raises:
        ModelError: If the model is not a rule set.
    """
    rule_set, schema = model.require_rule_set("Rule file export"), model.schema
    settings = {"counts": rule_set.class_totals}
    header = [f"RULES {rule_set.hit_policy}{_format_settings(settings)}"]
    if parent:
        header.append(f"PARENT {quote_value(parent.version)} {parent.digest}")
    header += _iter_declaration_lines(
        "TARGET",
        schema.target,
        **{"favorable" if schema.is_positive_favorable else "positive": schema.positive},
    )
    if scale := rule_set.scale:
        scale_settings = {
            "base_score": scale.base_score,
            "base_odds": scale.base_odds,
            "points_to_double": scale.points_to_double,
            "adverse": scale.adverse,
        }
        header.append(f"SCALE{_format_settings(scale_settings)}")
    fields = [line for feature in schema.features for line in _iter_declaration_lines("FIELD", feature)]
    fields += [line for feature in schema.protected for line in _iter_declaration_lines("PROTECTED", feature)]
    derived_lines: list[str] = []
    if derivation := model.derivation:
        derived_lines += (
            line for field in derivation.fields for line in _iter_declaration_lines("SOURCE", field)
        )
        derived_lines += (f"LET {format_step(step)}" for step in derivation.steps)
    rules = [
        text + _format_settings({"id": rule.id, "probabilities": rule.probabilities, "counts": rule.counts})
        for rule, text in zip(rule_set.rules, format_rules(rule_set.rules, schema), strict=True)
    ]
    lines = model.policy.source.removeprefix("\ufeff").removesuffix("\n").split("\n") if model.policy else []
    policy = [f"POLICY {line}" for line in lines]
    return (
        "\n\n".join(
            "\n".join(section) for section in (header, fields, derived_lines, rules, policy) if section
        )
        + "\n"
    )


def _iter_declaration_lines(keyword: str, feature: Feature, **extra_settings: object) -> Iterator[str]:
    """Yield the statement that declares `feature`, followed by its SPELLING statements."""
    name, notation = quote_name(feature.name), feature.notation
    category_list = f" {_format_value_list(feature.categories)}" if feature.categories else ""
    settings = {"missing": feature.missing_markers, "special": feature.special_codes, **extra_settings}
    settings |= {
        "range": feature.training_range,
        "notation": notation and ("percent" if notation.is_percent else "plain"),
        "decimal_comma": notation and notation.decimal_comma,
        "currency": notation and notation.currency,
        "boolean": feature.is_boolean,
        "fold_quotes": feature.fold_quotes,
        "keep_case": feature.keep_case,
        "refuse_unseen": feature.refuse_unseen,
        "had_missing": feature.had_missing,
        "open_ended": feature.open_ended,
    }
    if domain := feature.domain:
        settings |= {
            "data_type": domain.data_type,
            "valid": sum(domain.valid_intervals, ()),
            "invalid": domain.invalid_categories,
            "invalid_as_missing": domain.invalid_as_missing,
            "refuse_missing": domain.refuse_missing,
        }
    yield f"{keyword} {name} {feature.kind}{category_list}{_format_settings(settings)}"
    for category, variants in feature.spellings.items():
        yield f"SPELLING {name} {quote_value(category)} {_format_value_list(variants)}"


def _format_settings(settings: Mapping[str, object]) -> str:
    """Format a WITH clause, omitting settings that are None, False or empty."""
    items = [
        name
        if value is True
        else f"{name} = {_format_value_list(value) if isinstance(value, tuple) else _format_value(value)}"
        for name, value in settings.items()
        if value is not None and value is not False and value != ()
    ]
    return f" WITH {', '.join(items)}" if items else ""


def _format_value_list(values: Iterable[object]) -> str:
    """Format `values` as a comma-separated list in braces."""
    return f"{{{', '.join(map(_format_value, values))}}}"


def _format_value(value: object) -> str:
    """Format a number exactly, or a string with quotes if it needs them."""
    return format_exact_number(value) if isinstance(value, int | float) else quote_value(str(value))
