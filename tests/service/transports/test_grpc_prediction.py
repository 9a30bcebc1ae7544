import asyncio
import datetime
import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import grpc
import numpy as np
import polars as pl
import pytest
from google.protobuf.struct_pb2 import Struct
from hypothesis import given
from hypothesis import strategies as st

import rulewood
from rulewood.core.learner import ALGORITHMS
from rulewood_service import AsyncClient, InvalidRequestError, ModelNotFoundError, ServiceError
from rulewood_service.client import calls
from rulewood_service.transports.records import parse_records
from tests.service.support import OWNER, YOUNG, get_metric_values, require_tool, run_grpcurl

PREDICT = "rulewood.v1.PredictionService/Predict"


def test_response_includes_version_and_rule(client):
    answer = client.predict("credit", YOUNG, request_id="申请 7")
    assert (answer.model, answer.version, answer.request_id) == ("credit", 1, "申请 7")
    assert (answer.prediction, answer.probabilities) == ("bad", {"bad": 0.75, "good": 0.25})
    assert [rule.id for rule in answer.rules] == [1]
    assert "age < 30" in answer.rules[0].text
    assert (answer.value, answer.score, answer.warnings) == (None, None, ())


def test_warnings_and_request_id_do_not_leak_into_next_response(client):
    first_answer = client.predict("credit", OWNER | {"home": "boat"}, request_id="first")
    second_answer = client.predict("credit", OWNER)
    assert first_answer.rules == second_answer.rules
    assert "'home'" in first_answer.warnings[0]
    assert (second_answer.warnings, second_answer.request_id) == ((), "")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_served_predictions_match_in_process_predictions(algorithm, store, client):
    rng = np.random.default_rng(0)
    age, home = rng.integers(18, 70, 300), rng.choice(["own", "rent", 'O\'Neil, "家"'], 300)
    frame = pl.DataFrame({"age": age, "home": home, "late": (age < 35) ^ (home == "rent")})
    model = rulewood.train(frame, "late", algorithm)
    store.publish("other", model)
    records = [*frame.head(20).to_dicts(), {"age": None, "home": "boat"}]
    expected = [
        (answer.prediction, answer.probabilities, answer.warnings)
        for answer in map(model.predict_one, records)
    ]
    for answers in (
        [client.predict("other", record) for record in records],
        client.predict_batch("other", records),
        client.predict_stream("other", records),
    ):
        assert [
            (answer.prediction, answer.probabilities, list(answer.warnings)) for answer in answers
        ] == expected


def test_error_names_invalid_field(client):
    for age in ("old", True, float("inf"), [1], {"years": 1}):
        with pytest.raises(InvalidRequestError, match=r"'age'.* not a"):
            client.predict("credit", OWNER | {"age": age})
    with pytest.raises(InvalidRequestError, match="'home' is absent"):
        client.predict("credit", {"age": 20})


def test_unused_fields_are_ignored_and_numeric_types_are_accepted(client):
    extra_fields = {"unused": "text", "seen": datetime.date(2020, 1, 1), "tags": [1, 2]}
    for age in (35, "35", np.int64(35), np.float32(35), Decimal(35), 2**60):
        assert client.predict("credit", OWNER | extra_fields | {"age": age}).prediction == "good"


def test_unknown_model_raises_not_found(client):
    for name in ("credit@2", "credit@canary", "", "a b", "家" * 5000, "credit@" + "9" * 30):
        with pytest.raises(ModelNotFoundError):
            client.predict(name, OWNER)
    with pytest.raises(ModelNotFoundError, match="Did you mean 'credit'"):
        client.predict("credti", OWNER)


def test_invalid_records_fail_individually(client):
    records = [YOUNG, {"age": 1}, OWNER | {"age": "x"}, OWNER]
    for outcomes in (client.predict_batch("credit", records), client.predict_stream("credit", records)):
        first, missing_field_error, invalid_value_error, last = outcomes
        assert (first.prediction, last.prediction) == ("bad", "good")
        assert type(missing_field_error) is type(invalid_value_error) is InvalidRequestError
        assert "'home'" in str(missing_field_error)
        assert "'age'" in str(invalid_value_error)
    assert client.predict_batch("credit", []) == []


def test_record_iterator_exception_propagates_to_caller(client):
    with pytest.raises(ZeroDivisionError):
        list(client.predict_stream("credit", (OWNER | {"age": 1 / divisor} for divisor in (1, 0))))


def test_malformed_request_is_invalid_argument(server):
    request = calls.build_predict_call("credit", OWNER, {}).request
    with grpc.insecure_channel(server.address) as channel:
        for data in (b"\xff", request[:-1], request.replace(b"own", b"\xff\xfe\xfd")):
            with pytest.raises(InvalidRequestError), calls.translate_rpc_errors():
                channel.unary_unary(f"/{PREDICT}")(data, timeout=10)


