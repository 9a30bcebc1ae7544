"""Zero-copy views of columns. They are decoded one block at a time, to avoid copying the table."""

from bisect import bisect_right
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rulewood.core.schema import FINITE_RANGE
from rulewood.utils.array_types import BoolArray, ColumnArray, FloatArray, IntArray
from rulewood.utils.jit import kernel


class ValidityBitmap(NamedTuple):
    """An Arrow validity bitmap: one bit per row, which is set if the value is not null."""

    buffer: NDArray[np.uint8]
    bit_offset: int
    """The index in `buffer` of the first row's bit."""

    def unpack_range(self, start: int, count: int) -> BoolArray:
        """Return the bits of `count` rows from row `start`, as booleans."""
        byte_index, bit_index = divmod(self.bit_offset + start, 8)
        return np.unpackbits(self.buffer[byte_index:], count=bit_index + count, bitorder="little")[
            bit_index:
        ].view(np.bool_)

    def gather_bits(self, rows: IntArray) -> BoolArray:
        """Return the bits at the indexes `rows`, as booleans."""
        return _gather_bits(self.buffer, self.bit_offset, rows.astype(np.int64, copy=False))


class ColumnView(NamedTuple):
    """A column in one contiguous buffer, with optional dictionary encoding and validity bitmap."""

    values: ColumnArray
    dictionary: ColumnArray | None = None
    """If not None, `values` holds indexes into this array."""
    validity: ValidityBitmap | None = None

    @property
    def row_count(self) -> int:
        return len(self.values)

    def copy_to(self, out: FloatArray, start: int = 0, bounds: tuple[float, float] = FINITE_RANGE) -> bool:
        """Decode `len(out)` rows from row `start` into `out`. Return False if one is outside `bounds`."""
        is_valid = None if self.validity is None else self.validity.unpack_range(start, len(out))
        return _copy_values(self.values, self.dictionary, is_valid, start, out, *bounds)

    def gather_to(self, out: FloatArray, rows: IntArray) -> None:
        """Decode the values at the indexes `rows` into `out`."""
        is_valid = None if self.validity is None else self.validity.gather_bits(rows)
        _copy_values(self.values.take(rows), self.dictionary, is_valid, 0, out, *FINITE_RANGE)


class ChunkedColumn(NamedTuple):
    """A column in several chunks, as Polars produces when it reads a file."""

    chunks: tuple[ColumnView, ...]
    chunk_offsets: tuple[int, ...]
    """The index of each chunk's first row, followed by the row count."""

    @property
    def row_count(self) -> int:
        return self.chunk_offsets[-1]

    def copy_to(self, out: FloatArray, start: int = 0, bounds: tuple[float, float] = FINITE_RANGE) -> bool:
        """Decode `len(out)` rows from row `start` into `out`. Return False if one is outside `bounds`."""
        chunk_index, is_within_bounds = bisect_right(self.chunk_offsets, start) - 1, True
        while len(out):
            count = self.chunk_offsets[chunk_index + 1] - start
            is_within_bounds &= self.chunks[chunk_index].copy_to(
                out[:count], start - self.chunk_offsets[chunk_index], bounds
            )
            out, start, chunk_index = out[count:], start + count, chunk_index + 1
        return is_within_bounds

    def gather_to(self, out: FloatArray, rows: IntArray) -> None:
        """Decode the values at the indexes `rows` into `out`."""
        if (rows[1:] < rows[:-1]).any():
            order = rows.argsort()
            out[order] = decode_column(self, rows[order])
            return
        boundaries = np.searchsorted(rows, np.array(self.chunk_offsets, rows.dtype))
        for chunk_index in np.flatnonzero(np.diff(boundaries)).tolist():
            chunk_slice = slice(boundaries[chunk_index], boundaries[chunk_index + 1])
            self.chunks[chunk_index].gather_to(
                out[chunk_slice], rows[chunk_slice] - self.chunk_offsets[chunk_index]
            )


AnyColumn: TypeAlias = ColumnArray | ColumnView | ChunkedColumn


def decode_column(column: AnyColumn, rows: IntArray | None = None) -> FloatArray:
    """Return the values at `rows`, or all values, as contiguous float64. The result may alias `column`."""
    if isinstance(column, np.ndarray):
        return np.ascontiguousarray(column if rows is None else column.take(rows), np.float64)
    if rows is None:
        column.copy_to(values := np.empty(column.row_count))
    else:
        column.gather_to(values := np.empty(len(rows)), rows)
    return values


@kernel
def _copy_values(
    values: ColumnArray,
    dictionary: ColumnArray | None,
    is_valid: BoolArray | None,
    start: int,
    out: FloatArray,
    low: float,
    high: float,
) -> bool:
    """Decode `len(out)` rows from row `start` into `out`, and return whether none is outside [low, high].

    `is_valid` has the shape of `out`, and a null becomes NaN. The bounds check is free, because the copy is
    memory-bound.
    """
    exceeds_bounds = False
    for index in range(len(out)):
        row = np.uint64(start + index)
        value = np.float64(values[row] if dictionary is None else dictionary[np.uint64(values[row])])
        if is_valid is not None:
            value = value if is_valid[index] else np.float64(np.nan)
        out[index] = value
        exceeds_bounds |= bool((value < low) | (value > high))
    return not exceeds_bounds


@kernel
def _gather_bits(bitmap: IntArray, bit_offset: int, rows: IntArray) -> BoolArray:
    """Return bit `bit_offset + row` of the little-endian `bitmap` for each of `rows`."""
    bits = np.empty(len(rows), np.bool_)
    for index, row in enumerate(rows):
        bits[index] = bitmap[np.uint64(bit_offset + row >> 3)] >> (bit_offset + row & 7) & 1
    return bits
