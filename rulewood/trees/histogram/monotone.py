"""Enforces monotone constraints by pooling the estimates of leaves that violate them.

It compares the leaves' conditions, so the result holds for every input, not only for training rows.
"""

import math
from collections.abc import Sequence

import numpy as np

from rulewood.core.schema import Feature, FeatureKind
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.trees.nodes import TreeNode
from rulewood.trees.paths import iter_paths
from rulewood.trees.smoothing import NodeEstimates
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import BoolArray, IntArray


def enforce_monotonicity(
    root: TreeNode,
    estimates: NodeEstimates,
    statistics: TargetStatistics,
    features: Sequence[Feature],
    directions: IntArray,
) -> None:
    """Pool leaf `estimates` in place until they are monotone, and merge sibling leaves that become equal.

    `directions` has 1, -1 or 0 per feature, and applies to element 1 of each estimate.
    """
    paths = {node: path for node, path in iter_paths(root) if not node.children}
    lower, higher = _find_ordered_leaf_pairs(list(paths.values()), features, directions)
    values = np.array([estimates[leaf][1] for leaf in paths])
    weights = statistics.compute_weight(np.array([leaf.counts for leaf in paths]))
    pools = np.arange(len(paths))
    while len(lower) and (violations := values[lower] - values[higher]).max() > 0:
        worst_pair = violations.argmax()
        pool_mask = (pools == pools[lower[worst_pair]]) | (pools == pools[higher[worst_pair]])
        pools[pool_mask], values[pool_mask] = (
            pools[lower[worst_pair]],
            np.average(values[pool_mask], weights=weights[pool_mask]),
        )
    for leaf, value in zip(paths, values.tolist(), strict=True):
        estimates[leaf] = [1.0 if statistics.scale else 1 - value, value]
    for node in reversed(list(root.iter_preorder())):
        if node.children and not any(child.children for child in node.children):
            low, high = (estimates[child] for child in node.children)
            if low == high:
                estimates[node] = low
                node.make_leaf()


def _find_ordered_leaf_pairs(
    paths: list[tuple[Condition, ...]], features: Sequence[Feature], directions: IntArray
) -> tuple[IntArray, ...]:
    """Return the leaf pairs (lower, higher) that are disjoint in only one feature, which is monotone."""
    by_feature = [{condition.feature: condition for condition in path} for path in paths]
    disjoint_counts = np.zeros((len(paths), len(paths)), np.int32)
    is_ordered = np.zeros_like(disjoint_counts, np.bool_)
    for feature, direction in zip(features, directions, strict=True):
        conditions = [path.get(feature.name) for path in by_feature]
        if not any(conditions):
            continue
        ordered_matches, unordered_matches = _build_match_matrices(feature, conditions)
        matches = np.hstack([ordered_matches, unordered_matches]).astype(np.float32)
        disjoint = matches @ matches.T == 0
        disjoint_counts += disjoint
        if direction:
            positions = np.where(ordered_matches.any(axis=1), ordered_matches.argmax(axis=1), np.nan)
            is_ordered |= disjoint & (direction * (positions - positions[:, None]) > 0)
    return np.nonzero(is_ordered & (disjoint_counts == 1))


def _build_match_matrices(
    feature: Feature, conditions: list[Condition | None]
) -> tuple[BoolArray, BoolArray]:
    """Return which representative values each condition matches: ordered (ascending) and unordered."""
    if feature.is_numeric:
        unbounded = Interval(feature.name, -math.inf, math.inf, matches_missing=True)
        intervals = [condition if isinstance(condition, Interval) else unbounded for condition in conditions]
        ends = np.array([(interval.low, interval.high) for interval in intervals])
        lows = np.unique(ends[ends < math.inf])
        unordered_matches = [
            [interval.matches_missing, *map(interval.matches_value, feature.special_codes)]
            for interval in intervals
        ]
        return (ends[:, :1] <= lows) & (lows < ends[:, 1:]), np.array(unordered_matches)
    codes = {category: code for code, category in enumerate(feature.categories)}
    # The last two columns are for an unseen category and a missing value.
    matches = np.ones((len(conditions), len(codes) + 2), np.bool_)
    for row, condition in zip(matches, conditions, strict=True):
        if isinstance(condition, CategorySet):
            row[:-1], row[-1] = condition.negated, condition.matches_missing
            row[[codes[value] for value in condition.values]] = not condition.negated
    ordered_count = len(codes) if feature.kind is FeatureKind.ORDERED else 0
    return matches[:, :ordered_count], matches[:, ordered_count:]
