"""Validation of a model loaded from a file. Kernels do no bounds checks and assume a learner's invariants."""

from collections.abc import Sequence
from dataclasses import replace

from rulewood.core.schema import Feature
from rulewood.core.validation import (
    is_distribution,
    is_finite,
    is_increasing,
    is_valid_encoding,
    require_valid,
    validate_features,
)
from rulewood.exchange.flow_file import from_flow
from rulewood.explain.background import BackgroundDistribution
from rulewood.flows.predictor import FLOW_TARGET
from rulewood.model import Model
from rulewood.policy.definition import Policy


def validate_model(model: Model) -> None:
    """Check the invariants of a model's predictor, background distribution, derivation and policy.

    The models that its MODEL steps run must already be valid.

    Raises:
        ModelError: If an invariant is violated. The message names the invalid part.
    """
    model.body.validate(model.schema)
    if model.background:
        _validate_background(model.background, model.body.get_input_features(model.schema))
    if model.derivation:
        validate_features(model.derivation.fields)
    if model.is_flow:
        has_only_policy = model.policy and not (model.schema.features or model.background or model.derivation)
        require_valid(
            has_only_policy and model.schema.target == FLOW_TARGET,
            "A flow has steps or rules, and no features or target",
        )
    if model.policy:
        _validate_policy(model, model.policy)
    model.scorer  # noqa: B018  Building a scorer checks the array shapes that its kernels need.
    model.record_encoder  # noqa: B018  Building the encoder checks the types of derived features.


def _validate_policy(model: Model, policy: Policy) -> None:
    """Raise ModelError unless `policy` is what its source text parses to, so that the text is truthful."""
    validate_features(policy.fields)
    if model.is_flow:
        reparsed = from_flow(policy.source, policy.get_pinned_model).policy
        require_valid(reparsed == policy, "The flow's fields, steps and rules are not those of its text")
        return
    reparsed = model.with_policy(policy.source).policy
    assert reparsed
    require_valid(
        (reparsed.rules, reparsed.bands) == (policy.rules, policy.bands),
        "The policy's rules and bands are not those of its text",
    )
    if policy.is_computed or reparsed.is_computed:
        # A column that was protected after parsing changes the other settings of its field.
        field_types = [
            {field.name: (field.kind, field.bounds) for field in item.fields} for item in (policy, reparsed)
        ]
        require_valid(
            replace(reparsed, fields=policy.fields) == policy and field_types[0] == field_types[1],
            "The policy's fields, steps and outputs are not those of its text",
        )


def _validate_background(background: BackgroundDistribution, inputs: Sequence[Feature]) -> None:
    """Raise ModelError unless every input has a valid marginal and every histogram is well formed."""
    for feature in inputs:
        marginal = background.marginals.get(feature.name)
        require_valid(
            marginal is not None
            and len(marginal.values) == len(marginal.fractions)
            and is_finite(marginal.values)
            and is_valid_encoding(feature, marginal.values)
            and is_distribution([*marginal.fractions, marginal.missing_fraction]),
            f"The background of {feature.name!r} does not fit it",
        )
    for name, histogram in [
        *background.histograms.items(),
        (background.score_column, background.score_histogram),
    ]:
        has_valid_bins = len(histogram.fractions) == len(histogram.cuts) + len(
            histogram.categories
        ) + 1 and is_increasing(histogram.cuts)
        require_valid(
            has_valid_bins and is_finite([*histogram.fractions, histogram.missing_fraction], 0),
            f"The histogram of {name!r} is malformed",
        )
