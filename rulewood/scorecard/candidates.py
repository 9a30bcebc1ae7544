"""Candidate generation: the best condition on each feature to add to each parent term."""

import numpy as np

from rulewood.scorecard.logistic import Coefficients, LogisticProblem, Term
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.bitsets import find_lowest_set_row
from rulewood.utils.jit import inline_kernel, kernel

MAX_CONDITIONS = 3
_MAX_SPLITS = 64
_HESSIAN_SMOOTHING = 2.0
"""Added to the hessian of a bin or split, so that a few rows cannot produce a large gain."""


def propose_terms(
    problem: LogisticProblem,
    coefficients: Coefficients,
    parents: list[Term],
    row_statistics: FloatArray,
    min_weight: float,
) -> list[Term]:
    """Return candidate terms that are not in `coefficients` and can satisfy the monotone constraints.

    `row_statistics` is shaped (3, rows): gradients, hessians and weights. `min_weight` is the minimum weight
    of a split's rows.
    """
    histograms = _build_histograms(
        problem.build_row_bitsets(parents), problem.row_major_bins, row_statistics, problem.bin_offsets
    )
    ordered_bin_counts, directions = np.array(
        [
            (feature_bins.ordered_bin_count, feature_bins.monotone_direction)
            for feature_bins in problem.feature_bins
        ]
    ).T.copy()
    gains, masks = _find_best_masks(
        histograms, problem.bin_offsets, ordered_bin_counts, directions, min_weight
    )
    best_splits = np.argsort(-gains, axis=None, kind="stable")[:_MAX_SPLITS]
    candidates = list(parents)
    for parent, feature in zip(
        *np.unravel_index(best_splits[gains.flat[best_splits] > 0], gains.shape), strict=True
    ):
        candidates += _extend_term(problem, parents[parent], int(feature), int(masks[parent, feature]))

    # Add each term's effect back to its rows' gradients, to search for a better mask for each condition.
    parent_indexes = {parent: index for index, parent in enumerate(parents)}
    for term, coefficient in coefficients.items():
        for feature, mask in term:
            if (parent := remove_condition(term, feature)) in parent_indexes:
                histogram = histograms[
                    None,
                    parent_indexes[parent],
                    problem.bin_offsets[feature] : problem.bin_offsets[feature + 1],
                ].copy()
                histogram[0, :, 0] += (
                    coefficient * histogram[0, :, 1] * (mask >> np.arange(histogram.shape[1]) & 1)
                )
                offsets, feature_slice = np.array([0, histogram.shape[1]]), slice(feature, feature + 1)
                _, refitted_mask = _find_best_masks(
                    histogram,
                    offsets,
                    ordered_bin_counts[feature_slice],
                    directions[feature_slice],
                    min_weight,
                )
                candidates += _extend_term(problem, parent, feature, refitted_mask.item())
    return [
        term
        for term in dict.fromkeys(candidates)
        if term not in coefficients and problem.get_monotone_sign(term) is not None
    ]


def remove_condition(term: Term, feature: int) -> Term:
    """Return `term` without its condition on `feature`."""
    return tuple(condition for condition in term if condition[0] != feature)


def _extend_term(problem: LogisticProblem, parent: Term, feature: int, mask: int) -> list[Term]:
    """Return `parent` extended with `mask`, and with its complement if that is also one condition."""
    feature_bins, other_conditions = problem.feature_bins[feature], remove_condition(parent, feature)
    parent_mask = dict(parent).get(feature, feature_bins.searchable_mask)
    masks = (
        [mask]
        if feature_bins.get_mask_direction(mask) is None
        else [mask, feature_bins.searchable_mask & ~mask]
    )
    return [
        tuple(sorted([*other_conditions, (feature, side_mask & parent_mask)]))
        for side_mask in masks
        if side_mask & parent_mask not in (0, parent_mask)
    ]


@kernel
def _build_histograms(
    bitsets: IntArray, bins: IntArray, row_statistics: FloatArray, bin_offsets: IntArray
) -> FloatArray:
    """Sum `row_statistics` by bin for the rows of each of `bitsets`. Return shape (parents, bins, 3).

    `bins` is shaped (rows, features).
    """
    sums, offsets = np.zeros((len(bitsets), bin_offsets[-1], 3)), bin_offsets.view(np.uint64)
    for parent in range(len(bitsets)):
        histogram = sums[parent].reshape(-1)
        for word_index in range(bitsets.shape[1]):
            word = bitsets[parent, word_index]
            while word:
                row = find_lowest_set_row(word_index, word)
                word &= word - 1
                gradient, hessian, weight = (
                    row_statistics[0, row],
                    row_statistics[1, row],
                    row_statistics[2, row],
                )
                for feature in range(bins.shape[1]):
                    offset = np.uint64(3) * (offsets[feature] + bins[row, feature])
                    histogram[offset] += gradient
                    histogram[offset + np.uint64(1)] += hessian
                    histogram[offset + np.uint64(2)] += weight
    return sums


