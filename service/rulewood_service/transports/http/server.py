"""The HTTP server: scoring, metrics and health checks."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import uvicorn
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import Scope

from rulewood.errors import OptionError
from rulewood_service.errors import ServiceError
from rulewood_service.observability.metrics import MetricSample, SampleCollector
from rulewood_service.runtime.dispatcher import Dispatcher
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.security.access import Authenticator, Permission, SecuritySettings, current_grant
from rulewood_service.transports.http.endpoints import HttpEndpointFactory
from rulewood_service.transports.http.inference_routes import create_inference_routes
from rulewood_service.transports.http.json_routes import create_predict_route
from rulewood_service.transports.http.middleware import AccessMiddleware
from rulewood_service.transports.http.openapi.document import create_openapi_route
from rulewood_service.transports.http.tracing_middleware import TracingMiddleware

if TYPE_CHECKING:
    from rulewood_service.observability.spans import ServerTracer


def create_http_app(
    service: PredictionService,
    dispatcher: Dispatcher,
    authenticator: Authenticator,
    host: str,
    collect_metrics: Callable[[], Iterable[MetricSample]],
    tracer: "ServerTracer | None" = None,
) -> Starlette:
    """Build the ASGI application. `host` is the bind address, and `collect_metrics` supplies `/metrics`."""

    def export_metrics(request: Request) -> Response:
        """Return the Prometheus exposition, omitting the models that the caller may not access."""
        registry, grant = CollectorRegistry(), current_grant.get()
        visible_samples = [
            sample
            for sample in collect_metrics()
            if sample.model_name is None or grant.allows_model(sample.model_name)
        ]
        registry.register(SampleCollector(lambda: visible_samples))
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), media_type=content_type)

    async def check_live(_: Request) -> Response:
        return JSONResponse({"live": True})

    async def check_ready(_: Request) -> Response:
        return JSONResponse({"ready": service.is_ready}, 200 if service.is_ready else 503)

    def record_rejection(scope: Scope, error: ServiceError) -> None:
        """Count a request that the middleware rejected, under the method label of its route."""
        names = (route.name for route in scope["app"].routes if route.matches(scope)[0] is Match.FULL)
        method = next((name for name in names if name.startswith("Http")), "HttpOther")
        service.get_call_metrics(method).record_call(error.code.name, 0)

    monitoring_routes = [
        Route("/metrics", export_metrics),
        Route("/v2/health/live", check_live),
        Route("/v2/health/ready", check_ready),
    ]
    access_middleware = Middleware(
        AccessMiddleware,
        authenticator,
        host,
        _get_required_permission,
        service.limits.http_calls,
        record_rejection=record_rejection,
    )
    endpoint_factory = HttpEndpointFactory(service, dispatcher)
    return Starlette(
        routes=[
            *monitoring_routes,
            create_predict_route(service, endpoint_factory),
            *create_inference_routes(service, endpoint_factory),
            create_openapi_route(service, endpoint_factory, authenticator.requires_token),
        ],
        middleware=[Middleware(TracingMiddleware, tracer), access_middleware]
        if tracer
        else [access_middleware],
        exception_handlers={HTTPException: _handle_http_exception},
    )


def _handle_http_exception(_: Request, error: Any) -> Response:
    """Report an unknown path or method as JSON, which the Open Inference Protocol requires of all errors."""
    return JSONResponse({"error": f"{error.detail}."}, error.status_code, error.headers)


def _get_required_permission(method: str, path: str) -> Permission | None:
    """Return the permission that a request requires, or None for a health check."""
    if path in ("/v2/health/live", "/v2/health/ready"):
        return None
    return "metrics" if path == "/metrics" else "predict" if method == "POST" else "schema"


@contextmanager
def run_http_server(app: Starlette, listener: socket.socket, security: SecuritySettings) -> Iterator[None]:
    """Serve `app` on `listener` with uvicorn, on a background thread, for the duration of the block.

    Raises:
        OptionError: If the TLS certificate, key or client CA cannot be loaded.
    """
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=5,
        ssl_certfile=security.tls_cert,
        ssl_keyfile=security.tls_key,
        ssl_ca_certs=security.tls_client_ca,
        ssl_cert_reqs=ssl.CERT_REQUIRED if security.tls_client_ca else ssl.CERT_NONE,
    )
    try:
        config.load()
    except OSError as error:
        raise OptionError(
            f"The TLS certificate, key or client CA cannot be used: {error.strerror}."
        ) from None
    # Accepted connections inherit TCP_NODELAY. Without it, each body is delayed 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="rulewood-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
