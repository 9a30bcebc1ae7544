"""Partitions rows among nodes, and sums them into histograms."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.trees.histogram.binning import Binning
from rulewood.trees.histogram.splitting import BinSplit
from rulewood.trees.nodes import TreeNode
from rulewood.trees.smoothing import list_nodes_top_down
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import kernel
from rulewood.utils.threads import get_thread_count, map_in_threads


@dataclass(frozen=True)
class BinnedTable:
    """Bin indexes shaped (features, rows), with their binning and the rows' target statistics."""

    binning: Binning
    bins: IntArray
    target_statistics: TargetStatistics

    @classmethod
    def from_dataset(cls, data: Dataset) -> "BinnedTable":
        """Fit a binning to `data` and bin its rows."""
        binning = Binning.fit(data)
        return cls(binning, binning.transform(data), TargetStatistics.from_dataset(data))


class RowSplit(NamedTuple):
    """The part of a split that is needed to partition rows. Any hashable value can identify a node."""

    parent: Hashable
    children: Sequence[Hashable]
    feature_index: int
    high_side_mask: BoolArray

    @classmethod
    def from_node(cls, parent: TreeNode) -> Self:
        """Return the row split of `parent`, which must have a `BinSplit`."""
        assert isinstance(parent.split, BinSplit)
        return cls(parent, parent.children, parent.split.feature_index, parent.split.high_side_mask)


class RowLayout(NamedTuple):
    """An order of rows, and each node's slice of it."""

    row_order: IntArray
    node_slices: dict[Hashable, tuple[int, int]]


class RowPartition(ABC):
    """Training or validation rows, partitioned among the nodes of a tree. Local or distributed."""

    table: BinnedTable

    @abstractmethod
    def reset_to_root(self, root: TreeNode) -> None:
        """Assign every row to `root`."""

    @abstractmethod
    def count_rows(self, node: TreeNode) -> int:
        """Return the number of rows in `node`, which must be growing from this partition."""

    @abstractmethod
    def apply_splits(self, row_splits: Sequence[RowSplit]) -> None:
        """Move each parent's rows to its two children."""

    @abstractmethod
    def build_histograms(self, nodes: Sequence[Hashable], extra_count: int = 0) -> IntArray:
        """Return histograms shaped (nodes + `extra_count`, total bins, sums). Extra ones are zero."""

    @abstractmethod
    def compute_totals(self, nodes: Sequence[Hashable]) -> IntArray:
        """Return the sums of each node's rows, shaped (nodes, sums)."""

    def split_nodes(self, parents: Sequence[TreeNode]) -> None:
        """Apply the split of each of `parents`."""
        self.apply_splits([RowSplit.from_node(parent) for parent in parents])

    def compute_node_sums(self, root: TreeNode, splits: list[TreeNode]) -> FloatArray:
        """Route the rows down a grown tree. Return shape (nodes, sums), in `list_nodes_top_down` order."""
        self.reset_to_root(root)
        for _, level in groupby(sorted(splits, key=lambda node: node.depth), lambda node: node.depth):
            self.split_nodes(list(level))
        return (
            self.compute_totals(list_nodes_top_down(root, splits)).astype(np.float64)
            * self.table.target_statistics.weight_unit
        )


