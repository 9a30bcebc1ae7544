"""Checks that prevent an output from overwriting the data that it is derived from."""

import csv
import gzip
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from rulewood.data.output import Output
from rulewood.data.passthrough import ColumnPassthrough
from rulewood.data.sources import DataSource, is_url
from rulewood.data.table import DELIMITERS, ReadOptions, Table
from rulewood.errors import OptionError

_ARROW_SCHEMA_KEY = "ARROW:schema"


def validate_not_input(path: str | os.PathLike[str], sources: Iterable[object]) -> None:
    """Raise OptionError if the file `path` is one of `sources`, or is or would be a partition of one."""
    target = Path(os.path.realpath(path))
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            continue
        if _is_same_file(target, source) or _is_partition(target, source):
            raise OptionError(f"{path} is an input or is inside one. Choose a different path.")


def validate_no_source_overwrite(output: Output, sources: Sequence[tuple[DataSource, ReadOptions]]) -> None:
    """Raise OptionError if writing `output` would modify one of `sources`.

    Call it after opening the sources, because connecting to an absent SQLite file would create it.
    """
    for source, read_options in sources:
        _validate_source(output, source, read_options, has_every_row=False)


def validate_no_data_loss(
    output: Output,
    source: DataSource,
    read_options: ReadOptions,
    table: Table,
    passthrough: ColumnPassthrough,
) -> None:
    """Raise OptionError if `output`, which gets every row of `table`, would destroy part of `source`.

    If `output` is the source file, this writes a temporary copy of `table` and compares the two.
    """
    if not (output.path and _is_same_file(output.path, source)):
        _validate_source(output, source, read_options, has_every_row=True)
    elif loss := _describe_loss(output.path, table, passthrough):
        raise OptionError(
            f"{output} is an input, and overwriting it would lose {loss}. Choose a different `output`."
        )


def _validate_source(
    output: Output, source: DataSource, read_options: ReadOptions, has_every_row: bool
) -> None:
    """Apply `validate_not_input` to a file output, or `validate_table_replacement` to a SQL output."""
    if output.path:
        validate_not_input(output.path, [source])
    elif output.replace_table and is_url(source):
        from rulewood.data.table_guard import validate_table_replacement  # SQLAlchemy is slow to import.

        validate_table_replacement(output, str(source), read_options, has_every_row)


def _is_same_file(path: Path, source: object) -> bool:
    """Return whether `source` is a path to the existing file or directory `path`."""
    try:
        return isinstance(source, str | os.PathLike) and Path(os.path.realpath(path)).samefile(source)
    except OSError:
        return False


def _is_partition(path: Path, directory: str | os.PathLike[str]) -> bool:
    """Return whether the real path `path` is, or would become, a Parquet file of `directory`."""
    suffixes = (".parquet", ".pq")
    for parent, _, names in os.walk(directory, followlinks=True):
        if path.suffix.lower() in suffixes and _is_same_file(path.parent, parent):
            return True
        if any(_is_same_file(path, Path(parent, name)) for name in names if name.lower().endswith(suffixes)):
            return True
    return False


def _describe_loss(path: Path, table: Table, passthrough: ColumnPassthrough) -> str | None:
    """Return what the file `path` holds that a copy written from its `table` lacks, or None if nothing."""
    if "sheet" in table.metadata:
        return "its formatting, and any formulas, title rows or other sheets"
    with TemporaryDirectory() as directory:
        copy_path = Path(directory, path.name)
        copy = Output(copy_path)
        copy.write(map(passthrough.convert_batch, table.iter_batches()), passthrough.style)
        if copy.is_text and (delimiter := table.metadata.get("delimiter")):
            return _describe_text_loss(path, copy_path, DELIMITERS.get(delimiter, delimiter))
        if table.metadata["format"] == "Parquet" and path.suffix.lower() == ".parquet":
            return _describe_parquet_loss(path, copy_path)
    return "its format"


def _describe_text_loss(path: Path, copy_path: Path, delimiter: str) -> str | None:
    """Return the first difference between the cells of two delimited files, or None if they are equal."""

    def iter_rows(file_path: Path) -> Iterator[list[str]]:
        open_file = gzip.open if file_path.suffix.lower() == ".gz" else open
        with open_file(file_path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from filter(any, csv.reader(file, delimiter=delimiter))

    try:
        for number, (row, copied_row) in enumerate(zip_longest(iter_rows(path), iter_rows(copy_path)), 1):
            if row != copied_row:
                return f"or change non-blank row {number:,}"
    except (UnicodeDecodeError, csv.Error, gzip.BadGzipFile):
        return "its encoding"
    return None


def _describe_parquet_loss(path: Path, copy_path: Path) -> str | None:
    """Return what the Parquet file `path` declares that its copy may not, or None if nothing."""
    metadata, schema = pl.read_parquet_metadata(path), pl.read_parquet_schema(path)
    if metadata.keys() - {_ARROW_SCHEMA_KEY}:
        return "its metadata, such as a pandas index"
    if list(schema) != list(pl.read_parquet_schema(copy_path)):
        return "its column names"
    # Polars converts some other types on reading, such as maps, UUIDs and timestamps in seconds.
    has_basic_types = all(
        dtype.is_numeric() or dtype in (pl.Boolean, pl.String, pl.Date) for dtype in schema.values()
    )
    return None if has_basic_types or metadata == pl.read_parquet_metadata(copy_path) else "its column types"
