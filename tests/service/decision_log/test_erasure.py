from datetime import UTC, datetime
from hashlib import sha256

import msgspec
import numpy as np
import polars as pl
import pytest
from sqlalchemy import event, select

from rulewood.errors import OptionError
from rulewood_service.decision_log.shipper import JournalShipper
from rulewood_service.runtime.column_encoding import DictionaryColumn
from rulewood_service.runtime.prediction_service import RecordRequest
from rulewood_store import TamperedError
from rulewood_store.decision_log.commitments import erase_subjects, expire_entry, hash_subject_id
from rulewood_store.decision_log.entries import ChainedEntry, EntryKind, decode_entry, encode_entry
from rulewood_store.decision_log.tables import entries_table, erasures_table, outcomes_table, subjects_table
from rulewood_store.operations import erase_subject, replay_decisions
from tests.service.decision_log.support import APPLICANT, on_sqlite, start_service, train_lending_model
from tests.service.support import wait_until
from tests.support.databases import connect_autocommit

SUBJECTS = ["alice-id", "bobby-id", "carol-id"]
RECORDS = [
    APPLICANT | {"age": 40.0 + row, "home": "own", "sex": f"secret-{name}"}
    for row, name in enumerate(SUBJECTS)
]


def send_record(service, row, model="credit", **fields):
    route, subject_id = service.resolve_route(model), SUBJECTS[row]
    request = RecordRequest(route, RECORDS[row] | fields, f"request-{subject_id}", subject_id=subject_id)
    (prediction,) = service.predict_records([request])
    service.log.flush()
    return prediction.decision_id


def log_subjects(store, journal):
    """Log each subject as a record, a batch row and a tensor row, and return each one's decision ids."""
    columns = {
        name: DictionaryColumn(column.to_list(), np.arange(3))
        if column.dtype == pl.String
        else column.to_numpy()
        for name, column in pl.DataFrame(RECORDS).to_dict().items()
    }
    with start_service(store, journal) as service:
        route = service.resolve_route("credit")
        record_ids = [send_record(service, row) for row in range(3)]
        batch = service.predict_batch(route, RECORDS, "batch", None, SUBJECTS)
        tensor_id = service.predict_columns(route, columns, 3, "tensor", False, SUBJECTS).batch_id
    return [[record_ids[row], batch[row].decision_id, f"{tensor_id}.{row}"] for row in range(3)]


def execute_sql(store, statement):
    with connect_autocommit(store.url) as connection:
        result = connection.execute(statement)
        return result.all() if result.returns_rows else None


def read_payloads(store):
    return dict(execute_sql(store, select(entries_table.c.sequence, entries_table.c.payload)))


def write_payload(store, sequence, payload):
    """Store `payload` with consistent search columns, so that only the hashes or the records can differ."""
    *_, request_key, kind, row_count = decode_entry(payload).to_index_columns()
    values = {"payload": payload, "request_key": request_key, "kind": kind, "row_count": row_count}
    execute_sql(store, entries_table.update().filter_by(sequence=sequence).values(values))


def list_errors(store, heads=None):
    return [
        (error.first_sequence, error.message.split()[0]) for error in store.decisions.verify(heads).errors
    ]


def test_erase_removes_one_subject_and_keeps_other_rows(store, journal, monkeypatch):
    monkeypatch.setenv("RULEWOOD_USER", "officer")
    ids, decisions = log_subjects(store, journal), store.decisions
    assert [[decision.id for decision in decisions.find(subject)] for subject in SUBJECTS] == ids
    decisions.record_outcomes("credit", [(decision_id, "bad") for row in ids for decision_id in row])
    heads, frame = decisions.verify().heads, pl.concat(decisions.frames("credit"))
    expected = decisions.find_by_subject("carol-id")

    erasure = decisions.erase("bobby-id")
    assert (erasure.user, erasure.decision_count, decisions.list_erasures()) == ("officer", 3, [erasure])
    assert not any(map(decisions.find, ["bobby-id", "request-bobby-id", *ids[1]]))
    assert not any(b"bobby" in payload for payload in read_payloads(store).values())
    assert decisions.find("carol-id") == expected == [decisions.find(each_id)[0] for each_id in ids[2]]
    assert pl.concat(decisions.frames("credit")).equals(frame.filter(~pl.col("decision_id").is_in(ids[1])))
    assert decisions.count("credit") == replay_decisions(store, "credit").summary.reproduced_count == 6
    assert len(execute_sql(store, select(outcomes_table))) == 6
    unmatched = decisions.record_outcomes("credit", [(each_id, "good") for each_id in ids[1] + ids[2]])
    assert [item.id for item in unmatched] == ids[1]
    assert list_errors(store, heads) == []

    assert [decisions.erase(subject).decision_count for subject in SUBJECTS] == [3, 0, 3]
    assert (decisions.recent("credit"), list_errors(store, heads)) == ([], [])
    assert execute_sql(store, select(subjects_table)) == execute_sql(store, select(outcomes_table)) == []
    log_subjects(store, journal)
    assert len(decisions.find("bobby-id")) == 3


