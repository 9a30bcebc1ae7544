"""Spooling of batches to disk, so that dtypes can be inferred from all batches in constant memory."""

import io
import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import polars as pl

from rulewood.data.table import Table, compute_batch_size

_NATIVE_TYPES = {str, bool, float, bytes, Decimal, date, datetime, time, timedelta}


class Spool:
    """A temporary file of batches. The constructor consumes all of `frames`.

    It can be iterated repeatedly, and yields at least one frame. Every frame is cast to `schema`.
    """

    def __init__(self, frames: Iterable[pl.DataFrame]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._batch_ranges: list[tuple[int, int]] = []
        self.row_count = 0
        dtypes_by_column: dict[str, set[pl.DataType]] = {}
        for frame in frames:
            for name, dtype in frame.schema.items():
                dtypes_by_column.setdefault(name, set()).add(dtype)
            if not frame.height:
                continue
            frame.write_ipc(buffer := io.BytesIO(), compression="lz4")
            self._batch_ranges.append((self._file.tell(), self._file.write(buffer.getbuffer())))
            self.row_count += frame.height
        self.schema = pl.Schema(
            {name: _find_common_dtype(dtypes) for name, dtypes in dtypes_by_column.items()}
        )

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if not self._batch_ranges:
            yield pl.DataFrame(schema=self.schema)
        for start, size in self._batch_ranges:
            self._file.seek(start)
            frame = pl.read_ipc(self._file.read(size))
            null_column = pl.Series().clear(frame.height)
            yield pl.DataFrame(
                [
                    _cast_series(frame.get_column(name, default=null_column), dtype).alias(name)
                    for name, dtype in self.schema.items()
                ]
            )


class SpooledTable(Table):
    """A table backed by a `Spool`, for a source that is read only once."""

    def __init__(self, frames: Iterable[pl.DataFrame], metadata: Mapping[str, str]) -> None:
        self._spool = Spool(frames)
        for name in self._list_redundant_columns():
            del self._spool.schema[name]
        super().__init__(self._spool.schema.names(), metadata)

    def _list_redundant_columns(self) -> Iterable[str]:
        """List the columns to omit. It is called after all frames have been read."""
        return ()

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        new_names = dict(zip(self.headers, self.columns, strict=True))
        return (frame.rename(new_names) for frame in self._spool)


def compute_object_batch_size(column_count: int) -> int:
    """Return the rows per batch of Python objects, which use many times the memory of a frame's values."""
    return max(compute_batch_size(column_count) // 10, 1)


def build_series(name: str, values: Sequence[object]) -> pl.Series:
    """Build a series from Python values. Use text if no dtype is exact, with lists and dicts as JSON."""
    types = set(map(type, values)) - {type(None)}
    with suppress(TypeError, ValueError, OverflowError, RuntimeError, pl.exceptions.PolarsError):
        if types == {int}:
            return pl.Series(name, values, pl.Int64)
        if types == {int, float} and all(abs(value) <= 2**53 for value in values if isinstance(value, int)):
            return pl.Series(name, values, pl.Float64)
        is_finite = Decimal not in types or all(
            value.is_finite() for value in values if isinstance(value, Decimal)
        )
        if len(types) <= 1 and types <= _NATIVE_TYPES and is_finite:
            return pl.Series(name, values)
    return pl.Series(name, [None if value is None else _format_value(value) for value in values], pl.String)


def cast_to_text(series: pl.Series) -> pl.Series:
    """Cast `series` to String, including the nested, Object, Binary and Duration dtypes."""
    if series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary, pl.Duration):
        return pl.Series(
            series.name,
            [None if value is None else _format_value(value) for value in series.to_list()],
            pl.String,
        )
    return series.cast(pl.String)


def _format_value(value: object) -> str:
    """Format a dict, list or bool as JSON, bytes as hexadecimal, and any other value with `str`."""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=_format_value)
    return value.hex() if isinstance(value, bytes) else str(value)


def _cast_series(series: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast `series` to `dtype`, with `cast_to_text` for String."""
    return cast_to_text(series) if dtype == pl.String else series.cast(dtype)


def _find_common_dtype(dtypes: set[pl.DataType]) -> pl.DataType:
    """Return the only non-null dtype, the supertype of numeric `dtypes`, or otherwise String."""
    dtypes = dtypes - {pl.Null()}
    if len(dtypes) == 1:
        return dtypes.pop()
    if dtypes and all(dtype.is_numeric() for dtype in dtypes):
        empty_frames = [pl.DataFrame(schema={"cells": dtype}) for dtype in dtypes]
        return pl.concat(empty_frames, how="vertical_relaxed").dtypes[0]
    return pl.String()
