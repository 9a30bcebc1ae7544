"""Recognition of total rows, by comparing their numbers with aggregates of the records."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rulewood.data.encoding.number_formats import DecimalCandidates
from rulewood.utils.array_types import FloatArray

_SUM_LABEL = (
    r"(?i)\b(?:(?:sub|grand)?total[es]?|sum|(?:zwischen)?summe|(?:ins)?gesamt\w*|(?:sub)?totaal|somme)\b"
    r"|[合总總小][计計]"
)
TOTAL_LABEL = rf"{_SUM_LABEL}|\b(?:average|avg|mean|count)\b|平均"
_MAX_GROUP_STARTS = 100
_MIN_DISTINCTIVE_SUM = 100  # A smaller value can equal a sum by coincidence.
_MIN_AVERAGED_RECORDS = 3  # The mean of fewer records often equals the next record.


class AggregateMatch(NamedTuple):
    """How the numbers in a row relate to the records before it."""

    all_match: bool
    """Every number is the sum, mean or count of one group of records."""
    all_match_without_sums: bool
    """Every number is the mean or count of one group of several records."""
    has_exact_sum: bool
    """A number is the sum of several non-zero values."""
    has_distinctive_sum: bool
    """Such a sum is too large to be a coincidence."""
    large_count: int
    """The count of numbers that are at least half the sum of their column, and far above its mean."""


class RunningTotals:
    """The column sums up to a row. It reads the batches on demand, so an unused instance costs nothing.

    Args:
        read_batches: Starts a pass over the table.
        positions: The positions of the numeric columns.
    """

    def __init__(self, read_batches: Callable[[], Iterator[pl.DataFrame]], positions: Sequence[int]) -> None:
        self._read_batches, self._positions = read_batches, positions
        self._batches: Iterator[pl.DataFrame] | None = None
        self._batch_index, self._row_index = -1, 0
        self._values = np.empty((0, 2, len(positions)))
        self._aggregates = np.zeros((3, 2, len(positions)))
        self._group_starts = deque[FloatArray](maxlen=_MAX_GROUP_STARTS)

    def match_row(self, batch_index: int, row_index: int, positions: Sequence[int]) -> AggregateMatch:
        """Compare a row's numbers at `positions` with the records before it, or after it if it is the first.

        Successive calls must be in row order.
        """
        self._advance_to(batch_index, row_index)
        groups = self._aggregates - np.stack([np.zeros_like(self._aggregates), *self._group_starts])
        if not self._aggregates.any() and not self._group_starts:
            groups += sum(_aggregate_rows(self._parse_numbers(batch)) for batch in self._read_batches())
            groups -= _aggregate_rows(self._values[row_index : row_index + 1])
        selected = [self._positions.index(position) for position in positions]
        values = self._values[row_index][:, selected]
        # Each has the shape (group, decimal separator, column).
        sums, counts, non_zero_counts = groups[..., selected].swapaxes(0, 1)
        means = sums / np.maximum(counts, 1)
        is_sum = np.isclose(values, sums, rtol=1e-5, atol=0.011)
        is_mean = np.isclose(values, means, rtol=5e-3, atol=0.0051)
        is_mean_or_count = is_mean | (values == counts)
        is_match = (is_sum | is_mean_or_count) & (counts > 0)
        is_exact_sum = is_sum & (non_zero_counts >= np.where(abs(sums) < 10, 3, 2))
        is_large = (abs(values) >= np.maximum(abs(sums[0]) / 2, 3 * abs(means[0]))) & (
            non_zero_counts[0] >= 5
        )
        return AggregateMatch(
            bool(is_match.all(axis=2).any()),
            bool((is_mean_or_count & (counts >= _MIN_AVERAGED_RECORDS)).all(axis=2).any()),
            bool(is_exact_sum.any()),
            bool((is_exact_sum & (abs(sums) >= _MIN_DISTINCTIVE_SUM)).any()),
            int(is_large.sum(axis=1).max()),
        )

    def start_group(self) -> None:
        """Exclude the row that was last matched from the sums, and start a new group after it."""
        self._row_index += 1
        self._group_starts.append(self._aggregates.copy())

    def exceeds_sample(self, sample: pl.DataFrame, row: pl.DataFrame) -> bool:
        """Return whether every number in `row` is at least 99% of the sum of its column in `sample`."""
        values, sums = self._parse_numbers(row)[0], _aggregate_rows(self._parse_numbers(sample))[0]
        return bool(((abs(values) >= 0.99 * abs(sums)).any(axis=0) | np.isnan(values).all(axis=0)).all())

    def _advance_to(self, batch_index: int, row_index: int) -> None:
        """Add every row before the given one to the sums."""
        self._batches = self._batches or self._read_batches()
        while self._batch_index < batch_index:
            self._aggregates += _aggregate_rows(self._values[self._row_index :])
            self._values, self._row_index = self._parse_numbers(next(self._batches)), 0
            self._batch_index += 1
        self._aggregates += _aggregate_rows(self._values[self._row_index : row_index])
        self._row_index = row_index

    def _parse_numbers(self, batch: pl.DataFrame) -> FloatArray:
        """Return the numeric columns as (row, decimal separator, column), with NaN for other values."""
        values = np.empty((batch.height, 2, len(self._positions)))
        for column_index, position in enumerate(self._positions):
            series = batch.to_series(position).cast(pl.String).alias("value")
            integers = series.cast(pl.Int64, strict=False)
            is_integer = integers.count() == series.count()
            for separator_index, parsed in enumerate(
                (integers, integers) if is_integer else DecimalCandidates.from_series(series)
            ):
                values[:, separator_index, column_index] = parsed.cast(pl.Float64).to_numpy()
        return values


def is_total_label(text: str) -> bool:
    """Return whether `text` contains a word such as "total", "subtotal" or "average"."""
    return bool(re.search(TOTAL_LABEL, text))


def is_sum_label(text: str) -> bool:
    """Return whether `text` contains a word such as "total", as opposed to "average" or "count"."""
    return bool(re.search(_SUM_LABEL, text))


def _aggregate_rows(values: FloatArray) -> FloatArray:
    """Return the sum, the count and the non-zero count of the finite `values`, along the first axis."""
    finite_values = np.where(is_finite := np.isfinite(values), values, 0)
    return np.stack([finite_values.sum(axis=0), is_finite.sum(axis=0), (finite_values != 0).sum(axis=0)])
