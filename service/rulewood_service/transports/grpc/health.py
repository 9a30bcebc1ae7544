"""The standard gRPC health service."""

import threading
from collections.abc import Collection
from time import perf_counter

from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from rulewood_service.errors import ServiceError
from rulewood_service.security.access import UNRESTRICTED_GRANT
from rulewood_service.transports.grpc.calls import Call, CallTracker, Method
from rulewood_service.transports.grpc.completion_queue import Event, ServerCall, get_message
from rulewood_service.v1.wire_pb2 import WireHealthList


class HealthService:
    """Implements `Check`, `List` and `Watch` of the health service, with one status for all `services`."""

    def __init__(self, services: Collection[str]) -> None:
        self._services = ["", *services]  # The empty name refers to the entire server.
        self._status: int = HealthCheckResponse.NOT_SERVING
        self.is_closing = False
        self.watchers: set[WatchCall] = set()

    def set_status(self, *, is_serving: bool) -> None:
        """Set the serving status and notify every watcher."""
        self._status = HealthCheckResponse.SERVING if is_serving else HealthCheckResponse.NOT_SERVING
        for watcher in self.watchers.copy():
            watcher.send_update()

    def close(self) -> None:
        """End every `Watch` call, because an open one would delay shutdown."""
        self._status, self.is_closing = HealthCheckResponse.NOT_SERVING, True
        self.set_status(is_serving=False)

    def check_status(self, data: bytes) -> bytes:
        """Handle `Check`. Raise ServiceError for a service that is not registered."""
        if (service := HealthCheckRequest.FromString(data).service) not in self._services:
            raise ServiceError.from_status(StatusCode.NOT_FOUND, "This server has no such service.")
        return self.serialize_status(service)

    def list_statuses(self, _: bytes) -> bytes:
        """Handle `List`."""
        return WireHealthList(
            statuses={name: self.serialize_status(name) for name in self._services}
        ).SerializeToString()

    def serialize_status(self, service: str) -> bytes:
        """Return the `HealthCheckResponse` of `service`, which is SERVICE_UNKNOWN if it is not registered."""
        status = self._status if service in self._services else HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse(status=status).SerializeToString()


class WatchCall(Call):
    """A `Watch` call, which sends the status whenever it changes."""

    def __init__(
        self, tracker: CallTracker, method: Method, handle: ServerCall, health: HealthService
    ) -> None:
        super().__init__(tracker, method, handle, UNRESTRICTED_GRANT)
        self._health, self._lock = health, threading.Lock()
        self._service, self._is_sending = "", False
        self._last_sent: bytes | None = None
        handle.watch_close(self._close)
        handle.receive_message(self._subscribe)

    def send_update(self, send_event: Event = None) -> None:
        """Send the status if it has changed, or else end the call if the server is stopping."""
        with self._lock:
            if self._is_closed or (self._is_sending and send_event is None):
                return
            is_last, status = self._health.is_closing, self._health.serialize_status(self._service)
            self._is_sending = is_last or status != self._last_sent
            self.waiting_since = perf_counter() if self._is_sending else None
            if status != self._last_sent:
                self._last_sent = status
                self.handle.send_message(status, False, self.send_update)
            elif is_last:
                self.handle.finish(self._release)

    def _subscribe(self, event: Event) -> None:
        """Parse the request, and send the first status."""
        if (data := get_message(event)) is None:
            return self._reject_absent_request(event)
        self.is_awaiting_request = False
        try:
            self._service = HealthCheckRequest.FromString(data).service
        except DecodeError as error:
            return self.fail(error)
        if not self._is_closed:
            self._health.watchers.add(self)
        return self.send_update()

    def _close(self, event: Event) -> None:
        """Unsubscribe."""
        self._release(event)
        self._health.watchers.discard(self)
