"""Train a model and store it as a new version that inherits from the live one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.column_names import normalize_name
from rulewood.core.learner import get_learner_class
from rulewood.core.schema import Schema
from rulewood.core.tracing import Step
from rulewood.data.sources import DataSource
from rulewood.derivation.parser import format_step
from rulewood.errors import OptionError, format_suggestion
from rulewood.model import Model
from rulewood.options import build_options, get_option_names, to_repeated_values
from rulewood.policy.lint import lint_policy
from rulewood.training.inheritance import PolicyOptions
from rulewood.training.inherited_options import (
    INHERITED_COLUMN_OPTIONS,
    SCALE_OPTIONS,
    find_inherited_options,
    format_options,
    get_scale_options,
)
from rulewood.training.pipeline import train_successor
from rulewood_store.errors import NotFoundError
from rulewood_store.operations.notices import add_error_notes, ignore_policy_warnings
from rulewood_store.references import check_name
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store

_INHERITED_OPTIONS = (*INHERITED_COLUMN_OPTIONS, *SCALE_OPTIONS)


@dataclass(frozen=True)
class TrainingResult:
    """A newly trained version."""

    version: Version
    model: Model
    trace: list[Step]
    """The candidate splits at each node. Empty unless `trace=True`."""
    notices: list[str]
    """The settings that were inherited from the live version."""
    policy_warnings: list[str]


def train_version(
    store: Store,
    data: DataSource,
    *,
    target: str,
    name: str,
    algorithm: str = "tree",
    trace: bool = False,
    promote: bool = False,
    force: bool = False,
    reason: str = "",
    no_inherit: str | Sequence[str] = (),
    **options: object,
) -> TrainingResult:
    """Train a model and store it as the next version of `name`.

    The version inherits the live version's policy, reason texts, protected columns, positive class and point
    scale, and its column types, missing-value markers, special codes, ignored columns, derived features and
    monotonic constraints. An option overrides what it inherits for the columns that it names. From a flow, it
    inherits only the protected columns.

    Args:
        store: The model store.
        data: The training table: a path, a SQL URL or a data frame.
        target: The column to predict.
        name: The model name.
        algorithm: The learning algorithm.
        trace: Whether to record the candidate splits of id3, c45, cart or prism.
        promote: Whether to make the version live. A model's first version always is.
        force: Whether to promote despite a breaking change to the inputs or outputs.
        reason: The reason for the promotion, for the alias history.
        no_inherit: The names of options not to inherit, such as "ignore" or "base_score".
        **options: The options of `rulewood.train`.

    Returns:
        The stored version and its model.

    Raises:
        OptionError: If an option is unknown or invalid, or an inherited `monotone` constraint cannot be kept.
        IncompatibleError: If the promotion needs `force`. The version is still stored.
    """
    check_name(name)  # Validate the name and the policy options before the slow step.
    build_options(PolicyOptions, options)
    excluded_names = _parse_excluded_options(no_inherit)
    if to_repeated_values(options.get("monotone") or ()) == ["none"]:
        options["monotone"], excluded_names = None, [*excluded_names, "monotone"]
    notices = []
    if live_model := _load_live_model(store, name):
        inherited = _select_inherited_options(live_model, options, target, algorithm, excluded_names)
        options |= _inherit_schema_options(live_model.schema, options, target)
        if "monotone" in inherited:
            _validate_constraints(inherited["monotone"], live_model.schema, options, target, algorithm)
        options |= _merge_inherited_options(inherited, options)
        notices = [_format_inheritance_notice(inherited)] if inherited else []
        if live_model.is_flow:
            notices.append(
                f"The live version of {name!r} is a flow, so this version inherits only its protected "
                "columns. To run the model in that flow, train it under another name, for a MODEL line."
            )
    steps: list[Step] = []
    resolve_model = store.create_model_resolver(live_model)
    with add_error_notes((), notices):
        with ignore_policy_warnings():
            model = train_successor(
                live_model, data, target, algorithm, steps.append if trace else None, options, resolve_model
            )
        version = store.publish(name, model, promote=promote, force=force, reason=reason, inherit=False)
    return TrainingResult(
        version, model, steps, notices + resolve_model.warnings, lint_policy(model.policy, model)
    )


def _parse_excluded_options(no_inherit: str | Sequence[str]) -> list[str]:
    """Return the option names in `no_inherit`. Raise OptionError for one that is never inherited."""
    names = [name.lstrip("-").replace("-", "_") for name in to_repeated_values(no_inherit)]
    for name in names:
        if name not in _INHERITED_OPTIONS:
            raise OptionError(
                f"`no_inherit` cannot be {name!r}. {format_suggestion(name, _INHERITED_OPTIONS)}"
            )
    return names


def _load_live_model(store: Store, name: str) -> Model | None:
    """Load the live version of `name`, or return None if there is none."""
    try:
        return store.load(name)
    except NotFoundError:
        return None


def _select_inherited_options(
    live_model: Model, options: Mapping[str, object], target: str, algorithm: str, excluded_names: list[str]
) -> dict[str, Any]:
    """Return the result of `find_inherited_options` for `live_model`, without `excluded_names`."""
    live_options = {**live_model.provenance.options, **get_scale_options(live_model)}
    if live_model.derivation:  # An imported version has no training options.
        live_options["derive"] = list(map(format_step, live_model.derivation.steps))
    inherited = find_inherited_options(live_options, options, target, algorithm)
    return {name: value for name, value in inherited.items() if name not in excluded_names}


def _inherit_schema_options(
    live_schema: Schema, options: Mapping[str, object], target: str
) -> dict[str, object]:
    """Return the options that keep the protected columns and the positive class of `live_schema`."""
    unprotected_keys = set(map(normalize_name, to_repeated_values(options.get("unprotect") or ())))
    inherited: dict[str, object] = {
        "protected_if_present": [
            feature.name
            for feature in live_schema.protected
            if normalize_name(feature.name) not in unprotected_keys
        ]
    }
    if _get_positive_class(options) is None and _has_target(live_schema, target):
        inherited["favorable" if live_schema.favorable else "positive"] = live_schema.positive
    return inherited


def _validate_constraints(
    constraints: list[str], live_schema: Schema, options: Mapping[str, object], target: str, algorithm: str
) -> None:
    """Raise OptionError if the new version cannot enforce the inherited monotonic `constraints`.

    A constraint's direction refers to the probability of the positive class.
    """
    positive, live_class = (
        _get_positive_class(options),
        live_schema.positive or infer_adverse_class(live_schema),
    )
    if "monotone" not in get_option_names(get_learner_class(algorithm)):
        cause = f"{algorithm} does not support monotonic constraints"
    elif not _has_target(live_schema, target):
        cause = f"the target changes from {live_schema.target.name!r} to {target!r}"
    elif positive is not None and normalize_name(str(positive)) != normalize_name(live_class or ""):
        cause = f"the positive class changes from {live_class!r} to {positive!r}"
    else:
        return
    raise OptionError(
        f"The live version has {format_options({'monotone': constraints})}, which this version cannot keep: "
        f"{cause}. To drop the inherited constraints, give `no_inherit='monotone'`."
    )


def _merge_inherited_options(
    inherited: Mapping[str, Any], options: Mapping[str, object]
) -> dict[str, object]:
    """Append the explicit entries to each `inherited` column option, and add `inherited_entries`."""
    merged, inherited_entries = dict(inherited), []
    for name in (name for name in inherited if name in INHERITED_COLUMN_OPTIONS):
        inherited_entries += inherited[name]
        if (explicit_value := options.get(name)) is not None:
            merged[name] = inherited[name] + to_repeated_values(explicit_value, name)
    return merged | {"inherited_entries": inherited_entries}


def _format_inheritance_notice(inherited: Mapping[str, object]) -> str:
    """Format the notice that lists the non-empty `inherited` options."""
    return (
        f"Keeping the live version's {format_options(inherited)}. "
        f"To drop an option, name it, as in `no_inherit={next(iter(inherited))!r}`."
    )


def _get_positive_class(options: Mapping[str, object]) -> object:
    """Return the value of `positive` or `favorable`, or None if neither is set."""
    return options.get("favorable") if options.get("positive") is None else options["positive"]


def _has_target(schema: Schema, target: str) -> bool:
    """Return whether `target` names the target of `schema`."""
    return normalize_name(schema.target.name) == normalize_name(target)
