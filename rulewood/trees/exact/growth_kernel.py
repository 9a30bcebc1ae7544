"""The exact grower's compiled loop: pop a node, choose its split, and push its children."""

import math
from typing import Any, NamedTuple

import numpy as np

from rulewood.trees.criteria import compute_weight_and_loss
from rulewood.trees.exact.array_tree import NO_ROW, NODES, ROUTES, SPLITS, FlatTree
from rulewood.trees.exact.sorted_rows import (
    ALL_BRANCHES,
    ROW_INDEX_MASK,
    PartitionCursors,
    SortedRows,
    compute_branch_offsets,
    partition_entries,
)
from rulewood.trees.exact.split_search import ExactSearchContext, ExactSearchResult, find_best_exact_split
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import kernel_without_refcount

_TIE_TOLERANCE = 1e-12
_AVERAGE_GAIN_TOLERANCE = 1e-3 * math.log(2)
_MIN_ROW_FRACTION = 0.01
_MAX_ENTRIES_PER_BATCH = 5_000_000
UNLIMITED_DEPTH = 2**62


class GrowthState(NamedTuple):
    """The growth kernel's stopping rules, feature metadata and scratch buffers."""

    max_depth: int
    min_gain: float
    min_node_loss: float
    """A node with less loss stays a leaf."""
    record_trace: bool
    max_additions_per_node: int
    """The maximum number of elements that one node adds to any array of the `FlatTree`."""
    fixed_point_scale: float
    """As in `TargetScale`, or 0 for classes."""
    targets: FloatArray
    """Empty for classes."""
    original_weights: IntArray
    multiway_category_counts: IntArray
    """Each feature's category count if its splits are multiway, or else 0."""
    keep_empty_branches_separate: BoolArray
    """By feature. Empty branches have the same prediction, so they are merged unless they are ranges."""
    missing_excluded_depths: IntArray
    """By feature, the depth from which missing values arrive only as fractional training rows.

    This and the following fields are scratch buffers.
    """
    gains: FloatArray
    """By feature, like `split_information`. It is -inf if the feature has no split."""
    split_information: FloatArray
    branch_fractions: FloatArray
    """By branch, like the following fields."""
    branch_offsets: IntArray
    cursors: PartitionCursors


@kernel_without_refcount
def grow_node_batch(
    context: ExactSearchContext, rows: SortedRows, state: GrowthState, tree: FlatTree, stack_size: int
) -> tuple[int, float, int]:
    """Grow nodes depth first until the stack is empty, the batch limit is reached, or an array is full.

    Return the new stack size, the weight that reached leaves, and the capacity that `rows` requires, or 0 if
    it is large enough.
    """
    leaf_weight, entry_count = 0, 0
    while (
        stack_size
        and entry_count < _MAX_ENTRIES_PER_BATCH
        and _get_free_capacity(tree) >= state.max_additions_per_node
    ):
        frame = rows.stack[stack_size - 1]
        entry_count += (frame.stop - frame.start) * len(rows.entries)
        weight, should_split = _enter_node(context, rows, state, frame, tree.counts[frame.node])
        feature = _find_best_feature(context, rows, state, tree, frame) if should_split else -1
        if feature < 0:
            stack_size, leaf_weight = stack_size - 1, leaf_weight + weight
            continue
        child_count, required_capacity = _split_node(context, rows, state, tree, stack_size - 1, feature)
        if not child_count:
            return stack_size, leaf_weight * context.weight_unit, required_capacity
        stack_size += child_count - 1
    return stack_size, leaf_weight * context.weight_unit, 0


@kernel_without_refcount
def _find_best_feature(
    context: ExactSearchContext, rows: SortedRows, state: GrowthState, tree: FlatTree, frame: Any
) -> int:
    """Search every feature for the node in `frame`, and return the one to split on, or -1."""
    for feature in range(len(rows.entries)):
        entries = rows.entries[feature][frame.start : frame.stop]
        result = _search_feature(context, state, feature, entries)
        state.gains[feature] = result.gain if result.branch_count else -np.inf
        state.split_information[feature] = result.split_information
        if state.record_trace and result.branch_count:
            _record_trial(
                context,
                tree,
                _record_split(context, state, tree, frame.node, feature, entries, result),
                result,
            )
    return _select_feature(state.gains, state.split_information, state.min_gain, context.is_c45)


