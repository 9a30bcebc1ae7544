"""Which customers a model's policy excludes from its offer.

A customer is excluded if the first matching policy rule is not an approval, or if a field that such a rule
tests triggers an adverse fallback. Bands and the predictor's own inputs never exclude: they concern the
propensity, and not eligibility.

In a computed policy, ELSE is a rule. The fallback excludes for the values, fields and models that the rules
up to the last excluding one depend on. Outputs never exclude.
"""

from collections.abc import Iterator
from dataclasses import replace

from rulewood.flows.scope import iter_read_names, sort_steps
from rulewood.model import Model
from rulewood.policy.definition import APPROVE, DECLINE, Policy, PolicyClause
from rulewood.policy.fallback import list_fallback_checks
from rulewood.rules.conditions import Condition, intersect_conditions


def build_eligibility_model(model: Model) -> Model:
    """Return `model` with a policy that declines exactly the excluded customers, or with none if none are."""
    policy = model.policy
    if not policy or all(rule.decision in policy.approvals for rule in policy.rules):
        return model.with_policy(None)
    if policy.is_computed:
        return replace(model, policy=_build_computed_eligibility_policy(policy))
    tested_names = {condition.feature for rule in policy.rules for condition in rule.conditions}
    excluding_names = {
        condition.feature
        for rule in policy.rules
        if rule.decision not in policy.approvals
        for condition in rule.conditions
    }
    checks = [
        check
        for check in list_fallback_checks(policy, policy.fields)
        if check.feature.name in excluding_names and policy.fallback_decision not in policy.approvals
    ]

    def list_fallback_rules(rule_index: int | None) -> list[PolicyClause]:
        """List rules for the fallback checks that override the rule at `rule_index`, or a band if None."""
        conditions = () if rule_index is None else policy.rules[rule_index].conditions
        return [
            PolicyClause(_add_condition(conditions, condition), DECLINE)
            for check in checks
            if check.applies_after(rule_index)
            for condition in check.conditions
        ]

    rules: list[PolicyClause] = []
    for index, rule in enumerate(policy.rules):
        if rule.decision in policy.approvals:
            rules += [*list_fallback_rules(index), PolicyClause(rule.conditions, APPROVE)]
        else:
            rules.append(PolicyClause(rule.conditions, DECLINE))
    eligibility_policy = Policy(
        source=policy.source,
        fields=tuple(feature for feature in policy.fields if feature.name in tested_names),
        rules=(*rules, *list_fallback_rules(None)),
        bands=tuple(PolicyClause(band.conditions, APPROVE) for band in policy.bands),
        fallback_decision=None,
    )
    return replace(model, policy=eligibility_policy)


def _build_computed_eligibility_policy(policy: Policy) -> Policy:
    """Reduce a computed `policy` to its rules, and to the steps and fields that they depend on."""
    last_index = max(
        index for index, rule in enumerate(policy.rules) if rule.decision not in policy.approvals
    )
    tested_names = {
        condition.feature for rule in policy.rules[: last_index + 1] for condition in rule.conditions
    }
    # A later approval can exempt a tested field from the fallback.
    rules = [
        PolicyClause(rule.conditions, APPROVE if rule.decision in policy.approvals else DECLINE)
        for rule in policy.rules
        if all(condition.feature in tested_names for condition in rule.conditions)
    ]
    read_names = set(tested_names)
    read_prefixes = {prefix for name in read_names for prefix in _iter_prefixes(name)}
    for step in reversed(sort_steps(policy.steps)):
        if step.name in read_prefixes:
            read_names.update(names := [".".join(parts) for parts in iter_read_names(step)])
            read_prefixes.update(prefix for name in names for prefix in _iter_prefixes(name))
    has_adverse_fallback = policy.fallback_decision not in (None, *policy.approvals)
    return Policy(
        source=policy.source,
        fields=tuple(
            feature
            for feature in policy.fields
            if feature.name in read_prefixes or not read_names.isdisjoint(_iter_prefixes(feature.name))
        ),
        rules=(*rules, PolicyClause((), APPROVE)) if rules[-1].conditions else tuple(rules),
        fallback_decision=DECLINE if has_adverse_fallback else None,
        steps=tuple(step for step in policy.steps if step.name in read_prefixes),
        tested_values=tuple(feature for feature in policy.tested_values if feature.name in tested_names),
        has_dmn_nulls=policy.has_dmn_nulls,
        checks_predictor_inputs=False,
    )


def _iter_prefixes(name: str) -> Iterator[str]:
    """Yield each dotted prefix of `name`, including `name` itself."""
    parts = name.split(".")
    return (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _add_condition(conditions: tuple[Condition, ...], added: Condition) -> tuple[Condition, ...]:
    """Return the conjunction of `conditions` and `added`, with one condition per feature."""
    by_feature = {condition.feature: condition for condition in conditions}
    by_feature[added.feature] = intersect_conditions(by_feature.get(added.feature, added), added)
    return tuple(by_feature.values())
