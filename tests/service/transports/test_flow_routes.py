"""Flows, computed policies and derived features on every route, and in the decision log."""

import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import date
from http.client import HTTPConnection

import grpc
import numpy as np
import polars as pl
import pytest
from google.protobuf.struct_pb2 import Struct
from numba.core import event

import rulewood
from rulewood_cli.output.decision_log import print_decision, serialize_decision
from rulewood_service import (
    AsyncClient,
    Client,
    InvalidRequestError,
    OverloadedError,
    PreconditionError,
    Server,
)
from rulewood_service.feature_lookup.settings import CustomerSettings
from rulewood_service.runtime.limits import ServerLimits
from rulewood_service.runtime.served_model import ServedModel
from rulewood_service.transports.inference import inference_pb2
from rulewood_service.transports.wire import _serialize_value
from rulewood_store.operations import export_decisions, import_version, replay_decisions
from tests.service.support import build_cutoff_model, get_metric_values, wait_until

STRATEGY = """FLOW
FIELD applied_on date WITH min = 2020-01-01
FIELD applicant.birth_date date
FIELD applicant.name text
FIELD income number WITH min = 0
FIELD debt number
FIELD is_member boolean

LET age = years_between(applicant.birth_date, applied_on)
LET dti = debt / income
MODEL risk = credit@1 WHEN not(is_member)

TABLE price unique
| coalesce(risk.p_bad, 0) || grade | apr  |
| < 0.1                   || "A"   | 0.05 |
| [0.1..0.5)              || "B"   | 0.1  |
| >= 0.5                  || "D"   | null |

IF age < 18 THEN decline REASON K01 "Under the minimum age"
IF dti > 0.43 THEN decline REASON K02 "Debt is too high for income"
IF price.grade = D THEN decline
ELSE approve WITH limit = floor(0.3 * income), tier = standard

OUTPUT price
OUTPUT greeting = upper case(applicant.name)
OUTPUT is_low_debt = dti < 0.2
OUTPUT start = applied_on
OUTPUT amounts = [income, debt]
"""
CALCULATOR = """FLOW WITH nulls = dmn
FIELD loan.amount number
FIELD loan.fee number
OUTPUT total = loan.amount + coalesce(loan.fee, {default_fee})
"""
MEMBER = {
    "applied_on": "2027-01-01",
    "applicant": {"birth_date": "1990-05-01", "name": "Zoë", "ssn": "never logged"},
    "income": 1000,
    "debt": 100,
    "is_member": True,
}
MEMBER_OUTPUTS = {
    "limit": 300,
    "tier": "standard",
    "price": {"grade": "A", "apr": 0.05},
    "greeting": "ZOË",
    "is_low_debt": True,
    "start": "2027-01-01",
    "amounts": [1000, 100],
}
RENTER = MEMBER | {"is_member": False, "home": "rent", "debt": 500}
TENSORS = {
    "applied_on": ("BYTES", ["2027-01-01"] * 3),
    "applicant.birth_date": ("BYTES", ["1990-05-01"] * 3),
    "applicant.name": ("BYTES", ["Zoë", "Al", None]),
    "income": ("FP64", [1000, 1000, 1000]),
    "debt": ("FP64", [100, 500, None]),
    "is_member": ("BOOL", [True, False, False]),
    "home": ("BYTES", ["boat", "rent", "boat"]),
}


def import_flow(store, directory, name, text):
    (path := directory / f"{name}.flow").write_text(text, encoding="utf-8")
    import_version(store, path, name=name)


@pytest.fixture
def store(store, tmp_path):
    import_flow(store, tmp_path, "strategy", STRATEGY)
    import_flow(store, tmp_path, "calculator", CALCULATOR.format(default_fee=5))
    return store