@kernel
def _find_best_masks(
    sums: FloatArray,
    bin_offsets: IntArray,
    ordered_bin_counts: IntArray,
    directions: IntArray,
    min_weight: float,
) -> tuple[FloatArray, IntArray]:
    """Return the gain and mask of the best split of each parent by each feature, shaped (parents, features).

    `sums` is shaped (parents, bins, 3). A mask is a range of ordered bins, plus a prefix or suffix of the
    unordered bins sorted by gradient over hessian.
    """
    gains, masks = (
        np.zeros((len(sums), len(ordered_bin_counts))),
        np.zeros((len(sums), len(ordered_bin_counts)), np.int64),
    )
    cumulative_sums, sort_keys, order = np.zeros((65, 3)), np.empty(64), np.empty(64, np.int64)
    for parent in range(len(sums)):
        for feature in range(len(ordered_bin_counts)):
            histogram, ordered_count = (
                sums[parent, bin_offsets[feature] : bin_offsets[feature + 1]],
                ordered_bin_counts[feature],
            )
            for bin_index in range(len(histogram)):
                for statistic in range(3):
                    cumulative_sums[bin_index + 1, statistic] = (
                        cumulative_sums[bin_index, statistic] + histogram[bin_index, statistic]
                    )
            total_hessian = cumulative_sums[len(histogram), 1] + 1e-300
            mean = cumulative_sums[len(histogram), 0] / total_hessian
            unordered_count = _sort_unordered_bins(histogram, ordered_count, mean, sort_keys, order)
            first, last = _find_max_excess_range(cumulative_sums, ordered_count, mean)
            for run in range(2 * ordered_count + 1):
                low, high = (0, run) if run <= ordered_count else (run - ordered_count, ordered_count)
                if run == 2 * ordered_count and not directions[feature]:
                    low, high = first, last
                required_sign = (
                    directions[feature] * (int(high == ordered_count) - int(low == 0)) * int(low < high)
                )
                for descending in range(1 + int(unordered_count > 0)):
                    gradient = cumulative_sums[high, 0] - cumulative_sums[low, 0]
                    hessian, weight = (
                        cumulative_sums[high, 1] - cumulative_sums[low, 1],
                        cumulative_sums[high, 2] - cumulative_sums[low, 2],
                    )
                    mask = (1 << high) - (1 << low)
                    for added_count in range(unordered_count + 1):
                        excess = gradient - mean * hessian
                        gain = (
                            excess * excess / (hessian * (1 - hessian / total_hessian) + _HESSIAN_SMOOTHING)
                        )
                        if (
                            gain > gains[parent, feature]
                            and weight >= min_weight
                            and excess * required_sign >= 0
                        ):
                            gains[parent, feature], masks[parent, feature] = gain, mask
                        if added_count < unordered_count:
                            bin_index = order[
                                unordered_count - 1 - added_count if descending else added_count
                            ]
                            gradient, hessian = (
                                gradient + histogram[bin_index, 0],
                                hessian + histogram[bin_index, 1],
                            )
                            weight, mask = weight + histogram[bin_index, 2], mask | 1 << bin_index
    return gains, masks


@inline_kernel
def _sort_unordered_bins(
    histogram: FloatArray, ordered_bin_count: int, mean: float, sort_keys: FloatArray, order: IntArray
) -> int:
    """Insertion-sort the non-empty unordered bins into `order`, lowest risk first, and return their count."""
    count = 0
    for bin_index in range(ordered_bin_count, len(histogram)):
        if histogram[bin_index, 2] > 0:
            sort_key, position = (
                (histogram[bin_index, 0] - mean * histogram[bin_index, 1])
                / (histogram[bin_index, 1] + _HESSIAN_SMOOTHING),
                count,
            )
            while position and sort_keys[position - 1] > sort_key:
                sort_keys[position], order[position] = sort_keys[position - 1], order[position - 1]
                position -= 1
            sort_keys[position], order[position] = sort_key, bin_index
            count += 1
    return count


@inline_kernel
def _find_max_excess_range(
    cumulative_sums: FloatArray, ordered_bin_count: int, mean: float
) -> tuple[int, int]:
    """Return the range of ordered bins with the largest absolute centered gradient (maximum subarray)."""
    min_index = max_index = 0
    min_excess = max_excess = 0.0
    for bin_index in range(1, ordered_bin_count + 1):
        excess = cumulative_sums[bin_index, 0] - mean * cumulative_sums[bin_index, 1]
        if excess < min_excess:
            min_index, min_excess = bin_index, excess
        if excess > max_excess:
            max_index, max_excess = bin_index, excess
    return min(min_index, max_index), max(min_index, max_index)
