"""A reader for the data files of SAS, SPSS and Stata."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from rulewood.data.table import FrameTable
from rulewood.errors import UnreadableSourceError

_READER_NAMES = {".zsav": "read_sav", ".xpt": "read_xport"}


def read_statistical_file(path: Path, format_name: str, encoding: str | None) -> FrameTable:
    """Read a SAS, SPSS or Stata file into memory. Special and user-defined missing values become null.

    Raises:
        UnreadableSourceError: If pyreadstat is not installed, or the file is invalid.
    """
    try:
        import pyreadstat
    except ImportError:
        raise UnreadableSourceError(
            f"Reading {format_name} files needs pyreadstat: pip install 'rulewood[readstat]'."
        ) from None
    suffix = path.suffix.lower()
    read_file = getattr(pyreadstat, _READER_NAMES.get(suffix, f"read_{suffix[1:]}"))
    try:
        frame, metadata = read_file(str(path), output_format="polars", encoding=encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError) as error:
        hint = " Set `encoding`." if isinstance(error, UnicodeError) or "encoding" in str(error) else ""
        raise UnreadableSourceError(f"It is not a valid {format_name} file ({error}).{hint}") from None
    columns = [
        _convert_column(series, metadata.variable_value_labels.get(series.name, {})) for series in frame
    ]
    return FrameTable(pl.DataFrame(columns), {"format": format_name})


def _convert_column(series: pl.Series, labels: Mapping[object, str]) -> pl.Series:
    """Cast whole floats to integers, and replace codes with `labels` if most distinct values have one.

    Codes can differ between files, so labels identify a category more reliably.
    """
    if series.dtype.is_float():
        series = series.fill_nan(None)
        if ((series % 1 == 0) & (series.abs() < 2**53)).all():
            series = series.cast(pl.Int64)
    values = series.drop_nulls().unique().to_list() if labels else []
    if 2 * sum(value in labels for value in values) <= len(values):
        return series
    texts = {value: labels.get(value, str(value)) for value in values}
    return series.replace_strict(texts, return_dtype=pl.String)
