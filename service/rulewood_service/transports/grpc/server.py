"""The gRPC server: one loop thread that polls the completion queue, and runs ready requests as a group."""

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from time import perf_counter, time
from typing import TYPE_CHECKING, NoReturn

import grpc

from rulewood.errors import RulewoodError
from rulewood_service.errors import OverloadedError
from rulewood_service.runtime.dispatcher import Dispatcher, PendingRequest
from rulewood_service.runtime.limits import thread_state
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.security.access import (
    UNRESTRICTED_GRANT,
    Authenticator,
    SecuritySettings,
    current_grant,
    read_secret,
)
from rulewood_service.transports.grpc.calls import Call, Method, StreamCall, UnaryCall
from rulewood_service.transports.grpc.completion_queue import CompletionQueueServer, Event, ServerCall
from rulewood_service.transports.grpc.health import HealthService, WatchCall
from rulewood_service.transports.grpc.method_table import SERVICE_NAMES, WATCH_PATH, build_method_table
from rulewood_service.transports.grpc.traced_call import TracedServerCall
from rulewood_service.transports.ports import ServerPorts

if TYPE_CHECKING:
    from rulewood_service.observability.spans import ServerTracer

_POSTED_ACCEPT_COUNT = 64
_OPEN_CALLS_PER_WAITING_CALL = 8
_SATURATED_IDLE_TIMEOUT_SECONDS = 1
_GROUP_STREAM_REQUEST_COUNT = 128
_MIN_PING_INTERVAL_MS = 5_000
_MAX_INT32 = 2**31 - 1
_HARD_LIMIT_FACTOR = 4
_TOO_MANY_CALLS_MESSAGE = "The server has too many calls open. Try again shortly."

_log = logging.getLogger(__name__)


