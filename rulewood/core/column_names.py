"""Resolution of column names, and parsing of COL=VALUES option values."""

import csv
import unicodedata
from collections.abc import Iterable, Iterator

from rulewood.core import values
from rulewood.errors import FieldError, OptionError, format_list, format_suggestion


class ColumnResolver:
    """A matcher of user-supplied names to the column names in `columns`."""

    def __init__(self, columns: list[str]) -> None:
        self.columns = columns

    def resolve_columns(self, names: Iterable[str]) -> list[str]:
        """Return the column that matches each of `names`.

        An exact match takes precedence. Otherwise names are compared after `normalize_name`.

        Raises:
            FieldError: If a name matches no column, or several.
        """
        exact_names, columns_by_key = set(self.columns), dict[str, list[str]]()
        resolved, absent_names = [], []
        for name in names:
            if name in exact_names:
                resolved.append(name)
                continue
            if not columns_by_key:
                for column in self.columns:
                    columns_by_key.setdefault(normalize_name(column), []).append(column)
            match columns_by_key.get(normalize_name(name), []):
                case [column]:
                    resolved.append(column)
                case []:
                    absent_names.append(name)
                case candidates:
                    raise FieldError(f"{name!r} could be any of the columns {format_list(candidates)}.")
        if absent_names:
            raise FieldError(self._format_absent_columns(absent_names))
        return resolved

    def _format_absent_columns(self, absent_names: list[str]) -> str:
        """Return the error message for `absent_names`, with a suggestion for the first."""
        suggestion = format_suggestion(absent_names[0], self.columns)
        return f"There is no column {format_list(absent_names)}. {suggestion}"


def normalize_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, Unicode form, underscores and extra spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def parse_column_assignments(
    resolver: ColumnResolver, option_name: str, texts: Iterable[str]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Parse option values of the form `COL=a,b`.

    Args:
        resolver: Resolves each COL to a column.
        option_name: The option's keyword, for error messages.
        texts: The option's values. An item that contains a comma is quoted as in CSV.

    Yields:
        The column name and its items, for each of `texts`.

    Raises:
        OptionError: If a text has no equals sign.
        FieldError: If COL matches no column.
    """
    for text in texts:
        # Column names and values may contain equals signs, so try each one as the separator.
        separator_indexes = [index for index, character in enumerate(text) if character == "="]
        if not separator_indexes:
            raise OptionError(f"`{option_name}` takes COL=VALUES, not {text!r}.")
        for separator_index in separator_indexes:
            try:
                (name,) = resolver.resolve_columns([text[:separator_index]])
                break
            except FieldError:
                if separator_index == separator_indexes[-1]:
                    resolver.resolve_columns([text[: separator_indexes[0]]])
        items = next(csv.reader([text[separator_index + 1 :]], skipinitialspace=True))
        yield name, tuple(item.strip() for item in items)


def parse_option_numbers(option_name: str, texts: Iterable[str]) -> list[float]:
    """Parse `texts` as finite numbers. Raise OptionError if there are none, or one is invalid or missing."""
    try:
        numbers = [values.parse_number(text.replace("−", "-")) for text in texts]
    except ValueError as error:
        raise OptionError(f"`{option_name}`: {error}.") from None
    if not numbers or any(number != number for number in numbers):
        raise OptionError(f"`{option_name}` takes numbers.")
    return numbers
