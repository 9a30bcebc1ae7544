"""Format detection, and opening of any data source as a `Table`."""

import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

import polars as pl

from rulewood.data.nested import flatten_frame
from rulewood.data.readers.pandas_frames import from_pandas, is_pandas
from rulewood.data.table import FrameTable, ReadOptions, Table
from rulewood.errors import DataError, OptionError, SkippedRowsWarning, UnreadableSourceError

if TYPE_CHECKING:
    import pandas as pd

DataSource: TypeAlias = Union[str, "os.PathLike[str]", pl.DataFrame, pl.LazyFrame, "pd.DataFrame"]

_URL = re.compile(r"\s*[\w+:]{2,}:/+")
_FORMATS = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".json": "JSON Lines",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".arff": "ARFF",
    ".xlsx": "a workbook",
    ".xlsm": "a workbook",
    ".xls": "a workbook",
    ".sas7bdat": "SAS",
    ".xpt": "SAS",
    ".sav": "SPSS",
    ".zsav": "SPSS",
    ".dta": "Stata",
}
_STATISTICAL_FORMATS = ("SAS", "SPSS", "Stata")
_OPTIONS_BY_FORMAT = {
    "CSV": {"no_header", "header_row", "encoding", "delimiter"},
    "JSON Lines": {"encoding"},
    "ARFF": {"encoding"},
    "a workbook": {"no_header", "header_row", "sheet"},
    "a SQL URL": {"table", "query"},
    **{format_name: {"encoding"} for format_name in _STATISTICAL_FORMATS},
}
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a zip archive. Name it .xlsx, or extract it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Name it .xls",
    b"PAR1\x15": "a Parquet file. Name it .parquet",
    b"<stata_dta>": "a Stata file. Name it .dta",
    b"$FL2@": "an SPSS file. Name it .sav",
    b"$FL3@": "an SPSS file. Name it .zsav",
    b"HEADER RECORD***": "a SAS transport file. Name it .xpt",
    bytes(12) + b"\xc2\xea\x81\x60": "a SAS file. Name it .sas7bdat",
    b"SQLite format 3\0": "a SQLite database. Specify it as sqlite:///PATH, with `table` or `query`",
}


@contextmanager
def open_table(
    source: DataSource,
    options: ReadOptions,
    required_columns: Collection[str] | None = None,
    expected_columns: Collection[str] = (),
) -> Iterator[Table]:
    """Open a data source as a table for the duration of the block.

    Args:
        source: A file or directory path, a SQL URL, or a pandas or Polars frame.
        options: The read options.
        required_columns: The only columns that the caller reads, or None for all. Others may be omitted.
        expected_columns: Columns that the source must have, which identify the sheet of a workbook.
            The default is `required_columns`.

    Warns:
        SkippedRowsWarning: After the block, for the `Table.skipped_rows` that the caller has not cleared.

    Raises:
        DataError: If reading fails, on opening or inside the block. The message names the source.
        OptionError: If an option is invalid or does not apply to the source's format.
    """
    with wrap_read_errors(source):
        table = _create_table(source, options, required_columns, expected_columns or required_columns or ())
        table.decimal_separator = options.decimal
        yield table
    for message in table.describe_skipped_rows():
        warnings.warn(f"{format_source(source)}: {message}", SkippedRowsWarning, stacklevel=3)


@contextmanager
def wrap_read_errors(source: DataSource) -> Iterator[None]:
    """Convert read errors raised in the block to a DataError that names `source`."""
    name = format_source(source)
    try:
        yield
    except UnreadableSourceError as error:
        raise DataError(f"Cannot read {name}. {error}") from None
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror or error}.") from None
    except pl.exceptions.PolarsError as error:
        raise DataError(f"Cannot read {name}: {str(error).splitlines()[0]}") from None


def is_url(source: object) -> bool:
    """Return whether `source` is a string or path that starts with a URL scheme."""
    return isinstance(source, str | os.PathLike) and bool(_URL.match(os.fspath(source)))


