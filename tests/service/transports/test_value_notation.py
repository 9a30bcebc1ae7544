"""Formatted numbers, booleans and declared PMML domains through each transport and the decision log."""

import itertools
import sqlite3
from contextlib import closing, contextmanager

import polars as pl
import pytest

import rulewood
from rulewood.exchange.in_database import predict_in_database
from rulewood.exchange.pmml import from_pmml
from rulewood_service import Client, InvalidRequestError, PreconditionError, Server
from rulewood_service.feature_lookup.settings import CustomerSettings
from rulewood_service.security.access import SecuritySettings
from rulewood_store.operations.replay import DecisionReplay
from tests.exchange.test_pmml_domains import build_field_document
from tests.service.console.test_console import fetch_page, run_console
from tests.service.transports.inference_support import get_output_columns, send_http

FIELD_NAMES = ("balance", "rate", "bankrupt")
CASES = [
    (("$1,200", "12%", "FALSE"), "approve"),
    (("25,000", "12%", False), "decline"),
    ((1200, "24.5%", 0), "decline"),
    (("USD 1200", 0.12, True), "decline"),
    (("$1,200", "0.12", 1), "decline"),
    ((1200.0, "12 %", "0"), "approve"),
]
RECORDS = [dict(zip(FIELD_NAMES, values, strict=True)) for values, _ in CASES]
EXPECTED_DECISIONS = [decision for _, decision in CASES]
INVALID_VALUES = [("rate", 12.42), ("rate", "12.42"), ("balance", "€1,200"), ("balance", "12%")]


@pytest.fixture(scope="module")
def model():
    """Train on synthetic rows that are bad if the balance or the rate is high, or after a bankruptcy."""
    rows = [
        (f"${balance:,}", f"{rate}%", str(is_bankrupt).upper(), balance > 20000 or rate > 20 or is_bankrupt)
        for balance, rate, is_bankrupt in itertools.product(
            range(1000, 31000, 2000), range(5, 27, 2), (False, True)
        )
    ]
    frame = pl.DataFrame(rows, schema=[*FIELD_NAMES, "bad"], orient="row")
    frame = frame.with_columns(pl.col("bad").replace_strict({True: "yes", False: "no"}))
    return rulewood.train(frame, "bad", "cart", positive="yes", cutoff=0.5, holdout=0)


@contextmanager
def start_server(store, model, tmp_path):
    """Yield a server and its client. The customers are `RECORDS`, then one whose rate lacks its sign."""
    store.publish("loans", model)
    rows = [*(values for values, _ in CASES), (1200, 12.42, 0)]
    with closing(sqlite3.connect(tmp_path / "crm.db")) as connection, connection:
        connection.execute("CREATE TABLE people (id INTEGER PRIMARY KEY, balance, rate, bankrupt)")
        connection.executemany(
            "INSERT INTO people VALUES (?, ?, ?, ?)", [(i, *r) for i, r in enumerate(rows)]
        )
    customers = CustomerSettings(f"sqlite:///{tmp_path}/crm.db", "people", "id")
    with Server(store, port=0, http_port=0, customers=customers) as server, Client(server.address) as client:
        yield server, client


def build_tensors(record):
    datatypes = {str: "BYTES", bool: "BOOL", int: "INT64", float: "FP64"}
    return {
        "inputs": [
            {"name": name, "datatype": datatypes[type(value)], "shape": [1], "data": [value]}
            for name, value in record.items()
        ]
    }


