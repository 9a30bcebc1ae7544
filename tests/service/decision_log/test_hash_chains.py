from datetime import UTC, datetime

import polars as pl
import pytest
from sqlalchemy import select

from rulewood_store import TamperedError
from rulewood_store.decision_log import hash_chains
from rulewood_store.decision_log.commitments import compute_chain_hash
from rulewood_store.decision_log.tables import entries_table, overflow_table, writers_table
from tests.service.decision_log.support import APPLICANT, on_sqlite, send_prediction, start_service
from tests.support.databases import connect_autocommit

IS_SECOND_ENTRY, IS_LAST_ENTRY = entries_table.c.sequence == 2, entries_table.c.sequence == 4


@pytest.fixture
def decision_ids(store, journal):
    """Log a chain of four entries, of which the third uses the overflow table, and return their IDs."""
    with start_service(store, journal) as service:
        return [
            send_prediction(service, APPLICANT | {"sex": "x" * size}, f"r{size}").decision_id
            for size in (1, 2, 2**21, 4)
        ]


def execute_statements(store, *statements):
    with connect_autocommit(store.url) as connection:
        for statement in statements:
            connection.execute(statement)


def read_entry(store, condition):
    with connect_autocommit(store.url) as connection:
        return connection.execute(select(entries_table).where(condition)).one()


def get_chain_errors(store, heads=None):
    """Verify the log, and return the first sequence, last sequence and first message word of each error."""
    errors = store.decisions.verify(heads).errors
    return [(error.first_sequence, error.last_sequence, error.message.split()[0]) for error in errors]


def test_verify_reports_sequence_of_each_modification(store, decision_ids):
    assert get_chain_errors(store) == []
    row = read_entry(store, IS_SECOND_ENTRY)._asdict()
    changes = {"payload": row["payload"].replace(b"rent", b"boat"), "link": "no hash", "name": "other"}
    changes |= {"microseconds": 1, "version": 2, "request_key": None, "kind": 3, "row_count": 0}
    for column, value in changes.items():
        execute_statements(store, entries_table.update().where(IS_SECOND_ENTRY).values({column: value}))
        assert get_chain_errors(store) == [(2, 2, "altered" if column in ("payload", "link") else "its")], (
            column
        )
        execute_statements(store, entries_table.update().where(IS_SECOND_ENTRY).values(row))

    for sequence, overrides in {5: {"sequence": 5}, 0: {"sequence": 0}, 2: {"writer": "nobody"}}.items():
        execute_statements(store, entries_table.insert().values(row | overrides))
        assert get_chain_errors(store) == [(sequence, sequence, "outside")]
        execute_statements(store, entries_table.delete().filter_by(**overrides))

    execute_statements(store, overflow_table.delete().where(overflow_table.c.part == 2))
    assert get_chain_errors(store) == [(3, 3, "altered")]
    with pytest.raises(TamperedError, match="cannot be read"):
        store.decisions.find(decision_ids[2])
    execute_statements(store, entries_table.delete().where(entries_table.c.sequence.in_([2, 3])))
    assert get_chain_errors(store) == [(3, 3, "has"), (2, 3, "removed")]
    execute_statements(store, overflow_table.delete(), entries_table.delete().where(IS_LAST_ENTRY))
    assert get_chain_errors(store) == [(2, 4, "removed")]
    execute_statements(store, writers_table.delete())
    assert get_chain_errors(store) == [(1, 1, "outside")]


def test_saved_heads_detect_consistently_rewritten_chain(store, decision_ids):
    heads, third_entry = store.decisions.verify().heads, read_entry(store, entries_table.c.sequence == 3)
    assert get_chain_errors(store, heads) == []
    payload = read_entry(store, IS_LAST_ENTRY).payload.replace(b"rent", b"boat")
    chain_hash = compute_chain_hash(bytes.fromhex(third_entry.link), payload).hex()
    modifications = {
        (4, 4, "differs"): [
            entries_table.update().where(IS_LAST_ENTRY).values(payload=payload, link=chain_hash),
            writers_table.update().values(head_link=chain_hash),
        ],
        (4, 4, "removed,"): [
            entries_table.delete().where(IS_LAST_ENTRY),
            writers_table.update().values(head_sequence=3, head_link=third_entry.link),
        ],
        (1, 4, "removed"): [table.delete() for table in (entries_table, overflow_table, writers_table)],
    }
    for expected_error, statements in modifications.items():
        execute_statements(store, *statements)
        assert (get_chain_errors(store), get_chain_errors(store, heads)) == ([], [expected_error])


def test_prune_leaves_checkpoint(store, decision_ids, monkeypatch):
    monkeypatch.setattr(hash_chains, "_PRUNE_BATCH_SIZE", 2)
    heads = store.decisions.verify().heads
    assert store.decisions.prune(datetime(2000, 1, 1)) == 0
    assert store.decisions.prune(store.decisions.find(decision_ids[3])[0].time) == 3
    result = store.decisions.verify(heads)
    assert (result.errors, result.entry_count, result.pruned_count) == ([], 1, 3)
    assert [decision.id for decision in store.decisions.recent("credit")] == decision_ids[3:]

    execute_statements(store, entries_table.update().values(version=2))
    with pytest.raises(TamperedError, match="fails verification"):
        store.decisions.prune(datetime.now(UTC))
    assert store.decisions.prune(datetime.now(UTC), force=True) == 1
    assert get_chain_errors(store, heads) == []


@on_sqlite
def test_decisions_commands_show_export_verify_and_prune(store, decision_ids, shell):
    def build_arguments(*arguments):
        return "decisions", *arguments, "--store", store.url

    stdout = shell.run_command(*build_arguments("show", "r2")).stdout
    assert all(text in stdout for text in (decision_ids[1], "decision decline", "Rule ", "Reason 1", "rent"))
    assert shell.run_json(*build_arguments("show", decision_ids[0]))[0]["reasons"][0]["feature"] in APPLICANT
    assert "No decision" in shell.run_failing(*build_arguments("show", "r3"))
    for file_name, reader in {"log.csv": pl.read_csv, "log.parquet": pl.read_parquet}.items():
        shell.run_command(
            *build_arguments("export", "credit@1", "--output", file_name, "--since", "2020-01-01")
        )
        assert reader(shell.directory / file_name)["decision_id"].to_list() == decision_ids

    (shell.directory / "heads.json").write_text(
        shell.run_command(*build_arguments("verify", "--heads")).stdout
    )
    assert shell.run_json(*build_arguments("prune", "--older-than", 1))["entries"] == 0
    assert shell.run_json(*build_arguments("prune", "--older-than", 0))["entries"] == 4
    assert "4 pruned" in shell.run_command(*build_arguments("verify", "--against", "heads.json")).stdout
    execute_statements(store, writers_table.delete())
    assert "removed with their writer" in shell.run_failing(
        *build_arguments("verify", "--against", "heads.json")
    )
