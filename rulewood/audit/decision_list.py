"""Flattens a rule set and its policy into one first-match list of conjunctions and outcomes."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from rulewood.core.output_columns import format_probability_column
from rulewood.core.result import OutputValue, PolicyDecision
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.values import format_exact_number
from rulewood.errors import ModelError
from rulewood.expressions.formatting import format_expression
from rulewood.model import Model
from rulewood.policy.decisions import list_policy_decisions
from rulewood.policy.definition import Policy, PolicyClause
from rulewood.policy.fallback import FALLBACK_TRIGGERS, FallbackCheck, list_fallback_checks
from rulewood.rules.analysis.regions import InputSpace
from rulewood.rules.atoms import RegionMasks
from rulewood.rules.conditions import Condition, Interval, intersect_conditions
from rulewood.rules.rule import Rule

Conjunction = tuple[Condition, ...]


def merge_features(features: Iterable[Feature]) -> dict[str, Feature]:
    """Return the union of several models' `features` by name, each with the union of its categories.

    Raises:
        ModelError: Two models parse the same feature differently.
    """
    merged_features: dict[str, Feature] = {}
    for feature in features:
        existing = merged_features.setdefault(feature.name, replace(feature, refuse_unseen=False))
        if _get_parsing_settings(existing) != _get_parsing_settings(feature):
            raise ModelError(f"The two models read {feature.name!r} differently, so compare them on data.")
        new_categories = tuple(
            category for category in feature.categories if existing.encode(category) == existing.unseen_code
        )
        merged_features[feature.name] = replace(
            existing,
            categories=existing.categories + new_categories,
            kind=FeatureKind.CATEGORY if new_categories else existing.kind,
        )
    return merged_features


def canonicalize_condition(condition: Condition, feature: Feature) -> Condition:
    """Rewrite the categories of `condition` in the spelling of `feature`, a result of `merge_features`."""
    if isinstance(condition, Interval):
        return condition
    values = sorted(feature.categories[int(feature.encode(category))] for category in condition.values)
    return replace(condition, values=tuple(values))


def _get_parsing_settings(feature: Feature) -> tuple[bool, bool, set[str]]:
    """Return the settings that determine how a raw value of `feature` is parsed."""
    return feature.is_numeric, feature.keep_case, set(feature.missing_markers)


class FlattenedRuleList:
    """A decision list in which the first matching conjunction gives the outcome.

    The first `policy_clause_count` conjunctions are the policy's rules and fallback checks, and the rest are
    the model's rules. Without `use_policy`, the outcomes are predictions instead of decisions.
    """

    def __init__(self, model: Model, features: Mapping[str, Feature], use_policy: bool) -> None:
        rule_set, policy = model.rule_set, model.policy if use_policy else None
        if rule_set is None or not rule_set.has_deciding_rule:
            raise ModelError(
                "Regions can be found only for 'unique' and 'first' rule sets. "
                "Compare these with `data` or `logged`."
            )
        self._features = features
        checks = _list_checks_by_feature(model, policy) if policy else []
        self._checks = [check for check in checks for _ in check.conditions]
        self._fallback_conditions = [
            self._canonicalize_condition(condition) for check in checks for condition in check.conditions
        ]
        policy_clauses = list(self._iter_policy_clauses(policy)) if policy else []
        rules = [
            (
                tuple(map(self._canonicalize_condition, rule.conditions)),
                _compute_rule_outcome(rule, model, policy),
            )
            for rule in rule_set.rules
        ]
        self.policy_clause_count = len(policy_clauses)
        self.conjunctions = [conditions for conditions, _ in policy_clauses + rules]
        self.outcomes = [outcome for _, outcome in policy_clauses + rules]

    def compute_non_fallback_region(self, space: InputSpace) -> RegionMasks:
        """Return the region of inputs that trigger no fallback."""
        input_indexes = {feature.name: input_index for input_index, feature in enumerate(space.features)}
        region: RegionMasks = {}
        for condition in self._fallback_conditions:
            input_index = input_indexes[condition.feature]
            region[input_index] = region.get(input_index, space.full_region[input_index]) & ~space.atoms[
                input_index
            ].compute_mask(condition)
        return region

    def _iter_policy_clauses(self, policy: Policy) -> Iterator[tuple[Conjunction, str]]:
        """Yield each policy rule after the fallback checks that preempt it, then all the fallback checks."""
        for rule_index, rule in enumerate(policy.rules):
            conditions = {
                condition.feature: self._canonicalize_condition(condition) for condition in rule.conditions
            }
            for check, fallback in zip(self._checks, self._fallback_conditions, strict=True):
                if check.applies_after(rule_index):
                    existing = conditions.get(fallback.feature)
                    narrowed = conditions | {
                        fallback.feature: intersect_conditions(existing, fallback) if existing else fallback
                    }
                    yield tuple(narrowed.values()), str(policy.fallback_decision)
            yield tuple(conditions.values()), format_decision(rule.decision, rule.outputs)
        yield from (((fallback,), str(policy.fallback_decision)) for fallback in self._fallback_conditions)

    def _canonicalize_condition(self, condition: Condition) -> Condition:
        """Rewrite the categories of `condition` in the spelling of the merged feature."""
        return canonicalize_condition(condition, self._features[condition.feature])


def _list_checks_by_feature(model: Model, policy: Policy) -> list[FallbackCheck]:
    """List, for each input in order, one check per trigger that applies to any occurrence of its feature.

    All checks give the same decision, so the order affects only how `diff` partitions its regions.
    """
    checks, ordered_checks = list_fallback_checks(policy, model.input_features), list[FallbackCheck]()
    for feature in model.input_features:
        checks_by_trigger = {check.trigger.name: check for check in checks if check.feature == feature}
        ordered_checks += (checks_by_trigger[name] for name in FALLBACK_TRIGGERS if name in checks_by_trigger)
    return ordered_checks


def _compute_rule_outcome(rule: Rule, model: Model, policy: Policy | None) -> str:
    """Return the text of the rule's prediction or, with a `policy`, the decision of the matching band."""
    labels = model.schema.labels
    outputs: dict[str, float | str] = {
        format_probability_column(label): probability
        for label, probability in zip(labels, rule.probabilities, strict=True)
    }
    outputs["prediction"] = labels[rule.probabilities.index(max(rule.probabilities))] if labels else ""
    outputs["value"] = rule.value or 0
    if policy is None:
        return str(outputs["prediction"]) if labels else format_exact_number(rule.value or 0)
    for band in policy.bands:
        (condition,) = band.conditions
        output = outputs[condition.feature]
        if (
            condition.matches_value(float(output))
            if isinstance(condition, Interval)
            else (output in condition.values) != condition.negated
        ):
            return format_decision(band.decision, band.outputs)
    raise ModelError(f"No band holds for rule {rule.id}.")


