"""Wraps handlers as HTTP endpoints, with body size limits, a read timeout and call metrics."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, TypeAlias

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from rulewood_service.errors import InvalidRequestError, OverloadedError
from rulewood_service.runtime.dispatcher import BlockHandler, Dispatcher, handle_separately
from rulewood_service.runtime.limits import require_slow_call_thread, thread_state
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.security.access import current_grant
from rulewood_service.transports.status import get_error_status, to_http_status

Endpoint: TypeAlias = Callable[[Request], Awaitable[Response]]

_GZIP_OR_DEFLATE_WBITS = 32 + zlib.MAX_WBITS


def create_json_response(content: object, status: int = 200) -> Response:
    """Return an HTTP response with `content` encoded as JSON."""
    return Response(msgspec.json.encode(content), status, media_type="application/json")


@contextmanager
def translate_json_errors() -> Iterator[None]:
    """Re-raise JSON parsing and validation errors as InvalidRequestError."""
    try:
        yield
    except RecursionError:
        raise InvalidRequestError("The body is nested too deeply.") from None
    except (ValueError, msgspec.DecodeError) as error:
        detail = str(error).encode(errors="replace").decode()
        raise InvalidRequestError(f"The body cannot be read: {detail}.") from None


class HttpRequest:
    """An HTTP request with its body, as a `PendingRequest`. Its `data` is itself."""

    __slots__ = ("_future", "body", "grant", "handler", "request")

    def __init__(
        self, request: Request, body: bytes, handler: BlockHandler, future: asyncio.Future[Any]
    ) -> None:
        self.request, self.body, self.handler, self._future = request, body, handler, future
        self.grant = current_grant.get()

    @property
    def data(self) -> "HttpRequest":
        return self

    @property
    def is_compressed(self) -> bool:
        return self.request.headers.get("content-encoding", "identity") != "identity"

    def complete(self, result: Response | Exception) -> None:
        if not thread_state.is_loop:
            with suppress(RuntimeError):  # The server has stopped.
                self._future.get_loop().call_soon_threadsafe(self.complete, result)
        elif not self._future.done():
            self._future.set_result(result)

    def defer(self) -> object:
        return self

    def is_abandoned(self) -> bool:
        return self._future.done()


class HttpEndpointFactory:
    """Creates endpoints whose requests run as one group for each iteration of the event loop."""

    def __init__(self, service: PredictionService, dispatcher: Dispatcher) -> None:
        self._service, self._limits, self._dispatcher = service, service.limits, dispatcher
        self._ready_requests: list[HttpRequest] = []

    def create_endpoint(self, method: str, handler: Callable[[Request, bytes], Response]) -> Endpoint:
        """Return an endpoint that calls `handler(request, body)`. `method` is its label in the metrics."""
        return self.create_block_endpoint(
            method, handle_separately(lambda call: handler(call.request, self.get_body(call)))
        )

    def create_block_endpoint(self, method: str, handler: BlockHandler) -> Endpoint:
        """Return an endpoint whose `handler` maps each `HttpRequest` of a block to a response or an error."""
        record_call = self._service.get_call_metrics(method).record_call

        async def handle_request(request: Request) -> Response:
            """Read the body, wait for the group, and convert an error to a JSON response."""
            start_time, loop = perf_counter(), asyncio.get_running_loop()
            try:
                body, future = await self._read_body(request), loop.create_future()
            except Exception as error:
                result: Response | Exception = error
            else:
                if not self._ready_requests:
                    loop.call_soon(self._run_ready_requests)
                self._ready_requests.append(HttpRequest(request, body, handler, future))
                result = await future
            status = "OK"
            if isinstance(result, Exception):
                code, message = get_error_status(result)
                status, result = code.name, create_json_response({"error": message}, to_http_status(code))
            record_call(status, perf_counter() - start_time)
            return result

        handle_request.__name__ = method  # It becomes the route's name, which labels a rejected request.
        return handle_request

    def _run_ready_requests(self) -> None:
        """Run the requests whose bodies have arrived as one group."""
        thread_state.is_loop = True
        requests, self._ready_requests = self._ready_requests, []
        self._dispatcher.run_group(requests)

    async def _read_body(self, request: Request) -> bytes:
        """Read the request body, up to `message_bytes` and within `stream_idle_seconds`."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._limits.stream_idle_seconds):
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))
                    body += chunk
        except (TimeoutError, ClientDisconnect):
            raise InvalidRequestError("The body did not arrive in time.") from None
        return bytes(body)

    def get_body(self, call: HttpRequest) -> bytes:
        """Return the body of `call`, decompressing gzip or deflate up to `message_bytes`, off the loop."""
        if not call.is_compressed:
            return call.body
        require_slow_call_thread()
        try:
            body = zlib.decompressobj(_GZIP_OR_DEFLATE_WBITS).decompress(
                call.body, self._limits.message_bytes + 1
            )
        except zlib.error:
            raise InvalidRequestError("A compressed body must be gzip or deflate.") from None
        self._check_size(len(body))
        return body

    def _check_size(self, size: int) -> None:
        """Raise OverloadedError if `size` exceeds `message_bytes`."""
        if size > (limit := self._limits.message_bytes):
            raise OverloadedError(f"The body is larger than the limit of {limit:,} bytes.")
