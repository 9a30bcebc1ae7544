"""The server's OpenTelemetry spans, and the clients' propagation of the current trace."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from rulewood.errors import OptionError
from rulewood_service import AsyncClient, Client, InvalidRequestError, Server, UnavailableError
from rulewood_service.client.calls import PREDICT_STREAM_METHOD, serialize_stream_request
from rulewood_service.observability.tracing import open_tracer
from rulewood_service.runtime.prediction_service import PredictionService
from tests.service.process import run_server
from tests.service.support import OWNER, wait_until
from tests.service.transports.inference_support import (
    AGES,
    HOMES,
    INFER,
    PREDICT,
    build_raw_request,
    call_grpc,
    send_http,
)

TRACE_ID, PARENT_ID = 0x4BF92F3577B34DA6A3CE929D0E0E4736, 0xF067AA0BA902B7
HEADERS = {"traceparent": f"00-{TRACE_ID:032x}-{PARENT_ID:016x}-01"}
MODEL_ATTRIBUTES = {"rulewood.model.name": "credit", "rulewood.model.version": 1}


@pytest.fixture
def exporter(monkeypatch):
    """Return the exporter of a provider that is global for this test only."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter


@pytest.fixture
def server(exporter, store):
    with Server(store, port=0, http_port=0) as server:
        yield server


def take_span(exporter):
    """Wait for one span, and remove it from `exporter`."""
    wait_until(exporter.get_finished_spans)
    (span,) = exporter.get_finished_spans()
    exporter.clear()
    assert span.kind is trace.SpanKind.SERVER
    return span


def test_grpc_spans_continue_the_trace_of_both_clients(server, client, exporter):
    async def call_async_client():
        async with AsyncClient(server.address) as async_client:
            await async_client.predict("credit", OWNER)
            spans.append(take_span(exporter))
            assert len([outcome async for outcome in async_client.predict_stream("credit", [OWNER] * 2)]) == 2
            spans.append(take_span(exporter))

    with (
        TracerProvider(shutdown_on_exit=False).get_tracer("caller").start_as_current_span("parent") as parent
    ):
        answer = client.predict("credit", OWNER, subject_id="subject-1")
        spans = [take_span(exporter)]
        client.predict_batch("credit", [{}, OWNER])
        spans.append(take_span(exporter))
        assert len(list(client.predict_stream("credit", [OWNER] * 3))) == 3
        spans.append(take_span(exporter))
        asyncio.run(call_async_client())
    methods = ["Predict", "PredictBatch", "PredictStream", "Predict", "PredictStream"]
    assert [span.name for span in spans] == [f"rulewood.v1.PredictionService/{method}" for method in methods]
    assert {
        (span.context.trace_id, span.parent.span_id, span.attributes["rpc.grpc.status_code"])
        for span in spans
    } == {(parent.context.trace_id, parent.context.span_id, 0)}
    assert dict(spans[0].attributes) == MODEL_ATTRIBUTES | {
        "rpc.system": "grpc",
        "rpc.service": "rulewood.v1.PredictionService",
        "rpc.method": "Predict",
        "rpc.grpc.status_code": 0,
        "rulewood.decision.id": answer.decision_id,
    }
    assert MODEL_ATTRIBUTES.items() <= spans[1].attributes.items()
    assert call_grpc(server, "ServerLive")[0] == "OK"
    assert call_grpc(server, "ModelInfer", build_raw_request(bytes(16)))[0] == "OK"
    span = take_span(exporter)
    assert span.parent is None
    assert MODEL_ATTRIBUTES.items() <= span.attributes.items()


def test_http_spans_continue_the_trace(server, exporter):
    assert send_http(server, "/v2/health/live")[0] == 200
    _, answer = send_http(server, PREDICT, {"record": OWNER, "subject_id": "subject-1"}, HEADERS)
    span = take_span(exporter)
    assert (span.context.trace_id, span.parent.span_id) == (TRACE_ID, PARENT_ID)
    assert span.name == "POST /v1/models/{model}/predict"
    assert dict(span.attributes) == MODEL_ATTRIBUTES | {
        "http.request.method": "POST",
        "http.route": "/v1/models/{model}/predict",
        "http.response.status_code": 200,
        "url.scheme": "http",
        "url.path": PREDICT,
        "rulewood.decision.id": answer["decision_id"],
    }
    for path, body in (
        (PREDICT, {"records": [{}, OWNER]}),
        (INFER, {"inputs": [AGES, HOMES]}),
        (INFER, {"inputs": [AGES, HOMES], "parameters": {"binary_data_output": True}}),
    ):
        assert send_http(server, path, body, {"traceparent": "malformed"})[0] == 200
        span = take_span(exporter)
        assert span.parent is None
        assert MODEL_ATTRIBUTES.items() <= span.attributes.items()


