"""A streaming reader for CSV and TSV files."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import clevercsv
import numpy as np
import polars as pl

from rulewood.core.column_names import normalize_name
from rulewood.data.readers.downcast import downcast_batches
from rulewood.data.readers.non_records import NonRecordDetector
from rulewood.data.readers.text_files import TextFile
from rulewood.data.table import (
    DELIMITERS,
    HEADER_SEARCH_ROWS,
    MAX_CELL_LENGTH,
    ReadOptions,
    Table,
    describe_header,
    find_header,
    validate_column_count,
)
from rulewood.errors import OptionError, UnreadableSourceError

_DELIMITER_SAMPLE_BYTES = 6000
_MAX_ROW_BYTES = 2**25
_MIN_LAST_CHUNK_BYTES = 2048  # Keeps a footer in one chunk with the rows above it.
_QUOTE = ord('"')


class _ParsedChunk(NamedTuple):
    """The rows of a chunk, including those that are not records."""

    frame: pl.DataFrame
    lines: Sequence[int]
    """The line number of each row."""
    ragged_rows: dict[int, int]
    """The field count of each row that has too few or too many, by row index."""
    empty_lines: Set[int]
    """The line numbers of the rows that have no delimiter and no value."""
    is_last: bool


class DelimitedTable(Table):
    """A delimited text file. Its delimiter and header row are detected unless the options specify them."""

    def __init__(self, file: TextFile, options: ReadOptions, expected_columns: Collection[str] = ()) -> None:
        self._file = file
        self._delimiter = (
            _parse_delimiter(options.delimiter)
            if options.delimiter
            else _detect_delimiter(next(file.iter_chunks()), expected_columns)
        )
        chunks = self._iter_complete_chunks()
        prefix = next(chunks, b"")
        if prefix.count(b"\n") < HEADER_SEARCH_ROWS:
            prefix += next(chunks, b"")
        first_rows = list(
            islice(
                self._iter_raw_rows(prefix, strict=False), max(options.header_row or 0, HEADER_SEARCH_ROWS)
            )
        )
        if self._delimiter == " ":
            first_rows = [(line, list(filter(None, row))) for line, row in first_rows]
        validate_column_count(max((len(row) for _, row in first_rows), default=0))
        headers, skipped_row_count = find_header([row for _, row in first_rows], options)
        self._header_rows = [row for _, row in first_rows[:skipped_row_count]]
        self._expected_rows = (
            prefix.count(b"\n") * file.estimated_size_bytes // len(prefix) - skipped_row_count
        )
        self._lines_skipped = first_rows[skipped_row_count - 1][0] if skipped_row_count else 0
        self._bytes_skipped = _count_line_bytes(prefix, self._lines_skipped)
        # Data rows may omit the empty fields that trailing delimiters add to the header.
        self._min_field_count = max(
            (position for position, header in enumerate(headers, 1) if header.strip()), default=len(headers)
        )
        self.default_decimal_separator = "." if self._delimiter == "," else None
        metadata = {
            "format": "CSV",
            "encoding": file.encoding,
            "delimiter": {character: name for name, character in DELIMITERS.items()}.get(
                self._delimiter, self._delimiter
            ),
            "header": describe_header(options, skipped_row_count),
        }
        super().__init__(headers, metadata)

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        return self._iter_record_frames(set())

    def read_all(self, text_columns: Set[str] = frozenset()) -> pl.DataFrame:
        decimal = self.decimal_separator or self.default_decimal_separator
        return downcast_batches(
            self._iter_record_frames, set(self.columns) - text_columns, decimal, self._expected_rows
        )

    def format_row_location(self, row_index: int) -> str:
        remaining = row_index
        for chunk, kinds in self._iter_classified_chunks(set()):
            if remaining < (record_count := chunk.frame.height - len(kinds)):
                lines = (line for index, line in enumerate(chunk.lines) if index not in kinds)
                return f"row {row_index + 1:,} (line {next(islice(lines, remaining, None)):,})"
            remaining -= record_count
        return super().format_row_location(row_index)

    def _iter_record_frames(self, float_columns: set[str]) -> Iterator[pl.DataFrame]:
        """Yield the records of each chunk, and add the other rows to `skipped_rows`.

        See `_read_regular_chunk` for `float_columns`.
        """
        for chunk, kinds in self._iter_classified_chunks(float_columns):
            for index, kind in kinds.items():
                if (line := chunk.lines[index]) not in chunk.empty_lines:
                    self.skipped_rows[line] = kind
            frame = chunk.frame
            yield (
                frame.filter(pl.repeat(True, frame.height, eager=True).scatter(sorted(kinds), False))
                if kinds
                else frame
            )

    def _iter_classified_chunks(
        self, float_columns: set[str]
    ) -> Iterator[tuple[_ParsedChunk, dict[int, str]]]:
        """Yield each chunk with the kinds of its non-record rows. Raise an error for a ragged record."""
        detector = NonRecordDetector(
            self._header_rows, lambda: (chunk.frame for chunk in self._iter_parsed_chunks(set()))
        )
        for chunk in self._iter_parsed_chunks(float_columns):
            kinds = detector.classify_rows(chunk.frame, chunk.ragged_rows.keys(), chunk.is_last)
            for index, field_count in chunk.ragged_rows.items():
                if index not in kinds:
                    raise UnreadableSourceError(
                        f"Line {chunk.lines[index]:,} has {field_count:,} cell{'s' * (field_count != 1)}, "
                        f"and the table has {len(self.columns):,} columns. Correct that line or, if the "
                        "layout was misdetected, set `delimiter` or `header_row`."
                    )
            yield chunk, kinds

    def _iter_parsed_chunks(self, float_columns: set[str]) -> Iterator[_ParsedChunk]:
        """Parse each chunk after the header, with Polars if it is regular."""
        lines_before = self._lines_skipped
        for chunk, is_last in self._iter_data_chunks():
            frame = self._read_regular_chunk(chunk, float_columns)
            line_count = _count_line_breaks(chunk) if frame is None or _QUOTE in chunk else frame.height
            if frame is None:
                yield self._read_irregular_chunk(chunk, lines_before, is_last)
            elif line_count == frame.height:
                lines = range(lines_before + 1, lines_before + line_count + 1)
                yield _ParsedChunk(frame, lines, {}, frozenset(), is_last)
            else:
                yield _ParsedChunk(frame, _find_row_lines(chunk, lines_before), {}, frozenset(), is_last)
            lines_before += line_count

    def _read_regular_chunk(self, chunk: bytes, float_columns: set[str]) -> pl.DataFrame | None:
        """Parse `chunk` with `float_columns` as Float64 and the rest as String. Return None if irregular.

        If Polars fails to parse it, clear `float_columns` in place and retry with all columns as String.
        """
        schema = {name: pl.Float64 if name in float_columns else pl.String for name in self.columns}
        if (
            len(schema) < 2
            or not chunk
            or chunk.isspace()
            or not _has_standard_quoting(chunk, self._delimiter)
        ):
            return None
        try:
            frame = pl.read_csv(chunk, has_header=False, separator=self._delimiter, schema=schema)
        except pl.exceptions.PolarsError:
            if not float_columns:
                return None
            float_columns.clear()
            return self._read_regular_chunk(chunk, float_columns)
        return frame if self._is_well_formed(frame, chunk) else None

    def _read_irregular_chunk(self, chunk: bytes, lines_before: int, is_last: bool) -> _ParsedChunk:
        """Parse `chunk` with the csv module, as Polars pads short rows and reports no line numbers."""
        column_count = len(self.columns)
        rows, lines = list[list[str | None]](), list[int]()
        ragged_rows, empty_lines = dict[int, int](), set[int]()
        for line, fields in self._iter_raw_rows(chunk if column_count > 1 else chunk.rstrip(), lines_before):
            if self._delimiter == " " and len(fields) != column_count:  # Aligned columns have runs of spaces.
                fields = list(filter(None, fields))
            if column_count > 1 and not any(map(str.strip, fields)):
                if len(fields) < 2:
                    if lines and lines[-1] in empty_lines:
                        continue
                    empty_lines.add(line)
                fields = []
            elif (column_count > 1 and len(fields) < self._min_field_count) or any(
                map(str.strip, fields[column_count:])
            ):
                ragged_rows[len(rows)] = len(fields)
            rows.append(
                [field or None for field in fields[:column_count]] + [None] * (column_count - len(fields))
            )
            lines.append(line)
        frame = pl.DataFrame(rows, schema=dict.fromkeys(self.columns, pl.String), orient="row")
        return _ParsedChunk(frame, lines, ragged_rows, empty_lines, is_last)

    def _is_well_formed(self, frame: pl.DataFrame, chunk: bytes) -> bool:
        """Return whether no row is short or blank, and no field exceeds `MAX_CELL_LENGTH`."""
        if any(
            chunk.find(b"\n", offset, offset + MAX_CELL_LENGTH // 2) < 0
            for offset in range(0, len(chunk), MAX_CELL_LENGTH // 2)
        ):
            max_lengths = frame.select(pl.exclude(pl.Float64).cast(pl.String).str.len_chars().max())
            if any((max_length.item() or 0) > MAX_CELL_LENGTH for max_length in max_lengths):
                return False
        if not (is_last_empty := _is_empty(frame.to_series(-1))).any():
            return True
        possibly_short_rows = frame.filter(is_last_empty)
        if pl.select(pl.all_horizontal(map(_is_empty, possibly_short_rows)).any()).item():
            return False
        raw = np.frombuffer(chunk, np.uint8)
        delimiters = raw == ord(self._delimiter)
        if _QUOTE in chunk:
            delimiters &= ~np.logical_xor.accumulate(raw == _QUOTE)
        return int(np.count_nonzero(delimiters)) == frame.height * (frame.width - 1)

    def _iter_raw_rows(
        self, chunk: bytes, lines_before: int = 0, strict: bool = True
    ) -> Iterator[tuple[int, list[str]]]:
        """Parse `chunk` with the csv module, and yield the last line number and the fields of each row."""
        lines = _iter_lines(_strip_quote_padding(chunk, self._delimiter))
        reader = csv.reader(lines, delimiter=self._delimiter, strict=strict)
        row_start_line = lines_before + 1
        try:
            for fields in reader:
                yield lines_before + reader.line_num, fields
                row_start_line = lines_before + reader.line_num + 1
        except csv.Error:
            raise UnreadableSourceError(
                f"Line {row_start_line:,} has a stray or unclosed quote, "
                f"or a cell of over {MAX_CELL_LENGTH:,} characters."
            ) from None

    def _iter_data_chunks(self) -> Iterator[tuple[bytes, bool]]:
        """Yield each chunk of complete rows after the header, with whether it is the last."""
        bytes_to_skip, pending = self._bytes_skipped, b""
        for chunk in self._iter_complete_chunks():
            chunk, bytes_to_skip = chunk[bytes_to_skip:], max(bytes_to_skip - len(chunk), 0)
            if pending and len(chunk) >= _MIN_LAST_CHUNK_BYTES:
                yield pending, False
                pending = b""
            pending += chunk
        yield pending, True

    def _iter_complete_chunks(self) -> Iterator[bytes]:
        """Yield the file in chunks that end at a row boundary."""
        remainder = b""
        for chunk in self._file.iter_chunks():
            if b"\n" not in chunk and b"\n" not in remainder:  # Classic Mac OS ends lines with CR.
                chunk = chunk.replace(b"\r", b"\n")
            if _QUOTE in chunk or _QUOTE in remainder or b"\n" not in chunk:
                remainder, chunk = b"", remainder + chunk
            end = self._find_last_row_end(chunk) if _QUOTE in chunk else chunk.rfind(b"\n") + 1
            if end and end == len(chunk) and not remainder:
                yield chunk
            elif end:
                yield b"".join([remainder, memoryview(chunk)[:end]])
            if len(remainder := chunk[end:]) > _MAX_ROW_BYTES:
                raise UnreadableSourceError(f"A row is longer than the limit of {_MAX_ROW_BYTES:,} bytes.")
        if remainder:
            yield remainder if remainder.endswith(b"\n") else remainder + b"\n"

    def _find_last_row_end(self, data: bytes) -> int:
        """Return the offset after the last line break in `data` that is outside quotes."""
        end = last_line_end = data.rfind(b"\n") + 1
        quote_count = data.count(b'"', 0, end)
        while quote_count % 2 and last_line_end - end < 4 * MAX_CELL_LENGTH:
            previous_end = data.rfind(b"\n", 0, end - 1) + 1
            quote_count, end = quote_count - data.count(b'"', previous_end, end), previous_end
        if end and _has_standard_quoting(data[:end], self._delimiter):
            return end
        # Quote parity is unreliable here, so parse the rows. The last may be truncated, so exclude it.
        end_lines = [0, 0]
        with suppress(UnreadableSourceError):  # `_parse_chunk` raises it again, with the correct line number.
            end_lines += (line for line, _ in self._iter_raw_rows(data[:last_line_end], strict=False))
            return _count_line_bytes(data, end_lines[-2])
        return last_line_end


def _parse_delimiter(delimiter: str) -> str:
    """Convert the `delimiter` option, a character or a name such as "tab", to one ASCII character."""
    delimiters_by_name = DELIMITERS | {"\\t": "\t"}
    character = delimiters_by_name.get(delimiter, delimiter)
    if len(character.encode()) != 1 or character in '"\r\n':
        raise OptionError(f"`delimiter` must be one ASCII character, 'tab' or 'space', not {delimiter!r}.")
    return character


def _detect_delimiter(prefix: bytes, expected_columns: Collection[str]) -> str:
    """Detect the delimiter from the first bytes of a file with CleverCSV. A single column gets a comma."""
    lines = prefix[:_DELIMITER_SAMPLE_BYTES].decode(errors="ignore").replace("\0", "").splitlines()
    # Spaces also pad fields and separate words, so they are not a candidate in a list of names, or if most
    # lines have another delimiter.
    candidates = [character for character in DELIMITERS.values() if character != " "]
    is_single_column = bool(lines) and normalize_name(lines[0]) in map(normalize_name, expected_columns)
    delimited_line_count = sum(any(map(line.__contains__, candidates)) for line in lines)
    if not is_single_column and 2 * delimited_line_count < sum(map(bool, lines)):
        candidates.append(" ")
    dialect = clevercsv.Detector().detect("\n".join(lines[: max(len(lines) - 1, 2)]), candidates)
    return (dialect and dialect.delimiter) or ","


def _strip_quote_padding(chunk: bytes, delimiter: str) -> bytes:
    """Remove the spaces and tabs around each quoted field, which the csv module does not accept."""
    padding = [character.encode() for character in " \t\xa0" if character != delimiter]
    if not any(b'"' + character in chunk or character + b'"' in chunk for character in padding):
        return chunk
    parts = {b"delimiter": re.escape(delimiter.encode()), b"padding": b"|".join(padding)}
    pattern = (
        rb'(?<![^\r\n%(delimiter)b])(?:%(padding)b)*+("(?:[^"]++|"")*+")'
        rb"(?:%(padding)b)*+(?![^\r\n%(delimiter)b])"
    )
    return re.sub(pattern % parts, rb"\1", chunk)


def _count_line_breaks(chunk: bytes) -> int:
    """Return the number of line feeds in `chunk`."""
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))


def _find_row_lines(chunk: bytes, lines_before: int) -> list[int]:
    """Return the last line number of each row of `chunk`, which has standard quoting."""
    raw = np.frombuffer(chunk, np.uint8)
    quotes_before = np.searchsorted(np.flatnonzero(raw == _QUOTE), np.flatnonzero(raw == ord("\n")))
    return list((np.flatnonzero(quotes_before % 2 == 0) + lines_before + 1).tolist())


def _iter_lines(data: bytes) -> Iterator[str]:
    """Iterate over the lines of UTF-8 `data`, keeping their line endings."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _count_line_bytes(data: bytes, line_count: int) -> int:
    """Return the size in bytes of the first `line_count` lines of `data`."""
    return sum(len(line.encode()) for line in islice(_iter_lines(data), line_count))


def _has_standard_quoting(chunk: bytes, delimiter: str) -> bool:
    """Return whether every quote opens or closes a field, or is doubled. The quote in `5" disk` is not."""
    if _QUOTE not in chunk:
        return True
    raw = np.frombuffer(chunk, np.uint8)
    quote_offsets = np.flatnonzero(raw == _QUOTE)
    is_boundary_byte = np.isin(np.arange(256), list(f'{delimiter}"\r\n'.encode()))
    adjacent_bytes = np.concatenate([raw[quote_offsets[::2] - 1], raw[quote_offsets[1::2] + 1]])
    return len(quote_offsets) % 2 == 0 and bool(is_boundary_byte[adjacent_bytes].all())


def _is_empty(series: pl.Series) -> pl.Series:
    """Return whether each value is null or an empty string."""
    return (
        series.is_null()
        if series.dtype == pl.Float64
        else pl.select(pl.lit(series).eq("").fill_null(True)).to_series()
    )
