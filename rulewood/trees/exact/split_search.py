"""Finds a feature's best split of a node, from a histogram with an edge at every candidate threshold."""

import math
from typing import NamedTuple

import numpy as np

from rulewood.trees.criteria import compute_weight_and_loss, compute_x_log_x
from rulewood.trees.exact.sorted_rows import MISSING_FLAG, NEW_VALUE_FLAG, ROW_INDEX_MASK, UNORDERED_FLAG
from rulewood.trees.split_search import (
    SplitWorkspace,
    find_best_split,
    list_nonempty_bins,
    route_bins,
    sum_bins,
)
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import kernel_without_refcount

_MAX_C45_MIN_LEAF = 25


class ExactSearchContext(NamedTuple):
    """Parameters and buffers shared by all nodes. Weights are in units of `weight_unit`."""

    criterion: int
    is_c45: bool
    """Whether missing values are excluded, and threshold gains get C4.5's MDL penalty."""
    weight_unit: float
    min_leaf: float
    max_branches: int
    x_log_x_table: FloatArray
    classes: IntArray
    weights: IntArray
    target_moments: IntArray
    histogram: IntArray
    """This and the following fields are scratch buffers, indexed by bin."""
    bin_offsets: IntArray
    """The index of each bin's first entry, followed by the entry count."""
    bin_branches: IntArray
    high_side_mask: BoolArray
    workspace: SplitWorkspace


class ExactSearchResult(NamedTuple):
    """One feature's best split of a node."""

    branch_count: int
    """0 if the feature cannot split the node."""
    gain: float
    """Per unit of row weight. Negative if a threshold's MDL penalty exceeds its gain."""
    split_information: float
    ordered_bin_count: int
    cut_index: int
    bin_count: int
    unseen_branch: int
    excludes_missing: bool


@kernel_without_refcount
def _find_first_flagged(entries: IntArray, flags: int) -> int:
    """Return the index of the first entry with any of `flags`, by binary search. Flagged entries are last."""
    low, high = 0, len(entries)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if entries[middle] & flags else (middle + 1, high)
    return low


@kernel_without_refcount
def _count_entries_to_weight(entries: IntArray, weights: IntArray, min_weight: float) -> int:
    """Return the length of the shortest prefix of `entries` that has `min_weight`, or else their count."""
    count = weight = 0
    while count < len(entries) and weight < min_weight:
        weight += weights[entries[count] & ROW_INDEX_MASK] if len(weights) else 1
        count += 1
    return count


@kernel_without_refcount
def _find_bins(context: ExactSearchContext, entries: IntArray) -> tuple[int, int, int]:
    """Fill `context.bin_offsets`. Return the numbers of ordered bins, all bins, and cuts inside bins.

    The last bin is for missing values. The best cut never lies within a run of one class (Fayyad and Irani),
    so a run is one bin, except near the ends, where the minimum leaf size can force a cut.
    """
    classes, bin_offsets = context.classes, context.bin_offsets
    ordered_end, missing_start = (
        _find_first_flagged(entries, UNORDERED_FLAG | MISSING_FLAG),
        _find_first_flagged(entries, MISSING_FLAG),
    )
    margin = max(context.min_leaf, context.is_c45 * _MAX_C45_MIN_LEAF / context.weight_unit)
    low = _count_entries_to_weight(entries[:ordered_end], context.weights, margin)
    high = (
        0
        if len(context.target_moments)
        else ordered_end - _count_entries_to_weight(entries[:ordered_end][::-1], context.weights, margin)
    )
    ordered_count = bin_count = skipped_cuts = 0
    for position in range(missing_start):
        entry, is_in_run = entries[np.uint64(position)], False
        if low < position < high:
            previous_entry, next_entry = entries[np.uint64(position - 1)], entries[np.uint64(position + 1)]
            is_same_class = (
                classes[np.uint64(previous_entry & ROW_INDEX_MASK)]
                == classes[np.uint64(entry & ROW_INDEX_MASK)]
            )
            is_in_run = is_same_class & (previous_entry & entry & next_entry >= NEW_VALUE_FLAG)
        bin_offsets[np.uint64(bin_count)] = position
        bin_count, skipped_cuts = bin_count + (entry >= NEW_VALUE_FLAG) - is_in_run, skipped_cuts + is_in_run
        ordered_count = bin_count if position < ordered_end else ordered_count
    bin_offsets[bin_count], bin_offsets[bin_count + 1] = missing_start, len(entries)
    return ordered_count, bin_count + 1, skipped_cuts


