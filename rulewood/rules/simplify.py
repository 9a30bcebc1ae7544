"""Rule simplification as in C4.5rules: prune each rule's conditions, and then prune the rules."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from rulewood.core.dataset import Dataset
from rulewood.errors import OptionError
from rulewood.rules.conditions import Condition, Interval, intersect_conditions
from rulewood.rules.decision_lists import build_decision_list
from rulewood.rules.likelihood import compute_likelihood_gain, compute_pessimistic_precision
from rulewood.rules.matcher import RuleMatcher
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import kernel

_MIN_GAIN_PER_CONDITION = 0.5
_MAX_SAMPLE_ROWS = 200_000
_BATCH_SIZE = 1024


class _CandidateRule(NamedTuple):
    """A pruned rule: its class index and the indexes of its tests. Sorts by `error` first."""

    error: float
    """The pessimistic error rate."""
    label: int
    tests: tuple[int, ...]


def simplified(rule_set: RuleSet, data: Dataset) -> RuleSet:
    """Simplify a rule set by removing the conditions and rules that do not significantly improve it.

    Args:
        rule_set: A `unique` or `first` rule set that predicts classes.
        data: The training data. Pruning uses a sample of at most 200,000 rows.

    Returns:
        A `first` rule set with a default rule, and with statistics from all of `data`.

    Raises:
        OptionError: If the target is numeric or `rule_set` is a `sum` set.
    """
    if not data.schema.labels or rule_set.hit_policy is HitPolicy.SUM:
        raise OptionError("Only rules that predict a class can be simplified.")
    probabilities = np.array([rule.probabilities for rule in rule_set.rules])
    sample = data.sample_rows(_MAX_SAMPLE_ROWS)
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights.copy()
    if len(set(probabilities.argmax(axis=1))) == 1:
        # Every rule predicts the same class, so error-based pruning would drop all. Balance the classes.
        totals = np.bincount(sample.class_indexes, weights, probabilities.shape[1])
        class_weights = np.divide(totals.mean(), totals, out=np.zeros_like(totals), where=totals > 0)
        probabilities, weights = probabilities * class_weights, weights * class_weights[sample.class_indexes]

    test_indexes: dict[Condition, int] = {}
    rule_tests = [
        [
            test_indexes.setdefault(test, len(test_indexes))
            for condition in rule.conditions
            for test in _split_into_bounds(condition)
        ]
        for rule in rule_set.rules
    ]
    tests = list(test_indexes)
    if not tests:
        return build_decision_list([], data)
    pruner = _RulePruner(_compute_match_bits(tests, sample), sample.class_indexes, weights)
    candidates = set(map(pruner.prune_tests, rule_tests, probabilities.argmax(axis=1).tolist()))
    selected_rules = pruner.select_rules(sorted(candidate for candidate in candidates if candidate.tests))
    return build_decision_list(
        (_merge_tests_by_feature([tests[test] for test in candidate.tests]) for candidate in selected_rules),
        data,
    )


class _RulePruner:
    """Prunes tests and rules on a sample, given the bitset of the rows that each test matches."""

    def __init__(self, match_bits: IntArray, class_indexes: IntArray, weights: FloatArray) -> None:
        self._match_bits, self._class_indexes, self._weights = match_bits, class_indexes, weights
        self._test_penalty = math.log(1 + weights.sum()) / 2  # The Bayesian information criterion.

    def prune_tests(self, tests: list[int], label: int) -> _CandidateRule:
        """Remove the lowest-gain item of `tests` in place, until every gain exceeds the BIC penalty."""
        while tests:
            counts = _count_leave_one_out(self._match_bits[tests], self._class_indexes, self._weights, label)
            gains = compute_likelihood_gain(counts[-1], counts[:-1])
            if gains.min() > self._test_penalty:
                return _CandidateRule(
                    1 - float(compute_pessimistic_precision(counts[-1])), label, tuple(sorted(tests))
                )
            del tests[gains.argmin()]
        return _CandidateRule(1, label, ())

    def select_rules(self, candidates: list[_CandidateRule]) -> list[_CandidateRule]:
        """Select the `candidates` that correct enough rows that later rules would misclassify.

        A forward pass builds a decision list by sequential covering, and a backward pass prunes it.
        """
        class_indexes, weights = self._class_indexes, self._weights
        is_uncovered = np.ones(len(class_indexes), np.bool_)
        accepted_rules = []
        for candidate in candidates:
            covered_rows = self._find_covered_rows(candidate)
            fired_rows = covered_rows[is_uncovered[covered_rows]]
            correct_weight = weights[fired_rows] @ (class_indexes[fired_rows] == candidate.label)
            if 2 * correct_weight - weights[fired_rows].sum() > _MIN_GAIN_PER_CONDITION * len(
                candidate.tests
            ):
                accepted_rules.append((candidate, fired_rows))
                is_uncovered[fired_rows] = False
        default_rows = is_uncovered if is_uncovered.any() else ~is_uncovered
        later_predictions = np.full(
            len(class_indexes), np.bincount(class_indexes[default_rows], weights[default_rows]).argmax()
        )
        selected_rules = []
        for candidate, fired_rows in reversed(accepted_rules):
            gain = weights[fired_rows] @ (
                (class_indexes[fired_rows] == candidate.label) * 1.0
                - (class_indexes[fired_rows] == later_predictions[fired_rows])
            )
            if gain > _MIN_GAIN_PER_CONDITION * len(candidate.tests):
                selected_rules.append(candidate)
                later_predictions[self._find_covered_rows(candidate)] = candidate.label
        return selected_rules[::-1]

    def _find_covered_rows(self, candidate: _CandidateRule) -> IntArray:
        """Return the indexes of the rows that match every test of `candidate`."""
        bits = np.bitwise_and.reduce(self._match_bits[list(candidate.tests)])
        return np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little").view(np.bool_))


def _split_into_bounds(condition: Condition) -> list[Condition]:
    """Split a two-sided interval into two one-sided tests, so that each can be pruned separately."""
    if not isinstance(condition, Interval) or not -math.inf < condition.low < condition.high < math.inf:
        return [condition]
    halves = (
        replace(condition, high=math.inf, high_closed=False),
        replace(condition, low=-math.inf, low_closed=True),
    )
    return [
        replace(
            half,
            special_codes=tuple(
                code
                for code in condition.special_codes
                if half.is_within_bounds(code) != condition.matches_value(code)
            ),
        )
        for half in halves
    ]


def _merge_tests_by_feature(tests: list[Condition]) -> tuple[Condition, ...]:
    """Intersect `tests` into one condition per feature, in order of first occurrence."""
    feature_order = [test.feature for test in tests]
    sorted_tests = sorted(tests, key=lambda test: feature_order.index(test.feature))
    return tuple(
        reduce(intersect_conditions, feature_tests)
        for _, feature_tests in groupby(sorted_tests, lambda test: test.feature)
    )


def _compute_match_bits(tests: Sequence[Condition], data: Dataset) -> IntArray:
    """Return the bitset of the rows of `data` that match each test, shaped (tests, 64-bit words)."""
    names = sorted({test.feature for test in tests})
    groups = [[test_index] for test_index in range(len(tests))]
    matcher = RuleMatcher([data.schema[name] for name in names], [[test] for test in tests], groups)
    bits = np.zeros((len(tests), 8 * math.ceil(len(data) / 64)), np.uint8)
    for batch_index, batch in enumerate(data.iter_batches(_BATCH_SIZE)):
        packed_bits = np.packbits(
            matcher.match_block(batch.build_block(names)) >= 0, axis=1, bitorder="little"
        )
        start = batch_index * _BATCH_SIZE // 8
        bits[:, start : start + packed_bits.shape[1]] = packed_bits
    return bits.view(np.int64)


@kernel
def _count_leave_one_out(
    match_bits: IntArray, class_indexes: IntArray, weights: FloatArray, label: int
) -> FloatArray:
    """Compute a rule's leave-one-test-out coverage, in one bit-parallel pass.

    Args:
        match_bits: The rows that match each of the rule's tests, shaped (tests, 64-bit words).
        class_indexes: Shaped (rows,).
        weights: Shaped (rows,).
        label: The class index that the rule predicts.

    Returns:
        The (incorrect, correct) weight, shaped (tests + 1, 2). Row `i` omits test `i`; the last omits none.
    """
    test_count = len(match_bits)
    counts = np.zeros((test_count + 1, 2))
    for word in range(match_bits.shape[1]):
        fails_any = fails_multiple = 0
        for test in range(test_count):
            fails_multiple |= fails_any & ~match_bits[test, word]
            fails_any |= ~match_bits[test, word]
        fails_at_most_one = ~fails_multiple
        while fails_at_most_one:
            bit = trailing_zeros(fails_at_most_one)
            fails_at_most_one &= fails_at_most_one - 1
            row, failed_test = 64 * word + bit, 0
            while failed_test < test_count and match_bits[failed_test, word] >> bit & 1:
                failed_test += 1
            if row < len(class_indexes):
                counts[failed_test, int(class_indexes[row] == label)] += weights[row]
    for test in range(test_count):
        counts[test, 0] += counts[test_count, 0]
        counts[test, 1] += counts[test_count, 1]
    return counts
