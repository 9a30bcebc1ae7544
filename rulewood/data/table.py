"""The `Table` interface of all data sources, the read options and header detection."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import polars as pl

from rulewood.core.column_names import ColumnResolver
from rulewood.core.schema import Feature
from rulewood.errors import CellError, FieldError, UnreadableSourceError, format_list
from rulewood.options import PositiveInt, option
from rulewood.utils.array_types import IntArray

DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
MAX_COLUMNS = 20_000
MAX_CELL_LENGTH = 131_072
HEADER_SEARCH_ROWS = 100
_CELLS_PER_BATCH = 4_000_000
_MAX_REPORTED_RANGES = 20


def get_max_decompressed_bytes(compressed_bytes: int) -> int:
    """Return the decompression limit for an archive of `compressed_bytes`, which guards against zip bombs."""
    return max(250 * compressed_bytes, 500_000_000)


@dataclass(frozen=True)
class ReadOptions:
    """Reading DATA."""

    no_header: bool = option(False, "There is no header row. Columns are named column_1, column_2 and so on.")
    header_row: PositiveInt | None = option(None, "The number of the header row, counting from 1.")
    encoding: str | None = option(None, "The text encoding, such as gbk, big5 or cp1252.")
    delimiter: str | None = option(None, "The field delimiter: one character, 'tab' or 'space'.")
    decimal: Literal[".", ","] | None = option(None, "The decimal separator: a point or a comma.")
    sheet: str | None = option(None, "The workbook's sheet, by name or by number from 1.")
    table: str | None = option(None, "The table to read, if DATA is a SQL URL.")
    query: str | None = option(None, "The query to read, if DATA is a SQL URL.")


class Table(ColumnResolver, ABC):
    """A data source that can be read repeatedly in batches. Values keep the source's types."""

    declared_features: Mapping[str, Feature] = {}
    """The columns whose kind the source declares, which overrides type inference."""
    decimal_separator: str | None = None
    """The decimal separator, if the user specified one."""
    default_decimal_separator: str | None = "."
    """The decimal separator to assume for ambiguous values such as `1,234`, or None if there is no default.
    """

    def __init__(self, headers: Sequence[str], metadata: Mapping[str, str]) -> None:
        self.headers = list(headers)
        """The original header texts. They are empty strings if the source has no header."""
        super().__init__(build_column_names(headers))
        self.metadata = dict(metadata)
        """The detected properties of the source, such as its format and encoding."""
        self.skipped_rows: dict[int, str] = {}
        """The kind of each row that is not a record, by its one-based line or sheet row. Reading fills it."""

    @abstractmethod
    def iter_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the rows in source order, in at least one batch. Every batch has all of `columns`."""

    def iter_batches_with_structs(self) -> Iterator[tuple[pl.DataFrame, pl.DataFrame | None]]:
        """Yield each batch, with its rows as they are stored if that is in Parquet struct columns."""
        return ((batch, None) for batch in self.iter_batches())

    def read_all(self, text_columns: Set[str] = frozenset()) -> pl.DataFrame:
        """Read every row. Plain numeric text may be converted to floats, except in `text_columns`."""
        return pl.concat(self.iter_batches(), how="vertical_relaxed")

    def format_row_location(self, row_index: int) -> str:
        """Return the location of row `row_index` in the source, for error messages."""
        return f"row {row_index + 1:,}"

    def describe_skipped_rows(self) -> list[str]:
        """Return a warning that lists `skipped_rows` by kind, or an empty list if there are none."""
        if not self.skipped_rows:
            return []
        ranges_by_kind = dict[str, list[list[int]]]()
        for number, kind in sorted(self.skipped_rows.items()):
            ranges = ranges_by_kind.setdefault(kind, [])
            if ranges and ranges[-1][1] == number - 1:
                ranges[-1][1] = number
            else:
                ranges.append([number, number])
        unit, descriptions = "row" if "sheet" in self.metadata else "line", []
        for kind, ranges in ranges_by_kind.items():
            texts = [f"{first}" if first == last else f"{first}-{last}" for first, last in ranges]
            texts[_MAX_REPORTED_RANGES:] = ["…"] * (len(texts) > _MAX_REPORTED_RANGES)
            descriptions.append(f"{unit}{'s' * (ranges[0][0] != ranges[-1][1])} {', '.join(texts)} ({kind})")
        count = len(self.skipped_rows)
        subject = "1 row that is not a record" if count == 1 else f"{count:,} rows that are not records"
        return [f"Skipped {subject}: {'; '.join(descriptions)}."]

    @contextmanager
    def add_error_location(self, row_indexes: range | IntArray) -> Iterator[None]:
        """Convert a CellError raised in the block to a FieldError with the row's location in the source.

        Args:
            row_indexes: The table index of each row that the block processes.
        """
        try:
            yield
        except CellError as error:
            raise FieldError(
                error.format_with_location(self.format_row_location(int(row_indexes[error.row_index])))
            ) from None

    def _format_absent_columns(self, absent_names: list[str]) -> str:
        """Add hints about the detected encoding and header row to the error message."""
        message = super()._format_absent_columns(absent_names)
        header = " ".join(self.columns)
        if "encoding" in self.metadata and not (header + absent_names[0]).isascii():
            message += (
                f" As {self.metadata['encoding']}, the header reads {format_list(self.columns)};"
                " if that is garbled, set `encoding`."
            )
        if "delimiter" in self.metadata and (len(self.columns) == 1 or self.metadata["delimiter"] == "space"):
            message += f" The delimiter was taken to be a {self.metadata['delimiter']}; see `delimiter`."
        if "sheets" in self.metadata:
            sheet, sheet_count = self.metadata["sheet"], self.metadata["sheets"]
            message += f" Sheet {sheet!r} was read, of {sheet_count} sheets; see `sheet`."
        if self.metadata.get("header", "none") != "none":
            message += (
                f" The header was taken from {self.metadata['header']}; "
                "see `header_row` and `no_header=True`."
            )
        return message


class FrameTable(Table):
    """A table that is already in memory."""

    def __init__(
        self, frame: pl.DataFrame, metadata: Mapping[str, str], declared_features: Iterable[Feature] = ()
    ) -> None:
        super().__init__(frame.columns, metadata)
        new_names = dict(zip(frame.columns, self.columns, strict=True))
        self._frame = frame if self.headers == self.columns else frame.rename(new_names)
        self.declared_features = {new_names[feature.name]: feature for feature in declared_features}

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        batch_size = compute_batch_size(len(self.columns))
        return (
            self._frame.slice(start, batch_size) for start in range(0, max(self._frame.height, 1), batch_size)
        )

    def read_all(self, text_columns: Set[str] = frozenset()) -> pl.DataFrame:
        return self._frame


def compute_batch_size(column_count: int) -> int:
    """Return the number of rows per batch for a table with `column_count` columns."""
    return max(_CELLS_PER_BATCH // max(column_count, 1), 1)


def build_column_names(headers: Sequence[str]) -> list[str]:
    """Strip `headers`, and name each blank one `column_N`.

    Raises:
        UnreadableSourceError: If two names are equal, or there are more than `MAX_COLUMNS`.
    """
    validate_column_count(len(headers))
    names = [header.strip() or f"column_{position}" for position, header in enumerate(headers, start=1)]
    if len(set(names)) < len(names):
        duplicate_name = Counter(names).most_common(1)[0][0]
        positions = [position for position, name in enumerate(names, start=1) if name == duplicate_name]
        raise UnreadableSourceError(
            f"Columns {positions[0]} and {positions[1]} are both named {duplicate_name!r}. Rename one or, "
            "if that row is not the header, set `header_row` or `no_header=True`."
        )
    return names


def validate_column_count(column_count: int) -> None:
    """Raise UnreadableSourceError if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise UnreadableSourceError(f"There are {column_count:,} columns, and the limit is {MAX_COLUMNS:,}.")


