"""The grammar of formatted numbers, such as `1,234.5`, `1.234,5`, `$12`, `(3)` and `12.5%`, and their units.

The patterns are valid in both `re` and Polars, so that records and columns are parsed by one grammar.
"""

import math
import re
import unicodedata
from dataclasses import dataclass

from rulewood.core import values
from rulewood.errors import truncate_repr

CURRENCY_PATTERN = (
    "(?:[A-Z]{0,2}[$¢-¥\u058f\u060b\u07fe\u07ff\u09f2\u09f3\u09fb\u0af1\u0bf9\u0e3f\u17db₠-\u20c0\ua838]"
    r"|(?i:USD|EUR|GBP|CNY|RMB|TWD|NTD|HKD|JPY|CHF|kr\.?|zł|Kč)|[元圓円])"
)
REWRITE_RULES = (
    (rf"^\s*{CURRENCY_PATTERN}\s*-\s*$", "0"),  # Excel's accounting format.
    (rf"[0-9]\s*{CURRENCY_PATTERN}\s*[0-9]", "?"),  # Invalid, or 1€20 would become 120.
    (CURRENCY_PATTERN, ""),
    (r"^\s+|\s+$", ""),
    ("[−–]", "-"),
    (r"^(?:\(\s*(.+?)\s*\)|(.*[0-9])-|-\s+(.+))$", r"-\1\2\3"),
    (r"\s*%$", "e-2"),
    ("[万萬]$", "e4"),
    ("[亿億]$", "e8"),
)
"""The (pattern, replacement) pairs that reduce NFKC text to a sign, digits, separators and an exponent."""

_MAX_FORMATTED_LENGTH = 200
"""This bounds the backtracking of `re` on the text of a request."""
_CURRENCY_CODES = {
    "$": {"USD", "TWD", "HKD"},
    "US$": {"USD"},
    "NT$": {"TWD"},
    "NTD": {"TWD"},
    "HK$": {"HKD"},
    "€": {"EUR"},
    "£": {"GBP"},
    "¥": {"CNY", "JPY"},
    "CN¥": {"CNY"},
    "JP¥": {"JPY"},
    "RMB": {"CNY"},
    "元": {"CNY", "TWD", "HKD"},
    "圓": {"CNY", "TWD", "HKD", "JPY"},
    "円": {"JPY"},
}


@dataclass(frozen=True)
class NumberNotation:
    """How the training data wrote the values of a numeric column."""

    is_percent: bool = False
    """Whether the values had a percent sign. They are encoded as fractions."""
    decimal_comma: bool = False
    """Whether the decimal separator is a comma, so that `1.200` is 1200."""
    currency: str | None = None
    """The currency symbol or code in upper case, if the values had one."""

    @classmethod
    def from_text(cls, text: str) -> "NumberNotation":
        """Return the notation with the percent sign and the currency that `text` contains."""
        text = unicodedata.normalize("NFKC", text)
        match = re.search(CURRENCY_PATTERN, text)
        return cls(is_percent="%" in text, currency=match[0].upper().removesuffix(".") if match else None)

    def describe_unit_conflict(self, other: "NumberNotation") -> str | None:
        """Return why a value in the notation `other` has another unit, as a predicate of it, or None."""
        if other.is_percent and not self.is_percent:
            return "has a percent sign, and the training values had none; write it on their scale"
        if other.currency and self.is_percent:
            return "has a currency, and the training values were percentages"
        if other.currency and self.currency and not is_same_currency(self.currency, other.currency):
            return f"is in {other.currency}, and the training values were in {self.currency}"
        return None


def is_same_currency(first: str, second: str) -> bool:
    """Return whether two symbols or codes can denote one currency, as `$`, `US$` and `USD` can."""
    shared_codes = _CURRENCY_CODES.get(first, {first}) & _CURRENCY_CODES.get(second, {second})
    return bool(shared_codes) or first in (second, second[-1]) or second == first[-1]


def build_number_patterns(decimal_separator: str) -> tuple[str, str]:
    """Return the pattern of a number after `REWRITE_RULES`, and the pattern of its thousands separators."""
    group = f"[{'.' if decimal_separator == ',' else ','} '’]"
    integer_part = (
        rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+"
        rf"|[1-9][0-9]?(?:,[0-9]{{2}})+{group}[0-9]{{3}})"
    )
    pattern = (
        rf"^[-+]?(?:{integer_part}(?:[{decimal_separator}][0-9]*)?|[{decimal_separator}][0-9]+)"
        r"(?:[eE][-+]?[0-9]+)?$"
    )
    return pattern, group


def parse_number_text(text: str, notation: NumberNotation | None) -> tuple[float, bool]:
    """Parse a plain or formatted number.

    Args:
        text: The value.
        notation: The training notation, which resolves an ambiguous separator as in `1,200`. With None, the
            decimal separator is a point and every unit is accepted.

    Returns:
        The number, or NaN if it is missing, and whether `text` has a percent sign.

    Raises:
        ValueError: If `text` is not a finite number, or its unit conflicts with `notation`.
    """
    decimal_comma = notation is not None and notation.decimal_comma
    try:
        number = values.parse_number(text)
    except ValueError:
        if (formatted_number := _parse_formatted_number(text, decimal_comma)) is None:
            raise
    else:
        grouped_number = _parse_formatted_number(text, True) if decimal_comma and "." in text else None
        return number if grouped_number is None else grouped_number, False
    observed = NumberNotation.from_text(text)
    if notation and formatted_number and (conflict := notation.describe_unit_conflict(observed)):
        raise ValueError(f"{truncate_repr(text)} {conflict}")
    return formatted_number, observed.is_percent


def _parse_formatted_number(text: str, decimal_comma: bool) -> float | None:
    """Parse `text` with the preferred decimal separator, or else the other. Return None if neither fits."""
    if len(text) > _MAX_FORMATTED_LENGTH:
        return None
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in REWRITE_RULES:
        text = re.sub(pattern, replacement, text)
    for separator in ",." if decimal_comma else ".,":
        pattern, group = build_number_patterns(separator)
        if re.fullmatch(pattern, text):
            try:
                number = float(re.sub(group, "", text).replace(separator, ".", 1))
            except ValueError:
                continue
            return number if math.isfinite(number) else None
    return None


def compute_unscaled_percent_ranges(low: float, high: float) -> tuple[tuple[float, float], ...]:
    """Return the open intervals of numbers that are implausible as fractions but plausible as percentages.

    Args:
        low: The minimum training value, as a fraction.
        high: The maximum training value, as a fraction.

    Returns:
        At most one interval for each sign. A value is plausible if it is within the training range's width of
        that range. A number whose ratio to the range is smaller as a fraction is in no interval.
    """
    ranges = []
    for sign, near, far in (1, low, high), (-1, -high, -low):
        width = far - near or abs(far)
        if far > 0:
            start = max(far + width, 100 * (near - width), math.sqrt(100 * max(near, 0) * far))
            stop = 100 * (far + width)
            ranges.append((start, stop) if sign > 0 else (-stop, -start))
    return tuple(sorted(ranges))


def describe_unscaled_percent(number: float) -> str:
    """Return the error cause for a percentage that lacks its percent sign."""
    text = values.format_exact_number(number)
    return (
        f"{text} has no percent sign, and the training values were percentages; "
        f"write {text}% or the fraction {number / 100:.15g}"
    )
