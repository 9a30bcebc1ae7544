"""The decisions that a policy can make, and the text that says what made each."""

from collections.abc import Sequence

from rulewood.core.result import PolicyDecision, Reason
from rulewood.core.schema import Feature, FeatureKind
from rulewood.policy.definition import Policy, PolicyClause
from rulewood.policy.fallback import list_fallback_decisions
from rulewood.policy.steps import ValueStep
from rulewood.rules.conditions import Condition
from rulewood.rules.language.formatting import format_condition, quote_name

POLICY_REASON = Reason("policy", "The policy gives this decision regardless of any one field", "", 0.0)
"""The reason for an adverse decision that no field accounts for."""
POLICY_RULE_PHRASE = "does not meet the policy"
"""Follows a field's name in the default reason of a policy rule."""


def build_band_field(policy: Policy, labels: tuple[str, ...]) -> Feature:
    """Build the feature for the result column that the bands of `policy` test."""
    name = policy.bands[0].conditions[0].feature
    return Feature(name, FeatureKind.CATEGORY, labels) if name == "prediction" else Feature(name)


def list_policy_decisions(
    policy: Policy, input_features: Sequence[Feature], labels: tuple[str, ...]
) -> list[PolicyDecision]:
    """List the decisions: one per policy rule, one per band, and then the fallback decisions of the inputs.

    `CompiledFlow.decisions` appends the fallback decisions of computed values and of other models.

    Args:
        policy: The model's policy.
        input_features: The predictor's inputs, followed by `policy.fields`.
        labels: The model's class labels.
    """
    implicit_names = {step.name for step in policy.steps if isinstance(step, ValueStep) and step.is_implicit}

    def format_test(condition: Condition, feature: Feature) -> str:
        """Format `condition`, showing an implicit value as the expression that the rule has."""
        text = format_condition(condition, feature, policy.is_computed and feature.open_ended)
        if feature.name not in implicit_names:
            return text
        text = text.replace(quote_name(feature.name), feature.name)
        return text.removesuffix(" = true") if feature.kind is FeatureKind.BOOLEAN else text

    def build_decision(source: str, clause: PolicyClause, band_field: Feature | None) -> PolicyDecision:
        """Build the decision of `clause`, with `source` and its conditions as `decided_by`."""
        condition_text = " AND ".join(
            format_test(condition, band_field or policy.rule_features[condition.feature])
            for condition in clause.conditions
        )
        return PolicyDecision(
            clause.decision,
            f"{source}: {condition_text or 'always'}",
            clause.outputs,
            clause.decision not in policy.approvals,
            () if band_field else tuple(condition.feature for condition in clause.conditions),
        )

    return [
        *(build_decision(f"policy rule {number}", rule, None) for number, rule in enumerate(policy.rules, 1)),
        *(
            build_decision(f"band {number}", band, build_band_field(policy, labels))
            for number, band in enumerate(policy.bands, 1)
        ),
        *list_fallback_decisions(policy, input_features),
    ]
