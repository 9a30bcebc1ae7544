"""L2-regularized logistic regression on conjunctions of binned features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import TypeAlias

import numpy as np

from rulewood.scorecard.feature_bins import FeatureBins
from rulewood.utils import bitsets as bits
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray

Term: TypeAlias = tuple[tuple[int, int], ...]
"""A rule's conditions, as (feature, mask) in order of feature."""
Coefficients: TypeAlias = dict[Term, float]
"""Each term's coefficient in the log odds of the adverse class. The intercept, the empty term, is first."""

_INTERCEPT_PENALTY = 1e-3
_MAX_NEWTON_STEP = 2.0
_HESSIAN_BITS = 10
_MAX_CHUNK_ROWS = 2**17
"""The bitset index of the bins is as large as the table, so a large table is processed in chunks."""


@dataclass(frozen=True)
class LogisticProblem:
    """Binned training rows, with their targets and weights."""

    feature_bins: list[FeatureBins]
    bins: IntArray
    """Shaped (features, rows)."""
    targets: FloatArray
    """1 for an adverse row and 0 for any other, or a teacher's soft label."""
    weights: FloatArray

    def take_rows(self, rows: BoolArray) -> "LogisticProblem":
        """Return the problem restricted to the mask `rows`."""
        bins = self.bins.compress(rows, axis=1)
        return replace(self, bins=bins, targets=self.targets[rows], weights=self.weights[rows])

    @cached_property
    def bin_offsets(self) -> IntArray:
        """Return the index of each feature's first bin, followed by the total bin count."""
        return np.cumsum([0, *(len(feature_bins.bin_weights) for feature_bins in self.feature_bins)])

    @cached_property
    def row_major_bins(self) -> IntArray:
        """Return `bins` transposed to a contiguous (rows, features) array."""
        return np.ascontiguousarray(self.bins.T)

    @cached_property
    def _cumulative_bitsets(self) -> IntArray:
        """Return, for each bin, the bitset of the rows in it or in an earlier bin of its feature."""
        return bits.build_cumulative_bitsets(self.bins, self.bin_offsets)

    def build_row_bitsets(self, terms: list[Term]) -> IntArray:
        """Return the bitset of the rows that match each term, shaped (terms, words)."""
        if len(self.targets) > _MAX_CHUNK_ROWS:
            return np.hstack(
                [
                    replace(chunk, bins=chunk.bins.copy()).build_row_bitsets(terms)
                    for chunk in self._iter_chunks()
                ]
            )
        conditions = [(term_index, *condition) for term_index, term in enumerate(terms) for condition in term]
        condition_array = np.array(conditions, np.int64).reshape(-1, 3)
        return bits.build_term_bitsets(
            condition_array, self._cumulative_bitsets, self.bin_offsets, len(terms)
        )

    def get_monotone_sign(self, term: Term) -> int | None:
        """Return the coefficient sign that keeps `term` monotone: 0 if either does, and None if neither."""
        signs = set()
        for feature, mask in term:
            feature_bins = self.feature_bins[feature]
            if feature_bins.monotone_direction and (direction := feature_bins.get_mask_direction(mask)) != 0:
                if direction is None:
                    return None
                signs.add(direction * feature_bins.monotone_direction)
        return None if len(signs) > 1 else sum(signs)

    def compute_log_odds(self, bitsets: IntArray, values: FloatArray) -> FloatArray:
        """Return each row's sum of the coefficient `values` of the `bitsets` that contain it."""
        return bits.sum_by_row(bitsets, values, len(self.targets))

    def compute_gradients_and_hessians(self, log_odds: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each row's gradient and negated hessian of the log-likelihood."""
        probabilities = expit(log_odds)
        return self.weights * (self.targets - probabilities), self.weights * probabilities * (
            1 - probabilities
        )

    def compute_loss(self, coefficients: Coefficients) -> float:
        """Return the total weighted log loss of `coefficients`."""
        return self.compute_loss_from_log_odds(
            self.compute_log_odds(
                self.build_row_bitsets(list(coefficients)), to_coefficient_array(coefficients)
            )
        )

    def compute_loss_from_log_odds(self, log_odds: FloatArray) -> float:
        """Return the total weighted log loss of the per-row `log_odds`."""
        softplus = np.maximum(log_odds, 0) + np.log(1 + np.exp(-abs(log_odds)))  # Quicker than logaddexp.
        return float((self.weights * (softplus - self.targets * log_odds)).sum())

    def refit_coefficients(
        self, coefficients: Coefficients, penalty: float, tolerance: float
    ) -> Coefficients:
        """Refit the terms of `coefficients`, dropping any whose sign violates a monotone constraint."""
        terms, values = list(coefficients), to_coefficient_array(coefficients)
        while True:
            values = self._solve_newton(
                self.build_row_bitsets(terms), values, build_l2_penalties(len(terms), penalty), tolerance
            )
            signed_values = values * [self.get_monotone_sign(term) for term in terms]
            if signed_values.min() >= 0:
                return dict(zip(terms, values.tolist(), strict=True))
            del terms[worst_index := int(signed_values.argmin())]
            values = np.delete(values, worst_index)

    def fit_intercept_shift(self, bitsets: IntArray, values: FloatArray) -> float:
        """Return the log-odds shift that makes the expected adverse weight equal the observed one."""
        shift = 0.0
        for _ in range(3):
            derivatives = (
                chunk.compute_gradients_and_hessians(chunk.compute_log_odds(chunk_bitsets, values) + shift)
                for chunk, chunk_bitsets in self._iter_chunks_with_bitsets(bitsets)
            )
            gradient, hessian = sum(np.sum(pair, axis=1) for pair in derivatives) + np.array(
                [0, _INTERCEPT_PENALTY]
            )
            shift += float(np.clip(gradient / hessian, -1, 1))
        return shift

    def _iter_chunks(self) -> Iterator["LogisticProblem"]:
        """Yield the problem in chunks of at most `_MAX_CHUNK_ROWS` rows."""
        for start in range(0, len(self.targets), _MAX_CHUNK_ROWS):
            rows = slice(start, start + _MAX_CHUNK_ROWS)
            yield LogisticProblem(
                self.feature_bins, self.bins[:, rows], self.targets[rows], self.weights[rows]
            )

    def _iter_chunks_with_bitsets(self, bitsets: IntArray) -> Iterator[tuple["LogisticProblem", IntArray]]:
        """Yield each chunk with its slice of `bitsets`."""
        word_count = _MAX_CHUNK_ROWS // 64
        for start, chunk in zip(count(0, word_count), self._iter_chunks()):
            yield chunk, np.ascontiguousarray(bitsets[:, start : start + word_count])

    def _solve_newton(
        self, bitsets: IntArray, values: FloatArray, l2_penalties: FloatArray, tolerance: float
    ) -> FloatArray:
        """Run damped Newton iterations from `values` until the largest step is below `tolerance`."""
        for _ in range(30):
            gradient, hessian = -l2_penalties * values, np.zeros((len(bitsets), len(bitsets)))
            for chunk, chunk_bitsets in self._iter_chunks_with_bitsets(bitsets):
                row_gradients, row_hessians = chunk.compute_gradients_and_hessians(
                    chunk.compute_log_odds(chunk_bitsets, values)
                )
                bit_planes, unit = bits.build_bit_planes(row_hessians, _HESSIAN_BITS)
                hessian += bits.compute_weighted_overlaps(chunk_bitsets, chunk_bitsets, bit_planes) * unit
                gradient += bits.sum_by_bitset(chunk_bitsets, row_gradients)
            hessian += np.diag(l2_penalties + 1e-12 * hessian[0, 0])
            step = np.linalg.solve(hessian, gradient)
            max_step = float(abs(step).max())
            values = values + step / max(max_step / _MAX_NEWTON_STEP, 1)
            if max_step < tolerance:
                break
        return values


def to_coefficient_array(coefficients: Coefficients) -> FloatArray:
    """Return the values of `coefficients` as an array, in term order."""
    return np.array(list(coefficients.values()))


def build_l2_penalties(term_count: int, penalty: float) -> FloatArray:
    """Return each term's L2 penalty. The intercept's is near zero."""
    return np.array([_INTERCEPT_PENALTY] + [penalty] * (term_count - 1))


def expit(log_odds: FloatArray) -> FloatArray:
    """Return the logistic function of `log_odds`, which is first clipped to [-30, 30]."""
    probabilities: FloatArray = 1 / (1 + np.exp(-log_odds.clip(-30, 30)))
    return probabilities
