import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rulewood import RulewoodError
from rulewood_service import Client, DeadlineError, OverloadedError, Server, ServiceError, UnavailableError
from tests.service.support import (
    OWNER,
    build_cutoff_model,
    fetch_http,
    get_metric_values,
    wait_until,
    with_limits,
)


def is_healthy(server):
    with grpc.insecure_channel(server.address) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
    return response.status == response.SERVING


def open_stream(client):
    """Open a stream and read one answer. Return its input queue, which None closes, and its iterator."""
    records = SimpleQueue()
    records.put(OWNER)
    outcomes = client.predict_stream("credit", iter(records.get, None), timeout=30)
    assert next(outcomes).prediction == "good"
    return records, outcomes


def test_stream_limit_rejects_extra_streams_but_not_unary_calls(server, client):
    streams = [open_stream(client) for _ in range(64)]
    with pytest.raises(OverloadedError, match="64 open streams"):
        list(client.predict_stream("credit", [OWNER]))
    assert client.predict("credit", OWNER).prediction == "good"
    assert is_healthy(server)
    for records, outcomes in streams:
        records.put(None)
        assert list(outcomes) == []
    assert len(list(client.predict_stream("credit", [OWNER]))) == 1


@with_limits(stream_idle_seconds=2, streams=1)
def test_idle_stream_is_cancelled_and_releases_its_permit(client):
    records, outcomes = open_stream(client)
    with pytest.raises(ServiceError) as exc_info:
        next(outcomes)
    records.put(None)
    assert exc_info.value.code is grpc.StatusCode.CANCELLED

    def try_new_stream():
        with suppress(OverloadedError):
            return list(client.predict_stream("credit", [OWNER]))

    wait_until(try_new_stream)


def start_call_without_request(channel, method, release):
    return channel.stream_unary(method).future(iter(release.wait, True), timeout=30)


parametrize_methods = pytest.mark.parametrize(
    "method",
    [
        "/rulewood.v1.PredictionService/Predict",
        *(f"/grpc.health.v1.Health/{name}" for name in ("Check", "Watch")),
    ],
)


@with_limits(stream_idle_seconds=0.3)
@parametrize_methods
def test_call_without_request_is_cancelled_after_idle_timeout(server, method):
    with grpc.insecure_channel(server.address) as channel:
        release = threading.Event()
        assert (
            start_call_without_request(channel, method, release).exception().code()
            is grpc.StatusCode.CANCELLED
        )
        release.set()


@parametrize_methods
def test_call_closed_without_request_is_invalid_argument(server, method):
    with grpc.insecure_channel(server.address) as channel:
        error = channel.stream_unary(method).future(iter(()), timeout=30).exception()
        assert error.code() is grpc.StatusCode.INVALID_ARGUMENT


@with_limits(waiting_calls=32)
def test_idle_calls_are_cancelled_early_when_many_are_open(server, client):
    with grpc.insecure_channel(server.address) as channel:
        # Calls that start before the channel is ready can arrive in any order.
        grpc.channel_ready_future(channel).result(10)
        release = threading.Event()
        idle_calls = [
            start_call_without_request(channel, "/rulewood.v1.PredictionService/Predict", release)
            for _ in range(100)
        ]
        assert idle_calls[0].exception().code() is grpc.StatusCode.CANCELLED
        assert client.predict("credit", OWNER).prediction == "good"
        release.set()


@with_limits(slow_calls=3)
def test_slow_model_load_does_not_block_loaded_models(store, server, client, monkeypatch):
    store.publish("credit", build_cutoff_model(40))
    release, load_model = threading.Event(), store.load
    monkeypatch.setattr(store, "load", lambda reference: release.wait(20) and load_model(reference))
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(client.predict, "credit@2", OWNER) for _ in range(4)]
        rejected_future = next(as_completed(futures))
        assert isinstance(rejected_future.exception(), OverloadedError)
        assert client.predict("credit", OWNER).version == 1
        assert is_healthy(server)
        release.set()
        assert [future.result().version for future in futures if future is not rejected_future] == [2, 2, 2]


@with_limits(slow_calls=3)
def test_batches_blocked_on_store_do_not_block_other_batches(store, server, client, monkeypatch):
    store.publish("credit", build_cutoff_model(40))
    release, load_model = threading.Event(), store.load
    monkeypatch.setattr(store, "load", lambda reference: release.wait(20) and load_model(reference))
    for _ in range(3):
        with Client(server.address, timeout=0.3) as short_timeout_client, pytest.raises(DeadlineError):
            short_timeout_client.predict_batch("credit@2", [OWNER])
    assert client.predict_batch("credit", [OWNER])[0].version == 1
    release.set()
    wait_until(lambda: get_metric_values(server, "loaded_version", version="2"))
    assert client.predict_batch("credit@2", [OWNER])[0].version == 2


@with_limits(batch_records=3, record_fields=5, message_bytes=2000)
def test_requests_over_size_limits_are_rejected(client):
    assert len(client.predict_batch("credit", [OWNER] * 3)) == 3
    with pytest.raises(OverloadedError, match="4 records, and the limit is 3"):
        client.predict_batch("credit", [OWNER] * 4)
    with pytest.raises(OverloadedError, match="6 fields"):
        client.predict("credit", OWNER | dict.fromkeys("abcd"))
    with pytest.raises(OverloadedError, match="2000"):
        client.predict("credit", OWNER | {"note": "x" * 2000})


@pytest.mark.parametrize(("option", "attribute"), [("port", "address"), ("http_port", "http_address")])
def test_port_in_use_fails_startup(store, server, option, attribute):
    bound_address = getattr(server, attribute)
    ports = {"port": 0, "http_port": 0, option: int(bound_address.removeprefix("127.0.0.1:"))}
    with (
        pytest.raises(RulewoodError, match=f"{bound_address}: Address already in use"),
        Server(store, **ports),
    ):
        pass


def test_unresponsive_server_raises_deadline_error():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.2) as client,
        pytest.raises(DeadlineError),
    ):
        client.models()


def test_serve_command_runs_until_sigterm(url, store):
    program = Path(sys.executable).with_name("rulewood")
    command = [program, "serve", "--store", url, "--port", "0", "--http-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            banner = next(line for line in process.stderr if line.startswith("Serving"))
            address, http_address = re.findall(r"127\.0\.0\.1:\d+", banner)
            assert fetch_http(http_address, "/v2/health/ready")[0] == 200
            with Client(address) as client:
                assert client.predict("credit", OWNER).prediction == "good"
                process.send_signal(signal.SIGTERM)
                assert process.wait(20) == 0
                with pytest.raises(UnavailableError):
                    client.predict("credit", OWNER)
        finally:
            process.kill()


def test_unknown_path_returns_json_404(server):
    assert fetch_http(server.http_address, "/v2/nothing") == (404, '{"error":"Not Found."}')
