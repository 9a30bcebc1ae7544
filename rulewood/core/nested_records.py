"""Dotted field names, which read a nested record or a flat key of that name."""

from collections.abc import Mapping
from typing import Any

ABSENT: Any = object()
"""The value of a field that a record does not have."""


def get_nested_value(record: Mapping[str, Any], name: str, allows_absent_members: bool = False) -> Any:
    """Return the value of the field `name`, or `ABSENT`. Every member of a null object is null.

    With `allows_absent_members`, as in DMN, a member is null if any other part of its object is present.
    """
    if name in record:
        return record[name]
    dot_index = name.find(".")
    while dot_index > 0:
        if (parent := record.get(name[:dot_index], ABSENT)) is None:
            return None
        if isinstance(parent, Mapping):
            value = get_nested_value(parent, name[dot_index + 1 :])
            if value is not ABSENT or allows_absent_members:
                return None if value is ABSENT else value
        dot_index = name.find(".", dot_index + 1)
    prefix = name[: name.find(".") + 1]
    return (
        None if allows_absent_members and prefix and any(key.startswith(prefix) for key in record) else ABSENT
    )
