"""Reads customer rows on dedicated threads, so that a call can time out if the database hangs."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic
from typing import Any, NamedTuple, cast

from rulewood.utils.database import format_error_code
from rulewood.utils.database_timeouts import response_timeout
from rulewood_service.errors import ServiceError, UnavailableError
from rulewood_service.feature_lookup.settings import CustomerSettings
from rulewood_service.feature_lookup.table import CustomerTable, RowsByKey, create_customer_engine

_MIN_REFLECTION_INTERVAL_SECONDS = 5
_MAX_QUEUED_JOBS = 1_000
_STATEMENT_TIMEOUT_GRACE_SECONDS = 0.5

_log = logging.getLogger(__name__)


class _ReadJob(NamedTuple):
    """A queued read. `deadline` is a `time.monotonic` value, and `future` receives the rows."""

    keys: Sequence[str]
    columns: Sequence[str]
    deadline: float
    future: Future[RowsByKey]


class CustomerReader:
    """A pool of threads that read the customer table, with no row cache.

    Each thread connects on first use, so a worker can restart while the database is down.
    """

    def __init__(self, settings: CustomerSettings) -> None:
        self._settings = settings
        self._engine = create_customer_engine(settings)
        self._table: CustomerTable | None = None
        self._jobs: SimpleQueue[_ReadJob | None] = SimpleQueue()
        self._is_failing = False

    def __enter__(self) -> None:
        for _ in range(self._settings.customer_connections):
            threading.Thread(target=self._process_jobs, name="rulewood-customers", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        for _reader in range(self._settings.customer_connections):
            self._jobs.put(None)

    def read_rows(self, keys: Sequence[str], columns: Sequence[str]) -> RowsByKey:
        """Return `columns` of the rows that match each of `keys`.

        Raises:
            UnavailableError: If the query fails or exceeds `customer_timeout`.
            PreconditionError: If the keys match too many rows.
        """
        timeout_seconds = self._settings.customer_timeout
        # If every thread is blocked, expired jobs are never dequeued.
        if self._jobs.qsize() > _MAX_QUEUED_JOBS:
            raise UnavailableError("The customer database is not responding.")
        job = _ReadJob(keys, columns, monotonic() + timeout_seconds, Future())
        self._jobs.put(job)
        try:
            return job.future.result(timeout_seconds)
        except TimeoutError:
            raise UnavailableError(
                f"The customer database did not respond within {timeout_seconds:g} s."
            ) from None

    def _process_jobs(self) -> None:
        """Run queued jobs until a None sentinel arrives. Skip jobs whose deadline has passed."""
        response_timeout.set(self._settings.customer_timeout + _STATEMENT_TIMEOUT_GRACE_SECONDS)
        handles: list[Any] = []  # This thread's cursor and connection, or empty if disconnected.
        for job in iter(self._jobs.get, None):
            # A reused connection may be stale, so retry once with a new one.
            for retries_left in (1, 0) if handles else (0,):
                if monotonic() >= job.deadline:
                    break
                try:
                    job.future.set_result(self._fetch_rows(handles, job))
                    self._is_failing = False
                    break
                except ServiceError as error:
                    job.future.set_exception(error)
                    break
                except Exception as error:
                    _close_handles(handles)
                    self._table = None
                    if not retries_left:
                        job.future.set_exception(self._report_failure(error))
            if self._engine.name == "sqlite":  # An open connection would keep reading a replaced file.
                _close_handles(handles)
        _close_handles(handles)

    def _fetch_rows(self, handles: list[Any], job: _ReadJob) -> RowsByKey:
        """Run the query for `job`, connecting first if `handles` is empty.

        If a requested column is unknown, reflect the table again, at most once per
        `_MIN_REFLECTION_INTERVAL_SECONDS`.
        """
        table = self._table
        if not table or (
            monotonic() > table.reflected_at + _MIN_REFLECTION_INTERVAL_SECONDS
            and not table.column_types.keys() >= {*job.columns}
        ):
            _close_handles(handles)
            with self._engine.connect() as connection:
                connection.detach()
                table = self._table = CustomerTable(connection, self._settings)
        if not handles:
            raw_connection = self._engine.raw_connection()
            raw_connection.detach()  # Avoid the pool's pre-ping round trip before each query.
            # In one long transaction, PostgreSQL would hold a lock.
            self._engine.dialect.set_isolation_level(cast(Any, raw_connection.dbapi_connection), "AUTOCOMMIT")
            handles += raw_connection.cursor(), raw_connection
        return table.read_rows(handles[0], job.keys, job.columns)

    def _report_failure(self, error: Exception) -> UnavailableError:
        """Log the first of consecutive failures, and return a generic error for the caller.

        The driver's message can contain a stored value, so neither the log nor the caller gets it.
        """
        if not self._is_failing:
            _log.error("Lookups are failing with a customer database error: %s", format_error_code(error))
        self._is_failing = True
        return UnavailableError("The customer database cannot be read. See the server log for the cause.")


def _close_handles(handles: list[Any]) -> None:
    """Close the cursor and connection in `handles`, and empty the list."""
    for handle in handles:
        with suppress(Exception):  # The connection may already be broken.
            handle.close()
    handles.clear()
