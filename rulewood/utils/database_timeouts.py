"""Client-side timeouts for database calls. Unlike a statement timeout, they work if the server hangs."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from time import monotonic
from typing import Any

response_timeout: ContextVar[float | None] = ContextVar("response_timeout", default=None)
"""The seconds to wait for a response or a lock in this context, or None for the backend's default."""


@contextmanager
def set_response_timeout(seconds: float) -> Iterator[None]:
    """Make each database call in the block fail, and disconnect, after `seconds` without a response."""
    token = response_timeout.set(seconds)
    try:
        yield
    finally:
        response_timeout.reset(token)


@cache
def create_psycopg_connection_class() -> Any:
    """Return a subclass of psycopg's `Connection` that obeys `response_timeout`."""
    driver = import_module("psycopg")

    class TimeoutConnection(driver.Connection):  # type: ignore[misc, name-defined]
        def wait(self, gen: Generator[Any, Any, Any], *arguments: Any, **keywords: Any) -> Any:
            """Run the protocol generator `gen`. psycopg does all of a connection's I/O through this."""
            if (timeout_seconds := response_timeout.get()) is None:
                return super().wait(gen, *arguments, **keywords)
            try:
                return super().wait(_limit_idle_time(gen, timeout_seconds), *arguments, **keywords)
            except TimeoutError:
                self.pgconn.finish()
                raise driver.OperationalError(f"no response within {timeout_seconds:g} s") from None

    return TimeoutConnection


def _limit_idle_time(operation: Generator[Any, Any, Any], timeout_seconds: float) -> Generator[Any, Any, Any]:
    """Delegate to `operation`, and raise TimeoutError if its socket is not ready for `timeout_seconds`."""
    try:
        awaited_events, deadline = next(operation), monotonic() + timeout_seconds
        while True:
            if ready_events := (yield awaited_events):  # psycopg sends 0 after each idle polling interval.
                deadline = monotonic() + timeout_seconds
            elif monotonic() > deadline:
                raise TimeoutError
            awaited_events = operation.send(ready_events)
    except StopIteration as stop:
        return stop.value


class _SocketTimeout:
    """A descriptor for a timeout attribute, whose assigned value `response_timeout` overrides."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, connection: object, _: type) -> float | None:
        return response_timeout.get() or vars(connection)[self._name]

    def __set__(self, connection: object, seconds: float | None) -> None:
        vars(connection)[self._name] = seconds


@cache
def create_pymysql_connection_class() -> Any:
    """Return a subclass of PyMySQL's `Connection` that obeys `response_timeout`."""
    driver = import_module("pymysql")

    class TimeoutConnection(driver.Connection):  # type: ignore[misc, name-defined]
        # PyMySQL applies these before each read and write, and has no public way to change them.
        _read_timeout, _write_timeout = _SocketTimeout(), _SocketTimeout()

    return TimeoutConnection
