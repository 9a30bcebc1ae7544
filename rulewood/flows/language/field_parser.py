"""Parsing of FIELD statements, and the fields that a flow or a policy can read."""

import math
from collections.abc import Sequence, Set
from dataclasses import replace

from rulewood.core import values
from rulewood.core.dates import parse_day_number
from rulewood.core.schema import Feature, FeatureKind, create_boolean_feature
from rulewood.flows.conversions import create_text_field
from rulewood.policy.definition import (
    FlowModel,
    ModelStep,
    create_range_only_field,
    list_range_checked_sources,
)
from rulewood.rules.language.binding import ConditionBinder
from rulewood.rules.language.syntax import (
    SyntaxNode,
    create_syntax_error,
    get_child_nodes,
    get_child_tokens,
    get_token_text,
    parse_number_token,
)

_CATEGORICAL_KINDS = (FeatureKind.CATEGORY, FeatureKind.ORDERED, FeatureKind.BOOLEAN, FeatureKind.TEXT)


def create_field_binder(
    declarations: Sequence[SyntaxNode],
    model: FlowModel,
    model_steps: Sequence[ModelStep],
    step_names: set[str],
) -> tuple[ConditionBinder, list[str]]:
    """Create a binder for every field that can be read, and list the names that are declared.

    The fields are the inputs of `model_steps` that no step computes, the columns of `model`, and the FIELD
    `declarations`, of which each overrides those before it.
    """
    features = {
        # Each model checks its own ranges and categories, and only where it runs.
        feature.name: replace(
            feature, training_range=None, open_ended=not feature.is_numeric, refuse_unseen=False
        )
        if feature.kind is not FeatureKind.BOOLEAN
        else feature
        for step in reversed(model_steps)
        for feature in step.pinned.model.inputs
        if step_names.isdisjoint((feature.name, feature.name.partition(".")[0]))
    }
    source_fields = (*model.derivation.fields, *model.derived_features) if model.derivation else ()
    features |= {
        feature.name: feature for feature in (*source_fields, *model.schema.features, *model.schema.protected)
    }
    closed_fields, declared_names = [], dict[str, None]()
    for declaration in declarations:
        feature, (name, kind) = _parse_declaration(declaration), get_child_tokens(declaration)
        if feature.name in declared_names:
            raise create_syntax_error(name, f"{feature.name!r} is declared twice")
        declared_names[feature.name] = None
        if (model_feature := features.get(feature.name)) is not None:
            if not _are_compatible(feature, model_feature):
                raise create_syntax_error(kind, f"the model reads {feature.name!r} as a {model_feature.kind}")
            if feature.kind in (FeatureKind.NUMBER, FeatureKind.CATEGORY, FeatureKind.ORDERED):
                feature = replace(
                    feature,
                    keep_case=model_feature.keep_case,
                    notation=model_feature.notation,
                    is_boolean=model_feature.is_boolean,
                    missing_markers=model_feature.missing_markers,
                )
        features[feature.name] = feature
        closed_fields += [feature.name] * bool(feature.categories)
    return ConditionBinder(features.values(), closed_fields), list(declared_names)


def complete_field(field: Feature, model: FlowModel) -> Feature:
    """Give `field` the range and special codes of its column in `model`, and mark its spellings."""
    if field.kind in (FeatureKind.DATE, FeatureKind.BOOLEAN, FeatureKind.TEXT):
        return field
    field = (field if field.name in model.schema else field.mark_boolean()).mark_quotes()
    source_fields = model.derivation.fields if model.derivation else ()
    for feature in (*model.schema.features, *model.schema.protected, *source_fields):
        if feature.name == field.name and feature.training_range and field.is_numeric:
            return replace(field, training_range=feature.training_range, special_codes=feature.special_codes)
    return field


def list_range_only_fields(
    model: FlowModel, field_names: Set[str], model_steps: Sequence[ModelStep]
) -> list[Feature]:
    """List a field for each numeric source of a derived feature in use, unless it is already an input.

    Args:
        model: The model whose derivation is read.
        field_names: The fields that its policy declares or reads.
        model_steps: The policy's MODEL steps, which can read derived features too.
    """
    if model.derivation is None:
        return []
    input_names = {*model.body.feature_names, *field_names}
    step_input_names = {feature.name for step in model_steps for feature in step.pinned.model.inputs}
    input_names |= step_input_names.intersection(step.name for step in model.derivation.steps)
    return list(map(create_range_only_field, list_range_checked_sources(model.derivation, input_names)))


def _are_compatible(field: Feature, model_feature: Feature) -> bool:
    """Return whether one value can be valid for both a declared `field` and a model's feature."""
    if field.kind is FeatureKind.BOOLEAN and model_feature.is_boolean:
        return True
    return field.kind is model_feature.kind or {field.kind, model_feature.kind} <= {*_CATEGORICAL_KINDS}


def _parse_declaration(declaration: SyntaxNode) -> Feature:
    """Parse and validate one FIELD statement."""
    name_token, kind_token = get_child_tokens(declaration)
    name, kind_name = get_token_text(name_token), get_token_text(kind_token).lower()
    if kind_name not in list(FeatureKind):
        raise create_syntax_error(
            kind_token,
            f"a field is a number, a category, ordered, a date, a boolean or text, not {kind_name!r}",
        )
    kind, children = FeatureKind(kind_name), {str(node.data): node for node in get_child_nodes(declaration)}
    tokens = get_child_tokens(children["words"]) if "words" in children else []
    categories = tuple(values.format_category(get_token_text(token)) for token in tokens)
    if len(set(map(values.normalize_category, categories))) < len(categories):
        raise create_syntax_error(declaration, "a value is listed twice")
    if bool(categories) != (kind is FeatureKind.ORDERED) and kind is not FeatureKind.CATEGORY:
        raise create_syntax_error(
            kind_token,
            "an ordered field lists its values, lowest first, a category can, and other types list none",
        )
    if "settings" in children and kind in _CATEGORICAL_KINDS:
        raise create_syntax_error(children["settings"], "only a number or a date has min and max")
    if kind is FeatureKind.BOOLEAN:
        return create_boolean_feature(name)
    if kind is FeatureKind.TEXT:
        return create_text_field(name)
    bounds = _parse_bounds(children["settings"], kind) if "settings" in children else None
    return Feature(name, kind, categories, open_ended=not categories, bounds=bounds)


def _parse_bounds(settings: SyntaxNode, kind: FeatureKind) -> tuple[float | None, float | None]:
    """Parse the `min` and `max` settings of a number or a date."""
    bounds: dict[str, float] = {}
    for setting in get_child_nodes(settings):
        name, *assignment = get_child_tokens(setting)
        if name.lower() not in {"min", "max"} - bounds.keys() or len(assignment) != 2 or assignment[0] != "=":
            raise create_syntax_error(setting, "a field's settings read like WITH min = 0, max = 100")
        if kind is FeatureKind.NUMBER:
            bound = parse_number_token(assignment[1])
        else:
            try:
                bound = parse_day_number(get_token_text(assignment[1]))
            except ValueError:
                bound = math.nan
        if bound != bound:
            raise create_syntax_error(assignment[1], "expected a date in the format YYYY-MM-DD")
        bounds[name.lower()] = bound
    if bounds.get("min", -math.inf) > bounds.get("max", math.inf):
        raise create_syntax_error(settings, "min is greater than max")
    return bounds.get("min"), bounds.get("max")
