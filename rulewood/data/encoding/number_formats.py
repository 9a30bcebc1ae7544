"""Parsing of formatted numbers: `1,234.5`, `1.234,5`, `$12`, `(3)`, `12.5%`."""

import re
from functools import cache
from typing import NamedTuple

import polars as pl

from rulewood.core.number_notation import CURRENCY_PATTERN, REWRITE_RULES, build_number_patterns
from rulewood.core.values import NUMERIC_MISSING_MARKERS
from rulewood.errors import CellError, NotationError

_AMBIGUOUS_NUMBER = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:e-2)?$"
_MIN_AMBIGUOUS_COUNT = 100
_SAMPLE_ROWS = 2000
# Expressions are built once, because building one costs more than running it on a column's unique values.
_IS_MISSING = pl.first().str.strip_chars().str.to_lowercase().is_in(NUMERIC_MISSING_MARKERS).fill_null(True)
_STARTS_AS_NUMBER = pl.first().str.normalize("NFKC").str.contains(rf"^(?:\PL|{CURRENCY_PATTERN})*\d")
_STRIP_FORMATTING = pl.first().str.normalize("NFKC")
for _pattern, _replacement in REWRITE_RULES:
    _STRIP_FORMATTING = _STRIP_FORMATTING.str.replace_all(_pattern, re.sub(r"\\(\d)", r"${\1}", _replacement))


def parse_plain_numbers(series: pl.Series, default_separator: str | None) -> pl.Series | None:
    """Parse `series` by a direct cast to float.

    Return None if a value is neither missing nor a plain float literal, or if its points may be thousands
    separators. Return a non-string series unchanged.
    """
    if series.dtype != pl.String:
        return series
    numbers = series.cast(pl.Float64, strict=False)
    if numbers.null_count() > series.null_count():
        unparsed = series.filter(numbers.is_null()).drop_nulls()
        if not (is_missing(unparsed.head(10)).all() and is_missing(unparsed).all()):
            return None
    if numbers.null_count() == len(numbers) > series.null_count():
        return None
    if default_separator != ".":
        values_with_point = series.filter(series.str.contains(".", literal=True)).head(_SAMPLE_ROWS)
        if len(values_with_point) and (
            default_separator == "," or values_with_point.str.contains(_AMBIGUOUS_NUMBER).all()
        ):
            return None
    return numbers


def is_missing(series: pl.Series) -> pl.Series:
    """Return whether each string is null or one of `NUMERIC_MISSING_MARKERS`."""
    return series.to_frame().select(_IS_MISSING).to_series()


def may_contain_numbers(series: pl.Series) -> bool:
    """Return whether any string starts like a number. This cheaply rules out text such as `branch 12`."""
    return series.to_frame().select(_STARTS_AS_NUMBER).to_series().any()


def contains_numeric_codes(series: pl.Series) -> bool:
    """Return whether the strings are integer codes: some have leading zeros, or 16 or more digits."""
    if series.dtype != pl.String:
        return False
    text = pl.first().str.strip_chars_start()
    if (
        not series.to_frame()
        .select((text.str.starts_with("0") & (text != "0") | (text.str.len_bytes() > 15)).any())
        .item()
    ):
        return False
    return (
        not series.str.contains("[0-9][.,eE][-+]?[0-9]").any()
        and series.str.contains(r"^\s*(0\d+|\d{16,})\s*$").any()
    )


class DecimalCandidates(NamedTuple):
    """Each value parsed with a decimal point, and with a decimal comma. Null where parsing fails."""

    point_values: pl.Series
    comma_values: pl.Series

    @classmethod
    def from_series(cls, series: pl.Series) -> "DecimalCandidates":
        """Strip currency symbols and other formatting from `series`, and parse it with each separator."""
        return cls(
            *series.to_frame()
            .select(_STRIP_FORMATTING)
            .select(point=_build_parse_expression("."), comma=_build_parse_expression(","))
        )

    def infer_decimal_separator(self) -> str | None:
        """Return the separator that parses more values, or None for a tie."""
        point_count, comma_count = self.point_values.count(), self.comma_values.count()
        return None if point_count == comma_count else "." if point_count > comma_count else ","


@cache
def _build_parse_expression(decimal_separator: str) -> pl.Expr:
    """Build an expression that parses strings with `decimal_separator`, and gives null for an invalid one."""
    pattern, group = build_number_patterns(decimal_separator)
    digits = pl.first().str.replace_all(group, "").str.replace(decimal_separator, ".", literal=True)
    return pl.when(pl.first().str.contains(pattern)).then(digits.cast(pl.Float64, strict=False))


