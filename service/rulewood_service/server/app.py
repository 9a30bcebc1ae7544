"""A single-process server: the gRPC and HTTP transports over one prediction service."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Self

from rulewood.utils.database_timeouts import set_response_timeout
from rulewood_service.decision_log.settings import LogSettings
from rulewood_service.feature_lookup.reader import CustomerReader
from rulewood_service.feature_lookup.settings import CustomerSettings
from rulewood_service.feature_lookup.table import check_customer_table
from rulewood_service.observability.metrics import MetricSample
from rulewood_service.observability.tracing import open_tracer
from rulewood_service.periodic_task import PeriodicTask
from rulewood_service.runtime.dispatcher import Dispatcher
from rulewood_service.runtime.limits import ServerLimits
from rulewood_service.runtime.model_cache import POLL_INTERVAL_SECONDS
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.security.access import Authenticator, SecuritySettings
from rulewood_service.transports.grpc.server import GrpcServer
from rulewood_service.transports.http.server import create_http_app, run_http_server
from rulewood_service.transports.ports import ServerPorts
from rulewood_service.transports.struct_decoding import decode_structs
from rulewood_store import Store

DRAIN_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class ServerSettings:
    """All settings groups of a server."""

    limits: ServerLimits = field(default_factory=ServerLimits)
    security: SecuritySettings = field(default_factory=SecuritySettings)
    log: LogSettings = field(default_factory=LogSettings)
    customers: CustomerSettings = field(default_factory=CustomerSettings)


class Server:
    """An in-process server for the models in a store, over gRPC and HTTP.

    Use it as a context manager. Entering it returns once the aliased versions are loaded and warmed up.
    Exiting it reports not ready, drains the calls in flight and flushes the decision log.

    Args:
        store: The model store. Its aliases are polled, so changes apply without a restart.
        host: The address to bind. A non-loopback address requires TLS and authentication, unless
            `security.insecure` is set.
        port: The gRPC port, or 0 for any free port.
        http_port: The port for HTTP scoring, health checks and metrics, or 0 for any free port.
        limits: The request size and concurrency limits. Defaults to `ServerLimits()`.
        security: The TLS and token settings. By default both are disabled, unless the environment variable
            RULEWOOD_TOKENS holds tokens.
        log: The decision log settings. By default the log is enabled.
        customers: The customer table for `Lookup`. By default there is none.

    Attributes:
        address: The gRPC address as `host:port`, set on entry.
        http_address: The HTTP address as `host:port`, set on entry.

    Raises:
        OptionError: On entry, if a port cannot be bound or a setting is invalid.
        StoreUnavailableError: On entry, if the store cannot be reached.
    """

    address: str
    http_address: str

    def __init__(
        self,
        store: Store,
        host: str = "127.0.0.1",
        port: int = 50051,
        http_port: int = 8080,
        limits: ServerLimits | None = None,
        security: SecuritySettings | None = None,
        log: LogSettings | None = None,
        customers: CustomerSettings | None = None,
    ) -> None:
        self._store, self._bind_arguments = store, (host, port, http_port)
        self._settings = ServerSettings(
            limits or ServerLimits(),
            security or SecuritySettings(),
            log or LogSettings(),
            customers or CustomerSettings(),
        )
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            ports = stack.enter_context(reserve_ports(self._store, self._settings, *self._bind_arguments))
            stack.enter_context(run_server(self._store, self._settings, ports))
            self.address, self.http_address = ports.address, ports.http_address
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()


@contextmanager
def reserve_ports(
    store: Store, settings: ServerSettings, host: str, port: int, http_port: int, *, is_shared: bool = False
) -> Iterator[ServerPorts]:
    """Check the security settings, the store and the customer table, then yield the reserved ports."""
    authenticator = Authenticator(settings.security)
    authenticator.check_bind_address(host)
    with set_response_timeout(settings.limits.store_timeout_seconds):
        store.aliases()  # Fail fast: a store that is unreachable at startup usually means a wrong URL.
        if settings.customers.is_enabled:
            check_customer_table(settings.customers)
    with closing(ServerPorts.reserve(host, port, http_port, is_shared=is_shared)) as ports:
        yield ports


@contextmanager
def run_server(
    store: Store,
    settings: ServerSettings,
    ports: ServerPorts,
    collect_all_metrics: Callable[[], Iterable[MetricSample]] | None = None,
) -> Iterator[PredictionService]:
    """Serve on `ports` for the duration of the block, and yield the prediction service.

    On exit, report not ready, drain the calls in flight, and then flush the decision log.
    `collect_all_metrics` supplies the samples for `/metrics`, and defaults to those of this process.
    """
    with ExitStack() as stack:
        # Each `PeriodicTask` that is created under the timeout inherits it. The caller's block must not.
        with set_response_timeout(settings.limits.store_timeout_seconds):
            service = _start_server(stack, store, settings, ports, collect_all_metrics)
        yield service


def _start_server(
    stack: ExitStack,
    store: Store,
    settings: ServerSettings,
    ports: ServerPorts,
    collect_all_metrics: Callable[[], Iterable[MetricSample]] | None,
) -> PredictionService:
    """Start the service and its transports, and register their shutdown on `stack`."""
    authenticator = Authenticator(settings.security)
    customers = CustomerReader(settings.customers) if settings.customers.is_enabled else None
    tracer = stack.enter_context(open_tracer())  # It closes last, so the collector cannot delay the log.
    service = stack.enter_context(PredictionService(store, settings.limits, settings.log, customers))
    # On shared ports, load the models before listening, while the other workers serve. A single worker
    # listens first, so that it answers health checks while loading.
    if ports.is_shared:
        store.aliases()  # Fail during a store outage, rather than accept calls with no models loaded.
        service.registry.refresh_aliases()
    decode_structs([b""])  # Compile the kernel before the first call.
    dispatcher = stack.enter_context(closing(Dispatcher(service)))
    app = create_http_app(
        service, dispatcher, authenticator, ports.host, collect_all_metrics or service.collect_metrics, tracer
    )
    stack.enter_context(run_http_server(app, ports.http_listener, authenticator.security))
    grpc_server = GrpcServer(service, dispatcher, authenticator, ports, tracer)
    stack.callback(grpc_server.stop, DRAIN_TIMEOUT_SECONDS)
    service.registry.refresh_aliases()
    stack.enter_context(PeriodicTask(service.registry.refresh_aliases, POLL_INTERVAL_SECONDS))

    def set_ready(is_ready: bool) -> None:
        """Set the readiness that the HTTP and gRPC health checks report."""
        if is_ready != service.is_ready:
            service.is_ready = is_ready
            grpc_server.health.set_status(is_serving=is_ready)

    def update_readiness() -> None:
        """Report the result of `check_readiness`. It has its own thread, which no store call blocks."""
        set_ready(service.check_readiness())

    update_readiness()
    stack.callback(set_ready, False)
    stack.enter_context(PeriodicTask(update_readiness, POLL_INTERVAL_SECONDS))
    return service
