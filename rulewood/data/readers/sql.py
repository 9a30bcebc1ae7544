"""A reader for SQL tables and queries. The query runs once, in a read-only session."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl
from sqlalchemy import URL, Connection, inspect
from sqlalchemy.exc import SQLAlchemyError

from rulewood.data.spool import SpooledTable, build_series, compute_object_batch_size
from rulewood.data.table import ReadOptions, Table, build_column_names
from rulewood.errors import OptionError, UnreadableSourceError, format_suggestion
from rulewood.utils import database

_READ_ONLY_STATEMENTS = {
    "sqlite": "PRAGMA query_only = ON",
    "postgresql": "SET TRANSACTION READ ONLY",
    "mysql": "SET SESSION TRANSACTION READ ONLY",
}
# Other statements could lift the read-only setting. MySQL runs what is inside /*! */ and /*M! */.
_SELECT = re.compile(r"(?>\s|\(|--[^\n]*\n|/\*(?!M?!).*?\*/)*+(?:select|with|values|table)\b", re.I | re.S)
_QUERY_TIMEOUT_SECONDS = 86_400


def read_sql(url_text: str, options: ReadOptions) -> Table:
    """Run `options.query`, or select all of `options.table`, and spool the result to disk.

    Raises:
        OptionError: Unless exactly one of the two is set, or if the query is not a SELECT statement.
        UnreadableSourceError: If the SQLite file or the table is absent, or the database reports an error.
    """
    url = database.parse_url(url_text)
    if bool(options.table) == bool(options.query):
        raise OptionError("A SQL URL needs either `table` or `query`.")
    if options.query and not _SELECT.match(options.query):
        raise OptionError("`query` must be one SELECT statement.")
    if (file := database.get_sqlite_path(url)) and not file.is_file():
        raise UnreadableSourceError("There is no such file.")
    metadata = {"format": "SQL", "database": database.redact_url(url)}
    if database.get_backend_name(url) == "sqlite" and "uri" in url.query:
        url = url.update_query_dict({"mode": "ro"})
    try:
        with open_connection(url) as connection:
            connection.exec_driver_sql(_READ_ONLY_STATEMENTS[database.get_backend_name(url)])
            query = options.query or _build_select_all(connection, options.table or "")
            # The query text is not recorded, because it may contain personal data or a password.
            metadata["table"] = options.table or "a query"
            return SpooledTable(_iter_result_frames(connection, query), metadata)
    except SQLAlchemyError as error:
        raise UnreadableSourceError(f"The database says: {database.get_driver_message(error)}.") from None


@contextmanager
def open_connection(url: URL) -> Iterator[Connection]:
    """Open a connection for long-running statements, and dispose of its engine after the block."""
    if database.get_backend_name(url) == "mysql" and "read_timeout" not in url.query:
        url = url.update_query_dict({"read_timeout": str(_QUERY_TIMEOUT_SECONDS)})
    engine = database.open_engine(url)
    try:
        with engine.connect() as connection:
            yield connection
    finally:
        engine.dispose()


def _build_select_all(connection: Connection, table: str) -> str:
    """Build a quoted `SELECT *` for `table`, which may be schema-qualified, after checking that it exists."""
    inspector, parts = inspect(connection), [table]
    if not inspector.has_table(table):
        schema, _, name = table.partition(".")
        if schema not in inspector.get_schema_names() or not inspector.has_table(name, schema):
            table_names = inspector.get_table_names() + inspector.get_view_names()
            raise UnreadableSourceError(
                f"There is no table {table!r}. {format_suggestion(table, table_names)}"
            )
        parts = [schema, name]
    quote = connection.dialect.identifier_preparer.initial_quote
    return "SELECT * FROM " + ".".join(quote + part.replace(quote, 2 * quote) + quote for part in parts)


def _iter_result_frames(connection: Connection, query: str) -> Iterator[pl.DataFrame]:
    """Stream the result of `query` in batches. The first is empty, and supplies the column names."""
    execution_options = {"stream_results": True, "no_parameters": True}
    with connection.exec_driver_sql(query, execution_options=execution_options) as result:
        names = build_column_names(list(result.keys()))
        yield pl.DataFrame(schema=dict.fromkeys(names, pl.Null))
        for rows in result.partitions(compute_object_batch_size(len(names))):
            yield pl.DataFrame(list(map(build_series, names, zip(*rows, strict=True))))
