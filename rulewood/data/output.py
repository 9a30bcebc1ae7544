"""Atomic, batched writing of tables to files and SQL databases."""

import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import polars as pl
from polars.io.plugins import register_io_source

from rulewood.data.sources import format_source, get_format_suffix, is_url
from rulewood.data.spool import Spool
from rulewood.data.writers.delimited import DelimitedStyle, write_delimited
from rulewood.errors import DataError, OptionError
from rulewood.utils.config_files import validate_not_config_file

_DEFAULT_STYLE = DelimitedStyle()
_SQLITE_SIGNATURE = b"SQLite format 3\0"


class Output:
    """An output destination: a file, whose suffix determines its format, or a table in a SQL database.

    The constructor validates its arguments, so that an invalid destination fails before any work is done.

    Args:
        target: A file path or a SQL URL.
        table: The table name. Required for a SQL URL, and invalid for a file.
        replace_table: Whether to replace the SQL table if it exists. Only a table that Rulewood wrote can be
            replaced.
        is_private: Whether a new file gets mode 0600. An existing file keeps its mode.

    Raises:
        OptionError: If `table` or `replace_table` is invalid for `target`.
        DataError: If the file suffix is unsupported.
    """

    def __init__(
        self,
        target: str | os.PathLike[str],
        table: str | None = None,
        replace_table: bool = False,
        *,
        is_private: bool = False,
    ) -> None:
        self.target, self.table, self.replace_table = os.fspath(target), table, replace_table
        self._is_private = is_private
        self.path = None if is_url(target) else Path(target)
        self.is_text = self.path is not None and get_format_suffix(self.path) in (".csv", ".tsv")
        if self.path is None:
            if not table:
                raise OptionError("A SQL URL as `output` needs `output_table`.")
            if table.rpartition(".")[2].casefold().startswith("rulewood_"):
                raise OptionError(
                    f"`output_table` cannot be {table!r}: tables named rulewood_… belong to the store."
                )
        elif table or replace_table:
            raise OptionError("`output_table` and `replace_table=True` apply only if `output` is a SQL URL.")
        elif not self.is_text and self.path.suffix.lower() not in (".parquet", ".xlsx"):
            raise DataError(
                f"Cannot write {self}: the name must end in .csv, .tsv, .csv.gz, .tsv.gz, .parquet or .xlsx."
            )

    def __str__(self) -> str:
        return (
            format_source(self.target) if self.path else f"table {self.table} of {format_source(self.target)}"
        )

    def write(self, frames: Iterable[pl.DataFrame], style: DelimitedStyle = _DEFAULT_STYLE) -> int:
        """Write `frames` atomically.

        Args:
            frames: At least one frame, all with the same columns.
            style: The delimiter, decimal separator and headers, for the formats that have them.

        Returns:
            The number of rows written.

        Raises:
            DataError: If the destination cannot be written.
        """
        if self.path is None:
            from rulewood.data.writers.sql import write_sql
            from rulewood.utils.database import parse_url
            from rulewood.utils.private_files import create_private_sqlite_file

            if self._is_private:
                create_private_sqlite_file(parse_url(self.target))
            return write_sql(frames, self.target, self.table or "", self.replace_table)
        with open_atomic_writer(self.path, self._is_private) as file:
            if self.is_text:
                style = style._replace(delimiter="\t") if get_format_suffix(self.path) == ".tsv" else style
                return write_delimited(frames, file, style, is_gzipped=self.path.suffix.lower() == ".gz")
            if self.path.suffix.lower() == ".xlsx":
                from rulewood.data.writers.workbook import write_workbook

                return write_workbook(frames, file, style.headers)
            # Polars consumes batches on its own thread, so run the caller's generator to completion first.
            spool = Spool(frames)
            register_io_source(lambda *_: iter(spool), schema=spool.schema).sink_parquet(file)
            return spool.row_count


@contextmanager
def open_atomic_writer(path: Path, is_private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path`, keeping its permissions, if the block succeeds.

    With `is_private`, a new file gets mode 0600.

    Raises:
        DataError: If `path` is read-only or not a regular file, or if writing fails.
        OptionError: If `path` is a configuration file, a SQLite database or its journal.
    """
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".rulewood-{secrets.token_hex(4)}.part")
    try:
        previous_stat = target.stat() if target.exists() else None
        if previous_stat and not (stat.S_ISREG(previous_stat.st_mode) and os.access(target, os.W_OK)):
            raise DataError(f"Cannot write {path}: it is read-only, or is not a file.")
        validate_not_config_file(path)
        if _is_sqlite_file(target):
            raise OptionError(
                f"{path} belongs to a SQLite database, which may be an input or the store itself. "
                "Choose a different path."
            )
        mode = 0o600 if previous_stat or is_private else 0o666
        file = open(temporary, "x+b", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        try:
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if previous_stat:
                validate_not_config_file(path)  # The block may have registered more files.
                _copy_permissions(temporary, previous_stat)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, pl.exceptions.PolarsError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise DataError(f"Cannot write {path}: {cause}.") from None


def _is_sqlite_file(path: Path) -> bool:
    """Return whether `path` is a SQLite database, or is named like the journal of one."""
    database_path = Path(re.sub("-(journal|wal|shm)$", "", str(path)))
    if not (database_path.is_file() and os.access(database_path, os.R_OK)):
        return False
    with database_path.open("rb") as file:
        return file.read(len(_SQLITE_SIGNATURE)) == _SQLITE_SIGNATURE


def _copy_permissions(path: Path, previous_stat: os.stat_result) -> None:
    """Apply the mode of `previous_stat` to `path`, and its owner and group where that is permitted."""
    mode = stat.S_IMODE(previous_stat.st_mode)
    if hasattr(os, "chown"):
        try:
            os.chown(path, previous_stat.st_uid if os.geteuid() == 0 else -1, previous_stat.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # The group permissions were granted to a different group.
    path.chmod(mode)
