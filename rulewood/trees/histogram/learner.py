"""The default learner: a histogram tree, distilled from a boosted ensemble if that validates better."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rulewood import progress
from rulewood.core.adverse_class import require_adverse_class
from rulewood.core.constraints import MIN_SUPPORT_HELP, MONOTONE_HELP, parse_monotone_directions
from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.core.schema import Schema
from rulewood.options import NonNegativeFloat, PositiveInt, Proportion, option
from rulewood.rules.ruleset import RuleSet
from rulewood.trees.histogram.distillation import distill_tree
from rulewood.trees.histogram.fold_table import FoldTable, build_fold_table
from rulewood.trees.histogram.grower import ForcedSplit, grow_tree
from rulewood.trees.histogram.histograms import BinnedTable, LocalRowPartition
from rulewood.trees.histogram.lookahead import choose_lookahead_split
from rulewood.trees.histogram.monotone import enforce_monotonicity
from rulewood.trees.histogram.teacher import ObliviousBooster
from rulewood.trees.limits import GrowthLimits
from rulewood.trees.nodes import TreeNode
from rulewood.trees.paths import build_rules
from rulewood.trees.pruning import compute_unpruned_leaf_limit, prune_to_max_leaves, rank_splits_by_gain
from rulewood.trees.size_selection import (
    MIN_ROWS_FOR_VALIDATION,
    choose_fold_count,
    choose_tree_size,
    compute_losses_by_size,
    sum_loss_curves,
)
from rulewood.trees.smoothing import NodeEstimates, compute_node_estimates, list_nodes_top_down
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray

_DEFAULT_MIN_LEAF = 5
_MIN_DISTILLED_LEAF_LIMIT = 32
_LARGE_TABLE_ROWS = 100_000
_LOOKAHEAD_ROWS, _LOOKAHEAD_SEED, _LOOKAHEAD_LEVELS, _LOOKAHEAD_BINS = 20_000, 5, 3, 32


@dataclass(frozen=True)
class TreeLearner(Learner):
    produces_rules = True
    supports_regression = True

    max_rules: PositiveInt = option(2048, "Maximum number of rules.")
    max_depth: PositiveInt | None = option(None, "Maximum number of splits on one path.")
    min_leaf: NonNegativeFloat | None = option(None, "Minimum training rows per rule.")
    min_support: Proportion = option(0.0, MIN_SUPPORT_HELP)
    monotone: tuple[str, ...] = option((), MONOTONE_HELP)
    prune: Literal["validation", "none"] = option("validation", "How the tree's size is chosen.")

    def fit(self, data: Dataset) -> RuleSet:
        should_validate = self.prune == "validation" and len(data) >= MIN_ROWS_FOR_VALIDATION
        if len(data) <= _LARGE_TABLE_ROWS:
            data = data.collect_rows()
        fold_count = choose_fold_count(len(data)) if should_validate else 0
        limits = self._build_limits(data, should_validate)
        with progress.track_task("Growing the tree", fold_count + 1) as advance:
            fold_table = build_fold_table(data, fold_count)
            root, estimates = _fit_best_tree(data, fold_table, limits, advance)
        statistics = fold_table.table.target_statistics
        if limits.monotone_directions is not None:
            enforce_monotonicity(
                root, estimates, statistics, data.schema.features, limits.monotone_directions
            )
        return build_rules(root, statistics, estimates)

    def _build_limits(self, data: Dataset, should_validate: bool) -> GrowthLimits:
        """Resolve the options and their data-dependent defaults to growth limits."""
        total_weight = len(data) if data.weights is None else float(data.weights.sum())
        min_leaf = min(total_weight // 50, _DEFAULT_MIN_LEAF) if self.min_leaf is None else self.min_leaf
        min_leaf = max(min_leaf, self.min_support * total_weight, 1e-9)
        # Skip the many weak splits that validation would prune anyway.
        min_gain = (
            0.5 * math.log(total_weight / 2000) if should_validate and data.schema.labels else -math.inf
        )
        return GrowthLimits(
            self.max_rules, self.max_depth, min_leaf, min_gain, self._parse_directions(data.schema)
        )

    def _parse_directions(self, schema: Schema) -> IntArray | None:
        """Return the monotone directions for the second class, whichever class is adverse, or None."""
        if not self.monotone:
            return None
        directions = parse_monotone_directions(self.monotone, schema)
        if len(schema.labels) == 1:
            return None
        return (
            -directions if schema.labels and require_adverse_class(schema) == schema.labels[0] else directions
        )


def _fit_best_tree(
    data: Dataset, fold_table: FoldTable, limits: GrowthLimits, advance: progress.ProgressCallback
) -> tuple[TreeNode, NodeEstimates]:
    """Return the root and estimates of a distilled tree, or of a greedy tree of the validated size."""
    table, folds, is_large = fold_table.table, fold_table.fold_masks, len(data) > _LARGE_TABLE_ROWS
    forced_split = _run_lookahead_on_sample(data, table, limits) if is_large else None
    smoothing = 1.0 if data.schema.labels else 0.0
    if folds:
        curves = [
            _compute_validation_curve(fold_table, fold, limits, forced_split, advance)
            for fold in range(len(folds))
        ]
        if (
            len(data.schema.labels) == 2
            and not is_large
            and (distilled := _try_distillation(data, table, folds, limits, curves))
        ):
            advance(1)
            return distilled
        split_count, smoothing = choose_tree_size(curves)
        limits = replace(limits, max_leaves=split_count + 1)
    root = grow_tree(
        fold_table.select_rows(),
        replace(limits, max_leaves=compute_unpruned_leaf_limit(limits.max_leaves)),
        advance,
        forced_split,
    )
    prune_to_max_leaves(rank_splits_by_gain(root), limits.max_leaves)
    return root, compute_node_estimates(root, smoothing, table.target_statistics)


def _try_distillation(
    data: Dataset, table: BinnedTable, folds: list[BoolArray], limits: GrowthLimits, curves: list[FloatArray]
) -> tuple[TreeNode, NodeEstimates] | None:
    """Return a distilled tree, or None if the greedy tree, with validation losses `curves`, is better."""
    weights = np.ones(len(data)) if data.weights is None else data.weights
    teacher, greedy_loss = ObliviousBooster.fit(table, weights, folds), sum_loss_curves(curves).min()
    if teacher.held_out_loss >= greedy_loss:
        return None
    # Larger distilled trees keep improving, but too little to justify many more rules.
    max_leaves = max(2 * (choose_tree_size(curves)[0] + 1), _MIN_DISTILLED_LEAF_LIMIT)
    root, estimates = distill_tree(
        teacher, table, weights, replace(limits, max_leaves=min(limits.max_leaves, max_leaves))
    )
    splits = rank_splits_by_gain(root)
    # The distilled tree trained on these rows, so a higher loss on them shows that it is worse.
    counts = LocalRowPartition(table, np.any(folds, axis=0)).compute_node_sums(root, splits)
    nodes = list_nodes_top_down(root, splits)
    losses = table.target_statistics.compute_prediction_losses(
        counts, np.array([estimates[node] for node in nodes])
    )
    return (root, estimates) if losses[[not node.children for node in nodes]].sum() < greedy_loss else None


def _run_lookahead_on_sample(data: Dataset, table: BinnedTable, limits: GrowthLimits) -> ForcedSplit | None:
    """Choose the top splits by lookahead on a coarsely binned sample of `data`."""
    sample = data.sample_rows(_LOOKAHEAD_ROWS, _LOOKAHEAD_SEED)
    binning = table.binning.coarsen_bins(_LOOKAHEAD_BINS)
    sample_table = BinnedTable(binning, binning.transform(sample), TargetStatistics.from_dataset(sample))
    min_leaf = limits.min_leaf * len(sample) / len(data)
    return choose_lookahead_split(
        sample_table, replace(limits, min_leaf=min_leaf, min_gain=0), _LOOKAHEAD_LEVELS
    )


def _compute_validation_curve(
    fold_table: FoldTable,
    fold: int,
    limits: GrowthLimits,
    forced_split: ForcedSplit | None,
    advance: progress.ProgressCallback,
) -> FloatArray:
    """Grow a tree without `fold`, and return its loss on that fold by size and smoothing strength."""
    growth_limits = replace(limits, max_leaves=compute_unpruned_leaf_limit(limits.max_leaves))
    root = grow_tree(fold_table.select_rows(fold), growth_limits, advance, forced_split)
    splits = rank_splits_by_gain(root)[: limits.max_leaves - 1]
    held_out_sums = fold_table.select_rows(fold, held_out=True).compute_node_sums(root, splits)
    return compute_losses_by_size(root, splits, held_out_sums, fold_table.table.target_statistics)
