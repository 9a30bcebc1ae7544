"""The part of grpcio's private interface that `completion_queue.py` uses.

If a test here fails after an upgrade of grpcio, adapt that module or lower the bound in pyproject.toml.
"""

import socket
import time
from operator import attrgetter

import grpc
import pytest
from grpc._cython import cygrpc

from rulewood_service.transports.grpc.completion_queue import (
    CompletionQueueServer,
    ServerCall,
    get_message,
    has_succeeded,
)

PRIVATE_NAMES = (
    "Call.cancel",
    "Call.start_server_batch",
    "CompletionQueue.poll",
    "CompletionType.queue_timeout",
    "ReceiveCloseOnServerOperation.cancelled",
    "ReceiveMessageOperation.message",
    "SendInitialMetadataOperation",
    "SendMessageOperation",
    "SendStatusFromServerOperation",
    "Server.add_http2_port",
    "Server.cancel_all_calls",
    "Server.destroy",
    "Server.register_completion_queue",
    "Server.register_method",
    "Server.request_call",
    "Server.request_registered_call",
    "Server.shutdown",
    "Server.start",
    "StatusCode.ok",
    "WriteFlag.buffer_hint",
)


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_private_name_exists(name):
    try:
        attrgetter(name)(cygrpc)
    except AttributeError:
        pytest.fail(f"grpcio {grpc.__version__} has no `cygrpc.{name}`, which completion_queue.py uses.")


def test_server_credentials_wrap_core_credentials():
    assert isinstance(
        grpc.ssl_server_credentials([(b"key", b"chain")])._credentials, cygrpc.ServerCredentials
    )


def test_each_operation_of_a_call_has_its_event():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    server, events = CompletionQueueServer(address, None, {"grpc.so_reuseport": 0}, ["/test/Echo"]), []

    def wait_for_event(operation):
        message = f"`{operation}` had no successful event with grpcio {grpc.__version__}."
        assert server.run_next_callback(time.time() + 10), message
        assert has_succeeded(events[-1]), message
        return events.pop()

    assert not server.run_next_callback(0)
    server.request_call("/test/Echo", events.append)
    with grpc.insecure_channel(address) as channel:
        responses = channel.unary_stream("/test/Echo")(b"request", metadata=[("key", "value")], timeout=20)
        call = ServerCall.from_event(wait_for_event("request_call"))
        assert (call.get_metadata("key"), call.get_metadata("absent")) == ("value", "")
        call.receive_message(events.append)
        assert get_message(wait_for_event("receive_message")) == b"request"
        call.receive_message(events.append)
        assert get_message(wait_for_event("receive_message")) is None
        for message, has_more in ((b"first", True), (b"second", True), (b"third", False)):
            call.send_message(message, has_more, events.append)
            wait_for_event("send_message")
        call.finish(events.append, None, grpc.StatusCode.NOT_FOUND, "détails")
        wait_for_event("finish")
        assert [next(responses) for _ in range(3)] == [b"first", b"second", b"third"]
        assert (responses.code(), responses.details()) == (grpc.StatusCode.NOT_FOUND, "détails")
    call.release()
    server.shut_down(events.append)
    wait_for_event("shut_down")
    server.destroy()
