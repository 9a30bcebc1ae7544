"""The policy's fallback: which input values trigger it, and which policy rules are exempt from it.

The scorer, the SQL and PMML exporters and the audit all evaluate the list that `list_fallback_checks`
returns. The first check that matches a row gives it the fallback decision, unless the policy rule that
matched the row is exempt from that check.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rulewood.core.result import PolicyDecision
from rulewood.core.schema import Feature
from rulewood.policy.definition import Policy, is_range_only_field, list_range_checked_sources
from rulewood.policy.steps import Derivation
from rulewood.rules.conditions import CategorySet, Condition, Interval

FALLBACK_SOURCE = "doubt"
"""The prefix of `decided_by` in a fallback decision."""


@dataclass(frozen=True, kw_only=True)
class FallbackTrigger:
    """A class of input values for which the model's output is not trusted."""

    name: str
    """Completes "doubt: FEATURE is" in `decided_by`."""
    reason_text: str
    """Follows the feature's name in the text of the reason."""
    applies_to: Callable[[Feature, bool], bool]
    """Takes an input, and whether it is a policy field rather than an input of the predictor."""
    build_conditions: Callable[[Feature], tuple[Condition, ...]]
    """Builds disjoint conditions, one of which each triggering value satisfies."""
    get_allowed_range: Callable[[Feature], tuple[float, float]]
    """Returns the inclusive range of the encoded values that satisfy none. So do special codes."""
    is_handled_by: Callable[[Condition], bool]
    """Whether a policy rule's condition on the feature explicitly covers the triggering values."""


MISSING_VALUE = FallbackTrigger(
    name="missing",
    reason_text="was not given",
    applies_to=lambda feature, is_policy_field: (
        not feature.had_missing or (is_policy_field and not is_range_only_field(feature))
    ),
    build_conditions=lambda feature: (
        Interval(feature.name, math.inf, -math.inf, matches_missing=True)
        if feature.is_numeric
        else CategorySet(feature.name, (), matches_missing=True),
    ),
    get_allowed_range=lambda _: (-math.inf, math.inf),
    is_handled_by=lambda condition: condition.matches_missing,
)
UNSEEN_CATEGORY = FallbackTrigger(
    name="unseen",
    reason_text="has an unknown value",
    applies_to=lambda feature, _: feature.can_be_unseen,
    build_conditions=lambda feature: (CategorySet(feature.name, feature.categories, negated=True),),
    get_allowed_range=lambda feature: (0, feature.unseen_code - 1),
    is_handled_by=lambda condition: isinstance(condition, CategorySet) and not condition.negated,
)


def _build_out_of_range_conditions(feature: Feature) -> tuple[Condition, ...]:
    """Build the intervals below and above `feature.allowed_range`, without the special codes."""
    (low, high), codes = feature.allowed_range, sorted(set(feature.special_codes))
    return (
        Interval(feature.name, high=low, special_codes=tuple(code for code in codes if code < low)),
        Interval(
            feature.name, high, low_closed=False, special_codes=tuple(code for code in codes if code > high)
        ),
    )


OUT_OF_RANGE = FallbackTrigger(
    name="out of range",
    reason_text="is outside the range that can be assessed",
    applies_to=lambda feature, _: feature.can_be_out_of_range,
    build_conditions=_build_out_of_range_conditions,
    get_allowed_range=lambda feature: feature.allowed_range,
    is_handled_by=lambda _: False,  # `age >= 18` matches 400, but does not test for it.
)
FALLBACK_TRIGGERS = {trigger.name: trigger for trigger in (MISSING_VALUE, UNSEEN_CATEGORY, OUT_OF_RANGE)}


