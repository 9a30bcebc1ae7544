"""Groups, slow calls, connections and shutdown on the gRPC loop."""

import gc
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from rulewood.model import Model
from rulewood_service import Client, Server
from rulewood_service.client.calls import PREDICT_STREAM_METHOD, build_predict_batch_call, build_predict_call
from rulewood_service.runtime.dispatcher import Dispatcher
from rulewood_service.runtime.limits import ServerLimits
from rulewood_service.security.access import UNRESTRICTED_GRANT
from rulewood_service.transports.grpc import server as server_module
from rulewood_service.transports.grpc.calls import Call
from rulewood_service.v1.wire_pb2 import WireHealthList
from tests.service.support import (
    OWNER,
    build_cutoff_model,
    fetch_http,
    get_metric_values,
    wait_until,
    with_limits,
)
from tests.support.lending_models import LOANS, train_model

PREDICT = build_predict_call("credit", OWNER, {})
BLOCKING_RECORD = OWNER | {"is_blocking": True}
HEALTH_SERVICE = "/grpc.health.v1.Health"


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        grpc.channel_ready_future(channel).result(10)
        yield channel


@pytest.fixture
def scoring(monkeypatch):
    """Record the size of each scored block, and block on `BLOCKING_RECORD` until `release` is set."""
    state = SimpleNamespace(blocked=threading.Event(), release=threading.Event(), block_sizes=[])
    predict_many = Model.predict_many

    def predict_after_release(model, records, **options):
        state.block_sizes.append(len(records))
        if BLOCKING_RECORD in records:
            state.blocked.set()
            state.release.wait(20)
        return predict_many(model, records, **options)

    monkeypatch.setattr(Model, "predict_many", predict_after_release)
    yield state
    state.release.set()


def start_call(channel, call, timeout=20):
    return channel.unary_unary(call.method).future(call.request, timeout=timeout)


def run_as_group(channel, scoring, requests):
    """Send each `Predict` request while the loop is blocked, and return their futures."""
    blocking_future = start_call(channel, build_predict_call("credit", BLOCKING_RECORD, {}))
    assert scoring.blocked.wait(10)
    futures = [channel.unary_unary(PREDICT.method).future(request, timeout=20) for request in requests]
    time.sleep(0.3)
    scoring.release.set()
    blocking_future.result()
    return futures


def check_health(channel):
    response = channel.unary_unary(f"{HEALTH_SERVICE}/Check")(b"", timeout=10)
    return HealthCheckResponse.FromString(response).status == HealthCheckResponse.SERVING


def test_group_matches_predict_one_and_invalid_requests_fail_alone(channel, scoring):
    records = [
        {"age": age, "home": home} for age in (None, *range(25, 35)) for home in ("own", "rent", "boat")
    ]
    invalid_requests = {
        b"\xff": StatusCode.INVALID_ARGUMENT,
        b"\x0a\x06credit\x12\x01\xff": StatusCode.INVALID_ARGUMENT,
        build_predict_call("credit", {"age": "old", "home": "own"}, {}).request: StatusCode.INVALID_ARGUMENT,
        build_predict_call("credit", {"age": 1}, {}).request: StatusCode.INVALID_ARGUMENT,
        build_predict_call("other", OWNER, {}).request: StatusCode.NOT_FOUND,
        build_predict_call("credit", OWNER, {"request_id": "x" * 513}).request: StatusCode.RESOURCE_EXHAUSTED,
    }
    requests = [build_predict_call("credit", record, {}).request for record in records]
    requests[10:10] = invalid_requests
    futures = dict(zip(requests, run_as_group(channel, scoring, requests), strict=True))
    assert {request: futures.pop(request).code() for request in invalid_requests} == invalid_requests
    model = build_cutoff_model(30)
    for record, future in zip(records, futures.values(), strict=True):
        answer, expected = PREDICT.parse_response(future.result()), model.predict_one(record)
        assert (answer.prediction, answer.probabilities) == (expected.prediction, expected.probabilities)
        assert [rule.id for rule in answer.rules] == [rule.id for rule in expected.rules]
        assert list(answer.warnings) == list(expected.warnings)
    assert max(scoring.block_sizes) > 10


