"""Errors that a user can fix. Front ends show their message without a traceback.

A message refers to an option by its Python keyword in backticks, with or without a value: `max_rules`,
`prune='none'` or `replace_table=True`. Python shows that text as it is. Another front end passes the message
through `format_option_references`, as the CLI does to show --max-rules, --prune none or --replace-table.
"""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from itertools import islice

# The first alternative consumes a quoted string, so that a user's own text is never taken for an option.
_OPTION_REFERENCE = re.compile(
    r"""(?<!\w)(['"])(?:\\.|(?!\1)[^\\\n])*\1|`(?P<name>[a-z][a-z0-9_]*)(?:=(?P<value>[^`\n]+))?`"""
)


class RulewoodError(Exception):
    """The base class of every error whose message names a cause that the user can fix."""

    @property
    def option_names(self) -> tuple[str, ...]:
        """The Python keywords of the options that the message refers to, in order."""
        return tuple(dict.fromkeys(match["name"] for match in find_option_references(str(self))))


class DataError(RulewoodError, ValueError):
    """A table cannot be read, written or used for training. Also a `ValueError`."""


class UnreadableSourceError(DataError):
    """A data source is malformed. `open_table` re-raises it as a `DataError` that names the source."""


class FieldError(DataError):
    """A required field or column is absent, or has a value that is invalid for its feature."""


class CellError(FieldError):
    """One value in a table is invalid.

    `Table.add_error_location` converts it to a `FieldError` that gives the line or sheet row in the source.

    Attributes:
        column: The column's name.
        row_index: The zero-based index of the row.
        cause: Why the value is invalid, without a final period.
    """

    def __init__(self, column: str, row_index: int, cause: str) -> None:
        super().__init__(column, row_index, cause)
        self.column, self.row_index, self.cause = column, row_index, cause

    def __str__(self) -> str:
        return self.format_with_location(f"row {self.row_index + 1:,}")

    def format_with_location(self, location: str) -> str:
        """Return the error message with `location`, such as "line 12", as the row's description."""
        return f"Column {self.column!r}, {location}: {self.cause}."


class NotationError(CellError):
    """A value is a number, but its separator is ambiguous, or its unit or scale differs from the column's."""


class OptionError(RulewoodError, ValueError):
    """An option is unknown, out of range or not applicable. Also a `ValueError`."""


class RuleTextError(RulewoodError, ValueError):
    """Rule text or policy text has a syntax or semantic error. Also a `ValueError`.

    Attributes:
        line: The one-based line number of the error.
        column: The one-based column number of the error.
        cause: The description of the error, without its location.
    """

    def __init__(self, line: int, column: int, cause: str) -> None:
        super().__init__(line, column, cause)
        self.line, self.column, self.cause = line, column, cause

    def __str__(self) -> str:
        return f"Line {self.line}, column {self.column}: {self.cause}" + "." * (self.cause[-1] not in ".?")


class ModelError(RulewoodError, ValueError):
    """A model is invalid, or does not support the requested operation. Also a `ValueError`."""


class PolicyWarning(UserWarning):
    """A policy contains a statement that is valid but is probably a mistake."""


class SkippedRowsWarning(UserWarning):
    """Rows of a file were skipped because they are not records, such as totals and footers."""


def find_option_references(message: str) -> list[re.Match[str]]:
    """Return a match for each option reference in `message`. It includes the backticks."""
    return [match for match in _OPTION_REFERENCE.finditer(message) if match["name"]]


def format_option_references(message: str, format_option: Callable[[str, str | None], str]) -> str:
    """Rewrite each option reference in a message in a front end's syntax.

    Args:
        message: The text of an error, a warning or a notice.
        format_option: Takes the option's Python keyword, and its value as a Python literal or None.

    Returns:
        The message with each reference replaced by the result of `format_option`.
    """
    return _OPTION_REFERENCE.sub(
        lambda match: format_option(match["name"], match["value"]) if match["name"] else match[0], message
    )


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `name`, or lists them if none is close."""
    choices_by_key = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(name.casefold(), choices_by_key, n=1):
        return f"Did you mean {choices_by_key[matches[0]]!r}?"
    return f"The choices are {format_list(choices_by_key.values())}." if choices_by_key else "There are none."


def format_list(names: Iterable[object], limit: int = 25) -> str:
    """Join the reprs of the first `limit` of `names` with commas, and add an ellipsis if there are more."""
    items = [truncate_repr(name) for name in islice(names, limit + 1)]
    return ", ".join(items[:limit] + ["…"] * (len(items) > limit))


def truncate_repr(value: object, limit: int = 60) -> str:
    """Return `repr(value)`, truncated to `limit` characters and an ellipsis if it is longer."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}…"
