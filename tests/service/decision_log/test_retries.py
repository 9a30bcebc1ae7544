"""Shared request ids, retries, size limits, file modes and the completeness of logged responses."""

import json
import os
import sqlite3
import stat
import urllib.request
from contextlib import closing
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from rulewood_cli.output.decision_log import print_decision, serialize_decision
from rulewood_service import Client, OverloadedError, Server
from rulewood_service.decision_log import recorder
from rulewood_service.runtime import limits
from rulewood_store import Store
from rulewood_store.monitoring import load_outcomes, monitor
from rulewood_store.operations.decision_log import export_decisions
from rulewood_store.operations.replay import DecisionReplay
from tests.service.decision_log.support import (
    APPLICANT,
    generate_applicants,
    on_sqlite,
    send_prediction,
    send_tensor_batch,
    start_service,
    train_lending_model,
)
from tests.service.feature_lookup.test_lookup import (
    build_offer_model,
    create_customer_table,
    start_lookup_server,
)


def read_log(store, name="credit", **options):
    return pl.concat(store.decisions.frames(name, **options))


def read_outcomes(store):
    now = datetime.now(UTC)
    return {
        decision_id: outcome
        for version in (1, 2)
        for decision_id, outcome in store.decisions.get_outcomes(
            "credit", version, now - timedelta(days=1), now
        ).items()
    }


def load_bad_outcomes(store, *ids):
    return load_outcomes(store, "credit", pl.DataFrame({"id": ids, "risk": "bad"}), id_column="id")


def test_applicants_who_share_a_request_id_are_distinct(store, journal):
    table = generate_applicants(52)
    with start_service(store, journal) as service:
        ids = [send_prediction(service, record, "shared").decision_id for record in table[:20].to_dicts()]
        for batch in table[20:28], table[28:36]:
            service.predict_batch(service.resolve_route("credit"), batch.to_dicts(), "shared")
        for batch in table[36:44], table[44:], table[18:22]:  # The last batch repeats four records.
            send_tensor_batch(service, batch, "shared")
    assert sorted(read_log(store)["time"]) == sorted(table["time"])
    assert read_log(store, retries=True)["retry_status"].drop_nulls().to_list() == ["duplicate"] * 4
    assert read_log(store, most=33).equals(read_log(store).tail(33))
    assert len(store.decisions.recent("credit", 99)) == 52
    assert DecisionReplay(store, "credit").run().reproduced_count == 52
    result = load_bad_outcomes(store, ids[0], ids[19], "shared", "unknown")
    assert (result.matched_count, result.unmatched_count, result.ambiguous_examples) == (2, 2, ("shared",))
    assert read_outcomes(store).keys() == {ids[0], ids[19]}
    report = monitor(store, "credit")
    assert (report.decision_count, report.outcome_count) == (52, 2)


def test_retry_with_another_answer_is_marked_and_has_one_outcome(store, journal):
    with start_service(store, journal) as service:
        first_id = send_prediction(service, request_id="loan").decision_id
        store.publish("credit", train_lending_model(55), promote=True, force=True)
        service.registry.refresh_aliases()
        second_id = send_prediction(service, APPLICANT | {"age": 25}, "loan").decision_id
    expected = [(first_id, "superseded"), (second_id, "revised")]
    assert read_log(store).select("decision_id", "retry_status").rows() == expected
    assert [(decision.id, decision.retry_status) for decision in store.decisions.find("loan")] == expected
    for identifier, expected_id in ("loan", second_id), (first_id, first_id):
        load_bad_outcomes(store, identifier)
        assert read_outcomes(store) == {expected_id: "bad"}


@on_sqlite
def test_lookup_under_a_challenger_exports_every_key_once(store, tmp_path):
    store.publish("offer", build_offer_model(30))
    store.publish("offer", build_offer_model(40))
    store.publish("other", build_offer_model(50))
    store.start_challenge("offer@2", 0.5, force=True)
    rows = ", ".join(f"({key}, '35', 'own')" for key in range(200))
    keys = list(map(str, range(200)))
    url = create_customer_table(f"sqlite:///{tmp_path}/people.db", rows=rows)
    with start_lookup_server(store, url) as (_, client):
        for _ in range(2):
            client.lookup_many(["offer"], keys, request_id="campaign")
        offers = client.lookup(["other"], "7", request_id="single")
        with pytest.raises(OverloadedError, match="request id has 513 characters"):
            client.lookup(["offer"], "7", request_id="x" * 513)
        with pytest.raises(OverloadedError, match="characters in `fields`"):
            client.lookup_many(["offer"], keys, fields={"home": "x" * 100_000})
    table = read_log(store, "offer")
    assert (table.height, table["version"].n_unique(), table["retry_status"].count()) == (200, 2, 0)
    (decision,) = store.decisions.find("single")
    assert vars(decision.offer) == {"rank": 1, "offer_count": 1, "propensity": offers[0].propensity}


