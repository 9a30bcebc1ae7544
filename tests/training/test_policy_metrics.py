"""Held-out metrics under policy rules, on synthetic segments whose bands are the same in every fold."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import confusion_matrix

import rulewood
from rulewood_cli.output.policy import print_policy, serialize_policy
from rulewood_store import Store
from rulewood_store.operations import revise_policy, train_version

POLICY = """FIELD age number
FIELD channel category
IF age < 18 THEN decline
IF channel = staff THEN approve
CUTOFF probability 0.2
"""
SEGMENTS = pl.DataFrame(
    {
        "x": ["a"] * 500 + ["b"] * 500,
        "y": ["no"] * 475 + ["yes"] * 25 + ["no"] * 300 + ["yes"] * 200,
        "age": [16, 30, 40, None, 50, 60, 17] * 142 + [30] * 6,
        "channel": ["web"] * 900 + ["staff"] * 100,
        "weight": [1, 2, 0, 3] * 250,
    }
)


def train_segments(directory, table=SEGMENTS, **options):
    (path := directory / "policy.txt").write_text(POLICY)
    store = Store(f"sqlite:///{directory}/store.db")
    options = {
        "positive": "yes",
        "ignore": ["age", "channel"],
        "weight": "weight",
        "policy": str(path),
    } | options
    return store, train_version(store, table, target="y", name="credit", **options).model


def assert_metrics_match_decisions(model):
    is_approved = (model.predict(SEGMENTS)["decision"] == "approve").to_numpy()
    metrics, weights = model.provenance.evaluation, SEGMENTS["weight"].to_numpy()
    expected = confusion_matrix(SEGMENTS["y"] == "yes", ~is_approved, sample_weight=weights)
    assert (metrics["confusion"], metrics["decisions"]["basis"]) == (expected.tolist(), "policy")
    assert metrics["decisions"]["approval_rate"] == pytest.approx(np.average(is_approved, weights=weights))
    return expected


def test_holdout_metrics_and_cut_off_table_apply_rules_and_fallback(tmp_path):
    store, _ = train_segments(tmp_path)
    model = store.load("credit")
    good_weight, bad_weight = assert_metrics_match_decisions(model)[:, 0]
    (row,) = serialize_policy(model)["cut_offs"]
    assert row["approval_rate"] == pytest.approx((good_weight + bad_weight) / SEGMENTS["weight"].sum())
    assert row["bad_rate"] == pytest.approx(bad_weight / (good_weight + bad_weight))


def test_inherited_rules_apply_after_retraining_and_cut_off_change(tmp_path):
    store, _ = train_segments(tmp_path)
    assert_metrics_match_decisions(
        train_version(store, SEGMENTS, target="y", name="credit", weight="weight").model
    )
    assert_metrics_match_decisions(revise_policy(store, "credit", cutoff=0.9).model)


def test_unmeasured_rules_are_reported_as_not_applied(tmp_path, capsys):
    _, model = train_segments(tmp_path)
    revised = model.with_policy(POLICY.replace("18", "35"))
    (path := tmp_path / "absent.txt").write_text(POLICY)
    untested = rulewood.train(SEGMENTS.select("x", "y"), "y", positive="yes", policy=str(path))
    for unmeasured in revised, untested:
        assert unmeasured.provenance.evaluation["decisions"]["basis"] == "bands"
        print_policy(unmeasured)
        assert "before policy rules" in " ".join(capsys.readouterr().out.split())
