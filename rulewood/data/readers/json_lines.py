"""A reader for JSON Lines files and JSON arrays of records."""

import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator

import polars as pl

from rulewood.data.nested import RecordFlattener
from rulewood.data.readers.text_files import TextFile
from rulewood.data.spool import SpooledTable, build_series, compute_object_batch_size
from rulewood.data.table import validate_column_count
from rulewood.errors import UnreadableSourceError

_MAX_LINE_BYTES = 2**25
_ARRAY_SEPARATOR = re.compile(r"\s*([\[,])\s*")


class JsonLinesTable(SpooledTable):
    """A file with one JSON object per line, or one array of objects.

    An absent key is a missing value, and the members of a nested object are dotted columns.
    """

    def __init__(self, file: TextFile) -> None:
        self._rows_before_blanks, self._flattener = array("q"), RecordFlattener()
        self._is_array = next(file.iter_chunks()).lstrip().startswith(b"[")
        records = _iter_array_records(file) if self._is_array else self._iter_line_records(file)
        metadata = {"format": "JSON" if self._is_array else "JSON Lines", "encoding": file.encoding}
        super().__init__(self._iter_frames(records), metadata)
        if not self.columns:
            raise UnreadableSourceError("It is empty.")

    def format_row_location(self, row_index: int) -> str:
        if self._is_array:
            return f"record {row_index + 1:,}"
        return f"line {row_index + 1 + bisect_right(self._rows_before_blanks, row_index):,}"

    def _iter_line_records(self, file: TextFile) -> Iterator[dict[str, object]]:
        """Yield the record on each line, and store the positions of blank lines for error locations."""
        for line_number, line in enumerate(_iter_lines(file), start=1):
            if line.strip():
                yield _parse_record(line, line_number)
            else:
                self._rows_before_blanks.append(line_number - 1 - len(self._rows_before_blanks))

    def _list_redundant_columns(self) -> Iterable[str]:
        return self._flattener.list_parent_names()

    def _iter_frames(self, records: Iterable[dict[str, object]]) -> Iterator[pl.DataFrame]:
        """Yield `records` in flattened batches, with a column for each key seen so far."""
        keys: dict[str, object] = {}
        batch = []
        for row_index, record in enumerate(records):
            try:
                flat_record = (
                    self._flattener.flatten_record(record) if dict in map(type, record.values()) else record
                )
            except UnreadableSourceError as error:
                raise UnreadableSourceError(
                    f"{self.format_row_location(row_index).capitalize()}: {error}"
                ) from None
            batch.append(flat_record)
            keys |= flat_record
            validate_column_count(len(keys))
            if keys and len(batch) >= compute_object_batch_size(len(keys)):
                yield self._flattener.register_scalars(_build_frame(batch, keys))
                batch = []
        yield self._flattener.register_scalars(_build_frame(batch, keys))


def _iter_array_records(file: TextFile) -> Iterator[dict[str, object]]:
    """Yield the objects of a JSON array, decoding one at a time to bound memory."""
    decoder, text, record_count = json.JSONDecoder(), "", 0
    reason = "the array is not closed"
    for chunk in file.iter_chunks():
        text, offset = text + chunk.decode(), 0
        while (separator := _ARRAY_SEPARATOR.match(text, offset)) and separator[1] == (
            "," if record_count else "["
        ):
            try:
                record, offset = decoder.raw_decode(text, separator.end())
            except (ValueError, RecursionError) as error:  # The next chunk may complete the record.
                reason = getattr(error, "msg", "it is too long or too deeply nested")
                break
            record_count, reason = record_count + 1, "expected a comma or the end of the array"
            if not isinstance(record, dict):
                raise UnreadableSourceError(f"Item {record_count:,} of the array is not a JSON object.")
            yield record
        if len(text := text[offset:]) > _MAX_LINE_BYTES:
            break
    if "".join(text.split(maxsplit=2)) != ("]" if record_count else "[]"):
        raise UnreadableSourceError(f"Item {record_count + 1:,} of the array is not JSON ({reason}).")


def _iter_lines(file: TextFile) -> Iterator[bytes]:
    """Yield the lines of `file`. Raise UnreadableSourceError for one longer than `_MAX_LINE_BYTES`."""
    remainder = b""
    for chunk in file.iter_chunks():
        *lines, remainder = (remainder + chunk).split(b"\n")
        if len(remainder) > _MAX_LINE_BYTES:
            raise UnreadableSourceError(f"A line is longer than the limit of {_MAX_LINE_BYTES:,} bytes.")
        yield from lines
    yield remainder


def _parse_record(line: bytes, line_number: int) -> dict[str, object]:
    """Parse `line` as a JSON object, or raise an UnreadableSourceError that gives `line_number`."""
    try:
        record = json.loads(
            line.decode()
        )  # Unlike stricter parsers, json accepts the NaN that Python writes.
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it is too long or too deeply nested")
        raise UnreadableSourceError(
            f"Line {line_number:,} is not JSON ({reason}). "
            "The file must hold one object on each line, or one array of objects."
        ) from None
    if not isinstance(record, dict):
        raise UnreadableSourceError(
            f"Line {line_number:,} is not a JSON object. Each line must hold one row."
        )
    return record


def _build_frame(records: list[dict[str, object]], keys: dict[str, object]) -> pl.DataFrame:
    """Build a frame from `records`, with one column for each of `keys`."""
    try:
        return pl.DataFrame({key: build_series(key, [record.get(key) for record in records]) for key in keys})
    except UnicodeEncodeError as error:
        raise UnreadableSourceError(f"The text {error.object[:60]!r} has an unpaired surrogate.") from None
