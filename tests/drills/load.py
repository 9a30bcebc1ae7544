"""A bounded load generator for loopback servers, and a check of its responses against the decision log."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import polars as pl

from rulewood_service.client.calls import build_predict_call
from tests.service.support import OWNER, wait_until

_MAX_CALLS, _MAX_SECONDS = 100_000, 300


def open_dedicated_channel(address):
    """Open a channel with a separate connection, so that several channels can reach several workers."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 200)]
    return grpc.insecure_channel(address, options)


class LoadGenerator:
    def __init__(self):
        self.answers, self.failures = [], []
        self.stopping = threading.Event()

    def send_requests(self, address):
        """Call Predict until `stopping` is set, or `_MAX_CALLS` or `_MAX_SECONDS` is reached."""
        call, deadline = build_predict_call("credit", OWNER, {}), time.monotonic() + _MAX_SECONDS
        with open_dedicated_channel(address) as channel:
            method = channel.unary_unary(call.method)
            for _ in range(_MAX_CALLS):
                if self.stopping.wait(0.001) or time.monotonic() > deadline:
                    return
                try:
                    self.answers.append(call.parse_response(method(call.request, timeout=20)))
                except grpc.RpcError as error:
                    self.failures.append(error.code())
                    self.stopping.wait(0.02)

    def wait_for_answers(self, count=200):
        expected_count = len(self.answers) + count
        wait_until(lambda: len(self.answers) >= expected_count, 30)


@contextmanager
def generate_load(*addresses, thread_count=4):
    """Send requests to each address from `thread_count` threads for the duration of the block."""
    load = LoadGenerator()
    with ThreadPoolExecutor(thread_count * len(addresses)) as pool:
        futures = [pool.submit(load.send_requests, address) for address in addresses * thread_count]
        try:
            load.wait_for_answers()
            yield load
        finally:
            load.stopping.set()
    for future in futures:
        future.result()


def assert_logged_once(store, load, max_unanswered=0):
    """Assert that each answer is logged once and unchanged, with at most `max_unanswered` extra entries."""
    logged_rows = (
        pl.concat(store.decisions.frames("credit")).select("decision_id", "version", "prediction").rows()
    )
    answered_rows = {(answer.decision_id, answer.version, answer.prediction) for answer in load.answers}
    assert len({answer.decision_id for answer in load.answers}) == len(load.answers)
    assert len({row[0] for row in logged_rows}) == len(logged_rows)
    assert answered_rows - set(logged_rows) == set()
    assert len(logged_rows) - len(answered_rows) <= max_unanswered
    assert store.decisions.verify().errors == []
