"""Conversion of a sheet to the lines of a TABLE statement."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from rulewood.errors import RuleTextError
from rulewood.exchange.xlsx.cell_text import (
    NUMBER_PATTERN,
    is_any_value,
    is_quoted,
    normalize_symbols,
    replace_unquoted,
    split_text_tests,
)
from rulewood.exchange.xlsx.layout import INPUT_GROUP, OUTPUT_GROUP
from rulewood.exchange.xlsx.sheets import Sheet
from rulewood.exchange.xlsx.table_sheets import (
    Cell,
    GroupedCells,
    SourceLine,
    build_comment,
    is_else_row,
    read_table,
)
from rulewood.expressions.parser import parse_expression, parse_unary_tests
from rulewood.expressions.syntax import NodeKind, iter_name_nodes
from rulewood.flows.language.fragments import Fragment

SUBTRACTION = re.compile(rf"{NUMBER_PATTERN} ?- ?{NUMBER_PATTERN}")
"""An input cell that is refused, because it was probably meant as a range."""
_AMBIGUOUS_TEXT = re.compile(r"any|all|\*|.*(;|\sor\s).*", re.IGNORECASE)
_ISO_DATE = re.compile(r"\b\d{4}-\d\d-\d\d\b")


def iter_table_lines(
    sheet: Sheet, value_names: Collection[str], text_headers: Collection[str]
) -> Iterator[SourceLine]:
    """Yield the header and the rows of the table on `sheet`.

    Args:
        sheet: The table's sheet.
        value_names: The first part of each name that a cell can read. Any other bare word is text.
        text_headers: The headers of columns that hold text. So does a column with a quoted cell.

    Raises:
        DataError: If a cell is invalid.
    """
    header, rows = read_table(sheet)
    texts = [{group: list(map(_convert_header, header[group])) for group in (INPUT_GROUP, OUTPUT_GROUP)}]
    texts += ({INPUT_GROUP: [], OUTPUT_GROUP: []} for _ in rows)
    for group in INPUT_GROUP, OUTPUT_GROUP:
        for column, header_cell in enumerate(header[group]):
            is_text = header_cell.text in text_headers or any(
                is_quoted_text(row[group][column].text) for row in rows
            )
            for row, row_texts in zip(rows, texts[1:], strict=True):
                cell = row[group][column]
                with cell.locate_errors():
                    if group == OUTPUT_GROUP:
                        row_texts[group].append(_convert_output(cell, is_text, value_names))
                    elif not is_else_row(row[group]):
                        row_texts[group].append(_convert_tests(cell, is_text, value_names))
                    elif row is not rows[-1]:
                        raise ValueError("ELSE is the last row")
                    elif not column:
                        row_texts[group].append("ELSE")
    for row, row_texts in zip([header, *rows], texts, strict=True):
        yield _build_line(row, row_texts) + ([] if row is header else build_comment(row))


def is_quoted_text(text: str) -> bool:
    """Return whether a cell starts with a string literal, which shows that its column holds text."""
    return re.fullmatch(r'(not\()?"(?:[^"\\]|\\.)*+"\s*(,.*|\))?', text, re.DOTALL) is not None


def _build_line(row: GroupedCells, texts: dict[str, list[str]]) -> SourceLine:
    """Join the `texts` of the cells of `row` with bars."""
    inputs, outputs = (
        [(f"| {text} ", cell.location) for text, cell in zip(texts[group], row[group], strict=False)]
        for group in (INPUT_GROUP, OUTPUT_GROUP)
    )
    return [*inputs, ("|", outputs[0][1]), *outputs, ("|", outputs[-1][1])]


def _convert_header(cell: Cell) -> str:
    """Return a header's text on one line."""
    text = replace_unquoted(cell.text, lambda part: re.sub(r"\s+", " ", part))
    if re.search(r"[|#\n]", Fragment(text, 1).unquoted_text) or "\n" in text:
        raise cell.location.create_error("a name that has | or # goes in backticks, on one line")
    return text


def _convert_tests(cell: Cell, is_text: bool, value_names: Collection[str]) -> str:
    """Convert an input cell to unary tests. Raise ValueError if it is invalid."""
    if is_any_value(text := cell.text):
        return "-"
    if is_text and not re.fullmatch(r'[\[(\]].*".*\.\..*', text):
        is_negated, tests = split_text_tests(text)
        for _, value in tests:
            if '"' not in value and _AMBIGUOUS_TEXT.fullmatch(value):
                raise ValueError(
                    f"{value!r} is ambiguous; write - for any value, commas in a list, or text in quotes"
                )
        text = ", ".join(f"{operator} {_quote_text(value, value_names)}".strip() for operator, value in tests)
        text = f"not({text})" if is_negated else text
    elif SUBTRACTION.fullmatch(text := _convert_literals(text)):
        raise ValueError("write a range as [10..20], or as [10..20) to exclude its end")
    parse_unary_tests(text)
    return text


def _convert_output(cell: Cell, is_text: bool, value_names: Collection[str]) -> str:
    """Convert an output cell to an expression. Raise ValueError if it is invalid."""
    if is_any_value(cell.text):
        raise ValueError("the output is blank; write null for no output")
    text = _quote_text(cell.text, value_names) if is_text else _convert_literals(cell.text)
    parse_expression(text)
    return text


def _convert_literals(text: str) -> str:
    """Convert the percentages, dates, booleans and symbols in a cell that is not text."""
    if text in ("TRUE", "FALSE"):
        return text.lower()
    return replace_unquoted(normalize_symbols(text), lambda part: _ISO_DATE.sub(r'date("\g<0>")', part))


def _quote_text(text: str, value_names: Collection[str]) -> str:
    """Quote a value in a text column, unless it is null, has quotes or is an expression of known values."""
    if is_quoted(text) or '"' in text:
        return replace_unquoted(text, lambda part: re.sub(r"\s+", " ", part)).replace("\n", "\\n")
    if match := re.fullmatch("['‘](.*)['’]", text):
        return json.dumps(match[1], ensure_ascii=False)
    if not text:
        raise ValueError("a list has an empty item")
    with suppress(RuleTextError):
        node = parse_expression(text)
        names = {name.names[0] for name in iter_name_nodes(node)}
        if (names and all(name in value_names for name in names)) or (node.kind, node.value) == (
            NodeKind.LITERAL,
            None,
        ):
            return " ".join(text.split())
    return json.dumps(text, ensure_ascii=False)