@with_limits(waiting_calls=8)
def test_ready_calls_beyond_the_limit_are_rejected(channel, scoring):
    codes = [future.code() for future in run_as_group(channel, scoring, [PREDICT.request] * 40)]
    assert set(codes) == {StatusCode.OK, StatusCode.RESOURCE_EXHAUSTED}
    assert max(scoring.block_sizes) == 8


@with_limits(waiting_calls=4)
def test_busy_streams_do_not_cause_rejections_or_large_groups(channel, scoring):
    streams = [
        channel.stream_stream(PREDICT_STREAM_METHOD)(iter([PREDICT.request] * 100), timeout=30)
        for _ in range(16)
    ]
    assert {start_call(channel, PREDICT).code() for _ in range(30)} == {StatusCode.OK}
    assert {len(list(stream)) for stream in streams} == {100}
    assert max(scoring.block_sizes) <= 256


def test_failed_completion_does_not_strand_its_group():
    results = []

    def complete_or_raise(result):
        if result == "unsendable":
            raise ValueError(result)
        results.append(result)

    requests = [
        SimpleNamespace(handler=list, grant=UNRESTRICTED_GRANT, data=data, complete=complete_or_raise)
        for data in ("first", "unsendable", "last")
    ]
    with closing(Dispatcher(SimpleNamespace(log=None, limits=ServerLimits()))) as dispatcher:
        dispatcher.run_group(requests)
    assert list(map(repr, results)) == ["'first'", "ValueError('unsendable')", "'last'"]


@pytest.mark.parametrize(
    "slow_call",
    [
        build_predict_batch_call("credit", [BLOCKING_RECORD], {}),
        build_predict_call("credit@2", BLOCKING_RECORD, {}),
    ],
    ids=["batch", "uncached_version"],
)
def test_quick_calls_are_answered_while_a_slow_call_is_blocked(store, server, channel, scoring, slow_call):
    store.publish("credit", build_cutoff_model(40))
    slow_future = start_call(channel, slow_call)
    assert scoring.blocked.wait(10)
    assert start_call(channel, PREDICT, timeout=5).code() is StatusCode.OK
    assert check_health(channel)
    assert fetch_http(server.http_address, "/v2/health/ready")[0] == 200
    assert not slow_future.done()
    scoring.release.set()
    assert slow_future.code() is StatusCode.OK


@with_limits(slow_calls=1)
def test_stream_of_slow_requests_holds_one_permit_and_keeps_its_order(client):
    ages = [20, 40, 41] * 30
    records = [{"age": age, "home": "own", "note": "x" * 9000 * (age < 41)} for age in ages]
    predictions = [outcome.prediction for outcome in client.predict_stream("credit", records, timeout=20)]
    assert predictions == ["bad" if age < 30 else "good" for age in ages]


def test_failed_and_deferred_calls_are_freed_without_garbage_collection(channel):
    calls = (
        build_predict_batch_call("credit", [OWNER, {}], {}),
        build_predict_call("credit", {}, {}),
        build_predict_call("other", OWNER, {}),
        PREDICT._replace(request=b"\xff"),
    )
    gc.collect()
    gc.disable()
    try:
        for call in calls:
            start_call(channel, call).code()
        wait_until(lambda: not any(issubclass(type(item), Call) for item in gc.get_objects()), 5)
    finally:
        gc.enable()


def test_shutdown_drains_a_call_and_leaves_another_server_running(store, scoring, client):
    with Server(store, port=0, http_port=0) as stopping_server:
        channel = grpc.insecure_channel(stopping_server.address)
        future = start_call(channel, build_predict_batch_call("credit", [BLOCKING_RECORD], {}))
        assert scoring.blocked.wait(10)
        threading.Timer(0.5, scoring.release.set).start()
    with channel:
        assert future.code() is StatusCode.OK
    assert client.predict("credit", OWNER).prediction == "good"