def test_failed_calls_have_a_status_but_no_record_value(server, client, exporter, monkeypatch):
    record = OWNER | {"age": "confidential"}
    with pytest.raises(InvalidRequestError, match="confidential"):
        client.predict("credit", record)
    spans = [take_span(exporter)]
    send_http(server, f"{PREDICT}?confidential", {"record": record})
    spans.append(take_span(exporter))

    def raise_unavailable(*_):
        raise UnavailableError("confidential")

    monkeypatch.setattr(PredictionService, "predict_records", raise_unavailable)
    with pytest.raises(UnavailableError):
        client.predict("credit", OWNER)
    spans.append(take_span(exporter))
    send_http(server, PREDICT, {"record": OWNER})
    spans.append(take_span(exporter))
    assert [span.attributes["rpc.grpc.status_code"] for span in spans[::2]] == [3, 14]
    assert [span.attributes["http.response.status_code"] for span in spans[1::2]] == [400, 503]
    assert [span.status.is_ok for span in spans] == [True, True, False, False]
    assert not any("confidential" in span.to_json() for span in spans)


def test_cancelled_stream_ends_its_span(server, exporter):
    is_cancelled = threading.Event()

    def iter_requests():
        yield serialize_stream_request("credit", OWNER)
        is_cancelled.wait(10)

    with grpc.insecure_channel(server.address) as channel:
        responses = channel.stream_stream(PREDICT_STREAM_METHOD)(iter_requests(), timeout=10)
        next(responses)
        responses.cancel()
        is_cancelled.set()
        assert take_span(exporter).attributes["rpc.grpc.status_code"] == grpc.StatusCode.CANCELLED.value[0]


@pytest.mark.parametrize("variable", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_PROTOCOL"])
def test_invalid_variable_is_named_unless_the_sdk_is_disabled(monkeypatch, variable):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv(variable, "unknown")
    with pytest.raises(OptionError, match=f"{variable}.*'unknown'"), open_tracer():
        pass
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with open_tracer() as tracer:
        assert tracer is None


def test_shutdown_does_not_wait_for_an_unresponsive_collector(monkeypatch):
    monkeypatch.setattr("rulewood_service.observability.spans._SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
        with open_tracer() as tracer:
            tracer.start_span("call", HEADERS.get, {}).end({}, None)
        with listener.accept()[0] as connection:
            (thread,) = (thread for thread in threading.enumerate() if thread.name == "rulewood-span-export")
            connection.recv(2**16)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            thread.join()


def test_opentelemetry_is_not_imported_when_tracing_is_off(store, url):
    script = f"""
import sys
from rulewood_service import Client, Server
from rulewood_store import Store
from urllib.request import urlopen
with Store({url!r}) as store, Server(store, port=0, http_port=0) as server, Client(server.address) as client:
    client.predict("credit", {OWNER!r})
    urlopen(f"http://{{server.http_address}}/v2")
print([name for name in sys.modules if name.startswith("opentelemetry")])
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120) == b"[]\n"


def test_workers_export_their_spans_before_they_exit(store, url, tmp_path):
    resource_spans = []

    class CollectorHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            resource_spans.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), CollectorHandler) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        environment = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
            "OTEL_SERVICE_NAME": "scoring",
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
        }
        try:
            with run_server(url, tmp_path, "--workers", 2, env=environment) as server:
                for _ in range(6):
                    assert send_http(server, PREDICT, {"record": OWNER}, HEADERS)[0] == 200
                with Client(server.address) as client:
                    client.predict("credit", OWNER)
        finally:
            collector.shutdown()
    spans = [span for resource in resource_spans for scope in resource.scope_spans for span in scope.spans]
    assert sorted(int.from_bytes(span.trace_id) == TRACE_ID for span in spans) == [False] + [True] * 6
    attributes = {item.key: item.value.string_value for item in resource_spans[0].resource.attributes}
    assert attributes["service.name"] == "scoring"