@kernel_without_refcount
def _build_histogram(
    entries: IntArray,
    bin_offsets: IntArray,
    classes: IntArray,
    weights: IntArray,
    target_moments: IntArray,
    histogram: IntArray,
) -> None:
    """Overwrite `histogram`, shaped (bins, sums), with the sums of the entries in each bin."""
    for index in range(histogram.size):
        histogram.flat[index] = 0
    bin_, one = np.uint64(0), np.uint64(1)
    for position in range(len(entries)):
        bin_ += np.uint64(position == bin_offsets[bin_ + one])
        row = np.uint64(entries[position] & ROW_INDEX_MASK)
        histogram[bin_, np.uint32(classes[row])] += weights[row] if len(weights) else 1
        if len(target_moments):
            histogram[bin_, 1] += target_moments[row, 0]
            histogram[bin_, 2] += target_moments[row, 1]


@kernel_without_refcount
def find_best_exact_split(
    context: ExactSearchContext, entries: IntArray, is_multiway: bool, missing_can_arrive: bool
) -> ExactSearchResult:
    """Find the best split of one feature's sorted `entries`, and write each bin's branch to `context`.

    With `is_multiway`, each category gets its own branch.
    """
    ordered_count, bin_count, skipped_cuts = _find_bins(context, entries)
    criterion, x_log_x_table, workspace, branches = (
        context.criterion,
        context.x_log_x_table,
        context.workspace,
        context.bin_branches,
    )
    histogram, statistic_count, bin_weights = (
        context.histogram[:bin_count],
        len(workspace.total_sums),
        workspace.bin_weights,
    )
    _build_histogram(
        entries, context.bin_offsets, context.classes, context.weights, context.target_moments, histogram
    )
    # With one distinct value, only missingness can separate the rows.
    excludes_missing = context.is_c45 and not (bin_count == 2 and missing_can_arrive)
    missing_weight = 0
    for column in range(statistic_count * excludes_missing):
        missing_weight += histogram[-1, column]
        histogram[-1, column] = 0
    sum_bins(histogram, workspace.total_sums)
    nonempty_count, candidate_count = list_nonempty_bins(criterion, histogram, ordered_count, 1.0, workspace)
    ordered_bins, unordered_bins = (
        workspace.candidate_bins[:nonempty_count],
        workspace.candidate_bins[nonempty_count:candidate_count],
    )
    present_weight, parent_loss = compute_weight_and_loss(criterion, workspace.total_sums, x_log_x_table)
    loss, branch_terms, penalty = 0.0, compute_x_log_x(missing_weight, x_log_x_table), 0.0
    branch_count = cut = unseen_branch = 0
    if is_multiway and bin_count > 2:
        large_branch_count, nonempty_bin_count = 0, len(unordered_bins)
        for bin_ in range(nonempty_bin_count):
            loss += compute_weight_and_loss(criterion, histogram[bin_], x_log_x_table)[1]
            branch_terms += compute_x_log_x(bin_weights[bin_], x_log_x_table)
            large_branch_count += bin_weights[bin_] >= context.min_leaf
            branches[bin_] = bin_
            unseen_branch = (
                bin_
                if bin_ < bin_count - 1 and bin_weights[bin_] > bin_weights[unseen_branch]
                else unseen_branch
            )
        branches[bin_count - 1] = bin_count - 1 if nonempty_bin_count == bin_count else unseen_branch
        branch_count = (
            nonempty_bin_count
            if large_branch_count >= 2 and nonempty_bin_count <= context.max_branches
            else 0
        )
    else:
        min_leaf = context.min_leaf
        if excludes_missing:
            min_leaf = max(
                min_leaf, min(0.1 * present_weight / statistic_count, _MAX_C45_MIN_LEAF / context.weight_unit)
            )
        loss, cut, low_side_count = find_best_split(
            criterion, histogram, ordered_bins, unordered_bins, min_leaf, x_log_x_table, workspace
        )
        if loss < np.inf:
            branch_count = 2
            unseen_branch = int(
                route_bins(
                    histogram,
                    ordered_count,
                    cut,
                    unordered_bins,
                    workspace.low_side_bins[:low_side_count],
                    bin_weights,
                    context.high_side_mask,
                )
            )
            high_weight, cumulative_weight, threshold_count = 0, 0, skipped_cuts
            for bin_ in range(bin_count):
                branches[bin_] = context.high_side_mask[bin_]
                high_weight += bin_weights[bin_] * context.high_side_mask[bin_]
                cumulative_weight += bin_weights[bin_]
                threshold_count += (
                    bin_ < ordered_count - 1
                    and min(cumulative_weight, present_weight - cumulative_weight) >= min_leaf
                )
            branch_terms += compute_x_log_x(high_weight, x_log_x_table) + compute_x_log_x(
                present_weight - high_weight, x_log_x_table
            )
            penalty = math.log(max(threshold_count, 1)) / context.weight_unit * excludes_missing
    total_weight = present_weight + missing_weight
    gain = (parent_loss - loss - penalty) / total_weight
    information = (compute_x_log_x(total_weight, x_log_x_table) - branch_terms) / total_weight
    return ExactSearchResult(
        branch_count,
        gain if penalty else max(gain, 0.0),
        information,
        ordered_count,
        cut,
        bin_count,
        unseen_branch,
        missing_weight > 0,
    )
