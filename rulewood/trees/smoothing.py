"""Hierarchical smoothing: shrinks each node's estimate towards its parent's, so no small leaf is certain."""

import numpy as np

from rulewood.trees.nodes import TreeNode
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import FloatArray

_ROOT_PRIOR = 0.5
_MAJORITY_MARGIN = 0.02

NodeEstimates = dict[TreeNode, list[float]]
"""Each node's sums per unit of weight: class probabilities, or the mean target deviation at index 1."""


def list_nodes_top_down(root: TreeNode, splits: list[TreeNode]) -> list[TreeNode]:
    """Return the root, then the children of each of `splits`, which must list parents first."""
    return [root, *(child for node in splits for child in node.children)]


def compute_smoothed_estimates(
    root: TreeNode, splits: list[TreeNode], strengths: FloatArray, statistics: TargetStatistics
) -> FloatArray:
    """Return estimates shaped (nodes, strengths, sums), in `list_nodes_top_down` order.

    A parent's estimate is a prior whose weight is each of `strengths`.
    """
    nodes = list_nodes_top_down(root, splits)
    node_indexes = {node: index for index, node in enumerate(nodes)}
    parents = np.array([0, *(node_indexes[node] for node in splits for _ in node.children)])
    depths = np.array([node.depth for node in nodes])
    counts = np.array([node.counts for node in nodes])[:, None, :]
    estimates = np.repeat(counts + (0 if statistics.scale else _ROOT_PRIOR), len(strengths), axis=1)
    estimates[0] /= statistics.compute_weight(estimates[0])[:, None].copy()
    for depth in range(1, depths.max() + 1):
        level = np.flatnonzero(depths == depth)
        blended = counts[level] + strengths[:, None] * estimates[parents[level]]
        estimates[level] = blended / statistics.compute_weight(blended)[..., None]
    return estimates


def compute_node_estimates(root: TreeNode, strength: float, statistics: TargetStatistics) -> NodeEstimates:
    """Return every node's estimate, with its parent's as a prior of weight `strength`."""
    splits = [node for node in root.iter_preorder() if node.children]
    estimates = compute_smoothed_estimates(root, splits, np.array([strength]), statistics)[:, 0].tolist()
    return dict(zip(list_nodes_top_down(root, splits), estimates, strict=True))


def enforce_majority_class(estimate: list[float], counts: list[float]) -> list[float]:
    """Shift `estimate` just enough that the majority class of `counts` is the most probable."""
    majority = max(range(len(counts)), key=lambda class_index: (counts[class_index], estimate[class_index]))
    if estimate.index(max(estimate)) == majority:
        return estimate
    gap = max(estimate) - estimate[majority]
    mixing_weight = (gap + _MAJORITY_MARGIN) / (1 + gap)
    return [
        (1 - mixing_weight) * probability + mixing_weight * (class_index == majority)
        for class_index, probability in enumerate(estimate)
    ]
