"""ID3, C4.5 and CART: one exact grower with different criteria, split types and pruning."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, TypeAlias

import msgspec
import numpy as np

from rulewood import progress
from rulewood.core import tracing
from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.errors import OptionError
from rulewood.options import NonNegativeFloat, PositiveInt, option
from rulewood.rules.counting import recount_rules
from rulewood.rules.ruleset import RuleSet
from rulewood.rules.simplify import simplified
from rulewood.trees.criteria import ENTROPY, GINI
from rulewood.trees.exact.array_tree import ExactTree
from rulewood.trees.exact.grower import ExactGrower, SplitMethod
from rulewood.trees.exact.split import compute_node_sums
from rulewood.trees.exact.trace import iter_trace_steps
from rulewood.trees.limits import GrowthLimits
from rulewood.trees.nodes import TreeNode
from rulewood.trees.paths import build_smoothed_rules
from rulewood.trees.pruning import (
    compute_pessimistic_errors,
    compute_pruning_path,
    compute_training_errors,
    prune_to_max_leaves,
    rank_splits_by_gain,
)
from rulewood.trees.size_selection import (
    MIN_ROWS_FOR_VALIDATION,
    SMOOTHING_STRENGTHS,
    build_validation_folds,
    choose_tree_size,
    compute_losses_by_size,
)
from rulewood.trees.smoothing import list_nodes_top_down
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import BoolArray, FloatArray
from rulewood.utils.gc import raise_gc_threshold

PruningMethod: TypeAlias = Literal["none", "pessimistic", "cost-complexity", "reduced-error"]
PruningConfidence: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=0.5)]

_PRUNE_HELP = "One of none, pessimistic, cost-complexity and reduced-error."
_MIN_LEAF_HELP = "Minimum training rows in each of two branches of a split."
_DEFAULT_CONFIDENCE = 0.25
_PRUNING_FRACTION, _PRUNING_SEED = 1 / 3, 6
_MIN_NODE_LOSS_FACTORS = 4, 1 / 16, 0
"""The values of `min_node_loss` to try in order, as multiples of the root's mean loss per row."""


@dataclass(frozen=True)
class ExactLearner(Learner):
    produces_rules = True
    supports_tracing = True
    max_holdout_training_rows = 100_000
    method: ClassVar[SplitMethod]

    max_rules: PositiveInt | None = option(None, "Maximum number of rules.")
    max_depth: PositiveInt | None = option(None, "Maximum number of splits on one path.")
    min_leaf: NonNegativeFloat = option(0, _MIN_LEAF_HELP)
    min_gain: NonNegativeFloat = option(0, "Minimum decrease in entropy, Gini or variance for a split.")
    prune: PruningMethod = option("none", _PRUNE_HELP)
    confidence: PruningConfidence | None = option(
        None, "For pessimistic pruning; lower prunes more. Default: 0.25."
    )
    alpha: NonNegativeFloat | None = option(
        None, "For cost-complexity pruning, the cost per leaf. Default: chosen by validation."
    )
    simplify: bool = option(False, "Remove redundant and insignificant conditions and rules.")

    def __post_init__(self) -> None:
        if self.confidence is not None and self.prune != "pessimistic":
            raise OptionError("`confidence` applies only to `prune='pessimistic'`.")
        if self.alpha is not None and self.prune != "cost-complexity":
            raise OptionError("`alpha` applies only to `prune='cost-complexity'`.")

    def fit(self, data: Dataset) -> RuleSet:
        if self.prune == "pessimistic" and not data.schema.labels:
            raise OptionError(
                "`prune='pessimistic'` counts classification errors, so it cannot prune a tree of numbers."
            )
        columns = range(len(data.schema.features))
        has_fractional_rows = self.method.is_c45 and any(
            np.isnan(data.get_column(index)).any() for index in columns
        )
        statistics = TargetStatistics.from_dataset(data, self.method.criterion, has_fractional_rows)
        limits = GrowthLimits(
            self.max_rules or len(data),
            self.max_depth,
            self.min_leaf,
            self.min_gain / statistics.impurity_unit,
        )
        grower = ExactGrower(data, statistics, self.method, limits, has_fractional_rows)
        held_out = self._select_pruning_rows(data)
        should_validate = self.prune == "cost-complexity" and self.alpha is None
        folds = (
            build_validation_folds(data) if should_validate and len(data) >= MIN_ROWS_FOR_VALIDATION else []
        )
        listener = tracing.current_trace_listener.get()
        with raise_gc_threshold(), progress.track_task("Growing the tree", len(folds) + 1) as advance:
            split_count, smoothing, min_node_loss = (
                _cross_validate(grower, folds, advance) if folds else (0, 0.0, 0.0)
            )
            tree = grower.grow_tree(
                ~held_out, 0 if listener else min_node_loss, advance, record_trace=bool(listener)
            )
        if listener:
            for step in iter_trace_steps(tree, statistics, include_gain_ratio=self.method.is_c45):
                listener(step)
        with raise_gc_threshold():
            smoothing = smoothing if folds else _estimate_smoothing(tree)
            root = self._prune_tree(tree, statistics, held_out)
            del tree
            if folds:
                _prune_below_cost(root, _get_cost_at_size(compute_pruning_path(root), split_count))
            if self.max_rules:
                prune_to_max_leaves(rank_splits_by_gain(root), self.max_rules)
            rule_set = build_smoothed_rules(
                root, statistics, 0.0 if statistics.scale else smoothing, preserve_majority=True
            )
        if has_fractional_rows or held_out.any():  # The counts cover fractional rows, or only a subset.
            rule_set = recount_rules(rule_set, data)
        return simplified(rule_set, data) if self.simplify else rule_set

    def _select_pruning_rows(self, data: Dataset) -> BoolArray:
        """Return the mask of the rows held out for reduced-error pruning, or all False for other methods."""
        held_out = np.zeros(len(data), np.bool_)
        if self.prune == "reduced-error":
            held_out[data.hash_groups(_PRUNING_SEED).argsort()[: int(len(data) * _PRUNING_FRACTION)]] = True
        return held_out

    def _prune_tree(self, tree: ExactTree, statistics: TargetStatistics, held_out: BoolArray) -> TreeNode:
        """Apply error-based pruning, or cost-complexity pruning with a fixed `alpha`, and return the root."""
        if self.prune == "pessimistic":
            tree.prune_by_errors(compute_training_errors(tree.counts), margin=1e-3)
            tree.prune_by_errors(
                compute_pessimistic_errors(tree.counts, self.confidence or _DEFAULT_CONFIDENCE), margin=0.1
            )
        elif self.prune == "reduced-error":
            tree.prune_by_errors(_compute_held_out_errors(tree, statistics, held_out))
        root = tree.build_root()
        if self.alpha is not None:
            _prune_below_cost(
                root, self.alpha * float(statistics.compute_weight(root.counts)) / statistics.impurity_unit
            )
        return root


