"""Reflects the customer table and queries it by key."""

import re
from collections.abc import Sequence
from decimal import Decimal
from time import monotonic
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import NoSuchTableError, SQLAlchemyError

from rulewood.errors import OptionError, format_suggestion
from rulewood.utils import database
from rulewood_service.errors import PreconditionError
from rulewood_service.feature_lookup.settings import URL_VARIABLE, CustomerSettings

RowsByKey = dict[str, list[dict[str, object]] | None]
"""The rows whose key equals each requested key exactly, or None if the database failed to compute them."""

_DATABASE_ROLE = database.DatabaseRole("customer database", OptionError)
_MAX_ROWS = 50_000
_MYSQL_ROW_ERRORS = frozenset({1242, 1292, 1365, 1366, 1367, 1411, 1690, 3140, 3141, 3156})
"""The numbers of MySQL's errors for an invalid cast, invalid arithmetic or a subquery with several rows."""
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,19}")
_SCALAR_TYPES = frozenset({float, int, str, bool, Decimal, type(None)})


def create_customer_engine(settings: CustomerSettings) -> sa.Engine:
    """Create an engine whose queries are read-only and have a statement timeout, without connecting.

    Raises:
        OptionError: If a required setting is missing or the URL is invalid.
    """
    if not (settings.url and settings.customer_table and settings.customer_key):
        raise OptionError(
            f"Lookup needs all of `customers` (or {URL_VARIABLE}), `customer_table` and `customer_key`."
        )
    url = database.parse_url(settings.url, _DATABASE_ROLE)
    if database.get_backend_name(url) == "sqlite":
        if not (path := database.get_sqlite_path(url)):
            raise OptionError("A SQLite URL in `customers` must name a file, as in sqlite:///customers.db.")
        url = url.set(database=path.as_uri(), query={"uri": "true", "mode": "ro"})
    engine = database.open_engine(url, _DATABASE_ROLE)
    timeout_ms = round(settings.customer_timeout * 1000)

    @sa.event.listens_for(engine, "connect")
    def configure_session(connection: Any, _: object) -> None:
        """Configure a new connection. PostgreSQL's settings are local to each transaction instead."""
        if engine.name == "postgresql":
            # Client-side binding lets one round trip carry the settings and the query.
            if engine.driver == "psycopg":
                connection.cursor_factory = engine.dialect.loaded_dbapi.ClientCursor
            return
        # In one long transaction, MySQL would keep returning stale rows.
        engine.dialect.set_isolation_level(connection, "AUTOCOMMIT")
        cursor = connection.cursor()
        if engine.name == "sqlite":
            cursor.execute(f"PRAGMA busy_timeout = {timeout_ms}")
        else:
            cursor.execute("SET SESSION TRANSACTION READ ONLY")
            cursor.execute(
                f"SET max_statement_time = {settings.customer_timeout}"
                if "MariaDB" in connection.get_server_info()
                else f"SET max_execution_time = {timeout_ms}"
            )

    if statements := _build_transaction_settings(engine.name, settings):
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(statements))
    return engine


def _build_transaction_settings(backend: str, settings: CustomerSettings) -> str:
    """Return the statements that start each transaction, and leave no session state behind a pooler."""
    if backend != "postgresql":
        return ""
    timeout_ms = round(settings.customer_timeout * 1000)
    return (
        f"SET TRANSACTION READ ONLY; SET LOCAL statement_timeout = {timeout_ms}; "
        f"{database.EXACT_FLOATS_STATEMENT}; "
    )


def _is_row_error(error: Exception) -> bool:
    """Return whether a row's values caused a driver's `error`, as when a view fails to cast one."""
    if sqlite_error := getattr(error, "sqlite_errorname", None):
        return bool(sqlite_error == "SQLITE_ERROR") and not str(error).startswith("no such")
    if error.args and isinstance(error.args[0], int):
        return error.args[0] in _MYSQL_ROW_ERRORS
    # The SQLSTATE classes of cardinality violations, data exceptions and errors that a function raised.
    return str(getattr(error, "sqlstate", "")).startswith(("21", "22", "P0"))


def check_customer_table(settings: CustomerSettings) -> None:
    """Run a test query, and raise OptionError unless the table can be read by key."""
    engine = create_customer_engine(settings)
    try:
        with engine.connect() as connection:
            CustomerTable(connection, settings).read_rows(connection.connection.cursor(), ["0"], [])
    except (SQLAlchemyError, engine.dialect.loaded_dbapi.Error) as error:
        redacted_url = database.redact_url(database.parse_url(str(settings.url)))
        raise OptionError(
            f"The customer database at {redacted_url} cannot be read: {database.get_driver_message(error)}."
        ) from None
    finally:
        engine.dispose()


