"""Throughput of 1,000-row Open Inference Protocol requests, against MLServer. The setup is `serving`'s.

Both servers receive the same 20 FP32 columns and return the label. MLServer receives one matrix, in typed or
raw encoding, whichever it serves faster. Rulewood receives one raw tensor per column.
"""

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.harness import check_result, run_in_peer_env
from benchmarks.measurements import Comparison
from benchmarks.servers import Endpoint, start_mlserver, start_rulewood_server
from benchmarks.synthetic import FEATURE_NAMES, SyntheticDataset, get_datasets

if TYPE_CHECKING:
    from rulewood.model import Model

_ROW_COUNT, _REQUEST_COUNT, _CONCURRENCY, _ROUND_COUNT = 1_000, 1_000, 8, 3
_LOG_SHIPPING_TIMEOUT_SECONDS = 120


def run_benchmark() -> Iterator[Comparison]:
    """Yield the throughput for FP32 and FP64 requests, with the decision log off and on."""
    training_set, _ = get_datasets(100_000)
    batch = training_set.get_test_set().head(_ROW_COUNT)
    with (
        TemporaryDirectory() as peer_directory,
        start_mlserver(Path(peer_directory, "mlserver"), training_set, batch) as peer_server,
    ):
        peer_requests = run_in_peer_env(_build_peer_requests, batch)
        candidates = [replace(peer_server, request=request) for request in peer_requests]
        responses = [endpoint.send_requests([endpoint.request])[0] for endpoint in candidates]
        for labels in run_in_peer_env(_decode_peer_labels, responses):
            check_result(batch.compute_accuracy(labels) > 0.7, "MLServer's test accuracy > 0.7")
        peer = max(candidates, key=lambda endpoint: endpoint.run_load_test(200, _CONCURRENCY)[0])
        for log_state, flags, target in (("off", ["--no-log"], 4), ("on", [], 3)):
            with (
                TemporaryDirectory() as directory,
                start_rulewood_server(Path(directory), training_set, batch, *flags) as (server, model),
            ):
                server = replace(server, method=peer.method)
                endpoints = (
                    peer,
                    _create_tensor_endpoint(server, model, batch, "FP32", ["prediction"]),
                    _create_tensor_endpoint(server, model, batch, "FP64", []),
                )
                rounds = [
                    [_measure_throughput(endpoint) for endpoint in endpoints] for _ in range(_ROUND_COUNT)
                ]
            peer_throughput, fp32_throughput, fp64_throughput = map(median, zip(*rounds, strict=True))
            label = f"Tensor throughput, log {log_state}"
            yield Comparison(label, fp32_throughput, peer_throughput, "MLServer", "M rows/s", target, True)
            label += ", Rulewood with FP64 and default outputs"
            yield Comparison(label, fp64_throughput, peer_throughput, "MLServer", "M rows/s", target, True)


def _measure_throughput(endpoint: Endpoint) -> float:
    """Return millions of rows per second, including the time to ship every logged decision to the store."""
    seconds = _REQUEST_COUNT / endpoint.run_load_test(_REQUEST_COUNT, _CONCURRENCY)[0]
    start = time.perf_counter()
    while endpoint.logs_decisions and not re.search(
        r"^rulewood_journal_bytes 0\.0$", endpoint.fetch_metrics(), re.MULTILINE
    ):
        check_result(
            time.perf_counter() < start + _LOG_SHIPPING_TIMEOUT_SECONDS,
            f"the journal is shipped within {_LOG_SHIPPING_TIMEOUT_SECONDS} s",
        )
        time.sleep(0.05)
    return _REQUEST_COUNT * _ROW_COUNT / (seconds + time.perf_counter() - start) / 1e6


def _create_tensor_endpoint(
    server: Endpoint, model: "Model", batch: SyntheticDataset, datatype: str, outputs: list[str]
) -> Endpoint:
    """Return `server` with a raw-tensor request for `batch`, after checking its response against `model`."""
    from rulewood_service.transports.inference.inference_pb2 import ModelInferRequest, ModelInferResponse

    matrix = batch.to_matrix(np.float32 if datatype == "FP32" else np.float64)
    request = ModelInferRequest(
        model_name="model0",
        inputs=[{"name": name, "datatype": datatype, "shape": [_ROW_COUNT]} for name in FEATURE_NAMES],
        raw_input_contents=[column.tobytes() for column in matrix.T],
        outputs=[{"name": name} for name in outputs],
    ).SerializeToString()
    labels = [
        model.predict_one(dict(zip(FEATURE_NAMES, row, strict=True))).prediction for row in matrix.tolist()
    ]
    actual = ModelInferResponse.FromString(server.send_requests([request])[0]).raw_output_contents[0]
    expected = "".join(f"\1\0\0\0{label}" for label in labels).encode()
    check_result(actual == expected, "Rulewood's response matches its in-process predictions")
    return replace(server, request=request)


def _build_peer_requests(batch: SyntheticDataset) -> list[bytes]:
    """Serialize `batch` as two MLServer requests: one with typed contents and one with raw contents."""
    from mlserver.grpc.dataplane_pb2 import ModelInferRequest

    matrix = batch.to_matrix()
    tensor = {"name": "x", "datatype": "FP32", "shape": matrix.shape}
    typed_fields = {"inputs": [tensor | {"contents": {"fp32_contents": matrix.ravel().tolist()}}]}
    raw_fields = {"inputs": [tensor], "raw_input_contents": [matrix.tobytes()]}
    return [
        ModelInferRequest(model_name="model0", **fields).SerializeToString()
        for fields in (typed_fields, raw_fields)
    ]


def _decode_peer_labels(responses: list[bytes]) -> list[list[int]]:
    from mlserver.grpc.converters import ModelInferResponseConverter
    from mlserver.grpc.dataplane_pb2 import ModelInferResponse

    messages = map(ModelInferResponse.FromString, responses)
    return [list(ModelInferResponseConverter.to_types(message).outputs[0].data) for message in messages]
