"""Finds each node's best binary split from its histogram."""

import math
from dataclasses import dataclass

import numpy as np

from rulewood.rules.conditions import Condition
from rulewood.stats.thresholds import find_shortest_decimal
from rulewood.trees.branches import build_categorical_conditions, build_numeric_conditions
from rulewood.trees.criteria import SQUARED_ERROR, X_LOG_X_TABLE, compute_weight_and_loss, compute_x_log_x
from rulewood.trees.histogram.binning import Binning
from rulewood.trees.split_search import (
    SplitWorkspace,
    find_best_split,
    list_nonempty_bins,
    route_bins,
    sum_bins,
)
from rulewood.trees.target_statistics import TargetStatistics
from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import kernel_without_refcount
from rulewood.utils.threads import get_thread_count, map_in_threads

_MIN_CATEGORY_ROWS = 5
_RELATIVE_TOLERANCE = 1e-11


@dataclass(eq=False, slots=True)
class BinSplit:
    """A binary split on the bins of one feature."""

    binning: Binning
    feature_index: int
    high_side_mask: BoolArray
    """For each of the feature's bins, whether it goes to the second child."""
    boundary_bins: tuple[int, int]
    """The last non-empty ordered bin on the low side, and the first on the high side."""
    is_unseen_high: bool
    child_counts: FloatArray
    """Shaped (children, sums)."""
    gain: float
    """The decrease in loss, minus the decrease that a search of this size is expected to find in noise."""

    def build_conditions(self) -> tuple[Condition, ...]:
        """Return the conditions of the low and high children."""
        feature, (*is_high, missing_high) = (
            self.binning.features[self.feature_index],
            self.high_side_mask.tolist(),
        )
        if feature.is_numeric:
            return build_numeric_conditions(
                feature,
                self._compute_threshold(),
                is_high[self.binning.ordered_bin_counts[self.feature_index] :],
                missing_high,
            )
        return build_categorical_conditions(
            feature, 2, dict(enumerate(is_high)), self.is_unseen_high, missing_high
        )

    def _compute_threshold(self) -> float:
        """Return the cut between the boundary bins, or the shortest decimal if empty bins separate them."""
        cuts, (last_low_bin, first_high_bin) = self.binning.cuts[self.feature_index], self.boundary_bins
        if last_low_bin < 0 or first_high_bin > len(cuts):
            return -math.inf if self.high_side_mask[0] else math.inf
        if first_high_bin == last_low_bin + 1:
            return float(cuts[last_low_bin])
        return find_shortest_decimal(math.nextafter(cuts[last_low_bin], -math.inf), cuts[first_high_bin - 1])


