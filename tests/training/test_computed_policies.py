"""Tests of computed policies in training, revision and inheritance, on synthetic loans."""

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.errors import ModelError, OptionError, RuleTextError
from rulewood.synthetic import loan_applications
from rulewood_cli.output.policy import serialize_policy
from rulewood_store import Store, operations

LOANS = loan_applications(1500).drop_nulls().with_columns(applied_on=pl.lit("2027-01-05"))
RECORD = LOANS.row(0, named=True)
POLICY = """
FIELD applied_on date
LET ratio = amount / income
MODEL second = other
TABLE price first
| second.p_yes || apr  |
| < 0.2        || 0.05 |
| -            || 0.15 |
IF ratio > 0.9 THEN decline
IF p_yes >= 0.3 THEN decline
ELSE approve WITH limit = income, apr = price.apr, year = applied_on.year
REASON ratio R1 "The loan is too large"
"""


@pytest.fixture
def store(tmp_path):
    with Store(f"sqlite:///{tmp_path / 'store.db'}") as store:
        operations.train_version(
            store, LOANS, target="default", name="other", algorithm="bayes", positive="yes", holdout=0
        )
        yield store


@pytest.fixture
def write_policy(tmp_path):
    def write_file(text):
        (tmp_path / "policy.txt").write_text(text)
        return str(tmp_path / "policy.txt")

    return write_file


def train_version(store, data=LOANS, **options):
    options = {"name": "credit", "positive": "yes", "promote": True, "force": True} | options
    return operations.train_version(store, data, target="default", **options)


def test_next_version_inherits_the_policy_and_its_pinned_model(store, write_policy):
    first = train_version(store, policy=write_policy(POLICY)).model
    train_version(store, name="other")
    second = train_version(store, algorithm="bayes").model
    assert "MODEL second = other@1" in first.policy.source
    assert second.policy.source == first.policy.source
    assert not second.policy.bands
    record = next(row for row in LOANS.to_dicts() if second.predict_one(row).decision == "approve")
    apr = 0.05 if store.load("other@1").predict_one(record).probabilities["yes"] < 0.2 else 0.15
    assert store.load("credit").predict_one(record).outputs == {
        "limit": record["income"],
        "apr": apr,
        "year": 2027,
    }


def test_update_keeps_the_pinned_model(store, write_policy):
    train_version(store, algorithm="bayes", policy=write_policy(POLICY))
    assert (
        operations.update_version(store, "credit", LOANS).model.policy.model_steps[0].pinned.reference
        == "other@1"
    )


def test_else_inherits_no_cut_off_and_leaves_none_to_inherit(store, write_policy):
    train_version(store, cutoff=0.2)
    assert not train_version(store, policy=write_policy(POLICY)).model.policy.bands
    with pytest.raises(OptionError, match="ELSE"):
        train_version(store, policy=write_policy(POLICY), cutoff=0.2)
    with pytest.raises(OptionError, match="with ELSE"):
        operations.revise_policy(store, "credit", cutoff=0.2)
    with pytest.raises(ModelError, match="no cut-off to inherit"):
        operations.revise_policy(store, "credit", policy=write_policy("IF age < 21 THEN decline"))
    revised = operations.revise_policy(
        store, "credit", policy=write_policy("IF age < 21 THEN decline"), cutoff=0.2
    )
    assert "R1" not in revised.model.policy.source


def test_inherited_policy_declares_the_fields_that_the_model_lacks(store, write_policy):
    train_version(
        store,
        policy=write_policy("BAND p_yes < 1 THEN approve WITH limit = income\nBAND p_yes >= 1 THEN decline"),
    )
    assert train_version(store, ignore="income").model.predict_one(RECORD).outputs == {
        "limit": RECORD["income"]
    }


def test_excluded_column_is_not_served_as_text(store, write_policy):
    with pytest.raises(RuleTextError, match="'income' was left out of the model"):
        train_version(store, ignore="income", policy=write_policy("ELSE approve WITH limit = income"))


def test_unknown_model_is_rejected_before_the_data_is_read(store, write_policy):
    with pytest.raises(RuleTextError, match="Line 1, column 11"):
        operations.train_version(
            store, "absent.csv", target="y", name="a", policy=write_policy("MODEL m = absent")
        )


@pytest.mark.parametrize(
    ("condition", "options"), [("score < 500", {"base_score": 700}), ("rule = 1", {"max_rules": 3})]
)
def test_inherited_rule_on_a_result_whose_meaning_changed_is_rejected(
    store, write_policy, condition, options
):
    algorithm = "scorecard" if "score" in condition else "tree"
    common = {
        "algorithm": algorithm,
        "data": LOANS.select("late_payments", "amount", "default"),
        "holdout": 0,
    }
    train_version(store, **common, policy=write_policy(f"IF {condition} THEN decline\nELSE approve"))
    with pytest.raises(ModelError, match=f"policy reads {condition.split()[0]}"):
        train_version(store, **common, **options)


def test_held_out_figures_equal_those_of_the_equivalent_plain_policy(write_policy):
    plain, *computed = (
        rulewood.train(LOANS, "default", positive="yes", policy=write_policy(text))
        for text in (
            "IF amount > 20000 THEN decline\nCUTOFF probability 0.3",
            "IF amount * 2 > 40000 THEN decline\nCUTOFF probability 0.3",
            "IF amount * 2 > 40000 THEN decline\nIF p_yes >= 0.3 THEN decline\nELSE approve",
        )
    )
    for model in computed:
        assert model.provenance.evaluation["decisions"] == plain.provenance.evaluation["decisions"]
        assert np.array_equal(
            model.provenance.evaluation["confusion"], plain.provenance.evaluation["confusion"]
        )
    assert serialize_policy(computed[0])["cut_offs"] == serialize_policy(plain)["cut_offs"]
    assert serialize_policy(computed[1])["cut_offs"] == serialize_policy(plain.with_policy(None))["cut_offs"]
    revised = computed[0].with_policy("IF amount * 2 > 10 THEN decline\nCUTOFF probability 0.3")
    assert revised.provenance.evaluation["decisions"]["basis"] == "bands"
    assert "decisions" not in computed[1].with_policy("ELSE approve").provenance.evaluation


def test_training_onto_a_flow_inherits_no_policy(store):
    flow = rulewood.from_flow("FLOW\nFIELD age number\nIF age < 21 THEN decline\nELSE approve", {})
    store.publish("credit", flow)
    result = train_version(store, promote=False, force=False)
    assert result.model.policy is None
    assert "is a flow" in result.notices[0]
    assert store.load("credit").is_flow