def test_shutdown_cancels_a_stream_and_a_blocked_call_after_the_drain_timeout(store, scoring, monkeypatch):
    monkeypatch.setattr("rulewood_service.server.app.DRAIN_TIMEOUT_SECONDS", 0.2)
    requests, initial_threads = SimpleQueue(), set(threading.enumerate())
    requests.put(PREDICT.request)
    with Server(store, port=0, http_port=0) as server:
        channel = grpc.insecure_channel(server.address)
        stream = channel.stream_stream(PREDICT_STREAM_METHOD)(iter(requests.get, None), timeout=20)
        next(stream)
        future = start_call(channel, build_predict_batch_call("credit", [BLOCKING_RECORD], {}))
        assert scoring.blocked.wait(10)

    def list_server_threads():
        threads = set(threading.enumerate()) - initial_threads
        return [thread.name for thread in threads if thread.name.startswith("rulewood")]

    with channel:
        assert {future.code(), stream.code()} <= {StatusCode.UNAVAILABLE, StatusCode.CANCELLED}
    requests.put(None)
    wait_until(lambda: list_server_threads() == ["rulewood-slow-call"])
    scoring.release.set()
    wait_until(lambda: not list_server_threads())
    assert store.decisions.count("credit") == 1


def test_blocked_slow_call_does_not_prevent_process_exit():
    script = (
        "import threading; from rulewood_service.runtime.slow_call_pool import SlowCallPool;"
        "pool = SlowCallPool(1); pool.submit_job(threading.Event().wait); pool.close()"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


@with_limits(message_bytes=1000)
def test_oversized_messages_are_counted_but_cancelled_calls_are_not(server, channel):
    release = threading.Event()
    for method in (PREDICT.method, PREDICT_STREAM_METHOD):
        expired_call = channel.stream_stream(method)(iter(release.wait, True), timeout=0.1)
        assert expired_call.code() is StatusCode.DEADLINE_EXCEEDED
        assert channel.stream_stream(method)(iter([bytes(1001)]), timeout=10).code() is (
            StatusCode.RESOURCE_EXHAUSTED
        )
    release.set()
    wait_until(lambda: sum(get_metric_values(server, "calls_total", status="RESOURCE_EXHAUSTED")) >= 2)
    assert get_metric_values(server, "calls_total", status="RESOURCE_EXHAUSTED") == [1, 1]
    assert get_metric_values(server, "calls_total", status="INVALID_ARGUMENT") == []
    assert channel.stream_unary(PREDICT.method).future(iter(())).code() is StatusCode.INVALID_ARGUMENT
    wait_until(lambda: get_metric_values(server, "calls_total", status="INVALID_ARGUMENT") == [1])


@with_limits(waiting_calls=1)
def test_health_watchers_are_bounded_and_do_not_block_calls(channel):
    watch, watchers = channel.unary_stream(f"{HEALTH_SERVICE}/Watch"), []
    for _ in range(8):
        watchers.append(watch(HealthCheckRequest().SerializeToString(), timeout=20))
        next(watchers[-1])
    assert watch(b"", timeout=5).code() is StatusCode.RESOURCE_EXHAUSTED
    assert start_call(channel, PREDICT).code() is StatusCode.OK
    assert check_health(channel)


def test_health_list_reports_every_service(channel):
    statuses = WireHealthList.FromString(
        channel.unary_unary(f"{HEALTH_SERVICE}/List")(b"", timeout=5)
    ).statuses
    assert {name: HealthCheckResponse.FromString(status).status for name, status in statuses.items()} == (
        dict.fromkeys(
            (
                "",
                "rulewood.v1.PredictionService",
                "rulewood.v1.ModelService",
                "inference.GRPCInferenceService",
            ),
            HealthCheckResponse.SERVING,
        )
    )


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_lists_and_describes_services(channel, version):
    name = "rulewood.v1.PredictionService"
    reflect = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    requests = ServerReflectionRequest(list_services=""), ServerReflectionRequest(file_containing_symbol=name)
    services, description = reflect(iter(requests), timeout=10)
    assert name in [service.name for service in services.list_services_response.service]
    assert b"PredictBatch" in description.file_descriptor_response.file_descriptor_proto[0]


def test_unknown_method_is_unimplemented(channel):
    assert start_call(channel, PREDICT._replace(method="/other/Method")).code() is StatusCode.UNIMPLEMENTED


@with_limits(connection_age_seconds=0.3)
def test_old_connection_is_closed_but_its_stream_survives(server, channel):
    requests, states = SimpleQueue(), []
    stream = channel.stream_stream(PREDICT_STREAM_METHOD)(iter(requests.get, None), timeout=20)
    channel.subscribe(states.append)
    wait_until(lambda: grpc.ChannelConnectivity.IDLE in states)
    channel.unsubscribe(states.append)
    time.sleep(0.5)
    requests.put(PREDICT.request)
    requests.put(None)
    assert len(list(stream)) == 1
    assert start_call(channel, PREDICT).code() is StatusCode.OK


def count_acknowledged_pings(address, interval_seconds, ping_count):
    """Send HTTP/2 PING frames without a call, and count those acknowledged before a GOAWAY frame."""
    host, port = address.split(":")
    settings_type, ping_type, goaway_type = 4, 6, 7

    def build_frame(frame_type, flags=0, payload=b""):
        return len(payload).to_bytes(3) + bytes([frame_type, flags]) + bytes(4) + payload

    with socket.create_connection((host, int(port)), 10) as connection, connection.makefile("rb") as reader:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + build_frame(settings_type))
        for acknowledged_count in range(ping_count):
            time.sleep(interval_seconds)
            connection.sendall(build_frame(ping_type, payload=bytes(8)))
            while (header := reader.read(9))[3:5] != bytes([ping_type, 1]):
                if not header or header[3] == goaway_type:
                    return acknowledged_count
                reader.read(int.from_bytes(header[:3]))
            reader.read(8)
    return ping_count


