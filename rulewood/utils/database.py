"""Parsing of database URLs, and creation of SQLAlchemy engines with safe defaults."""

from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import URL, Connection, Dialect, Engine, NullPool, QueuePool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from rulewood.errors import DataError, RulewoodError
from rulewood.utils.config_files import register_config_file
from rulewood.utils.database_timeouts import (
    create_psycopg_connection_class,
    create_pymysql_connection_class,
    response_timeout,
)

CONNECT_TIMEOUT_SECONDS = 5
OPERATION_TIMEOUT_SECONDS = 60

_DRIVERS = {"sqlite": "pysqlite", "postgresql": "psycopg", "mysql": "pymysql"}
_BACKEND_ALIASES = {"postgres": "postgresql", "mariadb": "mysql"}
_EXTRAS = {"postgresql": "postgres", "mysql": "mysql"}
# The URL options of psycopg and PyMySQL whose values are file paths.
_FILE_OPTIONS = {
    *("passfile", "sslcert", "sslcrl", "sslkey", "sslrootcert"),
    *("read_default_file", "ssl_ca", "ssl_cert", "ssl_key"),
}

# Options in the URL override these defaults.
_CONNECT_OPTIONS: dict[str, dict[str, Any]] = {
    "pysqlite": {"timeout": OPERATION_TIMEOUT_SECONDS},
    "psycopg": {
        "connect_timeout": CONNECT_TIMEOUT_SECONDS,
        "client_encoding": "utf8",
        "prepare_threshold": None,  # Prepared statements are session state, which a pooler does not keep.
        "keepalives_idle": 10,
        "tcp_user_timeout": OPERATION_TIMEOUT_SECONDS * 1000,
    },
    "pymysql": {
        "connect_timeout": CONNECT_TIMEOUT_SECONDS,
        "write_timeout": OPERATION_TIMEOUT_SECONDS,
        "charset": "utf8mb4",
    },
}
_CONNECT_STATEMENTS = {
    # With cache spilling off, a writer blocks readers only while it commits.
    # New files use large pages, because writing the decision log takes one system call per page.
    # Below EXTRA, a power cut just after a commit can roll it back.
    "sqlite": [
        "PRAGMA foreign_keys = ON",
        "PRAGMA cache_spill = OFF",
        "PRAGMA page_size = 32768",
        "PRAGMA synchronous = EXTRA",
    ],
    # Behind a pooler such as PgBouncer, a session setting would leak to other applications' transactions.
    "postgresql": [],
    "mysql": ["SET SESSION sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'"],
}
EXACT_FLOATS_STATEMENT = "SET LOCAL extra_float_digits = 3"
"""Starts each PostgreSQL transaction. A lower server setting would round the floats that it returns."""


class DatabaseRole(NamedTuple):
    """The name of a database in error messages, and the exception type to raise for it."""

    display_name: str
    error_type: type[RulewoodError]


DATA_SOURCE_ROLE = DatabaseRole("database", DataError)


def parse_url(text: str, role: DatabaseRole = DATA_SOURCE_ROLE) -> URL:
    """Parse and validate a database URL. Error messages omit `text`, which may contain a password.

    Raises:
        RulewoodError: Of type `role.error_type`, if the URL is malformed or its backend is unsupported.
    """
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise role.error_type(
            f"The {role.display_name}'s URL cannot be read. Write it like sqlite:///rulewood.db or "
            "postgresql://USER:PASSWORD@HOST/DATABASE."
        ) from None
    if get_backend_name(url) not in _DRIVERS:
        raise role.error_type(
            f"A {role.display_name} must be sqlite, postgresql, mysql or mariadb, "
            f"not {get_backend_name(url)!r}."
        )
    if get_backend_name(url) != "sqlite" and "@" in f"{url.host}{url.database}{list(url.query)}":
        raise role.error_type(
            f"The {role.display_name}'s URL has more than one '@'. Write an '@' in a password as %40."
        )
    return url


def redact_url(url: URL) -> str:
    """Format `url` with its password masked and its secret query parameters removed."""
    secret_keys = [key for key in url.query if "pass" in key.lower() or "secret" in key.lower()]
    redacted = url.difference_update_query(secret_keys)
    if url.drivername == "sqlite" and url.database and not url.query:
        return f"sqlite:///{url.database}"  # A path reads better without percent escapes.
    return redacted.render_as_string(hide_password=True)


def get_sqlite_path(url: URL) -> Path | None:
    """Return the absolute path of a SQLite file, or None for a server, in-memory database or `file:` URI."""
    if get_backend_name(url) != "sqlite" or "uri" in url.query or url.database in (None, "", ":memory:"):
        return None
    return Path(url.database or "").absolute()


