import signal
import threading
from collections import Counter

import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rulewood_service import Client, Server
from rulewood_service.client.calls import build_predict_batch_call
from rulewood_service.runtime.limits import ServerLimits
from rulewood_service.runtime.prediction_service import PredictionService
from tests.drills.load import assert_logged_once, generate_load, open_dedicated_channel
from tests.service.process import run_server
from tests.service.support import OWNER, build_cutoff_model, fetch_http, wait_until


def test_calls_succeed_during_fifty_promotions(store, tmp_path):
    with run_server(store.url, tmp_path) as server, generate_load(server.address) as load:
        for version in range(2, 52):
            store.publish("credit", build_cutoff_model(30 if version % 2 else 40), promote=True)
            wait_until(lambda version=version: load.answers[-1].version == version)
    assert load.failures == []
    actual = {(answer.version, answer.prediction) for answer in load.answers}
    assert actual == {(version, "good" if version % 2 else "bad") for version in range(1, 52)}
    assert_logged_once(store, load)


def test_two_replicas_log_to_one_postgresql_store(postgres, store, tmp_path):
    with (
        run_server(store.url, tmp_path, "--journal", "one") as first_server,
        run_server(store.url, tmp_path, "--journal", "two", "--journal-sync") as second_server,
        generate_load(first_server.address, second_server.address, thread_count=2) as load,
    ):
        store.publish("credit", build_cutoff_model(40), promote=True)
        wait_until(
            lambda: len({answer.decision_id[:20] for answer in load.answers if answer.version == 2}) == 2
        )
    assert load.failures == []
    assert len(store.decisions.verify().heads) == 2
    assert_logged_once(store, load)


@pytest.mark.parametrize("flags", [(), ("--workers", 2)], ids=["single_process", "workers"])
def test_sigterm_completes_and_logs_in_flight_calls(store, journal, tmp_path, flags):
    def iter_records():
        yield OWNER
        wait_until(lambda: load.failures)  # Wait until the server rejects new calls.
        yield OWNER

    with (
        run_server(store.url, tmp_path, "--journal", journal, *flags) as server,
        generate_load(server.address) as load,
        Client(server.address) as client,
    ):
        stream = client.predict_stream("credit", iter_records(), timeout=30)
        load.answers.append(next(stream))
        server.process.send_signal(signal.SIGTERM)
        (last_answer,) = stream
        load.answers.append(last_answer)
        assert server.process.wait(30) == 0
    assert not list(journal.iterdir())
    assert_logged_once(store, load)


def test_overload_is_rejected_immediately_while_health_checks_pass(store, monkeypatch):
    call, release = build_predict_batch_call("credit", [OWNER] * 50, {}), threading.Event()
    predict_batch = PredictionService.predict_batch
    # Admitted calls block until all the other calls have been rejected.
    monkeypatch.setattr(
        PredictionService, "predict_batch", lambda *arguments: release.wait(60) and predict_batch(*arguments)
    )
    with (
        Server(store, port=0, http_port=0, limits=ServerLimits(slow_calls=6)) as server,
        open_dedicated_channel(server.address) as channel,
    ):
        futures = [channel.unary_unary(call.method).future(call.request, timeout=60) for _ in range(40)]
        try:
            wait_until(lambda: sum(future.done() for future in futures) == 34)
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
            assert health.status == health.SERVING
            assert fetch_http(server.http_address, "/v2/health/ready")[0] == 200
        finally:
            release.set()
        status_counts = Counter(future.code() for future in futures)
    assert status_counts == {StatusCode.OK: 6, StatusCode.RESOURCE_EXHAUSTED: 34}
    assert store.decisions.count("credit") == 6 * 50