@kernel_without_refcount
def _split_node(
    context: ExactSearchContext,
    rows: SortedRows,
    state: GrowthState,
    tree: FlatTree,
    stack_index: int,
    feature: int,
) -> tuple[int, int]:
    """Split the node at `stack_index` on `feature`, and replace it on the stack with its children.

    Return the child count, or 0 if `rows` lacks the capacity, and the end offset of their entries.
    """
    frame = rows.stack[stack_index]
    depth, stop, entries = frame.depth, frame.stop, rows.entries[feature][frame.start : frame.stop]
    result = _search_feature(context, state, feature, entries)
    branch_fractions, branch_offsets = (
        state.branch_fractions[: result.branch_count],
        state.branch_offsets[: result.branch_count + 1],
    )
    _assign_row_branches(context, state, entries, result, rows.row_branches, branch_fractions)
    compute_branch_offsets(entries, frame.start, rows.row_branches, branch_fractions, branch_offsets)
    if branch_offsets[-1] > rows.entries.shape[1]:
        return 0, branch_offsets[-1]
    split = tree.splits[_record_split(context, state, tree, frame.node, feature, entries, result)]
    split.is_active = True
    partition_entries(rows, stop, branch_fractions, branch_offsets, state.cursors)
    _update_fractional_weights(rows, context.weights, branch_fractions, branch_offsets)
    for branch in range(result.branch_count):
        child = rows.stack[stack_index + branch]
        child.node, child.depth = split.first_child + branch, depth + 1
        child.start, child.stop = branch_offsets[branch], branch_offsets[branch + 1]
        child.excluded_feature = -1 if branch == split.missing else feature
    return result.branch_count, branch_offsets[-1]


@kernel_without_refcount
def _get_free_capacity(tree: FlatTree) -> int:
    """Return the smallest unused length among the arrays of `tree`."""
    used = tree.used_lengths
    return int(
        min(len(tree.counts) - used[NODES], len(tree.splits) - used[SPLITS], len(tree.routes) - used[ROUTES])
    )


@kernel_without_refcount
def _search_feature(
    context: ExactSearchContext, state: GrowthState, feature: int, entries: IntArray
) -> ExactSearchResult:
    """Return the best split of a node's `entries` on `feature`."""
    return find_best_exact_split(
        context,
        entries,
        state.multiway_category_counts[feature] > 0,
        state.missing_excluded_depths[feature] == UNLIMITED_DEPTH,
    )


@kernel_without_refcount
def _enter_node(
    context: ExactSearchContext, rows: SortedRows, state: GrowthState, frame: Any, counts: FloatArray
) -> tuple[int, bool]:
    """Load the node's row weights and fill `counts`. Return its weight and whether to split."""
    for feature in range(len(state.missing_excluded_depths)):
        if state.missing_excluded_depths[feature] >= frame.depth:
            state.missing_excluded_depths[feature] = (
                frame.depth if feature == frame.excluded_feature else UNLIMITED_DEPTH
            )
    sums, entries, is_impure = context.workspace.total_sums, rows.entries[0], False
    for column in range(len(sums)):
        sums[column] = 0
    first_row = entries[frame.start] & ROW_INDEX_MASK
    for position in range(frame.start, frame.stop):
        row = entries[position] & ROW_INDEX_MASK
        if len(rows.fractional_weights):
            context.weights[row] = rows.fractional_weights[position]
        sums[context.classes[row]] += context.weights[row] if len(context.weights) else 1
        is_impure |= context.classes[row] != context.classes[first_row]
        if len(state.targets):
            sums[1] += context.target_moments[row, 0]
            sums[2] += context.target_moments[row, 1]
            is_impure |= state.targets[row] != state.targets[first_row]
    for column in range(len(sums)):
        counts[column] = sums[column] * context.weight_unit
    weight, loss = compute_weight_and_loss(context.criterion, sums, context.x_log_x_table)
    is_below_min_loss = (
        state.min_node_loss > 0
        and (loss + sums[-1] * state.fixed_point_scale) * context.weight_unit < state.min_node_loss
    )
    return weight, is_impure and frame.depth < state.max_depth and not is_below_min_loss


@kernel_without_refcount
def _select_feature(gains: FloatArray, information: FloatArray, min_gain: float, use_gain_ratio: bool) -> int:
    """Return the feature with the best gain or gain ratio, or -1. Ties go to the first. Overwrite `gains`."""
    gain_threshold, total, valid_count = min_gain, 0.0, 0
    for gain in gains:
        total, valid_count = total + max(gain, 0.0), valid_count + (gain >= 0)
    if use_gain_ratio:  # Require average gain, as an unbalanced split has a high ratio with little gain.
        gain_threshold = max(
            gain_threshold, total / max(valid_count, 1) - _AVERAGE_GAIN_TOLERANCE, _TIE_TOLERANCE
        )
    best_score, scores = 0.0, gains
    for feature in range(len(gains)):
        divisor = information[feature] if use_gain_ratio else 1.0
        scores[feature] = (
            gains[feature] / divisor if gains[feature] >= gain_threshold and divisor > 0 else -1.0
        )
        best_score = max(best_score, scores[feature])
    for feature in range(len(scores)):
        if scores[feature] >= best_score * (1 - _TIE_TOLERANCE):
            return feature
    return -1


