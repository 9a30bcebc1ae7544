"""JSON Schemas of a model version's records and answers."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec

from rulewood.core.dates import format_day_number
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.value_domain import INTEGER_RANGE
from rulewood.expressions.typed_values import ScalarType, Structure, Value, ValueList
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood_service.runtime.served_model import ServedModel

JsonSchema: TypeAlias = dict[str, Any]

STRING: JsonSchema = {"type": "string"}
_NUMBER: JsonSchema = {"type": "number"}
_SCALAR_SCHEMAS: dict[ScalarType, JsonSchema] = {
    ScalarType.NUMBER: {"type": ["number", "null"]},
    ScalarType.TEXT: {"type": ["string", "null"]},
    ScalarType.BOOLEAN: {"type": ["boolean", "null"]},
    ScalarType.DATE: {"type": ["string", "null"], "format": "date"},
    ScalarType.NULL: {"type": "null"},
}


def build_object_schema(properties: Mapping[str, JsonSchema], optional: Collection[str] = ()) -> JsonSchema:
    """Build the schema of an object that requires each of `properties` whose name is not in `optional`."""
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": dict(properties)} | ({"required": required} if required else {})


def build_array_schema(items: JsonSchema) -> JsonSchema:
    """Build the schema of an array of `items`."""
    return {"type": "array", "items": items}


def build_record_schema(served_model: ServedModel) -> JsonSchema:
    """Build the schema of the records that `served_model` accepts, with values in their canonical form."""
    features = {feature.name: feature for feature in served_model.model.inputs}
    return _build_fields_schema(features, served_model.optional_fields, served_model.has_dmn_nulls)


def _build_fields_schema(
    features: Mapping[str, Feature], optional_names: Collection[str], has_dmn_nulls: bool
) -> JsonSchema:
    """Build the schema of an object with `features`, which are keyed by their names within it.

    The fields with a common dotted prefix are either one nested object or flat keys.
    """
    groups: defaultdict[str, dict[str, Feature]] = defaultdict(dict)
    optional_keys = {name for name, feature in features.items() if feature.name in optional_names}
    ungrouped_keys = set(features)
    for name, feature in features.items():
        prefix, _, member = name.partition(".")
        if prefix and member and prefix not in features:
            groups[prefix][member] = feature
            ungrouped_keys.remove(name)
    properties = {name: _build_field_schema(feature) for name, feature in features.items()}
    constraints = []
    for prefix, members in groups.items():
        optional_members = {member.name for member in members.values()} if has_dmn_nulls else optional_names
        properties[prefix] = _build_fields_schema(members, optional_members, has_dmn_nulls)
        if not any(member.refuses_missing for member in members.values()):
            properties[prefix]["type"] = ["object", "null"]
        if keys := [key for member in members if (key := f"{prefix}.{member}") not in optional_keys]:
            flat_forms = [[f"{prefix}.{member}"] for member in members] if has_dmn_nulls else [keys]
            constraints.append({"anyOf": [{"required": names} for names in ([prefix], *flat_forms)]})
    schema = build_object_schema(properties, properties.keys() - (ungrouped_keys - optional_keys))
    return schema | ({"allOf": constraints} if constraints else {})


def _build_field_schema(feature: Feature) -> JsonSchema:
    """Build the schema of one field's value. Null is valid unless the model requires a value."""
    null_type = [] if feature.refuses_missing else ["null"]
    match feature.kind:
        case FeatureKind.NUMBER:
            return _build_number_schema(feature, null_type)
        case FeatureKind.DATE:
            bounds = zip(("formatMinimum", "formatMaximum"), feature.bounds or (), strict=False)
            limits = {keyword: format_day_number(bound) for keyword, bound in bounds if bound is not None}
            return {"type": ["string", *null_type], "format": "date", **limits}
        case FeatureKind.BOOLEAN:
            return {"type": ["boolean", *null_type]}
        case FeatureKind.TEXT:
            return {"type": ["string", *null_type]}
        case FeatureKind.CATEGORY | FeatureKind.ORDERED:
            return _build_category_schema(feature, null_type)


def _build_number_schema(feature: Feature, null_type: list[str]) -> JsonSchema:
    """Build the schema of a numeric field, with its declared bounds and the special codes outside them."""
    domain = None if feature.domain and feature.domain.invalid_as_missing else feature.domain
    is_integer = domain is not None and domain.data_type == "integer"
    types = ["integer" if is_integer else "number", *["boolean"] * feature.is_boolean, *null_type]
    intervals = (domain and domain.valid_intervals) or [INTEGER_RANGE if is_integer else feature.bounds or ()]
    alternatives: list[JsonSchema] = [
        {
            keyword: bound
            for keyword, bound in zip(("minimum", "maximum"), interval, strict=False)
            if bound is not None and abs(bound) < float("inf")
        }
        for interval in intervals
    ]
    if feature.bounds and feature.special_codes:
        alternatives.append({"enum": list(feature.special_codes)})
    return {"type": types} | (alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives})