def find_header(rows: Sequence[Sequence[str]], options: ReadOptions) -> tuple[list[str], int]:
    """Find the header among the first `rows` of a file or sheet.

    Preamble rows, such as a title or a date, are recognized by having far fewer non-empty cells than the
    table.

    Returns:
        The header texts, and the number of rows before the first data row.

    Raises:
        UnreadableSourceError: If the rows are empty, `options.header_row` is invalid, or no header is found.
    """
    non_empty_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(non_empty_counts):
        raise UnreadableSourceError("It is empty.")
    if options.header_row:
        if options.no_header or options.header_row > len(rows):
            reason = (
                "`no_header=True` is also set" if options.no_header else f"it must be at most {len(rows)}"
            )
            raise UnreadableSourceError(f"`header_row` cannot be {options.header_row}: {reason}.")
        return list(rows[options.header_row - 1]), options.header_row
    column_counts = Counter(
        column_index for row in rows for column_index, cell in enumerate(row) if cell.strip()
    )
    data_columns = {
        column_index
        for column_index, count in column_counts.items()
        if count > 0.5 * max(column_counts.values())
    }
    for index, row in enumerate(rows):
        # pandas writes an empty header for its index column.
        has_unnamed_index = (
            non_empty_counts[index] == len(data_columns) - 1
            and not row[0].strip()
            and len(row) > max(data_columns)
        )
        if index + 1 < len(rows) and row and row[0].strip().endswith((":", "：")):  # Such as "Exported:".
            continue
        if options.no_header:
            if non_empty_counts[index] >= min(len(data_columns), 2) and len(row) > max(data_columns):
                return [""] * len(row), index
        elif non_empty_counts[index] and (
            non_empty_counts[index] >= min(len(data_columns), max(3, 0.6 * len(data_columns)))
            or has_unnamed_index
        ):
            return list(row), index + 1
    raise UnreadableSourceError("No row looks like a header. Set `header_row` or `no_header=True`.")


def describe_header(options: ReadOptions, rows_before_data: int) -> str:
    """Return the header's location for `Table.metadata`: "none", or a row such as "row 1"."""
    return "none" if options.no_header else f"row {rows_before_data}"


def select_columns(frame: pl.DataFrame, names: Collection[str]) -> pl.DataFrame:
    """Select columns by literal name. `DataFrame.select` would treat some names as patterns."""
    return pl.DataFrame([frame.get_column(name) for name in names])
