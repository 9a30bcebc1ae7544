"""Exact tree growth: depth first, evaluating every threshold, until a stopping rule applies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.schema import FeatureKind
from rulewood.progress import ProgressCallback
from rulewood.trees.criteria import ENTROPY, X_LOG_X_TABLE, build_x_log_x_table
from rulewood.trees.exact.array_tree import ExactTree, FlatTree
from rulewood.trees.exact.growth_kernel import UNLIMITED_DEPTH, GrowthState, grow_node_batch
from rulewood.trees.exact.sorted_rows import PartitionCursors, SortedRows
from rulewood.trees.exact.split_search import ExactSearchContext
from rulewood.trees.limits import GrowthLimits
from rulewood.trees.split_search import SplitWorkspace
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import BoolArray, FloatArray

_NODES_PER_BATCH = 1000


class SplitMethod(NamedTuple):
    """The split rules that distinguish ID3, C4.5 and CART."""

    criterion: int
    is_multiway: bool
    """Whether each category gets a branch."""
    is_c45: bool


@dataclass(frozen=True)
class ExactGrower:
    """Grows exact trees on subsets of one dataset."""

    data: Dataset
    target_statistics: TargetStatistics
    method: SplitMethod
    limits: GrowthLimits
    has_fractional_rows: bool
    """Whether a row can be divided among branches."""

    def grow_tree(
        self, row_mask: BoolArray, min_node_loss: float, advance: ProgressCallback, record_trace: bool = False
    ) -> ExactTree:
        """Grow a tree on the rows in `row_mask`. A node whose loss is below `min_node_loss` stays a leaf.

        `advance` receives fractions that sum to 1. With `record_trace`, the tree keeps every feature's best
        split of each node.
        """
        data, features = self.data, self.data.schema.features
        uses_category_order = self.method.is_c45 or not self.method.is_multiway
        is_ordered = [
            feature.is_numeric or (feature.kind is FeatureKind.ORDERED and uses_category_order)
            for feature in features
        ]
        seen_categories = [
            [] if feature.is_numeric else _list_seen_categories(data.get_column(index)[row_mask])
            for index, feature in enumerate(features)
        ]
        tree = FlatTree.from_root_counts(self.target_statistics.sum_rows(np.flatnonzero(row_mask)))
        if features:
            state = self._create_growth_state(is_ordered, seen_categories, min_node_loss, record_trace)
            weights = self.target_statistics.weights if self.has_fractional_rows else None
            rows = SortedRows.from_dataset(data, is_ordered, row_mask, weights, len(state.branch_fractions))
            tree = self._run_growth_loop(tree, rows, state, advance)
        counts, splits, routes = tree.get_used_arrays()
        return ExactTree(
            counts,
            self.target_statistics.compute_weight(counts),
            splits,
            routes,
            data,
            is_ordered,
            seen_categories,
        )

    def _run_growth_loop(
        self, tree: FlatTree, rows: SortedRows, state: GrowthState, advance: ProgressCallback
    ) -> FlatTree:
        """Call `grow_node_batch` until the stack is empty, enlarging the arrays between calls."""
        context, total_weight = (
            self._create_search_context(len(rows.scratch_entries) + 1),
            float(self.target_statistics.compute_weight(tree.counts[0])),
        )
        stack_size = 1
        while stack_size:
            tree = tree.ensure_capacity(state.max_additions_per_node + _NODES_PER_BATCH)
            stack_size, leaf_weight, required_capacity = grow_node_batch(
                context, rows, state, tree, stack_size
            )
            rows = rows.expand_capacity(2 * required_capacity, stack_size) if required_capacity else rows
            advance(leaf_weight / total_weight)
        return tree

    def _create_search_context(self, max_bins: int) -> ExactSearchContext:
        """Allocate the split search buffers for up to `max_bins` bins."""
        statistics = self.target_statistics
        return ExactSearchContext(
            statistics.criterion,
            self.method.is_c45,
            statistics.weight_unit,
            max(self.limits.min_leaf / statistics.weight_unit, 1.0),
            self.limits.max_leaves,
            build_x_log_x_table(max_bins)
            if statistics.criterion == ENTROPY and statistics.weight_unit == 1
            else X_LOG_X_TABLE,
            # A narrow dtype reduces cache misses under random access.
            statistics.classes.astype(np.min_scalar_type(statistics.statistic_count)),
            statistics.weights.copy() if self.has_fractional_rows else statistics.weights,
            statistics.target_moments,
            histogram=np.empty((max_bins, statistics.statistic_count), np.int64),
            bin_offsets=np.empty(max_bins + 1, np.int32),
            bin_branches=np.empty(max_bins, np.int32),
            high_side_mask=np.empty(max_bins, np.bool_),
            workspace=SplitWorkspace.allocate(max_bins, statistics.statistic_count),
        )

    def _create_growth_state(
        self,
        is_ordered: list[bool],
        seen_categories: list[list[float]],
        min_node_loss: float,
        record_trace: bool,
    ) -> GrowthState:
        """Return the growth kernel's parameters and scratch buffers."""
        scale, features = self.target_statistics.scale, self.data.schema.features
        category_counts = np.array(list(map(len, seen_categories)))
        # Add a branch for missing values, and one for the categories that have no rows.
        max_branches = 2 + max(category_counts.max(), *(len(feature.special_codes) for feature in features))
        return GrowthState(
            self.limits.max_depth or UNLIMITED_DEPTH,
            float(self.limits.min_gain),
            float(min_node_loss),
            record_trace,
            max_branches * (1 + len(features) if record_trace else 1),
            scale.fixed_point_scale if scale else 0.0,
            self.data.target.copy() if scale else np.empty(0),
            self.target_statistics.weights,
            np.where(self.method.is_multiway & ~np.array(is_ordered), category_counts, 0),
            np.array([feature.kind is FeatureKind.ORDERED for feature in features]),
            missing_excluded_depths=np.full(len(features), UNLIMITED_DEPTH),
            gains=np.empty(len(features)),
            split_information=np.empty(len(features)),
            branch_fractions=np.empty(max_branches),
            branch_offsets=np.empty(max_branches + 1, np.int64),
            cursors=PartitionCursors(*np.empty((3, max_branches), np.int64)),
        )


def _list_seen_categories(codes: FloatArray) -> list[float]:
    """Return the distinct non-missing `codes`, in ascending order."""
    return list(map(float, np.flatnonzero(np.bincount(codes[~np.isnan(codes)].astype(np.int64)))))
