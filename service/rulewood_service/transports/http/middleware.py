"""ASGI middleware for host and origin checks, authentication and the HTTP concurrency limit."""

from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rulewood_service.errors import ForbiddenError, OverloadedError, ServiceError
from rulewood_service.security.access import Authenticator, Permission, is_loopback
from rulewood_service.transports.status import to_http_status


def _create_json_error_response(error: ServiceError) -> Response:
    """Convert `error` to a JSON response, with a Bearer challenge if its status is 401."""
    status = to_http_status(error.code)
    return JSONResponse(
        {"error": str(error)}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None
    )


class AccessMiddleware:
    """Rejects cross-site, unauthorized and excess requests before they reach a route."""

    def __init__(
        self,
        app: ASGIApp,
        authenticator: Authenticator,
        host: str,
        get_permission: Callable[[str, str], Permission | None],
        max_in_flight: int,
        create_error_response: Callable[[ServiceError], Response] = _create_json_error_response,
        record_rejection: Callable[[Scope, ServiceError], None] | None = None,
    ) -> None:
        """Wrap `app`.

        Args:
            app: The ASGI application to protect.
            authenticator: Checks each request's token.
            host: The address that the server is bound to.
            get_permission: Maps an HTTP method and path to the required permission. If it returns None, as
                for a health check, the request bypasses every check.
            max_in_flight: The maximum number of concurrent requests. Metrics scrapes are not counted.
            create_error_response: Builds the response for a rejected request.
            record_rejection: Counts a rejected request in the metrics.
        """
        self._app, self._authenticator, self._get_permission, self._max_in_flight = (
            app,
            authenticator,
            get_permission,
            max_in_flight,
        )
        self._require_loopback_host = is_loopback(host) and not (
            authenticator.requires_token or authenticator.security.insecure or authenticator.security.tls_cert
        )
        self._create_error_response, self._in_flight_count = create_error_response, 0
        self._record_rejection = record_rejection

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (permission := self._get_permission(scope["method"], scope["path"])) is None:
            return await self._app(scope, receive, send)
        try:
            self._admit_request(Headers(scope=scope), permission)
            if permission == "metrics":
                return await self._app(scope, receive, send)
        except ServiceError as error:
            if self._record_rejection:
                self._record_rejection(scope, error)
            return await self._create_error_response(error)(scope, receive, send)
        self._in_flight_count += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._in_flight_count -= 1

    def _admit_request(self, headers: Headers, permission: Permission) -> None:
        """Check the Host, Origin and Authorization headers and the load. Raise ServiceError to reject."""
        # A web page can reach loopback, either with a cross-origin request or by DNS rebinding.
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if self._require_loopback_host and not is_loopback(_parse_hostname(host)):
            raise ForbiddenError(
                "The Host header must name a loopback host. Behind a proxy, set the server's insecure option."
            )
        if origin is not None and origin.partition("://")[2] != host:
            raise ForbiddenError("Cross-origin requests are not allowed.")
        self._authenticator.authorize_request(headers.get("authorization"), permission)
        if permission != "metrics" and self._in_flight_count >= self._max_in_flight:
            raise OverloadedError(
                f"The server is at its limit of {self._max_in_flight} HTTP calls. Try again shortly."
            )


def _parse_hostname(host: str) -> str:
    """Return the hostname in the Host header value `host`, or "" if it is malformed."""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
