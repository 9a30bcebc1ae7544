"""Converts the exact grower's trial splits to trace steps, in textbook units."""

from collections.abc import Iterator
from dataclasses import replace

from rulewood.core.schema import Feature
from rulewood.core.tracing import Step, TraceCandidate
from rulewood.rules.conditions import CategorySet, Condition
from rulewood.rules.language.formatting import format_condition
from rulewood.trees.criteria import ENTROPY, GINI, SQUARED_ERROR
from rulewood.trees.exact.array_tree import ExactTree, TracedSplit
from rulewood.trees.exact.split import ExactSplit
from rulewood.trees.nodes import TreeNode
from rulewood.trees.paths import iter_paths
from rulewood.trees.target_statistics import TargetStatistics

_CRITERION_NAMES = {ENTROPY: "entropy", GINI: "Gini", SQUARED_ERROR: "variance"}


def iter_trace_steps(
    tree: ExactTree, statistics: TargetStatistics, include_gain_ratio: bool
) -> Iterator[Step]:
    """Yield a step, in preorder, for each node that has trial splits."""
    nodes, schema = tree.build_nodes(), tree.data.schema
    trials = {
        nodes[node_index]: by_feature.values()
        for node_index, by_feature in tree.build_traced_splits().items()
    }
    for node, path in iter_paths(nodes[0]):
        if node in trials:
            yield Step(
                " AND ".join(
                    _format_seen_condition(condition, schema[condition.feature]) for condition in path
                ),
                node.depth,
                float(statistics.compute_weight(node.counts)),
                dict(zip(schema.labels, node.counts.tolist(), strict=False)),
                _CRITERION_NAMES[statistics.criterion],
                statistics.compute_impurity(node.counts),
                tuple(
                    _build_trace_candidate(node, trial, statistics, include_gain_ratio)
                    for trial in trials[node]
                ),
            )


def _format_seen_condition(condition: Condition, feature: Feature) -> str:
    """Format `condition` for the training rows, omitting the routes of values that they did not have."""
    if isinstance(condition, CategorySet) and condition.negated:
        excluded = set(condition.values)
        included = tuple(category for category in feature.categories if category not in excluded)
        condition = replace(condition, values=included, negated=False)
    return format_condition(
        replace(condition, matches_missing=condition.matches_missing and feature.had_missing), feature
    )


def _build_trace_candidate(
    node: TreeNode, trial: TracedSplit, statistics: TargetStatistics, include_gain_ratio: bool
) -> TraceCandidate:
    """Return the trace entry for one feature's `trial` split of `node`."""
    split, gain, information, counts = trial
    impurities, weights = tuple(map(statistics.compute_impurity, counts)), statistics.compute_weight(counts)
    return TraceCandidate(
        split.feature.name,
        tuple(
            _format_seen_condition(condition, split.feature)
            for condition in split.build_conditions()[: len(counts)]
        ),
        impurities,
        float(weights @ impurities / weights.sum()),
        gain * statistics.impurity_unit,
        information * statistics.impurity_unit if include_gain_ratio else None,
        gain / information if include_gain_ratio else None,
        isinstance(node.split, ExactSplit) and node.split.feature_index == split.feature_index,
    )
