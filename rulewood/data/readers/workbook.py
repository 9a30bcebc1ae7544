"""A reader for Excel workbooks."""

import pickle
import re
import subprocess
import sys
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import date, time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import fastexcel
import numpy as np
import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.data.encoding.number_formats import infer_separator_from_frame
from rulewood.data.readers.non_records import NonRecordDetector
from rulewood.data.readers.workbook_bounds import BoundedArchive, build_bounded_archive
from rulewood.data.readers.workbook_process import iter_typed_sheets
from rulewood.data.table import (
    HEADER_SEARCH_ROWS,
    FrameTable,
    ReadOptions,
    build_column_names,
    describe_header,
    find_header,
    get_max_decompressed_bytes,
)
from rulewood.errors import UnreadableSourceError, format_list, format_suggestion

_PARSER_SCRIPT = Path(__file__).with_name("workbook_process.py")
_PARSER_BASE_BYTES = 300_000_000
_DATETIME_PATTERN = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?$"
_TIME_ONLY_DATE = date(1899, 12, 31)


class SheetFrames(NamedTuple):
    """Every cell of a sheet as three types, with null where it cannot be converted.

    Reading as text rounds numbers, and reading as float turns the text 007 into 7. Only numeric and boolean
    cells can be read as booleans, which distinguishes them from text cells.
    """

    name: str
    is_visible: bool
    text: pl.DataFrame
    numbers: pl.DataFrame
    booleans: pl.DataFrame

    def read_first_rows(self, options: ReadOptions) -> list[tuple[str, ...]]:
        """Return the text of the rows that may contain the header."""
        return self.text.head(max(options.header_row or 0, HEADER_SEARCH_ROWS)).fill_null("").rows()

    def count_columns(self, names: Collection[str], options: ReadOptions) -> int:
        """Return how many of `names` are in the header, or 0 if there is no valid header."""
        if not names:
            return 0
        with suppress(UnreadableSourceError):
            columns = build_column_names(find_header(self.read_first_rows(options), options)[0])
            keys = set(map(normalize_name, columns))
            return sum(normalize_name(name) in keys for name in names)
        return 0


class _InProcessParser:
    """A parser for an archive from `build_bounded_archive`."""

    def __init__(self, archive: BoundedArchive) -> None:
        with _translate_parser_errors():
            self._workbook = fastexcel.read_excel(archive.content)
        self._pass_count = 3 if archive.has_convertible_cells else 2
        self.sheet_names = self._workbook.sheet_names

    def load_sheet(self, name: str) -> SheetFrames:
        """Parse the sheet `name`."""
        frames = []
        with _translate_parser_errors():
            for sheet in islice(
                iter_typed_sheets(self._workbook, self.sheet_names.index(name)), self._pass_count
            ):
                is_visible = sheet.visible == "visible"
                frames.append(sheet.to_polars() if sheet.width else pl.DataFrame())
                del sheet  # Free its cells before the next pass.
        if len(frames) == 2:  # Only numeric cells were read as floats, so the boolean pass adds nothing.
            frames.append(pl.DataFrame([numbers != 0 for numbers in frames[1]]))
        return SheetFrames(name, is_visible, *frames)


class _SubprocessParser:
    """A client of the `workbook_process` script."""

    def __init__(self, process: subprocess.Popen[bytes], limit_bytes: int) -> None:
        assert process.stdin
        assert process.stdout
        self._requests, self._replies, self._limit_bytes = process.stdin, process.stdout, limit_bytes
        self.sheet_names: list[str] = self._read_reply("It")

    def load_sheet(self, name: str) -> SheetFrames:
        """Parse the sheet `name`."""
        self._requests.write(b"%d\n" % self.sheet_names.index(name))
        self._requests.flush()
        frames = []
        for _ in range(3):
            is_visible, stream = self._read_reply(f"Sheet {name!r}")
            frames.append(pl.read_ipc_stream(stream) if stream else pl.DataFrame())
        return SheetFrames(name, is_visible, *frames)

    def _read_reply(self, subject: str) -> Any:
        """Return the next reply. Raise UnreadableSourceError if it is an error, or the process aborted."""
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise UnreadableSourceError(
                f"{subject} needs more memory than the limit of {self._limit_bytes:,} bytes. "
                "Delete any cells far from the table (Ctrl+End selects the last one), or save it as CSV."
            ) from None
        if isinstance(reply, str):
            raise _build_corruption_error(reply)
        return reply


