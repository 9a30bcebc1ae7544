"""The best binary split of one feature's histogram. Every tree learner uses this search.

A histogram is shaped (bins, sums): ordered bins, then unordered bins, and lastly the missing-value bin.
"""

from typing import NamedTuple

import numpy as np

from rulewood.trees.criteria import (
    SQUARED_ERROR,
    compute_loss_from_terms,
    compute_loss_term,
    get_term_column_range,
    get_weight_column_count,
)
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import kernel_without_refcount

_HIGH_CARDINALITY = 16
_MAX_SORT_CLASSES = 6


class SplitWorkspace(NamedTuple):
    """Preallocated buffers for the search kernels, which also pass results from one step to the next."""

    total_sums: IntArray
    rare_bin_sums: IntArray
    """The sums of the unordered bins that have too few rows to be searched."""
    scratch_sums: IntArray
    bin_weights: IntArray
    """The row weight of each bin."""
    candidate_bins: IntArray
    """The non-empty ordered bins, followed by the unordered bins to search."""
    low_side_bins: IntArray
    sort_keys: FloatArray
    sort_buffers: IntArray

    @classmethod
    def allocate(cls, bin_count: int, statistic_count: int) -> "SplitWorkspace":
        """Allocate buffers for histograms of up to `bin_count` bins."""
        shapes = statistic_count, statistic_count, (3, statistic_count), bin_count, bin_count, bin_count
        total_sums, rare_sums, scratch_sums, bin_weights, candidate_bins, low_side_bins = (
            np.empty(shape, np.int64) for shape in shapes
        )
        return cls(
            total_sums,
            rare_sums,
            scratch_sums,
            bin_weights,
            candidate_bins,
            low_side_bins,
            np.empty(bin_count),
            np.empty((2, bin_count), np.int64),
        )


@kernel_without_refcount
def _scan_cuts(
    criterion: int,
    histogram: IntArray,
    ordered_bins: IntArray,
    low_sums: IntArray,
    total_sums: IntArray,
    rare_sums: IntArray,
    min_leaf: float,
    x_log_x_table: FloatArray,
) -> tuple[float, int]:
    """Return the minimum loss over the cuts of `ordered_bins`, and its cut: the first bin on the high side.

    `low_sums` starts as the sums of the low-side unordered bins, and is modified.
    """
    best_loss, best_cut = np.inf, 0
    low_weight = total_weight = rare_weight = 0
    weight_column_count = get_weight_column_count(criterion, len(total_sums))
    first, last = get_term_column_range(criterion, len(total_sums))
    for column in range(weight_column_count):
        low_weight += low_sums[column]
        total_weight += total_sums[column]
        rare_weight += rare_sums[column]
    cut = 0
    for low_bin_count in range(len(ordered_bins) + 1):
        if low_bin_count:
            bin_ = np.uint32(ordered_bins[np.uint64(low_bin_count - 1)])
            for column in range(last):
                low_sums[column] += histogram[bin_, column]
                low_weight += histogram[bin_, column] * (column < weight_column_count)
            cut = int(bin_ + 1)
        rare_go_low = 2 * low_weight >= total_weight - rare_weight
        side_weight = low_weight + rare_go_low * rare_weight
        if min(side_weight, total_weight - side_weight) < min_leaf:
            continue
        low_terms = high_terms = 0.0
        for column in range(first, last):
            count = low_sums[column] + rare_go_low * rare_sums[column]
            low_terms += compute_loss_term(criterion, count, x_log_x_table)
            high_terms += compute_loss_term(criterion, total_sums[column] - count, x_log_x_table)
        loss = compute_loss_from_terms(criterion, side_weight, low_terms, x_log_x_table)
        loss += compute_loss_from_terms(criterion, total_weight - side_weight, high_terms, x_log_x_table)
        if loss < best_loss:
            best_loss, best_cut = loss, cut
    return best_loss, best_cut