def _build_category_schema(feature: Feature, null_type: list[str]) -> JsonSchema:
    """Build the schema of a category field: an enum, which is open unless unseen categories are errors."""
    if feature.refuse_unseen and not (feature.domain and feature.domain.invalid_as_missing):
        return {"enum": [*feature.categories, *_list_category_literals(feature), *[None] * len(null_type)]}
    any_value = {"type": ["string", "number", "boolean", *null_type]}
    if not feature.categories:
        return any_value
    return {"anyOf": [STRING | {"enum": list(feature.categories)}, any_value]}


def _list_category_literals(feature: Feature) -> list[bool | float]:
    """List the JSON numbers and booleans that are spellings of the categories of `feature`."""
    literals = []
    for code, category in enumerate(feature.categories):
        with suppress(ValueError, msgspec.DecodeError):
            literal: Any = msgspec.json.decode(category.lower(), type=bool | int | float)
            if feature.encode(literal) == code:
                literals.append(literal)
    return literals


def build_answer_schema(served_model: ServedModel | None) -> JsonSchema:
    """Build the schema of the answers of `served_model`, or of any model if it is None."""
    reason = {"code": STRING, "text": STRING, "feature": STRING, "contribution": _NUMBER}
    required = {
        "model": STRING,
        "version": {"type": "integer"},
        "rules": build_array_schema(build_object_schema({"id": {"type": "integer"}, "text": STRING})),
        "reasons": build_array_schema(build_object_schema(reason)),
        "warnings": build_array_schema(STRING),
    }
    optional: dict[str, JsonSchema] = {
        "prediction": STRING,
        "probabilities": {"type": "object", "additionalProperties": _NUMBER},
        "value": _SCALAR_SCHEMAS[ScalarType.NUMBER],
        "score": _SCALAR_SCHEMAS[ScalarType.NUMBER],
        "decision": STRING,
        "decided_by": STRING,
        "outputs": {"type": "object"},
        "suggested_change": {"type": "object", "additionalProperties": {"type": ["number", "string"]}},
        "decision_id": STRING | {"description": "Absent if the decision log is disabled."},
        "request_id": STRING | {"description": "Absent from the outcomes of a batch."},
    }
    if served_model:
        _specialize_answer_properties(optional, served_model)
    return build_object_schema(required | optional, optional)


def _specialize_answer_properties(properties: dict[str, JsonSchema], served_model: ServedModel) -> None:
    """Add the classes, decisions and outputs of `served_model`, and remove the properties that it lacks."""
    model = served_model.model
    if model.is_flow or not (labels := model.schema.labels):
        del properties["prediction"], properties["probabilities"]
    else:
        properties["prediction"] = STRING | {"enum": list(labels)}
        properties["probabilities"] = build_object_schema(dict.fromkeys(labels, _NUMBER))
    if model.is_flow or model.schema.labels:
        del properties["value"]
    if flow := model.compiled_flow:
        outputs = _build_output_schemas(flow)
        properties["outputs"] = build_object_schema(outputs, optional=outputs)
        if decisions := sorted({decision.decision for decision in model.scorer.policy_decisions}):
            properties["decision"] = STRING | {"enum": decisions}
    else:
        for name in ("decision", "decided_by", "outputs", "suggested_change"):
            del properties[name]


def _build_output_schemas(flow: CompiledFlow) -> dict[str, JsonSchema]:
    """Build the schema of each output that `flow` can set, by name."""
    if flow.policy.is_computed:
        return {name: _build_value_schema(value) for name, value in flow.outputs.items()}
    types: defaultdict[str, set[str]] = defaultdict(set)
    for decision in flow.decisions:
        for name, constant in decision.outputs:
            types[name].add("string" if isinstance(constant, str) else "number")
    return {name: {"type": sorted(type_names)} for name, type_names in types.items()}


def _build_value_schema(value: Value) -> JsonSchema:
    """Build the schema of a computed output, which can be null at any level."""
    if isinstance(value, Structure):
        members = {name: _build_value_schema(member) for name, member in value.members.items()}
        return {"type": ["object", "null"], "properties": members}
    if isinstance(value, ValueList):
        item_schemas = {repr(schema): schema for schema in map(_build_value_schema, value.items)}
        return {"type": ["array", "null"], "items": combine_schemas("anyOf", list(item_schemas.values()))}
    return _SCALAR_SCHEMAS[value.type]


def combine_schemas(keyword: str, schemas: list[JsonSchema]) -> JsonSchema:
    """Combine `schemas` with `keyword`, "anyOf" or "allOf", unless there are fewer than two."""
    return {keyword: schemas} if len(schemas) > 1 else schemas[0] if schemas else {}
