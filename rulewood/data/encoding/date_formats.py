"""Vectorized parsing of date columns to day numbers."""

import re
from collections.abc import Callable, Iterable
from datetime import date

import numpy as np
import polars as pl

from rulewood.core.dates import parse_day_number
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.errors import CellError, truncate_repr
from rulewood.utils.array_types import FloatArray

_TIME = r"(?:[T ][0-9]{1,2}:[0-9]{2}[0-9:.,+\-Z ]*)?"
_ISO_DATE = rf"^[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}{_TIME}$"
_YEAR_LAST_DATE = rf"^\s*([0-9]{{1,2}})[-/.]([0-9]{{1,2}})[-/.]([0-9]{{4}}){_TIME}(?i:[ap]m)?\s*$"
_SHORT_YEAR_DATE = rf"^\s*[0-9]{{1,2}}[-/.][0-9]{{1,2}}[-/.][0-9]{{2}}{_TIME}\s*$"
_DAY_MONTH_NAME_DATE = rf"^\s*([0-9]{{1,2}})[- /]?([A-Za-z]{{3,9}})[- /]?([0-9]{{4}}){_TIME}\s*$"
_MONTH_NAME_DAY_DATE = rf"^\s*([A-Za-z]{{3,9}}) ([0-9]{{1,2}}),? ([0-9]{{4}}){_TIME}\s*$"
_MIN_DAY_NUMBER, _MAX_DAY_NUMBER = parse_day_number(date.min), parse_day_number(date.max)
_DAY_FIRST, _MONTH_FIRST = "day-first", "month-first"
_FORMATS_BY_ORDER = {_DAY_FIRST: "%d/%m/%Y", _MONTH_FIRST: "%m/%d/%Y"}


class DateReader:
    """A date parser for one table. It remembers each column's order of day and month between batches."""

    def __init__(self, iter_batches: Callable[[], Iterable[pl.DataFrame]] = tuple) -> None:
        """Prepare to parse. `iter_batches` reads the entire table, if one batch does not show the order."""
        self._iter_batches = iter_batches
        self._orders_by_column: dict[str, str | None] = {}

    def parse_column(self, series: pl.Series) -> FloatArray:
        """Return the day number of each value, or NaN if it is missing. A timestamp gives its local date.

        Text is parsed as by `parse_day_number`. It can also end with a four-digit year, if it has an English
        month name, or if a day above 12 shows whether the column is day-first or month-first.

        Raises:
            CellError: If a value is not a date, or the order of its day and month is ambiguous.
        """
        if isinstance(series.dtype, pl.Date | pl.Datetime):
            day_numbers = _to_day_numbers(series.dt.date())
            if (is_invalid := (day_numbers < _MIN_DAY_NUMBER) | (day_numbers > _MAX_DAY_NUMBER)).any():
                raise CellError(series.name, int(is_invalid.argmax()), "the year is not from 1 to 9999")
            return day_numbers
        if not isinstance(series.dtype, pl.String | pl.Categorical | pl.Enum):
            return _parse_values(series)
        texts = series.cast(pl.String)
        day_numbers = _parse_texts(texts.str.head(10), "%Y-%m-%d")
        day_numbers[~texts.str.contains(_ISO_DATE).fill_null(False).to_numpy()] = np.nan
        for parse in (self._parse_year_last, _parse_month_names, _parse_values):
            rows = np.flatnonzero(np.isnan(day_numbers) & texts.is_not_null().to_numpy())
            if not len(rows):
                break
            try:
                day_numbers[rows] = parse(texts.gather(rows))
            except CellError as error:
                raise CellError(series.name, int(rows[error.row_index]), error.cause) from None
        return day_numbers

    def _parse_year_last(self, texts: pl.Series) -> FloatArray:
        """Parse the `texts` that end with a four-digit year, and return NaN for the others."""
        normalized = _normalize_year_last(texts)
        if not normalized.count():
            return np.full(len(texts), np.nan)
        if (name := texts.name) not in self._orders_by_column:
            batch_orders = (_infer_order(_normalize_year_last(batch[name])) for batch in self._iter_batches())
            self._orders_by_column[name] = _infer_order(normalized) or next(filter(None, batch_orders), None)
        order = self._orders_by_column[name]
        day_numbers = _parse_texts(normalized, _FORMATS_BY_ORDER[order or _DAY_FIRST])
        is_invalid = np.isnan(day_numbers) & normalized.is_not_null().to_numpy()
        cause = (
            f"is not a valid {order} date, as others in the column are" if order else "is not a valid date"
        )
        if not (order or is_invalid.any()):
            is_invalid = np.abs(day_numbers - _parse_texts(normalized, _FORMATS_BY_ORDER[_MONTH_FIRST])) > 0
            cause = (
                "could be day-first or month-first, because no day in the column is above 12. "
                "Write the dates as YYYY-MM-DD"
            )
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise CellError(name, row, f"{truncate_repr(texts[row])} {cause}")
        return day_numbers


