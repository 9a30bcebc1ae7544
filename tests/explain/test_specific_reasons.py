from dataclasses import replace

import polars as pl
import pytest

import rulewood
from rulewood.core.learner import ALGORITHMS
from rulewood.errors import RuleTextError
from rulewood.rules.ruleset import HitPolicy
from rulewood_store import Store
from tests.support.lending_models import LOANS, train_model

POLICY = 'CUTOFF probability 0.15\nREASON derog R01 "Derogatory reports on file"\n'


def train_derog_model(counts, algorithm="scorecard", **options):
    """Train on `counts`, which maps each value of `derog` to its numbers of good and bad rows."""
    rows = [
        (value, label)
        for value, label_counts in counts.items()
        for label, count in zip(("no", "yes"), label_counts, strict=True)
        for _ in range(count)
    ]
    table = pl.DataFrame(rows, ["derog", "bad"], orient="row")
    return rulewood.train(table, "bad", algorithm, positive="yes", holdout=0, **options)


def get_first_codes(model, values):
    """Return the first reason code for each of `values`, and assert that all scoring methods agree."""
    records = [{"derog": value} for value in values]
    answers = [model.predict_one(record) for record in records]
    assert answers == model.predict_many(records)
    codes = [answer.reasons[0].code if answer.reasons else None for answer in answers]
    assert model.predict(pl.DataFrame(records))["reason_1"].to_list() == codes
    return codes


@pytest.mark.parametrize("algorithm", ["scorecard", "tree", "bayes"])
def test_policy_text_is_not_given_for_most_favorable_value(algorithm):
    model = train_derog_model({0: (240, 60), 2: (60, 60), None: (585, 15)}, algorithm).with_policy(POLICY)
    assert get_first_codes(model, [0, 2, None]) == ["derog:best", "R01", None]
    assert "Derogatory" not in model.predict_one({"derog": 0}).reasons[0].text


def test_missing_special_and_out_of_range_values_have_own_codes_that_conditions_override(tmp_path):
    counts = {0: (900, 20), 2: (100, 100), 99: (100, 100), None: (100, 100)}
    model, values = train_derog_model(counts, "tree", special="derog=99"), [2, None, 99, 50]
    expected = ["R01", "derog:missing", "derog:special", "derog:out_of_range"]
    for fallback in ("", "DOUBT ignore"):
        assert get_first_codes(model.with_policy(POLICY + fallback), values) == expected
    conditional = model.with_policy(
        POLICY + 'REASON derog is missing R02 "No file"\nREASON derog >= 2 AND derog < 100 R03 "Several"\n'
    )
    assert get_first_codes(conditional, values) == ["R03", "R02", "derog:special", "R03"]
    store = Store(f"sqlite:///{tmp_path}/store.db")
    store.publish(
        "credit", conditional.with_policy(conditional.policy.source + 'REASON derog = 99 R04 "Frozen"')
    )
    assert get_first_codes(store.load("credit@1"), values) == ["R03", "R02", "R04", "R03"]


def test_unseen_category_and_policy_rule_on_missing_value_have_own_codes():
    model = train_derog_model({"none": (900, 20), "some": (100, 100)}, "tree").with_policy(
        POLICY + "IF derog is missing THEN decline"
    )
    assert get_first_codes(model, ["some", "other", None]) == ["R01", "derog:unseen", "derog:missing"]


def test_reason_condition_tests_one_field():
    with pytest.raises(RuleTextError, match="tests one field"):
        train_model().with_policy('REASON age > 1 AND amount > 1 "Both"')


def test_policy_stored_without_specific_reasons_keeps_its_reasons():
    model = train_derog_model({0: (240, 60), 2: (60, 60), None: (585, 15)}).with_policy(POLICY)
    stored = replace(model, policy=replace(model.policy, has_specific_reasons=False))
    assert get_first_codes(stored, [0, 2, None]) == ["R01", "R01", None]


def assert_adverse_decisions_have_field_reasons(model, table):
    result = model.predict(table)
    assert (result["decision"] == "decline").any()
    assert result["reason_1"].is_null().to_list() == (result["decision"] == "approve").to_list()
    assert "policy" not in result["reason_1"]
    for record, code in zip(table.head(10).to_dicts(), result["reason_1"], strict=False):
        assert [reason.code for reason in model.predict_one(record).reasons[:1]] == [code] * bool(code)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("has_background", [True, False])
def test_every_adverse_decision_has_reason(algorithm, has_background):
    table = LOANS.select("amount", "late_payments", "housing", "default").head(1000)
    model = train_model(algorithm, table)
    model, table = model if has_background else replace(model, background=None), table.head(100)
    probabilities = model.predict(table)["p_yes"].unique().sort()
    for index in {1, len(probabilities) // 2} - {0}:
        cut_off = (probabilities[index - 1] + probabilities[index]) / 2
        assert_adverse_decisions_have_field_reasons(
            model.with_policy(f"CUTOFF probability {cut_off!r}"), table
        )


def test_first_rule_set_has_reasons_by_default():
    model = train_model()
    model = replace(model, body=replace(model.body, hit_policy=HitPolicy.FIRST))
    assert_adverse_decisions_have_field_reasons(model.with_policy("CUTOFF probability 0.1"), LOANS.head(300))


@pytest.mark.parametrize("policy", ["IF always THEN decline", "CUTOFF probability 0.00001"])
def test_decision_that_no_field_accounts_for_has_policy_reason(policy):
    model = train_derog_model({0: (900, 20), 2: (100, 100)}, "tree").with_policy(policy)
    assert get_first_codes(model, [0]) == ["policy"]
