"""Latency of each API route on a server of 200 models, and how the store and the decision log scale.

Latency is measured at a Python client, with the decision log on. PostgreSQL is on loopback, with `fsync` off.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from uuid import uuid4

import grpc

from benchmarks.harness import (
    check_result,
    measure_min_seconds,
    read_memory_mb,
    run_in_rulewood_env,
    scale_count,
)
from benchmarks.measurements import GridCell
from benchmarks.shapes import TableShape
from rulewood import Model, train
from rulewood_service import Client, Prediction
from rulewood_service.transports.inference.inference_pb2 import ModelInferRequest
from rulewood_store import Store, monitoring
from rulewood_store.operations import replay as replaying
from tests.service.process import run_server
from tests.support.databases import Postgres
from tests.support.logged import log_decisions

ROUND_COUNT = 3
_SMALL_TREE, _LARGE_TREE = TableShape("Tree, 64 rules", row_count=5_000), TableShape("Tree, 10,000 rules")
_OPTIONS_BY_SHAPE: dict[TableShape, dict[str, object]] = {
    _SMALL_TREE: {"max_rules": 64, "prune": "none"},
    _LARGE_TREE: {"max_rules": 10_000, "prune": "none", "min_leaf": 2},
    TableShape("Network, 500 columns", row_count=2_000, column_count=500): {"algorithm": "network"},
    TableShape("Bayes, 50,000 categories", row_count=150_000, column_count=5, category_count=50_000): {
        "algorithm": "bayes"
    },
    TableShape("MBR, 26 classes", row_count=5_000, class_count=26): {"algorithm": "mbr"},
    TableShape("Scorecard, 60% missing", row_count=5_000, missing_fraction=0.6): {"algorithm": "scorecard"},
}
_STORE_GRID = "100,000 logged decisions, or 10,000 rules"
_MEMORY_LABEL = "Peak memory of the log operations, MB"


def run_benchmark() -> Iterator[GridCell]:
    """Yield each route's latency, the server's startup time and the cost of each store operation."""
    small_tree, large_tree, *other_models = (
        _train_model(shape, **options) for shape, options in _OPTIONS_BY_SHAPE.items()
    )
    rule_count, min_rule_count = len(large_tree.body.rules), scale_count(100_000) // 10
    check_result(rule_count >= min_rule_count, f"at least {min_rule_count} rules (got {rule_count})")
    medium_tree = _train_model(
        _LARGE_TREE, **_OPTIONS_BY_SHAPE[_LARGE_TREE] | {"max_rules": rule_count // 10}
    )
    with TemporaryDirectory() as directory, Postgres() as postgres:
        with Store(url := f"sqlite:///{directory}/served.db") as store:
            models = [small_tree, large_tree, *other_models, *[small_tree] * (200 - len(_OPTIONS_BY_SHAPE))]
            for index, model in enumerate(models):
                store.publish(f"m{index}", model)
        with run_server(
            url, Path(directory)
        ) as server:  # This also fills the kernel cache for the timed start.
            for index, shape in enumerate(_OPTIONS_BY_SHAPE):
                yield from _measure_routes(
                    server.address, HTTPConnection(server.http_address), f"m{index}", shape
                )
        start = perf_counter()
        with run_server(url, Path(directory)):
            startup_seconds = perf_counter() - start
        yield GridCell("Server startup time", "200 models", "s", startup_seconds)
        databases = {
            "SQLite": lambda: f"sqlite:///{directory}/{uuid4()}",
            "PostgreSQL": postgres.new_database,
        }
        decision_count = scale_count(100_000)
        for name, create_database in databases.items():
            small_costs = run_in_rulewood_env(
                measure_store, create_database(), medium_tree, small_tree, decision_count // 10
            )
            large_costs = run_in_rulewood_env(
                measure_store, create_database(), large_tree, small_tree, decision_count
            )
            for label, cost in large_costs.items():
                yield GridCell(_STORE_GRID, label, name, cost)
                limit = 1.25 if label == _MEMORY_LABEL else 12
                yield GridCell(_STORE_GRID, label, f"{name} growth, ×", cost / small_costs[label], limit)


def _train_model(shape: TableShape, **options: object) -> Model:
    frame = replace(shape, row_count=scale_count(shape.row_count)).generate_frame()
    return train(frame, "y", positive="a", cutoff=0.5, holdout=0, **options)


def _measure_routes(
    address: str, connection: HTTPConnection, name: str, shape: TableShape
) -> Iterator[GridCell]:
    """Yield the minimum latency of each gRPC and HTTP route for model `name`, in milliseconds."""

    def send_http_request(path: str, body: str | None = None) -> None:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        check_result(response.read() and response.status == 200, f"{path} returns status 200 and a body")

    frame = replace(shape, row_count=100).generate_frame().drop("y")
    records, tensors, request = frame.to_dicts(), [], ModelInferRequest(model_name=name)
    for column in frame:
        is_numeric = column.dtype.is_numeric()
        metadata = {"name": column.name, "datatype": "FP64" if is_numeric else "BYTES", "shape": [100]}
        values = column.to_numpy().tolist() if is_numeric else column.fill_null("").cast(bytes).to_list()
        tensors.append(metadata | {"data": column.to_list()})
        request.inputs.add(**metadata, contents={"fp64_contents" if is_numeric else "bytes_contents": values})
    with Client(address) as client, grpc.insecure_channel(address) as channel:
        check_result(
            {*map(type, client.predict_batch(name, records))} == {Prediction}, "every record is scored"
        )
        infer_stub = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        predict_path, infer_path = f"/v1/models/{name}/predict", f"/v2/models/{name}/infer"
        routes: dict[str, Callable[[], object]] = {
            "Predict": partial(client.predict, name, records[0]),
            "Predict with reasons": partial(client.predict, name, records[0], reasons=True),
            "PredictBatch, 100 records": partial(client.predict_batch, name, records),
            "PredictStream, 100 records": lambda: list(client.predict_stream(name, records)),
            "ModelInfer, 100 rows": partial(infer_stub, request.SerializeToString(), timeout=10),
            "HTTP JSON, 1 record": partial(
                send_http_request, predict_path, json.dumps({"record": records[0]})
            ),
            "HTTP JSON, 100 records": partial(
                send_http_request, predict_path, json.dumps({"records": records})
            ),
            "HTTP JSON tensors, 100 rows": partial(
                send_http_request, infer_path, json.dumps({"inputs": tensors})
            ),
            "GetSchema": partial(client.schema, name),
        }
        if shape in (_SMALL_TREE, _LARGE_TREE):
            routes["ListRules"] = partial(client.rules, name)
        if shape == _SMALL_TREE:
            routes["ListModels, 200 models"] = client.models
            routes["/metrics, 200 models"] = partial(send_http_request, "/metrics")
        for route, send_request in routes.items():
            connection.close()  # Reconnect, because the server closes idle connections.
            yield GridCell("Latency, ms", route, shape.name, measure_min_seconds(send_request, 2) * 1e3)


def measure_store(url: str, large_model: Model, small_model: Model, decision_count: int) -> dict[str, float]:
    """Time the log operations on decisions of `small_model`, and the model operations on `large_model`.

    Return the milliseconds for each operation and the log operations' peak memory in MB, by label.
    """
    with Store(url) as store:
        log, frame = store.decisions, replace(_SMALL_TREE, row_count=1_000).generate_frame()
        store.publish("m", small_model)
        store.publish("warm", small_model)
        log_decisions(store, "warm", frame)
        monitoring.monitor(store, "warm")
        outcomes = [(f"r{index}", "a") for index in range(1, decision_count, 2)]
        log_costs = _time_operations(
            Ship=lambda: log_decisions(store, "m", frame, decision_count),
            Find=lambda: check_result(log.find(f"r{decision_count}"), "the last request is in the log"),
            Export=lambda: check_result(
                sum(map(len, log.frames("m"))) == decision_count, "every decision is exported"
            ),
            Replay=lambda: check_result(
                replaying.DecisionReplay(store, "m").run().reproduced_count == decision_count,
                "every decision is reproduced",
            ),
            Verify=lambda: check_result(not log.verify().errors, "the hash chains are valid"),
            Outcomes=lambda: check_result(not log.record_outcomes("m", outcomes), "every outcome is matched"),
            Monitor=lambda: monitoring.monitor(store, "m"),
            Prune=lambda: check_result(
                log.prune(datetime.now(UTC)) >= decision_count, "every decision is pruned"
            ),
        ) | {_MEMORY_LABEL: read_memory_mb("VmHWM")}
        return log_costs | _time_operations(
            Publish=lambda: store.publish("large", large_model),
            Load=lambda: store.load("large"),
            Promote=lambda: store.promote("large@1"),
        )


def _time_operations(**operations: Callable[[], object]) -> dict[str, float]:
    """Run each operation once, in order, and return its milliseconds by label."""
    milliseconds = {}
    for name, operation in operations.items():
        start = perf_counter()
        operation()
        milliseconds[f"{name}, ms"] = (perf_counter() - start) * 1e3
    return milliseconds
