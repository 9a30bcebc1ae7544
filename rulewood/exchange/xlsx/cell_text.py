"""Conversion of what a spreadsheet user types to the text of the rule and expression languages."""

import json
import re
from collections.abc import Callable
from datetime import date
from decimal import Decimal

from rulewood.core.values import format_exact_number
from rulewood.exchange.xlsx.layout import round_to_cell_precision
from rulewood.exchange.xlsx.sheets import CellValue
from rulewood.flows.language.fragments import Fragment

NUMBER_PATTERN = r"[-+]?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_QUOTED_TEXT = r'"(?:[^"\\]|\\.)*+"|`(?:[^`]|``)++`'
_QUOTATION = re.compile(rf'({_QUOTED_TEXT})|[“„”"]([^“”"]*+)[“”"]')
_SYMBOLS = str.maketrans({"≤": "<=", "≥": ">=", "≠": "!=", "−": "-", "–": "-", "—": "-", "…": ".."})
_PERCENTAGE = re.compile(r"([0-9]++(?:\.[0-9]++)?+) ?%")


def format_cell_value(value: CellValue | None) -> str:
    """Format a cell as the text that a spreadsheet shows, with straight quotes."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format_exact_number(round_to_cell_precision(value))
    return value.isoformat() if isinstance(value, date) else straighten_quotes(value or "").strip()


def straighten_quotes(text: str) -> str:
    """Replace the typographic quotes that delimit text. Those inside straight quotes are kept."""
    return _QUOTATION.sub(lambda match: match[1] or json.dumps(match[2], ensure_ascii=False), text)


def replace_unquoted(text: str, convert: Callable[[str], str]) -> str:
    """Apply `convert` to the parts of `text` that are outside quotes."""
    parts = re.split(f"({_QUOTED_TEXT})", text)
    return "".join(part if index % 2 else convert(part) for index, part in enumerate(parts))


def normalize_symbols(text: str) -> str:
    """Replace typographic operators, percentages and line breaks outside quotes.

    Raises:
        ValueError: If a comma is between digits, where it could be part of a number or separate two.
    """

    def convert(part: str) -> str:
        if re.search(r"\d,\d", part):
            raise ValueError(
                "a comma between digits is ambiguous; write 40000 or 0.5, or a space after a list's comma"
            )
        part = re.sub(r"\s+", " ", part.translate(_SYMBOLS)).replace("<>", "!=")
        return _PERCENTAGE.sub(lambda match: f"{Decimal(match[1]).scaleb(-2):f}", part)

    return replace_unquoted(text, convert)


def is_any_value(text: str) -> bool:
    """Return whether an input cell is blank or a dash, and so accepts every value."""
    return text.translate(_SYMBOLS) in ("", "-")


def split_text_tests(text: str) -> tuple[bool, list[tuple[str, str]]]:
    """Split a test of text, such as `not(a, b)`, into whether it is negated, and each operator and value."""
    negation = re.fullmatch(r"not\s*\((.*)\)", text, re.IGNORECASE | re.DOTALL)
    tests = []
    for item in Fragment(negation[1] if negation else text, 1).split_items():
        operator = re.match(r"(?:<>|[<>!]=|[<>=≤≥≠])?", item.text)
        assert operator
        tests.append((normalize_symbols(operator[0]), item.text[operator.end() :].strip()))
    return bool(negation), tests


def is_quoted(text: str) -> bool:
    """Return whether `text` is one quotation."""
    return re.fullmatch(_QUOTED_TEXT, text) is not None
