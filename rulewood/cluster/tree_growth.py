"""Distributed tree growth: binned rows stay on the workers, and their histograms are summed.

Tasks never mutate their inputs. Each round derives a new row layout from the previous one, so Dask can
recompute a lost worker's state from the files.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from dask.sizeof import sizeof

from rulewood.cluster.dataset import DistributedDataset, LabeledPartition, SampleMask
from rulewood.cluster.tasks import count_worker_threads, submit_task
from rulewood.core.schema import Schema
from rulewood.trees.criteria import ENTROPY
from rulewood.trees.histogram.binning import Binning
from rulewood.trees.histogram.fold_table import FoldTable, build_fold_table
from rulewood.trees.histogram.histograms import (
    BinnedTable,
    LocalRowPartition,
    RowLayout,
    RowPartition,
    RowSplit,
)
from rulewood.trees.nodes import TreeNode
from rulewood.trees.size_selection import build_validation_folds
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import IntArray

if TYPE_CHECKING:
    from distributed import Client, Future

# Each shard sends its own histograms, so shards are as large as worker memory allows.
_MAX_VALUES_PER_SHARD = 100_000_000
_MAX_ROWS_PER_SHARD = 5_000_000

# Accurate sizes let Dask schedule tasks where the bins are, and account for the memory that spilling frees.
sizeof.register(
    FoldTable, lambda shard: sizeof([shard.table.bins, shard.table.target_statistics.classes, *shard.folds])
)
sizeof.register(RowLayout, lambda layout: layout.row_order.nbytes)


@dataclass(frozen=True)
class DistributedFoldTable(FoldTable):
    """A fold table whose rows are in `shards` on the workers. Its local table and fold masks are empty."""

    client: "Client"
    shards: list["Future[FoldTable]"]

    def select_rows(self, fold: int | None = None, held_out: bool = False) -> RowPartition:
        return DistributedRows(self, fold, held_out)


@build_fold_table.register
def _build_distributed_fold_table(data: DistributedDataset, folds: int) -> FoldTable:
    """Fit the binning, then bin the rows and assign their folds in shards on the workers."""
    client, partitions = data.partition_set.client, data.partition_set.partitions
    binning = Binning.fit(data)
    thread_count = count_worker_threads(client)
    rows_per_shard = min(_MAX_VALUES_PER_SHARD // len(binning.features), _MAX_ROWS_PER_SHARD)
    shard_count = min(-(-len(data) // (rows_per_shard * thread_count)) * thread_count, len(partitions))
    build_shard = partial(_build_shard, data.schema, data.sample_masks, binning, folds)
    shards = [
        submit_task(client, partial(build_shard, partitions[shard_index::shard_count]))
        for shard_index in range(shard_count)
    ]
    empty_shard = build_shard(())
    return DistributedFoldTable(empty_shard.table, empty_shard.fold_masks, client, shards)


class DistributedRows(RowPartition):
    """A row partition whose layouts are on the workers, which identify each node by an integer id."""

    def __init__(self, fold_table: DistributedFoldTable, fold: int | None, held_out: bool) -> None:
        self.table, self._distributed_table = fold_table.table, fold_table
        self._create_root_layout = partial(_create_root_layout, fold, held_out)
        self._node_ids: dict[Hashable, int] = {}
        self._layouts: list[Future[RowLayout]] = []

    def reset_to_root(self, root: TreeNode) -> None:
        self._node_ids = {root: 0}
        self._layouts = [
            submit_task(self._distributed_table.client, self._create_root_layout, shard)
            for shard in self._distributed_table.shards
        ]

    def count_rows(self, node: TreeNode) -> int:
        return int(node.counts.sum())

    def apply_splits(self, row_splits: Sequence[RowSplit]) -> None:
        splits_by_id = [
            row_split._replace(
                parent=self._node_ids[row_split.parent], children=self._assign_node_ids(row_split.children)
            )
            for row_split in row_splits
        ]
        self._layouts = self._submit_to_shards(partial(_split_layout, splits_by_id))

    def build_histograms(self, nodes: Sequence[Hashable], extra_count: int = 0) -> IntArray:
        return self._sum_over_shards(LocalRowPartition.build_histograms, nodes, extra_count)

    def compute_totals(self, nodes: Sequence[Hashable]) -> IntArray:
        return self._sum_over_shards(LocalRowPartition.compute_totals, nodes)

    def _assign_node_ids(self, nodes: Sequence[Hashable]) -> list[int]:
        """Return the id of each node, assigning one to each new node."""
        return [self._node_ids.setdefault(node, len(self._node_ids)) for node in nodes]

    def _submit_to_shards(self, task: Callable[[FoldTable, RowLayout], object]) -> list["Future[Any]"]:
        """Submit `task(shard, layout)` for each shard."""
        inputs = zip(self._distributed_table.shards, self._layouts, strict=True)
        return [submit_task(self._distributed_table.client, task, shard, layout) for shard, layout in inputs]

    def _sum_over_shards(
        self, function: Callable[..., IntArray], nodes: Sequence[Hashable], extra_count: int = 0
    ) -> IntArray:
        """Sum the per-node results of `function` over all shards, and append `extra_count` zeroed entries."""
        futures = self._submit_to_shards(partial(_compute_shard_sums, function, self._assign_node_ids(nodes)))
        first_result = futures.pop().result()
        total = np.zeros((len(nodes) + extra_count, *first_result.shape[1:]), np.int64)
        total[: len(nodes)] = first_result
        while futures:
            total[: len(nodes)] += futures.pop().result()
        return total


def _build_shard(
    schema: Schema,
    sample_masks: tuple[SampleMask, ...],
    binning: Binning,
    fold_count: int,
    partitions: Sequence[LabeledPartition],
) -> FoldTable:
    """Bin the selected rows of `partitions` and assign their folds, reading one partition at a time."""
    row_count = sum(len(partition.select_row_ids(sample_masks)) for partition in partitions)
    bins = np.empty((len(binning.features), row_count), np.min_scalar_type(binning.bin_counts.max() - 1))
    classes = np.empty(row_count, np.min_scalar_type(len(schema.labels)))
    held_out, start = np.empty((fold_count, row_count), np.bool_), 0
    for partition in partitions:
        data = partition.read_dataset(schema, sample_masks)
        row_slice = slice(start, start := start + len(data))
        bins[:, row_slice], classes[row_slice] = binning.transform(data), data.target
        if fold_count:
            held_out[:, row_slice] = build_validation_folds(data, fold_count)
        del data
    target_statistics = TargetStatistics(
        ENTROPY, len(schema.labels), classes, np.empty(0, np.int64), 1.0, np.empty((0, 2), np.int64)
    )
    return FoldTable(BinnedTable(binning, bins, target_statistics), list(held_out))


def _create_root_layout(fold: int | None, held_out: bool, shard: FoldTable) -> RowLayout:
    """Return a layout with the shard's selected rows in the root node, whose id is 0."""
    rows = cast(LocalRowPartition, shard.select_rows(fold, held_out))
    rows.reset_to_root(0)
    return rows.layout


def _split_layout(row_splits: list[RowSplit], shard: FoldTable, layout: RowLayout) -> RowLayout:
    """Return a copy of `layout` with `row_splits` applied."""
    rows = LocalRowPartition(shard.table, RowLayout(layout.row_order.copy(), dict(layout.node_slices)))
    rows.apply_splits(row_splits)
    return rows.layout


def _compute_shard_sums(
    function: Callable[..., IntArray], node_ids: list[int], shard: FoldTable, layout: RowLayout
) -> IntArray:
    """Apply `function` to one shard, and downcast the sums to reduce network transfer."""
    sums = function(LocalRowPartition(shard.table, layout), node_ids)
    return sums.astype(np.min_scalar_type(sums.max()))