def post_json(server, path, body):
    with closing(HTTPConnection(server.http_address, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def infer_rest(server, model, tensors, **options):
    inputs = [
        {"name": name, "datatype": datatype, "shape": [len(data)], "data": data}
        for name, (datatype, data) in tensors.items()
    ]
    status, body = post_json(server, f"/v2/models/{model}/infer", {"inputs": inputs, **options})
    return {output["name"]: output["data"] for output in body["outputs"]} if status == 200 else body["error"]


def test_every_record_route_returns_typed_outputs(server, client):
    record = MEMBER | {"applied_on": date(2027, 1, 1)}

    async def predict_async():
        async with AsyncClient(server.address) as async_client:
            return await async_client.predict(
                "strategy", record | {"applied_on": np.datetime64("2027-01-01", "ns")}
            )

    predictions = [
        client.predict("strategy", record),
        *client.predict_batch("strategy", [record]),
        *client.predict_stream("strategy", [record]),
        asyncio.run(predict_async()),
    ]
    for prediction in predictions:
        assert (prediction.decision, prediction.prediction, prediction.outputs) == (
            "approve",
            None,
            MEMBER_OUTPUTS,
        )
        assert prediction.outputs["is_low_debt"] is True
    assert (
        post_json(server, "/v1/models/strategy/predict", {"record": MEMBER})[1]["outputs"] == MEMBER_OUTPUTS
    )
    declined = client.predict("strategy", RENTER)
    assert (declined.decision, declined.reasons[0].code) == ("decline", "K02")
    assert declined.outputs["price"] == {"grade": "D", "apr": None}
    assert "limit" not in declined.outputs


def test_serialized_outputs_equal_those_of_protobuf():
    expected = Struct()
    expected.update(
        values := {"text": "é" * 20_000, "items": [[], {}, None, False, -0.5, ""], "": {"a": True}}
    )
    assert type(expected["items"].values[0]).FromString(_serialize_value(values)).struct_value == expected


def test_flow_without_decisions_has_outputs_and_null_members(server, client):
    records = [{"loan": {"amount": 10}}, {"loan.amount": 10, "loan.fee": 1}, {"loan": None}, {}]
    outcomes = post_json(server, "/v1/models/calculator/predict", {"records": records})[1]["outcomes"]
    assert [outcome.get("outputs") for outcome in outcomes] == [
        {"total": 15},
        {"total": 11},
        {"total": None},
        None,
    ]
    assert "decision" not in outcomes[0]
    assert client.predict("calculator", {"loan": None}).outputs == {"total": None}
    assert infer_rest(server, "calculator", {"loan.amount": ("INT32", [1, 2])})["total"] == [6, 7]


def test_invalid_record_fails_alone(server, client):
    deep = {}
    for _ in range(32):
        deep = {"child": deep}
    records_by_error = {
        "'home' is absent": MEMBER | {"is_member": False},
        "below the minimum of 0": MEMBER | {"income": -1},
        "not a date": MEMBER | {"applied_on": "01/02/2027"},
        "an object": MEMBER | {"income": {"secret": 1}},
        "nested more than 32 deep": MEMBER | deep,
    }
    records = [*records_by_error.values(), MEMBER | deep["child"]]
    *errors, prediction = client.predict_batch("strategy", records)
    *json_errors, answer = post_json(server, "/v1/models/strategy/predict", {"records": records})[1][
        "outcomes"
    ]
    assert prediction.outputs == answer["outputs"] == MEMBER_OUTPUTS
    for expected, error, json_error in zip(records_by_error, errors, json_errors, strict=True):
        assert isinstance(error, InvalidRequestError)
        assert expected in str(error)
        assert expected in json_error["error"]


@pytest.mark.parametrize("server", [ServerLimits(record_fields=7)], indirect=True)
def test_field_limit_counts_leaves(server, client):
    assert client.predict("strategy", MEMBER).decision == "approve"
    record = MEMBER | {"debt": {"card": 1, "car": 2}}
    with pytest.raises(OverloadedError, match="8 fields"):
        client.predict("strategy", record)
    assert post_json(server, "/v1/models/strategy/predict", {"record": record})[0] == 429


def test_schema_and_rules_describe_flow(server, client):
    schema = client.schema("strategy")
    fields = {field.name: field for field in schema.inputs}
    assert schema.target is None
    assert (fields["income"].min, fields["income"].max, fields["applied_on"].min) == (0, None, "2020-01-01")
    assert [fields[name].kind for name in ("applied_on", "applicant.name", "is_member")] == [
        "date",
        "text",
        "boolean",
    ]
    assert [field.name for field in schema.inputs if field.optional] == ["home"]
    outputs = {output.name: output for output in schema.outputs}
    assert [outputs[name].kind for name in MEMBER_OUTPUTS] == [
        "number",
        "text",
        "object",
        "text",
        "boolean",
        "date",
        "list",
    ]
    assert [(member.name, member.kind) for member in outputs["price"].members] == [
        ("grade", "text"),
        ("apr", "number"),
    ]
    rules = client.rules("strategy")
    assert [(rule.table, rule.id) for rule in rules[2:4]] == [("price", 3), (None, 1)]
    assert rules[0].text == 'IF coalesce(risk.p_bad, 0) in (< 0.1) THEN grade = "A", apr = 0.05'
    assert (rules[3].text, rules[3].decision) == ("IF age < 18 THEN decline", "decline")
    metadata = post_json(server, "/v2/models/strategy", None)[1]
    assert {tensor["name"]: tensor["datatype"] for tensor in metadata["inputs"]} == {
        name: datatype for name, (datatype, _) in TENSORS.items()
    }


def test_tensors_have_typed_outputs_and_flag_only_models_that_ran(server):
    outputs = infer_rest(server, "strategy", TENSORS, parameters={"reasons": True})
    expected = {
        "decision": ["approve", "decline", "refer"],
        "limit": [300, None, None],
        "tier": ["standard", "", ""],
        "price.grade": ["A", "D", "B"],
        "greeting": ["ZOË", "AL", ""],
        "is_low_debt": [True, False, False],
        "is_low_debt_is_null": [False, False, True],
        "start": ["2027-01-01"] * 3,
        "amounts": ["[1000.0, 100.0]", "[1000.0, 500.0]", "[1000.0, null]"],
        "unseen": ["", "", "home"],
    }
    assert {name: outputs[name] for name in expected} == expected
    assert outputs["reason_1"][1] == "K02"
    without_home = {name: tensor for name, tensor in TENSORS.items() if name != "home"}
    assert "'home' is absent" in infer_rest(server, "strategy", without_home)
    assert "below the minimum" in infer_rest(server, "strategy", TENSORS | {"income": ("FP64", [1, -1, 1])})

    request = inference_pb2.ModelInferRequest(model_name="strategy")
    for name, (datatype, data) in without_home.items():
        contents = request.inputs.add(name=name, datatype=datatype, shape=[1]).contents
        value = data[0].encode() if datatype == "BYTES" else data[0]
        getattr(contents, f"{datatype.lower()}_contents").append(value)
    with grpc.insecure_channel(server.address) as channel:
        data = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(
            request.SerializeToString(), timeout=10
        )
    contents = {
        output.name: output.contents for output in inference_pb2.ModelInferResponse.FromString(data).outputs
    }
    assert (contents["limit"].fp64_contents, contents["is_low_debt"].bool_contents) == ([300], [True])


def test_metrics_count_rules_rows_and_models_for_records_and_tensors(server, client):
    client.predict_batch("strategy", [MEMBER | {"home": "boat"}, RENTER])
    infer_rest(server, "strategy", TENSORS)
    labels = {"model": "strategy"}
    assert get_metric_values(server, "model_runs_total", step="risk", **labels) == [3]
    assert [get_metric_values(server, "table_row_hits_total", table="price", row=row) for row in "123"] == [
        [2],
        [1],
        [2],
    ]
    assert get_metric_values(server, "policy_rule_hits_total", decided_by="policy rule 2: dti > 0.43") == [2]
    assert get_metric_values(server, "decisions_total", decision="approve", **labels) == [2]
    assert get_metric_values(server, "unseen_values_total", **labels) == [1]
    assert get_metric_values(server, "missing_values_total", **labels) == [1, 1]


def test_log_shows_exports_and_replays_records_and_tensors(server, client, store, tmp_path, capsys):
    client.predict_batch("strategy", [MEMBER, RENTER], request_id="records")
    infer_rest(server, "strategy", TENSORS, id="tensors")
    wait_until(lambda: store.decisions.count("strategy") == 5)
    member, renter = store.decisions.find("records")
    assert set(member.record) == set(TENSORS) - {"home"}
    tensor_member, tensor_renter, _ = store.decisions.find("tensors")
    assert member.outcome == tensor_member.outcome
    assert member.outcome.outputs == MEMBER_OUTPUTS
    assert renter.reasons == tensor_renter.reasons
    steps = {step["name"]: step for step in serialize_decision(renter)["trace"]["steps"]}
    assert (steps["age"]["value"], steps["price"]["table_rows"]) == (36, (3,))
    assert [rule.holds for rule in renter.trace.rules[:3]] == [False, True, True]
    print_decision(renter)
    assert "row 3 of the table" in capsys.readouterr().out

    export_decisions(store, "strategy", output=tmp_path / "log.parquet")
    frame = pl.read_parquet(tmp_path / "log.parquet")
    assert frame["applied_on"].to_list() == frame["start"].to_list() == [date(2027, 1, 1)] * 5
    assert frame["is_member"].to_list() == [True, False, True, False, False]
    assert frame["is_low_debt"].to_list() == [True, False, True, False, None]
    assert frame["price.apr"].to_list() == [0.05, None, 0.05, None, 0.1]
    assert frame["reason_1"].to_list()[:4] == [None, "K02", None, "K02"]
    assert frame["unseen"].to_list() == [None] * 4 + ["home"]
    assert frame["amounts"][0] == "[1000.0, 100.0]"

    assert replay_decisions(store, "strategy").summary.reproduced_count == 5
    assert replay_decisions(store, "strategy", with_="strategy@1").summary.swaps.changed_count == 0
    import_flow(store, tmp_path, "strategy", STRATEGY.replace("0.3 * income", "0.2 * income"))
    assert replay_decisions(store, "strategy", with_="strategy@2").summary.swaps.changed_count == 2
    with pytest.raises(rulewood.errors.ModelError, match="no policy"):
        replay_decisions(store, "strategy", with_="credit")


def test_shadow_and_replay_compare_outputs_without_decisions(store, tmp_path):
    import_flow(store, tmp_path, "calculator", CALCULATOR.format(default_fee=6))
    store.promote("calculator@2", alias="shadow")
    with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
        client.predict_batch("calculator", [{"loan": {"amount": 1}}, {"loan": {"amount": 1, "fee": 1}}])
        infer_rest(server, "calculator", {"loan.amount": ("FP64", [1])})
        wait_until(lambda: get_metric_values(server, "shadow_records_total", outcome="disagreed") == [2])
        assert get_metric_values(server, "shadow_records_total", outcome="agreed") == [1]
    assert replay_decisions(store, "calculator").summary.reproduced_count == 3
    assert replay_decisions(store, "calculator", with_="calculator@2").summary.swaps.changed_count == 2
    assert pl.concat(store.decisions.frames("calculator"))["total"].to_list() == [6, 2, 6]


def test_lookup_reads_dates_and_booleans_and_omits_adverse_decisions(store, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "customers.db")) as connection, connection:
        connection.execute(
            'CREATE TABLE people (id TEXT, "applicant.birth_date" DATE, '
            "income REAL, debt REAL, is_member BOOLEAN)"
        )
        rows = [("member", 100, 1), ("indebted", 900, 1), ("other", 100, 0)]
        connection.executemany("INSERT INTO people VALUES (?, '1990-05-01', 1000, ?, ?)", rows)
    settings = CustomerSettings(customers=f"sqlite:///{path}", customer_table="people", customer_key="id")
    fields = {"applied_on": date(2027, 1, 1), "applicant": {"name": "Zoë"}}
    with Server(store, port=0, http_port=0, customers=settings) as server, Client(server.address) as client:
        (offer,), excluded, error = client.lookup_many("strategy", [key for key, *_ in rows], fields)
        with pytest.raises(PreconditionError, match="flow"):
            client.lookup(["strategy", "calculator"], "member", fields)
    assert (offer.propensity, offer.answer.outputs, excluded) == (None, MEMBER_OUTPUTS, [])
    assert "needs 'home'" in str(error)
    assert replay_decisions(store, "strategy").summary.reproduced_count == 2


def test_derived_features_are_computed_from_raw_fields(server, client, store):
    loans, values = np.tile([20.0, 45, 90, 180], 50), np.tile([100.0, 50, 400, 200], 50)
    table = pl.DataFrame(
        {"loan": loans, "home.value": values, "bad": np.where(loans / values > 0.5, "yes", "no")}
    )
    model = rulewood.train(table, "bad", positive="yes", holdout=0, derive=["ltv = loan / home.value"])
    store.publish(
        "mortgage",
        model.with_policy(
            "BAND p_yes < 0.5 THEN approve WITH limit = 2 * loan\nBAND p_yes >= 0.5 THEN decline"
        ),
    )
    assert {field.name for field in client.schema("mortgage").inputs} == {"loan", "home.value"}
    prediction = client.predict(
        "mortgage", {"loan": 45, "home": {"value": 200}, "ltv": 0.9}, request_id="one"
    )
    assert (prediction.prediction, prediction.outputs) == ("no", {"limit": 90})
    outputs = infer_rest(server, "mortgage", {"loan": ("FP64", [45, 45]), "home.value": ("FP64", [200, 50])})
    assert (outputs["decision"], outputs["limit"]) == (["approve", "decline"], [90, None])
    wait_until(lambda: store.decisions.count("mortgage") == 3)
    (decision,) = store.decisions.find("one")
    assert (decision.record, decision.trace.steps[0].value) == ({"loan": 45, "home.value": 200}, 0.225)
    assert pl.concat(store.decisions.frames("mortgage"))["reason_1"].to_list() == [None, None, "ltv"]
    assert replay_decisions(store, "mortgage").summary.reproduced_count == 3


def test_large_program_is_not_expensive():
    steps = "".join(f"LET v{index + 1} = v{index} * 1.5 + {index}\n" for index in range(400))
    flow = rulewood.from_flow(
        f"FLOW\nFIELD v0 number\nMODEL risk = credit@1\n{steps}OUTPUT v400, risk",
        {"credit@1": build_cutoff_model(30)},
    )
    assert flow.scorer.row_cost_ns > 1000
    assert not ServedModel("large", 1, flow).is_expensive


def test_no_request_compiles_a_kernel(server, client):
    with event.install_recorder("numba:compiler_lock") as recorder:
        for reasons in (False, True):
            client.predict("strategy", RENTER | {"debt": 0}, reasons=reasons)
            client.predict_batch("strategy", [MEMBER, RENTER, RENTER], reasons=reasons)
            infer_rest(server, "strategy", TENSORS, parameters={"reasons": reasons})
            infer_rest(server, "calculator", {"loan.amount": ("FP64", [1])}, parameters={"reasons": reasons})
    assert not recorder.buffer