def _normalize_year_last(texts: pl.Series) -> pl.Series:
    """Rewrite each date that ends with its year with slashes and no time. Other values become null."""
    texts = texts.cast(pl.String)
    is_year_last = texts.str.contains(_YEAR_LAST_DATE).fill_null(False)
    return texts.set(~is_year_last, None).str.replace(_YEAR_LAST_DATE, "${1}/${2}/${3}")


def _infer_order(normalized: pl.Series) -> str | None:
    """Return the key of `_FORMATS_BY_ORDER` for the first date that only one order parses, or None."""
    is_day_first, is_month_first = (
        normalized.str.to_date(date_format, strict=False).is_not_null()
        for date_format in _FORMATS_BY_ORDER.values()
    )
    evidence = is_day_first.filter(is_day_first != is_month_first)
    return None if evidence.is_empty() else _DAY_FIRST if evidence[0] else _MONTH_FIRST


def _parse_month_names(texts: pl.Series) -> FloatArray:
    """Parse the `texts` such as `5-Jan-2027` and `January 5, 2027`, and return NaN for the others."""
    texts = texts.str.replace(_MONTH_NAME_DAY_DATE, "${2} ${1} ${3}")
    texts = texts.set(~texts.str.contains(_DAY_MONTH_NAME_DATE), None)
    normalized = texts.str.replace(_DAY_MONTH_NAME_DATE, "${1} ${2} ${3}")
    return np.fmin(_parse_texts(normalized, "%d %b %Y"), _parse_texts(normalized, "%d %B %Y"))


def _parse_texts(texts: pl.Series, date_format: str) -> FloatArray:
    """Return the day number of each of `texts`, or NaN if it is not a valid date in `date_format`."""
    day_numbers = _to_day_numbers(texts.str.to_date(date_format, strict=False, cache=False))
    day_numbers[day_numbers < _MIN_DAY_NUMBER] = np.nan
    return day_numbers


def _to_day_numbers(dates: pl.Series) -> FloatArray:
    """Convert a Date series to a writable array of day numbers, with NaN for null."""
    return dates.to_physical().to_numpy().astype(np.float64)


def _parse_values(series: pl.Series) -> FloatArray:
    """Apply `parse_day_number` to each unique value. Raise CellError for the first invalid row."""
    unique_values, indexes = FactorizedColumn.from_series(series)
    day_numbers = np.full(len(unique_values), np.nan)
    used_indexes, first_rows = np.unique(indexes, return_index=True)
    for row, index in sorted(zip(first_rows.tolist(), used_indexes.tolist(), strict=True)):
        try:
            day_numbers[index] = parse_day_number(value := unique_values[index])
        except ValueError as error:
            has_short_year = isinstance(value, str) and re.match(_SHORT_YEAR_DATE, value)
            hint = ", and a two-digit year does not give the century" if has_short_year else ""
            raise CellError(series.name, row, f"{error}{hint}") from None
    return day_numbers[indexes]