@kernel_without_refcount
def _assign_row_branches(
    context: ExactSearchContext,
    state: GrowthState,
    entries: IntArray,
    result: ExactSearchResult,
    row_branches: IntArray,
    branch_fractions: FloatArray,
) -> None:
    """Fill `row_branches` from the last search, and `branch_fractions` for rows with missing values.

    Fractions below `_MIN_ROW_FRACTION` are not divided further, which bounds the number of copies of a row.
    """
    bin_offsets, missing_bin = context.bin_offsets, result.bin_count - 1
    for branch in range(len(branch_fractions)):
        branch_fractions[branch] = 0
    for bin_ in range(result.bin_count):
        branch_fractions[context.bin_branches[bin_]] += (
            context.workspace.bin_weights[bin_] * result.excludes_missing
        )
        for entry in entries[bin_offsets[bin_] : bin_offsets[bin_ + 1]]:
            row_branches[entry & ROW_INDEX_MASK] = context.bin_branches[bin_]
    if not result.excludes_missing:
        return
    for entry in entries[bin_offsets[missing_bin] :]:
        if (
            context.weights[entry & ROW_INDEX_MASK]
            >= _MIN_ROW_FRACTION * state.original_weights[entry & ROW_INDEX_MASK]
        ):
            row_branches[entry & ROW_INDEX_MASK] = ALL_BRANCHES
    present_weight = retained_weight = 0.0
    for branch_weight in branch_fractions:
        present_weight += branch_weight
    for branch in range(len(branch_fractions)):
        branch_fractions[branch] *= (
            branch_fractions[branch] >= _MIN_ROW_FRACTION * present_weight
            or branch == context.bin_branches[missing_bin]
        )
        retained_weight += branch_fractions[branch]
    for branch in range(len(branch_fractions)):
        branch_fractions[branch] /= retained_weight


@kernel_without_refcount
def _update_fractional_weights(
    rows: SortedRows, weights: IntArray, branch_fractions: FloatArray, branch_offsets: IntArray
) -> None:
    """Write each child entry's weight, scaling that of a divided row by its branch's fraction."""
    if not len(rows.fractional_weights):
        return
    for branch in range(len(branch_fractions)):
        for position in range(branch_offsets[branch], branch_offsets[branch + 1]):
            row = rows.entries[0, position] & ROW_INDEX_MASK
            is_divided = rows.row_branches[row] == ALL_BRANCHES
            rows.fractional_weights[position] = (
                max(np.rint(weights[row] * branch_fractions[branch]), 1) if is_divided else weights[row]
            )


@kernel_without_refcount
def _record_split(
    context: ExactSearchContext,
    state: GrowthState,
    tree: FlatTree,
    node: int,
    feature: int,
    entries: IntArray,
    result: ExactSearchResult,
) -> int:
    """Append the last search's split to `tree`, with its routes and children, and return its index."""
    split, bin_offsets, missing_bin = (
        tree.splits[tree.used_lengths[SPLITS]],
        context.bin_offsets,
        result.bin_count - 1,
    )
    split.node, split.feature = node, feature
    split.gain, split.information = result.gain, result.split_information
    split.unseen, split.missing = result.unseen_branch, context.bin_branches[missing_bin]
    split.below = entries[bin_offsets[result.cut_index] - 1] & ROW_INDEX_MASK if result.cut_index else NO_ROW
    split.above = (
        entries[bin_offsets[result.cut_index]] & ROW_INDEX_MASK
        if result.cut_index < result.ordered_bin_count
        else NO_ROW
    )
    split.first_route, split.routes = tree.used_lengths[ROUTES], missing_bin - result.ordered_bin_count
    for position, bin_ in enumerate(range(result.ordered_bin_count, missing_bin)):
        route = tree.routes[split.first_route + position]
        route[0], route[1] = entries[bin_offsets[bin_]] & ROW_INDEX_MASK, context.bin_branches[bin_]
    is_missingness_split = context.is_c45 and result.bin_count == 2
    empty_branch_count = (
        0 if is_missingness_split else max(state.multiway_category_counts[feature] - split.routes, 0)
    )
    split.first_child, split.nonempty_count = tree.used_lengths[NODES], result.branch_count
    split.branches = result.branch_count + (
        empty_branch_count if state.keep_empty_branches_separate[feature] else min(empty_branch_count, 1)
    )
    tree.used_lengths[NODES] += split.branches
    tree.used_lengths[SPLITS] += 1
    tree.used_lengths[ROUTES] += split.routes
    return int(tree.used_lengths[SPLITS] - 1)


@kernel_without_refcount
def _record_trial(
    context: ExactSearchContext, tree: FlatTree, split_index: int, result: ExactSearchResult
) -> None:
    """Mark a split as a trial. No row reaches its children, so their counts come from the histogram."""
    split = tree.splits[split_index]
    split.is_trial = True
    for bin_ in range(result.bin_count):
        child = split.first_child + context.bin_branches[bin_]
        for column in range(tree.counts.shape[1]):
            tree.counts[child, column] += context.histogram[bin_, column] * context.weight_unit
