"""Best-first tree growth from histograms. Each round splits the leaves with the highest gains."""

import math
from dataclasses import dataclass

import numpy as np

from rulewood.progress import ProgressCallback
from rulewood.trees.histogram.histograms import BinnedTable, RowPartition
from rulewood.trees.histogram.splitting import BinSplit, find_best_node_splits
from rulewood.trees.limits import GrowthLimits
from rulewood.trees.nodes import TreeNode
from rulewood.utils.array_types import IntArray

_MIN_PRIORITY_FRACTION = 0.2
_HISTOGRAM_VALUES_PER_ROUND = 2**21


@dataclass(frozen=True)
class ForcedSplit:
    """A constraint that overrides the greedy split of a node, with constraints for its children."""

    feature_index: int
    min_child_fraction: float
    """The minimum fraction of the node's weight in each child."""
    child_splits: tuple["ForcedSplit | None", "ForcedSplit | None"] = (None, None)


@dataclass(eq=False, slots=True)
class _SplitCandidate:
    """A leaf with its best split, queued by `priority`."""

    node: TreeNode
    split: BinSplit
    histogram: IntArray | None
    """Stored if histogram subtraction is cheaper than summing the larger child's rows."""
    forced_split: ForcedSplit | None
    priority: float


def grow_tree(
    rows: RowPartition,
    limits: GrowthLimits,
    advance: ProgressCallback = lambda _: None,
    forced_split: ForcedSplit | None = None,
) -> TreeNode:
    """Grow a tree within `limits` and return its root. `advance` receives fractions that sum to 1."""
    table = rows.table
    root = TreeNode(np.empty(0))
    rows.reset_to_root(root)
    histogram = rows.build_histograms([root])
    root.counts = (
        histogram[0, : table.binning.bin_offsets[1]].sum(axis=0) * table.target_statistics.weight_unit
    )
    forced_splits = {root: forced_split}
    queue = _find_candidates([root], histogram, rows, limits, forced_splits)
    remaining_splits, max_splits_per_round = (
        limits.max_leaves - 1,
        max(_HISTOGRAM_VALUES_PER_ROUND // histogram.size, 1),
    )
    while queue and remaining_splits:
        queue.sort(key=lambda candidate: candidate.priority, reverse=True)
        min_priority = _MIN_PRIORITY_FRACTION * queue[0].priority
        top_candidates = queue[: min(remaining_splits, max_splits_per_round)]
        count = sum(candidate.priority >= min_priority for candidate in top_candidates) or len(top_candidates)
        batch, queue = queue[:count], queue[count:]
        remaining_splits -= count
        for candidate in batch:
            node, split = candidate.node, candidate.split
            node.split, node.children = (
                split,
                [TreeNode(counts, node.depth + 1) for counts in split.child_counts],
            )
            if candidate.forced_split:
                forced_splits.update(zip(node.children, candidate.forced_split.child_splits, strict=True))
        batch = [
            candidate
            for candidate in batch
            if remaining_splits and candidate.node.depth + 1 != limits.max_depth
        ]
        if batch:
            rows.split_nodes([candidate.node for candidate in batch])
            queue += _find_candidates(*_build_child_histograms(batch, rows), rows, limits, forced_splits)
        advance(count / limits.max_leaves)
    advance((remaining_splits + 1) / limits.max_leaves)
    return root


def _build_child_histograms(
    parents: list[_SplitCandidate], rows: RowPartition
) -> tuple[list[TreeNode], IntArray]:
    """Return the children of `parents` and their histograms, using histogram subtraction where possible."""
    parents = sorted(parents, key=lambda parent: parent.histogram is None)
    pairs = [sorted(parent.node.children, key=rows.count_rows) for parent in parents]
    parent_histograms = [parent.histogram for parent in parents if parent.histogram is not None]
    summed_nodes = [smaller for smaller, _ in pairs] + [
        larger for _, larger in pairs[len(parent_histograms) :]
    ]
    histograms = rows.build_histograms(summed_nodes, extra_count=len(parent_histograms))
    for index, parent_histogram in enumerate(parent_histograms):
        np.subtract(parent_histogram, histograms[index], out=histograms[len(summed_nodes) + index])
    return summed_nodes + [larger for _, larger in pairs[: len(parent_histograms)]], histograms


def _find_candidates(
    nodes: list[TreeNode],
    histograms: IntArray,
    rows: RowPartition,
    limits: GrowthLimits,
    forced_splits: dict[TreeNode, ForcedSplit | None],
) -> list[_SplitCandidate]:
    """Return a candidate for each of `nodes` that has a forced split or a gain above `limits.min_gain`."""
    table = rows.table
    splits = find_best_node_splits(
        histograms, table.binning, table.target_statistics, limits.min_leaf, limits.monotone_directions
    )
    # This bounds the memory of stored histograms to about that of the binned table.
    min_rows_to_store = 4 * histograms[0].size / len(table.bins)
    candidates = []
    for node, split, histogram in zip(nodes, splits, histograms, strict=True):
        stored_histogram = histogram.copy() if rows.count_rows(node) > min_rows_to_store else None
        if (forced_split := forced_splits.get(node)) and (
            forced_result := find_forced_split(histogram, table, limits, forced_split)
        ):
            candidates.append(_SplitCandidate(node, forced_result, stored_histogram, forced_split, math.inf))
        elif split and split.gain > limits.min_gain:
            candidates.append(_SplitCandidate(node, split, stored_histogram, None, split.gain))
    return candidates


def find_forced_split(
    histogram: IntArray, table: BinnedTable, limits: GrowthLimits, forced_split: ForcedSplit
) -> BinSplit | None:
    """Return the best split of one node's `histogram` that satisfies `forced_split`, or None."""
    binning, statistics = table.binning, table.target_statistics
    weight = float(
        statistics.compute_weight(histogram[: binning.bin_offsets[1]].sum(axis=0) * statistics.weight_unit)
    )
    min_leaf = max(limits.min_leaf, forced_split.min_child_fraction * weight)
    return find_best_node_splits(
        histogram[None], binning, statistics, min_leaf, limits.monotone_directions, forced_split.feature_index
    )[0]
