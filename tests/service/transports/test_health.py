from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from rulewood_service import Server
from tests.service.support import OWNER, with_limits


@pytest.fixture
def health_stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield HealthStub(channel)


def test_health_status_is_reported_by_service_name(health_stub):
    valid_request, unknown_request = (
        HealthCheckRequest(service=name) for name in ("rulewood.v1.ModelService", "other")
    )
    assert health_stub.Check(valid_request, timeout=5).status == HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError) as exc_info:
        health_stub.Check(unknown_request, timeout=5)
    assert exc_info.value.code() is grpc.StatusCode.NOT_FOUND
    assert next(health_stub.Watch(unknown_request, timeout=5)).status == HealthCheckResponse.SERVICE_UNKNOWN


@with_limits(streams=1, slow_calls=1)
def test_watch_streams_do_not_occupy_threads(health_stub):
    watchers = [health_stub.Watch(HealthCheckRequest(), timeout=20) for _ in range(100)]
    assert {next(watcher).status for watcher in watchers} == {HealthCheckResponse.SERVING}


def test_short_lived_watch_streams_do_not_block_calls(health_stub, client):
    def read_first_status(_):
        watcher = health_stub.Watch(HealthCheckRequest(), timeout=10)
        status = next(watcher).status
        watcher.cancel()
        return status

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(read_first_status, range(400))) == {HealthCheckResponse.SERVING}
    assert client.predict("credit", OWNER).prediction == "good"


def test_shutdown_sends_not_serving_and_closes_watch_streams(store):
    with Server(store, port=0, http_port=0) as server:
        channel = grpc.insecure_channel(server.address)
        watchers = [HealthStub(channel).Watch(HealthCheckRequest(), timeout=30) for _ in range(100)]
        assert {next(watcher).status for watcher in watchers} == {HealthCheckResponse.SERVING}
        for watcher in watchers[::2]:
            watcher.cancel()
    with channel:
        for watcher in watchers[1::2]:
            assert [response.status for response in watcher] == [HealthCheckResponse.NOT_SERVING]
