"""An atomic writer for SQL tables."""

import secrets
from collections.abc import Iterable
from typing import Any

import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.exc import SQLAlchemyError

from rulewood.data.readers.sql import open_connection
from rulewood.data.spool import Spool, cast_to_text, compute_object_batch_size
from rulewood.data.writers.table_marker import validate_target_table, write_marker
from rulewood.errors import DataError
from rulewood.utils import database
from rulewood.utils.bulk_insert import insert_rows

_MAX_POSTGRES_NAME_BYTES = 63
_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql")


def write_sql(frames: Iterable[pl.DataFrame], url_text: str, name: str, replace: bool) -> int:
    """Write `frames` atomically to the table `name`, which may be schema-qualified, and return the row count.

    Raises:
        DataError: If the table exists and has no marker or `replace` is false, or
            the database reports an error.
    """
    url = database.parse_url(url_text)
    file = database.get_sqlite_path(url)
    schema, _, table_name = name.rpartition(".")
    try:
        if database.get_backend_name(url) == "sqlite" and not file and "uri" not in url.query:
            raise DataError("A SQLite URL as `output` must name a file, such as sqlite:///scores.db.")
        if not file or file.exists():  # Connecting would create it.
            with open_connection(url) as connection:
                validate_target_table(connection, name, replace)
        spool = Spool(frames)  # Spool first, so that no lock is held while the rows are computed.
        with open_connection(url) as connection:
            write_table = _write_staged if connection.dialect.name == "mysql" else _write_in_transaction
            write_table(connection, _define_table(table_name, schema or None, spool.schema), spool, replace)
    except (SQLAlchemyError, OSError) as error:
        raise DataError(
            f"Cannot write {name!r} to {database.redact_url(url)}: {database.get_driver_message(error)}."
        ) from None
    return spool.row_count


def _write_in_transaction(connection: sa.Connection, table: sa.Table, spool: Spool, replace: bool) -> None:
    """Create and populate `table` in one transaction, for SQLite and PostgreSQL."""
    if connection.dialect.name == "sqlite":
        # With foreign keys on, dropping a table deletes rows from those that refer to it.
        for statement in ("PRAGMA foreign_keys = OFF", "PRAGMA cache_spill = ON", "BEGIN IMMEDIATE"):
            connection.exec_driver_sql(statement)
    else:
        for name in (table.name, *spool.schema):
            if len(name.encode()) > _MAX_POSTGRES_NAME_BYTES:
                raise DataError(
                    f"PostgreSQL would truncate the name {name!r} to {_MAX_POSTGRES_NAME_BYTES} bytes."
                )
    if validate_target_table(connection, table.fullname, replace):
        table.drop(connection)
    _create_and_insert(connection, table, spool, table.name)
    connection.commit()


def _write_staged(connection: sa.Connection, table: sa.Table, spool: Spool, replace: bool) -> None:
    """Populate a staging table and rename it to `table`, for MySQL.

    MySQL cannot roll back CREATE or DROP, but it can rename several tables atomically.
    """
    staging_table, backup_table = (
        _define_table(f"rulewood_staging_{secrets.token_hex(4)}", table.schema, spool.schema)
        for _ in range(2)
    )
    quote_table = connection.dialect.identifier_preparer.format_table
    try:
        _create_and_insert(connection, staging_table, spool, table.name)
        connection.commit()
        exists = validate_target_table(connection, table.fullname, replace)
        backup_renames = [(table, backup_table)] if exists else []
        renames = ", ".join(
            f"{quote_table(source)} TO {quote_table(target)}"
            for source, target in [*backup_renames, (staging_table, table)]
        )
        connection.exec_driver_sql(f"RENAME TABLE {renames}")
    finally:
        connection.rollback()
        for temporary_table in (staging_table, backup_table):
            temporary_table.drop(connection, checkfirst=True)


def _create_and_insert(connection: sa.Connection, table: sa.Table, spool: Spool, final_name: str) -> None:
    """Create `table`, with the marker for `final_name`, and insert every row of `spool`."""
    table.create(connection)
    write_marker(connection, table.schema, table.name, final_name)
    for frame in spool:
        for batch in frame.iter_slices(compute_object_batch_size(frame.width)):
            column_values = (
                _convert_for_driver(*pair, connection.dialect)
                for pair in zip(batch, table.columns, strict=True)
            )
            insert_rows(
                connection, table, [column.name for column in table.columns], zip(*column_values, strict=True)
            )


def _convert_for_driver(series: pl.Series, column: sa.Column[Any], dialect: sa.Dialect) -> Iterable[object]:
    """Convert `series` to the Python values that the driver expects for `column`. NaN becomes NULL."""
    if series.dtype.is_float():
        return series.fill_nan(None).to_list()
    values = (cast_to_text(series) if column.type is _TEXT else series).to_list()
    bind_processor = column.type.dialect_impl(dialect).bind_processor(dialect)
    return map(bind_processor, values) if bind_processor else values


def _define_table(name: str, schema: str | None, dtypes: pl.Schema) -> sa.Table:
    """Define a SQLAlchemy table with a column for each of `dtypes`."""
    columns = [
        sa.Column(column_name, _get_sql_type(dtype), quote=True) for column_name, dtype in dtypes.items()
    ]
    return sa.Table(name, sa.MetaData(), *columns, schema=schema, quote=True, mysql_charset="utf8mb4")


def _get_sql_type(dtype: pl.DataType) -> sa.types.TypeEngine[Any]:
    """Return the SQL type for a Polars `dtype`, or text if there is no equivalent."""
    if dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128):
        return sa.BigInteger()
    if dtype.is_float():
        return sa.Double()
    if isinstance(dtype, pl.Decimal):
        return sa.Numeric(dtype.precision, dtype.scale)
    if isinstance(dtype, pl.Datetime):
        return sa.DateTime(timezone=bool(dtype.time_zone)).with_variant(mysql.DATETIME(fsp=6), "mysql")
    types_by_dtype: dict[object, sa.types.TypeEngine[Any]] = {
        pl.Boolean: sa.Boolean(),
        pl.Date: sa.Date(),
        pl.Binary: sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql"),
    }
    return types_by_dtype.get(dtype.base_type(), _TEXT)
