import math
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import rulewood
from rulewood.errors import FieldError, OptionError
from rulewood_service.client.clients import Client
from rulewood_service.runtime.drift_monitor import compute_drift_metrics
from rulewood_store.monitoring import OutcomeLoadResult, load_outcomes, monitor
from tests.service.decision_log.support import (
    APPLICANT,
    generate_applicants,
    on_sqlite,
    send_prediction,
    send_tensor_batch,
    start_service,
    train_lending_model,
)
from tests.service.process import run_server
from tests.service.support import get_metric_values, wait_until
from tests.support.commands import Shell
from tests.support.logged import log_decisions

START, HOUR = datetime(2026, 1, 1, tzinfo=UTC), timedelta(hours=1)


def generate_older_applicants(row_count):
    return generate_applicants(row_count, seed=1).with_columns(pl.col("age") + 20)


def compute_reference_psi(histogram, values):
    """Compute the population stability index of `values` against `histogram` in plain Python."""

    def find_bin(value):
        if value is None:
            return len(histogram.fractions)
        if isinstance(value, str):
            return [*histogram.categories, value].index(value)
        return bisect_right(histogram.cuts, value)

    counts = Counter(map(find_bin, values))
    fractions = enumerate([*histogram.fractions, histogram.missing_fraction])
    pairs = [(max(fraction, 1e-4), max(counts[index] / len(values), 1e-4)) for index, fraction in fractions]
    return sum((actual - expected) * math.log(actual / expected) for expected, actual in pairs)


def add_outcomes(table, labels=("good", "bad"), seed=2):
    noisy_debt = table["debt"].fill_null(0.5).to_numpy() + np.random.default_rng(seed).normal(
        0, 0.3, table.height
    )
    label_indexes = (noisy_debt.clip(0, 0.99) * len(labels)).astype(int)
    request_ids = [f"r{row + 1}" for row in range(table.height)]
    return table.with_columns(risk=np.array(labels)[label_indexes], request_id=pl.Series(request_ids))


def test_drift_and_rule_fractions_match_reference(store):
    table, model = generate_older_applicants(900), train_lending_model()
    log_decisions(store, "credit", table)
    report, predictions = monitor(store, "credit"), model.predict(table)
    drifts = {drift.name: drift for drift in report.features}
    for name in APPLICANT:
        assert drifts[name].psi == pytest.approx(
            compute_reference_psi(model.background.histograms[name], table[name])
        )
    assert [drifts[name].level for name in ("age", "debt", "time")] == ["large", "stable", "stable"]
    assert report.score.psi == pytest.approx(
        compute_reference_psi(model.background.score_histogram, predictions["p_bad"])
    )
    live_counts, training_counts = (
        Counter(predictions["rule"]),
        Counter(model.predict(generate_applicants(800))["rule"]),
    )
    for rule in report.rules:
        assert (rule.live_fraction, rule.training_fraction) == (
            live_counts[rule.id] / 900,
            training_counts[rule.id] / 800,
        )
    assert set(report.never_fired) == training_counts.keys() - live_counts.keys() != set()


@on_sqlite
def test_drift_is_not_reported_without_enough_data(store):
    empty_report = monitor(store, "credit")
    assert (empty_report.decision_count, empty_report.never_fired, empty_report.score.psi) == (0, (), None)
    log_decisions(store, "credit", generate_older_applicants(20).drop("time"))
    levels = {drift.name: drift.level for drift in monitor(store, "credit").features}
    assert levels == dict.fromkeys(APPLICANT, "too few rows") | {"time": "not sent"}
    store.publish("bare", replace(train_lending_model(), background=None, policy=None))
    log_decisions(store, "bare", generate_older_applicants(20))
    assert (monitor(store, "bare").score, monitor(store, "bare").decision_count) == (None, 20)


