from itertools import product

import numpy as np
import polars as pl
import pytest

from rulewood.errors import ModelError
from rulewood.rules.conditions import Interval
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from tests.support.lending_models import LOANS, build_model, build_scorecard, train_model

POLICY = """
FIELD deposit number
FIELD guarantor category {none, parent}
IF amount > 20000 AND deposit <= 2500 THEN decline
IF age < 23 AND guarantor = none THEN refer
CUTOFF probability 0.15
CHANGEABLE amount, income, housing, deposit, guarantor
"""


@pytest.mark.parametrize("model_factory", [train_model, build_scorecard, lambda: train_model("prism")])
def test_counterfactuals_are_approved_minimal_and_in_range(model_factory):
    model, changed_count = model_factory().with_policy(POLICY), 0
    for row in LOANS.head(80).to_dicts():
        record = row | {"deposit": 0, "guarantor": "none"}
        if counterfactual := model.suggest_change(record):
            assert (
                model.predict_one(record | counterfactual.values).decision
                == counterfactual.decision
                == "approve"
            )
            assert counterfactual.values.keys() <= set(model.policy.changeable_fields)
            for name, value in counterfactual.values.items():
                assert (
                    model.predict_one(record | counterfactual.values | {name: record[name]}).decision
                    != "approve"
                )
                if name in ("amount", "income"):
                    assert (type(value), value % 10) == (int, 0)
                    assert LOANS[name].min() <= value <= LOANS[name].max()
            changed_count += bool(counterfactual.values)
    assert changed_count > 10


def test_grid_search_finds_no_smaller_counterfactual():
    model = train_model().with_policy("CUTOFF probability 0.15\nCHANGEABLE late_payments, housing")
    grid = list(product(range(LOANS["late_payments"].max() + 1), LOANS["housing"].unique()))
    for record in LOANS.head(80).to_dicts():
        candidates = [
            record | {"late_payments": late_payments, "housing": housing} for late_payments, housing in grid
        ]
        approved = [
            candidate
            for candidate, answer in zip(candidates, model.predict_many(candidates), strict=True)
            if answer.decision == "approve"
        ]
        counterfactual = model.suggest_change(record)
        assert bool(counterfactual) == bool(approved)
        approved_late_payments = [
            candidate["late_payments"] for candidate in approved if candidate["housing"] == record["housing"]
        ]
        if counterfactual and "housing" not in counterfactual.values:
            late_payments = record["late_payments"]
            assert abs(counterfactual.values.get("late_payments", late_payments) - late_payments) == min(
                abs(count - late_payments) for count in approved_late_payments
            )


def test_policy_field_moves_just_past_threshold():
    model = build_scorecard().with_policy(
        "FIELD deposit number\nIF deposit <= 2500 THEN decline\nCHANGEABLE deposit"
    )
    record = LOANS.row(1, named=True) | {"deposit": 100}
    assert model.suggest_change(record) == ({"deposit": 2600}, "approve", True)


def test_approval_is_found_when_search_space_exceeds_limit():
    names = [f"x{index}" for index in range(12)]
    table = pl.DataFrame(np.random.default_rng(0).integers(11, size=(500, 12)), names)
    thresholds = enumerate(product(names, range(1, 11)))
    rules = tuple(
        Rule(index, (Interval(name, threshold),), points=1) for index, (name, threshold) in thresholds
    )
    rule_set = RuleSet(HitPolicy.SUM, rules, scale=PointScale())
    model = build_model(rule_set, table.with_columns(default=pl.Series(["no", "yes"] * 250))).with_policy(
        f"BAND score >= 95 THEN approve\nBAND score < 95 THEN decline\nCHANGEABLE {', '.join(names)}"
    )
    counterfactual = model.suggest_change(dict.fromkeys(names, 0))
    assert (sum(counterfactual.values.values()), len(counterfactual.values), counterfactual.smallest) == (
        95,
        10,
        False,
    )


def test_counterfactual_requires_rule_set_and_changeable_fields():
    record = LOANS.row(0, named=True)
    with pytest.raises(ModelError, match="CHANGEABLE"):
        train_model().suggest_change(record)
    with pytest.raises(ModelError, match="requires a rule set"):
        train_model("bayes").with_policy("CHANGEABLE amount").suggest_change(record)