_WorkbookParser = _InProcessParser | _SubprocessParser


class SheetTable(FrameTable):
    """One sheet of an xlsx or xls workbook, held in memory."""

    def __init__(self, sheet: SheetFrames, sheet_count: int, options: ReadOptions) -> None:
        first_rows = sheet.read_first_rows(options)
        headers, skipped_row_count = find_header(first_rows, options)
        text = sheet.text.slice(skipped_row_count)
        detector = NonRecordDetector(first_rows[:skipped_row_count], lambda: iter([text]))
        kinds = detector.classify_rows(text, set(), is_last=True)
        is_record = pl.repeat(True, text.height, eager=True).scatter(sorted(kinds), False)
        self._sheet_rows = is_record.arg_true() + skipped_row_count
        typed_frames = [frame[self._sheet_rows] for frame in (sheet.text, sheet.numbers, sheet.booleans)]
        columns = [_build_typed_column(*typed_columns) for typed_columns in zip(*typed_frames, strict=True)]
        frame = pl.DataFrame(dict(zip(build_column_names(headers), columns, strict=True)))
        metadata = {
            "format": "Excel",
            "sheet": sheet.name,
            "header": describe_header(options, skipped_row_count),
        }
        if sheet_count > 1:
            metadata["sheets"] = str(sheet_count)
        super().__init__(frame, metadata)
        self.headers = headers
        if _has_decimal_comma_text(frame, *typed_frames[1:]):
            self.default_decimal_separator = None
        self.skipped_rows = {skipped_row_count + index + 1: kind for index, kind in kinds.items()}

    def format_row_location(self, row_index: int) -> str:
        return f"row {self._sheet_rows[row_index] + 1:,} of sheet {self.metadata['sheet']!r}"


def read_workbook(path: Path, options: ReadOptions, expected_columns: Collection[str]) -> SheetTable:
    """Read the sheet that `options.sheet` names, or otherwise the one that has `expected_columns`.

    Raises:
        UnreadableSourceError: If the workbook is invalid or too large, or the sheet is absent or ambiguous.
    """
    _check_decompressed_size(path)
    with _start_parser(path) as parser:
        if options.sheet is None:
            sheet = _find_sheet(parser, options, expected_columns)
        else:
            sheet = parser.load_sheet(_resolve_sheet_name(options.sheet, parser.sheet_names))
    return SheetTable(sheet, len(parser.sheet_names), options)


def iter_sheets(path: Path) -> Iterator[SheetFrames]:
    """Yield every sheet, including hidden sheets. Raise UnreadableSourceError as `read_workbook` does."""
    _check_decompressed_size(path)
    with _start_parser(path) as parser:
        yield from map(parser.load_sheet, parser.sheet_names)


def list_non_empty_sheets(path: Path) -> list[str]:
    """Return the names of the sheets that have any cell, including hidden sheets."""
    return [sheet.name for sheet in iter_sheets(path) if sheet.text.width]


