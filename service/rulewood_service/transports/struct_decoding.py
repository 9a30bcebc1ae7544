"""Decoding of serialized `google.protobuf.Struct` messages to dicts.

Traversing a Struct in Python costs several times more than scoring it. A kernel transcodes a whole block of
them to MessagePack instead, from which msgspec builds the dicts.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import msgspec
import numpy as np

from rulewood.utils.array_types import IntArray
from rulewood.utils.jit import kernel, kernel_without_refcount
from rulewood_service.runtime.limits import MAX_RECORD_DEPTH


class StructStatus(IntEnum):
    """The outcome of decoding one Struct."""

    FLAT = 0
    NESTED = 1
    """A value is a dict, an empty list in place of any list, or empty bytes for a Value with no kind."""
    TOO_DEEP = 2
    INVALID = 3


# The protobuf wire types, and the tags of the fields of Struct, of its map entries and of Value.
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_ENTRY_TAG = _KEY_TAG = 0x0A
_VALUE_TAG = 0x12
_NULL_TAG, _NUMBER_TAG, _STRING_TAG, _BOOLEAN_TAG, _STRUCT_TAG, _LIST_TAG = 0x08, 0x11, 0x1A, 0x20, 0x2A, 0x32
# The MessagePack type bytes.
_NIL, _FALSE, _FLOAT64, _STR32, _MAP32, _EMPTY_ARRAY, _BIN8 = 0xC0, 0xC2, 0xCB, 0xDB, 0xDF, 0x90, 0xC4
_FIXSTR, _MAX_FIXSTR_LENGTH = 0xA0, 31
_MAX_EXPANSION, _MAP_HEADER_SIZE = 4, 5
_FLAT, _NESTED, _TOO_DEEP, _INVALID = map(int, StructStatus)

_decode_map = msgspec.msgpack.Decoder(dict).decode


def decode_structs(messages: Sequence[bytes]) -> list[tuple[dict[str, Any], int]]:
    """Decode each of `messages` to a dict and its `StructStatus`. The dict is empty for an error."""
    data = np.frombuffer(b"".join(messages), np.uint8)
    output, positions = _transcode_structs(data, np.array([len(message) for message in messages], np.int64))
    view, start, results = output.data, 0, []
    for stop, status in positions.tolist():
        try:
            results.append((_decode_map(view[start:stop]) if status <= _NESTED else {}, status))
        except (UnicodeError, msgspec.DecodeError):  # A string is not UTF-8.
            results.append(({}, _INVALID))
        start = stop
    return results


@kernel
def _transcode_structs(data: IntArray, lengths: IntArray) -> tuple[IntArray, IntArray]:
    """Transcode the concatenated Structs in `data`, whose sizes are `lengths`, to MessagePack maps.

    Returns:
        The output bytes; and the end offset and the status of each map, shaped (structs, 2).
    """
    output = np.empty(_MAX_EXPANSION * len(data) + _MAP_HEADER_SIZE * len(lengths), np.uint8)
    positions, stack = np.empty((len(lengths), 2), np.int64), np.empty((MAX_RECORD_DEPTH - 1, 4), np.int64)
    start = size = 0
    for index, length in enumerate(lengths):
        size, status = _transcode_struct(data, start, start + length, output, size, stack)
        positions[index, 0], positions[index, 1], start = size, status, start + length
    return output, positions


@kernel_without_refcount
def _transcode_struct(
    data: IntArray, offset: int, end: int, output: IntArray, size: int, stack: IntArray
) -> tuple[int, int]:
    """Append the Struct in `data[offset:end]` to `output[:size]`, and return the new size and the status.

    Each row of `stack` holds an enclosing Struct's offset, end, header offset and entry count.
    """
    depth, header, entry_count, status = 0, size, 0, _FLAT
    size += _MAP_HEADER_SIZE
    while offset < end or depth:
        if offset == end:
            _write_header(output, header, _MAP32, entry_count)
            depth -= 1
            offset, end, header, entry_count = (
                stack[depth, 0],
                stack[depth, 1],
                stack[depth, 2],
                stack[depth, 3],
            )
            continue
        tag, entry_start, offset = _read_field(data, offset, end)
        if tag < 0:
            return size, _INVALID
        if tag != _ENTRY_TAG:
            continue
        # As in protobuf, unknown fields are skipped, and the last occurrence of a field wins.
        key_start = key_end = value_offset = value_end = kind = start = stop = 0
        while entry_start < offset and tag >= 0:
            tag, field_start, entry_start = _read_field(data, entry_start, offset)
            if tag == _KEY_TAG:
                key_start, key_end = field_start, entry_start
            elif tag == _VALUE_TAG:
                value_offset, value_end = field_start, entry_start
        while value_offset < value_end and tag >= 0:
            tag, field_start, value_offset = _read_field(data, value_offset, value_end)
            if tag in (_NULL_TAG, _NUMBER_TAG, _STRING_TAG, _BOOLEAN_TAG, _STRUCT_TAG, _LIST_TAG):
                kind, start, stop = tag, field_start, value_offset
        if tag < 0 or (kind == _STRUCT_TAG and depth == len(stack)):
            return size, _INVALID if tag < 0 else _TOO_DEEP
        size, entry_count = _write_string(data, key_start, key_end, output, size), entry_count + 1
        if kind == _STRUCT_TAG:
            stack[depth, 0], stack[depth, 1], stack[depth, 2], stack[depth, 3] = (
                offset,
                end,
                header,
                entry_count,
            )
            depth, offset, end, header, entry_count = depth + 1, start, stop, size, 0
            size += _MAP_HEADER_SIZE
        else:
            size = _write_value(data, kind, start, stop, output, size)
        if kind in (_STRUCT_TAG, _LIST_TAG, 0):
            status = _NESTED
    _write_header(output, header, _MAP32, entry_count)
    return size, status


@kernel_without_refcount
def _read_varint(data: IntArray, offset: int, end: int) -> tuple[int, int]:
    """Return the low 35 bits of the varint at `offset`, or -1 if it is malformed, and the offset after it."""
    value = 0
    for index in range(min(end - offset, 10)):
        byte = int(data[offset + index])
        value |= (byte & 0x7F) << 7 * min(index, 5)
        if byte < 0x80:
            return value, offset + index + 1
    return -1, end


@kernel_without_refcount
def _read_field(data: IntArray, offset: int, end: int) -> tuple[int, int, int]:
    """Return the tag of the field at `offset`, or -1 if it is malformed, and the bounds of its payload."""
    tag, start = _read_varint(data, offset, end)
    wire_type, length = tag & 7, -1
    if wire_type == _LENGTH_DELIMITED:
        length, start = _read_varint(data, start, end)
    elif wire_type == _VARINT:
        value, stop = _read_varint(data, start, end)
        length = stop - start if value >= 0 else -1
    elif wire_type in (_FIXED64, _FIXED32):
        length = 8 if wire_type == _FIXED64 else 4
    return (tag, start, start + length) if tag >= 8 and 0 <= length <= end - start else (-1, end, end)


@kernel_without_refcount
def _write_header(output: IntArray, size: int, type_byte: int, count: int) -> None:
    """Write a MessagePack type byte and a big-endian 32-bit `count` at `output[size]`."""
    output[size] = type_byte
    for index in range(4):
        output[size + 4 - index] = count >> 8 * index & 0xFF


@kernel_without_refcount
def _write_string(data: IntArray, start: int, stop: int, output: IntArray, size: int) -> int:
    """Append `data[start:stop]` as a string to `output[:size]`, and return the new size."""
    if stop - start <= _MAX_FIXSTR_LENGTH:  # msgspec caches the keys that have this form, and their hashes.
        output[size], size = _FIXSTR + stop - start, size + 1
    else:
        _write_header(output, size, _STR32, stop - start)
        size += 5
    for index in range(stop - start):
        output[size + index] = data[start + index]
    return size + stop - start


@kernel_without_refcount
def _write_value(data: IntArray, kind: int, start: int, stop: int, output: IntArray, size: int) -> int:
    """Append the Value of tag `kind`, with the payload `data[start:stop]`, and return the new size."""
    if kind == _STRING_TAG:
        return _write_string(data, start, stop, output, size)
    if kind == _NUMBER_TAG:
        output[size] = _FLOAT64
        for index in range(8):
            output[size + 1 + index] = data[stop - 1 - index]
        return size + 9
    if kind == _BOOLEAN_TAG:
        output[size] = _FALSE + (_read_varint(data, start, stop)[0] != 0)
    elif kind:
        output[size] = _NIL if kind == _NULL_TAG else _EMPTY_ARRAY
    else:
        output[size], output[size + 1] = _BIN8, 0
    return size + 1 + (not kind)