def find_best_node_splits(
    histograms: IntArray,
    binning: Binning,
    statistics: TargetStatistics,
    min_leaf: float,
    directions: IntArray | None = None,
    feature_index: int | None = None,
) -> list[BinSplit | None]:
    """Return each node's best split, or None if none reduces the loss.

    Ties go to the first feature, and then to the lowest cut. `histograms` is shaped (nodes, bins, sums).
    `directions` has 1 for a feature whose high side must have the larger mean or fraction of the second
    class, and -1 for the smaller. `feature_index` restricts the search to one feature.
    """
    features = (
        np.arange(len(binning.ordered_bin_counts)) if feature_index is None else np.array([feature_index])
    )
    signs = np.zeros(len(binning.ordered_bin_counts), np.int64) if directions is None else directions
    node_count, _, statistic_count = histograms.shape
    choices = np.full((node_count, 4), -1, np.int64)
    gains = np.full(node_count, -np.inf)
    high_side_masks = np.empty((node_count, binning.bin_counts.max()), np.bool_)
    child_counts = np.empty((node_count, 2, statistic_count))
    weight_unit, fixed_point_scale = (
        statistics.weight_unit,
        statistics.scale.fixed_point_scale if statistics.scale else 0.0,
    )
    step = -(-node_count // get_thread_count())

    def search_chunk(first: int) -> None:
        """Search the `step` nodes from index `first`."""
        node_slice = slice(first, first + step)
        arrays = (
            histograms[node_slice],
            choices[node_slice],
            gains[node_slice],
            high_side_masks[node_slice],
            child_counts[node_slice],
        )
        _search_nodes(
            statistics.criterion,
            fixed_point_scale,
            features,
            signs,
            binning.bin_offsets,
            binning.ordered_bin_counts,
            weight_unit,
            min_leaf / weight_unit,
            X_LOG_X_TABLE,
            SplitWorkspace.allocate(high_side_masks.shape[1], statistic_count),
            *arrays,
        )

    map_in_threads(search_chunk, range(0, node_count, step), cost_ns=3 * histograms.size)
    return [
        BinSplit(
            binning,
            feature,
            high_side_mask[: binning.bin_counts[feature]].copy(),
            (last_low_bin, first_high_bin),
            unseen > 0,
            counts,
            gain,
        )
        if feature >= 0
        else None
        for (feature, last_low_bin, first_high_bin, unseen), gain, high_side_mask, counts in zip(
            choices.tolist(), gains.tolist(), high_side_masks, child_counts, strict=True
        )
    ]


@kernel_without_refcount
def _search_nodes(
    criterion: int,
    fixed_point_scale: float,
    features: IntArray,
    directions: IntArray,
    bin_offsets: IntArray,
    ordered_bin_counts: IntArray,
    weight_unit: float,
    min_leaf: float,
    x_log_x_table: FloatArray,
    workspace: SplitWorkspace,
    histograms: IntArray,
    choices: IntArray,
    gains: FloatArray,
    high_side_masks: BoolArray,
    child_counts: FloatArray,
) -> None:
    """Write the best split of each of `histograms`, shaped (nodes, bins, sums), to the last four arrays.

    A row of `choices` is the feature, the two boundary bins, and whether unseen values go high.
    `high_side_masks` is shaped (nodes, bins) and `child_counts` (nodes, 2, sums).
    """
    total, bin_weights = workspace.total_sums, workspace.bin_weights
    for node in range(len(histograms)):
        sum_bins(histograms[node, : bin_offsets[1]], total)
        weight, parent_loss = compute_weight_and_loss(criterion, total, x_log_x_table)
        tolerance = (
            weight - _RELATIVE_TOLERANCE * parent_loss
            if criterion == SQUARED_ERROR
            else _RELATIVE_TOLERANCE * compute_x_log_x(weight, x_log_x_table)
        )
        if weight < 2 * min_leaf or (criterion != SQUARED_ERROR and parent_loss <= tolerance):
            continue
        for feature in features:
            histogram = histograms[node, bin_offsets[feature] : bin_offsets[feature + 1]]
            nonempty_count, candidate_count = list_nonempty_bins(
                criterion, histogram, ordered_bin_counts[feature], _MIN_CATEGORY_ROWS / weight_unit, workspace
            )
            ordered_bins, unordered_bins = (
                workspace.candidate_bins[:nonempty_count],
                workspace.candidate_bins[nonempty_count:candidate_count],
            )
            loss, cut, low_side_count = find_best_split(
                criterion, histogram, ordered_bins, unordered_bins, min_leaf, x_log_x_table, workspace
            )
            optimism = 0.5 * max(len(unordered_bins) - (len(ordered_bins) == 0), 0)
            optimism += 0.4 * np.log1p(2.5 * max(len(ordered_bins) - 1, 0))
            if criterion == SQUARED_ERROR:
                # One nat of log loss corresponds to twice the variance in squared error.
                optimism *= 2 * max(total[2] * fixed_point_scale + loss, 0) / weight
            gain = (parent_loss - loss) * weight_unit - optimism
            if parent_loss - loss > tolerance and gain > gains[node]:
                direction = directions[feature]
                if (
                    direction
                    and direction * _compute_trend(criterion, histogram, ordered_bin_counts[feature], cut) < 0
                ):
                    continue
                gains[node], choices[node, 0] = gain, feature
                choices[node, 3] = route_bins(
                    histogram,
                    ordered_bin_counts[feature],
                    cut,
                    unordered_bins,
                    workspace.low_side_bins[:low_side_count],
                    bin_weights,
                    high_side_masks[node],
                )
                _finalize_split(
                    histogram,
                    ordered_bin_counts[feature],
                    cut,
                    bin_weights,
                    high_side_masks[node],
                    weight_unit,
                    choices[node],
                    child_counts[node],
                )


@kernel_without_refcount
def _compute_trend(criterion: int, histogram: IntArray, ordered_bin_count: int, cut: int) -> float:
    """Return a positive value if the mean of sum 1 is larger in ordered bins >= `cut` than in those below."""
    low_weight = high_weight = low_sum = high_sum = 0.0
    for bin_ in range(ordered_bin_count):
        weight = histogram[bin_, 0] + histogram[bin_, 1] * (criterion != SQUARED_ERROR)
        if bin_ < cut:
            low_weight, low_sum = low_weight + weight, low_sum + histogram[bin_, 1]
        else:
            high_weight, high_sum = high_weight + weight, high_sum + histogram[bin_, 1]
    return high_sum * low_weight - low_sum * high_weight


@kernel_without_refcount
def _finalize_split(
    histogram: IntArray,
    ordered_bin_count: int,
    cut: int,
    bin_weights: IntArray,
    high_side_mask: BoolArray,
    weight_unit: float,
    choice: IntArray,
    child_counts: FloatArray,
) -> None:
    """Record the boundary bins and child counts, and divide the empty bins at `cut` between the sides."""
    last_low_bin, first_high_bin = cut - 1, cut
    while first_high_bin < ordered_bin_count and not bin_weights[first_high_bin]:
        first_high_bin += 1
    for bin_ in range(
        cut,
        (cut + first_high_bin) // 2
        if cut > 0 and first_high_bin < ordered_bin_count
        else first_high_bin
        if cut
        else 0,
    ):
        high_side_mask[bin_] = False
    choice[1], choice[2] = last_low_bin, first_high_bin
    for column in range(histogram.shape[1]):
        child_counts[0, column] = child_counts[1, column] = 0
        for bin_ in range(len(histogram)):
            child_counts[int(high_side_mask[bin_]), column] += histogram[bin_, column] * weight_unit
