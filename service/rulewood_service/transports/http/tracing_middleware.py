"""ASGI middleware that gives each HTTP request a server span."""

from http import HTTPMethod
from typing import TYPE_CHECKING

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rulewood_service.observability.tracing import MAX_INSPECTED_RESPONSE_BYTES

if TYPE_CHECKING:
    from rulewood_service.observability.spans import ServerSpan, ServerTracer

_UNTRACED_PATHS = frozenset({"/metrics", "/v2/health/live", "/v2/health/ready"})


class _Answer(msgspec.Struct):
    """The fields of a JSON answer that a span records."""

    model: str = ""
    version: int = 0
    decision_id: str = ""


class _ScoringResponse(_Answer):
    """The fields that a span records of an answer, a batch or an Open Inference Protocol response."""

    outcomes: list[_Answer] = []
    model_name: str = ""
    model_version: str = ""
    parameters: dict[str, str] = {}


_decode_response = msgspec.json.Decoder(_ScoringResponse).decode


class TracingMiddleware:
    """Traces every request but health checks and metrics scrapes. It is installed only if tracing is on."""

    def __init__(self, app: ASGIApp, tracer: "ServerTracer") -> None:
        self._app, self._tracer = app, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _UNTRACED_PATHS:
            return await self._app(scope, receive, send)
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "_OTHER"
        span = self._tracer.start_span(
            method,
            Headers(scope=scope).get,
            {"http.request.method": method, "url.scheme": scope["scheme"], "url.path": scope["path"]},
        )
        status, json_length = 500, None

        async def send_and_inspect(message: Message) -> None:
            nonlocal status, json_length
            await send(message)
            if message["type"] == "http.response.start":
                status = message["status"]
                json_length = dict(message["headers"]).get(b"inference-header-content-length")
            elif status == 200 and method == "POST" and span.is_recording:
                _record_model(span, message["body"][: json_length and int(json_length)])

        try:
            await self._app(scope, receive, send_and_inspect)
        finally:
            attributes: dict[str, str | int] = {"http.response.status_code": status}
            if route := scope.get("route"):
                attributes["http.route"] = route.path
            span.end(attributes, str(status) if status >= 500 else None, route and f"{method} {route.path}")


def _record_model(span: "ServerSpan", body: bytes) -> None:
    """Copy the model, version and decision ID of the JSON response `body` to `span`."""
    if len(body) > MAX_INSPECTED_RESPONSE_BYTES:
        return
    response = _decode_response(body)
    if response.model_name:
        batch_id = response.parameters.get("decision_id", "")
        span.set_model(response.model_name, int(response.model_version), batch_id)
    elif answer := next((answer for answer in (response, *response.outcomes) if answer.model), None):
        span.set_model(answer.model, answer.version, answer.decision_id)
