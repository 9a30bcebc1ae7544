"""Converts protobuf Structs and JSON objects to records, within the limits on their size and depth."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from rulewood.errors import FieldError
from rulewood_service.errors import OverloadedError
from rulewood_service.runtime.limits import MAX_RECORD_DEPTH, check_size
from rulewood_service.transports.struct_decoding import StructStatus, decode_structs

_SCALAR_TYPES = frozenset({float, str, bool, type(None)})
_DEPTH_MESSAGE = f"The record's objects are nested more than {MAX_RECORD_DEPTH} deep."


class _NestedRecord(dict[str, object]):
    """An object inside a record. An error message does not quote its members."""

    def __repr__(self) -> str:
        return "an object"


class _NonScalarValue:
    """A placeholder for a value that no feature accepts. It is an error only in a field that is used."""

    def __init__(self, description: str) -> None:
        self._description = description

    def __repr__(self) -> str:
        return self._description


_PLACEHOLDERS: dict[type, _NonScalarValue] = {
    list: _NonScalarValue("a list"),
    bytes: _NonScalarValue("a Value with no kind"),
}


def parse_records(messages: Sequence[bytes], max_fields: int) -> list[dict[str, object] | Exception]:
    """Convert each serialized Struct to a record, or to DecodeError or an error of `normalize_record`."""
    return [
        record
        if status == StructStatus.FLAT and len(record) <= max_fields
        else DecodeError()
        if status == StructStatus.INVALID
        else FieldError(_DEPTH_MESSAGE)
        if status == StructStatus.TOO_DEEP
        else normalize_record(record, max_fields)
        for record, status in decode_structs(messages)
    ]


def normalize_record(record: dict[str, Any], max_fields: int) -> dict[str, object] | Exception:
    """Make `record` loggable in place: a list becomes a placeholder, and an integer beyond int64 a string.

    Returns:
        `record`; or OverloadedError if it has more than `max_fields` leaf fields; or FieldError if it is
        nested more than `MAX_RECORD_DEPTH` deep.
    """
    level, field_count = [record], 1
    for _ in range(MAX_RECORD_DEPTH):
        field_count += sum([max(len(members) - 1, 0) for members in level])
        try:
            check_size("A record", field_count, "fields", max_fields)
        except OverloadedError as error:
            return error
        if not (level := [child for members in level for child in _normalize_members(members)]):
            return record
    return FieldError(_DEPTH_MESSAGE)


def require_batch_records(
    records: Sequence[dict[str, object] | Exception],
) -> list[dict[str, object] | FieldError]:
    """Return `records`, in which a FieldError is one record's outcome. Raise any other error in it."""
    valid_records = []
    for record in records:
        if not isinstance(record, dict | FieldError):
            raise record
        valid_records.append(record)
    return valid_records


def _normalize_members(members: dict[str, Any]) -> list[dict[str, Any]]:
    """Replace the values of one object, as `normalize_record` describes, and return its nested objects."""
    children: list[dict[str, Any]] = []
    for name, value in () if _SCALAR_TYPES.issuperset(map(type, members.values())) else members.items():
        if (value_type := type(value)) is int:
            if value.bit_length() > 63:
                members[name] = str(value)
        elif value_type is dict:
            members[name] = child = _NestedRecord(value)
            children.append(child)
        elif value_type in _PLACEHOLDERS:
            members[name] = _PLACEHOLDERS[value_type]
    return children