_TEXTS = st.text() | st.integers(0, 300).map(lambda length: "x" * length)


@given(st.dictionaries(st.text(), st.none() | st.booleans() | st.floats(allow_nan=False) | _TEXTS))
def test_parse_record_round_trips_protobuf_struct(record):
    message = Struct()
    message.update(record)
    (actual,) = parse_records([message.SerializeToString()], 1000)
    assert {name: (type(value), value) for name, value in actual.items()} == {
        name: (type(value), value) for name, value in record.items()
    }


def test_models_schemas_and_rules_are_listed(client, store):
    (version,) = client.models()
    assert (version.name, version.version, version.aliases) == ("credit", 1, ("live",))
    assert version.digest == store.version("credit").digest
    schema = client.schema("credit")
    assert [(field.name, field.kind) for field in schema.inputs] == [("age", "number"), ("home", "category")]
    assert schema.target.categories == ("bad", "good")
    rule = client.rules("credit")[0]
    assert (rule.id, rule.rows, rule.confidence, rule.points) == (1, 4, 0.75, None)
    store.publish(
        "counts", rulewood.train(pl.DataFrame({"x": [1, 2] * 20, "y": ["a", "b"] * 20}), "y", "bayes")
    )
    with pytest.raises(ServiceError, match="has no rules"):
        client.rules("counts")


def test_async_client_matches_sync_client(server, client):
    async def call_async_client():
        async def iter_records():
            yield OWNER

        async with AsyncClient(server.address) as async_client:
            with pytest.raises(ModelNotFoundError):
                await async_client.predict("none", OWNER)
            answers = [
                await async_client.predict("credit", OWNER),
                *await async_client.predict_batch("credit", [OWNER]),
            ]
            for source in (iter_records(), [OWNER]):
                answers += [outcome async for outcome in async_client.predict_stream("credit", source)]
            return (
                answers,
                await async_client.models(),
                await async_client.schema("credit"),
                await async_client.rules("credit"),
            )

    answer = client.predict("credit", OWNER)
    assert asyncio.run(call_async_client()) == (
        [answer] * 4,
        client.models(),
        client.schema("credit"),
        client.rules("credit"),
    )


def test_grpcurl_calls_server_through_reflection(server):
    assert "rulewood.v1.ModelService" in run_grpcurl(server, "list").stdout
    assert json.loads(run_grpcurl(server, "grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    answer = json.loads(
        run_grpcurl(server, PREDICT, {"model": "credit", "record": OWNER | {"age": None}}).stdout
    )
    assert (answer["probabilities"], answer["version"]) == ({"bad": 0.75, "good": 0.25}, 1)
    assert "NotFound" in run_grpcurl(server, PREDICT, {"model": "none"}).stderr
    batch = json.loads(
        run_grpcurl(server, f"{PREDICT}Batch", {"model": "credit", "records": [OWNER, {}]}).stdout
    )
    assert batch["outcomes"][0]["answer"]["prediction"] == "good"
    assert batch["outcomes"][1]["error"]["code"] == 3


def test_metrics_count_calls_and_predictions(server, client):
    client.predict("credit", OWNER | {"home": "boat"})
    client.predict("credit", OWNER | {"age": None})
    client.predict_batch("credit", [OWNER, OWNER, {}])
    with pytest.raises(ModelNotFoundError):
        client.predict("none", OWNER)
    assert get_metric_values(server, "calls_total", method="Predict", status="OK") == [2]
    assert get_metric_values(server, "calls_total", method="Predict", status="NOT_FOUND") == [1]
    assert get_metric_values(server, "call_seconds_bucket", method="Predict", le="+Inf") == [3]
    assert get_metric_values(server, "call_seconds_count", method="PredictBatch") == [1]
    assert get_metric_values(
        server, "predictions_total", model="credit", version="1", **{"class": "good"}
    ) == [3]
    assert get_metric_values(server, "rule_hits_total", rule="1") == [1]
    assert get_metric_values(server, "missing_values_total", feature="age") == [1]
    assert get_metric_values(server, "unseen_values_total", feature="home") == [1]
    assert get_metric_values(server, "loaded_version", model="credit", version="1") == [1]
    assert get_metric_values(server, "reload_failures_total") == [0]


@pytest.mark.parametrize(
    ("name", "forbidden_modules"),
    [("Client", {"numba", "numpy", "sqlalchemy"}), ("Server", {"polars", "pandas", "sklearn"})],
)
def test_import_skips_slow_dependencies(name, forbidden_modules):
    code = f"import sys; from rulewood_service import {name}; print(*sys.modules)"
    assert not forbidden_modules & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_protos_pass_buf_lint():
    process = subprocess.run(
        [require_tool("buf"), "lint"], cwd=Path(__file__).parents[3] / "proto", capture_output=True
    )
    assert process.returncode == 0, process.stdout
