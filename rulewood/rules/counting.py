"""Counting of the rows that each rule fires for."""

from dataclasses import replace

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.rules.matcher import RuleMatcher
from rulewood.rules.ruleset import RuleSet

_BATCH_SIZE = 16_384


def recount_rules(rule_set: RuleSet, data: Dataset) -> RuleSet:
    """Return `rule_set` with its rule counts and class totals recomputed from the weighted rows of `data`."""
    inputs, rules = rule_set.get_input_features(data.schema), rule_set.rules
    matcher = RuleMatcher(inputs, [rule.conditions for rule in rules], rule_set.match_groups)
    class_count = len(data.schema.labels) or 1
    counts, totals = np.zeros((len(rules) + 1) * class_count), np.zeros(class_count)
    for batch in data.iter_batches(_BATCH_SIZE):
        class_indexes = batch.class_indexes if data.schema.labels else np.zeros(len(batch), np.int32)
        totals += np.bincount(class_indexes, batch.weights, class_count)
        for fired in matcher.match_block(batch.build_block([feature.name for feature in inputs])):
            counts += np.bincount((fired + 1) * class_count + class_indexes, batch.weights, len(counts))
    counts_by_rule = counts.reshape(-1, class_count)[1:].tolist()
    counted_rules = tuple(
        replace(rule, counts=tuple(rule_counts))
        for rule, rule_counts in zip(rules, counts_by_rule, strict=True)
    )
    return replace(rule_set, rules=counted_rules, class_totals=tuple(totals.tolist()))
