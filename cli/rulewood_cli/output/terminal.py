"""Print results to standard output and diagnostics to standard error. Text is never parsed as markup."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import zip_longest
from typing import TypeAlias

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from rulewood import progress
from rulewood_cli.parameters.flags import format_library_text

JsonValue: TypeAlias = str | float | datetime | Sequence["JsonValue"] | Mapping[str, "JsonValue"] | None
"""Excludes dataclasses, so the type checker rejects output whose keys would be Python field names."""
JsonObject: TypeAlias = dict[str, JsonValue]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"[-+]?[\d.,]*(e[-+]?\d+)?[%×]?")
_COLUMN_SEPARATOR = "   "
_MIN_COLUMN_WIDTH = 8
_NON_TERMINAL_WIDTH = 200
"""The table width if standard output is a file or a pipe. Longer values overflow, and are not wrapped."""

_stderr_console = Console(stderr=True, highlight=False)


def print_message(text: str = "", style: str = "") -> None:
    """Print a line to standard output in a Rich style."""
    _create_stdout_console().print(_build_text(text, style), soft_wrap=True)


def print_notice(text: str) -> None:
    """Print an informational message to standard error, with option references as flags."""
    _stderr_console.print(_build_text(format_library_text(text), "dim"), soft_wrap=True)


def print_warning(text: str) -> None:
    """Print a warning to standard error, with option references as flags."""
    _print_diagnostic("Warning: ", "yellow", text)


def print_warnings(texts: Iterable[str]) -> None:
    """Print each text as a warning."""
    for text in texts:
        print_warning(text)


def print_error(text: str) -> None:
    """Print an error message to standard error, with option references as flags."""
    _print_diagnostic("Error: ", "red", text)


def print_json(value: JsonValue) -> None:
    """Print a value to standard output as indented UTF-8 JSON."""
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a text table, with numeric columns right-aligned and empty columns omitted.

    Rich's own tables take a millisecond per row, and a rule set can have 10,000 rows.
    """
    columns = [
        list(map(_escape_control_characters, column))
        for column in zip(headers, *rows, strict=True)
        if any(column[1:])
    ]
    if not columns:
        return
    console = _create_stdout_console()
    numeric_mask = [all(map(_NUMBER.fullmatch, column[1:])) for column in columns]
    widths = _fit_column_widths(
        [max(map(cell_len, column)) for column in columns], numeric_mask, console.width
    )

    def wrap_cell(cell: str, width: int) -> list[str]:
        if not sys.stdout.isatty() or cell_len(cell) <= width:
            return cell.split("\n")
        return [line.plain.rstrip() for line in Text(cell).wrap(console, width, overflow="fold")]

    def pad_cell(cell: str, width: int, is_numeric: bool) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if is_numeric else cell + padding

    def format_row(row: Sequence[str]) -> str:
        lines = zip_longest(*map(wrap_cell, row, widths), fillvalue="")
        return "\n".join(
            _COLUMN_SEPARATOR.join(map(pad_cell, line, widths, numeric_mask)).rstrip() for line in lines
        )

    header_line, *row_lines = map(format_row, zip(*columns, strict=True))
    print_message(header_line, "bold")
    print_message(("─" if console.encoding.startswith("utf") else "-") * _compute_table_width(widths))
    print(*row_lines, sep="\n")


def format_record(record: Mapping[str, object]) -> str:
    """Format an input record as one line of JSON."""
    return msgspec.json.format(msgspec.json.encode(record), indent=0).decode()


def format_number(value: float | None, format_spec: str) -> str:
    """Format a number with `format_spec`, or return an empty string for None."""
    return "" if value is None else format(value, format_spec)


@contextmanager
def show_progress_bars() -> Iterator[None]:
    """Show the library's progress notices on standard error, and its progress bars if that is a terminal."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bars = Progress(
        *columns,
        console=_stderr_console,
        transient=True,
        redirect_stdout=False,
        disable=not _stderr_console.is_terminal,
    )

    @contextmanager
    def show_task(description: str, total: float | None) -> Iterator[progress.ProgressCallback]:
        task = bars.add_task(description, total=total)
        bars.start()
        try:
            yield lambda step_count: bars.advance(task, step_count)
        finally:
            bars.remove_task(task)
            if not bars.tasks and not bars.disable:
                bars.stop()

    with progress.use_display(show_task, print_notice):
        yield


def _print_diagnostic(prefix: str, prefix_style: str, text: str) -> None:
    line = Text.assemble((prefix, prefix_style), _build_text(format_library_text(text)))
    _stderr_console.print(line, soft_wrap=True)


def _escape_control_characters(text: str) -> str:
    """Replace each control character other than a newline with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def _build_text(text: str, style: str = "") -> Text:
    return Text(_escape_control_characters(text), style)


def _create_stdout_console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else _NON_TERMINAL_WIDTH)


def _fit_column_widths(widths: list[int], numeric_mask: list[bool], max_table_width: int) -> list[int]:
    """Narrow the widest text columns until the table fits. Numeric columns keep their widths."""
    max_text_width = max_table_width

    def clamp_widths() -> list[int]:
        return [
            width if is_numeric else min(width, max_text_width)
            for width, is_numeric in zip(widths, numeric_mask, strict=True)
        ]

    while max_text_width > _MIN_COLUMN_WIDTH and _compute_table_width(clamp_widths()) > max_table_width:
        max_text_width -= 1
    return clamp_widths()


def _compute_table_width(column_widths: list[int]) -> int:
    return sum(column_widths) + len(_COLUMN_SEPARATOR) * (len(column_widths) - 1)