@kernel_without_refcount
def sum_bins(histogram: IntArray, total_sums: IntArray) -> None:
    """Write the column sums of `histogram` to `total_sums`."""
    for column in range(len(total_sums)):
        column_sum = 0
        for bin_ in range(len(histogram)):
            column_sum += histogram[bin_, column]
        total_sums[column] = column_sum


@kernel_without_refcount
def list_nonempty_bins(
    criterion: int,
    histogram: IntArray,
    ordered_bin_count: int,
    min_category_weight: float,
    workspace: SplitWorkspace,
) -> tuple[int, int]:
    """Fill the `bin_weights`, `candidate_bins` and `rare_bin_sums` of `workspace`.

    Return the numbers of ordered candidates and of all candidates. For a high-cardinality feature, categories
    below `min_category_weight` are pooled as rare, and follow the larger child.
    """
    bin_weights, candidate_bins, rare_sums = (
        workspace.bin_weights,
        workspace.candidate_bins,
        workspace.rare_bin_sums,
    )
    weight_column_count = get_weight_column_count(criterion, len(rare_sums))
    for bin_ in range(len(histogram)):
        bin_weights[bin_] = histogram[bin_, 0] + (histogram[bin_, 1] if weight_column_count > 1 else 0)
    for bin_ in range(len(histogram) * (weight_column_count > 2)):
        for column in range(2, weight_column_count):
            bin_weights[bin_] += histogram[bin_, column]
    nonempty_count = category_count = 0
    for bin_ in range(ordered_bin_count):
        candidate_bins[np.uint64(nonempty_count)] = bin_
        nonempty_count += bin_weights[bin_] > 0
    for bin_ in range(ordered_bin_count, len(histogram)):
        category_count += bin_weights[bin_] > 0
    candidate_count = nonempty_count
    for column in range(len(rare_sums)):
        rare_sums[column] = 0
    for bin_ in range(ordered_bin_count, len(histogram)):
        if bin_weights[bin_] >= (
            min_category_weight if category_count > _HIGH_CARDINALITY and bin_ < len(histogram) - 1 else 1
        ):
            candidate_bins[candidate_count] = bin_
            candidate_count += 1
        elif bin_weights[bin_]:
            for column in range(len(rare_sums)):
                rare_sums[column] += histogram[bin_, column]
    return nonempty_count, candidate_count


@kernel_without_refcount
def find_best_split(
    criterion: int,
    histogram: IntArray,
    ordered_bins: IntArray,
    unordered_bins: IntArray,
    min_leaf: float,
    x_log_x_table: FloatArray,
    workspace: SplitWorkspace,
) -> tuple[float, int, int]:
    """Return the minimum loss, its cut, and the number of unordered bins in `workspace.low_side_bins`.

    For two classes or a numeric target, the best subset of categories is a prefix or suffix when they are
    sorted by class fraction or mean. For more classes, that order is tried for each of the largest classes.
    """
    total_sums, rare_sums, statistic_count, is_regression = (
        workspace.total_sums,
        workspace.rare_bin_sums,
        len(workspace.total_sums),
        criterion == SQUARED_ERROR,
    )
    unordered_low_sums, low_sums, untried_totals = (
        workspace.scratch_sums[0],
        workspace.scratch_sums[1],
        workspace.scratch_sums[2],
    )
    for column in range(statistic_count):
        low_sums[column], untried_totals[column] = 0, total_sums[column]
    best_loss, best_cut = _scan_cuts(
        criterion, histogram, ordered_bins, low_sums, total_sums, rare_sums, min_leaf, x_log_x_table
    )
    best_low_count, sort_keys = 0, workspace.sort_keys[: len(unordered_bins)]
    sort_count = (
        1
        if is_regression or statistic_count == 2 or len(unordered_bins) < 3
        else min(statistic_count, _MAX_SORT_CLASSES)
    )
    for _ in range(sort_count if len(unordered_bins) else 0):
        sort_class = 0
        for column in range(statistic_count):
            sort_class = column if untried_totals[column] > untried_totals[sort_class] else sort_class
        untried_totals[sort_class] = -1
        for position in range(len(unordered_bins)):
            sort_keys[position] = (
                histogram[unordered_bins[position], 1 if is_regression else sort_class]
                / workspace.bin_weights[unordered_bins[position]]
            )
        order = workspace.sort_buffers[argsort_stable(sort_keys, workspace.sort_buffers)]
        for descending in range(2 if len(ordered_bins) and len(unordered_bins) > 1 else 1):
            improved = False
            for column in range(statistic_count):
                unordered_low_sums[column] = 0
            for low_count in range(1, len(unordered_bins) + 1):
                for column in range(statistic_count):
                    unordered_low_sums[column] += histogram[
                        unordered_bins[
                            order[len(unordered_bins) - low_count if descending else low_count - 1]
                        ],
                        column,
                    ]
                    low_sums[column] = unordered_low_sums[column]
                loss, cut = _scan_cuts(
                    criterion,
                    histogram,
                    ordered_bins,
                    low_sums,
                    total_sums,
                    rare_sums,
                    min_leaf,
                    x_log_x_table,
                )
                if loss < best_loss:
                    best_loss, best_cut, best_low_count, improved = loss, cut, low_count, True
            for position in range(best_low_count * improved):
                workspace.low_side_bins[position] = unordered_bins[
                    order[len(unordered_bins) - 1 - position if descending else position]
                ]
    return best_loss, best_cut, best_low_count


