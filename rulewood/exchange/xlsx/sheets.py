"""The cells of a workbook's sheets, with merged ranges filled in and formulas replaced by their values."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from lxml import etree
from xlsxwriter.utility import xl_cell_to_rowcol, xl_rowcol_to_cell

from rulewood.data.readers.workbook import SheetFrames, iter_sheets
from rulewood.errors import DataError, UnreadableSourceError

CellValue: TypeAlias = str | float | bool | date
Position: TypeAlias = tuple[int, int]

_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d) 00:00:00")
_MAX_MERGED_CELLS = 1_000_000


class CellLocation(NamedTuple):
    """A cell, by its zero-based row and column."""

    sheet_name: str
    row: int
    column: int

    def create_error(self, message: str) -> DataError:
        """Create an error with `message` at this cell."""
        reference = xl_rowcol_to_cell(self.row, self.column)
        return DataError(
            f"Sheet {self.sheet_name!r}, cell {reference}: {message}{'.' * (message[-1] not in '.?')}"
        )


@dataclass
class Sheet:
    """The cells of one sheet that are not blank."""

    name: str
    is_visible: bool
    values: dict[Position, CellValue] = field(default_factory=dict)
    errors: dict[Position, str] = field(default_factory=dict)
    """The description of each cell that has no usable value."""

    def get_value(self, row: int, column: int) -> CellValue | None:
        """Return a cell's value, or None if it is blank. Raise DataError if it is in `errors`."""
        if message := self.errors.get((row, column)):
            raise CellLocation(self.name, row, column).create_error(message)
        return self.values.get((row, column))

    def list_positions(self) -> list[Position]:
        """List the cells that are not blank, row by row."""
        return sorted({*self.values, *self.errors})


def read_sheets(path: Path) -> list[Sheet]:
    """Read every sheet of an xlsx file.

    Raises:
        UnreadableSourceError: If the workbook is invalid or too large.
    """
    frames = list(iter_sheets(path))  # This checks the limits on size.
    try:
        with zipfile.ZipFile(path) as archive:
            parts = _map_sheet_parts(archive)
            return [_build_sheet(item, archive, parts[item.name]) for item in frames]
    except (zipfile.BadZipFile, KeyError, AttributeError, ValueError, etree.XMLSyntaxError) as error:
        raise UnreadableSourceError(f"It is not a valid xlsx workbook ({error}).") from None


def _iter_elements(archive: zipfile.ZipFile, part: str, *names: str) -> Iterator[Any]:
    """Yield the elements of `part` that have one of `names`, without expanding entities."""
    with archive.open(part) as file:
        tags = [f"{{*}}{name}" for name in names]
        for _, element in etree.iterparse(file, tag=tags, resolve_entities=False, no_network=True):
            yield element
            element.clear()


def _map_sheet_parts(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return the archive member of each sheet, by name."""
    targets = {
        element.get("Id"): posixpath.join("/xl", element.get("Target", "")).lstrip("/")
        for element in _iter_elements(archive, "xl/_rels/workbook.xml.rels", "Relationship")
    }
    return {
        element.get("name"): targets[value]
        for element in _iter_elements(archive, "xl/workbook.xml", "sheet")
        for key, value in element.items()
        if key.endswith("}id")
    }


def _build_sheet(frames: SheetFrames, archive: zipfile.ZipFile, part: str) -> Sheet:
    """Combine the parser's values with what it omits: their position, errors and merged ranges."""
    sheet, merged_ranges, first_value = Sheet(frames.name, frames.is_visible), [], None
    for element in _iter_elements(archive, part, "c", "mergeCell"):
        if element.tag.endswith("mergeCell"):
            merged_ranges.append(list(map(xl_cell_to_rowcol, element.get("ref").split(":"))))
            continue
        position, value, cell_type = (
            xl_cell_to_rowcol(element.attrib["r"]),
            element.findtext("{*}v"),
            element.get("t"),
        )
        if cell_type == "e":
            sheet.errors[position] = f"the cell has the error {value}"
        elif not value and cell_type != "str" and element.find("{*}f") is not None:
            sheet.errors[position] = "the formula has no saved value; recalculate the workbook and save it"
        elif first_value is None and (value or "".join(element.itertext("{*}t"))):
            first_value = position
    cells = [
        ((row, column), text, numbers[column], booleans[column])
        for row, (texts, numbers, booleans) in enumerate(
            zip(frames.text.iter_rows(), frames.numbers.iter_rows(), frames.booleans.iter_rows(), strict=True)
        )
        for column, text in enumerate(texts)
        if text is not None
    ]
    # The parser omits the leading empty columns.
    column_offset = first_value[1] - cells[0][0][1] if first_value and cells else 0
    for (row, column), text, number, boolean in cells:
        if text.strip():
            sheet.values[row, column + column_offset] = _convert_cell(text, number, boolean)
    _fill_merged_ranges(sheet, merged_ranges)
    return sheet


def _convert_cell(text: str, number: float | None, boolean: bool | None) -> CellValue:
    """Choose among a cell's three readings. See `SheetFrames`."""
    if match := _MIDNIGHT.fullmatch(text):
        return date.fromisoformat(match[1])
    if boolean is None or number is None:
        return text
    return boolean if text in ("true", "false") else number


def _fill_merged_ranges(sheet: Sheet, ranges: list[list[Position]]) -> None:
    """Give every cell of a merged range the value of its first cell, which is what a spreadsheet shows."""
    cell_count = 0
    for corners in ranges:
        (top, left), (bottom, right) = corners[0], corners[-1]
        cell_count += (abs(bottom - top) + 1) * (abs(right - left) + 1)
        if cell_count > _MAX_MERGED_CELLS:
            raise UnreadableSourceError(
                f"Sheet {sheet.name!r} has more than {_MAX_MERGED_CELLS:,} merged cells."
            )
        positions = [(row, column) for row in range(top, bottom + 1) for column in range(left, right + 1)]
        if (top, left) in sheet.errors:
            sheet.errors |= dict.fromkeys(positions, sheet.errors[top, left])
        elif (top, left) in sheet.values:
            sheet.values |= dict.fromkeys(positions, sheet.values[top, left])
        else:
            for position in positions:
                sheet.values.pop(position, None)