class GrpcServer:
    """A gRPC server that starts listening on construction."""

    def __init__(
        self,
        service: PredictionService,
        dispatcher: Dispatcher,
        authenticator: Authenticator,
        ports: ServerPorts,
        tracer: "ServerTracer | None" = None,
    ) -> None:
        self._tracer = tracer
        self._limits, self._dispatcher, self._authenticator = service.limits, dispatcher, authenticator
        self._max_open_calls = _OPEN_CALLS_PER_WAITING_CALL * service.limits.waiting_calls
        self.open_calls: set[Call] = set()
        self.ready_calls: list[UnaryCall] = []
        self.ready_streams: dict[StreamCall, None] = {}
        self._previous_sweep_time = perf_counter()
        self._streams: defaultdict[int, set[StreamCall]] = defaultdict(set)
        self.health = HealthService(SERVICE_NAMES)
        methods = build_method_table(service, self.health)
        options = {
            "grpc.so_reuseport": int(ports.is_shared),  # By default a second server could share the port.
            "grpc.max_receive_message_length": min(service.limits.message_bytes, _MAX_INT32),
            "grpc.enable_channelz": 0,
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": _MIN_PING_INTERVAL_MS,
            # Calls in flight finish on the old connection, while new calls can reach a new replica.
            "grpc.max_connection_age_ms": int(min(1000 * service.limits.connection_age_seconds, _MAX_INT32)),
        }
        security = authenticator.security
        try:
            credentials = _load_server_credentials(security) if security.tls_cert else None
            self._core = CompletionQueueServer(ports.address, credentials, options, methods)
        except OSError as error:
            raise RulewoodError(str(error)) from None
        self._accept_lock, self._is_accepting, self._is_running = threading.Lock(), True, True
        for path, method in methods.items():
            for _ in range(_POSTED_ACCEPT_COUNT):
                self._core.request_call(path, partial(self._accept_call, path, method))
        self._core.request_call(None, self._reject_unknown_method)
        self._thread = threading.Thread(target=self._run_loop, name="rulewood-grpc", daemon=True)
        self._thread.start()

    def stop(self, grace_seconds: float) -> None:
        """Reject new calls, and give those in flight `grace_seconds` to finish."""
        self.health.close()
        with self._accept_lock:
            self._is_accepting = False
            self._core.shut_down(self._finish_shutdown)
        self._thread.join(grace_seconds)
        with self._accept_lock:
            if self._is_running:
                self._core.cancel_all_calls()
        self._thread.join(1)  # A slow call that is still running would prolong the wait.

    def _finish_shutdown(self, _: Event) -> None:
        """End the loop, now that every call has ended."""
        with self._accept_lock:
            self._is_running = False

    def _run_loop(self) -> None:
        """Handle events until none is left, and then the requests that they completed, without waiting."""
        thread_state.is_loop = True
        run_next_callback, sweep_time = self._core.run_next_callback, 0.0
        while self._is_running:
            try:
                if time() >= sweep_time:
                    sweep_time = time() + min(self._limits.stream_idle_seconds / 4, 0.25)
                    self._cancel_idle_calls()
                if run_next_callback(0 if self.ready_calls or self.ready_streams else sweep_time):
                    # Busy streams always have another event, so they get a lower bound.
                    for event_count in range(self._max_open_calls):
                        if self.ready_streams:
                            if event_count >= 2 * _GROUP_STREAM_REQUEST_COUNT or not run_next_callback(0):
                                break
                        elif not (self.ready_calls and run_next_callback(0)):
                            break
                if self.ready_calls or self.ready_streams:
                    self._run_ready_requests()
            except Exception:  # No error may stop the one thread that serves.
                _log.exception("The gRPC loop failed to handle an event.")
        while run_next_callback(0):
            pass
        self._core.destroy()

    def _run_ready_requests(self) -> None:
        """Run the ready requests as one group, and reject the unary calls beyond `waiting_calls`."""
        calls, self.ready_calls = self.ready_calls, []
        if len(calls) > (limit := self._limits.waiting_calls):
            for call in calls[limit:]:
                if call.method.permission:
                    call.handler = _reject_waiting_calls
        self._dispatcher.run_group([*calls, *self._take_stream_requests()] if self.ready_streams else calls)

    def _take_stream_requests(self) -> list[PendingRequest]:
        """Take the requests of the oldest ready streams, until `_GROUP_STREAM_REQUEST_COUNT` is reached."""
        requests: list[PendingRequest] = []
        while self.ready_streams and len(requests) < _GROUP_STREAM_REQUEST_COUNT:
            del self.ready_streams[stream := next(iter(self.ready_streams))]
            requests += stream.take_requests()
        return requests

    def _accept_call(self, path: str, method: Method, event: Event) -> None:
        """Start a call of `method` if it is admitted, and accept the next one."""
        if (handle := ServerCall.from_event(event)) is None:
            return
        self._request_next_call(path, event)
        if self._tracer and method.permission:
            handle = TracedServerCall(event, path, self._tracer)
        if not method.permission and self._is_at_hard_limit(path):
            Call(self, method, handle, UNRESTRICTED_GRANT).fail(OverloadedError(_TOO_MANY_CALLS_MESSAGE))
            return
        if path == WATCH_PATH:
            WatchCall(self, method, handle, self.health)
            return
        call = (StreamCall if method.max_streams else UnaryCall)(self, method, handle, UNRESTRICTED_GRANT)
        try:
            if method.permission:
                self._admit_call(call)
            if isinstance(call, UnaryCall):
                call.start()
            else:
                self._start_stream(call)
        except Exception as error:
            call.fail(error)

    def _request_next_call(self, path: str | None, event: Event) -> None:
        """Accept another call with the callback of `event`, unless the server is stopping."""
        with self._accept_lock:
            if self._is_accepting:
                self._core.request_call(path, event.tag)

    def _is_at_hard_limit(self, path: str) -> bool:
        """Return whether to reject a call of `path`, which bypasses load shedding, to bound memory."""
        if path == WATCH_PATH and len(self.health.watchers) >= self._max_open_calls:
            return True
        return self._count_active_calls() >= _HARD_LIMIT_FACTOR * self._max_open_calls

    def _count_active_calls(self) -> int:
        """Count the open calls, other than subscribed health watchers."""
        return len(self.open_calls) - len(self.health.watchers)

    def _admit_call(self, call: Call) -> None:
        """Check the token and the number of open calls. Raise ServiceError to reject `call`."""
        if self._count_active_calls() > self._max_open_calls:
            raise OverloadedError(_TOO_MANY_CALLS_MESSAGE)
        if self._authenticator.requires_token and call.method.permission:
            self._authenticator.authorize_request(
                call.handle.get_metadata("authorization"), call.method.permission
            )
            call.grant = current_grant.get()

    def _start_stream(self, call: StreamCall) -> None:
        """Start `call`. Raise OverloadedError if its method has too many open streams."""
        streams = self._streams[id(call.method)]
        if len(streams) >= (limit := call.method.max_streams or 0):
            raise OverloadedError(f"The server is at its limit of {limit} open streams. Try again shortly.")
        streams.add(call)
        call.start(streams.discard)

    def _reject_unknown_method(self, event: Event) -> None:
        """End a call of a method that is not registered."""
        if handle := ServerCall.from_event(event):
            self._request_next_call(None, event)
            handle.finish(bool, None, grpc.StatusCode.UNIMPLEMENTED, "This server has no such method.")

    def _cancel_idle_calls(self) -> None:
        """Cancel the calls that have waited too long for their client, sooner if many lack a request."""
        # Measure up to the previous sweep: after a stall of the loop, the clients' events are still queued.
        now, self._previous_sweep_time = self._previous_sweep_time, perf_counter()
        timeout = self._limits.stream_idle_seconds
        is_saturated = self._count_active_calls() > self._limits.waiting_calls
        request_timeout = min(timeout, _SATURATED_IDLE_TIMEOUT_SECONDS) if is_saturated else timeout
        for call in list(self.open_calls):
            since = call.waiting_since
            if since is not None and now - since > (request_timeout if call.is_awaiting_request else timeout):
                call.handle.cancel()


def _reject_waiting_calls(_: Sequence[bytes]) -> NoReturn:
    """Fail a block of the calls beyond `waiting_calls`."""
    raise OverloadedError("The server has too many calls waiting. Try again shortly.")


def _load_server_credentials(security: SecuritySettings) -> grpc.ServerCredentials:
    """Read the TLS files. Require client certificates if `security.tls_client_ca` is set."""
    key_and_certificate = read_secret(str(security.tls_key)), read_secret(str(security.tls_cert))
    client_ca = read_secret(security.tls_client_ca) if security.tls_client_ca else None
    return grpc.ssl_server_credentials([key_and_certificate], client_ca, require_client_auth=bool(client_ca))
