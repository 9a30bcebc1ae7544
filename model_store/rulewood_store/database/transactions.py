"""Database transactions, and the translation of driver errors to `StoreError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, column, exc, inspect, select, table

from rulewood.utils.private_files import create_private_sqlite_file
from rulewood_store.database import engines
from rulewood_store.database.migrations import REVISION, REVISION_TABLE, SUPPORTED_REVISIONS
from rulewood_store.database.sqlite_locks import begin_sqlite_write
from rulewood_store.errors import StoreError, StoreUnavailableError


class Database:
    """A store's database. It connects on first use, and only `create_schema` creates a file or tables."""

    def __init__(self, url: str) -> None:
        parsed_url = engines.parse_url(url)
        self.location = engines.redact_url(parsed_url)
        self.engine = engines.open_engine(parsed_url)
        self._sqlite_path = engines.get_sqlite_path(parsed_url)
        self._url, self._has_schema = parsed_url, False
        self.transaction_count = 0
        """The number of transactions begun, which tells a cache when to revalidate."""

    def exists(self) -> bool:
        """Return whether the store's schema exists.

        A true result is cached, so a store that later disappears is reported as unavailable and not as empty.

        Raises:
            StoreError: If the schema revision is unknown to this release.
        """
        if not self._has_schema:
            self._has_schema = self._read_revision() is not None
        return self._has_schema

    def create_schema(self, needs_latest: bool = False) -> None:
        """Create the store's tables if they do not exist, and upgrade an earlier schema if `needs_latest`."""
        if not self.exists() or (needs_latest and self._read_revision() != REVISION):
            # Alembic is slow to import.
            from rulewood_store.database.migrations.upgrade import upgrade_schema

            with self.begin_write() as connection:
                upgrade_schema(connection)
            self._has_schema = True

    def _read_revision(self) -> str | None:
        """Return the schema revision, or None if there is no schema. Raise StoreError if it is unknown."""
        if self._is_file_missing():
            return None
        with self.begin_snapshot() as connection:
            revision: str | None = None
            if inspect(connection).has_table(REVISION_TABLE):
                revision = connection.scalar(select(column("version_num")).select_from(table(REVISION_TABLE)))
        if revision not in (None, *SUPPORTED_REVISIONS):
            raise StoreError(
                f"The store at {self.location} has the schema {revision!r}, and this release of "
                f"Rulewood supports {REVISION!r}. Upgrade Rulewood to use it."
            )
        return revision

    @contextmanager
    def begin_snapshot(self) -> Iterator[Connection]:
        """Open a read transaction in which every query sees the same snapshot as the first query."""
        with self._begin_transaction("REPEATABLE READ", is_write=False) as connection:
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Open an atomic write transaction. A query that waits for a lock sees its holder's writes."""
        with self._begin_transaction("READ COMMITTED", is_write=True) as connection:
            yield connection

    @contextmanager
    def _begin_transaction(self, isolation_level: str, *, is_write: bool) -> Iterator[Connection]:
        """Yield a connection in a transaction, and commit if the block succeeds.

        Raises:
            StoreUnavailableError: If the SQLite file was removed, or on an operational error or a timeout.
            StoreError: On any other database error.
        """
        if self._has_schema and self._is_file_missing():
            raise StoreUnavailableError(f"The store at {self.location} is unavailable: its file is gone.")
        if not self._has_schema:
            create_private_sqlite_file(self._url)
        driver = self.engine.dialect.loaded_dbapi
        self.transaction_count += 1
        try:
            with self.engine.connect() as connection:
                if connection.dialect.name != "sqlite":
                    connection.execution_options(isolation_level=isolation_level).begin()
                elif is_write:
                    begin_sqlite_write(connection)
                else:
                    connection.exec_driver_sql("BEGIN")  # The driver sends none for a SELECT.
                yield connection
                connection.commit()
        except (exc.SQLAlchemyError, driver.Error) as error:
            driver_error = getattr(error, "orig", None) or error
            message = str(driver_error).partition("\n")[0]
            if isinstance(driver_error, driver.OperationalError | driver.InterfaceError | exc.TimeoutError):
                raise StoreUnavailableError(
                    f"The store at {self.location} is unavailable: {message}"
                ) from None
            raise StoreError(f"The store at {self.location} failed: {message}") from None

    def _is_file_missing(self) -> bool:
        """Return whether this is a SQLite store whose file does not exist."""
        try:
            return self._sqlite_path is not None and not self._sqlite_path.exists()
        except OSError:
            return False  # The connection attempt will report the error.
