"""Maps values to bin indexes, so that a node's rows can be summed into histograms.

A feature's ordered bins (numeric ranges or ordered categories) come first. Its unordered bins follow, and can
go to either side of a split: categories or special codes, and lastly missing values.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.schema import Feature, FeatureKind
from rulewood.stats.thresholds import assign_bins, compute_quantile_cuts
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.threads import map_in_threads

_SAMPLE_ROWS = 50_000
_SAMPLE_SEED = 1
_MAX_BINS = 256


@dataclass(frozen=True)
class Binning:
    """The bin boundaries of every feature."""

    features: tuple[Feature, ...]
    cuts: tuple[FloatArray, ...]
    """For each numeric feature, the inclusive lower bound of every range but the first."""

    @classmethod
    def fit(cls, data: Dataset) -> "Binning":
        """Compute quantile cuts for each numeric feature from a sample of `data`."""
        data = data.sample_rows(_SAMPLE_ROWS, _SAMPLE_SEED)
        features = data.schema.features

        def compute_cuts(index: int) -> FloatArray:
            """Return the cuts of feature `index`, ignoring special codes."""
            if not features[index].is_numeric:
                return np.empty(0)
            values, codes = data.get_column(index), features[index].special_codes
            if codes:
                values = np.where(np.isin(values, codes), np.nan, values)
            return compute_quantile_cuts(values, data.weights, max(_MAX_BINS - 1 - len(codes), 2))

        cost_ns = 20 * len(data) * len(features)
        return cls(features, tuple(map_in_threads(compute_cuts, range(len(features)), cost_ns=cost_ns)))

    def coarsen_bins(self, range_count: int) -> "Binning":
        """Return a binning with about `range_count` ranges per numeric feature, which is faster to search."""
        steps = (max((len(cuts) + 1) // range_count, 1) for cuts in self.cuts)
        return Binning(
            self.features, tuple(cuts[step - 1 :: step] for cuts, step in zip(self.cuts, steps, strict=True))
        )

    @cached_property
    def ordered_bin_counts(self) -> IntArray:
        """Return each feature's number of ordered bins."""
        return np.array(
            [
                len(cuts) + 1
                if feature.is_numeric
                else len(feature.categories) * (feature.kind is FeatureKind.ORDERED)
                for feature, cuts in zip(self.features, self.cuts, strict=True)
            ]
        )

    @cached_property
    def bin_counts(self) -> IntArray:
        """Return each feature's total number of bins."""
        unordered_counts = [
            len(feature.categories if feature.kind is FeatureKind.CATEGORY else feature.special_codes) + 1
            for feature in self.features
        ]
        counts: IntArray = self.ordered_bin_counts + unordered_counts
        return counts

    @cached_property
    def bin_offsets(self) -> IntArray:
        """Return the histogram index of each feature's first bin, followed by the histogram's length."""
        return np.concatenate([[0], self.bin_counts.cumsum()])

    def transform(self, data: Dataset) -> IntArray:
        """Return the bin index of every value of `data`, shaped (features, rows)."""
        bins = np.empty((len(self.features), len(data)), np.min_scalar_type(self.bin_counts.max() - 1))

        def bin_feature(index: int) -> None:
            """Fill `bins[index]`."""
            feature, values, missing_bin = (
                self.features[index],
                data.get_column(index),
                self.bin_counts[index] - 1,
            )
            if not feature.is_numeric:
                bins[index] = np.fmin(values, missing_bin)
                return
            bins[index] = assign_bins(self.cuts[index], values, missing_bin, bins.dtype)
            for code_index, code in enumerate(feature.special_codes):
                bins[index, values == code] = self.ordered_bin_counts[index] + code_index

        map_in_threads(bin_feature, range(len(self.features)), cost_ns=3 * bins.size)
        return bins
