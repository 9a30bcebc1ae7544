"""Request size limits and concurrency limits."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

import msgspec

from rulewood.options import PositiveInt, option
from rulewood_service.errors import OverloadedError
from rulewood_store.decision_log.entries import MAX_REQUEST_ID_LENGTH

MAX_SMALL_REQUEST_BYTES = 8192
"""A request up to this size is fast to decode and score, so it bypasses the batch limiter."""
_SLOW_THREAD_NICENESS = 5
MAX_RECORD_DEPTH = 32
"""The maximum nesting depth of a record's objects. A flat record has depth 1."""

# With a timeout near 0, active calls would be canceled at random.
_TimeoutSeconds = Annotated[float, msgspec.Meta(ge=0.1, le=1e15)]


@dataclass(frozen=True)
class ServerLimits:
    """Limits per worker."""

    message_bytes: PositiveInt = option(4 * 2**20, "The maximum request size, in bytes.")
    record_fields: PositiveInt = option(
        10_000, "The maximum number of fields per record or tensors per call."
    )
    batch_records: PositiveInt = option(10_000, "The maximum number of records per batch.")
    tensor_rows: PositiveInt = option(100_000, "The maximum number of rows per tensor call.")
    lookup_keys: PositiveInt = option(1_000, "The maximum number of keys per lookup.")
    lookup_models: PositiveInt = option(32, "The maximum number of models per lookup.")
    waiting_calls: PositiveInt = option(256, "The maximum number of gRPC calls that are ready at once.")
    http_calls: PositiveInt = option(64, "The maximum number of concurrent HTTP calls.")
    slow_calls: PositiveInt = option(
        64,
        "The concurrency limit for each kind of slow call: batch, expensive model, lookup, store read.",
    )
    streams: PositiveInt = option(64, "The maximum number of open streams.")
    stream_idle_seconds: _TimeoutSeconds = option(
        60, "Cancel a call whose client is idle for this many seconds."
    )
    connection_age_seconds: _TimeoutSeconds = option(
        300, "Ask a gRPC client to reconnect after this many seconds, so that new replicas get traffic."
    )
    store_timeout_seconds: Annotated[float, msgspec.Meta(ge=0.1, le=86_400)] = option(
        10, "Reconnect to a store that does not respond for this many seconds."
    )
    spare_versions: int = option(16, "The number of versions without an alias to cache in memory.")


def check_size(subject: str, size: int, unit: str, limit: int) -> None:
    """Raise OverloadedError if `size` exceeds `limit`. `subject` and `unit` are used in the message."""
    if size > limit:
        raise OverloadedError(f"{subject} has {size:,} {unit}, and the limit is {limit:,}.")


def check_request_id(request_id: str) -> None:
    """Raise OverloadedError if `request_id` has more than `MAX_REQUEST_ID_LENGTH` characters."""
    check_size("The request id", len(request_id), "characters", MAX_REQUEST_ID_LENGTH)


class SlowCallError(Exception):
    """A request needs slow work, and so must run again on another thread than a transport's loop."""


class _ThreadState(threading.local):
    is_loop = False


thread_state = _ThreadState()


def require_slow_call_thread() -> None:
    """Raise SlowCallError on a loop thread, before slow work that has no effect yet."""
    if thread_state.is_loop:
        raise SlowCallError


def lower_thread_priority() -> None:
    """Make the calling thread yield the CPU to the loop threads. Only Linux has priorities per thread."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(_SLOW_THREAD_NICENESS)


class ConcurrencyLimiter:
    """A bulkhead that limits concurrent slow calls, and keeps them off the loop threads.

    Entering it raises SlowCallError on a loop thread, and OverloadedError if `max_admitted` calls are already
    inside. At most `max_running` of those run at once, which also limits their use of the GIL.
    """

    def __init__(self, resource_name: str, max_admitted: int, max_running: int | None = None) -> None:
        self._error_message = (
            f"The server is at its limit of {max_admitted} {resource_name}. Try again shortly."
        )
        self._admission_permits = threading.Semaphore(max_admitted)
        self._running_permits = threading.Semaphore(max_running or max_admitted)
        self._thread_state = threading.local()

    def __enter__(self) -> None:
        require_slow_call_thread()
        if not self._admission_permits.acquire(blocking=False):
            raise OverloadedError(self._error_message)
        self._acquire_running_permit()

    def __exit__(self, *_: object) -> None:
        self._thread_state.holds_permits = False
        self._running_permits.release()
        self._admission_permits.release()

    @contextmanager
    def release_temporarily(self) -> Iterator[None]:
        """Release this thread's permits for the duration of the block, then reacquire them.

        Do nothing if it holds none.
        """
        if not getattr(self._thread_state, "holds_permits", False):
            yield
            return
        self.__exit__()
        try:
            yield
        finally:
            self._admission_permits.acquire()
            self._acquire_running_permit()

    def _acquire_running_permit(self) -> None:
        """Block until this thread may run, and record that it holds its permits."""
        self._running_permits.acquire()
        self._thread_state.holds_permits = True
