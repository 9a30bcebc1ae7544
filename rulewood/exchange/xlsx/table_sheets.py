"""The layout of a decision table on a sheet, and lines of source text that know their cells."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rulewood.errors import RuleTextError
from rulewood.exchange.xlsx.cell_text import format_cell_value
from rulewood.exchange.xlsx.layout import INPUT_GROUP, NOTE_GROUP, OUTPUT_GROUP, STATISTICS_GROUP
from rulewood.exchange.xlsx.sheets import CellLocation, CellValue, Sheet

_GROUPS = INPUT_GROUP, OUTPUT_GROUP, STATISTICS_GROUP, NOTE_GROUP


class Cell(NamedTuple):
    """A cell of a table."""

    location: CellLocation
    value: CellValue | None

    @property
    def text(self) -> str:
        """The text that a spreadsheet shows."""
        return format_cell_value(self.value)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Raise DataError at this cell for a ValueError in the block."""
        try:
            yield
        except ValueError as error:
            raise self.location.create_error(
                error.cause if isinstance(error, RuleTextError) else str(error)
            ) from None


SourceLine = list[tuple[str, CellLocation]]
"""The consecutive pieces of one line, each with the cell that it comes from."""
GroupedCells = dict[str, list[Cell]]
"""The cells of one row, by column group."""


def read_table(sheet: Sheet) -> tuple[GroupedCells, list[GroupedCells]]:
    """Return the header and the rows that are not blank. Rows above the header are ignored.

    Raises:
        DataError: If the column groups or a header are absent.
    """
    positions = sheet.list_positions()
    labels = {
        position: label
        for position, value in sheet.values.items()
        if isinstance(value, str) and (label := value.strip().upper()) in _GROUPS
    }
    group_row = min((row for (row, _), label in labels.items() if label == OUTPUT_GROUP), default=None)
    row_numbers = sorted({row for row, _ in positions if group_row is not None and row > group_row})
    if group_row is None or not row_numbers:
        raise CellLocation(sheet.name, 0, 0).create_error(
            "a table needs a row with IF above its inputs and THEN above its outputs, and then its headers"
        )
    columns: dict[str, list[int]] = {group: [] for group in _GROUPS}
    group = None
    for column in sorted({column for row, column in positions if row >= group_row}):
        if sheet.get_value(group_row, column) is not None and (group_row, column) not in labels:
            raise CellLocation(sheet.name, group_row, column).create_error(
                f"expected one of {', '.join(_GROUPS)}"
            )
        group = labels.get((group_row, column), group)
        first_row = next((row for row, other in positions if other == column and row > group_row), None)
        if first_row is None:
            continue
        if group is None or (group != NOTE_GROUP and first_row != row_numbers[0]):
            raise CellLocation(sheet.name, first_row, column).create_error(
                "this column needs IF, THEN or NOTE above it, and a header"
            )
        if group == NOTE_GROUP and first_row == row_numbers[0] and (group_row, column) not in labels:
            raise CellLocation(sheet.name, group_row, column).create_error(
                "write IF, THEN or NOTE above this new column"
            )
        columns[group].append(column)
    header, *rows = (
        {
            group: [
                Cell(CellLocation(sheet.name, row, column), sheet.get_value(row, column)) for column in items
            ]
            for group, items in columns.items()
        }
        for row in row_numbers
    )
    if not header[OUTPUT_GROUP]:
        raise CellLocation(sheet.name, group_row, 0).create_error("the table has no output column")
    return header, [row for row in rows if any(cell.text for cell in row[INPUT_GROUP] + row[OUTPUT_GROUP])]


def is_else_row(inputs: Sequence[Cell]) -> bool:
    """Return whether the first of a row's `inputs` is ELSE, and the others are blank or merged with it."""
    texts = [cell.text.upper() for cell in inputs]
    return texts[:1] == ["ELSE"] and set(texts) <= {"ELSE", "", "-"}


def build_comment(row: GroupedCells) -> SourceLine:
    """Build the comment that holds the notes of `row`."""
    return [(f" # {' '.join(cell.text.split())}", cell.location) for cell in row[NOTE_GROUP] if cell.text]
