"""Stopped workers and supervisors, port conflicts, rejected HTTP requests and client connections."""

import asyncio
import multiprocessing
import os
import signal
import socket
import time
from contextlib import ExitStack, closing, suppress

import pytest

from rulewood.errors import OptionError
from rulewood_service import AsyncClient, Client, OverloadedError, UnavailableError
from rulewood_service.server import app, workers
from rulewood_service.transports.ports import ServerPorts, create_listener
from tests.service.support import OWNER, fetch_http, get_metric_values, wait_until, with_limits


def test_stopped_worker_is_replaced(store, monkeypatch):
    def is_answered():
        with suppress(UnavailableError):
            return client.predict("credit", OWNER).prediction == "good"

    with workers.WorkerSupervisor(store, app.ServerSettings(), "127.0.0.1", 0, 0, 1) as server:
        (worker,) = (child for child in multiprocessing.active_children() if child.name == "rulewood-worker")
        with monkeypatch.context() as patch:
            patch.setattr(workers, "_HANG_TIMEOUT_SECONDS", 0.1)
            patch.setattr(workers, "_REPLY_TIMEOUT_SECONDS", 0.2)
            os.kill(worker.pid, signal.SIGSTOP)
            wait_until(lambda: worker.exitcode == -signal.SIGKILL)
        with Client(server.address) as client:
            wait_until(is_answered, 60)
        assert get_metric_values(server, "worker_restarts_total") == [1]


def test_scrapes_fail_and_scoring_continues_while_supervisor_is_silent(store, monkeypatch):
    monkeypatch.setattr(workers, "_SCRAPE_TIMEOUT_SECONDS", 0.1)
    supervisor_pipe, worker_pipe = multiprocessing.Pipe()
    scrape_client, settings = (
        workers._ScrapeClient(worker_pipe),
        app.ServerSettings(app.ServerLimits(http_calls=1)),
    )
    with (
        supervisor_pipe,
        worker_pipe,
        closing(ServerPorts.reserve("127.0.0.1", 0, 0)) as ports,
        app.run_server(store, settings, ports, scrape_client.collect_metrics),
    ):
        assert [fetch_http(ports.http_address, "/metrics")[0] for _ in range(3)] == [503] * 3
        assert fetch_http(ports.http_address, "/v2/models/credit")[0] == 200
        for samples in (["overdue"], ["current"]):
            supervisor_pipe.send(samples)
        assert scrape_client.collect_metrics() == ["current"]


@pytest.mark.parametrize("is_shared", [True, False])
def test_shared_port_is_held_before_any_worker_listens(is_shared):
    with (
        closing(ServerPorts.reserve("127.0.0.1", 0, 0, is_shared=True)) as ports,
        pytest.raises(OptionError, match="Cannot listen"),
    ):
        ServerPorts.reserve("127.0.0.1", ports.grpc_port, 0, is_shared=is_shared)
    ServerPorts.reserve("127.0.0.1", ports.grpc_port, 0, is_shared=is_shared).close()


@with_limits(http_calls=1)
def test_http_429_is_counted_under_its_method(server):
    host, _, port = server.http_address.partition(":")
    with socket.create_connection((host, port)) as stalled:
        stalled.sendall(
            b"POST /v2/models/credit/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        )
        wait_until(lambda: fetch_http(server.http_address, "/v2/models/credit")[0] == 429)
        assert fetch_http(server.http_address, "/unknown")[0] == 429
        for method in ("HttpModelMetadata", "HttpOther"):
            assert get_metric_values(server, "calls_total", method=method, status="RESOURCE_EXHAUSTED") == [1]


def test_server_metadata_accepts_trailing_slash(server):
    assert fetch_http(server.http_address, "/v2/") == (200, fetch_http(server.http_address, "/v2")[1])


def test_each_client_opens_its_own_connection():
    with create_listener("127.0.0.1", 0) as listener, ExitStack() as stack:
        listener.settimeout(5)
        for _ in range(3):
            client = stack.enter_context(Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.05))
            with pytest.raises(Exception, match="Deadline"):
                client.models()
        assert len({stack.enter_context(listener.accept()[0]).getpeername() for _ in range(3)}) == 3


def test_client_retries_its_connection_with_short_backoff():
    with create_listener("127.0.0.1", 0) as listener:
        listener.settimeout(5)
        with Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.05) as client:
            start_time = time.monotonic()
            for _ in range(4):  # With gRPC's default backoff, the fourth attempt comes after 5 s.
                with pytest.raises(Exception, match=r"Deadline|connect"):
                    client.models()
                listener.accept()[0].close()
                time.sleep(0.05)
            assert time.monotonic() - start_time < 3


def test_channel_options_override_the_defaults(server):
    async def list_models():
        async with AsyncClient(server.address, channel_options=list(options.items())) as client:
            await client.models()

    options = {"grpc.max_receive_message_length": 1}
    with Client(server.address, channel_options=options) as client, pytest.raises(OverloadedError):
        client.models()
    with pytest.raises(OverloadedError):
        asyncio.run(list_models())
