"""The console command."""

import signal
from contextlib import suppress
from queue import SimpleQueue
from typing import Annotated, Any

import typer

from rulewood.errors import RulewoodError
from rulewood.options import build_options
from rulewood_cli.output.terminal import print_notice
from rulewood_cli.parameters.common import Host, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_service.console.app import create_console_app
from rulewood_service.security.access import Authenticator, SecuritySettings
from rulewood_service.server.process import configure_logging
from rulewood_service.transports.http.server import run_http_server
from rulewood_service.transports.ports import create_listener, format_address
from rulewood_store import Store


@add_option_flags([SecuritySettings])
def run_command(
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port. 0 selects a free port.")] = 8090,
    store_url: StoreUrl = None,
    **options: Any,
) -> None:
    """Serve a read-only web console of models, rules, checks and decisions, until it is stopped."""
    configure_logging()
    security = build_options(SecuritySettings, options)
    authenticator = Authenticator(security, allow_basic_auth=True)
    authenticator.check_bind_address(host)
    received_signals: SimpleQueue[int] = SimpleQueue()
    for stop_signal in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop_signal, lambda signal_number, _: received_signals.put(signal_number))
    with Store(store_url) as store, create_listener(host, port) as listener:
        # The first kernel is slow to load, so load one before the first request.
        for name, _ in list(store.aliases())[:1]:
            with suppress(RulewoodError):  # The model's page reports the error.
                store.load(name).warm_up()
        address = format_address(*listener.getsockname()[:2])
        with run_http_server(create_console_app(store, authenticator, host), listener, security):
            print_notice(f"The console is at {'https' if security.tls_cert else 'http'}://{address}/")
            received_signals.get()