@on_sqlite
def test_verify_detects_tampering_after_erasure(store, journal):
    log_subjects(store, journal)
    store.decisions.erase("bobby-id")
    payloads = read_payloads(store)
    batch = decode_entry(payloads[4])
    reordered = msgspec.structs.replace(
        batch,
        body=msgspec.msgpack.decode(batch.body)[::-1],
        subject_ids=batch.subject_ids[::-1],
        row_salts=batch.row_salts[16:] + batch.row_salts[:16],
    )
    modifications = [
        *(
            (sequence, payloads[sequence].replace(b"secret-carol", b"secret-karol"), "altered")
            for sequence in (3, 4, 5)
        ),
        (5, payloads[5].replace(np.float64(42).tobytes(), np.float64(24).tobytes()), "altered"),
        (4, payloads[4].replace(b"batch", b"other"), "altered"),
        (4, encode_entry(reordered), "altered"),
        (4, encode_entry(msgspec.structs.replace(batch, erased_rows={})), "altered"),
        (2, payloads[2].replace(b"credit\x01", b"credit\x02"), "altered"),
        *(
            (sequence, erase_subjects(payloads[sequence], {hash_subject_id("carol-id")})[0], "blanked,")
            for sequence in (3, 4, 5)
        ),
        (3, expire_entry(payloads[3], decode_entry(payloads[3])), "blanked,"),
        (3, expire_entry(b"\x98", decode_entry(payloads[3])), "is"),
    ]
    for sequence, payload, expected_word in modifications:
        write_payload(store, sequence, payload)
        assert list_errors(store) == [(sequence, expected_word)]
        write_payload(store, sequence, payloads[sequence])
    execute_sql(store, erasures_table.delete())
    assert list_errors(store) == [(2, "blanked,"), (4, "blanked,"), (5, "blanked,")]
    execute_sql(store, subjects_table.delete().filter_by(sequence=1))
    assert list_errors(store)[3:] == [(1, "missing")]


@on_sqlite
def test_equal_requests_of_different_subjects_are_not_retries(store, journal):
    with start_service(store, journal) as service:
        for subject_id in ("alice-id", "bobby-id", "bobby-id"):
            service.predict_batch(service.resolve_route("credit"), [APPLICANT], "same", None, subject_id)
    assert [decision.retry_status for decision in store.decisions.find("same")] == [None, "duplicate", None]