def test_every_transport_parses_logs_and_replays_formatted_values(store, model, tmp_path):
    with start_server(store, model, tmp_path) as (server, client):
        for key, (record, expected) in enumerate(zip(RECORDS, EXPECTED_DECISIONS, strict=True)):
            assert client.predict("loans", record, request_id=f"request-{key}").decision == expected
            assert (
                send_http(server, "/v1/models/loans/predict", {"record": record})[1]["decision"] == expected
            )
            _, body = send_http(server, "/v2/models/loans/infer", build_tensors(record))
            assert get_output_columns(body)["decision"] == [expected]
            assert client.lookup("loans", str(key))[0].answer.decision == expected
        assert [answer.decision for answer in client.predict_batch("loans", RECORDS)] == EXPECTED_DECISIONS

    (decision,) = store.decisions.find("request-0")
    assert (decision.record["balance"], decision.record["rate"]) == ("$1,200", "12%")
    logged = pl.concat(store.decisions.frames("loans"))
    assert logged.height == 5 * len(RECORDS)
    # The export has parsed numbers, and categories as they were sent.
    is_bankrupt = pl.col("bankrupt").str.to_lowercase().is_in(["true", "1"])
    assert set(logged.select("balance", "rate", is_bankrupt, "decision").rows()) == {
        (1200, 0.12, False, "approve"),
        (25000, 0.12, False, "decline"),
        (1200, 0.245, False, "decline"),
        (1200, 0.12, True, "decline"),
    }
    assert DecisionReplay(store, "loans").run().reproduced_count == logged.height
    assert model.predict(logged.select(FIELD_NAMES))["decision"].equals(logged["decision"])


def test_every_transport_rejects_another_notation(store, model, tmp_path):
    with start_server(store, model, tmp_path) as (server, client):
        for name, value in INVALID_VALUES:
            record = RECORDS[0] | {name: value}
            with pytest.raises(InvalidRequestError, match=name):
                client.predict("loans", record)
            for path, request in [
                ("/v1/models/loans/predict", {"record": record}),
                ("/v2/models/loans/infer", build_tensors(record)),
            ]:
                status, body = send_http(server, path, request)
                assert (status, name in str(body)) == (400, True)
        with pytest.raises(PreconditionError, match="rate"):
            client.lookup("loans", str(len(RECORDS)))


def test_in_database_scoring_matches_booleans_stored_as_integers(model, tmp_path):
    url = f"sqlite:///{tmp_path}/crm.db"
    with closing(sqlite3.connect(tmp_path / "crm.db", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE people (balance REAL, rate REAL, bankrupt BOOLEAN)")
        connection.execute("INSERT INTO people VALUES (1200, 0.12, 1), (1200, 0.12, 0)")
        predict_in_database(model, url, url, "scored", table="people")
        assert dict(connection.execute("SELECT bankrupt, decision FROM scored")) == {
            1: "decline",
            0: "approve",
        }


def test_console_form_parses_formatted_values(store, model):
    store.publish("loans", model)
    with run_console(store, SecuritySettings()) as address:

        def submit_record(record):
            form = {index: record[feature.name] for index, feature in enumerate(model.inputs)}
            return fetch_page(address, "/models/loans/try", form=form).text

        for record, expected in zip(RECORDS, EXPECTED_DECISIONS, strict=True):
            assert f"Decision {expected}" in submit_record(record)
        assert "percent sign" in submit_record(RECORDS[0] | {"rate": "12.42"})


@pytest.mark.parametrize("treatment", ["returnInvalid", "asMissing"])
def test_declared_pmml_domain_is_served_and_replayed(store, treatment):
    document = build_field_document("interval", f'invalidValueTreatment="{treatment}"')
    store.publish("imported", from_pmml(document.encode()))
    invalid_prediction = "absent" if treatment == "asMissing" else None
    cases = [(1.0, "a"), (2.0, "b"), (-9.0, "absent"), (1.5, invalid_prediction), (5.0, invalid_prediction)]
    with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
        for value, expected in cases:
            status, body = send_http(server, "/v2/models/imported/infer", build_tensors({"x": value}))
            if expected:
                assert get_output_columns(body)["prediction"] == [expected]
                assert client.predict("imported", {"x": value}).prediction == expected
            else:
                assert status == 400
                with pytest.raises(InvalidRequestError, match="'x'"):
                    client.predict("imported", {"x": value})
    expected_predictions = [expected for _, expected in cases if expected for _ in range(2)]
    assert pl.concat(store.decisions.frames("imported"))["prediction"].to_list() == expected_predictions
    assert DecisionReplay(store, "imported").run().reproduced_count == len(expected_predictions)
