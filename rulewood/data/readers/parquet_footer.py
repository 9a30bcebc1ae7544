"""The sizes that a Parquet file's footer declares, which Polars does not expose."""

import io
from pathlib import Path
from typing import Any

_BYTE, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 3, 7, 8, 9, 10, 12  # Thrift compact protocol types.
_ROW_GROUPS, _COLUMNS, _COLUMN_METADATA, _VALUE_COUNT, _UNCOMPRESSED_SIZE = 4, 1, 3, 5, 6  # Field ids.


def read_decoded_size(path: Path) -> int:
    """Return the bytes that decoding `path` needs: its uncompressed pages, and 8 for each leaf value.

    Return 0 for an invalid footer, which Polars reports when it reads the file.
    """
    content = path.read_bytes()
    footer = io.BytesIO(content[-8 - int.from_bytes(content[-8:-4], "little") : -8])
    try:
        row_groups = _read_value(footer, _STRUCT)[_ROW_GROUPS]
        chunks = [column[_COLUMN_METADATA] for row_group in row_groups for column in row_group[_COLUMNS]]
        return int(sum(8 * chunk[_VALUE_COUNT] + chunk[_UNCOMPRESSED_SIZE] for chunk in chunks))
    except (LookupError, TypeError, OverflowError, RecursionError):
        return 0


def _read_value(stream: io.BytesIO, value_type: int) -> Any:
    """Decode one Thrift compact value. A struct is returned as a dict by field id."""
    if value_type == _STRUCT:
        fields, field_id = {}, 0
        while header := stream.read(1)[0]:
            field_id = field_id + (header >> 4) if header >> 4 else _read_varint(stream) >> 1
            if header & 15 >= _BYTE:  # A boolean field has no payload.
                fields[field_id] = _read_value(stream, header & 15)
        return fields
    if value_type in (_LIST, _SET):
        header = stream.read(1)[0]
        length = header >> 4 if header >> 4 < 15 else _read_varint(stream)
        return [_read_value(stream, header & 15) for _ in range(length)]
    if value_type == _BINARY:
        return stream.read(_read_varint(stream))
    if value_type == _DOUBLE:
        return stream.read(8)
    return stream.read(1)[0] if value_type <= _BYTE else _read_varint(stream) >> 1


def _read_varint(stream: io.BytesIO) -> int:
    """Decode an unsigned variable-length integer."""
    value, shift = 0, 0
    while (byte := stream.read(1)[0]) & 128:
        value, shift = value | (byte & 127) << shift, shift + 7
    return value | byte << shift