@contextmanager
def _start_parser(path: Path) -> Iterator[_WorkbookParser]:
    """Yield an in-process parser if its memory is bounded, or else one in a memory-limited subprocess."""
    limit_bytes = _PARSER_BASE_BYTES + get_max_decompressed_bytes(path.stat().st_size)
    if archive := build_bounded_archive(path.read_bytes(), limit_bytes):
        yield _InProcessParser(archive)
        return
    with subprocess.Popen(
        [sys.executable, "-P", _PARSER_SCRIPT, path, str(limit_bytes)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield _SubprocessParser(process, limit_bytes)
        finally:
            process.kill()


@contextmanager
def _translate_parser_errors() -> Iterator[None]:
    """Raise UnreadableSourceError for an error or a panic of the parser in the block."""
    try:
        yield
    except BaseException as error:
        # Each Rust extension defines its own PanicException, and fastexcel does not export its class.
        if isinstance(error, fastexcel.FastExcelError) or type(error).__name__ == "PanicException":
            raise _build_corruption_error(str(error).partition("\n")[0]) from None
        raise


def _build_corruption_error(reason: str) -> UnreadableSourceError:
    """Return the error for a file that the parser rejects with `reason`."""
    return UnreadableSourceError(f"It is not a workbook, or is corrupt or encrypted ({reason}).")


def _check_decompressed_size(path: Path) -> None:
    """Raise UnreadableSourceError if `path` is a zip archive that exceeds the decompression limit."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        decompressed_bytes = sum(member.file_size for member in archive.infolist())
        if decompressed_bytes > (limit := get_max_decompressed_bytes(path.stat().st_size)):
            raise UnreadableSourceError(f"It decompresses to more than the limit of {limit:,} bytes.")


def _find_sheet(
    parser: _WorkbookParser, options: ReadOptions, expected_columns: Collection[str]
) -> SheetFrames:
    """Return the first visible, non-empty sheet if it has `expected_columns`, or else the only one that does.

    If none has them all, return the one with the most, so that the caller can name the absent columns.
    """
    best_sheet, best_count, matching_names = None, -1, []
    for sheet in map(parser.load_sheet, parser.sheet_names):
        if not sheet.is_visible or not sheet.text.width:
            continue
        if (count := sheet.count_columns(expected_columns, options)) == len(expected_columns):
            if best_sheet is None:
                return sheet
            matching_names.append(sheet.name)
        if count > best_count:
            best_sheet, best_count = sheet, count
    if best_sheet is None:
        raise UnreadableSourceError("It is empty.")
    if len(matching_names) > 1:
        raise UnreadableSourceError(
            f"The sheets {format_list(matching_names)} have the columns. Set `sheet`."
        )
    return best_sheet


def _resolve_sheet_name(requested_sheet: str, names: list[str]) -> str:
    """Return the item of `names` that `requested_sheet`, a name or a one-based number, refers to."""
    choices = {str(number): name for number, name in enumerate(names, start=1)}
    choices |= {name.casefold(): name for name in names}
    if (sheet_name := choices.get(requested_sheet.casefold())) is None:
        raise UnreadableSourceError(
            f"There is no sheet {requested_sheet!r}. {format_suggestion(requested_sheet, names)}"
        )
    return sheet_name


def _has_decimal_comma_text(frame: pl.DataFrame, numbers: pl.DataFrame, booleans: pl.DataFrame) -> bool:
    """Return whether the text cells use a decimal comma, so that the text `1.234` may be 1234."""
    positions = [position for position, dtype in enumerate(frame.dtypes) if dtype == pl.String]
    comma_columns = [
        series
        for series in map(frame.to_series, positions)
        if re.search(r"\d,\d", " ".join(filter(None, series.head(HEADER_SEARCH_ROWS).to_list())))
    ]
    if not comma_columns:
        return False
    # A fraction in a numeric cell of a text column has been formatted with a point.
    return infer_separator_from_frame(pl.DataFrame(comma_columns)) == "," and not any(
        (numbers.to_series(position).filter(booleans.to_series(position).is_not_null()) % 1 != 0).any()
        for position in positions
    )


def _build_typed_column(text: pl.Series, numbers: pl.Series, booleans: pl.Series) -> pl.Series:
    """Combine three reads of a column into one numeric, boolean, temporal or text series."""
    if not (non_null_count := text.count()):
        return text
    is_number = booleans.is_not_null()
    # Digits sort before "false", so a numeric column skips the comparisons.
    if booleans.count() and str(text.max()) >= "false":
        is_number &= (text != "true") & (text != "false")
    if (number_count := is_number.sum()) == non_null_count:
        values = numbers.drop_nulls().to_numpy()
        is_integer = (np.abs(values) < 2**53).all() and (np.floor(values) == values).all()
        return numbers.cast(pl.Int64) if is_integer else numbers
    if booleans.count() == non_null_count and not number_count:
        return booleans
    if re.match(_DATETIME_PATTERN, text.drop_nulls()[0]) and text.str.contains(_DATETIME_PATTERN).all():
        datetimes = text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False)
        if datetimes.count() == non_null_count:
            if (datetimes.dt.date() == _TIME_ONLY_DATE).all():
                return datetimes.dt.time()
            return datetimes.dt.date() if (datetimes.dt.time() == time()).all() else datetimes
    if not number_count:
        return text
    return numbers.cast(pl.String).str.strip_suffix(".0").zip_with(is_number, text)