@on_sqlite
def test_lookups_logged_without_key_digest_are_not_retries(store, tmp_path, monkeypatch):
    append_entry = recorder.DecisionLog._append_entry

    def append_two_field_records(log, served_model, request_id, kind, row_count, body, _subject_ids):
        if isinstance(body, list):
            body = [(record.fields, record.outcome) for record in body]
        else:
            body = body.fields, body.outcome
        return append_entry(log, served_model, request_id, kind, row_count, body, "")

    monkeypatch.setattr(recorder.DecisionLog, "_append_entry", append_two_field_records)
    store.publish("credit", build_offer_model(30), promote=True, force=True, inherit=False)
    rows = ", ".join(f"({key}, '35', 'own')" for key in range(6))
    url = create_customer_table(f"sqlite:///{tmp_path}/people.db", rows=rows)
    with start_lookup_server(store, url) as (_, client):
        for keys in ["0"], ["1"], ["2", "3"], ["4", "5"]:
            client.lookup_many(["credit"], keys, request_id="campaign")
    table = read_log(store)
    assert (table.height, table["retry_status"].count()) == (6, 0)
    load_bad_outcomes(store, *table["decision_id"])
    assert read_outcomes(store).keys() == set(table["decision_id"])


@on_sqlite
def test_long_request_id_is_rejected_and_truncated_in_existing_logs(store, journal, monkeypatch):
    table, long_id = generate_applicants(1000), "x" * 2**20
    with start_service(store, journal) as service:
        send_prediction(service, request_id="x" * 512)
        for send_request in (
            lambda: send_prediction(service, request_id=long_id),
            lambda: service.predict_batch(service.resolve_route("credit"), [APPLICANT], long_id),
            lambda: send_tensor_batch(service, table, long_id),
        ):
            with pytest.raises(OverloadedError, match="the limit is 512"):
                send_request()
        monkeypatch.setattr(limits, "MAX_REQUEST_ID_LENGTH", len(long_id))
        send_tensor_batch(service, table, long_id)
    request_ids = read_log(store)["request_id"]
    assert (len(request_ids), request_ids.n_unique(), request_ids.str.len_chars().max()) == (1001, 2, 512)
    assert not store.decisions.verify().errors


@on_sqlite
def test_suggested_change_and_warnings_are_shown(store, capsys):
    policy = "CHANGEABLE debt\nBAND p_bad < 0.5 THEN approve\nBAND p_bad >= 0.5 THEN decline"
    store.publish("loan", train_lending_model().with_policy(policy))
    with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
        client.predict("loan", APPLICANT, request_id="grpc", suggest_change=True)
        warnings = client.predict("loan", APPLICANT | {"home": "boat"}, request_id="unseen").warnings
        request = urllib.request.Request(
            f"http://{server.http_address}/v1/models/loan/predict",
            json.dumps({"record": APPLICANT, "request_id": "http", "suggest_change": True}).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as response:
            change = json.load(response)["suggested_change"]
    assert change
    for request_id in "grpc", "http":
        (decision,) = store.decisions.find(request_id)
        assert serialize_decision(decision)["suggested_change"] == change
    print_decision(decision)
    assert "Suggested change: debt = " in capsys.readouterr().out
    assert list(store.decisions.find("unseen")[0].warnings) == list(warnings) != []


@pytest.mark.parametrize("url", ["sqlite:///{}", "sqlite:///file:{}?uri=true"])
def test_new_store_and_exports_are_private(tmp_path, url):
    path, existing_path = tmp_path / "new.db", tmp_path / "existing.db"
    previous_umask = os.umask(0o022)
    try:
        existing_path.touch(0o640)
        for store_path in existing_path, path:
            with Store(url.format(store_path)) as store:
                store.publish("credit", train_lending_model())
                export_decisions(store, "credit", output=tmp_path / "log.csv")
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE extra (value)")
            modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    finally:
        os.umask(previous_umask)
    private_names = ["new.db", "new.db-wal", "new.db-shm", "log.csv"]
    assert modes == dict.fromkeys(private_names, 0o600) | {"existing.db": 0o640}