@on_sqlite
@pytest.mark.parametrize(
    ("algorithm", "labels"), [("scorecard", ("good", "bad")), ("bayes", ("good", "bad")), ("bayes", "abc")]
)
def test_monthly_auc_matches_scikit_learn(store, algorithm, labels):
    train_table = add_outcomes(generate_applicants(800), tuple(labels)).drop("request_id")
    model = rulewood.train(train_table, target="risk", algorithm=algorithm)
    store.publish("other", model)
    table = add_outcomes(generate_older_applicants(1400), tuple(labels), seed=3)
    log_decisions(store, "other", table, start=START, step=HOUR)
    load_outcomes(store, "other", table)
    report, scored_table = monitor(store, "other"), table.hstack(model.predict(table))
    assert [month.month for month in report.months] == ["2026-01", "2026-02"]
    for month, month_table in zip(report.months, (scored_table[:744], scored_table[744:]), strict=True):
        positive_labels = ["bad"] if "bad" in labels else labels
        aucs = [
            roc_auc_score(month_table["risk"] == label, month_table[f"p_{label}"])
            for label in positive_labels
        ]
        assert month.auc == pytest.approx(np.mean(aucs), abs=2e-4)
        is_event = month_table["risk"] == (
            "bad" if "bad" in labels else month_table["prediction"].cast(pl.String)
        )
        assert month.observed_rate == pytest.approx(is_event.mean())
    if algorithm == "scorecard":
        fired_counts = Counter(
            rule.id for answer in model.predict_many(table.to_dicts()) for rule in answer.rules
        )
        assert {rule.id: rule.fired_count for rule in report.rules if rule.fired_count} == fired_counts


@on_sqlite
def test_numeric_target_reports_means_and_no_auc(store):
    table = add_outcomes(generate_applicants(300)).with_columns(risk=pl.col("age") * 2.5)
    store.publish("loss", model := rulewood.train(table.drop("request_id"), target="risk", max_rules=4))
    log_decisions(store, "loss", table, start=START)
    load_outcomes(store, "loss", table)
    (month,) = monitor(store, "loss").months
    expected_means = model.predict(table)["value"].mean(), table["risk"].mean()
    assert ((month.predicted_rate, month.observed_rate), month.auc) == (pytest.approx(expected_means), None)


def test_outcomes_are_replaced_reported_by_rule_and_pruned(store):
    table = add_outcomes(generate_older_applicants(300))
    log_decisions(store, "credit", table, start=START, step=HOUR)
    load_outcomes(store, "credit", table[:200].with_columns(risk=pl.lit("good")))
    extra_rows = pl.DataFrame({"request_id": ["nobody'; --", "r300"], "risk": ["BAD", None]})
    for _ in range(2):
        result = load_outcomes(
            store, "credit", pl.concat([table[:200].select(extra_rows.columns), extra_rows])
        )
        assert result == OutcomeLoadResult(200, 1, 1, ("nobody'; --",))
    labeled_table = table.hstack(train_lending_model().predict(table))[:200]
    rates = labeled_table.group_by("rule").agg(
        pl.len(), pl.col("p_bad").mean(), (pl.col("risk") == "bad").mean()
    )
    rules = {rule.id: rule for rule in monitor(store, "credit").rules}
    for rule_id, *expected in rates.rows():
        assert [
            rules[rule_id].outcome_count,
            rules[rule_id].predicted_rate,
            rules[rule_id].observed_rate,
        ] == pytest.approx(expected)
    assert monitor(store, "credit", since=START + 150 * HOUR, until=START + 210 * HOUR).outcome_count == 50
    store.decisions.prune(START + 120 * HOUR)
    assert len(store.decisions.get_outcomes("credit", 1, START, START + 300 * HOUR)) == 80


