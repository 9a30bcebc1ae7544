"""Parsing of the `time` and `group` columns, which determine the held-out rows."""

from itertools import product

import numpy as np
import polars as pl

from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.inference.column_types import fit_categorical_feature, fit_numeric_feature
from rulewood.errors import CellError, DataError, truncate_repr
from rulewood.utils.array_types import FloatArray, IntArray

_DATE_FORMATS = (
    *(
        separator.join(order)
        for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))
        for separator in "-/."
    ),
    *("%Y年%m月%d日", "%d-%b-%Y", "%d %B %Y", "%B %d, %Y", "%d%b%Y"),
)
_MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%Y年%m月", "%B %Y", "%b-%Y")
_TIME_FORMATS = ("%H:%M", "%H:%M:%S%.f", "%H:%M:%S%.f%#z", "%I:%M %p", "%I:%M:%S %p")


def read_groups(feature: Feature, series: pl.Series) -> IntArray:
    """Return each row's group id: the index of the group's first row. A missing value is its own group."""
    feature = Feature(
        feature.name, FeatureKind.CATEGORY, (), {}, feature.keep_case, False, feature.missing_markers
    )
    codes = fit_categorical_feature(feature, series)[1]
    _, first_rows, group_indexes = np.unique(codes, return_index=True, return_inverse=True)
    return np.where(np.isnan(codes), np.arange(len(codes)), first_rows[group_indexes])


def read_times(
    feature: Feature, series: pl.Series, encoder: ColumnEncoder, time_format: str | None
) -> FloatArray:
    """Parse a column of dates or numbers as floats that sort in time order.

    Args:
        feature: Supplies the column's missing-value markers.
        series: The column.
        encoder: Parses the column if it is numeric.
        time_format: A strftime format, or None to detect it.

    Raises:
        CellError: If a value is missing or cannot be parsed.
        DataError: If the dtype is unsupported or the date format is ambiguous.
    """
    if series.dtype.is_temporal():
        times = series.to_physical().cast(pl.Float64).to_numpy()
    elif series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary):
        raise DataError(f"Column {series.name!r} holds {series.dtype}, not dates or numbers.")
    else:
        texts = series.cast(pl.String).str.strip_chars().replace("", None)
        _check_no_missing(series.name, texts.is_null())
        if formats := [time_format] if time_format else _find_matching_formats(texts.head(1)):
            times = _parse_dates(texts, formats)
        else:
            try:
                numeric_feature = Feature(series.name, missing_markers=feature.missing_markers)
                times = fit_numeric_feature(numeric_feature, series, encoder)[1].astype(np.float64)
            except CellError as error:
                cause = f"{error.cause}; for dates, set `time_format`, such as %d/%m/%Y"
                raise CellError(error.column, error.row_index, cause) from None
    _check_no_missing(series.name, pl.Series(np.isnan(times)))
    return times


def _check_no_missing(name: str, is_missing: pl.Series) -> None:
    """Raise CellError for the first row of column `name` where `is_missing` is true."""
    if is_missing.any():
        raise CellError(name, is_missing.arg_true()[0], "`time` needs a date or a number in every row")


def _find_matching_formats(sample: pl.Series) -> list[str]:
    """Return the built-in date formats that parse `sample`, or an empty list if it is a number."""
    if sample.str.contains(r"^[-+]?\d*[.,]?\d*$").all():
        return []
    datetime_formats = ["".join(parts) for parts in product(_DATE_FORMATS, " T", _TIME_FORMATS)]
    formats = datetime_formats if sample.str.contains(":").all() else [*_DATE_FORMATS, *_MONTH_FORMATS]
    if not sample.str.contains(r"^\d{3}|[^.\d]\d{4}|\.\d{4}( |$)").all():
        formats = [time_format.replace("%Y", "%y") for time_format in formats]
    return [time_format for time_format in formats if not _parse_timestamps(sample, time_format).has_nulls()]


def _parse_timestamps(texts: pl.Series, time_format: str) -> pl.Series:
    """Parse `texts` as microseconds since the epoch, with null where `time_format` does not match."""
    return texts.str.to_datetime(time_format, strict=False, time_unit="us").to_physical()


def _parse_dates(texts: pl.Series, formats: list[str]) -> FloatArray:
    """Parse `texts` with the first of `formats` that matches every row.

    Raise CellError if none does, and DataError if two that do would order the rows differently.
    """
    timestamps = {time_format: _parse_timestamps(texts, time_format) for time_format in formats}
    valid_formats = [time_format for time_format in formats if not timestamps[time_format].has_nulls()]
    if not valid_formats:
        time_format = min(formats, key=lambda candidate: timestamps[candidate].null_count())
        row = timestamps[time_format].is_null().arg_true()[0]
        raise CellError(
            texts.name, row, f"{truncate_repr(texts[row])} is not a date in the `time_format` {time_format}"
        )
    first, *others = valid_formats
    for other in others:
        if not timestamps[first].rank("dense").equals(timestamps[other].rank("dense")):
            raise DataError(
                f"The dates in {texts.name!r}, such as {truncate_repr(texts[0])}, can be read in more than "
                f"one order. Set `time_format={first!r}` or `time_format={other!r}`."
            )
    return timestamps[first].cast(pl.Float64).to_numpy()
