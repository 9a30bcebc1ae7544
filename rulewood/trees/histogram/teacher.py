"""A fast boosted ensemble for binary targets, whose probabilities are far less noisy than the labels.

Its trees are oblivious: all nodes of a level use the same split, which is fast and resists overfitting. It is
used only in training, and is not stored in the model.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rulewood.trees.histogram.histograms import BinnedTable
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import kernel, kernel_without_refcount

_DEPTH = 5
_MAX_TREES, _TREES_PER_CHECK, _EARLY_STOPPING_CHECKS = 150, 5, 2
_LEARNING_RATE = 0.25
_L2_REGULARIZATION = 10.0
_ROW_FRACTION, _FEATURE_FRACTION, _MIN_FEATURES = 0.5, 0.4, 3
_MAX_ROWS_PER_TREE = 10_000
_PRIOR_ROWS = 20
_MAX_RANK, _MAX_ORDERED_RANK, _RANKS_PER_BUCKET = 255, 223, 8
_BUCKET_COUNT = _MAX_RANK // _RANKS_PER_BUCKET + 2


@dataclass(frozen=True)
class ObliviousBooster:
    """An average of gradient-boosted models, one per cross-validation fold."""

    fold_models: list["_FoldModel"]
    tree_count: int
    held_out_loss: float

    @classmethod
    def fit(cls, table: BinnedTable, weights: FloatArray, folds: list[BoolArray]) -> "ObliviousBooster":
        """Train one model per fold, with early stopping on their total held-out loss."""
        models = [_FoldModel(table, weights, fold, seed) for seed, fold in enumerate(folds)]
        losses = [sum(model.compute_held_out_loss() for model in models)]
        for _ in range(_MAX_TREES // _TREES_PER_CHECK):
            for model in models * _TREES_PER_CHECK:
                model.add_tree()
            losses.append(sum(model.compute_held_out_loss() for model in models))
            if len(losses) - np.argmin(losses) > _EARLY_STOPPING_CHECKS:
                break
        return cls(models, int(np.argmin(losses)) * _TREES_PER_CHECK, min(losses))

    def predict_probabilities(self, bins: IntArray) -> FloatArray:
        """Return the probability of the second class for `bins`, shaped (features, rows)."""
        return _compute_sigmoid(
            np.mean([model.predict_log_odds(bins, self.tree_count) for model in self.fold_models], axis=0)
        )


class _FoldModel:
    """Boosted oblivious trees, trained without one fold's rows."""

    def __init__(self, table: BinnedTable, weights: FloatArray, held_out: BoolArray, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._labels, self._weights = table.target_statistics.classes.astype(np.float64), weights
        self._held_out, self._train_rows = np.flatnonzero(held_out), np.flatnonzero(~held_out)
        train_weights = weights * ~held_out
        positives = train_weights * self._labels
        base_rate = (positives.sum() + 0.5) / (train_weights.sum() + 1)
        self._bin_ranks = []
        for bins, bin_count, ordered_count in zip(
            table.bins, table.binning.bin_counts, table.binning.ordered_bin_counts, strict=True
        ):
            rates = np.bincount(bins, positives, bin_count) + _PRIOR_ROWS * base_rate
            rates /= np.bincount(bins, train_weights, bin_count) + _PRIOR_ROWS
            self._bin_ranks.append(_rank_bins(ordered_count, rates[ordered_count:]))
        self._rank_bins = self._convert_to_ranks(table.bins)
        self._base_log_odds = np.log(base_rate / (1 - base_rate))
        self._scores = np.full(len(weights), self._base_log_odds)
        self._trees: list[tuple[IntArray, FloatArray]] = []

    def add_tree(self) -> None:
        """Fit one tree to a random sample of rows and features, and update every row's score."""
        row_fraction = min(_ROW_FRACTION, _MAX_ROWS_PER_TREE / max(len(self._train_rows), 1))
        rows = self._train_rows[self._rng.random(len(self._train_rows)) < row_fraction]
        feature_count = len(self._rank_bins)
        candidate_count = max(round(feature_count * _FEATURE_FRACTION), _MIN_FEATURES)
        draws = self._rng.random((_DEPTH, feature_count + 1))
        offsets = (draws[:, 0] * _RANKS_PER_BUCKET).astype(np.int64)
        candidates = draws[:, 1:].argsort()[:, :candidate_count].copy()
        probabilities, weights = _compute_sigmoid(self._scores[rows]), self._weights[rows]
        gradients, hessians = (
            (self._labels[rows] - probabilities) * weights,
            probabilities * (1 - probabilities) * weights,
        )
        self._trees.append(tree := _fit_tree(self._rank_bins, rows, gradients, hessians, candidates, offsets))
        _add_scores(self._rank_bins, *tree, self._scores)

    def compute_held_out_loss(self) -> float:
        """Return the total weighted log loss on the held-out rows."""
        scores, labels = self._scores[self._held_out], self._labels[self._held_out]
        return float(((np.logaddexp(0, scores) - labels * scores) * self._weights[self._held_out]).sum())

    def predict_log_odds(self, bins: IntArray, tree_count: int) -> FloatArray:
        """Return the log odds of the first `tree_count` trees for `bins`, shaped (features, rows)."""
        ranks, scores = self._convert_to_ranks(bins), np.full(bins.shape[1], self._base_log_odds)
        for tree in self._trees[:tree_count]:
            _add_scores(ranks, *tree, scores)
        return scores

    def _convert_to_ranks(self, bins: IntArray) -> IntArray:
        """Map `bins`, shaped (features, rows), to their uint8 ranks."""
        return np.array([ranks.take(column) for ranks, column in zip(self._bin_ranks, bins, strict=True)])


def _rank_bins(ordered_count: int, unordered_rates: FloatArray) -> IntArray:
    """Return a uint8 rank for each bin: ordered bins in order, then unordered bins by their positive rate."""
    unordered_ranks = _build_rank_grid(
        _MAX_ORDERED_RANK + _RANKS_PER_BUCKET if ordered_count else 0, _MAX_RANK, len(unordered_rates)
    )
    positions = unordered_rates.argsort(kind="stable").argsort()
    return np.concatenate([_build_rank_grid(0, _MAX_ORDERED_RANK, ordered_count), unordered_ranks[positions]])


@lru_cache
def _build_rank_grid(lowest: int, highest: int, count: int) -> IntArray:
    """Return `count` evenly spaced uint8 ranks from `lowest` to `highest`."""
    return np.linspace(lowest, highest, count).astype(np.uint8)


def _compute_sigmoid(scores: FloatArray) -> FloatArray:
    """Convert the log odds `scores` to probabilities."""
    probabilities: FloatArray = 1 / (1 + np.exp(-scores))
    return probabilities


@kernel
def _fit_tree(
    ranks: IntArray,
    rows: IntArray,
    gradients: FloatArray,
    hessians: FloatArray,
    candidates: IntArray,
    offsets: IntArray,
) -> tuple[IntArray, FloatArray]:
    """Fit an oblivious tree. Return each level's feature and threshold, and each leaf's Newton step.

    `ranks` is shaped (features, rows), and ranks >= the threshold go high. A level searches its `candidates`
    features in coarse buckets of ranks, which `offsets` shifts so that every cut can be reached.
    """
    level_splits = np.zeros((_DEPTH, 2), np.int64)
    leaves = np.zeros(len(rows), np.uint8)
    sums, gains = np.zeros(_BUCKET_COUNT << _DEPTH), np.empty(_BUCKET_COUNT)
    for level in range(_DEPTH):
        best_gain, offset = -1.0, np.uint64(offsets[level])
        for feature in candidates[level]:
            column = ranks[feature]
            for position in range(len(rows)):
                bucket = (column[np.uint64(rows[position])] + offset) // np.uint64(_RANKS_PER_BUCKET)
                index = np.uint64(2) * (np.uint64(_BUCKET_COUNT) * leaves[position] + bucket)
                gradient, hessian = gradients[position], hessians[position]
                sums[index] += gradient
                sums[index + np.uint64(1)] += hessian
            _compute_cut_gains(sums, 1 << level, gains)
            for last_low in range(_BUCKET_COUNT):
                if gains[last_low] > best_gain:
                    best_gain, level_splits[level, 0] = gains[last_low], feature
                    level_splits[level, 1] = (last_low + 1) * _RANKS_PER_BUCKET - offsets[level]
        column, threshold = ranks[level_splits[level, 0]], level_splits[level, 1]
        for position in range(len(rows)):
            leaves[position] = 2 * leaves[position] + (column[np.uint64(rows[position])] >= threshold)
    leaf_values, leaf_hessians = np.zeros(1 << _DEPTH), np.zeros(1 << _DEPTH)
    for position in range(len(rows)):
        leaf_values[leaves[position]] += gradients[position]
        leaf_hessians[leaves[position]] += hessians[position]
    for leaf in range(len(leaf_values)):
        leaf_values[leaf] *= _LEARNING_RATE / (leaf_hessians[leaf] + _L2_REGULARIZATION)
    return level_splits, leaf_values


@kernel_without_refcount
def _compute_cut_gains(sums: FloatArray, node_count: int, gains: FloatArray) -> None:
    """Fill `gains` with the gain of a cut after each bucket, and zero `sums`.

    `sums` is a flattened (nodes, buckets, 2) array of gradients and hessians.
    """
    for bucket in range(_BUCKET_COUNT):
        gains[bucket] = 0
    for node in range(node_count):
        node_sums, gradient, hessian = sums[2 * _BUCKET_COUNT * node :], 0.0, 0.0
        for bucket in range(_BUCKET_COUNT):
            gradient, hessian = gradient + node_sums[2 * bucket], hessian + node_sums[2 * bucket + 1]
            node_sums[2 * bucket], node_sums[2 * bucket + 1] = gradient, hessian
        for bucket in range(_BUCKET_COUNT):
            low_gradient, low_hessian = node_sums[2 * bucket], node_sums[2 * bucket + 1]
            gains[bucket] += low_gradient**2 / (low_hessian + _L2_REGULARIZATION)
            gains[bucket] += (gradient - low_gradient) ** 2 / (hessian - low_hessian + _L2_REGULARIZATION)
        for index in range(2 * _BUCKET_COUNT):
            node_sums[index] = 0


@kernel
def _add_scores(ranks: IntArray, level_splits: IntArray, leaf_values: FloatArray, scores: FloatArray) -> None:
    """Add one tree's leaf value to each row's score. `ranks` is shaped (features, rows)."""
    leaves = np.zeros(len(scores), np.uint8)
    for level in range(_DEPTH):
        column, threshold = ranks[level_splits[level, 0]], np.int16(level_splits[level, 1])
        for row in range(len(leaves)):
            leaves[row] = 2 * leaves[row] + (column[row] >= threshold)
    for row in range(len(leaves)):
        scores[row] += leaf_values[leaves[row]]
