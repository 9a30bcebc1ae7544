"""Throughput and latency of records over gRPC and JSON, against MLServer and Triton.

The servers alternate, and the median round is reported.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median, quantiles
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from benchmarks.harness import check_result, scale_count
from benchmarks.measurements import Comparison, compare_with_limit
from benchmarks.servers import (
    MODEL_COUNT,
    Endpoint,
    frame_messages,
    start_mlserver,
    start_rulewood_server,
    start_triton,
)
from benchmarks.synthetic import SyntheticDataset, get_datasets

if TYPE_CHECKING:
    from rulewood.model import Model

_ROUND_COUNT, _CONCURRENCY = 3, 32
_CHECKED_ROW_COUNT, _BATCH_SIZE, _LARGE_BATCH_SIZE = 200, 100, 10_000
_MLSERVER, _TRITON = "MLServer", "Triton"
_SLOW_LOAD_SECONDS = 4


def run_benchmark() -> Iterator[Comparison]:
    """Yield the throughputs, the latencies, the worker memory and the startup time."""
    training_set, _ = get_datasets(100_000)
    test_set = training_set.get_test_set().head(_CHECKED_ROW_COUNT)
    with (
        TemporaryDirectory() as directory,
        start_rulewood_server(Path(directory), training_set, test_set) as (server, model),
        start_mlserver(Path(directory, "mlserver"), training_set, test_set) as mlserver,
    ):
        with start_triton(Path(directory, "triton"), training_set, test_set) as triton:
            yield from _compare_throughputs(server, mlserver, triton, model, test_set)
        with (
            TemporaryDirectory() as other,
            start_rulewood_server(Path(other), training_set, test_set, "--no-journal-sync") as (
                unsynced_server,
                _,
            ),
        ):
            yield from _compare_latencies(server, unsynced_server, mlserver)
        yield from _measure_sustained_load(server, mlserver)
        yield from _measure_isolation(server, Path(directory), training_set)


def _run_rounds(*measurements: Callable[[], float]) -> list[float]:
    """Run `measurements` in turn `_ROUND_COUNT` times, and return the median of each."""
    rounds = [[measure() for measure in measurements] for _ in range(_ROUND_COUNT)]
    return list(map(median, zip(*rounds, strict=True)))


def _measure_rate(endpoint: Endpoint, request_count: int) -> float:
    """Return the requests per second for varied records."""
    return endpoint.run_varied_load_test(scale_count(request_count), _CONCURRENCY)[0]


def _compare_throughputs(
    server: Endpoint, mlserver: Endpoint, triton: Endpoint, model: "Model", test_set: SyntheticDataset
) -> Iterator[Comparison]:
    """Yield the throughput of single records, batches, streams and JSON."""
    from rulewood_service.client import calls

    records = test_set.to_records()
    batch_call = calls.build_predict_batch_call("model0", records[:_BATCH_SIZE], {})
    batch = replace(server, method=batch_call.method, request=batch_call.request, record_count=_BATCH_SIZE)
    actual = [
        answer.decision for answer in batch_call.parse_response(batch.send_requests([batch.request])[0])
    ]
    check_result(
        actual == [model.predict_one(record).decision for record in records[:_BATCH_SIZE]],
        "batch answers match",
    )
    json_server, json_peer = _create_json_endpoints(server, mlserver, model, test_set)
    stream_requests = [calls.build_predict_call("model0", record, {}).request for record in records]
    for endpoint in server, mlserver, triton, json_server, json_peer:
        _measure_rate(endpoint, 500)  # Warm-up.
    rate, peer_rate, triton_rate, batch_rate, stream_rate, json_rate, json_peer_rate = _run_rounds(
        partial(_measure_rate, server, 30_000),
        partial(_measure_rate, mlserver, 3_000),
        partial(_measure_rate, triton, 6_000),
        lambda: _BATCH_SIZE * batch.run_load_test(scale_count(1_000), 4)[0],
        partial(_measure_stream_rate, server, stream_requests),
        partial(_measure_rate, json_server, 10_000),
        partial(_measure_rate, json_peer, 2_000),
    )
    label = f"Single-record throughput, concurrency {_CONCURRENCY}"
    yield Comparison(label, rate, peer_rate, _MLSERVER, "requests/s", 10, True)
    yield Comparison(f"{label}, against Triton", rate, triton_rate, _TRITON, "requests/s", 4, True)
    label = f"PredictBatch of {_BATCH_SIZE}, against single records"
    yield Comparison(label, batch_rate, peer_rate, _MLSERVER, "records/s", 60, True)
    yield Comparison(
        "PredictStream, against single records", stream_rate, peer_rate, _MLSERVER, "records/s", 60, True
    )
    label = f"JSON single-record throughput, concurrency {_CONCURRENCY}"
    yield Comparison(label, json_rate, json_peer_rate, _MLSERVER, "requests/s", 4, True)


def _create_json_endpoints(
    server: Endpoint, mlserver: Endpoint, model: "Model", test_set: SyntheticDataset
) -> list[Endpoint]:
    """Return the REST endpoint of each server, after checking its answers."""
    records, rows = test_set.to_records(), test_set.to_matrix().tolist()
    tensors = ({"name": "x", "datatype": "FP32", "shape": [1, len(row)], "data": row} for row in rows)
    bodies = [json.dumps({"record": record}).encode() for record in records]
    peer_bodies = [json.dumps({"inputs": [tensor]}).encode() for tensor in tensors]
    count = len(server.varied_requests)
    server = replace(server, method="/v1/models/model0/predict", varied_requests=bodies[:count])
    mlserver = replace(mlserver, method="/v2/models/model0/infer", varied_requests=peer_bodies[:count])
    actual = [json.loads(server.post_json(body))["decision"] for body in bodies]
    check_result(actual == [model.predict_one(record).decision for record in records], "JSON answers match")
    labels = [json.loads(mlserver.post_json(body))["outputs"][0]["data"][0] for body in peer_bodies]
    check_result(test_set.compute_accuracy(labels) > 0.7, "MLServer's test accuracy over REST > 0.7")
    return [server, mlserver]


def _measure_stream_rate(server: Endpoint, requests: Sequence[bytes]) -> float:
    """Return the records per second of four streams at a time, each of which sends `requests` ten times."""
    stream, stream_count = replace(server, method=f"{server.method}Stream"), 16
    initial_count = _read_metric(server, 'calls_total{method="PredictStream",status="OK"}')
    report, _ = stream.run_h2load(frame_messages(requests) * 10, f"-n {stream_count}", 4)
    record_count = _read_metric(server, 'calls_total{method="PredictStream",status="OK"}') - initial_count
    check_result(record_count == 10 * len(requests) * stream_count, "every streamed record is scored")
    return 10 * len(requests) * float(re.findall(r"([\d.]+) req/s", report)[0])


def _read_metric(server: Endpoint, sample_name: str) -> float:
    """Return the value of one of Rulewood's Prometheus samples."""
    return float(
        re.findall(rf"^rulewood_{re.escape(sample_name)} (\S+)", server.fetch_metrics(), re.MULTILINE)[0]
    )


