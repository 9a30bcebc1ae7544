"""Encode, bulk-write, read and digest the content rows of a version, identically on every database."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeAlias

import msgspec
import numpy as np
from sqlalchemy import Boolean, Column, Connection, Double, Select, String, Table, bindparam, select

from rulewood.utils.bulk_insert import insert_rows
from rulewood_store.database.column_types import (
    CONTENT_TABLE_OPTIONS,
    SPECIAL_NUMBERS_COLUMN,
    build_content_columns,
)
from rulewood_store.database.tables import metadata
from rulewood_store.serialization import text

RowsByTable: TypeAlias = dict[Table, list[tuple[Any, ...]]]
"""The format that mappings use: for each table, tuples of its declared key and value columns."""

ValuesByColumn: TypeAlias = dict[str, Sequence[Any]]
"""One table's encoded values by column name, as they are stored and digested."""

DIGEST_FORMATS = PLAIN_DIGEST_FORMAT, FLOW_DIGEST_FORMAT = 1, 2
"""The values of `digest_form`. Each adds tables to the one before. A version has the lowest possible."""

_content_tables: list[Table] = []


def content_table(
    name: str, keys: list[str], *value_columns: Column[Any], digest_format: int = PLAIN_DIGEST_FORMAT
) -> Table:
    """Declare a table whose rows are written, read and digested with their version.

    Args:
        name: The SQL table name.
        keys: The names of the integer columns that follow `version_id` in the primary key.
        *value_columns: The remaining columns.
        digest_format: The first of `DIGEST_FORMATS` that covers the table.

    Returns:
        The table, for use as a key of `RowsByTable`.
    """
    _content_tables.append(
        table := Table(name, metadata, *build_content_columns(keys, *value_columns), **CONTENT_TABLE_OPTIONS)
    )
    table.info["digest_format"] = digest_format
    return table


def select_digest_format(tables: Iterable[Table]) -> int:
    """Return the lowest of `DIGEST_FORMATS` that covers all of `tables`."""
    return max((int(table.info["digest_format"]) for table in tables), default=PLAIN_DIGEST_FORMAT)


def find_content_table(name: str) -> Table | None:
    """Return the content table called `name`, or None."""
    return next((table for table in _content_tables if table.name == name), None)


def to_columns(rows: RowsByTable) -> dict[Table, ValuesByColumn]:
    """Encode rows as columns for storage, omitting empty tables."""
    return {table: _encode_table(table, table_rows) for table, table_rows in rows.items() if table_rows}


def to_rows(content: Mapping[Table, ValuesByColumn]) -> RowsByTable:
    """Decode stored columns as rows. Every content table is present, with an empty list if it has no rows."""
    return {
        table: _decode_table(table, content[table]) if table in content else [] for table in _content_tables
    }


def write_content(connection: Connection, version_id: int, content: Mapping[Table, ValuesByColumn]) -> None:
    """Bulk-insert a version's content tables."""
    for table, columns in content.items():
        insert_rows(connection, table, ["version_id", *columns], zip(repeat(version_id), *columns.values()))


def read_content(connection: Connection, version_id: int, digest_format: int) -> dict[Table, ValuesByColumn]:
    """Read a version's rows from every table of `digest_format`, so the digest detects an inserted row."""
    content: dict[Table, ValuesByColumn] = {}
    for table in _content_tables:
        if table.info["digest_format"] > digest_format:
            continue
        with connection.execute(_build_select_query(table), {"version_id": version_id}) as result:
            names, rows = result.keys(), result.cursor.fetchall()
        if rows:
            content[table] = {name: [row[index] for row in rows] for index, name in enumerate(names)}
    return content


@cache
def _build_select_query(table: Table) -> Select[Any]:
    """Build the query for one version's rows of `table`, in primary key order."""
    version_id, *columns = table.columns
    return select(*columns).where(version_id == bindparam("version_id")).order_by(*table.primary_key)


def compute_digest(content: Mapping[Table, ValuesByColumn]) -> str:
    """Compute the SHA-256 of each `[table, column, values]` as MessagePack, sorted by table and column name.

    All-NULL columns and empty tables are skipped, so adding either to the schema changes no digest.
    """
    digest = hashlib.sha256(b"rulewood 1")
    for table in sorted(content, key=lambda table: table.name):
        for name, values in sorted(content[table].items()):
            if all(value is None for value in values):
                continue
            if isinstance(table.c[name].type, Boolean):  # Only PostgreSQL distinguishes true from 1.
                values = [int(value) if isinstance(value, bool) else value for value in values]
            digest.update(msgspec.msgpack.encode([str(table.name), str(name), values], enc_hook=repr))
    return digest.hexdigest()


def _iter_declared_columns(table: Table) -> Iterable[Column[Any]]:
    """Iterate over the key and value columns that were passed to `content_table`."""
    return (column for column in table.columns if column.name not in ("version_id", SPECIAL_NUMBERS_COLUMN))


def _encode_table(table: Table, rows: list[tuple[Any, ...]]) -> ValuesByColumn:
    """Convert rows to columns, escaping text and moving special floats to `SPECIAL_NUMBERS_COLUMN`."""
    # Sort by primary key, because the digest is verified against rows that are read in that order.
    rows = sorted(rows, key=itemgetter(*range(len(table.primary_key) - 1)))
    columns: ValuesByColumn = {}
    special_numbers: dict[int, dict[str, str]] = {}
    for column_index, column in enumerate(_iter_declared_columns(table)):
        values = [row[column_index] for row in rows]
        if isinstance(column.type, String):
            if not all(map(text.is_storable, filter(None, values))):
                values = [value and text.escape_text(value) for value in values]
            python_type: type = str
        else:
            python_type = column.type.python_type
        values = [None if value is None else python_type(value) for value in values]
        if isinstance(column.type, Double):
            for row_index in _find_special_numbers(values):
                special_numbers.setdefault(row_index, {})[column.name] = repr(values[row_index])
                values[row_index] = 0.0 if values[row_index] == 0 else None
        columns[column.name] = values
    if special_numbers:
        columns[SPECIAL_NUMBERS_COLUMN] = [
            json.dumps(special_numbers[row_index]) if row_index in special_numbers else None
            for row_index in range(len(rows))
        ]
    return columns


def _find_special_numbers(values: list[float | None]) -> list[int]:
    """Return the indexes of the infinities, NaNs and negative zeros in `values`."""
    numbers = np.array([1.0 if value is None else value for value in values])
    indexes: list[int] = np.flatnonzero(~np.isfinite(numbers) | (numbers == 0) & np.signbit(numbers)).tolist()
    return indexes


def _decode_table(table: Table, stored_columns: ValuesByColumn) -> list[tuple[Any, ...]]:
    """Convert stored columns to rows, reversing `_encode_table`."""
    columns: dict[str, list[Any]] = {}
    for column in _iter_declared_columns(table):
        values = list(stored_columns[column.name])
        if isinstance(column.type, Boolean):
            values = [None if value is None else bool(value) for value in values]
        elif isinstance(column.type, String):
            values = [
                text.unescape_text(value) if value and text.ESCAPE_CHARACTER in value else value
                for value in values
            ]
        columns[column.name] = values
    for row_index, special_json in enumerate(stored_columns.get(SPECIAL_NUMBERS_COLUMN, ())):
        if special_json:
            for name, number in json.loads(special_json).items():
                columns[name][row_index] = float(number)
    return list(zip(*columns.values(), strict=True))
