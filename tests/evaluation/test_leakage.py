"""Tests of the target leakage warning, on synthetic loans."""

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.evaluation import leakage
from rulewood_cli.output.training import _print_holdout_metrics

ROW_COUNT = 3000


def generate_loans():
    rng = np.random.default_rng(0)
    income, debt = rng.normal(size=(2, ROW_COUNT))
    is_bad = rng.random(ROW_COUNT) < 1 / (1 + np.exp(2 + income / 2 - debt / 2))
    return pl.DataFrame(
        {
            "income": income,
            "debt": debt,
            "status": np.where(is_bad, "written off", "settled"),
            "recovered": is_bad * rng.integers(1, 900, ROW_COUNT),
            "collection_calls": (is_bad ^ (rng.random(ROW_COUNT) < 0.02)) * rng.integers(1, 4, ROW_COUNT),
            "late_fees": (is_bad & (rng.random(ROW_COUNT) < 0.7)) * 25,
            "bad": is_bad,
        }
    )


@pytest.mark.parametrize(
    ("ordinary_columns", "leaking_columns"),
    [
        (["income", "debt"], ["status"]),
        (["income", "debt"], ["status", "recovered"]),
        (["income", "debt"], ["collection_calls", "late_fees"]),
        (["income", "debt"], ["status", "recovered", "collection_calls", "late_fees"]),
        ([], ["status", "recovered"]),
    ],
)
def test_warning_names_every_leaking_column(ordinary_columns, leaking_columns, capsys):
    frame = generate_loans().select(*ordinary_columns, *leaking_columns, "bad")
    metrics = rulewood.train(frame, "bad").provenance.evaluation
    dominant = metrics["dominant"]
    assert {dominant["column"], *dominant.get("other_columns", ())} == set(leaking_columns)
    assert dominant["auc_without"] < 0.75
    _print_holdout_metrics(metrics)
    warning = " ".join(capsys.readouterr().err.split())
    assert all(f"--ignore {name}" in warning for name in leaking_columns)


def test_redundant_features_cause_no_warning_and_at_most_one_extra_fit(monkeypatch):
    ablated_datasets, compute_metrics = [], leakage.compute_holdout_metrics

    def record_ablation(learner, data, holdout_fraction):
        ablated_datasets.append(data)
        return compute_metrics(learner, data, holdout_fraction)

    monkeypatch.setattr(leakage, "compute_holdout_metrics", record_ablation)
    frame = generate_loans().select(
        "income", "debt", "bad", net_income=pl.col("income") * 0.7, repayment="debt"
    )
    assert "dominant" not in rulewood.train(frame, "bad").provenance.evaluation
    assert len(ablated_datasets) <= 1
