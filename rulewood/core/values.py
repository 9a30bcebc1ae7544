"""Parsing and normalization of single values, shared by files, DataFrames and service requests."""

import math
import re
import unicodedata
from datetime import date, time
from decimal import Decimal
from numbers import Integral, Real
from string import ascii_lowercase

from rulewood.errors import truncate_repr

_SPREADSHEET_ERRORS = frozenset({"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"})
COMMON_MISSING_MARKERS = frozenset({"", "?", "null", "\\n"}) | _SPREADSHEET_ERRORS
# These can be valid categories (NA for North America, a plan called None), but not valid numbers.
GENERIC_NUMERIC_MISSING_MARKERS = COMMON_MISSING_MARKERS | {
    "na",
    "n/a",
    "nan",
    "none",
    "<na>",
    "-",
    "--",
    "—",
    "–",
    ".",
}
_EXTENDED_MISSING_CODES = {f".{suffix}" for suffix in ascii_lowercase + "_"}
"""The special missing values of SAS and Stata."""
NUMERIC_MISSING_MARKERS = GENERIC_NUMERIC_MISSING_MARKERS | _EXTENDED_MISSING_CODES
BOOLEAN_SYNONYMS = {"true": "1", "false": "0", "1": "true", "0": "false"}
"""The other normalized spelling of each boolean."""

_PLAIN_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]*)\.[0-9]+")
_EXACT_INTEGER_LIMIT = 2**53
_ASCII_QUOTES = str.maketrans(dict.fromkeys("‘’‚‛ʼ′", "'") | dict.fromkeys("“”„‟", '"'))
_OPENING_QUOTE = re.compile(r"(?<![^\s(\[])['\"]")
_OPENING_QUOTES, _CLOSING_QUOTES = str.maketrans("'\"", "‘“"), str.maketrans("'\"", "’”")


def format_exact_number(number: float) -> str:
    """Return the shortest text that parses to exactly `number`."""
    number = float(number)
    return str(int(number)) if number.is_integer() and abs(number) < 1e16 else repr(number)


def is_null(value: object) -> bool:
    """Return whether `value` is None, `pandas.NA` or `pandas.NaT`."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def format_category(value: object) -> str:
    """Convert `value` to category text. A null or NaN becomes the empty string.

    Raises:
        ValueError: If `value` is not text, a boolean, a number, a date or a time, or is a float of
            magnitude 2**53 or more.
    """
    if isinstance(value, str):
        return value.strip()
    if is_null(value):
        return ""
    if type(value).__name__ == "bool":  # Also matches `numpy.bool`.
        return "true" if value else "false"
    if isinstance(value, Integral):
        return str(value)
    if isinstance(value, Decimal):
        return "" if value.is_nan() else f"{value.normalize():f}"
    if not isinstance(value, Real):
        if isinstance(value, date | time):
            return str(value).removesuffix(" 00:00:00")
        raise ValueError(f"{truncate_repr(value)} is not a category")
    if abs(number := float(value)) >= _EXACT_INTEGER_LIMIT:
        raise ValueError(f"{number} is too large to be exact as a number; send it as text")
    return format_category(Decimal(repr(number + 0.0)))


def normalize_category(text: str, keep_case: bool = False, fold_quotes: bool = False) -> str:
    """Return a comparison key that is equal for all spellings of one category."""
    text = unicodedata.normalize("NFC" if keep_case else "NFKC", text)
    if not keep_case and _PLAIN_DECIMAL.fullmatch(text):
        return text.rstrip("0").rstrip(".")
    if fold_quotes and not text.isascii():
        text = text.translate(_ASCII_QUOTES)
    folded = text.casefold()
    return text if keep_case and folded not in ("true", "false") else folded


def list_quote_spellings(text: str) -> list[str]:
    """List `text` with ASCII and with typographic quotes. The list is empty if `text` has no quote."""
    ascii_text = text.translate(_ASCII_QUOTES)
    opened_text = _OPENING_QUOTE.sub(lambda match: match[0].translate(_OPENING_QUOTES), ascii_text)
    typographic_text = opened_text.translate(_CLOSING_QUOTES)
    return [] if typographic_text == ascii_text else [ascii_text, typographic_text]


def parse_boolean(value: object) -> float | None:
    """Return 1.0 or 0.0 if `value` is a boolean or the text true or false, and otherwise None."""
    if isinstance(value, str) or type(value).__name__ == "bool":
        return {"true": 1.0, "false": 0.0}.get(normalize_category(format_category(value)))
    return None


def parse_number(value: object) -> float:
    """Parse `value` as a finite float, or return NaN if it is missing.

    Raises:
        ValueError: If `value` is not a number or is infinite.
    """
    if is_null(value) or (isinstance(value, str) and value.strip().casefold() in NUMERIC_MISSING_MARKERS):
        return math.nan
    # float() would accept True as 1, and "1_0" as 10.
    is_allowed = "_" not in value if isinstance(value, str) else not isinstance(value, bool)
    try:
        if not (is_allowed and isinstance(value, str | Real | Decimal)):
            raise ValueError
        number = float(value)
    except (ValueError, OverflowError):
        raise ValueError(f"{truncate_repr(value)} is not a number") from None
    if math.isinf(number):
        raise ValueError(f"{truncate_repr(value)} is not a finite number")
    return number
