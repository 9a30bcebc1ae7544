"""The state of a unary call and of a stream, from acceptance to the final status."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from grpc import StatusCode

from rulewood_service.runtime.dispatcher import BlockHandler, PendingRequest
from rulewood_service.security.access import AccessGrant, Permission
from rulewood_service.transports.grpc.completion_queue import (
    Event,
    ServerCall,
    get_message,
    has_succeeded,
    was_cancelled,
)
from rulewood_service.transports.status import get_error_status

_MAX_STREAM_BACKLOG = 128
_MAX_STREAM_BACKLOG_BYTES = 2**20


@dataclass(frozen=True)
class Method:
    """How the server runs one gRPC method."""

    handler: BlockHandler
    """Maps request bytes to response bytes."""
    permission: Permission | None
    """None for a method that bypasses authentication and load shedding."""
    record_call: Callable[[str, float], None]
    """Takes the status name and the seconds of a call, or of a stream's message."""
    max_streams: int | None = None
    """The limit on open calls of a streaming method. None for a unary method."""
    serialize_error: Callable[[bytes, StatusCode, str], bytes] | None = None
    """Converts a stream's failed request to a response. If None, the error ends the stream."""


class CallTracker(Protocol):
    """The server's view of its calls."""

    open_calls: set["Call"]
    ready_calls: list["UnaryCall"]
    ready_streams: dict["StreamCall", None]
    """The streams that have received requests, as an ordered set."""


class Call:
    """An accepted call.

    Attributes:
        waiting_since: The `perf_counter` value since which the call has waited for its client, or None.
        is_awaiting_request: Whether the call takes one request, which has not arrived.
    """

    __slots__ = (
        "_is_closed",
        "_tracker",
        "grant",
        "handle",
        "is_awaiting_request",
        "method",
        "waiting_since",
    )

    def __init__(self, tracker: CallTracker, method: Method, handle: ServerCall, grant: AccessGrant) -> None:
        self._tracker, self.method, self.handle, self.grant = tracker, method, handle, grant
        self.waiting_since: float | None = perf_counter()
        self._is_closed, self.is_awaiting_request = False, True
        tracker.open_calls.add(self)

    def fail(self, error: Exception, seconds: float = 0) -> None:
        """End the call with the status of `error`, and count it."""
        code, message = get_error_status(error)
        self.method.record_call(code.name, seconds)
        self.handle.finish(self._release, None, code, message)

    def _count_oversized_message(self, event: Event) -> bool:
        """Return whether a receive failed on a message over the limit, for which grpcio ends the call."""
        if not has_succeeded(event):
            self.method.record_call(StatusCode.RESOURCE_EXHAUSTED.name, 0)
        return not has_succeeded(event)

    def _reject_absent_request(self, event: Event) -> None:
        """End a call whose one request was too large or never sent."""
        if self._count_oversized_message(event):
            self.handle.finish(self._release, None, StatusCode.RESOURCE_EXHAUSTED)
        else:
            details = "The call ended without a request."
            self.handle.finish(self._count_absent_request, None, StatusCode.INVALID_ARGUMENT, details)

    def _count_absent_request(self, event: Event) -> None:
        """Release a call without a request, and count it unless it was cancelled before its status."""
        self._release(event)
        if not was_cancelled(event):
            self.method.record_call(StatusCode.INVALID_ARGUMENT.name, 0)

    def _release(self, _: Event) -> None:
        """Forget the call, which has ended."""
        self._is_closed = True
        self._tracker.open_calls.discard(self)
        self.handle.release()


class UnaryCall(Call):
    """A call with one request and one response. It is its own `PendingRequest`."""

    __slots__ = ("_start_time", "data", "handler")

    def start(self) -> None:
        """Wait for the request."""
        self.handle.receive_message(self._enqueue_request)

    def _enqueue_request(self, event: Event) -> None:
        """Add the received request to the next group."""
        if (data := get_message(event)) is not None:
            self.data, self.handler, self.waiting_since = data, self.method.handler, None
            self._start_time, self.is_awaiting_request = perf_counter(), False
            self._tracker.ready_calls.append(self)
        else:
            self._reject_absent_request(event)

    def complete(self, result: bytes | Exception) -> None:
        self.waiting_since = now = perf_counter()
        if isinstance(result, Exception):
            self.fail(result, now - self._start_time)
        else:
            self.method.record_call("OK", now - self._start_time)
            self.handle.finish(self._release, result)

    def defer(self) -> object:
        self.handle.watch_close(self._release)
        return self

    def is_abandoned(self) -> bool:
        return self._is_closed