class CustomerTable:
    """The reflected columns of the customer table, and the SQL that selects its rows by key."""

    def __init__(self, connection: sa.Connection, settings: CustomerSettings) -> None:
        name_parts, self.column_types = _reflect_table(connection, str(settings.customer_table))
        self.reflected_at = monotonic()
        key, backend = str(settings.customer_key), connection.engine.name
        if (key_type := self.column_types.get(key)) is None:
            raise OptionError(
                f"The customer table has no column {key!r}. {format_suggestion(key, self.column_types)}"
            )
        self._is_integer = isinstance(key_type, sa.Integer) or (
            isinstance(key_type, sa.Numeric) and key_type.scale == 0
        )
        if not (self._is_integer or isinstance(key_type, sa.String)) or isinstance(key_type, sa.Enum):
            raise OptionError(f"The key column {key!r} must have an integer or text type.")
        self._integer_range = range(-(2**63), 2**64 if backend == "mysql" else 2**63)
        self._transaction_settings = _build_transaction_settings(backend, settings)
        self._is_padded = backend == "postgresql" and isinstance(key_type, sa.CHAR)

        quote = connection.dialect.identifier_preparer.quote_identifier
        # Qualify each name, or SQLite would treat the name of a dropped column as a string literal.
        self._quoted_columns = {name: f"c.{quote(name)}" for name in self.column_types}
        self._key_sql, self._table_sql = self._quoted_columns[key], ".".join(map(quote, name_parts)) + " c"
        self._placeholder = "?" if backend == "sqlite" else "%s"
        if backend == "mysql" and not self._is_integer:
            # Convert each key, or one that the column's character set cannot represent would fail the query.
            charset_query = (
                f"SELECT CHARSET(MIN({self._key_sql})), COLLATION(MIN({self._key_sql})) "
                f"FROM {self._table_sql}"
            )
            charset, collation = connection.exec_driver_sql(f"{charset_query} WHERE 1 = 0", ()).one()
            self._placeholder = f"CONVERT(%s USING {charset}) COLLATE {collation}"

    def read_rows(self, cursor: Any, keys: Sequence[str], columns: Sequence[str]) -> RowsByKey:
        """Return the rows that match each of `keys`, with those of `columns` that exist in the table.

        If one row's values make the query fail, the keys are bisected so that only its key gets None.

        Raises:
            PreconditionError: If more than `_MAX_ROWS` rows match.
        """
        try:
            return dict(self._select_rows(cursor, keys, columns))
        except Exception as error:
            if not _is_row_error(error):
                raise
        if (middle := len(keys) // 2) == 0:
            return dict.fromkeys(keys)
        return self.read_rows(cursor, keys[:middle], columns) | self.read_rows(cursor, keys[middle:], columns)

    def _select_rows(
        self, cursor: Any, keys: Sequence[str], columns: Sequence[str]
    ) -> dict[str, list[dict[str, object]]]:
        """Run one query for all of `keys`, and group its rows by key."""
        rows_by_key: dict[str, list[dict[str, object]]] = {key: [] for key in keys}
        if not (key_values := self._convert_keys(keys)):
            return rows_by_key
        names = [name for name in columns if name in self._quoted_columns]
        select_list = ", ".join([self._key_sql, *map(self._quoted_columns.__getitem__, names)])
        placeholders = ", ".join([self._placeholder] * len(key_values))
        cursor.execute(
            f"{self._transaction_settings}SELECT {select_list} FROM {self._table_sql} "
            f"WHERE {self._key_sql} IN ({placeholders}) LIMIT {_MAX_ROWS + 1}",
            key_values,
        )
        while cursor.description is None and cursor.nextset():  # Skip the results of the settings.
            pass
        if len(rows := cursor.fetchall()) > _MAX_ROWS:
            raise PreconditionError(f"Over {_MAX_ROWS:,} customers have these keys. A key must be unique.")
        for stored_key, *row_values in rows:
            # The collation may ignore case, accents and trailing spaces, so check for an exact match.
            key = stored_key.rstrip(" ") if self._is_padded else str(stored_key)
            if key in rows_by_key:
                if not _SCALAR_TYPES.issuperset(map(type, row_values)):
                    row_values = [
                        value if type(value) in _SCALAR_TYPES else str(value) for value in row_values
                    ]
                rows_by_key[key].append(dict(zip(names, row_values, strict=True)))
        return rows_by_key

    def _convert_keys(self, keys: Sequence[str]) -> Sequence[int | str]:
        """Convert `keys` to the key column's type, dropping those that it cannot represent."""
        if self._is_integer:
            return [
                int(key)
                for key in keys
                if _INTEGER_PATTERN.fullmatch(key) and int(key) in self._integer_range
            ]
        return [key for key in keys if "\0" not in key]


def _reflect_table(connection: sa.Connection, table: str) -> tuple[list[str], dict[str, Any]]:
    """Return the components of the name `table`, and its column types by name."""
    inspector = sa.inspect(connection)
    schema, _, name = table.partition(".")
    name_parts = [schema, name] if name and schema in inspector.get_schema_names() else [table]
    try:
        columns = inspector.get_columns(*reversed(name_parts))
    except NoSuchTableError:
        table_names = inspector.get_table_names() + inspector.get_view_names()
        raise OptionError(
            f"The customer database has no table {table!r}. {format_suggestion(table, table_names)}"
        ) from None
    return name_parts, {column["name"]: column["type"] for column in columns}
