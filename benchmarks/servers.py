"""Starts Rulewood and its peers with a 64-rule model of 20 numeric features, and sends them load.

Each server is pinned to one core, and h2load to another.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from pathlib import Path
from statistics import harmonic_mean
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import grpc
import numpy as np

from benchmarks.harness import (
    PEERS_PYTHON,
    REPOSITORY_ROOT,
    check_result,
    read_memory_mb,
    run_in_peer_env,
)
from benchmarks.synthetic import SyntheticDataset

if TYPE_CHECKING:
    from rulewood.model import Model

_RULE_COUNT, MODEL_COUNT = 64, 10
_VARIED_RECORD_COUNT = 10
_TRITON_PYTHON = REPOSITORY_ROOT / ".venv-triton/bin/python"
_INFER_METHOD = "/inference.GRPCInferenceService/ModelInfer"


@dataclass(frozen=True)
class Endpoint:
    """A running server, with the gRPC method and the serialized request to benchmark."""

    pid: int
    port: int
    http_port: int
    method: str
    request: bytes
    startup_seconds: float
    logs_decisions: bool = False
    record_count: int = 1
    varied_requests: Sequence[bytes] = ()
    """Requests for different records. h2load repeats one body, so each has a part of a load test."""

    def send_requests(self, requests: Sequence[bytes]) -> list[bytes]:
        """Send serialized `requests` one at a time, and return the serialized responses."""
        with grpc.insecure_channel(
            f"127.0.0.1:{self.port}", [("grpc.max_receive_message_length", -1)]
        ) as channel:
            return [channel.unary_unary(self.method)(request, timeout=10) for request in requests]

    def fetch_metrics(self) -> str:
        """Return the Prometheus text from `/metrics`."""
        with closing(HTTPConnection("127.0.0.1", self.http_port, timeout=60)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    def read_rss_mb(self) -> float:
        """Return the server's resident set size in MB."""
        return read_memory_mb("VmRSS", self.pid)

    def run_varied_load_test(self, request_count: int, concurrency: int) -> tuple[float, list[int]]:
        """Divide `request_count` among `varied_requests`. See `run_load_test`."""
        parts = [
            replace(self, request=request).run_load_test(
                request_count // len(self.varied_requests), concurrency
            )
            for request in self.varied_requests
        ]
        return harmonic_mean([rate for rate, _ in parts]), [
            latency for _, latencies in parts for latency in latencies
        ]

    def run_load_test(self, request_count: int, concurrency: int) -> tuple[float, list[int]]:
        """Repeat `request` with h2load, and return the requests per second and the latencies in µs."""
        response_bytes = self._measure_response_bytes()
        report, latencies = self.run_h2load(
            frame_messages([self.request]) if self.is_grpc else self.request,
            f"-n {request_count}",
            concurrency,
        )
        # A failed gRPC call also has HTTP status 200, but no body, so check the total size of the bodies.
        # A decision id's length can vary by a few digits.
        received_bytes, slack = (
            int(re.findall(r"\((\d+)\) data", report)[0]),
            8 * self.record_count * self.logs_decisions,
        )
        check_result(
            f"{request_count} succeeded" in report
            and abs(received_bytes / request_count - response_bytes) <= slack,
            "every timed request has a response body",
        )
        return float(re.findall(r"([\d.]+) req/s", report)[0]), latencies

    @property
    def is_grpc(self) -> bool:
        return not self.method.startswith(("/v1/", "/v2/"))

    def post_json(self, body: bytes) -> bytes:
        """Post `body` to the HTTP path `method`, and return the response body."""
        with closing(HTTPConnection("127.0.0.1", self.http_port, timeout=60)) as connection:
            connection.request("POST", self.method, body, {"content-type": "application/json"})
            return connection.getresponse().read()

    def _measure_response_bytes(self) -> int:
        return len(
            frame_messages(self.send_requests([self.request]))
            if self.is_grpc
            else self.post_json(self.request)
        )

    def run_h2load(self, body: bytes, limit_option: str, concurrency: int) -> tuple[str, list[int]]:
        """Post `body` until `limit_option`, a count or a duration. Return the report and the latencies."""
        options = (
            f"-c 1 -m {concurrency} -H content-type:application/grpc -H te:trailers"
            if self.is_grpc
            else f"--h1 -c {concurrency} -H content-type:application/json"
        )
        with TemporaryDirectory() as directory:
            body_path, log_path = Path(directory, "body"), Path(directory, "log")
            body_path.write_bytes(body)
            arguments = [
                "h2load",
                *f"{limit_option} {options}".split(),
                "-d",
                body_path,
                f"--log-file={log_path}",
            ]
            url = f"http://127.0.0.1:{self.port if self.is_grpc else self.http_port}{self.method}"
            report = subprocess.run(
                _pin_to_core(min, *arguments, url), capture_output=True, text=True, check=True, timeout=900
            ).stdout
            return report, [int(line.split()[2]) for line in log_path.read_text().splitlines()]


