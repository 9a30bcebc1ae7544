"""Checks that prevent an output table from replacing a table that its rows are read from."""

import re
from collections.abc import Iterator

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from rulewood.data.output import Output
from rulewood.data.readers.sql import open_connection
from rulewood.data.table import ReadOptions
from rulewood.data.writers.table_marker import read_marker
from rulewood.errors import DataError, OptionError
from rulewood.utils import database


def validate_table_replacement(
    output: Output, url: str, read_options: ReadOptions, has_every_row: bool
) -> None:
    """Raise OptionError if replacing the table of `output` would lose data of the source at `url`.

    Tables are identified by their markers. The writer rejects a table that has none.

    Args:
        output: A SQL output.
        url: The URL of the source, which must exist.
        read_options: The source's table or query.
        has_every_row: Whether `output` gets every row and column of the source. If so, it may replace the
            source table itself, unless that has a key or an index.
    """
    output_url, output_table = database.parse_url(output.target), output.table or ""
    if (file := database.get_sqlite_path(output_url)) and not file.exists():  # Connecting would create it.
        return
    try:
        with open_connection(output_url) as connection:
            if not (marker := read_marker(connection, output_table)):
                return
        with open_connection(database.parse_url(url)) as connection:
            inspector, name = sa.inspect(connection), output_table.rpartition(".")[2]
            if read_options.table and read_marker(connection, read_options.table) == marker:
                loses_data = not has_every_row or _has_key_or_index(inspector, read_options.table)
            else:
                schemas = inspector.get_schema_names()
                loses_data = any(
                    read_marker(connection, f"{schema}.{name}") == marker for schema in schemas
                ) and any(
                    _mentions_name(statement, name)
                    for statement in _iter_source_statements(inspector, schemas, read_options)
                )
    except SQLAlchemyError as error:
        raise DataError(
            f"Cannot determine whether the input reads {output}: {database.get_driver_message(error)}."
        ) from None
    if loses_data:
        raise OptionError(
            f"Writing {output} would replace an input table. Choose a different `output_table`."
        )


def _has_key_or_index(inspector: sa.Inspector, name: str) -> bool:
    """Return whether the table `name`, which may be schema-qualified, has a key or an index."""
    schema, _, table_name = name.rpartition(".")
    return bool(
        inspector.get_pk_constraint(table_name, schema or None)["constrained_columns"]
        or inspector.get_foreign_keys(table_name, schema or None)
        or inspector.get_indexes(table_name, schema or None)
    )


def _iter_source_statements(
    inspector: sa.Inspector, schemas: list[str], read_options: ReadOptions
) -> Iterator[str]:
    """Yield the source query, and the definition of each view that the source may read, transitively."""
    views = {(schema, name) for schema in schemas for name in inspector.get_view_names(schema)}
    stack = [read_options.query or read_options.table or ""]
    yield read_options.query or ""
    while stack:
        text = stack.pop()
        for schema, name in [view for view in views if _mentions_name(text, view[1])]:
            views.remove((schema, name))
            stack.append(inspector.get_view_definition(name, schema))
            yield stack[-1]


def _mentions_name(statement: str, name: str) -> bool:
    """Return whether `statement` has `name` as a word. A column of that name also matches, which is safe."""
    text, word = (re.sub("[\"'`]+", " ", sql_text).casefold() for sql_text in (statement, name))
    return bool(re.search(rf"(?<!\w){re.escape(word.strip())}(?!\w)", text))
