"""Tests of the range checks on fields that only derived features read, on synthetic loans."""

import json
import sqlite3
from contextlib import closing
from urllib.request import Request, urlopen

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.exchange.dmn import to_dmn
from rulewood.exchange.dmn.reader import read_dmn
from rulewood.exchange.rule_file import from_rules, to_rules
from rulewood_service import Server
from rulewood_store import Store
from tests.exchange.sql_runner import execute_export

OPTIONS = {"derive": ["ltv = loan / value"], "ignore": ["loan", "value"], "positive": "yes", "cutoff": 0.5}
RECORDS = [
    {"loan": 50_000.0, "value": 200_000.0},
    {"loan": -50_000.0, "value": -200_000.0},
    {"loan": 5_000_000.0, "value": 20_000_000.0},
    {"loan": None, "value": 200_000.0},
]
EXPECTED_DECISIONS = ["approve", "refer", "refer", "refer"]
EXPECTED_FLAGS = [None, "loan, value", "loan, value", None]
FLOW = "FLOW\nFIELD age number\nMODEL m = risk@1 WHEN age > 20\nIF age <= 20 THEN approve\n"
FLOW += "IF m.p_yes > 0.5 THEN decline\nELSE approve"


def generate_loans(scale=1):
    rng = np.random.default_rng(0)
    loan, value = rng.uniform(20_000, 200_000, 600), rng.uniform(100_000, 400_000, 600)
    labels = np.where(loan / value > 0.6, "yes", "no")
    return pl.DataFrame({"loan": loan * scale, "value": value * scale, "default": labels})


@pytest.fixture(scope="module")
def model():
    return rulewood.train(generate_loans(), "default", **OPTIONS)


def assert_outcomes(model, records, expected_decisions, expected_flags):
    """Compare the decisions and flags of records, a table and the SQL export with the expected ones."""
    expected = list(zip(expected_decisions, expected_flags, strict=True))
    for answers in model.predict_many(records), map(model.predict_one, records):
        assert [(answer.decision, ", ".join(answer.out_of_range) or None) for answer in answers] == expected
    frame = pl.DataFrame(records)
    assert model.predict(frame).select("decision", "out_of_range").rows() == expected
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        cursor = connection.cursor()
        execute_export(("sqlite", cursor), model, frame.with_row_index())
        assert [(row["decision"], row["out_of_range"]) for row in cursor] == expected


@pytest.mark.parametrize("statements", ["", "FIELD loan number\n", "LET half = ltv / 2\nOUTPUT half\n"])
def test_out_of_range_sources_are_flagged_and_referred(model, statements):
    model = model.with_policy(statements + "CUTOFF probability 0.5")
    assert_outcomes(model, RECORDS, EXPECTED_DECISIONS, EXPECTED_FLAGS)
    answer = model.predict_one(RECORDS[1])
    assert (answer.decided_by, answer.reasons[0].feature) == ("doubt: loan is out of range", "loan")


def test_null_source_is_not_flagged_and_does_not_trigger_the_fallback(model):
    answer = model.predict_one(RECORDS[3])
    assert (answer.decided_by, answer.missing) == ("doubt: ltv is missing", ("ltv",))
    options = OPTIONS | {"derive": ["ltv = coalesce(loan, 50000) / value"]}
    tolerant_model = rulewood.train(generate_loans(), "default", **options)
    assert tolerant_model.predict_one(RECORDS[3]) == tolerant_model.predict_one(RECORDS[0])
    assert_outcomes(tolerant_model, RECORDS[3:], ["approve"], [None])
    flow = rulewood.from_flow(FLOW, {"risk@1": tolerant_model})
    assert_outcomes(flow, [RECORDS[3] | {"age": 30}], ["approve"], [None])


@pytest.mark.parametrize("has_policy", [True, False])
def test_flow_checks_sources_only_where_the_model_runs(model, has_policy):
    flow = rulewood.from_flow(FLOW, {"risk@1": model if has_policy else model.with_policy(None)})
    records = [record | {"age": age} for age in (30, 18) for record in RECORDS]
    assert_outcomes(flow, records, EXPECTED_DECISIONS + ["approve"] * 4, EXPECTED_FLAGS + [None] * 4)
    assert flow.predict_one({"age": 18}).decision == "approve"


def test_checks_survive_rule_files_and_storage_and_apply_to_tensors(model, tmp_path):
    assert from_rules(to_rules(model)).model.predict_many(RECORDS) == model.predict_many(RECORDS)
    inputs = [
        {"name": name, "datatype": "FP64", "shape": [3], "data": [record[name] for record in RECORDS[:3]]}
        for name in ("loan", "value")
    ]
    body = {"inputs": inputs, "outputs": [{"name": "decision"}, {"name": "out_of_range"}]}
    with Store(f"sqlite:///{tmp_path / 'store.db'}") as store:
        store.publish("risk", model)
        with Server(store, port=0, http_port=0) as server:
            request = Request(f"http://{server.http_address}/v2/models/risk/infer", json.dumps(body).encode())
            with urlopen(request, timeout=10) as response:
                outputs = json.load(response)["outputs"]
    assert [output["data"] for output in outputs] == [
        EXPECTED_DECISIONS[:3],
        [flags or "" for flags in EXPECTED_FLAGS[:3]],
    ]


def test_update_widens_the_ranges_of_sources():
    model = rulewood.train(generate_loans(), "default", "bayes", **OPTIONS)
    assert model.predict_one(RECORDS[2]).out_of_range == ("loan", "value")
    updated_model = rulewood.update(model, generate_loans(scale=100))
    assert [updated_model.predict_one(record).decision for record in RECORDS[:3]] == [
        "approve",
        "refer",
        "approve",
    ]


def test_policy_file_literals_are_normalized_like_text_cells(tmp_path):
    decomposed_text, policy_path, data_path = "Jose\u0301", tmp_path / "policy.txt", tmp_path / "loans.csv"
    policy_text = f'FIELD name text\nIF name = "{decomposed_text}" THEN decline\n'
    policy_path.write_text(policy_text, encoding="utf-8")
    model = rulewood.train(generate_loans(), "default", policy=policy_path, **OPTIONS)
    pl.DataFrame([RECORDS[0] | {"name": name} for name in (decomposed_text, "Jos\u00e9", "Jose")]).write_csv(
        data_path
    )
    assert model.predict(data_path)["decision"].to_list() == ["decline", "decline", "approve"]


def test_dmn_export_of_a_flow_refers_out_of_range_sources(model):
    flow = rulewood.from_flow(FLOW, {"risk@1": model.with_policy(None)})
    restored_flow, _ = read_dmn(to_dmn(flow).encode())
    answers = restored_flow.predict_many([record | {"age": 30} for record in RECORDS])
    assert [dict(answer.outputs)["decision"] for answer in answers] == EXPECTED_DECISIONS
