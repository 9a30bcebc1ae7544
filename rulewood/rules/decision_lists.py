"""Construction of a decision list, a `first` rule set, from ordered conjunctions and training data."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.rules.conditions import Condition
from rulewood.rules.counting import recount_rules
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet


def build_decision_list(conjunctions: Iterable[tuple[Condition, ...]], data: Dataset) -> RuleSet:
    """Build a `first` rule set from `conjunctions`, with class probabilities estimated from `data`.

    A default rule is appended, and the other rules are dropped if they fire for no row.
    """
    initial_rules = tuple(Rule(0, conditions) for conditions in (*filter(None, conjunctions), ()))
    counted_set = recount_rules(RuleSet(HitPolicy.FIRST, initial_rules), data)
    # Smooth with one pseudo-row at the base rates, which avoids probabilities of 0 and 1 in small rules.
    row_weight = min(sum(counted_set.class_totals) / len(data), 1)
    totals = np.add(counted_set.class_totals, row_weight / 2)
    prior_counts = row_weight * totals / totals.sum()
    rules: list[Rule] = []
    for rule in counted_set.rules:
        if any(rule.counts) or not rule.conditions:
            smoothed_counts = prior_counts + rule.counts
            rules.append(
                replace(
                    rule,
                    id=len(rules) + 1,
                    probabilities=tuple((smoothed_counts / smoothed_counts.sum()).tolist()),
                )
            )
    return replace(counted_set, rules=tuple(rules))