class FallbackCheck(NamedTuple):
    """One trigger applied to one input."""

    input_index: int
    feature: Feature
    trigger: FallbackTrigger
    conditions: tuple[Condition, ...]
    """A value that satisfies any of these triggers the fallback."""
    decision_index: int
    """A negative index into `list_fallback_decisions`, and so into any list that ends with it."""
    rule_exemptions: tuple[bool, ...]
    """For each policy rule, whether its decision applies even if this check matches."""

    def applies_after(self, rule_index: int | None) -> bool:
        """Return whether the check applies to rows that match this policy rule, or no rule if None."""
        return rule_index is None or not self.rule_exemptions[rule_index]


def list_fallback_checks(policy: Policy, input_features: Sequence[Feature]) -> list[FallbackCheck]:
    """List the checks in order of precedence. The list is empty if the policy disables the fallback.

    Args:
        policy: The model's policy.
        input_features: The predictor's inputs, followed by `policy.fields`.
    """
    if policy.fallback_decision is None:
        return []
    first_policy_index = len(input_features) - len(policy.fields)
    candidates = _list_candidates(input_features)
    non_approvals = list(map(policy.is_known_non_approval, policy.rules))
    conditions_by_name = defaultdict(list)
    for rule_index, rule in enumerate(policy.rules):
        for condition in rule.conditions:
            conditions_by_name[condition.feature].append((rule_index, condition))

    def list_exemptions(feature: Feature, trigger: FallbackTrigger) -> tuple[bool, ...]:
        """List whether each rule is a known non-approval, or explicitly covers the triggering values."""
        exemptions = non_approvals.copy()
        for rule_index, condition in conditions_by_name[feature.name]:
            exemptions[rule_index] |= trigger.is_handled_by(condition)
        return tuple(exemptions)

    return [
        FallbackCheck(
            input_index,
            feature,
            trigger,
            trigger.build_conditions(feature),
            decision_index,
            list_exemptions(feature, trigger),
        )
        for decision_index, (input_index, feature, trigger) in enumerate(candidates, start=-len(candidates))
        if trigger.applies_to(feature, input_index >= first_policy_index)
        and (policy.checks_predictor_inputs or input_index >= first_policy_index)
    ]


def list_predictor_checks(inputs: Sequence[Feature], derivation: Derivation | None) -> list[FallbackCheck]:
    """List the checks of a predictor inside a flow: those of `inputs`, and the ranges of their sources."""
    sources = list_range_checked_sources(derivation, {feature.name for feature in inputs})
    return [
        check
        for check in list_fallback_checks(Policy(""), (*inputs, *sources))
        if check.input_index < len(inputs) or check.trigger is OUT_OF_RANGE
    ]


def list_fallback_decisions(policy: Policy, input_features: Sequence[Feature]) -> list[PolicyDecision]:
    """List the fallback decision of each candidate check, whether or not its trigger applies."""
    if not policy.fallback_decision:
        return []
    return [
        create_fallback_decision(policy, feature.name, trigger.name)
        for _, feature, trigger in _list_candidates(input_features)
    ]


def create_fallback_decision(policy: Policy, name: str, trigger_name: str) -> PolicyDecision:
    """Create the decision of a policy that has a fallback, where the value `name` triggers it."""
    decision = str(policy.fallback_decision)
    decided_by = f"{FALLBACK_SOURCE}: {name} is {trigger_name}"
    return PolicyDecision(decision, decided_by, (), decision not in policy.approvals, (name,), trigger_name)


def _list_candidates(input_features: Sequence[Feature]) -> list[tuple[int, Feature, FallbackTrigger]]:
    """Pair each input with each trigger.

    The decision log stores negative indexes into this list, so an existing pair must keep its distance
    from the end. The pairs of a new trigger therefore go first.
    """
    range_candidates = [
        (input_index, feature, OUT_OF_RANGE)
        for input_index, feature in enumerate(input_features)
        if feature.can_be_out_of_range
    ]
    return range_candidates + [
        (input_index, feature, trigger)
        for input_index, feature in enumerate(input_features)
        for trigger in (MISSING_VALUE, UNSEEN_CATEGORY)
    ]