def frame_messages(messages: Sequence[bytes]) -> bytes:
    """Concatenate `messages`, each with its gRPC length prefix."""
    return b"".join(b"\0" + len(message).to_bytes(4, "big") + message for message in messages)


@contextmanager
def start_rulewood_server(
    directory: Path, training_set: SyntheticDataset, test_set: SyntheticDataset, *flags: str
) -> Iterator[tuple[Endpoint, "Model"]]:
    """Train a tree, serve it with the extra CLI `flags`, check it on `test_set` and yield both."""
    import rulewood
    from rulewood_service.client import calls
    from rulewood_store import Store

    model = rulewood.train(
        training_set.to_frame(), "y", max_rules=_RULE_COUNT, prune="none", positive=1, cutoff=0.5
    )
    check_result(
        model.body.size_description == f"{_RULE_COUNT} rules", f"Rulewood's model has {_RULE_COUNT} rules"
    )
    model.warm_up()  # Fills the kernel cache.
    url = f"sqlite:///{directory}/store.db"
    with Store(url) as store:
        for index in range(MODEL_COUNT):
            store.publish(f"model{index}", model)
    records = test_set.to_records()
    predict_calls = [calls.build_predict_call("model0", record, {}) for record in records]
    first_call = predict_calls[0]
    port, http_port = _find_free_ports(2)
    executable = Path(sys.executable).with_name("rulewood")
    command = [executable, "serve", "--store", url, "--port", port, "--http-port", http_port, *flags]
    with _start_process(command, directory, http_port, "/v2/health/ready") as (pid, seconds):
        logs_decisions = "--no-log" not in flags
        server = Endpoint(
            pid,
            port,
            http_port,
            first_call.method,
            first_call.request,
            seconds,
            logs_decisions,
            varied_requests=[call.request for call in predict_calls[:_VARIED_RECORD_COUNT]],
        )
        responses = server.send_requests([call.request for call in predict_calls])
        actual = [first_call.parse_response(response).probabilities for response in responses]
        expected = [model.predict_one(record).probabilities for record in records]
        check_result(actual == expected, "Rulewood's responses match its in-process predictions")
        accuracy = test_set.compute_accuracy([probabilities["1"] for probabilities in actual])
        check_result(accuracy > 0.7, f"Rulewood's test accuracy > 0.7 (got {accuracy})")
        yield server, model
        statuses = set(re.findall(r'status="(\w+)"', server.fetch_metrics()))
        check_result(statuses == {"OK"}, f"every request has status OK (got {sorted(statuses)})")


@contextmanager
def start_mlserver(
    directory: Path, training_set: SyntheticDataset, test_set: SyntheticDataset
) -> Iterator[Endpoint]:
    """Train a scikit-learn tree, serve it with MLServer, check it on `test_set` and yield the endpoint."""
    port, http_port, metrics_port = _find_free_ports(3)
    directory.mkdir()
    ports = {"grpc_port": port, "http_port": http_port, "metrics_port": metrics_port}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False}
    (directory / "settings.json").write_text(json.dumps(settings | ports))
    requests, expected = run_in_peer_env(_prepare_mlserver, directory, training_set, test_set)
    command = [PEERS_PYTHON.with_name("mlserver"), "start", directory]
    readiness_path = f"/v2/models/model{MODEL_COUNT - 1}/ready"
    with _start_process(command, directory, http_port, readiness_path) as (pid, seconds):
        server = Endpoint(
            pid,
            port,
            http_port,
            _INFER_METHOD,
            requests[0],
            seconds,
            varied_requests=requests[:_VARIED_RECORD_COUNT],
        )
        actual = run_in_peer_env(_decode_mlserver_labels, server.send_requests(requests))
        check_result(actual == expected, "MLServer's responses match its in-process predictions")
        accuracy = test_set.compute_accuracy(expected)
        check_result(accuracy > 0.7, f"MLServer's test accuracy > 0.7 (got {accuracy})")
        yield server


