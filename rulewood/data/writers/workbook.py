"""A single-sheet xlsx writer. Strings are written as string cells, so they are never formulas."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, BinaryIO

import polars as pl
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from rulewood.data.spool import Spool, cast_to_text
from rulewood.errors import DataError

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_SHEET_CELL_LENGTH = 1_048_575, 16_384, 32_767
_MAX_SIGNIFICANT_DIGITS = 15
_DATE_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss"}


def write_workbook(frames: Iterable[pl.DataFrame], file: BinaryIO, headers: Sequence[str]) -> int:
    """Write `frames` to `file` as one sheet, and return the row count.

    `headers` replace the names of the first columns.

    Raises:
        DataError: If the table exceeds Excel's limits on rows, columns or cell length.
    """
    spool = Spool(_iter_validated_frames(frames))  # Check Excel's limits before the slow write begins.
    with tempfile.TemporaryDirectory() as temporary_directory:
        workbook = xlsxwriter.Workbook(
            file, {"constant_memory": True, "tmpdir": temporary_directory, "use_zip64": True}
        )
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 0)
        formats = {
            value_type: workbook.add_format({"num_format": number_format})
            for value_type, number_format in _DATE_FORMATS.items()
        }
        for column_index, dtype in enumerate(spool.schema.dtypes()):
            if dtype.is_temporal():  # Excel shows #### for a date that is wider than its column.
                sheet.set_column(column_index, column_index, 19)
        for column_index, header in enumerate([*headers, *spool.schema.names()[len(headers) :]]):
            _write_cell(sheet, 0, column_index, header or None, formats)
        for row, values in enumerate((values for frame in spool for values in frame.iter_rows()), start=1):
            for column_index, value in enumerate(values):
                _write_cell(sheet, row, column_index, value, formats)
        try:
            workbook.close()
        except FileCreateError as error:
            raise error.args[0] from None
    return spool.row_count


def _iter_validated_frames(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield `frames` with unsupported dtypes cast to text. Raise DataError if Excel's limits are exceeded."""
    row_count = 0
    for frame in frames:
        row_count += frame.height
        columns = [series if _has_cell_type(series.dtype) else cast_to_text(series) for series in frame]
        has_oversized_cell = any(
            (series.str.len_chars() > MAX_SHEET_CELL_LENGTH).any()
            for series in columns
            if series.dtype == pl.String
        )
        if row_count > MAX_SHEET_ROWS or frame.width > MAX_SHEET_COLUMNS or has_oversized_cell:
            raise DataError(
                f"The table does not fit in a sheet, which holds {MAX_SHEET_ROWS:,} rows of "
                f"{MAX_SHEET_COLUMNS:,} columns, and {MAX_SHEET_CELL_LENGTH:,} characters in a cell. "
                "Write .csv or .parquet."
            )
        yield pl.DataFrame(columns)


def _has_cell_type(dtype: pl.DataType) -> bool:
    """Return whether Excel has a non-text cell type for `dtype`."""
    if isinstance(dtype, pl.Datetime):
        return dtype.time_zone is None
    return dtype.is_numeric() or dtype in (pl.Boolean, pl.Date, pl.Time, pl.Null)


def _write_cell(sheet: Any, row: int, column_index: int, value: object, formats: dict[type, Any]) -> None:
    """Write `value` with its native cell type, or as a string if Excel cannot represent it exactly."""
    match value:
        case None:
            pass
        case bool():
            sheet.write_boolean(row, column_index, value)
        case float() if not math.isinf(value):
            if not math.isnan(value):
                sheet.write_number(row, column_index, value)
        case int() if abs(value) < 10**_MAX_SIGNIFICANT_DIGITS:
            sheet.write_number(row, column_index, value)
        case Decimal() if len(value.normalize().as_tuple().digits) <= _MAX_SIGNIFICANT_DIGITS:
            sheet.write_number(row, column_index, float(value))
        case date() | time() if getattr(value, "year", 1900) >= 1900:
            sheet.write_datetime(row, column_index, value, formats[type(value)])
        case str() if value.startswith("<r>") and value.endswith("</r>"):
            # XlsxWriter would treat the unsplit string as rich-text markup.
            sheet.write_rich_string(row, column_index, "<", "r", value[2:])
        case _:
            sheet.write_string(row, column_index, str(value))
