import polars as pl
import pytest
from sklearn.metrics import confusion_matrix, roc_auc_score

import rulewood
from rulewood.errors import ModelError, OptionError
from rulewood_cli.output.policy import print_policy
from rulewood_store import Store
from tests.support.lending_models import LOANS, train_model

SEGMENTS = pl.DataFrame(
    {"x": ["a"] * 500 + ["b"] * 500, "y": ["no"] * 475 + ["yes"] * 25 + ["no"] * 350 + ["yes"] * 150}
)


def test_evaluate_gives_confusion_matrix_at_policy_decisions():
    model = train_model().with_policy("IF age < 25 THEN decline\nCUTOFF costs 5, 1")
    result, is_bad = model.predict(LOANS), LOANS["default"] == "yes"
    expected = confusion_matrix(is_bad, result["decision"] != "approve")
    metrics = rulewood.evaluate(LOANS, model=model)
    assert metrics["confusion"] == expected.tolist()
    assert metrics["fpr"] == pytest.approx(expected[0, 1] / expected[0].sum())
    assert metrics["gini"] == pytest.approx(2 * roc_auc_score(is_bad, result["p_yes"]) - 1)


def test_evaluate_applies_only_bands_if_table_lacks_policy_field():
    model = rulewood.train(SEGMENTS, "y", positive="yes", holdout=0)
    model = model.with_policy("FIELD age number\nIF age < 18 THEN decline\nCUTOFF probability 0.2")
    metrics = rulewood.evaluate(SEGMENTS, model=model)
    assert (metrics["confusion"], metrics["decisions"]["basis"]) == ([[475, 350], [25, 150]], "bands")


@pytest.mark.parametrize(
    "policy", ["CUTOFF costs 5, 1", "BAND score >= 540 THEN approve\nBAND score < 540 THEN refer"]
)
def test_holdout_metrics_follow_policy(policy):
    model = rulewood.train(SEGMENTS, "y", "scorecard", positive="yes")
    assert model.provenance.evaluation["never_predicted"] == ["yes"]
    revised = model.with_policy(policy)
    metrics = revised.provenance.evaluation
    assert (metrics["confusion"], metrics["never_predicted"]) == ([[475, 350], [25, 150]], [])
    assert revised.with_policy(None).provenance == model.provenance


@pytest.mark.parametrize("algorithm", ["tree", "scorecard"])
@pytest.mark.parametrize("options", [{"cutoff": 0.2}, {"costs": "1,5"}, {"approval_rate": 0.5}])
def test_favorable_class_reverses_cut_off_and_wording(algorithm, options, capsys, tmp_path):
    store = Store(f"sqlite:///{tmp_path}/store.db")
    store.publish("offer", rulewood.train(SEGMENTS, "y", algorithm, favorable="yes", **options))
    model = store.load("offer@1")
    unlikely, likely = model.predict_many([{"x": "a"}, {"x": "b"}])
    assert (unlikely.decision, likely.decision, likely.reasons) == ("decline", "approve", ())
    assert unlikely.reasons[0].text == "x lowered the probability that y is yes"
    assert algorithm == "tree" or likely.score > unlikely.score
    print_policy(model)
    output = capsys.readouterr().out
    assert "Response rate" in output
    assert "Bad rate" not in output
    assert model.provenance.data["cut_offs"][0]["response_rate"] == pytest.approx(0.3)


@pytest.mark.parametrize("algorithm", ["tree", "scorecard"])
def test_monotone_direction_refers_to_favorable_class(algorithm):
    table = SEGMENTS.with_columns(x=(pl.col("x") == "b") * 5.5)
    model = rulewood.train(table, "y", algorithm, favorable="yes", monotone="x=up", holdout=0)
    assert model.predict_one({"x": 5.5}).probabilities["yes"] == pytest.approx(0.3, abs=0.03)


def test_positive_and_favorable_are_mutually_exclusive():
    with pytest.raises(OptionError, match="Give only one"):
        rulewood.train(SEGMENTS, "y", positive="no", favorable="yes")


def test_protected_age_does_not_affect_decisions_in_any_version(tmp_path):
    model = train_model("scorecard", protected="age").with_policy(
        "IF age < 18 THEN decline\nCUTOFF costs 5, 1"
    )
    younger, older = (model.predict(LOANS.with_columns(age=pl.lit(age))) for age in (40, 70))
    assert younger.equals(older)
    store = Store(f"sqlite:///{tmp_path}/store.db")
    store.publish("credit", model)
    with pytest.raises(ModelError, match="protected"):
        store.publish("credit", train_model("bayes"))