def test_keepalives_every_ten_seconds_keep_the_connection(store, monkeypatch):
    """Divide both the server's minimum ping interval and a client's 10 s keepalive interval by 50."""
    monkeypatch.setattr(server_module, "_MIN_PING_INTERVAL_MS", server_module._MIN_PING_INTERVAL_MS // 50)
    with Server(store, port=0, http_port=0) as server:
        assert count_acknowledged_pings(server.address, 10 / 50, 6) == 6
        assert count_acknowledged_pings(server.address, 0, 50) < 50


def test_sampled_reasons_and_lazy_scorers_run_off_the_loop(store, monkeypatch):
    for algorithm in ("tree", "network"):
        store.publish(algorithm, train_model(algorithm, LOANS[:300]).with_policy("CUTOFF probability 0.15"))
    record, thread_names, get_scorer = LOANS.row(0, named=True), [], Model.get_scorer
    loop_thread, slow_thread = "rulewood-grpc", "rulewood-slow-call"

    def record_thread_name(model, reasons):
        thread_names.append(threading.current_thread().name)
        return get_scorer(model, reasons)

    with Server(store, port=0, http_port=0) as server, Client(server.address, timeout=60) as client:
        monkeypatch.setattr(Model, "get_scorer", record_thread_name)
        for name, options, expected in (
            ("tree", {}, loop_thread),
            ("tree", {"reasons": True}, slow_thread),
            ("network", {}, slow_thread),
            ("network", {"reasons": False}, loop_thread),
        ):
            thread_names.clear()
            client.predict(name, record, **options)
            assert set(thread_names) & {loop_thread, slow_thread} == {expected}, (name, options)