def test_entries_shipped_after_erasure_are_erased_on_arrival(store, journal, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(JournalShipper, "ship_files", lambda *_: None)
        log_subjects(store, journal)
    assert store.decisions.erase("alice-id").decision_count == 0
    JournalShipper(store, journal).ship_files()
    assert not any(b"alice" in payload for payload in read_payloads(store).values())
    assert [erasure.decision_count for erasure in store.decisions.list_erasures("alice-id")] == [3]
    assert (store.decisions.count("credit"), list_errors(store)) == (6, [])


@on_sqlite
def test_erasure_uses_indexes_and_leaves_no_bytes(store, journal):
    store.publish("credit", train_lending_model(55))
    store.start_challenge("credit@2", None)
    with start_service(store, journal) as service:
        decision_id = send_record(service, 1, sex="secret-bobby" * 2**17)
        wait_until(lambda: any(decision.disagreements for decision in store.decisions.find(decision_id)))
    log_subjects(store, journal)
    statements = []

    @event.listens_for(store.decisions._database.engine, "before_cursor_execute")
    def record_statement(_connection, _cursor, statement, parameters, *_):
        statements.append((statement, parameters))

    assert not erase_subject(store, subject="bobby-id").is_vacuum_blocked
    with connect_autocommit(store.url) as connection:
        plans = [
            row[-1]
            for statement, parameters in statements
            if "rulewood_decision" in statement and statement.startswith(("SELECT", "UPDATE", "DELETE"))
            for row in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters)
        ]
    assert {plan.split()[0] for plan in plans} == {"SEARCH"}
    content = b"".join(path.read_bytes() for path in store.path.parent.rglob("*") if path.is_file())
    assert (b"bobby" in content, b"secret-carol" in content) == (False, True)
    assert decision_id.encode() not in content  # A shadow disagreement names its decision.
    assert list_errors(store) == []


def test_retention_prunes_one_model_between_other_entries(store, journal):
    decisions = store.decisions
    store.publish("offer", train_lending_model())
    with start_service(store, journal) as service:
        ids = [send_record(service, 0, model) for model in ["offer", "credit"] * 2 + ["offer"]]
    heads = decisions.verify().heads
    decisions.record_outcomes("offer", [(ids[2], "bad")])
    with pytest.raises(OptionError, match="No stored retention period"):
        decisions.prune()
    decisions.set_retention("credit", 30)
    decisions.set_retention("offer", 0)
    assert (decisions.prune(name="credit"), decisions.prune(), decisions.prune(datetime.now(UTC))) == (
        0,
        3,
        0,
    )
    assert [decision.id for decision in decisions.find("alice-id")] == [ids[1], ids[3]]
    result = decisions.verify(heads)
    assert (result.errors, result.entry_count, result.pruned_count) == ([], 2, 3)
    assert execute_sql(store, select(outcomes_table)) == []

    payload = read_payloads(store)[2]
    write_payload(store, 2, payload.replace(b"secret", b"public"))
    with pytest.raises(TamperedError, match="fails verification"):
        decisions.prune(datetime.now(UTC), name="credit")
    write_payload(store, 2, payload)
    assert decisions.prune(datetime.now(UTC), name="credit") == 2
    assert (read_payloads(store), execute_sql(store, select(subjects_table))) == ({}, [])
    assert list_errors(store, heads) == []


@on_sqlite
def test_retention_prunes_unsalted_entries(store):
    store.publish("offer", train_lending_model())
    chain, chain_hash = [], bytes(32)
    for sequence, name in enumerate(["credit", "offer", "credit"], start=1):
        payload = encode_entry((sequence, 10**15, name, 1, "", EntryKind.RECORD, 1, "body"))
        chain.append(ChainedEntry(payload, chain_hash := sha256(chain_hash + payload).digest()))
    store.decisions.append_entries("0" * 20, chain)
    heads = store.decisions.verify().heads
    assert store.decisions.prune(datetime.now(UTC), name="offer") == 1
    assert (store.decisions.count("credit"), list_errors(store, heads)) == (2, [])


@on_sqlite
def test_commands_erase_unshipped_decisions_and_apply_retention(store, journal, shell, monkeypatch):
    def build_arguments(*arguments):
        return "decisions", *arguments, "--store", store.url

    monkeypatch.setattr(JournalShipper, "ship_files", lambda *_: None)
    log_subjects(store, journal)
    erasure = shell.run_json(*build_arguments("erase", "--subject", "bobby-id", "--journal", journal))
    assert (erasure["decisions"], list(journal.glob("*.journal"))) == (3, [])
    assert erasure["subject_hash"] in shell.run_command(*build_arguments("erasures")).stdout
    assert "was erased on" in shell.run_failing(*build_arguments("show", "bobby-id"))
    assert "Subject: alice-id" in shell.run_command(*build_arguments("show", "--subject", "alice-id")).stdout
    assert shell.run_json(*build_arguments("retention", "credit", "--days", 0)) == {"credit": 0}
    assert shell.run_json(*build_arguments("prune"))["entries"] == 5
