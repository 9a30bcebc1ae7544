"""Starts SQLite write transactions without locking out readers for long.

A COMMIT that waits for one reader holds the PENDING lock, which blocks every new reader until it ends.
"""

import random
import sqlite3
from time import monotonic, sleep
from typing import cast

from sqlalchemy import Connection

from rulewood.utils.database_timeouts import response_timeout

_INITIAL_LOCK_WAIT_MS, _MAX_LOCK_WAIT_MS = 20, 250
_MAX_SERVER_COMMIT_WAIT_MS = 1000


def begin_sqlite_write(connection: Connection) -> None:
    """Wait until the database has no readers, with backoff, and then begin a write transaction.

    Raises:
        sqlite3.OperationalError: If the database is still locked after the connection's busy timeout.
    """
    database = cast(sqlite3.Connection, connection.connection.dbapi_connection)
    (busy_timeout_ms,) = database.execute("PRAGMA busy_timeout").fetchone()
    deadline, lock_wait_ms = monotonic() + busy_timeout_ms / 1000, _INITIAL_LOCK_WAIT_MS
    try:
        while True:
            database.execute(f"PRAGMA busy_timeout = {lock_wait_ms}")
            try:
                database.execute("BEGIN EXCLUSIVE")  # Unlike COMMIT, it releases PENDING when it fails.
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                    raise
            sleep(lock_wait_ms / 1000 * random.uniform(2, 6))
            lock_wait_ms = min(2 * lock_wait_ms, _MAX_LOCK_WAIT_MS)
        database.rollback()
    finally:
        database.execute(f"PRAGMA busy_timeout = {busy_timeout_ms}")
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    if response_timeout.get():  # A reader can still start before the COMMIT. A server retries its writes.
        database.execute(f"PRAGMA busy_timeout = {min(busy_timeout_ms, _MAX_SERVER_COMMIT_WAIT_MS)}")
