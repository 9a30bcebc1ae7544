"""Detection of out-of-range numbers in encoded blocks and in tables. See `Feature.is_out_of_range`."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rulewood.core.schema import Feature
from rulewood.core.values import format_exact_number
from rulewood.errors import FieldError
from rulewood.utils.array_types import BoolArray, FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel

MIN_OUT_OF_RANGE_COLUMN_SIZE = 5
"""The minimum number of values for which a column with no value in range is an error."""


def build_range_table(features: Sequence[Feature]) -> FloatArray:
    """Build one row per feature: its `allowed_range`, then its special codes, padded with NaN."""
    code_count = max((len(feature.special_codes) for feature in features), default=0)
    table = np.full((len(features), 2 + code_count), np.nan)
    for row, feature in zip(table, features, strict=True):
        codes = set(feature.special_codes)  # `count_out_of_range` requires distinct codes.
        row[: 2 + len(codes)] = *feature.allowed_range, *codes
    return table


class OutOfRangeValues(NamedTuple):
    """The number of out-of-range values in a column, and their extremes."""

    value_count: int
    min_value: float
    max_value: float


def reject_out_of_range_column(feature: Feature, values: OutOfRangeValues) -> None:
    """Raise FieldError for a column with no value in range, if its `values` suggest another unit.

    A few values may be outliers, and a training range of zero width does not indicate a unit.
    """
    low, high = feature.training_range or (0.0, 0.0)
    if values.value_count >= MIN_OUT_OF_RANGE_COLUMN_SIZE and low < high:
        actual, expected = (" to ".join(map(format_exact_number, pair)) for pair in (values[1:], (low, high)))
        raise FieldError(
            f"Column {feature.name!r} is out of range in all {values.value_count:,} rows that have a value: "
            f"its range is {actual}, and the training range is {expected}. Check its unit."
        )


def find_reading_rows(step_hits: IntArray, gates: Collection[int]) -> BoolArray:
    """Return whether, in each row, any of the models at the indexes `gates` of `step_hits` ran."""
    return np.asarray((step_hits[list(gates)] >= 0).any(axis=0))


class RangeTracker:
    """Records the out-of-range values of one table while its blocks are scored, on any thread."""

    def __init__(
        self,
        features: Sequence[Feature],
        range_table: FloatArray,
        gates_by_input: Mapping[int, Collection[int]] | None = None,
    ) -> None:
        """Prepare to track `features`. The arguments are the `Model` attributes of the same names."""
        self._gates_by_input = {
            index: gates
            for index, gates in (gates_by_input or {}).items()
            if features[index].can_be_out_of_range
        }
        self._features, self._range_table = features, range_table
        self._has_value_in_range = np.zeros(len(features), np.bool_)
        self._pending: list[tuple[int, IntArray, FloatArray]] = []
        self._totals: dict[int, OutOfRangeValues] = {}

    def add_block(
        self, block: FeatureBlock, start: int, input_indexes: Sequence[int], step_hits: IntArray | None = None
    ) -> None:
        """Record the `block` at row `start` of a batch. Only `input_indexes` exceed their allowed range.

        Where `step_hits` shows that a model was skipped, its inputs in `block` are overwritten with NaN.
        """
        for input_index, gates in self._gates_by_input.items():
            if step_hits is not None and (
                input_index in input_indexes or not self._has_value_in_range[input_index]
            ):
                block[input_index] = np.where(find_reading_rows(step_hits, gates), block[input_index], np.nan)
        _mark_inputs_in_range(block, self._range_table, self._has_value_in_range)
        for input_index in input_indexes:
            rows = find_out_of_range_rows(block, self._range_table, input_index)
            if len(rows):
                self._pending.append((input_index, rows + start, block[input_index, rows]))

    def finish_batch(self) -> list[tuple[int, IntArray]]:
        """Return the (input index, row indexes) of the out-of-range values since the previous call."""
        pending, self._pending = self._pending, []
        for input_index, _, values in pending:
            self._add_total(input_index, OutOfRangeValues(len(values), values.min(), values.max()))
        return [(input_index, rows) for input_index, rows, _ in pending]

    def merge(self, other: "RangeTracker") -> None:
        """Add the finished batches of `other`, which tracked another part of the table."""
        self._has_value_in_range |= other._has_value_in_range
        for input_index, values in other._totals.items():
            self._add_total(input_index, values)

    def validate_columns(self) -> None:
        """Raise FieldError if a column is entirely out of range. Call it after the table's last batch."""
        for input_index, values in sorted(self._totals.items()):
            if not self._has_value_in_range[input_index]:
                reject_out_of_range_column(self._features[input_index], values)

    def _add_total(self, input_index: int, values: OutOfRangeValues) -> None:
        """Add `values` to the totals of the input at `input_index`."""
        total = self._totals.get(input_index, OutOfRangeValues(0, np.inf, -np.inf))
        self._totals[input_index] = OutOfRangeValues(
            total.value_count + values.value_count,
            float(min(total.min_value, values.min_value)),
            float(max(total.max_value, values.max_value)),
        )


@inline_kernel
def _is_special_code(value: float, range_table: FloatArray, index: int) -> bool:
    """Return whether `value` is a special code in row `index` of a table from `build_range_table`."""
    is_code = False
    for column in range(2, range_table.shape[1]):
        is_code |= value == range_table[index, column]
    return is_code


@inline_kernel
def count_out_of_range(block: FeatureBlock, range_table: FloatArray, input_index: int) -> int:
    """Count the out-of-range values of one input of `block`, which is shaped (inputs, rows)."""
    low, high, count = range_table[input_index, 0], range_table[input_index, 1], 0
    for row in range(block.shape[1]):  # This loop has no branch, so it is vectorized.
        count += (block[input_index, row] < low) | (block[input_index, row] > high)
    for column in range(2, range_table.shape[1] if count else 0):
        code = range_table[input_index, column]
        if code < low or code > high:
            for row in range(block.shape[1]):
                count -= block[input_index, row] == code
    return count


@kernel
def find_out_of_range_rows(block: FeatureBlock, range_table: FloatArray, input_index: int) -> IntArray:
    """Return the row indexes of the out-of-range values of one input of `block`, shaped (inputs, rows)."""
    rows, count = np.empty(count_out_of_range(block, range_table, input_index), np.int64), 0
    low, high = range_table[input_index, 0], range_table[input_index, 1]
    for row in range(block.shape[1] if len(rows) else 0):
        value = block[input_index, row]
        if (value < low or value > high) and not _is_special_code(value, range_table, input_index):
            rows[count] = row
            count += 1
    return rows


@kernel
def build_out_of_range_mask(block: FeatureBlock, range_table: FloatArray) -> BoolArray:
    """Return whether each value of `block`, shaped (inputs, rows), is out of range."""
    mask = np.zeros(block.shape, np.bool_)
    for input_index in range(len(block)):
        for row in find_out_of_range_rows(block, range_table, input_index):
            mask[input_index, row] = True
    return mask


@kernel
def _mark_inputs_in_range(block: FeatureBlock, range_table: FloatArray, has_value: BoolArray) -> None:
    """Set `has_value`, shaped (inputs,), for each input with an ordinary value in range in `block`."""
    for input_index in range(len(block)):
        low, high = range_table[input_index, 0], range_table[input_index, 1]
        for row in range(0 if has_value[input_index] else block.shape[1]):
            value = block[input_index, row]
            if low <= value <= high and not _is_special_code(value, range_table, input_index):
                has_value[input_index] = True
                break
