"""Contingency tables of bin by class, and supervised discretization from their counts."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature
from rulewood.stats.moments import pool_moments
from rulewood.stats.thresholds import assign_bins, compute_quantile_cuts
from rulewood.utils.array_types import FloatArray, IntArray

FINE_BIN_COUNT = 256


@dataclass(frozen=True, eq=False)
class CountTable:
    """One feature's weighted contingency table."""

    feature: str
    counts: FloatArray
    """The total weight of the training rows, shaped (bins, classes).

    A categorical feature's bins are `Feature.categories`, then missing. A numeric feature's are its
    `len(cuts) + 1` intervals in increasing order, then `Feature.special_codes`, then missing.
    """
    cuts: tuple[float, ...] = ()
    """Increasing thresholds, for a numeric feature only. A value equal to a cut is in the upper bin."""
    moments: FloatArray | None = None
    """For a Gaussian feature, which has one interval: each class's mean and variance, shaped (2, classes)."""

    @property
    def variance(self) -> float:
        """The variance of a Gaussian feature over all classes, or 0 for any other feature."""
        return 0.0 if self.moments is None else float(pool_moments(self.counts[0], self.moments)[1])


def get_bin_count(feature: Feature, cuts: Sequence[float]) -> int:
    """Return the number of bins of `feature`, including those for special codes and missing values."""
    non_missing_count = (
        len(cuts) + 1 + len(feature.special_codes) if feature.is_numeric else len(feature.categories)
    )
    return non_missing_count + 1


def compute_bin_indexes(feature: Feature, cuts: Sequence[float], values: FloatArray) -> IntArray:
    """Return the bin of each of `values`, as an index into the rows of `CountTable.counts`."""
    missing_bin = get_bin_count(feature, cuts) - 1
    if not feature.is_numeric:
        return np.where(np.isnan(values), missing_bin, values).astype(np.intp)
    bin_indexes = assign_bins(cuts, values, missing_bin)
    for bin_index, code in enumerate(feature.special_codes, len(cuts) + 1):
        bin_indexes[values == code] = bin_index
    return bin_indexes


def count_by_bin_and_class(
    bin_indexes: IntArray, class_indexes: IntArray, weights: FloatArray | None, shape: tuple[int, int]
) -> FloatArray:
    """Sum `weights`, or count rows if it is None, into an array whose `shape` is (bins, classes)."""
    return (
        np.bincount(bin_indexes * shape[1] + class_indexes, weights, math.prod(shape))
        .reshape(shape)
        .astype(np.float64)
    )


def build_count_table(data: Dataset, index: int, cuts: tuple[float, ...]) -> CountTable:
    """Build the table of feature `index`. With equal `cuts`, the counts of partitions are additive."""
    feature = data.schema.features[index]
    shape = get_bin_count(feature, cuts), len(data.schema.labels)
    bin_indexes = compute_bin_indexes(feature, cuts, data.get_column(index))
    return CountTable(
        feature.name, count_by_bin_and_class(bin_indexes, data.class_indexes, data.weights, shape), cuts
    )


def compute_equal_frequency_cuts(data: Dataset, index: int, max_bins: int) -> tuple[float, ...]:
    """Return cuts for at most `max_bins` bins of about equal weight, or none for a categorical feature."""
    feature = data.schema.features[index]
    if not feature.is_numeric:
        return ()
    values = data.get_column(index)
    numeric_values = np.where(np.isin(values, feature.special_codes), np.nan, values)
    return tuple(compute_quantile_cuts(numeric_values, data.weights, max_bins).tolist())


def compute_supervised_cuts(data: Dataset, index: int, max_bins: int) -> tuple[float, ...]:
    """Return the cuts of feature `index` that `select_mdl_cuts` selects from fine equal-frequency bins."""
    if not (fine_cuts := compute_equal_frequency_cuts(data, index, FINE_BIN_COUNT)):
        return ()
    counts = build_count_table(data, index, fine_cuts).counts[: len(fine_cuts) + 1]
    return tuple(fine_cuts[cut] for cut in select_mdl_cuts(counts, max_bins))


def select_mdl_cuts(counts: FloatArray, max_bins: int) -> list[int]:
    """Select cuts by Fayyad and Irani's minimum description length (MDL) criterion.

    A range is split at the cut that reduces entropy most, if the reduction exceeds the cost of encoding the
    cut. Splits are applied best first.

    Args:
        counts: The class weights of the fine bins, shaped (bins, classes).
        max_bins: The maximum number of resulting bins.

    Returns:
        Sorted cut indexes, where cut `i` separates bins `i` and `i + 1`.
    """
    selected_cuts: list[int] = []
    heap: list[tuple[float, int, int, int]] = []

    def push_best_split(start: int, stop: int) -> None:
        """Push the best split of bins `start:stop` onto `heap`, if its net gain is positive."""
        if stop - start > 1:
            net_gain, cut = _find_best_split(counts[start:stop])
            if net_gain > 0:
                heapq.heappush(heap, (-net_gain, start + cut, start, stop))

    push_best_split(0, len(counts))
    while heap and len(selected_cuts) < max_bins - 1:
        _, cut, start, stop = heapq.heappop(heap)
        selected_cuts.append(cut)
        push_best_split(start, cut + 1)
        push_best_split(cut + 1, stop)
    return sorted(selected_cuts)


def _find_best_split(counts: FloatArray) -> tuple[float, int]:
    """Return the best cut's entropy reduction minus its description length, in bits, and its index."""
    below, above = counts.cumsum(axis=0)[:-1], counts[::-1].cumsum(axis=0)[-2::-1]
    cut = int((_compute_weighted_entropy(below) + _compute_weighted_entropy(above)).argmin())
    node_counts = np.array([below[cut] + above[cut], below[cut], above[cut]])
    bits, class_counts = _compute_weighted_entropy(node_counts), np.count_nonzero(node_counts, axis=1)
    parent_minus_children = np.array([1, -1, -1])
    description_length = math.log2(len(below)) + math.log2(max(3 ** int(class_counts[0]) - 2, 1))
    description_length -= parent_minus_children @ (class_counts * bits / node_counts.sum(axis=1))
    return float(parent_minus_children @ bits - description_length), cut


def _compute_weighted_entropy(counts: FloatArray) -> FloatArray:
    """Return the entropy in bits of each row of `counts`, multiplied by the row's total weight."""
    totals = counts.sum(axis=1, keepdims=True)
    proportions = np.divide(counts, totals, out=np.ones_like(counts), where=counts > 0)
    bits: FloatArray = -(counts * np.log2(proportions)).sum(axis=1)
    return bits
