"""Migrate a database to the current schema, under a lock that excludes other processes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, func, select

from rulewood_store.database.engines import OPERATION_TIMEOUT_SECONDS
from rulewood_store.database.migrations import REVISION
from rulewood_store.errors import StoreUnavailableError

_ALEMBIC_LOCK = threading.Lock()  # Alembic keeps its context in module globals.
_ADVISORY_LOCK_KEY = int.from_bytes(b"rulewood")


def upgrade_schema(connection: Connection) -> None:
    """Run pending migrations. `connection` must be in a write transaction, which is the lock on SQLite."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _hold_migration_lock(connection), _ALEMBIC_LOCK:
        command.upgrade(config, REVISION)


@contextmanager
def _hold_migration_lock(connection: Connection) -> Iterator[None]:
    """Hold an advisory lock on PostgreSQL, or a named lock on MySQL, for the duration of the block."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK_KEY)))
    if connection.dialect.name != "mysql":
        yield
        return
    if not connection.scalar(select(func.get_lock("rulewood", OPERATION_TIMEOUT_SECONDS // 2))):
        raise StoreUnavailableError("Another process is still creating the store's tables.")
    try:
        yield
        connection.commit()  # The next lock holder must see the new revision.
    finally:
        connection.execute(select(func.release_lock("rulewood")))
