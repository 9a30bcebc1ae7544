"""A boosted teacher model for distilling a scorecard from a small table.

Terms selected on a few hundred labels overfit. An ensemble of small, randomized trees averages out that
noise, so its probabilities are lower-variance targets for term selection.
"""

import math

import numpy as np

from rulewood.scorecard.logistic import LogisticProblem, expit
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import kernel, kernel_without_refcount

_DEPTH = 3
_MIN_CANDIDATE_SPLITS = 8
_LEARNING_RATE_RANGE = 0.1, 0.4
_ROWS_FOR_FULL_RATE = 20_000
_L2_REGULARIZATION = 5.0
_TREES_PER_CHECK = 20
_MAX_TREES = 1000
_EARLY_STOPPING_CHECKS = 3
_FIXED_POINT_TOTAL = 2.0**30


def predict_soft_labels(problem: LogisticProblem, folds: list[BoolArray], base_log_odds: float) -> FloatArray:
    """Return every row's probability from each fold's teacher, shaped (folds, rows).

    A fold's teacher is trained without that fold's rows.
    """
    rng = np.random.default_rng(0)
    # Larger tables tolerate a higher learning rate, and so need fewer trees.
    learning_rate = float(np.interp(len(problem.targets), (0, _ROWS_FOR_FULL_RATE), _LEARNING_RATE_RANGE))
    log_odds = np.full((len(folds), len(problem.targets)), base_log_odds)
    best_log_odds, best_loss, stalled_checks = log_odds.copy(), math.inf, 0
    for _ in range(_MAX_TREES // _TREES_PER_CHECK):
        for fold_log_odds, held_out in zip(log_odds, folds, strict=True):
            splits = _draw_random_splits(problem, rng)
            _boost_trees(
                problem.bins,
                problem.targets,
                problem.weights * ~held_out,
                *splits,
                learning_rate,
                fold_log_odds,
            )
        stalled_checks += 1
        if (loss := problem.compute_loss_from_log_odds((log_odds * folds).sum(axis=0))) < best_loss:
            best_log_odds, best_loss, stalled_checks = log_odds.copy(), loss, 0
        if stalled_checks == _EARLY_STOPPING_CHECKS:
            break
    return expit(best_log_odds)


def _draw_random_splits(problem: LogisticProblem, rng: np.random.Generator) -> tuple[IntArray, IntArray]:
    """Return random split features and masks, each shaped (trees, depth, candidates).

    A split uses a random row's bin: as a threshold if it is ordered, and alone otherwise.
    """
    shape = _TREES_PER_CHECK, _DEPTH, max(_MIN_CANDIDATE_SPLITS, len(problem.feature_bins) // 3)
    features = rng.integers(len(problem.feature_bins), size=shape)
    bins = problem.bins[features, rng.integers(len(problem.targets), size=shape)].astype(np.int64)
    ordered_bin_counts = np.array([feature_bins.ordered_bin_count for feature_bins in problem.feature_bins])[
        features
    ]
    return features, np.where(bins < ordered_bin_counts - 1, (2 << bins) - 1, 1 << bins)


@kernel
def _boost_trees(
    bins: IntArray,
    targets: FloatArray,
    weights: FloatArray,
    features: IntArray,
    masks: IntArray,
    learning_rate: float,
    log_odds: FloatArray,
) -> None:
    """Add gradient-boosted oblivious trees to `log_odds`, choosing each level's best candidate split.

    `bins` is shaped (features, rows), and `features` and `masks` (trees, depth, candidates).
    """
    row_count, unit = len(targets), (weights.sum() + 1e-300) / _FIXED_POINT_TOTAL
    derivatives, leaves = np.empty((2, row_count), np.int32), np.empty(row_count, np.uint8)
    sums, children = np.empty((1 << _DEPTH, 2)), np.empty(row_count, np.uint8)
    for tree in range(len(features)):
        for row in range(row_count):
            probability, weight = 1 / (1 + math.exp(-log_odds[row])), weights[row] / unit
            derivatives[0, row] = np.rint(weight * (targets[row] - probability))
            derivatives[1, row], leaves[row] = np.ceil(weight * probability * (1 - probability)), 0
        for level in range(_DEPTH):
            for leaf in range(1 << level):
                sums[leaf, 0], sums[leaf, 1] = _sum_leaf_derivatives(derivatives, leaves, np.uint8(leaf))
            best_candidate, best_gain = 0, -1.0
            for candidate in range(features.shape[2]):
                _split_leaves(
                    leaves, bins[features[tree, level, candidate]], masks[tree, level, candidate], children
                )
                gain = 0.0
                for leaf in range(1 << level):
                    gradient, hessian = _sum_leaf_derivatives(derivatives, children, np.uint8(2 * leaf + 1))
                    gain += gradient**2 / (hessian + _L2_REGULARIZATION / unit)
                    gain += (sums[leaf, 0] - gradient) ** 2 / (
                        sums[leaf, 1] - hessian + _L2_REGULARIZATION / unit
                    )
                if gain > best_gain:
                    best_candidate, best_gain = candidate, gain
            _split_leaves(
                leaves,
                bins[features[tree, level, best_candidate]],
                masks[tree, level, best_candidate],
                children,
            )
            leaves, children = children, leaves
        for leaf in range(len(sums)):
            gradient, hessian = _sum_leaf_derivatives(derivatives, leaves, np.uint8(leaf))
            sums[leaf, 0] = learning_rate * gradient / (hessian + _L2_REGULARIZATION / unit)
        for row in range(row_count):
            log_odds[row] += sums[leaves[row], 0]


@kernel_without_refcount
def _split_leaves(leaves: IntArray, column: IntArray, mask: int, children: IntArray) -> None:
    """Write each row's child index to `children`. Rows whose bin is in `mask` go to the odd child."""
    for row in range(len(leaves)):
        children[row] = 2 * leaves[row] + (mask >> column[row] & 1)


@kernel_without_refcount
def _sum_leaf_derivatives(derivatives: IntArray, leaves: IntArray, leaf: np.uint8) -> tuple[float, float]:
    """Return the gradient and hessian sums of `leaf`. `derivatives` is int32, so the loop vectorizes."""
    gradient = hessian = np.int32(0)
    for row in range(len(leaves)):
        gradient = np.int32(gradient + derivatives[0, row] * (leaves[row] == leaf))
        hessian = np.int32(hessian + derivatives[1, row] * (leaves[row] == leaf))
    return float(gradient), float(hessian)