def format_decision(decision: str, outputs: Iterable[tuple[str, OutputValue]]) -> str:
    """Format a decision with its outputs sorted by name. `decision` is empty for a flow that has none."""
    text = _format_outputs(sorted(outputs, key=lambda output: output[0]))
    return " WITH ".join(filter(None, (decision, text)))


def format_clause_outputs(clause: PolicyClause) -> str:
    """Format the constant and the computed outputs of a rule or a band."""
    expressions = ((name, format_expression(expression)) for name, expression in clause.computed_outputs)
    return _format_outputs([*clause.outputs, *expressions])


def list_clause_decisions(model: Model) -> Sequence[PolicyDecision]:
    """Return the decision of each policy rule and band, with the cut-off resolved."""
    policy = model.policy
    if policy is None:
        return ()
    return list_policy_decisions(policy, model.input_features, model.schema.labels)[
        : len(policy.rules) + len(policy.bands)
    ]


def build_policy_table(model: Model) -> tuple[list[str], list[tuple[str, str, str, str]]]:
    """Return the header and rows of a table of the policy's clauses and its fallback."""
    clauses = (*model.policy.rules, *model.policy.bands) if model.policy else ()
    rows = [
        (decision.decided_by, decision.decision, format_clause_outputs(clause), _format_reason(clause))
        for clause, decision in zip(clauses, list_clause_decisions(model), strict=True)
    ]
    if rows and model.policy and model.policy.fallback_decision:
        has_range = any(feature.can_be_out_of_range for feature in model.input_features)
        source = f"doubt: an unseen{' or out-of-range' * has_range} value, or an unexpected null"
        rows.append((source, model.policy.fallback_decision, "", ""))
    return ["Where", "Decision", "Outputs", "Reason"], rows


def _format_reason(clause: PolicyClause) -> str:
    """Format the code and text of the REASON of `clause`, or return "" if it has none."""
    return f"{clause.reason.code or ''} {clause.reason.text}".strip() if clause.reason else ""


def _format_outputs(outputs: Iterable[tuple[str, OutputValue]]) -> str:
    """Format outputs as comma-separated 'name = value' pairs."""
    return ", ".join(f"{name} = {format_output_value(value)}" for name, value in outputs)


def format_output_value(value: OutputValue) -> str:
    """Format text as it is, a number without rounding, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return format_exact_number(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
