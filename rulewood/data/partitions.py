"""Partitioning of Parquet data into row ranges that separate processes can read."""

import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import polars as pl

from rulewood.data.nested import flatten_frame
from rulewood.data.readers.parquet import ParquetTable, scan_parquet_files, validate_decoded_size
from rulewood.data.sources import DataSource, detect_format, format_source, is_url, wrap_read_errors
from rulewood.data.table import build_column_names, select_columns
from rulewood.errors import DataError

_MAX_PARTITION_ROWS = 1_000_000
_MAX_PARTITION_VALUES = 25_000_000


@dataclass(frozen=True)
class Partition:
    """A contiguous range of rows in one Parquet file."""

    path: Path
    file_row_offset: int
    """The index of its first row in the file."""
    table_row_offset: int
    """The index of its first row in the whole table."""
    row_count: int
    headers: tuple[str, ...]
    stored_headers: tuple[str, ...]
    """The file's own column names. `headers` has the members of a struct column instead."""

    def read(self) -> pl.DataFrame:
        """Read the rows, with the column names of `open_table`. Raise DataError if the file has changed."""
        with wrap_read_errors(self.path):
            frame = select_columns(flatten_frame(self.read_stored_frame()), self.headers)
        frame.columns = build_column_names(self.headers)
        return frame

    def read_stored_frame(self) -> pl.DataFrame:
        """Read the rows, with `stored_headers` as columns. Raise DataError if the file has changed."""
        with wrap_read_errors(self.path):
            frame = scan_parquet_files([self.path]).slice(self.file_row_offset, self.row_count).collect()
            frame = select_columns(frame, self.stored_headers)
            validate_decoded_size(frame.estimated_size(), self.path.stat().st_size)
        if frame.height != self.row_count:
            raise DataError(f"{self.path} changed while it was being read.")
        return frame


def list_partitions(path: DataSource) -> list[Partition]:
    """Split a Parquet file, or a directory of them, into partitions in row order.

    A table with no rows has one empty partition.

    Raises:
        DataError: If `path` is not Parquet or cannot be read.
    """
    with wrap_read_errors(path):
        if not isinstance(path, str | os.PathLike) or is_url(path) or detect_format(Path(path)) != "Parquet":
            raise DataError(
                f"`scheduler` reads a Parquet file or a directory of them, not {format_source(path)}."
            )
        table = ParquetTable(Path(path))
        max_rows = min(_MAX_PARTITION_ROWS, _MAX_PARTITION_VALUES // max(len(table.columns), 1))
        partitions, offset, headers = list[Partition](), 0, (tuple(table.headers), table.stored_headers)
        for file in table.files:
            row_count = scan_parquet_files([file]).select(pl.len()).collect().item()
            partition_count = -(-row_count // max_rows)
            boundaries = [
                row_count * index // max(partition_count, 1) for index in range(partition_count + 1)
            ]
            partitions += (
                Partition(file, start, offset + start, end - start, *headers)
                for start, end in pairwise(boundaries)
            )
            offset += row_count
    return partitions or [Partition(table.files[0], 0, 0, 0, *headers)]
