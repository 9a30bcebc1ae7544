"""Detection of dates, as text or as numbers."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import polars as pl

from rulewood.core.schema import Feature
from rulewood.data.encoding.columns import nullify_missing_markers
from rulewood.data.encoding.factorize import FactorizedColumn
from rulewood.data.encoding.number_formats import is_missing
from rulewood.data.inference.name_hints import NameHint, get_date_hint
from rulewood.data.inference.value_counts import ValueCounter
from rulewood.utils.array_types import BoolArray, ColumnArray, IntArray

_DateTest: TypeAlias = Callable[[ColumnArray], BoolArray]

_SAMPLE_SIZE = 200
_MIN_DATE_FRACTION = 0.8
_MIN_SERIAL_DATE = 7306
"""1920-01-01 in a spreadsheet. Every other numeric encoding of a recent date is larger."""
_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = 6e8, 4.2e9
_MAX_DATE_PLACEHOLDERS = (9999_12_31, 9999_99_99)

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR, _DAY_OR_MONTH = r"(?:19|20)\d\d", r"[0-3]?\d"
_TIME = r"\d?\d(?::\d\d|[时時点點]\d|\.\d\d\.\d\d\.?\d* ?[ap]m).{0,30}"
_TIME_ONLY = r"\d?\d:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?:[ap]m)?"
_DATE_PATTERNS = (
    rf"{_YEAR}[-/.]{_DAY_OR_MONTH}[-/.]{_DAY_OR_MONTH}",
    rf"{_YEAR}[-/](?:0?[1-9]|1[0-2])",
    rf"(?:0[1-9]|1[0-2])[-/]{_YEAR}",
    rf"{_DAY_OR_MONTH}[-/.]{_DAY_OR_MONTH}[-/.](?:{_YEAR}|\d\d)",
    rf"1\d\d/{_DAY_OR_MONTH}/{_DAY_OR_MONTH}",  # Taiwan's calendar.
    rf"(?:\d+\s*年)?\s*{_DAY_OR_MONTH}\s*月\s*{_DAY_OR_MONTH}\s*[日号號]|\d+\s*年\s*{_DAY_OR_MONTH}\s*月",
    rf"(?:[a-z]+,? )?(?:{_DAY_OR_MONTH}[- ]?{_MONTH}|{_MONTH}(?: {_DAY_OR_MONTH})?),?[- ]?(?:{_YEAR}|\d\d)",
    rf"{_DAY_OR_MONTH}-{_MONTH}",
    rf"{_DAY_OR_MONTH}-{_DAY_OR_MONTH}月 ?-\d+",
)
_DATE = rf"(?i)^\s*(?:(?:{'|'.join(_DATE_PATTERNS)})(?:[t ,:]*(?:[上下]午\s*)?{_TIME})?|{_TIME_ONLY})\s*$"


def contains_dates(feature: Feature, series: pl.Series, counter: ValueCounter) -> bool:
    """Return whether `series` is temporal, or at least 80% of its non-missing strings look like dates."""
    if not isinstance(series.dtype, pl.String | pl.Categorical | pl.Enum):
        return series.dtype.is_temporal()
    if not (non_null_count := series.count()):
        return False
    # Sample with a mask, because a gather would first copy all chunks into one.
    sample_mask = np.zeros(len(series), np.bool_)
    sample_size = min(_SAMPLE_SIZE * len(series) // non_null_count, len(series))
    sample_mask[np.random.default_rng(0).integers(len(series), size=sample_size)] = True
    date_count, value_count = _count_dates(feature, series.filter(sample_mask), 1)
    # The sample decides only if the probability that all values disagree with it is negligible.
    if not ((date_count == 0 and value_count >= 20) or date_count >= 0.98 * value_count >= 100):
        factorized = FactorizedColumn.from_series(series)
        date_count, value_count = _count_dates(
            feature,
            pl.Series(factorized.unique_values, dtype=pl.String),
            counter.count_occurrences(factorized),
        )
    return date_count > 0 and date_count >= _MIN_DATE_FRACTION * value_count


def _count_dates(feature: Feature, texts: pl.Series, row_counts: IntArray | int) -> tuple[int, int]:
    """Count the dates and the non-missing values, where each of `texts` occurs `row_counts` times."""
    texts = nullify_missing_markers(feature, texts.cast(pl.String))
    is_date, is_present = texts.str.contains(_DATE).fill_null(False).to_numpy(), ~is_missing(texts).to_numpy()
    return int((is_date * row_counts).sum()), int((is_present * row_counts).sum())


def contains_numeric_dates(feature: Feature, column: ColumnArray) -> bool:
    """Return whether all of `column`, apart from placeholders, is in a date encoding that fits its name."""
    return any(
        _find_non_date_row(feature, column, is_date) is None for is_date in _list_date_tests(feature.name)
    ) and bool(_is_ordinary(feature, column).any())


def find_date_evidence_rows(feature: Feature, column: ColumnArray) -> list[int]:
    """Return the rows that a sample needs for `contains_numeric_dates` to give the same result."""
    rows = [_find_non_date_row(feature, column, is_date) for is_date in _list_date_tests(feature.name)]
    if None in rows:
        rows.append(int(_is_ordinary(feature, column).argmax()))
    return [row for row in rows if row is not None]


def _list_date_tests(name: str) -> list[_DateTest]:
    """Return a predicate for each date encoding that a column named `name` may have."""
    match get_date_hint(name):
        case NameHint.STRONG:
            return [lambda numbers: numbers >= _MIN_SERIAL_DATE]
        case NameHint.WEAK | NameHint.MODERATE:
            return [_is_calendar_date, lambda numbers: _is_calendar_date(numbers * 100 + 1), _is_epoch_time]
        case NameHint.NONE:
            return [_is_calendar_date]


def _find_non_date_row(feature: Feature, column: ColumnArray, is_date: _DateTest) -> int | None:
    """Return the first row with an ordinary value that fails `is_date`, or None. The scan stops early."""
    start = 0
    while start < len(column):
        numbers = column[start : 8 * start + _SAMPLE_SIZE].astype(np.float64)
        rows = np.flatnonzero(_is_ordinary(feature, numbers))
        if len(rows) and not (is_valid := is_date(numbers[rows])).all():
            return start + int(rows[is_valid.argmin()])
        start += len(numbers)
    return None


def _is_ordinary(feature: Feature, numbers: ColumnArray) -> BoolArray:
    """Return whether each number is positive, and is neither a special code nor a placeholder for "never"."""
    is_ordinary: BoolArray = numbers > 0
    for code in (*_MAX_DATE_PLACEHOLDERS, *feature.special_codes):
        is_ordinary &= numbers != code
    return is_ordinary


def _is_calendar_date(numbers: ColumnArray) -> BoolArray:
    """Return whether each number is a date as YYYYMMDD or YYYYMMDDhhmmss."""
    dates = np.where(numbers >= 1e13, numbers.clip(max=1e15) // 1e6, numbers)
    months, days = dates // 100 % 100, dates % 100
    is_valid = (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31) & (dates % 1 == 0)
    return np.asarray(is_valid & (dates >= 1900_01_01) & (dates <= 2099_12_31))


def _is_epoch_time(numbers: ColumnArray) -> BoolArray:
    """Return whether each number is a Unix time from 1989 to 2103, in seconds, ms, µs or ns."""
    is_in_range = [
        (numbers >= _MIN_EPOCH_SECONDS * scale) & (numbers <= _MAX_EPOCH_SECONDS * scale)
        for scale in (1, 1e3, 1e6, 1e9)
    ]
    return np.asarray(np.any(is_in_range, axis=0))
