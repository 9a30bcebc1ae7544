"""A CSV and TSV writer that prevents spreadsheet formula injection."""

import codecs
import gzip
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import BinaryIO, NamedTuple

import numpy as np
import polars as pl

from rulewood.data.encoding.arrow import get_first_bytes
from rulewood.data.spool import cast_to_text

_FORMULA = r"^\s*[-=+@＝＋－＠]"
_MAY_START_FORMULA = np.array([byte > 127 or bool(re.match(r"[-=+@\s]", chr(byte))) for byte in range(256)])
_SAFE_SIGNED_VALUE = (
    r"^\s*[-+＋－](?:[-+]*|(?i:inf|infinity)|"
    r"\s*\p{Sc}?\s*[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?\s*[%\p{Sc}元圓円]?)\s*$"
)
_VALUES_PER_SLICE, _MIN_SLICE_ROWS = 500_000, 10_000


class DelimitedStyle(NamedTuple):
    """The formatting of a delimited output file."""

    delimiter: str = ","
    decimal_separator: str = "."
    headers: Sequence[str] = ()
    """Header texts that replace the names of the first columns. They may be blank."""


def write_delimited(
    frames: Iterable[pl.DataFrame], file: BinaryIO, style: DelimitedStyle, is_gzipped: bool
) -> int:
    """Write `frames` to `file` as UTF-8, and return the row count.

    Output with non-ASCII text gets a byte-order mark, which Excel needs to detect UTF-8.
    """

    def compress_if_gzipped(content: bytes) -> bytes:
        return gzip.compress(content, compresslevel=3, mtime=0) if is_gzipped else content

    row_count, has_bom = 0, False
    for index, frame in enumerate(chain.from_iterable(map(_iter_slices, frames))):
        buffer = io.BytesIO()
        if not index:
            headers = [header or None for header in (*style.headers, *frame.columns[len(style.headers) :])]
            _write_rows(
                pl.DataFrame([headers], dict.fromkeys(frame.columns, pl.String), orient="row"), buffer, style
            )
        _write_rows(frame, buffer, style)
        if not has_bom and (has_bom := not buffer.getvalue().isascii()):
            _prepend_bytes(compress_if_gzipped(codecs.BOM_UTF8), file)
        file.write(compress_if_gzipped(buffer.getvalue()))
        row_count += frame.height
    return row_count


def _iter_slices(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Split `frame` into slices small enough that their text buffers can reuse the same memory."""
    slice_size = max(_VALUES_PER_SLICE // max(frame.width, 1), _MIN_SLICE_ROWS)
    return (frame.slice(start, slice_size) for start in range(0, max(frame.height, 1), slice_size))


def _write_rows(frame: pl.DataFrame, buffer: BinaryIO, style: DelimitedStyle) -> None:
    """Write the rows of `frame` to `buffer`, with formulas escaped and no header."""
    pl.DataFrame(list(map(_escape_formulas, frame))).write_csv(
        buffer, include_header=False, separator=style.delimiter, decimal_comma=style.decimal_separator == ","
    )


def _escape_formulas(series: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each value that a spreadsheet would evaluate as a formula."""
    dtype = series.dtype
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Date, pl.Null):
        return series
    series = cast_to_text(series)
    if not series.count():
        return series
    # The regexes cost more than writing does, so filter first by leading byte and by a float cast.
    rows = pl.Series(np.flatnonzero(_MAY_START_FORMULA[get_first_bytes(series)]))
    rows = rows.filter(~np.isfinite(series[rows].cast(pl.Float64, strict=False).to_numpy()))
    if len(rows):
        rows = rows.filter(
            series[rows].str.contains(_FORMULA) & ~series[rows].str.contains(_SAFE_SIGNED_VALUE)
        )
    return series.clone().scatter(rows, "'" + series[rows]) if len(rows) else series


def _prepend_bytes(prefix: bytes, file: BinaryIO) -> None:
    """Insert `prefix` before the existing contents of `file`."""
    with tempfile.TemporaryFile() as backup:
        file.seek(0)
        shutil.copyfileobj(file, backup)
        file.seek(0)
        backup.seek(0)
        file.write(prefix)
        shutil.copyfileobj(backup, file)
