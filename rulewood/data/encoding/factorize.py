"""Factorization (dictionary encoding) of columns, so that each unique value is parsed once."""

import secrets
from typing import NamedTuple

import numpy as np
import polars as pl
from llvmlite import ir
from numba import types

from rulewood.data.encoding.arrow import get_arrow_buffers, iter_chunk_buffers
from rulewood.errors import FieldError
from rulewood.utils.array_types import BoolArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel
from rulewood.utils.simd import define_intrinsic

_MAX_UNUSED_INDEXES = 10_000
_SMALL_COLUMN_ROWS = 4000
_MAX_INLINE_BYTES = 12
_NULL_VIEW = np.uint64(1 << 32)
"""The string view of a null. No real string has a length of 0 and a nonzero first byte."""
_MULTIPLIER = np.uint64(secrets.randbits(63) | 1 << 63 | 1)
"""Random in each process, so that a file cannot be crafted to cause hash collisions."""


class FactorizedColumn(NamedTuple):
    """A column's unique values, and each row's index into them. Nulls and unused indexes map to None."""

    unique_values: list[object]
    indexes: IntArray

    @classmethod
    def from_series(cls, series: pl.Series) -> "FactorizedColumn":
        """Factorize `series`. Raise FieldError if its dtype is nested, Object or Binary."""
        dtype = series.dtype
        if isinstance(dtype, pl.Object | pl.Binary) or dtype.is_nested():
            raise FieldError(f"Column {series.name!r} holds {dtype}, not numbers or categories.")
        if series.null_count() == len(series):
            return cls([None], np.zeros(len(series), np.uint32))
        if isinstance(dtype, pl.Float32):  # Widen through the shortest decimal, so that 0.1 stays 0.1.
            series = series.cast(pl.String).cast(pl.Float64)
        indexes, first_rows = (
            _factorize_strings(series) if isinstance(dtype, pl.String) else _factorize_non_strings(series)
        )
        return cls([series[row] if row >= 0 else None for row in first_rows.tolist()], indexes)

    def count_occurrences(self) -> IntArray:
        """Return the number of rows that have each of `unique_values`."""
        return np.bincount(self.indexes, minlength=len(self.unique_values))


def _factorize_non_strings(series: pl.Series) -> tuple[IntArray, IntArray]:
    """Return each row's index, and the first row with each index, or -1 if the index is unused."""
    dtype, codes = series.dtype, None
    if isinstance(dtype, pl.Categorical) and len(series) < _SMALL_COLUMN_ROWS:
        codes = series  # Arrow export renumbers the categories, which is faster only for small columns.
    elif isinstance(dtype, pl.Categorical | pl.Enum):
        codes = series.to_physical().cast(pl.UInt32)
    elif isinstance(dtype, pl.Boolean) or dtype.is_integer():
        codes = series.cast(pl.UInt32, strict=False)
    if codes is not None and codes.null_count() == series.null_count():
        raw_codes, validity, _ = get_arrow_buffers(codes)
        indexes: IntArray = raw_codes.astype(np.uint32, copy=False)
        if validity is not None:  # A copy is required, and a narrower dtype is faster to write and read.
            narrow_indexes: IntArray = np.empty(
                len(codes), "u1" if len(codes) > _SMALL_COLUMN_ROWS and indexes.max() < 255 else "u4"
            )
            indexes = _reserve_null_index(indexes, validity.unpack_range(0, len(codes)), narrow_indexes)
        if len(first_rows := _find_first_rows(indexes)):
            return indexes, first_rows
    return _factorize_non_strings(series.rank("dense"))


@kernel
def _reserve_null_index(codes: IntArray, is_valid: BoolArray, indexes: IntArray) -> IntArray:
    """Write 0 for a null and `codes + 1` otherwise into `indexes`, and return it. All have shape (rows,)."""
    for row in range(len(codes)):
        indexes[row] = min(codes[row] + 1, 2**32 - 1) * is_valid[row]
    return indexes


@kernel
def _find_first_rows(indexes: IntArray) -> IntArray:
    """Return the first row with each index, or -1, in an array of shape (max index + 1,).

    Return an empty array if the indexes are too sparse for a direct-address table.
    """
    min_index = max_index = indexes[0]
    for row in range(len(indexes)):
        min_index, max_index = min(min_index, indexes[row]), max(max_index, indexes[row])
    if max_index > _MAX_UNUSED_INDEXES + len(indexes):
        return np.empty(0, np.int64)
    first_rows, remaining_count = np.full(max_index + 1, -1), max_index + 1 - min_index
    for row in range(len(indexes)):
        if first_rows[indexes[row]] < 0:
            first_rows[indexes[row]] = row
            remaining_count -= 1
            if not remaining_count:
                break
    return first_rows


