"""The observed outcome against which a model's or a flow's decisions are measured."""

from rulewood.audit.flows.probe import list_nested_models
from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.schema import Schema, create_boolean_feature
from rulewood.model import Model


def get_outcome_schema(model: Model) -> Schema:
    """Return the schema whose target is the outcome of the decisions of `model`.

    A flow has that of its models, if all those with an adverse class have the same target. Otherwise its
    outcome is the boolean `bad`.
    """
    if not model.is_flow:
        return model.schema
    schemas = {
        (item.schema.target.name, item.schema.labels, adverse_class): item.schema
        for item in list_nested_models(model)
        if item.schema.labels and (adverse_class := infer_adverse_class(item.schema)) is not None
    }
    return schemas.popitem()[1] if len(schemas) == 1 else Schema((), create_boolean_feature("bad"), "true")
