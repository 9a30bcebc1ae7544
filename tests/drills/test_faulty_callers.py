"""Slow, silent and malformed callers, while other callers get answers that are each logged once."""

import asyncio
import random
import threading
from contextlib import suppress
from itertools import repeat

import grpc
from grpc import StatusCode

from rulewood_service import Server
from rulewood_service.client.calls import PREDICT_STREAM_METHOD, build_predict_batch_call, build_predict_call
from rulewood_service.runtime.limits import ServerLimits
from tests.drills.load import assert_logged_once, generate_load, open_dedicated_channel
from tests.service.support import OWNER, get_metric_values, wait_until

PREDICT = build_predict_call("credit", OWNER, {})


def test_stream_that_never_reads_is_throttled_and_cancelled(store):
    request, request_count = build_predict_call("credit", OWNER, {"request_id": "x" * 500}).request, 20_000
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]  # A fixed receive window.
    with (
        Server(store, port=0, http_port=0, limits=ServerLimits(stream_idle_seconds=1, streams=1)) as server,
        generate_load(server.address, thread_count=1) as load,
        grpc.insecure_channel(server.address, options) as channel,
    ):
        open_stream = channel.stream_stream(PREDICT_STREAM_METHOD)
        stream = open_stream(repeat(request, request_count), timeout=60)
        next(stream)
        wait_until(lambda: open_stream(iter(()), timeout=5).code() is StatusCode.OK, 30)
        with suppress(grpc.RpcError):
            list(stream)
        assert stream.code() is StatusCode.CANCELLED
        (scored_count,) = get_metric_values(server, "calls_total", method="PredictStream", status="OK")
    assert scored_count < request_count / 10
    assert load.failures == []
    assert_logged_once(store, load, max_unanswered=scored_count)


async def run_silent_calls(address, call_count):
    """Open `call_count` calls that never send a request, and return their status codes."""
    methods = PREDICT.method, "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
    async with grpc.aio.insecure_channel(address) as channel:
        await channel.channel_ready()
        calls = []
        for index in range(call_count):
            calls.append(channel.stream_stream(methods[index % 3])(timeout=40))
            await asyncio.sleep(0)
        return {await call.code() for call in calls}


def test_thousands_of_silent_calls_are_cancelled_without_threads(store):
    limits = ServerLimits(stream_idle_seconds=2)
    with (
        Server(store, port=0, http_port=0, limits=limits) as server,
        generate_load(server.address, thread_count=1) as load,
    ):
        codes = asyncio.run(run_silent_calls(server.address, 2000))
        assert not any(thread.name == "rulewood-slow-call" for thread in threading.enumerate())
        load.wait_for_answers(20)
    assert StatusCode.CANCELLED in codes
    assert codes <= {StatusCode.CANCELLED, StatusCode.RESOURCE_EXHAUSTED}
    assert load.failures == []
    assert_logged_once(store, load)


def test_malformed_messages_fail_alone(store):
    generator, calls = random.Random(1), (PREDICT, build_predict_batch_call("credit", [OWNER], {}))
    with (
        Server(store, port=0, http_port=0) as server,
        generate_load(server.address, thread_count=1) as load,
        open_dedicated_channel(server.address) as channel,
    ):
        codes = set()
        for call in calls * 15:
            futures = []
            for _ in range(20):
                request = bytearray(call.request)
                request[generator.randrange(len(request))] = generator.randrange(256)
                futures.append(channel.unary_unary(call.method).future(bytes(request), timeout=20))
            codes.update(future.code() for future in futures)
            responses = [call.parse_response(future.result()) for future in futures if not future.exception()]
            outcomes = responses if call is PREDICT else [outcome for batch in responses for outcome in batch]
            load.answers.extend([outcome for outcome in outcomes if not isinstance(outcome, Exception)])
    assert codes == {StatusCode.OK, StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND}
    assert load.failures == []
    assert_logged_once(store, load)