@contextmanager
def start_triton(
    directory: Path, training_set: SyntheticDataset, test_set: SyntheticDataset
) -> Iterator[Endpoint]:
    """Serve a scikit-learn tree with Triton and dynamic batching, check it and yield the endpoint."""
    port, http_port, metrics_port = _find_free_ports(3)
    directory.mkdir()
    np.savez(
        directory / "training.npz", inputs=training_set.to_matrix(), labels=training_set.read_column("y")
    )
    requests = run_in_peer_env(_build_tensor_requests, test_set)
    script = Path(__file__).with_name("_triton_server.py")
    command = [_TRITON_PYTHON, script, _RULE_COUNT, port, http_port, metrics_port]
    with _start_process(command, directory, http_port, "/v2/models/model0/ready") as (pid, seconds):
        server = Endpoint(
            pid,
            port,
            http_port,
            _INFER_METHOD,
            requests[0],
            seconds,
            varied_requests=requests[:_VARIED_RECORD_COUNT],
        )
        accuracy = test_set.compute_accuracy(
            run_in_peer_env(_decode_raw_labels, server.send_requests(requests))
        )
        check_result(accuracy > 0.7, f"Triton's test accuracy > 0.7 (got {accuracy})")
        yield server


def _decode_raw_labels(responses: list[bytes]) -> list[int]:
    from mlserver.grpc.dataplane_pb2 import ModelInferResponse

    return [
        int.from_bytes(ModelInferResponse.FromString(data).raw_output_contents[0], "little")
        for data in responses
    ]


def _prepare_mlserver(
    directory: Path, training_set: SyntheticDataset, test_set: SyntheticDataset
) -> tuple[list[bytes], list[int]]:
    """Write MLServer's models, and return a serialized request and the expected label for each test row.

    A request has one FP32 tensor and asks only for the label, which minimizes MLServer's work.
    """
    import joblib
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier(max_leaf_nodes=_RULE_COUNT, random_state=0)
    tree.fit(training_set.to_matrix(), training_set.read_column("y").astype(int))
    for name in (f"model{index}" for index in range(MODEL_COUNT)):
        (directory / name).mkdir()
        joblib.dump(tree, directory / name / "model.joblib")
        settings = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"}
        (directory / name / "model-settings.json").write_text(json.dumps(settings))
    return _build_tensor_requests(test_set), tree.predict(test_set.to_matrix()).tolist()


def _build_tensor_requests(test_set: SyntheticDataset) -> list[bytes]:
    """Serialize an Open Inference Protocol request for each row."""
    from mlserver.grpc.dataplane_pb2 import ModelInferRequest

    matrix = test_set.to_matrix()
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, matrix.shape[1]]}
    requests = [
        ModelInferRequest(model_name="model0", inputs=[tensor | {"contents": {"fp32_contents": row}}])
        for row in matrix.tolist()
    ]
    return [request.SerializeToString() for request in requests]


def _decode_mlserver_labels(responses: list[bytes]) -> list[int]:
    from mlserver.grpc.dataplane_pb2 import ModelInferResponse

    return [
        ModelInferResponse.FromString(response).outputs[0].contents.int64_contents[0]
        for response in responses
    ]


@contextmanager
def _start_process(
    command: Sequence[object], directory: Path, http_port: int, readiness_path: str
) -> Iterator[tuple[int, float]]:
    """Start a pinned server, and yield its pid and the seconds until `readiness_path` returned 200."""
    log_path, start = directory / "log", time.perf_counter()
    with (
        log_path.open("w") as log,
        subprocess.Popen(_pin_to_core(max, *command), cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_ready(http_port, readiness_path):
                if process.poll() is not None or time.perf_counter() > start + 120:
                    raise ChildProcessError(
                        f"{command[0]} exited or was not ready within 120 s:\n{log_path.read_text()}"
                    )
                time.sleep(0.02)
            yield process.pid, time.perf_counter() - start
        finally:
            process.terminate()


def _is_ready(http_port: int, readiness_path: str) -> bool:
    try:
        with closing(HTTPConnection("127.0.0.1", http_port, timeout=10)) as connection:
            connection.request("GET", readiness_path)
            return connection.getresponse().status == 200
    except OSError:
        return False


def _pin_to_core(select_core: Callable[[set[int]], int], *command: object) -> list[str]:
    """Prefix `command` with `taskset`, for the core that `select_core` picks from the available cores."""
    return ["taskset", "--cpu-list", str(select_core(os.sched_getaffinity(0))), *map(str, command)]


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