class NumberReader:
    """A number parser for one table. It remembers each column's decimal separator between batches."""

    def __init__(self, explicit_separator: str | None, default_separator: str | None) -> None:
        self._explicit_separator, self._default_separator = (
            explicit_separator,
            explicit_separator or default_separator,
        )
        self._separators_by_column: dict[str, str] = {}
        self.formatted_columns: set[str] = set()
        """The columns in which `parse_column` has found more than plain float literals."""

    def get_separator(self, column_name: str) -> str | None:
        """Return the decimal separator of a parsed column, or None if it and the source imply none."""
        return self._separators_by_column.get(column_name, self._default_separator)

    def parse_plain(self, series: pl.Series) -> pl.Series | None:
        """Apply `parse_plain_numbers` with the column's remembered separator, or else the default."""
        return parse_plain_numbers(series, self.get_separator(series.name))

    def parse_column(self, series: pl.Series, frame: pl.DataFrame, decimal_comma: bool = False) -> pl.Series:
        """Parse a string column as numbers, with null for missing values.

        Args:
            series: The column.
            frame: The batch that contains it, whose other columns can resolve an ambiguous separator.
            decimal_comma: Whether the training values had a decimal comma, which then replaces the default.

        Raises:
            CellError: If a value is not a number, or the decimal separator is ambiguous.
        """
        is_trained_default = decimal_comma and not self._explicit_separator
        numbers = parse_plain_numbers(series, None) if is_trained_default else self.parse_plain(series)
        if numbers is not None and not (
            is_trained_default and self._separators_by_column.get(series.name) == ","
        ):
            return numbers
        self.formatted_columns.add(series.name)
        candidates = DecimalCandidates.from_series(series)
        separator = (
            self._explicit_separator
            or self._separators_by_column.get(series.name)
            or candidates.infer_decimal_separator()
        )
        if separator is None and (is_ambiguous := candidates.point_values.ne(candidates.comma_values)).any():
            if not decimal_comma:
                separator = (
                    self._default_separator
                    or infer_separator_from_frame(frame)
                    or _infer_separator_from_digits(candidates, is_ambiguous)
                )
            # Readers of typed sources format 1.234 as that text, so it is not evidence of grouping.
            elif self._default_separator is None or not _are_float_reprs(series.filter(is_ambiguous)):
                separator = ","
            if separator is None:
                row = is_ambiguous.arg_true()[0]
                values = f"{candidates.point_values[row]:g} or {candidates.comma_values[row]:g}"
                raise NotationError(
                    series.name, row, f"{series[row]!r} could be {values}; set `decimal='.'` or `decimal=','`"
                )
        if separator:
            self._separators_by_column[series.name] = separator
        numbers, alternatives = candidates[::-1] if separator == "," else candidates
        if numbers.has_nulls() and (is_invalid := numbers.is_null() & ~is_missing(series)).any():
            row = is_invalid.arg_true()[0]
            cause = f"{series[row][:60]!r} is not a number"
            if alternatives[row] is None:
                raise CellError(series.name, row, cause)
            raise NotationError(
                series.name, row, f"{cause} with the decimal separator {separator!r} (see `decimal`)"
            )
        return numbers.alias(series.name)


def _are_float_reprs(series: pl.Series) -> bool:
    """Return whether each string is the shortest text of a float, as `1.234` is and `1.200` is not."""
    return series.cast(pl.Float64, strict=False).cast(pl.String).eq_missing(series).all()


def infer_separator_from_frame(frame: pl.DataFrame) -> str | None:
    """Return the decimal separator that the numeric columns of `frame` agree on, or None."""
    separators = set()
    for series in frame.head(_SAMPLE_ROWS):
        if series.dtype.is_float() and (series.drop_nans() % 1 != 0).any():
            separators.add(".")
        elif series.dtype == pl.String:
            candidates = DecimalCandidates.from_series(non_missing := series.filter(~is_missing(series)))
            if max(parsed.count() for parsed in candidates) == len(non_missing):
                separators.add(candidates.infer_decimal_separator() or "")
    separators.discard("")
    return separators.pop() if len(separators) == 1 else None


def _infer_separator_from_digits(candidates: DecimalCandidates, is_ambiguous: pl.Series) -> str | None:
    """Infer the decimal separator from values such as `1,234`, or return None if there are too few.

    If many other values have no separator, the ambiguous one is a thousands separator: real fractions would
    not all have exactly three digits.
    """
    unambiguous_count = candidates.point_values.filter(~is_ambiguous).n_unique()
    if is_ambiguous.sum() < _MIN_AMBIGUOUS_COUNT or unambiguous_count < _MIN_AMBIGUOUS_COUNT / 10:
        return None
    is_comma_grouping = (candidates.point_values.abs() > candidates.comma_values.abs()).filter(is_ambiguous)
    return "." if is_comma_grouping.all() else None if is_comma_grouping.any() else ","