def test_retries_and_batches_are_matched_and_counted_once(store, journal):
    with start_service(store, journal) as service:
        first_id = send_prediction(service, request_id="again").decision_id
        send_prediction(service, request_id="again")
        batch_results = service.predict_batch(service.resolve_route("credit"), [APPLICANT] * 3, "batch")
        batch_id = send_tensor_batch(service, generate_older_applicants(4))
    unmatched_ids = ["batch", batch_id, f"{batch_id}.4"]
    ids = [first_id, batch_results[0].decision_id, f"{batch_id}.3", *unmatched_ids]
    result = load_outcomes(store, "credit", pl.DataFrame({"id": ids, "risk": "bad"}), id_column="id")
    assert result == OutcomeLoadResult(3, 0, 3, tuple(unmatched_ids), 2, ("batch", batch_id))
    reports = [monitor(store, "credit", most=limit) for limit in (None, 99, 7, 6, 1)]
    assert [(report.decision_count, report.outcome_count) for report in reports] == [
        (8, 3),
        (8, 3),
        (7, 2),
        (6, 1),
        (1, 1),
    ]


@on_sqlite
def test_invalid_outcome_table_stores_nothing(store):
    log_decisions(store, "credit", generate_older_applicants(2))
    table = pl.DataFrame({"request_id": ["r1", "r2"], "risk": ["bad", "maybe"]})
    with pytest.raises(FieldError, match="maybe"):
        load_outcomes(store, "credit", table)
    with pytest.raises(OptionError, match="`id_column"):
        load_outcomes(store, "credit", table.rename({"request_id": "loan"}))
    assert monitor(store, "credit").outcome_count == 0


def test_drift_gauges_match_monitor_report(store, journal):
    log_decisions(store, "credit", generate_applicants(50), start=START)
    with start_service(store, journal) as service:
        send_tensor_batch(service, generate_older_applicants(1800))
        service.predict_batch(service.resolve_route("credit"), generate_applicants(300).to_dicts())
        send_prediction(service)
        served_model = service.get_served_model("credit")
    report = monitor(store, "credit", most=2000)
    expected = {("feature_psi", drift.name): drift.psi for drift in report.features if drift.is_used}
    expected |= {("score_psi",): report.score.psi, ("drift_records",): 2000}
    actual = {
        (sample.metric.name, *sample.label_values[2:]): sample.value
        for sample in compute_drift_metrics(store, served_model)
    }
    assert actual == pytest.approx(expected)


@on_sqlite
def test_workers_report_combined_drift_without_importing_polars(store, store_url, tmp_path):
    log_decisions(store, "credit", generate_applicants(50), start=START)
    table = generate_older_applicants(60)
    with run_server(store_url, tmp_path, "--workers", 2) as server:
        for batch in table.iter_slices(10):
            with Client(server.address) as client:
                for record in batch.to_dicts():
                    client.predict("credit", record)
        wait_until(lambda: store.decisions.count("credit") == 110)
        wait_until(lambda: get_metric_values(server, "drift_records") == [60], 60)
        expected = compute_reference_psi(train_lending_model().background.histograms["age"], table["age"])
        assert get_metric_values(server, "feature_psi", feature="age") == pytest.approx([expected])
        for pid in server.get_worker_pids():
            assert "polars" not in Path(f"/proc/{pid}/maps").read_text()


@on_sqlite
def test_outcomes_and_monitor_commands_print_results(store, store_url, tmp_path):
    table, shell = add_outcomes(generate_older_applicants(600)), Shell(tmp_path)
    log_decisions(store, "credit", table[:590], start=START)
    table.write_csv(tmp_path / "repaid.csv")
    process = shell.run_command("outcomes", "credit", "repaid.csv", "--store", store_url)
    assert "Loaded 590 outcomes" in process.stdout
    assert "10 ids name no single" in process.stderr
    stdout = shell.run_command("monitor", "credit", "--store", store_url).stdout
    assert all(text in stdout for text in ("credit@1: 590 decisions", "never fired", "2026-01", "AUC"))
    assert shell.run_json("monitor", "credit", "--limit", 5, "--store", store_url)["outcomes"] == 5
