"""Lookahead: chooses the splits nearest the root by growing a small tree below each candidate."""

from dataclasses import replace

import numpy as np

from rulewood.trees.histogram.grower import ForcedSplit, find_forced_split, grow_tree
from rulewood.trees.histogram.histograms import BinnedTable, LocalRowPartition
from rulewood.trees.histogram.splitting import BinSplit
from rulewood.trees.limits import GrowthLimits
from rulewood.trees.nodes import TreeNode
from rulewood.utils.array_types import BoolArray

_MAX_TRIAL_LEAVES = 32
_MIN_LEAVES = 4
_MAX_CANDIDATE_FEATURES = 4
# A balanced split has less immediate gain than one that isolates a few rows, but allows more below it.
_MIN_CHILD_FRACTIONS = (0.0, 0.4)


def choose_lookahead_split(
    table: BinnedTable, limits: GrowthLimits, depth: int, row_mask: BoolArray | None = None
) -> ForcedSplit | None:
    """Return forced splits for the top `depth` levels of a tree on `row_mask`, or None to split greedily."""
    if not depth or limits.max_leaves < _MIN_LEAVES or limits.max_depth == 1:
        return None
    if row_mask is None:
        row_mask = np.ones(table.bins.shape[1], np.bool_)
    trial_limits = replace(limits, max_leaves=min(limits.max_leaves, _MAX_TRIAL_LEAVES))
    trees = {
        forced_split: grow_tree(LocalRowPartition(table, row_mask), trial_limits, forced_split=forced_split)
        for forced_split in _list_candidate_splits(LocalRowPartition(table, row_mask), limits)
    }
    if not trees:
        return None
    best_split = max(
        trees,
        key=lambda forced_split: sum(
            node.split.gain for node in trees[forced_split].iter_preorder() if node.split
        ),
    )
    root = trees[best_split]
    assert isinstance(root.split, BinSplit)
    goes_high = root.split.high_side_mask[table.bins[root.split.feature_index]]

    def choose_child_split(child: TreeNode, side_mask: BoolArray) -> ForcedSplit | None:
        """Recurse into `child`, with a leaf budget proportional to its size in the trial tree."""
        leaf_count = (
            sum(not node.children for node in child.iter_preorder())
            * limits.max_leaves
            // trial_limits.max_leaves
        )
        child_limits = replace(
            limits, max_leaves=leaf_count, max_depth=limits.max_depth and limits.max_depth - 1
        )
        return choose_lookahead_split(table, child_limits, depth - 1, row_mask & side_mask)

    return replace(
        best_split,
        child_splits=(
            choose_child_split(root.children[0], ~goes_high),
            choose_child_split(root.children[1], goes_high),
        ),
    )


def _list_candidate_splits(rows: LocalRowPartition, limits: GrowthLimits) -> list[ForcedSplit]:
    """Return distinct forced splits on the features with the highest immediate gain."""
    table, root = rows.table, TreeNode(np.empty(0))
    rows.reset_to_root(root)
    histogram = rows.build_histograms([root])[0]
    greedy_splits = (
        find_forced_split(histogram, table, limits, ForcedSplit(feature, 0))
        for feature in range(len(table.bins))
    )
    eligible_splits = [split for split in greedy_splits if split and split.gain > limits.min_gain]
    distinct: dict[tuple[int, bytes], ForcedSplit] = {}
    for best_split in sorted(eligible_splits, key=lambda split: -split.gain)[:_MAX_CANDIDATE_FEATURES]:
        for forced_split in (
            ForcedSplit(best_split.feature_index, fraction) for fraction in _MIN_CHILD_FRACTIONS
        ):
            if split := find_forced_split(histogram, table, limits, forced_split):
                distinct.setdefault((split.feature_index, split.high_side_mask.tobytes()), forced_split)
    return list(distinct.values())