@dataclass(frozen=True)
class Id3Learner(ExactLearner):
    method = SplitMethod(ENTROPY, is_multiway=True, is_c45=False)


@dataclass(frozen=True)
class C45Learner(ExactLearner):
    method = SplitMethod(ENTROPY, is_multiway=True, is_c45=True)

    min_leaf: NonNegativeFloat = option(2, _MIN_LEAF_HELP)
    prune: PruningMethod = option("pessimistic", _PRUNE_HELP)


@dataclass(frozen=True)
class CartLearner(ExactLearner):
    supports_regression = True
    method = SplitMethod(GINI, is_multiway=False, is_c45=False)

    prune: PruningMethod = option("cost-complexity", _PRUNE_HELP)


def _cross_validate(
    grower: ExactGrower, folds: list[BoolArray], advance: progress.ProgressCallback
) -> tuple[int, float, float]:
    """Return the best split count, its smoothing, and the `min_node_loss` for growing the final tree.

    A node whose total loss is below the cost per leaf is always pruned, as most nodes are. So growth stops at
    `min_node_loss`, which is lowered until it is below the selected cost.
    """
    data, statistics = grower.data, grower.target_statistics
    mean_row_loss = statistics.compute_leaf_loss(statistics.sum_rows(np.arange(len(data)))) / len(data)
    for min_node_loss in (mean_row_loss * factor for factor in _MIN_NODE_LOSS_FACTORS):
        curves, pruning_paths = [], []
        for held_out in folds:
            fold_root = grower.grow_tree(~held_out, min_node_loss, advance).build_root()
            pruning_paths.append(compute_pruning_path(fold_root))
            splits = [node for node, _ in pruning_paths[-1]]
            sums = compute_node_sums(fold_root, data, np.flatnonzero(held_out), statistics)
            held_out_sums = np.array([sums[node] for node in list_nodes_top_down(fold_root, splits)])
            # Regression leaves predict their unsmoothed mean, so evaluate only the weakest smoothing.
            curves.append(
                compute_losses_by_size(fold_root, splits, held_out_sums, statistics)[
                    :, : 1 if statistics.scale else None
                ]
            )
        split_count, smoothing = choose_tree_size(curves)
        if all(
            split_count < len(path) and _get_cost_at_size(path, split_count) > min_node_loss
            for path in pruning_paths
        ):
            break
        advance(-len(folds))
    return split_count, smoothing, min_node_loss


def _get_cost_at_size(pruning_path: list[tuple[TreeNode, float]], split_count: int) -> float:
    """Return the cost per leaf at which pruning keeps the first `split_count` splits of `pruning_path`."""
    return pruning_path[:split_count][-1][1] if split_count and pruning_path else math.inf


def _prune_below_cost(root: TreeNode, min_cost: float) -> None:
    """Apply cost-complexity pruning with a cost per leaf of `min_cost`."""
    for node, cost in compute_pruning_path(root):
        if cost < min_cost:
            node.make_leaf()


def _compute_held_out_errors(
    tree: ExactTree, statistics: TargetStatistics, held_out: BoolArray
) -> FloatArray:
    """Return each node's error as a leaf on the `held_out` rows. An empty node predicts as its parent."""
    nodes, errors = tree.build_nodes(), np.zeros(len(tree.counts))
    sums = compute_node_sums(nodes[0], tree.data, np.flatnonzero(held_out), statistics)
    parents = {child: node for node in nodes.values() for child in node.children}
    for node_index, node in nodes.items():
        train_sums, held_out_sums = node.counts if node.counts.any() else parents[node].counts, sums[node]
        errors[node_index] = (
            statistics.compute_prediction_losses(held_out_sums, train_sums / train_sums[0])
            if statistics.scale
            else held_out_sums.sum() - held_out_sums[train_sums.argmax()]
        )
    return errors


def _estimate_smoothing(tree: ExactTree) -> float:
    """Return a smoothing strength that grows with leaves per row, which indicates label noise."""
    total_weight, leaf_count = float(tree.weights[0]), tree.leaf_count
    return float(
        np.clip(
            min(500 * leaf_count / total_weight, math.sqrt(total_weight)),
            SMOOTHING_STRENGTHS[0],
            SMOOTHING_STRENGTHS[-1],
        )
    )
