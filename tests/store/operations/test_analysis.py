"""The operations that apply stored versions to a table."""

import polars as pl
import pytest

from rulewood.errors import OptionError
from rulewood_store import operations


def test_batch_prediction_writes_every_row(store, train_credit, loans, tmp_path):
    expected = train_credit(max_rules=4).model.predict(loans)["p_yes"]
    result = operations.predict_batch(store, "credit", loans, output=tmp_path / "scored.parquet")
    assert (str(result.version), result.row_count) == ("credit@1", 600)
    assert pl.read_parquet(result.output)["p_yes"].equals(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scheduler": "local", "in_database": True}, ("in_database", "scheduler")),
        ({"scheduler": "local", "output_table": "scores"}, ("output_table", "replace_table", "scheduler")),
        ({"in_database": True}, ("in_database",)),
    ],
)
def test_batch_prediction_rejects_conflicting_options(
    store, train_credit, loans, tmp_path, options, expected
):
    train_credit(max_rules=2)
    with pytest.raises(OptionError) as raised:
        operations.predict_batch(store, "credit", loans, output=tmp_path / "scored.csv", **options)
    assert raised.value.option_names == expected


def test_audience_has_highest_propensities(store, train_credit, loans, tmp_path):
    expected = train_credit(max_rules=4).model.predict(loans)["p_yes"].top_k(25).sum()
    result = operations.select_audience(store, "credit", loans, output=tmp_path / "audience.csv", top=25)
    assert pl.read_csv(result.output).height == 25
    assert result.summary.expected_responses == pytest.approx(expected)


def test_evaluation_accuracy_matches_predictions(store, train_credit, loans):
    predictions = train_credit(max_rules=4).model.predict(loans)["prediction"].cast(pl.String)
    result = operations.evaluate_version(store, "credit", loans)
    assert result.metrics["accuracy"] == pytest.approx((predictions == loans["default"]).mean())


def test_check_measures_fairness_of_each_group(store, train_credit, loans):
    train_credit(max_rules=4, protected="housing", cutoff=0.3)
    (report,) = operations.check_version(store, "credit", data=loans).audit.fairness
    assert {group.name: group.row_count for group in report.groups} == dict(
        loans["housing"].value_counts().rows()
    )


def test_diff_counts_changed_decisions(store, train_credit, loans):
    old, new = (train_credit(max_rules=4, cutoff=cutoff).model.predict(loans) for cutoff in (0.15, 0.9))
    result = operations.diff_versions(store, "credit", "credit@2", data=loans)
    assert result.swap_analysis.changed_count == (old["decision"] != new["decision"]).sum() > 0
    assert result.region_diff.region_count > 0
    with pytest.raises(OptionError, match="not both"):
        operations.diff_versions(store, "credit", "credit@2", data=loans, logged=True)


def test_diff_warns_if_only_one_version_has_policy(store, train_credit):
    train_credit(max_rules=3)
    train_credit(max_rules=3, cutoff=0.3)
    result = operations.diff_versions(store, "credit", "credit@2")
    assert (result.region_diff.region_count, result.swap_analysis) == (0, None)
    assert "Only credit@2 has a policy" in result.warnings[0]
