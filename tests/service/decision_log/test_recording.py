import math
import stat

import polars as pl
import pytest

from rulewood_service import Client
from rulewood_service.decision_log.journal import Journal
from rulewood_service.decision_log.shipper import JournalShipper
from rulewood_service.errors import InvalidRequestError
from rulewood_store.decision_log.entries import EntryKind
from tests.service.decision_log.support import (
    APPLICANT,
    generate_applicants,
    on_sqlite,
    send_prediction,
    send_tensor_batch,
    start_service,
)
from tests.service.process import run_server
from tests.service.support import fetch_http, get_metric_values, wait_until
from tests.support.databases import connect_autocommit


def test_unusual_values_are_shipped_and_read_back(store, journal):
    verbatim_values = ["a\0b", "'; --\\", "😀" * 5_000_000, math.inf, -math.inf, True, None, -(2**62)]
    converted_values = [([[1]], "a list"), ({"passport": 1}, "an object"), (10**30, str(10**30))]
    cases = [*zip(verbatim_values, verbatim_values, strict=True), *converted_values]
    with start_service(store, journal) as service:
        ids = [
            send_prediction(service, APPLICANT | {"time": value, "sex": value}).decision_id
            for value, _ in cases
        ]
        unusual_table = generate_applicants(2).with_columns(time=math.inf, sex=pl.Series([0.5, math.inf]))
        send_tensor_batch(service, unusual_table, request_id="\0" * 512)
    for decision_id, (_, expected) in zip(ids, cases, strict=True):
        assert store.decisions.find(decision_id)[0].record == APPLICANT | {"time": expected, "sex": expected}
    table = pl.concat(store.decisions.frames("credit"))
    assert table["time"][:5].to_list() == [None, None, None, math.inf, -math.inf]
    assert table["sex"][[0, 5, -2, -1]].to_list() == ["a\0b", "true", "0.5", "inf"]
    assert not store.decisions.verify().errors
    assert not list(journal.iterdir())


def test_only_input_protected_and_unused_fields_are_logged(store, journal):
    expected = APPLICANT | {"time": 3.0, "sex": "f"}
    record = expected | {"passport": "X1234567"}
    with start_service(store, journal) as service:
        send_prediction(service, record)
        service.predict_batch(service.resolve_route("credit"), [record])
        send_tensor_batch(service, pl.DataFrame([record]))
    assert [decision.record for decision in store.decisions.recent("credit")] == [expected] * 3
    with connect_autocommit(store.url) as connection:
        payloads = b"".join(connection.exec_driver_sql("SELECT payload FROM rulewood_decisions").scalars())
    assert (b"rent" in payloads, b"passport" in payloads, b"X1234567" in payloads) == (True, False, False)


def test_record_values_appear_in_private_journals_but_not_logs_or_metrics(store, journal, tmp_path):
    record = {"age": 24.681357, "debt": 0.9, "home": "SECRET-home", "sex": "SECRET-sex", "SECRET-name": 1}
    with (
        run_server(store.url, tmp_path, "--journal", journal, umask=0) as server,
        Client(server.address) as client,
        connect_autocommit(store.url) as connection,
    ):
        connection.exec_driver_sql("ALTER TABLE rulewood_decisions RENAME TO away")
        answer = client.predict("credit", record, request_id="SECRET-request")
        with pytest.raises(InvalidRequestError):
            client.predict("credit", record | {"age": "SECRET-age"})
        wait_until(lambda: get_metric_values(server, "shipping_failures_total")[0])
        assert [stat.S_IMODE(path.stat().st_mode) for path in (journal, *journal.iterdir())] == [0o700, 0o600]
        connection.exec_driver_sql("ALTER TABLE away RENAME TO rulewood_decisions")
        wait_until(lambda: not list(journal.iterdir()))
        output = fetch_http(server.http_address, "/metrics")[1]
    output += server.log.read_text()
    assert "Shipping to the store failed" in output
    assert "SECRET" not in output
    assert "24.681357" not in output
    assert store.decisions.find(answer.decision_id)[0].record["home"] == "SECRET-home"


def write_journal_files(directory, *entry_counts):
    directory.mkdir(exist_ok=True)
    journal = Journal(directory, sync=True, get_identity=lambda: None)
    for entry_count in entry_counts:
        for _ in range(entry_count):
            journal.append_entry("credit", 1, "", EntryKind.RECORD, 1, "body")
        journal.flush()
        journal.rotate_file()
    return sorted(directory.glob(f"{journal.writer_id}.*"))


def test_shipping_is_idempotent_and_accepts_out_of_order_files(store, journal):
    file_contents = {path: path.read_bytes() for path in write_journal_files(journal, 2, 3, 1)}
    list(file_contents)[1].unlink()
    JournalShipper(store, journal).ship_files()
    assert [(error.first_sequence, error.last_sequence) for error in store.decisions.verify().errors] == [
        (3, 5)
    ]
    for path, data in file_contents.items():
        path.write_bytes(data)
    JournalShipper(store, journal).ship_files()
    assert (store.decisions.count("credit"), store.decisions.verify().errors) == (6, [])


@on_sqlite
def test_unreadable_file_does_not_block_other_writers(store, journal):
    (journal / "unreadable.1.0.journal").mkdir(parents=True)
    with start_service(store, journal) as service:
        for count in (1, 2):
            send_prediction(service)
            wait_until(lambda count=count: store.decisions.count("credit") == count)


@on_sqlite
def test_shipping_interval_is_shortened_under_load(store, journal, monkeypatch):
    monkeypatch.setattr("rulewood_service.decision_log.recorder.SHIP_INTERVAL_SECONDS", 600)
    with start_service(store, journal) as service:
        send_prediction(service, APPLICANT | {"sex": "x" * 5_000_000})
        assert service.log._ship_journal() < 30
        assert store.decisions.count("credit") == 1
        assert service.log._ship_journal() == 600
