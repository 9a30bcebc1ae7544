"""Revise the policy of a stored version without retraining."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.column_names import ColumnResolver
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.inference.target import resolve_positive_class
from rulewood.errors import OptionError
from rulewood.exchange.flow_file import from_flow
from rulewood.model import Model
from rulewood.options import build_options, to_repeated_values, validate_option_names
from rulewood.policy.lint import lint_policy
from rulewood.policy.protected_columns import validate_inherited_protections, validate_model_steps
from rulewood.training.inheritance import PolicyOptions, add_protected_features, resolve_policy
from rulewood_store.operations.notices import ignore_policy_warnings
from rulewood_store.operations.versions import load_version
from rulewood_store.registry.resolver import StoreModelResolver
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class PolicyRevisionResult:
    """The revised version, or the existing one if no change was requested."""

    version: Version
    model: Model
    is_new_version: bool
    """Whether a new version was stored."""
    policy_warnings: list[str]
    pin_warnings: Sequence[str] = ()
    """The warnings about MODEL statements that do not refer to this store's versions."""


def revise_policy(
    store: Store,
    model: str,
    *,
    protected: str | Sequence[str] | None = None,
    positive: str | None = None,
    promote: bool = False,
    force: bool = False,
    reason: str = "",
    **options: object,
) -> PolicyRevisionResult:
    """Store a version's model with a changed policy as a new version. Store nothing if there is no change.

    Args:
        store: The model store.
        model: A reference to the version to revise.
        protected: Additional columns to protect.
        positive: The adverse class, for a version that was trained without one.
        promote: Whether to make the new version live.
        force: Whether to promote despite a breaking change to the inputs or outputs.
        reason: The reason for the promotion, for the alias history.
        **options: The fields of `PolicyOptions`, such as `policy`, `cutoff` and `unprotect`.

    Returns:
        The resulting version and its model.

    Raises:
        OptionError: If an option is unknown or invalid, or `positive` differs from the trained class.
        ModelError: If the model uses a protected column.
        IncompatibleError: If the promotion needs `force`. The version is still stored.
    """
    validate_option_names(options, [PolicyOptions])
    policy_options = build_options(PolicyOptions, options)
    version, current_model = load_version(store, model)
    if policy_options == PolicyOptions() and not protected and not positive:
        return PolicyRevisionResult(
            version, current_model, False, lint_policy(current_model.policy, current_model)
        )

    resolve_model = store.create_model_resolver(current_model)
    protected_features = [_find_column(current_model, name) for name in to_repeated_values(protected or ())]
    if current_model.is_flow:
        with ignore_policy_warnings():
            revised_model = _revise_flow(current_model, policy_options, positive, resolve_model)
        validate_model_steps(revised_model, (feature.name for feature in protected_features))
    else:
        revised_model = (
            _set_positive_class(current_model, positive) if positive else current_model
        ).with_policy(None)
    revised_model = add_protected_features(revised_model, protected_features)
    if live_model := store.load_predecessor(version.name):  # An older version may protect fewer columns.
        revised_model = add_protected_features(revised_model, live_model.schema.protected)
    with ignore_policy_warnings():
        revised_model = resolve_policy(revised_model, current_model, policy_options, resolve_model)
    if not revised_model.is_flow:  # A flow records no parent, so that its text reproduces its digest.
        revised_model = version.set_as_parent_of(revised_model)
    elif live_model:
        validate_inherited_protections(revised_model, live_model)
    version = store.publish(
        version.name, revised_model, promote=promote, force=force, reason=reason, inherit=False
    )
    return PolicyRevisionResult(
        version,
        revised_model,
        True,
        lint_policy(revised_model.policy, revised_model),
        resolve_model.warnings,
    )


def _revise_flow(
    flow: Model, options: PolicyOptions, positive: str | None, resolve_model: StoreModelResolver
) -> Model:
    """Return the flow in the file `options.policy`, or else `flow`. Reject the options of a trained model."""
    if positive or options != PolicyOptions(policy=options.policy, unprotect=options.unprotect):
        raise OptionError(
            "A flow has no implicit model, so only `policy`, `protected` and `unprotect` apply to it. "
            "To change its rules or reasons, edit its text and give that as `policy`."
        )
    if (text := options.read_policy_text()) is None:
        return flow
    return from_flow(resolve_model.extract_pin_comments(text), resolve_model)


def _set_positive_class(model: Model, label: str) -> Model:
    """Return a copy of `model` with `label` as its positive class, which must not contradict training."""
    positive, trained_class = (
        resolve_positive_class(model.schema.target, label),
        infer_adverse_class(model.schema),
    )
    if (favorable := model.schema.favorable) is not None:
        raise OptionError(
            f"`positive` cannot be {label!r}: this version was trained with {favorable!r} as the favorable "
            "class. Retrain the model to change it."
        )
    if trained_class not in (None, positive):
        raise OptionError(
            f"`positive` cannot be {label!r}: this version was trained with {trained_class!r} as the "
            "adverse class. Retrain the model to change it."
        )
    return replace(model, schema=replace(model.schema, positive=positive))


def _find_column(model: Model, name: str) -> Feature:
    """Find a training column or policy field by name. A misspelled name raises, as it protects nothing."""
    excluded_names = model.provenance.data.get("left_out", ())
    columns = {column: Feature(column, FeatureKind.CATEGORY, open_ended=True) for column in excluded_names}
    policy_fields = model.policy.fields if model.policy else ()
    pinned_models = [step.pinned.model for step in model.policy.model_steps] if model.policy else []
    pinned_features = (feature for pinned_model in pinned_models for feature in pinned_model.schema.features)
    source_fields = model.derivation.fields if model.derivation else ()
    features = (
        *pinned_features,
        *source_fields,
        *model.inputs,
        *policy_fields,
        *model.schema.features,
        *model.schema.protected,
    )
    columns |= {feature.name: feature for feature in features}
    (resolved_name,) = ColumnResolver(list(columns)).resolve_columns([name])
    return columns[resolved_name]
