"""Mergeable summaries of a column, which give type inference on a sample the counts of the entire table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rulewood.core.schema import Feature
from rulewood.core.values import COMMON_MISSING_MARKERS
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.data.inference.value_counts import Cardinality, ValueCounter
from rulewood.utils.array_types import ColumnArray, IntArray

MAX_CATEGORIES = 100_000
_MAX_HASHES = 2**19


@dataclass(frozen=True)
class ColumnSummary(ValueCounter):
    """A column's value counts, and a k-minimum-values sketch of its distinct non-missing values."""

    value_counts: pl.DataFrame | None
    """The columns `value` and `count`, or None if there are over `MAX_CATEGORIES` values."""
    min_hashes: pl.Series
    non_missing_count: int

    @classmethod
    def from_series(cls, feature: Feature, series: pl.Series) -> "ColumnSummary":
        """Summarize one partition's `series`, with the missing markers and case setting of `feature`."""
        values = (
            series.alias("value").cast(pl.String) if not series.dtype.is_numeric() else series.alias("value")
        )
        value_counts = values.value_counts().cast({"count": pl.Int64})
        text = pl.col("value").cast(pl.String).str.strip_chars()
        markers = [*COMMON_MISSING_MARKERS, *(marker.strip().lower() for marker in feature.missing_markers)]
        if series.dtype.is_numeric():
            numeric_markers = pl.Series(markers).cast(pl.Float64, strict=False).drop_nulls().to_list()
            key, is_missing = (
                pl.col("value"),
                pl.col("value").cast(pl.Float64).is_in([np.nan, *numeric_markers]),
            )
        else:
            key = text if feature.keep_case else text.str.to_lowercase()
            is_missing = text.str.to_lowercase().is_in(markers)
        present = value_counts.filter(~is_missing).select(key.hash(), "count")
        return cls._create_bounded(value_counts, present["value"], int(present["count"].sum()))

    @classmethod
    def merge_summaries(cls, summaries: Sequence["ColumnSummary"]) -> "ColumnSummary":
        """Combine the summaries of one column in several partitions."""
        frames = [summary.value_counts for summary in summaries if summary.value_counts is not None]
        return cls._create_bounded(
            pl.concat(frames).group_by("value").sum() if len(frames) == len(summaries) else None,
            pl.concat([summary.min_hashes for summary in summaries]),
            sum(summary.non_missing_count for summary in summaries),
        )

    @classmethod
    def _create_bounded(
        cls, value_counts: pl.DataFrame | None, hashes: pl.Series, non_missing_count: int
    ) -> "ColumnSummary":
        """Create a summary with at most `MAX_CATEGORIES` value counts and `_MAX_HASHES` hashes."""
        is_bounded = value_counts is not None and value_counts.height <= MAX_CATEGORIES
        return cls(
            value_counts if is_bounded else None, hashes.unique().bottom_k(_MAX_HASHES), non_missing_count
        )

    def count_occurrences(self, factorized: FactorizedColumn) -> IntArray:
        """Return the table's count of each sampled value, or the sample's if there are too many values."""
        sample_counts = factorized.count_occurrences()
        if self.value_counts is None:
            return sample_counts
        table_counts = dict(self.value_counts.iter_rows())
        counts = map(table_counts.get, factorized.unique_values, sample_counts.tolist())
        return np.fromiter(counts, np.int64) * (sample_counts > 0)

    def compute_cardinality(self, feature: Feature, column: ColumnArray) -> Cardinality:
        """Return the table's cardinality. Over `_MAX_HASHES` distinct values, it is a close estimate."""
        if self.value_counts is not None and not feature.is_numeric:
            distinct_count = len(feature.categories)
        elif (distinct_count := len(self.min_hashes)) == _MAX_HASHES:
            distinct_count = (_MAX_HASHES - 1) * 2**64 // int(self.min_hashes.to_numpy().max())
        return Cardinality(distinct_count, self.non_missing_count)
