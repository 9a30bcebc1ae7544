"""Dates as day numbers, which count days from 1970-01-01."""

import math
import re
from contextlib import suppress
from datetime import date, datetime

from rulewood.core import values
from rulewood.errors import truncate_repr

_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_YEAR_FIRST_DATE = re.compile(r"(\d{4})([-/.])(\d{1,2})\2(\d{1,2})(?:[T ]\d{1,2}:\d\d[\d:.,+\-Z ]*)?")


def parse_day_number(value: object) -> float:
    """Convert a date, a timestamp or year-first text to its day number, or NaN if it is missing.

    Raises:
        ValueError: If `value` is not a date, or does not start with its year.
    """
    if type(value) is str and len(value) == 10 and value[4] == value[7] == "-":
        try:  # A fast path for YYYY-MM-DD. `suppress` would double its cost.
            return float(date.fromisoformat(value).toordinal() - _EPOCH_ORDINAL)
        except ValueError:
            pass
    if values.is_null(value) or value != value:
        return math.nan
    if isinstance(value, date | datetime):
        return float(value.toordinal() - _EPOCH_ORDINAL)
    if isinstance(value, str):
        if match := _YEAR_FIRST_DATE.fullmatch(text := value.strip()):
            with suppress(ValueError):
                return float(date(int(match[1]), int(match[3]), int(match[4])).toordinal() - _EPOCH_ORDINAL)
        elif text.casefold() in values.NUMERIC_MISSING_MARKERS:
            return math.nan
    raise ValueError(f"{truncate_repr(value)} is not a date in the format YYYY-MM-DD")


def format_day_number(day_number: float) -> str:
    """Format a day number as YYYY-MM-DD."""
    return date.fromordinal(int(day_number) + _EPOCH_ORDINAL).isoformat()