class _StreamRequest:
    """One request of a stream, and then its response."""

    __slots__ = ("data", "grant", "handler", "is_deferred", "response", "start_time", "stream")

    def __init__(self, stream: "StreamCall", data: bytes) -> None:
        self.stream, self.data, self.handler, self.grant = stream, data, stream.method.handler, stream.grant
        self.start_time, self.is_deferred = perf_counter(), False
        self.response: bytes | Exception | None = None

    def complete(self, result: bytes | Exception) -> None:
        method, seconds = self.stream.method, perf_counter() - self.start_time
        if not isinstance(result, Exception):
            method.record_call("OK", seconds)
        elif method.serialize_error:
            code, message = get_error_status(result)
            method.record_call(code.name, seconds)
            result = method.serialize_error(self.data, code, message)
        self.stream.set_response(self, result)

    def defer(self) -> object:
        self.stream.pause_reading(self)
        return self.stream

    def is_abandoned(self) -> bool:
        return self.stream.is_closed


class StreamCall(Call):
    """A bidirectional stream, which answers its requests in order.

    It reads ahead, so that the requests that have arrived share a group, but stops at a bounded backlog.
    """

    def start(self, on_close: Callable[["StreamCall"], None]) -> None:
        """Start reading. `on_close` is called once the stream has ended."""
        self._on_close, self._lock = on_close, threading.Lock()
        self._backlog: deque[_StreamRequest] = deque()
        self._backlog_bytes = self._deferred_count = 0
        self._received_requests: list[_StreamRequest] = []
        self.is_awaiting_request = False
        self._is_receiving = self._is_sending = self._is_input_finished = self._is_finished = False
        self.handle.watch_close(self._close)
        with self._lock:
            self._advance()

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def pause_reading(self, request: _StreamRequest) -> None:
        """Read no further until the slow `request` has its response."""
        with self._lock:
            request.is_deferred, self._deferred_count = True, self._deferred_count + 1

    def take_requests(self) -> Sequence[PendingRequest]:
        """Remove and return the received requests that have not run. Only the loop thread calls this.

        There are none while a request is deferred, so a stream holds at most one slow-call permit.
        """
        if self._deferred_count or self._is_closed:
            return ()
        requests, self._received_requests = self._received_requests, []
        return requests

    def set_response(self, request: _StreamRequest, response: bytes | Exception) -> None:
        """Queue the response to `request`. An exception ends the stream."""
        with self._lock:
            request.response, self._deferred_count = response, self._deferred_count - request.is_deferred
            request.is_deferred = False
            if not self._is_sending:
                self._advance()

    def _enqueue_request(self, event: Event) -> None:
        """Add a received request to the next group, or note that the client has sent its last."""
        with self._lock:
            self._is_receiving = False
            if (data := get_message(event)) is None:
                self._is_input_finished = True
                self._count_oversized_message(event)
            elif not self._is_closed:
                self._backlog.append(request := _StreamRequest(self, data))
                self._backlog_bytes += len(data)
                self._received_requests.append(request)
                self._tracker.ready_streams[self] = None
            self._advance()

    def _continue_sending(self, event: Event) -> None:
        """Start the next send, now that the previous one has completed."""
        with self._lock:
            self._is_sending, self._is_finished = False, self._is_finished or not has_succeeded(event)
            if self._received_requests:  # They may have waited for a deferred request.
                self._tracker.ready_streams[self] = None
            self._advance()

    def _advance(self) -> None:
        """Start whichever of a send, the status and a receive is due. The caller holds the lock."""
        if self._is_closed or self._is_finished:
            return None
        backlog = self._backlog
        if not self._is_sending:
            self.waiting_since = None if backlog and backlog[0].response is None else perf_counter()
            if backlog and (response := backlog[0].response) is not None:
                self._backlog_bytes -= len(backlog.popleft().data)
                if isinstance(response, Exception):
                    self._is_finished = True
                    return self.fail(response)
                self._is_sending = True
                has_more = bool(backlog) and isinstance(backlog[0].response, bytes)
                self.handle.send_message(response, has_more, self._continue_sending)
            elif self._is_input_finished and not backlog:
                self._is_finished = True
                return self.handle.finish(self._release)
        is_full = len(backlog) >= _MAX_STREAM_BACKLOG or self._backlog_bytes >= _MAX_STREAM_BACKLOG_BYTES
        if not (self._is_receiving or self._is_input_finished or self._deferred_count or is_full):
            self._is_receiving = True
            self.handle.receive_message(self._enqueue_request)
        return None

    def _close(self, event: Event) -> None:
        """Release the stream, and break its reference cycles."""
        with self._lock:
            self._release(event)
            self._backlog.clear()
            self._received_requests.clear()
        self._on_close(self)
