"""Copying of input columns to an output, preserving their headers and formatting."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.data.encoding.number_formats import DecimalCandidates
from rulewood.data.output import Output
from rulewood.data.sources import DataSource, format_source, get_format_suffix
from rulewood.data.table import DELIMITERS, Table
from rulewood.data.writers.delimited import DelimitedStyle

_SAMPLE_ROWS = 500


class ColumnPassthrough:
    """A converter of input batches to the leading columns of an output.

    Args:
        table: The open input table.
        source: The source of `table`.
        output: The destination.
        numeric_columns: The columns from which to infer the decimal separator. Absent ones are ignored.
    """

    def __init__(
        self, table: Table, source: DataSource, output: Output, numeric_columns: Iterable[str]
    ) -> None:
        path = Path(format_source(source))
        self._names = [
            header if output.path and header.strip() else name
            for header, name in zip(table.headers, table.columns, strict=True)
        ]
        self._dtypes: dict[str, pl.DataType] = {}
        self.style = DelimitedStyle(headers=() if table.metadata.get("header") == "none" else table.headers)
        if delimiter := table.metadata.get("delimiter"):
            if output.is_text:
                self.style = self.style._replace(
                    delimiter=","
                    if get_format_suffix(path) == ".tsv"
                    else DELIMITERS.get(delimiter, delimiter),
                    decimal_separator=table.decimal_separator
                    or _infer_decimal_separator(table, numeric_columns),
                )
            else:
                self._dtypes = _infer_lossless_dtypes(table)

    def convert_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Return `batch` with the output's column names and dtypes."""
        return pl.DataFrame(
            {
                name: series.cast(self._dtypes.get(series.name, series.dtype))
                for name, series in zip(self._names, batch, strict=True)
            }
        )


def _infer_decimal_separator(table: Table, numeric_columns: Iterable[str]) -> str:
    """Infer the decimal separator from the first rows of `numeric_columns`. The default is a point."""
    numeric_keys, sample = (
        set(map(normalize_name, numeric_columns)),
        next(table.iter_batches()).head(_SAMPLE_ROWS),
    )
    columns = [series.cast(pl.String) for series in sample if normalize_name(series.name) in numeric_keys]
    return (
        DecimalCandidates.from_series(pl.concat(columns)).infer_decimal_separator() if columns else None
    ) or "."


def _infer_lossless_dtypes(table: Table) -> dict[str, pl.DataType]:
    """Return a numeric dtype for each text column that converts losslessly, unlike 007, 1.50 or 1,000."""
    dtypes: list[pl.DataType] = [pl.Int64()]
    if (table.decimal_separator or table.default_decimal_separator) == ".":
        dtypes.append(pl.Float64())
    candidates, non_null_columns = dict.fromkeys(table.columns, dtypes), set()
    for batch in table.iter_batches():
        for series in batch:
            if series.count():
                non_null_columns.add(series.name)
                candidates[series.name] = [
                    dtype for dtype in candidates[series.name] if _is_lossless_cast(series, dtype)
                ]
    return {name: candidates[name][0] for name in non_null_columns if candidates[name]}


def _is_lossless_cast(series: pl.Series, dtype: pl.DataType) -> bool:
    """Return whether casting `series` to `dtype` and back reproduces its text, apart from an added ".0"."""
    round_trip = series.cast(dtype, strict=False).cast(pl.String)
    return (round_trip.eq_missing(series) | round_trip.str.strip_suffix(".0").eq_missing(series)).all()
