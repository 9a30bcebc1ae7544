"""Cost-complexity (weakest-link) pruning, and error estimates for error-based pruning."""

import heapq
from statistics import NormalDist
from typing import TypeAlias

import numpy as np

from rulewood.trees.nodes import TreeNode
from rulewood.utils.array_types import FloatArray

_SplitGroup: TypeAlias = tuple[float, int, float, int, list[TreeNode]]
"""Splits that are pruned together, because the upper ones are justified only by the gain of the lower.

The fields are the negated gain per leaf, preorder index, total gain, added leaf count, and nodes.
"""


def compute_pruning_path(root: TreeNode) -> list[tuple[TreeNode, float]]:
    """Return each split node with the cost per leaf at which it is pruned, highest cost and parents first."""
    heaps: dict[TreeNode, list[_SplitGroup]] = {}
    for preorder_index, node in reversed(list(enumerate(root.iter_preorder()))):
        if node.split is None:
            continue
        heap, *smaller_heaps = sorted(
            (heaps.pop(child, []) for child in node.children), key=len, reverse=True
        )
        for other_heap in smaller_heaps:
            for group in other_heap:
                heapq.heappush(heap, group)
        gain, extra_leaves, nodes = node.split.gain, len(node.children) - 1, [node]
        while heap and -heap[0][0] >= gain / extra_leaves:
            _, _, group_gain, group_leaves, group_nodes = heapq.heappop(heap)
            gain, extra_leaves = gain + group_gain, extra_leaves + group_leaves
            nodes += group_nodes
        heapq.heappush(heap, (-gain / extra_leaves, preorder_index, gain, extra_leaves, nodes))
        heaps[node] = heap
    return [
        (node, -negated_cost) for negated_cost, *_, nodes in sorted(heaps.get(root, [])) for node in nodes
    ]


def rank_splits_by_gain(root: TreeNode) -> list[TreeNode]:
    """Return the split nodes in the order of `compute_pruning_path`."""
    return [node for node, _ in compute_pruning_path(root)]


def compute_unpruned_leaf_limit(max_leaves: int) -> int:
    """Return how many leaves to grow before pruning to `max_leaves`: weak splits can enable strong ones."""
    return max_leaves + max_leaves // 2 + 8


def prune_to_max_leaves(splits: list[TreeNode], max_leaves: int) -> None:
    """Keep `splits`, in order, while they fit in `max_leaves` leaves, and prune the rest."""
    for node in splits:
        if len(node.children) > max_leaves:
            for descendant in list(node.iter_preorder()):
                descendant.make_leaf()
        elif node.children:
            max_leaves -= len(node.children) - 1


def compute_training_errors(counts: FloatArray) -> FloatArray:
    """Return each node's misclassified weight as a leaf. `counts` is shaped (nodes, classes)."""
    errors: FloatArray = counts.sum(axis=1) - counts.max(axis=1)
    return errors


@np.errstate(divide="ignore", invalid="ignore")
def compute_pessimistic_errors(counts: FloatArray, confidence: float) -> FloatArray:
    """Return C4.5's pessimistic estimate: the upper confidence limit of each node's errors as a leaf."""
    weights, errors, z = counts.sum(axis=1), compute_training_errors(counts), NormalDist().inv_cdf(confidence)
    rate = (errors.clip(1) + 0.5) / weights
    margin = -z * np.sqrt(rate * (1 - rate) / weights + (z / weights) ** 2 / 4)
    wilson = np.where(
        rate < 1, weights * (rate + z * z / (2 * weights) + margin) / (1 + z * z / weights), weights
    )
    # The normal approximation is poor below one error, so interpolate from the exact limit for zero errors.
    zero_error_limit = weights * (1 - confidence ** (1 / weights))
    limits: FloatArray = np.where(
        errors >= 1, wilson, zero_error_limit + errors * (wilson - zero_error_limit)
    )
    return limits
