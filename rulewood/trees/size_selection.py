"""Chooses a tree's size and smoothing strength by cross-validation."""

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.trees.nodes import TreeNode
from rulewood.trees.smoothing import compute_smoothed_estimates, list_nodes_top_down
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray

MIN_ROWS_FOR_VALIDATION = 50
SMOOTHING_STRENGTHS = np.array([1.0, 3, 10, 30, 100])
MAX_FOLD_COUNT = 5
_FOLD_SEED = 2
_TARGET_VALIDATION_ROWS = 10_000
_TOLERANCE = 0.002


def choose_fold_count(row_count: int) -> int:
    """Return how many folds hold out `_TARGET_VALIDATION_ROWS` rows in total, up to `MAX_FOLD_COUNT`."""
    return min(-(-MAX_FOLD_COUNT * _TARGET_VALIDATION_ROWS // row_count), MAX_FOLD_COUNT)


def build_validation_folds(data: Dataset, fold_count: int | None = None) -> list[BoolArray]:
    """Return the mask of each fold's held-out rows: time periods if possible, or else hashed groups.

    Pass `fold_count` if `data` is one partition of a table. By default it depends on `len(data)`.
    """
    folds = _assign_time_periods(data)
    if folds is None:
        folds = (data.hash_groups(_FOLD_SEED) * MAX_FOLD_COUNT).astype(np.int8)
    return [folds == fold for fold in range(fold_count or choose_fold_count(len(data)))]


def _assign_time_periods(data: Dataset) -> IntArray | None:
    """Return each row's period, latest first, or None if `data` has groups or too few distinct times."""
    if data.times is None or data.groups is not None:
        return None
    _, inverse, counts = np.unique(-data.times, return_inverse=True, return_counts=True)
    periods = ((counts.cumsum() - counts / 2) * MAX_FOLD_COUNT / len(data)).astype(np.int8)
    return periods[inverse] if len(np.unique(periods)) == MAX_FOLD_COUNT else None


def sum_loss_curves(curves: list[FloatArray]) -> FloatArray:
    """Sum the folds' `compute_losses_by_size` curves, padding shorter ones with their last row."""
    sizes = np.arange(max(map(len, curves)))
    losses: FloatArray = np.sum([curve.take(sizes, axis=0, mode="clip") for curve in curves], axis=0)
    return losses


def choose_tree_size(curves: list[FloatArray]) -> tuple[int, float]:
    """Return the smallest split count with nearly the best loss, and its best smoothing strength."""
    losses = sum_loss_curves(curves)
    min_losses = losses.min(axis=1)
    split_count = int(
        np.argmax(min_losses <= min_losses.min() + _TOLERANCE * (min_losses[0] - min_losses.min()))
    )
    return split_count, float(SMOOTHING_STRENGTHS[losses[split_count].argmin()])


def compute_losses_by_size(
    root: TreeNode, splits: list[TreeNode], held_out_sums: FloatArray, statistics: TargetStatistics
) -> FloatArray:
    """Return the held-out loss of each prefix of `splits`, shaped (splits + 1, smoothing strengths).

    `held_out_sums` is shaped (nodes, sums), in `list_nodes_top_down` order.
    """
    losses = statistics.compute_prediction_losses(
        held_out_sums[:, None, :], compute_smoothed_estimates(root, splits, SMOOTHING_STRENGTHS, statistics)
    )
    node_indexes = {node: index for index, node in enumerate(list_nodes_top_down(root, splits))}
    changes = -losses[[node_indexes[node] for node in splits]]
    parent_indexes = np.repeat(np.arange(len(splits)), [len(node.children) for node in splits] or 0)
    np.add.at(changes, parent_indexes, losses[1:])
    return np.concatenate([losses[:1], changes]).cumsum(axis=0)
