"""grpcio's completion queue. This is the only module that uses the private `grpc._cython.cygrpc`.

`grpc.server` hands each call to a pool thread, which costs 185 µs of CPU with an empty handler. Polling the
queue from one thread costs 39 to 69 µs. pyproject.toml bounds grpcio to the versions that are tested.

Every operation takes a callback, which `CompletionQueueServer.run_next_callback` calls with its event.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

Event: TypeAlias = Any
Callback: TypeAlias = Callable[[Event], object]

_QUEUE_TIMEOUT = cygrpc.CompletionType.queue_timeout
_BUFFER_HINT = cygrpc.WriteFlag.buffer_hint
_OK = cygrpc.StatusCode.ok


class CompletionQueueServer:
    """A gRPC core server, which listens from its construction. grpcio does HTTP/2, TLS and flow control."""

    def __init__(
        self,
        address: str,
        credentials: grpc.ServerCredentials | None,
        options: Mapping[str, int],
        method_paths: Iterable[str],
    ) -> None:
        """Listen on `address`. Raise OSError if it cannot be bound."""
        self._queue, self._server = cygrpc.CompletionQueue(), cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        for path in method_paths:
            self._server.register_method(path)
        core_credentials = [] if credentials is None else [credentials._credentials]  # type: ignore[attr-defined]
        if not self._server.add_http2_port(address.encode(), *core_credentials):
            raise OSError(f"Cannot listen on {address}.")
        self._server.start()

    def request_call(self, method_path: str | None, callback: Callback) -> None:
        """Accept one call of a registered method, or of any other method if `method_path` is None.

        The event is for `ServerCall.from_event`.
        """
        if method_path is None:
            self._server.request_call(self._queue, self._queue, callback)
        else:
            self._server.request_registered_call(self._queue, self._queue, method_path, callback)

    def run_next_callback(self, deadline: float) -> bool:
        """Wait until the `time.time` value `deadline` for an event, and return whether there was one."""
        event = self._queue.poll(deadline)
        if event.completion_type == _QUEUE_TIMEOUT:
            return False
        event.tag(event)
        return True

    def shut_down(self, callback: Callback) -> None:
        """Stop accepting calls. The event occurs once every `ServerCall` has ended and been released."""
        self._server.shutdown(self._queue, callback)

    def cancel_all_calls(self) -> None:
        """Cancel the calls in flight, after `shut_down`."""
        self._server.cancel_all_calls()

    def destroy(self) -> None:
        """Release the port and the server, after the event of `shut_down`."""
        self._server.destroy()


class ServerCall:
    """One accepted call. It can have one receive and one send in progress, started from any thread.

    After `release`, an operation does nothing and has no event.
    """

    __slots__ = ("_accept_event", "_call", "_has_sent_metadata", "_is_watched")

    def __init__(self, accept_event: Event) -> None:
        self._accept_event, self._call = accept_event, accept_event.call
        self._has_sent_metadata = self._is_watched = False

    @classmethod
    def from_event(cls, event: Event) -> "ServerCall | None":
        """Return the call that `request_call` accepted, or None if the server is shutting down."""
        return cls(event) if event.success else None

    def get_metadata(self, key: str) -> str:
        """Return the value of a request header, or an empty string."""
        return str(dict(self._accept_event.invocation_metadata).get(key, ""))

    def receive_message(self, callback: Callback) -> None:
        """Receive the next message. The event is for `get_message`."""
        if call := self._call:
            call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), callback)

    def watch_close(self, callback: Callback) -> None:
        """Get an event when the call ends, by its status, its deadline or a cancellation."""
        self._is_watched = True
        if call := self._call:
            call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), callback)

    def send_message(self, message: bytes, has_more: bool, callback: Callback) -> None:
        """Send one message of a stream. If `has_more`, it can share a write with the next one."""
        operations = [] if self._has_sent_metadata else [cygrpc.SendInitialMetadataOperation(None, 0)]
        # A batch with buffered headers does not complete until something else writes to the connection.
        flags = _BUFFER_HINT if has_more and self._has_sent_metadata else 0
        operations.append(cygrpc.SendMessageOperation(message, flags))
        self._has_sent_metadata = True
        if call := self._call:
            call.start_server_batch(operations, callback)

    def finish(
        self,
        callback: Callback,
        message: bytes | None = None,
        code: grpc.StatusCode | None = None,
        details: str = "",
    ) -> None:
        """Send any last `message` and the status, which is OK if `code` is None, in one batch."""
        operations = [] if self._has_sent_metadata else [cygrpc.SendInitialMetadataOperation(None, 0)]
        if message is not None:
            operations.append(cygrpc.SendMessageOperation(message, 0))
        status = _OK if code is None else code.value[0]
        operations.append(
            cygrpc.SendStatusFromServerOperation(None, status, details.encode(errors="replace"), 0)
        )
        if not self._is_watched:
            operations.append(cygrpc.ReceiveCloseOnServerOperation(0))
        if call := self._call:
            call.start_server_batch(operations, callback)

    def cancel(self) -> None:
        """End the call with CANCELLED."""
        if call := self._call:
            call.cancel()

    def release(self) -> None:
        """Free the core call, which has ended, so that no reference to this object delays shutdown."""
        self._call = self._accept_event = None


def get_message(event: Event) -> bytes | None:
    """Return the message that `receive_message` got, or None if the caller sends no more."""
    message: bytes | None = event.batch_operations[0].message()
    return message


def has_succeeded(event: Event) -> bool:
    """Return whether the operations of `event` succeeded. A receive fails if its message is too large."""
    return bool(event.success)


def was_cancelled(event: Event) -> bool:
    """Return whether the call that `event` closed ended before its status was sent.

    `event` is that of `watch_close` or `finish`. The latter can miss a watched call's cancellation.
    """
    operation = event.batch_operations[-1]
    is_close = isinstance(operation, cygrpc.ReceiveCloseOnServerOperation)
    return not event.success or (is_close and bool(operation.cancelled()))
