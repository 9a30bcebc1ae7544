"""Stepwise term search. Each round proposes terms, then adds and swaps them using a quadratic loss model."""

from dataclasses import dataclass, field

import numpy as np

from rulewood.scorecard.candidates import MAX_CONDITIONS, propose_terms, remove_condition
from rulewood.scorecard.logistic import (
    Coefficients,
    LogisticProblem,
    Term,
    build_l2_penalties,
    to_coefficient_array,
)
from rulewood.utils import bitsets as bits
from rulewood.utils.array_types import FloatArray

COARSE_TOLERANCE = 0.5
"""The Newton tolerance for coefficients that will be refitted."""
_MAX_PARENTS = 16
_MAX_RUNNERS_UP = 4
_HESSIAN_BITS = 6
_EXTRA_MOVES = 16


@dataclass
class TermSearch:
    """The penalties and the state between rounds of a stepwise search."""

    problem: LogisticProblem
    min_support: float
    l2_penalty: float
    condition_penalty: float
    """The minimum log-likelihood gain per condition."""
    _runners_up: list[Term] = field(default_factory=list)
    _last_tried: dict[Term, int] = field(default_factory=dict)
    _round: int = 0

    def run_round(self, coefficients: Coefficients, max_terms: int) -> Coefficients:
        """Improve `coefficients` by one round, and return at most `max_terms` terms."""
        problem, values = self.problem, to_coefficient_array(coefficients)
        gradients, hessians = problem.compute_gradients_and_hessians(
            problem.compute_log_odds(problem.build_row_bitsets(list(coefficients)), values)
        )
        min_weight = self.min_support * float(problem.weights.sum())
        row_statistics = np.stack([gradients, hessians, problem.weights])
        terms = [
            *coefficients,
            *propose_terms(
                problem, coefficients, self._select_parents(coefficients), row_statistics, min_weight
            ),
        ]
        pool = _CandidatePool(self, terms, values, row_statistics, min_weight)
        for _ in range(max_terms - len(coefficients) + _EXTRA_MOVES):
            if not pool.apply_best_move(max_terms):
                break
        ranking = (terms[index] for index in np.argsort(-pool.gains, kind="stable"))
        self._runners_up = [term for term in ranking if len(term) < MAX_CONDITIONS][:_MAX_RUNNERS_UP]
        solution = zip(pool.selected, pool.solve()[1].tolist(), strict=True)
        # The quadratic model is only locally accurate, so refit exactly before the next round.
        initial = {terms[index]: value for index, value in solution}
        if problem.compute_loss(initial) > problem.compute_loss(coefficients):
            initial = {term: coefficients.get(term, 0.0) for term in initial}
        return problem.refit_coefficients(initial, self.l2_penalty, COARSE_TOLERANCE)

    def _select_parents(self, coefficients: Coefficients) -> list[Term]:
        """Return the terms to extend: the last round's runners-up, and the least recently tried subterms."""
        candidates = [term for term in coefficients if len(term) < MAX_CONDITIONS]
        candidates += [remove_condition(term, feature) for term in coefficients for feature, _ in term]
        queue = sorted(dict.fromkeys(candidates), key=lambda term: self._last_tried.get(term, 0))
        parents = list(dict.fromkeys([(), *self._runners_up, *queue[:_MAX_PARENTS]]))
        self._round += 1
        self._last_tried |= dict.fromkeys(parents, self._round)
        return parents


