"""Throughput of uncached `Lookup` from PostgreSQL, against MLServer's inference. The setup is `serving`'s.

PostgreSQL shares the client's core, and the whole table fits in its buffers. h2load can only repeat one
request, so a Python client, which adds overhead to both sides, also sends a different key in each request.
"""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import grpc
import numpy as np

from benchmarks.harness import check_result, run_in_rulewood_env, scale_count
from benchmarks.measurements import Comparison
from benchmarks.servers import start_mlserver, start_rulewood_server
from benchmarks.synthetic import FEATURE_NAMES, SyntheticDataset, get_datasets

_ROUND_COUNT, _REQUEST_COUNT, _CONCURRENCY, _CHECKED_ROW_COUNT = 3, 3_000, 32, 200


def run_benchmark() -> Iterator[Comparison]:
    """Yield the median throughput with one repeated key, and with distinct keys."""
    from rulewood_service.client import calls

    training_set, _ = get_datasets(100_000)
    customers = training_set.get_test_set()
    test_set = customers.head(_CHECKED_ROW_COUNT)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        url = _create_customer_database(stack, customers)
        flags = "--customers", url, "--customer-table", "customers", "--customer-key", "id"
        server, model = stack.enter_context(start_rulewood_server(directory, training_set, test_set, *flags))
        peer = stack.enter_context(start_mlserver(directory / "mlserver", training_set, test_set))

        lookups = [calls.build_lookup_call("model0", str(key), None, {}) for key in range(test_set.row_count)]
        server = replace(server, method=lookups[0].method, request=lookups[0].request)
        responses = server.send_requests([lookup.request for lookup in lookups])
        actual = [lookups[0].parse_response(response)[0].propensity for response in responses]
        expected = [model.predict_one(record).probabilities["1"] for record in test_set.to_records()]
        check_result(actual == expected, "a lookup scores the stored row")

        for endpoint in (server, peer):
            endpoint.run_load_test(500, _CONCURRENCY)  # Warm-up.
        request_count, core = scale_count(_REQUEST_COUNT), min(os.sched_getaffinity(0))
        repeated_key_rounds = [
            [endpoint.run_load_test(request_count, _CONCURRENCY)[0] for endpoint in (server, peer)]
            for _ in range(_ROUND_COUNT)
        ]
        distinct_key_rounds = []
        shuffled_keys = np.random.default_rng(0).permutation(customers.row_count)
        for keys in np.resize(shuffled_keys, (_ROUND_COUNT, request_count)):
            requests = [calls.build_lookup_call("model0", str(key), None, {}).request for key in keys]
            throughput, responses = run_in_rulewood_env(
                _run_client, core, server.port, server.method, requests
            )
            check_result(all(map(lookups[0].parse_response, responses)), "every key matches a customer")
            peer_requests = [peer.request] * request_count
            peer_throughput, _ = run_in_rulewood_env(_run_client, core, peer.port, peer.method, peer_requests)
            distinct_key_rounds.append([throughput, peer_throughput])
    for label, rounds in {
        "Lookup throughput, one repeated key": repeated_key_rounds,
        "Lookup throughput, distinct keys, Python client": distinct_key_rounds,
    }.items():
        throughput, peer_throughput = map(median, zip(*rounds, strict=True))
        yield Comparison(label, throughput, peer_throughput, "MLServer", "requests/s", 1, True)


def _run_client(core: int, port: int, method: str, requests: list[bytes]) -> tuple[float, list[bytes]]:
    """Send `requests` concurrently from `core`, and return the requests per second and the responses."""
    os.sched_setaffinity(0, {core})
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        stub, responses = channel.unary_unary(method), []
        pending: deque[grpc.Future] = deque()
        stub(requests[0], timeout=10)
        start = time.perf_counter()
        for request in requests:
            pending.append(stub.future(request, timeout=10))
            if len(pending) == _CONCURRENCY:
                responses.append(pending.popleft().result())
        responses += (future.result() for future in pending)
        return len(requests) / (time.perf_counter() - start), responses


def _create_customer_database(stack: ExitStack, customers: SyntheticDataset) -> str:
    """Start PostgreSQL on the client's core until `stack` closes, load `customers` and return the URL."""
    from tests.support.databases import Postgres, connect_autocommit

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # PostgreSQL inherits this affinity.
    try:
        url: str = stack.enter_context(Postgres()).create_database()
    finally:
        os.sched_setaffinity(0, cores)
    columns = ", ".join(f"{name} DOUBLE PRECISION" for name in FEATURE_NAMES)
    with connect_autocommit(url) as connection:
        connection.exec_driver_sql(f"CREATE TABLE customers (id BIGINT PRIMARY KEY, {columns})")
        with connection.connection.cursor().copy("COPY customers FROM STDIN CSV") as copy:
            copy.write(
                customers.to_frame().select(FEATURE_NAMES).with_row_index().write_csv(include_header=False)
            )
        connection.exec_driver_sql("VACUUM ANALYZE customers")
    return url