def open_engine(url: URL, role: DatabaseRole = DATA_SOURCE_ROLE) -> Engine:
    """Create an engine with the backend's default timeouts and session settings, without connecting.

    Raises:
        RulewoodError: Of type `role.error_type`, if the driver is not installed or `url` is invalid.
    """
    backend = get_backend_name(url)
    driver = url.drivername.partition("+")[2] or _DRIVERS[backend]
    options = {key: value for key, value in _CONNECT_OPTIONS.get(driver, {}).items() if key not in url.query}
    for key in url.query.keys() & _FILE_OPTIONS:
        for path in url.normalized_query[key]:
            register_config_file(path, f"{key!r} in the {role.display_name}'s URL")
    pooling: dict[str, Any]
    if backend != "sqlite":
        pooling = {"pool_pre_ping": True}
    elif get_sqlite_path(url):
        pooling = {"poolclass": NullPool}  # A pooled connection would keep reading a replaced file.
    else:
        pooling = {"poolclass": QueuePool, "pool_size": 1, "max_overflow": 0}
        options["check_same_thread"] = False
    try:
        engine = create_engine(
            url.set(drivername=f"{backend}+{driver}"), connect_args=options, hide_parameters=True, **pooling
        )
    except ImportError as error:
        raise role.error_type(
            f"The {role.display_name} needs the driver {error.name or driver!r}. "
            f"Install it with: pip install 'rulewood[{_EXTRAS.get(backend, backend)}]'"
        ) from None
    except (ArgumentError, ValueError) as error:
        raise role.error_type(
            f"The {role.display_name} at {redact_url(url)} cannot be opened: {error}"
        ) from None

    @event.listens_for(engine, "do_connect")
    def open_driver_connection(dialect: Dialect, _: object, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Connect, and report an invalid URL option as `role.error_type`."""
        try:
            if driver == "pymysql":
                return _connect_pymysql(dialect, keywords)
            if driver == "psycopg":
                return create_psycopg_connection_class().connect(*arguments, **keywords)
            if driver == "pysqlite" and (timeout_seconds := response_timeout.get()):
                keywords = keywords | {"timeout": timeout_seconds}
            return dialect.connect(*arguments, **keywords)
        except (TypeError, ValueError) as error:  # An option in the URL that the driver does not take.
            raise role.error_type(
                f"The {role.display_name} at {redact_url(url)} cannot be opened: {error}"
            ) from None

    @event.listens_for(engine, "connect")
    def configure_session(connection: Any, _: object) -> None:
        """Run the backend's `_CONNECT_STATEMENTS` on a new connection."""
        cursor = connection.cursor()
        for statement in _CONNECT_STATEMENTS[backend]:
            cursor.execute(statement)
        connection.commit()

    if backend == "postgresql":
        event.listen(engine, "begin", _configure_postgres_transaction)
    return engine


def _configure_postgres_transaction(connection: Connection) -> None:
    """Apply the settings that are local to a transaction."""
    statements = EXACT_FLOATS_STATEMENT
    if timeout_seconds := response_timeout.get():
        # A backend that waits for a lock does not notice a disconnect, so each retry would leak one.
        statements += f"; SET LOCAL lock_timeout = {round(timeout_seconds * 1000)}"
    connection.exec_driver_sql(statements)


def _connect_pymysql(dialect: Dialect, keywords: dict[str, Any]) -> Any:
    """Connect with PyMySQL, applying the connect timeout to the handshake too."""
    # PyMySQL's connect timeout does not cover the server's greeting, so start with an equal read timeout.
    connection_class = create_pymysql_connection_class()
    connection = connection_class(**keywords | {"read_timeout": keywords["connect_timeout"]})
    connection._read_timeout = keywords.get("read_timeout", OPERATION_TIMEOUT_SECONDS)
    return connection


def get_driver_message(error: Exception) -> str:
    """Return the first line of the driver's error message, without the statement or its parameters."""
    cause = getattr(error, "orig", None) or error
    return str(cause.args[-1] if cause.args else cause).strip().partition("\n")[0].rstrip(".")


def format_error_code(error: Exception) -> str:
    """Return the class and code of a driver's error. Unlike its message, they cannot hold a stored value."""
    cause = getattr(error, "orig", None) or error
    code = getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorname", None)
    if not code and cause.args and isinstance(cause.args[0], int):  # PyMySQL's error number.
        code = cause.args[0]
    return f"{type(cause).__name__} ({code})" if code else type(cause).__name__


def get_backend_name(url: URL) -> str:
    """Return the backend name of `url`, mapping "postgres" to "postgresql" and "mariadb" to "mysql"."""
    return _BACKEND_ALIASES.get(url.get_backend_name(), url.get_backend_name())
