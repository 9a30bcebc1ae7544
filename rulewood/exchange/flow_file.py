"""Import of a flow's text as a model."""

from collections.abc import Mapping
from dataclasses import replace

from rulewood.core.schema import Schema
from rulewood.errors import ModelError, format_suggestion
from rulewood.flows.language.parser import parse_policy
from rulewood.flows.language.step_parser import ModelResolver
from rulewood.flows.predictor import FLOW_ALGORITHM, FLOW_TARGET, FlowBody
from rulewood.model import Model, Provenance
from rulewood.policy.definition import PinnedModel


def from_flow(text: str, models: Mapping[str, Model] | ModelResolver | None = None) -> Model:
    """Parse a flow.

    Args:
        text: The flow's source, which starts with FLOW.
        models: The models that its MODEL statements name, by reference. A store gives a function instead,
            which also pins each to a version and its digest.

    Returns:
        A model whose `policy` is the flow. It protects every column that one of its models protects.

    Raises:
        RuleTextError: If `text` is invalid, or names an unknown model.
    """

    def resolve_model(reference: str) -> PinnedModel:
        if callable(models):
            return models(reference)
        if not models or reference not in models:
            raise ModelError(f"There is no model {reference!r}. {format_suggestion(reference, models or ())}")
        return PinnedModel(reference, "", models[reference])

    model = Model(Schema((), FLOW_TARGET), FlowBody(), Provenance(FLOW_ALGORITHM))
    policy = parse_policy(text, model, resolve_model)
    protected = {
        feature.name: feature for step in policy.model_steps for feature in step.pinned.model.schema.protected
    }
    return replace(model, schema=Schema((), FLOW_TARGET, protected=tuple(protected.values())), policy=policy)
