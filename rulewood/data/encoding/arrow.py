"""Zero-copy NumPy views of Polars columns, through the Arrow C data interface."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import nanoarrow
import numpy as np
import polars as pl
from numpy.typing import NDArray

from rulewood.core.column_view import ValidityBitmap
from rulewood.utils.array_types import IntArray

_MIN_MEAN_CHUNK_ROWS = 4000


class ArrowBuffers(NamedTuple):
    """The buffers of one Arrow array."""

    values: NDArray[Any]
    """Numbers, dictionary indexes, or string views as two uint64 per row. Undefined for null rows."""
    validity: ValidityBitmap | None
    buffer_addresses: tuple[int, ...]
    """The addresses of the data buffers of long strings. They are valid while `values` is referenced."""


def get_arrow_buffers(series: pl.Series) -> ArrowBuffers:
    """Return the buffers of a non-empty `series`, which is copied if it has several chunks."""
    return _view_buffers(next(nanoarrow.c_array_stream(series.rechunk())))


def iter_chunk_buffers(series: pl.Series) -> Iterator[ArrowBuffers]:
    """Yield the buffers of each non-empty chunk. Small chunks are merged first, to limit call overhead."""
    if series.n_chunks() * _MIN_MEAN_CHUNK_ROWS > len(series):
        series = series.rechunk()
    return (_view_buffers(array) for array in nanoarrow.c_array_stream(series) if array.length)


def _view_buffers(array: Any) -> ArrowBuffers:
    """Return views of the buffers of the nanoarrow `array`, with its offset applied."""
    view, rows = array.view(), slice(array.offset, array.offset + array.length)
    validity = (
        ValidityBitmap(np.frombuffer(view.buffer(0), np.uint8), array.offset) if array.null_count else None
    )
    if addresses := array.buffers[2:]:
        return ArrowBuffers(
            np.frombuffer(view.buffer(1), np.uint64).reshape(-1, 2)[rows], validity, addresses
        )
    return ArrowBuffers(np.asarray(view.buffer(1))[rows], validity, ())


def get_first_bytes(texts: pl.Series) -> IntArray:
    """Return the first byte of each string: 0 for an empty string, and undefined for a null."""
    return get_arrow_buffers(texts).values.view(np.uint8)[:, 4]
