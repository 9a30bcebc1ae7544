"""The protocol's datatypes and raw tensor encoding. Invalid contents raise ValueError."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rulewood.utils.array_types import ColumnArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel
from rulewood_service.runtime.column_encoding import DictionaryColumn

NUMERIC_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
DATATYPES = (*NUMERIC_DTYPES, "BYTES")

# A raw BYTES element is a 4-byte little-endian length followed by the bytes. Overwriting each length with a
# byte that never occurs in UTF-8 lets a single `split` decode the entire tensor.
_MARKER_BYTE = 0xFF
_SEPARATOR = bytes([_MARKER_BYTE] * 4)


class StringDictionary:
    """The possible values of a string output, encoded as UTF-8 and concatenated in `buffer`."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.encoded = np.array([text.encode() for text in texts], object)
        self.sizes = np.array(list(map(len, self.encoded)), np.uint32)
        self.offsets = self.sizes.cumsum(dtype=np.uint32) - self.sizes
        self.buffer = b"".join(self.encoded)


class StringTensor(NamedTuple):
    """A dictionary-encoded string tensor. Row `i` is `prefix` followed by the entry at `indexes[i]`."""

    dictionary: StringDictionary
    indexes: IntArray
    prefix: bytes = b""

    def to_list(self) -> list[bytes]:
        """Return the UTF-8 bytes of each row."""
        values: list[bytes] = self.dictionary.encoded[self.indexes].tolist()
        return [self.prefix + value for value in values] if self.prefix else values


TensorValues: TypeAlias = ColumnArray | StringTensor
"""The contents of an output tensor."""


def decode_raw_tensor(datatype: str, raw: bytes, row_count: int) -> ColumnArray | DictionaryColumn:
    """Decode `row_count` elements of `datatype` from `raw`. Raise ValueError if the size does not match."""
    if datatype == "BYTES":
        marked = np.frombuffer(bytearray(raw), np.uint8)
        if _mark_lengths(marked) != row_count:
            raise ValueError(f"its bytes are not {row_count:,} elements, each after its 4-byte length")
        return build_dictionary_column(marked[4:].tobytes().split(_SEPARATOR, row_count - 1), bytes.decode)
    dtype = NUMERIC_DTYPES[datatype]
    if len(raw) != row_count * dtype.itemsize:
        raise ValueError(f"it has {len(raw):,} bytes, and its shape needs {row_count * dtype.itemsize:,}")
    column: ColumnArray = (
        np.frombuffer(raw, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(raw, dtype)
    )
    return column


def encode_raw_tensor(values: TensorValues) -> bytes:
    """Encode `values` in the protocol's raw, row-major form."""
    if not isinstance(values, StringTensor):
        return values.tobytes()
    dictionary, indexes, prefix = values
    return _encode_strings(dictionary.buffer, dictionary.offsets, dictionary.sizes, indexes, prefix).tobytes()


def build_dictionary_column(values: Sequence[Any], to_text: Callable[[Any], str]) -> DictionaryColumn:
    """Dictionary-encode `values`, calling `to_text` once per distinct value."""
    unique_values = dict.fromkeys(values)
    index_by_value = dict(zip(unique_values, range(len(unique_values)), strict=True))
    indexes = np.fromiter(map(index_by_value.__getitem__, values), np.int32, len(values))
    return DictionaryColumn(list(map(to_text, unique_values)), indexes)


def check_element_count(count: int, row_count: int) -> None:
    """Raise ValueError unless a tensor's element `count` equals `row_count`."""
    if count != row_count:
        raise ValueError(f"it has {count:,} values of its datatype, and its shape needs {row_count:,}")


def warm_up() -> None:
    """Compile the BYTES encoding and decoding kernels."""
    decode_raw_tensor(
        "BYTES", encode_raw_tensor(StringTensor(StringDictionary([""]), np.zeros(1, np.int32))), 1
    )


@kernel
def _mark_lengths(raw: IntArray) -> int:
    """Overwrite each length prefix in the uint8 array `raw`, of shape (bytes,), with `_MARKER_BYTE`.

    Return the element count, or -1 if the last element does not end at the end of `raw`.
    """
    start, element_count = 0, 0
    while start + 4 <= len(raw):
        length = 0
        for byte_index in range(4):
            length |= int(np.int64(raw[start + byte_index])) << 8 * byte_index
            raw[start + byte_index] = _MARKER_BYTE
        start += 4 + length
        element_count += 1
    return element_count if start == len(raw) else -1


@kernel
def _encode_strings(
    buffer: bytes, offsets: IntArray, sizes: IntArray, indexes: IntArray, prefix: bytes
) -> IntArray:
    """Return a uint8 array of length-prefixed strings: `prefix` plus the dictionary entry for each row.

    `offsets` and `sizes` have shape (entries,) and locate the entries in `buffer`. `indexes` has shape
    (rows,).
    """
    total_bytes = len(indexes) * (4 + len(prefix))
    for index in indexes:
        total_bytes += sizes[index]
    raw, offset = np.empty(total_bytes, np.uint8), 0
    for index in indexes:
        for byte_index in range(4):
            raw[np.uint64(offset + byte_index)] = (len(prefix) + sizes[index]) >> 8 * byte_index & 0xFF
        offset = _copy_bytes(raw, offset + 4, prefix, 0, len(prefix))
        offset = _copy_bytes(raw, offset, buffer, offsets[index], sizes[index])
    return raw


@inline_kernel
def _copy_bytes(raw: IntArray, offset: int, source: bytes, start: int, size: int) -> int:
    """Copy `source[start : start + size]` into `raw` at `offset`, and return the offset after it."""
    for byte_index in range(size):
        raw[np.uint64(offset + byte_index)] = source[np.uint64(start + byte_index)]
    return offset + size