class _CandidatePool:
    """Candidate terms, with a second-order expansion of the loss around the coefficients of the first few."""

    def __init__(
        self,
        search: TermSearch,
        terms: list[Term],
        values: FloatArray,
        row_statistics: FloatArray,
        min_weight: float,
    ):
        problem, selected_count = search.problem, len(values)
        self._bitsets = problem.build_row_bitsets(terms)
        self._bit_planes, self._unit = bits.build_bit_planes(row_statistics[1], _HESSIAN_BITS)
        self.selected = list(range(selected_count))
        self.gains = np.zeros(len(terms))
        self._hessian_rows = (
            bits.compute_weighted_overlaps(self._bitsets[:selected_count], self._bitsets, self._bit_planes)
            * self._unit
        )
        self._gradients = bits.sum_by_bitset(self._bitsets, row_statistics[0]) + values @ self._hessian_rows
        self._l2_penalties = (
            build_l2_penalties(len(terms), search.l2_penalty) + 1e-9 * self._hessian_rows[0, 0]
        )
        self._hessian_diagonal = self._hessian_rows[0] + self._l2_penalties
        self._signs = np.array([problem.get_monotone_sign(term) for term in terms])
        self._term_penalties = search.condition_penalty * np.array([len(term) for term in terms], np.float64)
        # Of two complementary terms, prefer the one that matches fewer rows: it is easier to read.
        self._term_penalties += (
            search.condition_penalty * 0.1 * self._hessian_diagonal / self._hessian_diagonal[0]
        )
        self._weights, self._min_weight = row_statistics[2], min_weight

    def solve(self) -> tuple[FloatArray, FloatArray]:
        """Return the inverse hessian of the selected terms, and their optimal coefficients."""
        inverse = np.linalg.inv(
            self._hessian_rows[:, self.selected] + np.diag(self._l2_penalties[self.selected])
        )
        return inverse, inverse @ self._gradients[self.selected]

    def apply_best_move(self, max_terms: int) -> bool:
        """Drop a term whose gain is below its penalty, or add or swap one. Return False if no move gains."""
        inverse, values = self.solve()
        variances = inverse.diagonal()
        net_gains = values**2 / variances / 2 - self._term_penalties[self.selected]
        net_gains[0] = np.inf
        if net_gains.min() < 0:
            del self.selected[removed_index := int(net_gains.argmin())]
            self._hessian_rows = np.delete(self._hessian_rows, removed_index, axis=0)
            return True
        projection = inverse @ self._hessian_rows
        # Each term's residual gradient and hessian, given the selected terms.
        gradients, hessians = (
            self._gradients - values @ self._hessian_rows,
            self._hessian_diagonal - (projection * self._hessian_rows).sum(axis=0),
        )
        self.gains = self._compute_net_gains(gradients, hessians)
        if len(self.selected) < max_terms and self.gains.max() > 0:
            if self._check_support(term := int(self.gains.argmax())):
                self.selected.append(term)
                self._hessian_rows = np.vstack([self._hessian_rows, self._compute_hessian_row(term)])
            return True
        swap_gains = self._compute_net_gains(
            gradients + projection * (values / variances)[:, None],
            hessians + projection**2 / variances[:, None],
        )
        swap_gains -= net_gains[:, None]
        removed_index, term = divmod(int(swap_gains.argmax()), len(gradients))
        if swap_gains[removed_index, term] <= 1e-4:
            return False
        if self._check_support(term):
            self.selected[removed_index], self._hessian_rows[removed_index] = (
                term,
                self._compute_hessian_row(term),
            )
        return True

    def _check_support(self, term: int) -> bool:
        """Return whether `term` has the minimum support. If not, exclude every term that lacks it."""
        if bits.sum_by_bitset(self._bitsets[term : term + 1], self._weights)[0] >= self._min_weight:
            return True
        is_unsupported = bits.sum_by_bitset(self._bitsets, self._weights) < self._min_weight
        is_unsupported[self.selected] = False
        self._term_penalties[is_unsupported] = np.inf
        return False

    def _compute_net_gains(self, gradients: FloatArray, hessians: FloatArray) -> FloatArray:
        """Return each term's gain minus its penalty, or -inf if it is selected or has the wrong sign."""
        net_gains: FloatArray = (
            gradients**2 / np.maximum(hessians, self._l2_penalties) / 2 - self._term_penalties
        )
        net_gains[gradients * self._signs < 0] = -np.inf
        net_gains[..., self.selected] = -np.inf
        return net_gains

    def _compute_hessian_row(self, term: int) -> FloatArray:
        """Return the hessian entries between `term` and every candidate."""
        return (
            bits.compute_weighted_overlaps(
                self._bitsets[term : term + 1], self._bitsets, self._bit_planes
            ).ravel()
            * self._unit
        )