class LocalRowPartition(RowPartition):
    """Rows of an in-process table, ordered so that each node's rows are a contiguous slice."""

    def __init__(self, table: BinnedTable, selection: BoolArray | RowLayout | None = None) -> None:
        """Partition the rows in `selection`: a mask, an existing layout, or None for all rows."""
        self.table = table
        if not isinstance(selection, RowLayout):
            rows = np.arange(table.bins.shape[1], dtype=np.uint32)
            selection = RowLayout(rows if selection is None else rows[selection], {})
        self.layout = selection
        self._order, self._slices = selection
        self._scratch = np.empty_like(self._order)

    def reset_to_root(self, root: Hashable) -> None:
        self._slices.clear()
        self._slices[root] = 0, len(self._order)

    def count_rows(self, node: Hashable) -> int:
        start, stop = self._slices[node]
        return stop - start

    def apply_splits(self, row_splits: Sequence[RowSplit]) -> None:
        def apply_split(row_split: RowSplit) -> None:
            """Partition the parent's slice in place, and record its children's slices."""
            parent, children, feature, high_side_mask = row_split
            start, stop = self._slices[parent]
            bins = self.table.bins[feature]
            middle = start + _partition_rows(
                self._order[start:stop], self._scratch[start:stop], bins, high_side_mask
            )
            self._slices.update(zip(children, [(start, middle), (middle, stop)], strict=True))

        # Subtract a per-task overhead, so that only long slices use threads.
        row_count = sum(self.count_rows(row_split.parent) for row_split in row_splits)
        map_in_threads(apply_split, row_splits, cost_ns=2 * row_count - 50_000 * len(row_splits))

    def build_histograms(self, nodes: Sequence[Hashable], extra_count: int = 0) -> IntArray:
        return self._accumulate_histograms(
            nodes, self.table.bins, self.table.binning.bin_offsets, extra_count
        )

    def compute_totals(self, nodes: Sequence[Hashable]) -> IntArray:
        return self._accumulate_histograms(nodes, np.zeros_like(self.table.bins[:1]), np.arange(2))[:, 0]

    def _accumulate_histograms(
        self, nodes: Sequence[Hashable], bins: IntArray, bin_offsets: IntArray, extra_count: int = 0
    ) -> IntArray:
        """Sum the rows of `nodes` by bin, with the features of `bins` divided among threads."""
        statistics = self.table.target_statistics
        slices = [self._order[slice(*self._slices[node])] for node in nodes]
        rows, ends = np.concatenate(slices), np.cumsum([len(node_rows) for node_rows in slices])
        classes, weights = _gather_targets(rows, statistics.classes, statistics.weights)
        target_moments = (
            statistics.target_moments.take(rows, axis=0) if statistics.scale else statistics.target_moments
        )
        sums = np.zeros((len(nodes) + extra_count, bin_offsets[-1], statistics.statistic_count), np.int64)
        step = -(-len(bins) // get_thread_count())
        map_in_threads(
            lambda first: _add_rows(
                bins[first : first + step],
                bin_offsets[first:],
                rows,
                ends,
                classes,
                weights,
                target_moments,
                sums,
            ),
            range(0, len(bins), step),
            cost_ns=len(rows) * len(bins),
        )
        return sums


@kernel
def _partition_rows(rows: IntArray, scratch: IntArray, bins: IntArray, high_side_mask: BoolArray) -> int:
    """Stably move the low-side rows to the front of `rows`, and return their count."""
    low_count = high_count = np.uint64(0)
    for position in range(len(rows)):
        row = rows[position]
        goes_high = np.uint64(high_side_mask[bins[row]])
        rows[low_count] = scratch[high_count] = row
        low_count += np.uint64(1) - goes_high
        high_count += goes_high
    for offset in range(high_count):
        rows[low_count + np.uint64(offset)] = scratch[offset]
    return int(np.int64(low_count))


@kernel
def _gather_targets(rows: IntArray, classes: IntArray, weights: IntArray) -> tuple[IntArray, IntArray]:
    """Return the classes and weights of `rows`. The weights are empty if `weights` is."""
    row_classes = np.empty(len(rows), np.uint16)
    row_weights = np.empty(len(rows) if len(weights) else 0, np.int64)
    for position in range(len(row_classes)):
        row_classes[position] = classes[rows[position]]
    for position in range(len(row_weights)):
        row_weights[position] = weights[rows[position]]
    return row_classes, row_weights


@kernel
def _add_rows(
    bins: IntArray,
    bin_offsets: IntArray,
    rows: IntArray,
    ends: IntArray,
    classes: IntArray,
    weights: IntArray,
    target_moments: IntArray,
    sums: IntArray,
) -> None:
    """Add `rows`, grouped by node at `ends`, to `sums`, shaped (nodes, bins, sums).

    The outer loop is over features, so that a column stays in the cache for all nodes.
    """
    for feature in range(len(bins)):
        column = bins[feature]
        for node in range(len(ends)):
            histogram = sums[node, bin_offsets[feature] :]
            start, stop = np.uint64(ends[node - 1] if node else 0), np.uint64(ends[node])
            for position in range(start, stop):
                histogram[column[rows[position]], classes[position]] += (
                    weights[position] if len(weights) else 1
                )
            for position in range(start, stop if len(target_moments) else start):
                bin_ = column[rows[position]]
                histogram[bin_, 1] += target_moments[position, 0]
                histogram[bin_, 2] += target_moments[position, 1]