def _compare_latencies(
    server: Endpoint, unsynced_server: Endpoint, mlserver: Endpoint
) -> Iterator[Comparison]:
    """Yield the mean latency of one request at a time, with and without a flush to disk."""
    latency, unsynced_latency, peer_latency = _run_rounds(
        *(
            lambda endpoint=endpoint: mean(endpoint.run_varied_load_test(scale_count(2_000), 1)[1])
            for endpoint in (server, unsynced_server, mlserver)
        )
    )
    label = "Single-record mean latency, concurrency 1"
    yield Comparison(label, latency, peer_latency, _MLSERVER, "µs", 2, False)
    yield Comparison(f"{label}, --no-journal-sync", unsynced_latency, peer_latency, _MLSERVER, "µs", 4, False)


def _measure_sustained_load(server: Endpoint, mlserver: Endpoint) -> Iterator[Comparison]:
    """Yield the memory around a million calls, the age of the unshipped log, and the startup time."""
    initial_mb = server.read_rss_mb()
    server.run_varied_load_test(request_count := scale_count(1_000_000), _CONCURRENCY)
    journal_age, final_mb = _read_metric(server, "journal_age_seconds"), server.read_rss_mb()
    yield Comparison("Worker memory (RSS)", final_mb, mlserver.read_rss_mb(), _MLSERVER, "MB", 1, False)
    label = f"Worker memory (RSS) after {request_count:,} more requests"
    yield compare_with_limit(label, final_mb, initial_mb * 1.02, "MB", "the limit is 2% growth")
    yield compare_with_limit("Age of the oldest unshipped decision after those requests", journal_age, 2, "s")
    label = f"Server startup time, {MODEL_COUNT} models"
    yield compare_with_limit(label, server.startup_seconds, 3, "s")
    yield Comparison(label, server.startup_seconds, mlserver.startup_seconds, _MLSERVER, "s", None, False)


def _measure_isolation(
    server: Endpoint, directory: Path, training_set: SyntheticDataset
) -> Iterator[Comparison]:
    """Yield the p99 latency of single records while large batches, or MBR calls, run without a pause."""
    import rulewood
    from rulewood_service.client import calls
    from rulewood_store import Store

    with Store(f"sqlite:///{directory}/store.db") as store:
        store.publish(
            "neighbours", rulewood.train(training_set.to_frame(), "y", "mbr", positive=1, holdout=0)
        )
    records = training_set.head(_LARGE_BATCH_SIZE).to_records()
    slow_calls = {
        f"batches of {len(records):,}": calls.build_predict_batch_call("model0", records, {}),
        "MBR batches of 100": calls.build_predict_batch_call("neighbours", records[:_BATCH_SIZE], {}),
    }
    for name, call in slow_calls.items():
        slow_server = replace(server, method=call.method)
        slow_server.send_requests([call.request])  # This loads the model.
        with ThreadPoolExecutor() as executor:
            duration = f"-D {_SLOW_LOAD_SECONDS}"
            slow_load = executor.submit(slow_server.run_h2load, frame_messages([call.request]), duration, 1)
            _, latencies = server.run_h2load(frame_messages([server.request]), duration, 1)
        slow_count = len(slow_load.result()[1])
        check_result(slow_count > 0, f"{name} complete during the measurement")
        p99_ms = quantiles(latencies, n=100)[-1] / 1000
        yield compare_with_limit(
            f"Single-record p99 latency during {name}", p99_ms, 5, "ms", f"{slow_count} of them ran"
        )
