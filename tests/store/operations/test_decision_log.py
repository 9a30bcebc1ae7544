"""The operations that read and maintain the decision log."""

import polars as pl
import pytest

from rulewood.errors import OptionError
from rulewood_service import Client, Server
from rulewood_store import operations

DECISION_COUNT = 40


@pytest.fixture(autouse=True)
def changed_count(store, train_credit, loans):
    """Log decisions of credit@1, and return how many of them credit@2 would change."""
    rows = loans.head(DECISION_COUNT)
    old, new = (train_credit(max_rules=4, cutoff=cutoff).model.predict(rows) for cutoff in (0.15, 0.9))
    with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
        client.predict_batch("credit", rows.to_dicts(), request_id="batch")
    return (old["decision"] != new["decision"]).sum()


@pytest.mark.parametrize(("limit", "is_truncated"), [(DECISION_COUNT - 1, True), (DECISION_COUNT, False)])
def test_search_reports_truncation(store, limit, is_truncated):
    result = operations.find_decisions(store, "batch", limit=limit)
    assert (len(result.decisions), result.is_truncated) == (limit, is_truncated)


def test_export_selects_version(store, tmp_path):
    for model, expected in [("credit", (None, DECISION_COUNT)), ("credit@2", (2, 0))]:
        result = operations.export_decisions(store, model, output=tmp_path / "log.csv")
        assert (result.version_number, result.row_count) == expected
        assert pl.read_csv(result.output).height == result.row_count


def test_replay_and_diff_count_changed_decisions(store, changed_count, tmp_path):
    assert operations.replay_decisions(store, "credit").summary.reproduced_count == DECISION_COUNT
    result = operations.replay_decisions(store, "credit", with_="credit@2", output=tmp_path / "changed.csv")
    assert (
        result.summary.swaps.changed_count
        == pl.read_csv(tmp_path / "changed.csv").height
        == changed_count
        > 0
    )
    logged_diff = operations.diff_versions(store, "credit", "credit@2", logged=True)
    assert logged_diff.swap_analysis.changed_count == changed_count


def test_monitoring_reads_at_most_limit(store):
    result = operations.monitor_version(store, "credit", limit=10)
    assert (str(result.version), result.report.decision_count) == ("credit@1", 10)


def test_verification_reads_saved_heads(store, tmp_path):
    assert not operations.verify_decisions(store).errors
    (path := tmp_path / "heads.json").write_text('{"absent": {"sequence": 1, "link": "00"}}')
    assert len(operations.verify_decisions(store, against=path).errors) == 1
    path.write_text("[]")
    with pytest.raises(OptionError, match="chain heads"):
        operations.verify_decisions(store, against=path)


def test_pruning_respects_retention_period(store):
    with pytest.raises(OptionError, match="got -1"):
        operations.prune_decisions(store, older_than=-1)
    assert operations.prune_decisions(store, older_than=1).entry_count == 0
    assert operations.prune_decisions(store, older_than=0).entry_count > 0
    assert store.decisions.count("credit") == 0
