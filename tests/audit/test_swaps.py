from dataclasses import replace

import polars as pl
import pytest

import rulewood
from rulewood.audit.swap_analysis import compute_swaps
from rulewood.exchange.rule_file import from_rules
from rulewood.synthetic import loan_applications
from rulewood_service import Client, Server
from rulewood_store import Store
from rulewood_store.operations.replay import DecisionReplay
from tests.support.logged import log_decisions

LOANS = loan_applications(1500)
OLD_MODEL = rulewood.train(LOANS, "default", positive="yes", cutoff=0.25, max_rules=6, holdout=0)
NEW_MODEL = rulewood.train(LOANS, "default", "bayes", positive="yes", cutoff=0.25, holdout=0)
DECISIONS = LOANS.with_columns(
    before=OLD_MODEL.predict(LOANS)["decision"], after=NEW_MODEL.predict(LOANS)["decision"]
)
CHANGED_ROWS = DECISIONS.filter(pl.col("before") != pl.col("after"))
SWAP_COUNTS = tuple((CHANGED_ROWS[column] == "approve").sum() for column in ("after", "before"))


@pytest.fixture
def store(shell):
    with Store(f"sqlite:///{shell.directory}/rulewood.db") as store:
        for model in (OLD_MODEL, NEW_MODEL):
            store.publish("credit", model)
        with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
            client.predict_batch("credit", LOANS.head(1490).to_dicts())
            for record in LOANS.tail(10).to_dicts():
                client.predict("credit", record, reasons=True)
        yield store


def test_swaps_count_rows_with_changed_decisions():
    swaps = compute_swaps(OLD_MODEL, NEW_MODEL, LOANS.iter_slices(400))
    assert (swaps.row_count, swaps.changed_count) == (len(LOANS), len(CHANGED_ROWS))
    assert (swaps.swap_in_count, swaps.swap_out_count) == SWAP_COUNTS


def test_diff_on_file_matches_diff_on_decision_log(shell, store):
    LOANS.write_csv(shell.directory / "loans.csv")
    file_report = shell.run_json(
        "diff", "credit", "credit@2", "--data", "loans.csv", "--output", "changed.csv"
    )
    assert pl.read_csv(shell.directory / "changed.csv").equals(CHANGED_ROWS)
    assert shell.run_json("diff", "credit", "credit@2", "--logged") == file_report
    assert "is an input" in shell.run_failing(
        "diff", "credit", "credit@2", "--data", "loans.csv", "--output", "loans.csv"
    )
    assert pl.read_csv(shell.directory / "loans.csv").height == len(LOANS)
    assert "--data or --logged" in shell.run_failing("diff", "credit", "credit@2")
    assert "same for every input" in shell.run_command("diff", "credit", "credit@1").stdout


def test_replay_reproduces_decisions_or_compares_with_another_version(shell, store):
    assert (
        "1,500 of 1,500 decisions were reproduced"
        in shell.run_command("decisions", "replay", "credit").stdout
    )
    report = shell.run_json("decisions", "replay", "credit", "--with", "credit@2", "--output", "changed.csv")
    assert (report["swaps"]["swapped_in"], report["swaps"]["swapped_out"]) == SWAP_COUNTS
    assert pl.read_csv(shell.directory / "changed.csv")["after"].equals(CHANGED_ROWS["after"])


def test_replay_detects_last_digit_change_and_absent_field(store, monkeypatch):
    store.publish("credit", OLD_MODEL.with_policy("FIELD country category\nIF country = KP THEN decline"))
    assert DecisionReplay(store, "credit", "credit@3").run().unscored_count == len(LOANS)
    first_rule, *other_rules = OLD_MODEL.body.rules
    perturbed_rule = replace(
        first_rule, probabilities=(first_rule.probabilities[0] + 1e-15, first_rule.probabilities[1])
    )
    perturbed_model = replace(OLD_MODEL, body=replace(OLD_MODEL.body, rules=(perturbed_rule, *other_rules)))
    monkeypatch.setattr(store.decisions, "model", lambda *_: perturbed_model)
    assert DecisionReplay(store, "credit").run().reproduced_count <= len(LOANS) - sum(first_rule.counts)


def test_diff_reports_different_missing_markers_or_policy(shell):
    text = "FIELD income number{}\nIF income < 100 THEN risk = bad\nELSE risk = good\n"
    base_model, marker_model = (
        from_rules(text.format(suffix)).model for suffix in ("", " WITH missing = {0}")
    )
    with Store(f"sqlite:///{shell.directory}/rulewood.db") as store:
        for model in (base_model, marker_model, base_model.with_policy("CUTOFF probability 0.2")):
            store.publish("credit", model)
    (shell.directory / "rows.csv").write_text("income\n0\n50\n200\n")
    assert "read 'income' differently" in shell.run_failing("diff", "credit@1", "credit@2")
    report = shell.run_json("diff", "credit@1", "credit@2", "--data", "rows.csv")
    assert (report["regions"], report["swaps"]["changed"]) == (None, 1)
    assert "Only credit@3 has a policy" in shell.run_command("diff", "credit@3", "credit@1").stderr


def test_diff_skips_decisions_of_version_that_logged_fewer_fields(shell):
    with Store(f"sqlite:///{shell.directory}/rulewood.db") as store:
        store.publish("narrowing", rulewood.train(LOANS, "default", "bayes"))
        store.publish("narrowing", rulewood.train(LOANS.drop("income"), "default", "bayes"))
        log_decisions(store, "narrowing@1", LOANS, 100, requests="")
        log_decisions(store, "narrowing@2", LOANS, 500, requests="")
    assert shell.run_json("diff", "narrowing@1", "narrowing@2", "--logged")["swaps"]["rows"] == 100


def test_replay_warns_if_only_one_model_has_policy(shell, store):
    store.publish("bare", replace(NEW_MODEL, policy=None))
    assert DecisionReplay(store, "credit", "credit@2").run().compared_by_prediction_count == 0
    stderr = shell.run_command("decisions", "replay", "credit", "--with", "bare").stderr
    assert "1,500 decisions are compared by prediction" in " ".join(stderr.split())
