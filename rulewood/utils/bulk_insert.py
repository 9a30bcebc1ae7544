"""Bulk insertion through the database driver, avoiding SQLAlchemy's per-row overhead."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from sqlalchemy import Connection, Table
from sqlalchemy.exc import DBAPIError

_MAX_SQLITE_PARAMETERS = 999  # The lowest limit of any SQLite release.


def insert_rows(
    connection: Connection, table: Table, columns: Sequence[str], rows: Iterable[tuple[Any, ...]]
) -> None:
    """Insert `rows`, whose values are in the order of `columns`, with COPY on psycopg or else executemany."""
    target = _format_target(connection, table, columns)
    if connection.dialect.driver == "psycopg":
        # SQLAlchemy doubles each % for a statement with parameters, and COPY has none.
        _copy_rows(connection, f"COPY {target.replace('%%', '%')} FROM STDIN", rows)
    elif row_list := list(rows):
        placeholders = ["?" if connection.dialect.name == "sqlite" else "%s"] * len(columns)
        connection.exec_driver_sql(f"INSERT INTO {target} VALUES ({', '.join(placeholders)})", row_list)


def insert_row_groups(
    connection: Connection, table: Table, columns: Sequence[str], rows: Sequence[tuple[Any, ...]]
) -> None:
    """Insert as `insert_rows` does, but on SQLite with many rows in each statement.

    The driver releases the GIL for each statement, which costs a thread switch in a busy process. `table`
    must have no conflict clause, and the caller must roll back after an error.
    """
    if connection.dialect.name != "sqlite":
        insert_rows(connection, table, columns, rows)
        return
    # OR FAIL needs no statement journal.
    prefix = f"INSERT OR FAIL INTO {_format_target(connection, table, columns)} VALUES "
    placeholders, group_size = f"({', '.join('?' * len(columns))})", _MAX_SQLITE_PARAMETERS // len(columns)
    remainder = len(rows) % group_size
    grouped_count = len(rows) - remainder
    for row_count, start, end in (group_size, 0, grouped_count), (remainder, grouped_count, len(rows)):
        if start < end:
            groups = [
                tuple(chain.from_iterable(rows[index : index + row_count]))
                for index in range(start, end, row_count)
            ]
            connection.exec_driver_sql(prefix + ", ".join([placeholders] * row_count), groups)


def _format_target(connection: Connection, table: Table, columns: Sequence[str]) -> str:
    """Format the quoted table name and column list of an INSERT or COPY statement."""
    preparer = connection.dialect.identifier_preparer
    return f"{preparer.format_table(table)} ({', '.join(map(preparer.quote, columns))})"


def _copy_rows(connection: Connection, statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
    """Stream `rows` to a psycopg COPY `statement`, and wrap driver errors in SQLAlchemy's DBAPIError."""
    driver_error_type = connection.dialect.loaded_dbapi.Error
    try:
        with connection.connection.cursor().copy(statement) as copy:
            for row in rows:
                copy.write_row(row)
    except driver_error_type as error:
        raise DBAPIError.instance(statement, None, error, driver_error_type) from None
