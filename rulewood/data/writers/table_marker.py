"""The marker of an output table. Only a table that has one may be replaced.

It is the table's comment or, on SQLite, the name of a trigger that never fires, so it is dropped with the
table. It holds a hash of the table's name, which invalidates it in a renamed table or a copy, and a random
token, which identifies the table through any URL.
"""

import hashlib
import secrets

import sqlalchemy as sa

from rulewood.errors import DataError

_MARKER_QUERIES = {
    "sqlite": "SELECT name FROM sqlite_master WHERE type = 'trigger' AND tbl_name = :name COLLATE NOCASE",
    # A table that is attached as a partition holds rows of its parent.
    "postgresql": "SELECT obj_description(oid, 'pg_class') FROM pg_class "
    "WHERE oid = to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:name))) "
    "AND oid NOT IN (SELECT inhrelid FROM pg_inherits)",
    "mysql": "SELECT table_comment FROM information_schema.tables "
    "WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name",
}


def write_marker(connection: sa.Connection, schema: str | None, table_name: str, final_name: str) -> None:
    """Mark the table `table_name`, whose name is or will be `final_name`, as an output table."""
    quote = connection.dialect.identifier_preparer.initial_quote
    quoted_table = ".".join(
        quote + part.replace(quote, 2 * quote) + quote for part in (schema, table_name) if part
    )
    marker = _build_marker_prefix(final_name) + secrets.token_hex(8)
    statements = {
        "sqlite": f"CREATE TRIGGER {marker} AFTER UPDATE OF {marker} ON {quoted_table} BEGIN SELECT 1; END",
        "postgresql": f"COMMENT ON TABLE {quoted_table} IS '{marker}'",
        "mysql": f"ALTER TABLE {quoted_table} COMMENT = '{marker}'",
    }
    connection.exec_driver_sql(statements[connection.dialect.name], execution_options={"no_parameters": True})


def read_marker(connection: sa.Connection, name: str) -> str | None:
    """Return the marker of the table `name`, which may be schema-qualified, or None if it has none."""
    schema, _, table_name = name.rpartition(".")
    texts: sa.ScalarResult[str | None] = connection.scalars(
        sa.text(_MARKER_QUERIES[connection.dialect.name]), {"schema": schema or None, "name": table_name}
    )
    prefix = _build_marker_prefix(name)
    return next((text for text in texts.all() if text and text.startswith(prefix)), None)


def validate_target_table(connection: sa.Connection, name: str, replace: bool) -> bool:
    """Check that the table `name`, which may be schema-qualified, can be written. Return whether it exists.

    Raises:
        DataError: If it exists, and either has no marker or `replace` is false.
    """
    schema, _, table_name = name.rpartition(".")
    if not sa.inspect(connection).has_table(table_name, schema or None):
        return False
    if not read_marker(connection, name):
        raise DataError(
            f"There is already a table or view {name!r}, which is not marked as written by Rulewood and "
            "cannot be replaced. Choose a different `output_table`, or drop it yourself."
        )
    if not replace:
        raise DataError(f"There is already a table {name!r}. To replace it, set `replace_table=True`.")
    return True


def _build_marker_prefix(name: str) -> str:
    """Return the part of a marker that the unqualified table name determines."""
    return f"rulewood_output_{hashlib.sha256(name.rpartition('.')[2].lower().encode()).hexdigest()[:16]}_"
