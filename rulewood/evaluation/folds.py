"""Train/test splits: holdout, k-fold, forward-chaining and bootstrap.

No split divides a group. If the rows have times, holdout and k-fold splits test only on later rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.errors import DataError
from rulewood.evaluation.outcomes import LabeledPredictions, score_rows
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class Fold:
    """A training set and a test set. It is self-contained and picklable, so it can run on a worker."""

    training: Dataset
    test: Dataset

    def evaluate_learner(self, learner: Learner) -> LabeledPredictions:
        """Fit `learner` on the training set, and return its predictions for the test set."""
        return LabeledPredictions.from_result(score_rows(learner.fit(self.training), self.test), self.test)


def split_holdout(data: Dataset, test_fraction: float, seed: int) -> Fold:
    """Hold out about `test_fraction` of `data`: the latest rows if it has times, or a stratified sample."""
    if data.times is not None:
        return next(_iter_forward_folds(data, data.times, np.array([1 - test_fraction])))
    order, unit_indexes = _shuffle_units(data, seed)
    test_unit_count = min(max(round(test_fraction * len(order)), 1), len(order) - 1)
    test_units = order[((np.arange(test_unit_count) + 0.5) * len(order) / test_unit_count).astype(np.intp)]
    return _split_by_mask(data, np.isin(unit_indexes, test_units))


def split_k_fold(data: Dataset, fold_count: int, seed: int) -> Iterator[Fold]:
    """Return stratified folds, or forward-chaining folds if `data` has times.

    `fold_count` must not exceed `count_sampling_units(data)`. Tied times can result in fewer folds.
    """
    if data.times is not None:
        return _iter_forward_folds(data, data.times, np.arange(1, fold_count + 1) / (fold_count + 1))
    order, unit_indexes = _shuffle_units(data, seed)
    fold_indexes = (order.argsort() % fold_count)[unit_indexes]
    return (_split_by_mask(data, fold_indexes == fold) for fold in range(fold_count))


def iter_bootstrap_folds(data: Dataset, round_count: int, seed: int) -> Iterator[Fold]:
    """Yield folds that train on a sample drawn with replacement and test on the out-of-bag rows."""
    order, unit_indexes = _shuffle_units(data, seed)
    rng = np.random.default_rng(seed)
    for _ in range(round_count):
        draw_counts = np.ones(len(order), np.intp)
        while draw_counts.all():
            draw_counts = np.bincount(rng.integers(len(order), size=len(order)), minlength=len(order))
        # Use weights, not duplicate rows, which would leak across a learner's internal validation split.
        weights = np.zeros(len(data.table_target))
        weights[data.row_indexes] = draw_counts[unit_indexes] * (
            1.0 if data.weights is None else data.weights
        )
        yield Fold(
            replace(data, table_weights=weights).take_rows(draw_counts[unit_indexes] > 0),
            data.take_rows(draw_counts[unit_indexes] == 0),
        )


def count_sampling_units(data: Dataset) -> int:
    """Return the number of groups, or of rows if `data` has no groups."""
    return len(data) if data.groups is None else len(np.unique(data.groups))


def _shuffle_units(data: Dataset, seed: int) -> tuple[IntArray, IntArray]:
    """Return the sampling units (groups or rows) shuffled within each class, and each row's unit index."""
    hashes, unit_indexes = data.hash_rows(seed), np.arange(len(data))
    strata = data.target if data.schema.labels else np.zeros(len(data))
    if data.groups is not None:
        _, first_rows, unit_indexes = np.unique(data.groups, return_index=True, return_inverse=True)
        hashes, strata = hashes[first_rows], np.bincount(unit_indexes, strata) / np.bincount(unit_indexes)
    if len(hashes) < 2:
        raise DataError("Every row has the same `group`, so none can be held out.")
    order = hashes.argsort()
    return order[strata[order].argsort(kind="stable")], unit_indexes


def _split_by_mask(data: Dataset, test_mask: BoolArray) -> Fold:
    """Return a fold that tests on the rows in `test_mask` and trains on the rest."""
    return Fold(data.take_rows(~test_mask), data.take_rows(test_mask))


def _iter_forward_folds(data: Dataset, times: FloatArray, start_fractions: FloatArray) -> Iterator[Fold]:
    """Yield forward-chaining folds, each testing on one period and training on the earlier rows.

    A period starts at the time nearest to each of `start_fractions` of the rows, so tied times stay together.
    Groups that occur in the test period are removed from its training set.
    """
    distinct_times, counts = np.unique(times, return_counts=True)
    if len(distinct_times) < 2:
        raise DataError("Every row has the same `time`, so there are no later rows to hold out.")
    cumulative_fractions = counts.cumsum()[:-1] / len(times)
    starts = sorted(
        {distinct_times[1 + abs(cumulative_fractions - fraction).argmin()] for fraction in start_fractions}
    )
    for start, end in pairwise([*starts, np.inf]):
        training_mask, test_mask = times < start, (times >= start) & (times < end)
        if data.groups is not None:
            training_mask &= ~np.isin(data.groups, data.groups[test_mask])
        if not training_mask.any():
            raise DataError(
                "Every earlier `group` recurs in the held-out `time`, which leaves no rows to learn "
                "from. Give only one of the two, and `ignore` the other column."
            )
        yield Fold(data.take_rows(training_mask), data.take_rows(test_mask))