def format_source(source: DataSource) -> str:
    """Return the name of `source` for messages, with any password redacted."""
    if not isinstance(source, str | os.PathLike):
        return "the frame"
    if not is_url(source):
        return os.fspath(source)
    from rulewood.utils.database import parse_url, redact_url

    return redact_url(parse_url(os.fspath(source)))


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _create_table(
    source: DataSource,
    options: ReadOptions,
    required_columns: Collection[str] | None,
    expected_columns: Collection[str],
) -> Table:
    """Create the table for a frame, a SQL URL or a path."""
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        _validate_format_options("a frame", options)
        frame = source.collect() if isinstance(source, pl.LazyFrame) else source
        return FrameTable(flatten_frame(frame), {"format": "Polars"})
    if is_pandas(source):
        _validate_format_options("a frame", options)
        return from_pandas(source, required_columns)
    if not isinstance(source, str | os.PathLike):
        raise DataError(
            f"Expected a path, a SQL URL, or a pandas or Polars frame, not {type(source).__name__}."
        )
    if is_url(source):
        from rulewood.data.readers.sql import read_sql

        _validate_format_options("a SQL URL", options)
        return read_sql(os.fspath(source), options)
    return _create_file_table(Path(source), options, expected_columns)


def _create_file_table(path: Path, options: ReadOptions, expected_columns: Collection[str]) -> Table:
    """Detect the format of `path` and create its table."""
    format_name = detect_format(path)
    _validate_format_options(format_name, options)
    # Each format's library loads only when it is needed.
    if format_name == "Parquet":
        from rulewood.data.readers.parquet import ParquetTable

        return ParquetTable(path)
    if format_name == "a workbook":
        from rulewood.data.readers.workbook import read_workbook

        return read_workbook(path, options, expected_columns)
    if format_name in _STATISTICAL_FORMATS:
        from rulewood.data.readers.statistical import read_statistical_file

        return read_statistical_file(path, format_name, options.encoding)
    from rulewood.data.readers.text_files import TextFile

    file = TextFile(path, options.encoding)
    if format_name == "ARFF":
        from rulewood.data.readers.arff import read_arff

        return read_arff(file)
    if format_name == "JSON Lines":
        from rulewood.data.readers.json_lines import JsonLinesTable

        return JsonLinesTable(file)
    from rulewood.data.readers.delimited import DelimitedTable

    return DelimitedTable(file, options, expected_columns)


def detect_format(path: Path) -> str:
    """Return the format of `path`: a value of `_FORMATS`, or "CSV" for any other suffix.

    Raises:
        UnreadableSourceError: If the file is empty, is not a regular file, or does not match its suffix.
    """
    if path.is_dir():
        return "Parquet"
    if path.exists() and not path.is_file():
        raise UnreadableSourceError(
            "It is a pipe or a device, which can be read only once. Save it as a file."
        )
    with path.open("rb") as file:
        prefix = file.read(16)
    if not prefix:
        raise UnreadableSourceError("It is empty.")
    format_name, is_gzipped = _FORMATS.get(get_format_suffix(path), "CSV"), path.suffix.lower() == ".gz"
    if format_name in ("Parquet", "a workbook", *_STATISTICAL_FORMATS):
        if is_gzipped:
            raise UnreadableSourceError("Only text formats can be gzipped. Decompress it first.")
    elif prefix.startswith(b"\x1f\x8b") and not is_gzipped:
        raise UnreadableSourceError("It is gzipped. Add .gz to its name.")
    elif binary_format := next(
        (
            description
            for signature, description in _BINARY_SIGNATURES.items()
            if prefix.startswith(signature)
        ),
        None,
    ):
        raise UnreadableSourceError(f"It is not text, but {binary_format}.")
    return format_name


def _validate_format_options(format_name: str, options: ReadOptions) -> None:
    """Raise OptionError if an option is set that does not apply to `format_name`."""
    for name, value in vars(options).items():
        supported_formats = (
            [other for other, names in _OPTIONS_BY_FORMAT.items() if name in names] if value else []
        )
        if supported_formats and format_name not in supported_formats:
            raise OptionError(
                f"`{name}` does not apply to {format_name}, only to {', '.join(supported_formats)}."
            )
