"""Flattening of nested records and struct columns to dotted columns, such as `applicant.age`."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from rulewood.core.values import is_null
from rulewood.data.spool import build_series
from rulewood.data.table import validate_column_count
from rulewood.errors import UnreadableSourceError, truncate_repr

MAX_NESTING_DEPTH = 32
"""The maximum number of objects that can be nested inside a record."""
_OBJECT_PLACEHOLDER = "{…}"


class RecordFlattener:
    """Flattens the records of one table.

    An object's own key gets a placeholder, so that a field that expects a scalar there rejects the object
    instead of reading it as missing. `list_parent_names` lists the keys that held nothing else.
    """

    def __init__(self) -> None:
        self._parent_names, self._scalar_names = set[str](), set[str]()

    def flatten_record(self, record: Mapping[Any, object]) -> dict[str, object]:
        """Return the values of `record` by dotted name.

        Raises:
            UnreadableSourceError: If two values have one name, or the nesting exceeds `MAX_NESTING_DEPTH`.
        """
        flat_record: dict[str, object] = {}
        self._add_members(record, "", 0, flat_record)
        return flat_record

    def register_scalars(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Record which columns of flattened records hold more than objects and nulls. Return `frame`."""
        for series in frame:
            if series.name not in self._scalar_names and series.count():
                is_object = series.dtype == pl.String and series.is_in([_OBJECT_PLACEHOLDER, "{}"]).all()
                self._scalar_names.update(() if is_object else [series.name])
        return frame

    def list_parent_names(self) -> Collection[str]:
        """List the columns of the registered frames that their members' columns make redundant."""
        return self._parent_names - self._scalar_names

    def _add_members(
        self, members: Mapping[Any, object], prefix: str, depth: int, flat_record: dict[str, object]
    ) -> None:
        """Add `members`, which are `depth` objects inside the record, to `flat_record`."""
        for key, value in members.items():
            if (name := f"{prefix}{key}") in flat_record:
                raise _create_collision_error(name)
            if not isinstance(value, dict):
                flat_record[name] = value
            elif value:
                _validate_depth(name, depth)
                flat_record[name] = _OBJECT_PLACEHOLDER
                self._parent_names.add(name)
                self._add_members(value, f"{name}.", depth + 1, flat_record)
            else:
                flat_record[name] = "{}"


def has_struct_columns(frame: pl.DataFrame) -> bool:
    """Return whether any column of `frame` is a struct."""
    return pl.Struct in map(type, frame.dtypes)


def flatten_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace each column of structs or dicts with a column per member. A null parent has null members.

    Raises:
        UnreadableSourceError: If two columns get one name, or the nesting exceeds `MAX_NESTING_DEPTH`.
    """
    if {pl.Struct, pl.Object}.isdisjoint(map(type, frame.dtypes)):
        return frame
    columns = [column for series in frame for column in _iter_flat_columns(series, 0)]
    for name, count in Counter(column.name for column in columns).most_common(1):
        if count > 1:
            raise _create_collision_error(name)
    return pl.DataFrame(columns)


def _iter_flat_columns(series: pl.Series, depth: int) -> Iterator[pl.Series]:
    """Yield the columns of the members of `series`, or `series` itself if it has none."""
    if isinstance(series.dtype, pl.Struct) and series.dtype.fields:
        _validate_depth(series.name, depth)
        for member in series.struct.unnest():
            yield from _iter_flat_columns(member.alias(f"{series.name}.{member.name}"), depth + 1)
    elif isinstance(series.dtype, pl.Object) and any(isinstance(value, dict) for value in series.to_list()):
        flattener = RecordFlattener()
        records = [flattener.flatten_record({series.name: value}) for value in series.to_list()]
        names = dict.fromkeys(name for record in records for name in record)
        validate_column_count(len(names))
        frame = pl.DataFrame(
            [build_series(name, [_to_native(record.get(name)) for record in records]) for name in names]
        )
        flattener.register_scalars(frame)
        parent_names = flattener.list_parent_names()
        yield from (column for column in frame if column.name not in parent_names)
    else:
        yield series


def _to_native(value: object) -> object:
    """Convert a NumPy number or boolean to its Python type, and NaN or a pandas null to None."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return None if is_null(value) or (isinstance(value, float) and value != value) else value


def _validate_depth(name: str, depth: int) -> None:
    """Raise UnreadableSourceError if the object `name`, which is inside `depth` others, is too deep."""
    if depth >= MAX_NESTING_DEPTH:
        raise UnreadableSourceError(
            f"The object {truncate_repr(name)} exceeds the nesting limit of {MAX_NESTING_DEPTH} levels."
        )


def _create_collision_error(name: str) -> UnreadableSourceError:
    """Create the error for a dotted `name` that occurs both flat and nested."""
    return UnreadableSourceError(f"{name!r} is both a flat name and a member of a nested object. Rename one.")
