"""A streaming reader for Parquet data."""

import re
from collections.abc import Iterator, Set
from itertools import chain
from pathlib import Path

import polars as pl

from rulewood.data.nested import flatten_frame, has_struct_columns
from rulewood.data.readers.parquet_footer import read_decoded_size
from rulewood.data.table import Table, compute_batch_size
from rulewood.errors import UnreadableSourceError

_MIN_SIZE_LIMIT_BYTES = 500_000_000
_MAX_COMPRESSION_RATIO = 2000
_MAX_INSPECTED_FILE_BYTES = 2**18  # Parsing a large footer in Python is slow.


class ParquetTable(Table):
    """A Parquet file, or a directory of Parquet files with the same schema."""

    def __init__(self, path: Path) -> None:
        self.files = _list_parquet_files(path.absolute()) if path.is_dir() else [path.absolute()]
        if path.is_dir():
            _check_schemas_match(self.files)
        self._scan = scan = scan_parquet_files(self.files)
        self._empty_frame = pl.DataFrame(schema=scan.collect_schema())
        self.stored_headers = tuple(self._empty_frame.columns)
        super().__init__(flatten_frame(self._empty_frame).columns, {"format": "Parquet"})
        self._file_bytes = sum(file.stat().st_size for file in self.files)
        if self._file_bytes <= _MAX_INSPECTED_FILE_BYTES:
            decoded_bytes = sum(map(read_decoded_size, self.files))
        else:
            decoded_bytes = 8 * len(self.columns) * scan.select(pl.len()).collect().item()
        validate_decoded_size(decoded_bytes, self._file_bytes)

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        return (batch for batch, _ in self.iter_batches_with_structs())

    def iter_batches_with_structs(self) -> Iterator[tuple[pl.DataFrame, pl.DataFrame | None]]:
        batch_size = compute_batch_size(len(self.columns))
        if self._file_bytes <= _MAX_INSPECTED_FILE_BYTES:  # Validate its size before any row is processed.
            batches = self._read_stored_frame().iter_slices(batch_size)
        else:
            batches = iter(self._scan.collect_batches(chunk_size=batch_size))
        decoded_bytes = 0.0
        for batch in chain([next(batches, self._empty_frame)], batches):
            decoded_bytes += batch.estimated_size()
            validate_decoded_size(decoded_bytes, self._file_bytes)
            yield self._convert_frame(batch), batch if has_struct_columns(batch) else None

    def read_all(self, text_columns: Set[str] = frozenset()) -> pl.DataFrame:
        return self._convert_frame(self._read_stored_frame())

    def _read_stored_frame(self) -> pl.DataFrame:
        """Read every row, with the files' own columns."""
        frame = self._scan.collect()
        validate_decoded_size(frame.estimated_size(), self._file_bytes)
        return frame

    def _convert_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Flatten the struct columns of `frame`, and name the result's columns as in `columns`."""
        frame = flatten_frame(frame).clone()
        frame.columns = self.columns
        return frame


def validate_decoded_size(decoded_bytes: float, file_bytes: int) -> None:
    """Raise UnreadableSourceError if `decoded_bytes` exceeds the limit for Parquet data of `file_bytes`.

    Check each frame as well as the footer: rows share the memory of a dictionary's strings until they are
    copied, and only the frame shows their total length.
    """
    if decoded_bytes > (limit := max(_MAX_COMPRESSION_RATIO * file_bytes, _MIN_SIZE_LIMIT_BYTES)):
        raise UnreadableSourceError(
            f"It decompresses to more than the limit of {limit:,} bytes. "
            "Write it without compression or dictionary encoding."
        )


def scan_parquet_files(files: list[Path]) -> pl.LazyFrame:
    """Scan `files` lazily, with glob expansion and Hive partitioning disabled."""
    return pl.scan_parquet(files, glob=False, hive_partitioning=False)


def _list_parquet_files(directory: Path) -> list[Path]:
    """List the Parquet files in `directory` in natural order, with part-2 before part-10.

    Skip names that start with a dot or an underscore, which writers use for metadata.
    """
    entries = sorted(entry for entry in directory.iterdir() if not entry.name.startswith((".", "_")))
    files = [entry for entry in entries if entry.suffix.lower() in (".parquet", ".pq") and not entry.is_dir()]
    for subdirectory in filter(Path.is_dir, entries):
        if any(subdirectory.rglob("*.parquet")):
            raise UnreadableSourceError(
                f"It has Parquet files in the subdirectory {subdirectory.name}. Put all in one directory."
            )
    if not files:
        raise UnreadableSourceError("It is a directory with no Parquet files. Specify a file in it.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


def _check_schemas_match(files: list[Path]) -> None:
    """Raise UnreadableSourceError unless all `files` have the same column names and dtypes."""
    first_name, expected = files[0].name, _read_schema(files[0])
    for file in files[1:]:
        actual = _read_schema(file)
        for name in (*expected, *actual):
            if name not in actual or name not in expected:
                file_with_column, file_without_column = (
                    (file.name, first_name) if name in actual else (first_name, file.name)
                )
                raise UnreadableSourceError(
                    f"{file_with_column} has a column {name!r}, and {file_without_column} does not."
                )
            if actual[name] != expected[name]:
                raise UnreadableSourceError(
                    f"Column {name!r} is {expected[name]} in {first_name}, but {actual[name]} in {file.name}."
                )


def _read_schema(file: Path) -> pl.Schema:
    """Read the schema of `file`, or raise an UnreadableSourceError that names it."""
    try:
        return scan_parquet_files([file]).collect_schema()
    except pl.exceptions.PolarsError as error:
        raise UnreadableSourceError(
            f"The directory has an invalid file, {file.name}: {str(error).splitlines()[0]}"
        ) from None