def _factorize_strings(series: pl.Series) -> tuple[IntArray, IntArray]:
    """Return each row's index, and the first row with each index, for a String column.

    This is several times as fast as a cast to Categorical, because a short string's view is its key.
    """
    row_count = len(series)
    indexes, first_rows = np.empty(row_count, np.uint32), np.empty(row_count, np.int64)
    hash_table, keys = np.zeros(2 << row_count.bit_length(), np.uint32), np.empty((row_count, 3), np.uint64)
    start = unique_count = 0
    # The list keeps every chunk alive, because `keys` points into earlier chunks.
    for views, validity, addresses in list(iter_chunk_buffers(series)):
        buffers, chunk_indexes = np.array(addresses, np.uint64), indexes[start : start + len(views)]
        new_count = _index_strings(
            views,
            None if validity is None else validity.unpack_range(0, len(chunk_indexes)),
            buffers,
            chunk_indexes,
            hash_table,
            keys,
            first_rows,
            unique_count,
            _MULTIPLIER,
        )
        first_rows[unique_count:new_count] += start
        start, unique_count = start + len(views), new_count
    return indexes, first_rows[:unique_count]


@kernel
def _index_strings(
    views: IntArray,
    is_valid: BoolArray | None,
    addresses: IntArray,
    indexes: IntArray,
    hash_table: IntArray,
    keys: IntArray,
    first_rows: IntArray,
    unique_count: int,
    multiplier: np.uint64,
) -> int:
    """Insert one chunk's strings into a linear-probing hash table, and return the new `unique_count`.

    `views` has shape (rows, 2). A view's head is the string's length and first 4 bytes. Its tail is the
    rest of a short string, or the index into `addresses` and the offset of a long one.

    `hash_table` holds each index plus 1, or 0 for an empty bucket. `keys`, of shape (capacity, 3), holds
    each index's head, tail and address; a long string's tail is replaced by its hash. Each row's index is
    written to `indexes`, and the row of each new string to `first_rows`.
    """
    bucket_mask = np.uint64(len(hash_table) - 1)
    for row in range(len(views)):
        valid_mask = np.uint64(0) - np.uint64(is_valid is None or is_valid[row])
        head, tail = views[row, 0] & valid_mask | _NULL_VIEW & ~valid_mask, views[row, 1] & valid_mask
        length, address = int(np.int64(np.uint32(head))), np.uint64(0)
        if length > _MAX_INLINE_BYTES:
            address, tail = addresses[np.uint32(tail)] + (tail >> np.uint64(32)), np.uint64(0)
            for start in range(0, length, 8):
                tail = _mix_bits(tail ^ _load_word(address, start, length), multiplier)
        # The last round propagates the tail's highest bytes to the lowest bits.
        bucket = (
            _mix_bits(_mix_bits(_mix_bits(head, multiplier) ^ tail, multiplier), multiplier) & bucket_mask
        )
        while hash_table[bucket]:
            index = np.uint64(hash_table[bucket] - 1)
            is_key_equal = keys[index, 0] == head and keys[index, 1] == tail
            if is_key_equal and (
                length <= _MAX_INLINE_BYTES or _are_strings_equal(address, keys[index, 2], length)
            ):
                break
            bucket = bucket + np.uint64(1) & bucket_mask
        else:
            keys[unique_count, 0], keys[unique_count, 1], keys[unique_count, 2], first_rows[unique_count] = (
                head,
                tail,
                address,
                row,
            )
            hash_table[bucket] = unique_count = unique_count + 1
        indexes[row] = hash_table[bucket] - 1
    return unique_count


@inline_kernel
def _mix_bits(bits: np.uint64, multiplier: np.uint64) -> np.uint64:
    """Multiply `bits` by `multiplier`, and rotate the high bits of the product into the low bits."""
    product = bits * multiplier
    return product >> np.uint64(36) | product << np.uint64(28)  # The highest bits are the best mixed.


@inline_kernel
def _are_strings_equal(address: np.uint64, other_address: np.uint64, length: int) -> bool:
    """Compare `length` bytes at two addresses. `length` must be at least 8."""
    start = 0
    while start < length and _load_word(address, start, length) == _load_word(other_address, start, length):
        start += 8
    return start >= length


@inline_kernel
def _load_word(address: np.uint64, start: int, length: int) -> np.uint64:
    """Load 8 bytes at offset `start` of a string. The offset is clamped to avoid reading past its end."""
    word: np.uint64 = _load_uint64(address + np.uint64(min(start, length - 8)))
    return word


_WORD_TYPE = ir.IntType(64)
_load_uint64 = define_intrinsic(
    types.uint64,
    lambda builder, address: builder.load(
        builder.inttoptr(address, _WORD_TYPE.as_pointer()), align=1, typ=_WORD_TYPE
    ),
    1,
)
