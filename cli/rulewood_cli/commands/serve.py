"""The serve command."""

import signal
from queue import SimpleQueue
from typing import Annotated, Any

import typer

from rulewood.options import build_options
from rulewood_cli.output.terminal import print_notice, print_warning
from rulewood_cli.parameters.common import Host, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_service.decision_log.settings import LogSettings
from rulewood_service.feature_lookup.settings import CustomerSettings
from rulewood_service.runtime.limits import ServerLimits
from rulewood_service.security.access import SecuritySettings
from rulewood_service.server.process import configure_logging, freeze_heap, tune_process


@add_option_flags([CustomerSettings, LogSettings, SecuritySettings, ServerLimits])
def run_command(
    host: Host = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The gRPC port. 0 selects a free port.")
    ] = 50051,
    http_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port for REST, /metrics and health checks.")
    ] = 8080,
    workers: Annotated[
        int | None, typer.Option(min=1, max=256, help="The number of supervised worker processes.")
    ] = None,
    store_url: StoreUrl = None,
    **options: Any,
) -> None:
    """Serve predictions over gRPC and REST, and export metrics. Promotions apply without a restart."""
    tune_process()  # Must precede the imports below, which start threads.
    from rulewood_service.server.app import Server, ServerSettings
    from rulewood_service.server.workers import WorkerSupervisor
    from rulewood_store import Store

    configure_logging()
    limits, security = build_options(ServerLimits, options), build_options(SecuritySettings, options)
    log_settings, customer_settings = (
        build_options(LogSettings, options),
        build_options(CustomerSettings, options),
    )
    settings = limits, security, log_settings, customer_settings
    received_signals: SimpleQueue[int] = SimpleQueue()  # Unlike an Event, this is safe in a signal handler.
    with Store(store_url) as store:
        server = (
            WorkerSupervisor(store, ServerSettings(*settings), host, port, http_port, workers)
            if workers
            else Server(store, host, port, http_port, *settings)
        )
        signal.signal(signal.SIGTERM, lambda signal_number, _: received_signals.put(signal_number))
        with server:
            signal.signal(signal.SIGINT, lambda signal_number, _: received_signals.put(signal_number))
            freeze_heap()
            if not store.aliases():
                print_warning(
                    f"The store at {store.location} has no models yet. Add one with `rulewood train`."
                )
            metrics_url = f"{'https' if security.tls_cert else 'http'}://{server.http_address}/metrics"
            print_notice(f"Serving gRPC on {server.address}, and metrics on {metrics_url}")
            received_signals.get()
            print_notice("Stopping once the calls in flight have finished.")
