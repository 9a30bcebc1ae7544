import multiprocessing
import os
import signal
from contextlib import closing
from multiprocessing.context import SpawnProcess
from pathlib import Path
from unittest.mock import Mock

import grpc
import pytest

from rulewood_service import Client
from rulewood_service.client.calls import build_predict_call
from rulewood_service.decision_log.settings import LogSettings
from rulewood_service.server import app
from rulewood_service.server.workers import WorkerSupervisor
from rulewood_service.transports.ports import ServerPorts
from rulewood_store import StoreUnavailableError
from tests.service.process import run_server
from tests.service.support import OWNER, get_metric_values, wait_until


def call_on_new_connections(address, count):
    call = build_predict_call("credit", OWNER, {})
    for _ in range(count):
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            channel.unary_unary(call.method)(call.request, timeout=10)


def is_running(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_workers_share_ports_and_killed_worker_is_restarted(store, url, tmp_path, shell):
    with run_server(url, tmp_path, "--workers", 2) as server:
        call_on_new_connections(server.address, 30)
        assert get_metric_values(server, "calls_total", method="Predict", status="OK") == [30]
        assert get_metric_values(server, "loaded_version") == [1]
        port = server.address.rpartition(":")[2]
        assert "Cannot listen" in shell.run_failing(
            "serve", "--store", url, "--port", port, "--http-port", 0, "--workers", 2
        )

        os.kill(server.get_worker_pids()[0], signal.SIGKILL)
        wait_until(lambda: len(server.get_worker_pids()) == 3)
        wait_until(lambda: get_metric_values(server, "workers") == [2], 60)
        call_on_new_connections(server.address, 10)
        assert get_metric_values(server, "calls_total", method="Predict", status="OK") == [40]
        assert get_metric_values(server, "worker_restarts_total") == [1]
    assert server.process.returncode == 0
    assert not any(map(is_running, server.get_worker_pids()))


def test_workers_exit_when_supervisor_is_killed(store, url, tmp_path):
    with run_server(url, tmp_path, "--workers", 1) as server, Client(server.address) as client:
        assert client.predict("credit", OWNER).decision_id
        server.process.kill()
        wait_until(lambda: not any(map(is_running, server.get_worker_pids())), 30)


def test_worker_startup_failure_stops_server(store, url, shell):
    flags = (
        "--port",
        0,
        "--http-port",
        0,
        "--workers",
        2,
        "--tls-cert",
        "absent.pem",
        "--tls-key",
        "absent.key",
    )
    assert "TLS certificate" in shell.run_failing("serve", "--store", url, *flags)


def test_worker_fails_startup_when_store_is_unavailable(store):
    store.path.rename(store.path.with_name("away.db"))
    ports = ServerPorts.reserve("127.0.0.1", 0, 0, is_shared=True)
    settings = app.ServerSettings(log=LogSettings(no_log=True))
    with closing(ports), pytest.raises(StoreUnavailableError), app.run_server(store, settings, ports):
        pass


def test_worker_restart_is_retried_after_spawn_failure(store, monkeypatch, caplog):
    def list_workers():
        return [child for child in multiprocessing.active_children() if child.name == "rulewood-worker"]

    with WorkerSupervisor(store, app.ServerSettings(), "127.0.0.1", 0, 0, 1) as server:
        (worker,) = list_workers()
        with monkeypatch.context() as patch:
            patch.setattr(SpawnProcess, "start", Mock(side_effect=OSError(12, "Cannot allocate memory")))
            worker.kill()
            wait_until(lambda: "could not start: Cannot allocate memory" in caplog.text)
        with grpc.insecure_channel(server.address, [("grpc.max_reconnect_backoff_ms", 200)]) as channel:
            grpc.channel_ready_future(channel).result(60)
        assert get_metric_values(server, "worker_restarts_total") == [1]