@kernel_without_refcount
def argsort_stable(keys: FloatArray, orders: IntArray) -> int:
    """Argsort `keys` by bottom-up merge sort, and return which of the two rows of `orders` has the result.

    NumPy's stable sort takes seconds to compile.
    """
    for position in range(len(keys)):
        orders[0, position] = position
    width, current = 1, 0
    while width < len(keys):
        order, merged = orders[current], orders[1 - current]
        for start in range(0, len(keys), 2 * width):
            middle, stop = min(start + width, len(keys)), min(start + 2 * width, len(keys))
            left, right = start, middle
            for position in range(start, stop):
                take_left = right == stop or (left < middle and keys[order[left]] <= keys[order[right]])
                merged[position] = order[left if take_left else right]
                left, right = left + take_left, right + (not take_left)
        width, current = 2 * width, 1 - current
    return current


@kernel_without_refcount
def route_bins(
    histogram: IntArray,
    ordered_bin_count: int,
    cut: int,
    unordered_bins: IntArray,
    low_side_bins: IntArray,
    bin_weights: IntArray,
    high_side_mask: BoolArray,
) -> bool:
    """Fill `high_side_mask` for a split, and return whether unseen values go high.

    Unordered bins that were not searched follow the larger child. For unseen values, child size excludes
    missing values, so that a misspelled category does not take their route.
    """
    weight_difference = 0
    for bin_ in range(ordered_bin_count):
        high_side_mask[bin_] = bin_ >= cut
        weight_difference += bin_weights[bin_] if high_side_mask[bin_] else -bin_weights[bin_]
    for bin_ in unordered_bins:
        weight_difference += bin_weights[bin_]
    for bin_ in low_side_bins:
        weight_difference -= 2 * bin_weights[bin_]
    for bin_ in range(ordered_bin_count, len(histogram)):
        high_side_mask[bin_] = weight_difference > 0
    for bin_ in unordered_bins:
        high_side_mask[bin_] = True
    for bin_ in low_side_bins:
        high_side_mask[bin_] = False
    missing_bin, weight_difference = len(histogram) - 1, 0
    for bin_ in range(missing_bin):
        weight_difference += bin_weights[bin_] if high_side_mask[bin_] else -bin_weights[bin_]
    for bin_ in range(ordered_bin_count, missing_bin):
        high_side_mask[bin_] = high_side_mask[bin_] if bin_weights[bin_] else weight_difference > 0
    return weight_difference > 0
