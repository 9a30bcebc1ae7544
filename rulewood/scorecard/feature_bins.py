"""Coarse feature binning, so that a condition is a bit mask of the bins that satisfy it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, FeatureKind
from rulewood.errors import OptionError
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.stats.contingency import compute_equal_frequency_cuts
from rulewood.stats.thresholds import compute_quantile_cuts
from rulewood.trees.histogram.binning import Binning
from rulewood.utils.array_types import FloatArray, IntArray

MAX_BINS = 63
_MAX_SPECIAL_CODES = 50
_MIN_RANGES = 16
_ROWS_PER_RANGE = 40
_SAMPLE_ROWS = 50_000


@dataclass(frozen=True)
class FeatureBins:
    """One feature's bins: ordered bins, then unordered ones (categories or special codes), then missing."""

    feature: Feature
    cuts: FloatArray
    ordered_bin_count: int
    merged_bin_indexes: IntArray
    """Maps each bin index of `Binning` to its merged bin."""
    bin_weights: FloatArray
    """The weight of the training rows in each bin."""
    monotone_direction: int

    @cached_property
    def ordered_mask(self) -> int:
        """Return the mask of all ordered bins."""
        return (1 << self.ordered_bin_count) - 1

    @cached_property
    def searchable_mask(self) -> int:
        """Return the mask of the ordered bins and the non-empty unordered bins."""
        return self.ordered_mask | sum(
            1 << bin_index for bin_index in np.flatnonzero(self.bin_weights).tolist()
        )

    def get_mask_direction(self, mask: int) -> int | None:
        """Return 1 if `mask` is a lower bound on the value, -1 if an upper bound, and 0 if neither.

        Return None for a two-sided range.
        """
        ordered_bits = mask & self.ordered_mask
        if ordered_bits in (0, self.ordered_mask):
            return 0
        return -1 if ordered_bits & 1 else 1 if ordered_bits >> (self.ordered_bin_count - 1) else None

    def build_condition(self, mask: int) -> Condition:
        """Convert `mask` to a condition. Unseen categories and codes follow the median or modal bin."""
        feature, ordered_count = self.feature, self.ordered_bin_count
        cumulative_weights = self.bin_weights[:ordered_count].cumsum()
        default_bin = int(
            np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2)
            if ordered_count
            else self.bin_weights[:-1].argmax()
        )
        matches = [
            bool(mask >> (bin_index if self.searchable_mask >> bin_index & 1 else default_bin) & 1)
            for bin_index in range(len(self.bin_weights))
        ]
        matches_missing = bool(mask >> (len(matches) - 1))
        if not feature.is_numeric:
            negated = matches[default_bin if ordered_count else -2]
            category_bins = zip(feature.categories, self.merged_bin_indexes.tolist(), strict=False)
            values = sorted(
                category for category, bin_index in category_bins if matches[bin_index] != negated
            )
            return CategorySet(feature.name, tuple(values), negated, matches_missing)
        edges, matching_bins = (
            [-math.inf, *self.cuts.tolist(), math.inf],
            np.flatnonzero(matches[:ordered_count]),
        )
        low, high = (
            (edges[matching_bins[0]], edges[matching_bins[-1] + 1])
            if len(matching_bins)
            else (math.inf, -math.inf)
        )
        codes = zip(feature.special_codes, matches[ordered_count:], strict=False)
        exceptions = sorted(code for code, is_match in codes if is_match != (low <= code < high))
        return Interval(
            feature.name, low, high, matches_missing=matches_missing, special_codes=tuple(exceptions)
        )


def bin_features(data: Dataset, directions: IntArray) -> tuple[list[FeatureBins], IntArray]:
    """Return each feature's `FeatureBins`, and each value's bin index, shaped (features, rows)."""
    features, sample = data.schema.features, data.sample_rows(_SAMPLE_ROWS)
    binning = Binning(features, tuple(_compute_cuts(sample, index) for index in range(len(features))))
    feature_bins, bins = [], np.empty((len(features), len(data)), np.uint8)
    for index, fine_bins in enumerate(binning.transform(data)):
        weights = np.bincount(fine_bins, data.weights, binning.bin_counts[index]).astype(np.float64)
        merged_indexes, ordered_count = _merge_bins(
            features[index], weights, int(binning.ordered_bin_counts[index])
        )
        bins[index] = merged_indexes.astype(np.uint8).take(fine_bins)
        merged_weights = np.bincount(merged_indexes, weights).astype(np.float64)
        feature_bins.append(
            FeatureBins(
                features[index],
                binning.cuts[index],
                ordered_count,
                merged_indexes,
                merged_weights,
                directions[index],
            )
        )
    return feature_bins, bins


def _compute_cuts(data: Dataset, index: int) -> FloatArray:
    """Return equal-frequency cuts for feature `index`. Raise OptionError if it has too many special codes."""
    feature = data.schema.features[index]
    codes = feature.special_codes
    if len(codes) > _MAX_SPECIAL_CODES:
        raise OptionError(f"A scorecard takes up to {_MAX_SPECIAL_CODES} special codes for {feature.name!r}.")
    range_count = min(max(len(data) // _ROWS_PER_RANGE, _MIN_RANGES), MAX_BINS - 1 - len(codes))
    return np.array(compute_equal_frequency_cuts(data, index, range_count))


def _merge_bins(feature: Feature, weights: FloatArray, ordered_count: int) -> tuple[IntArray, int]:
    """Return each bin's merged index and the new ordered bin count, for at most `MAX_BINS` bins.

    Ordered categories merge with adjacent ones. Rare unordered categories merge into one bin.
    """
    if feature.kind is FeatureKind.CATEGORY:
        frequent_codes = np.argsort(-weights[:-1], kind="stable")[
            : min(np.count_nonzero(weights[:-1]), MAX_BINS - 2)
        ]
        merged_indexes = np.full(len(weights), len(frequent_codes))
        merged_indexes[frequent_codes], merged_indexes[-1] = (
            np.arange(len(frequent_codes)),
            len(frequent_codes) + 1,
        )
        return merged_indexes, 0
    if len(weights) <= MAX_BINS:
        return np.arange(len(weights)), ordered_count
    codes = np.arange(ordered_count, dtype=np.float64)
    cuts = compute_quantile_cuts(codes, weights[:-1], MAX_BINS - 1)
    return np.append(np.searchsorted(cuts, codes, "right"), len(cuts) + 1), len(cuts) + 1
