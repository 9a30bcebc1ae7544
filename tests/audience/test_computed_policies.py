"""Audiences and evaluation with computed policies and standalone flows, on synthetic data."""

import polars as pl
import pytest

import rulewood
from rulewood import choose_audience
from rulewood.data.output import Output
from rulewood.errors import ModelError
from rulewood.policy.definition import PinnedModel
from rulewood.synthetic import loan_applications
from tests.audience.test_audience import generate_customers, train_model
from tests.support.databases import connect_autocommit

POLICY = """
FIELD owed number
FIELD earned number
FIELD bonus number
LET ratio = owed / earned
LET offer = bonus * 2
TABLE risk first
| ratio  || grade  |
| > 0.43 || "high" |
| >= 0   || "low"  |
IF risk.grade = high THEN decline REASON K02 "Debt is too high for income"
IF earned < 100 THEN refer
"""
ENDINGS = ["ELSE approve WITH offer_amount = offer\n", "CUTOFF probability 0.5\n"]
# (owed, earned, whether excluded with the default fallback, whether excluded without a fallback)
CASES = [
    (100, 1000, False, False),
    (431.72, 1004, False, False),
    (431.73, 1004, True, True),
    (1, 50, True, True),
    (None, 1000, True, False),
    (-5, 1000, True, False),
]


def build_customers():
    """Return customers, half of whom lack a predictor input. None has `bonus`, which only outputs read."""
    owed, earned, *_ = zip(*CASES * 7, strict=True)
    input_name = next(feature.name for feature in train_model().inputs if not feature.had_missing)
    return generate_customers(len(owed)).with_columns(
        pl.when(pl.int_range(pl.len()) < len(owed) / 2).then(input_name),
        owed=pl.Series(owed, dtype=pl.Float64),
        earned=pl.Series(earned),
    )


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("has_fallback", [True, False])
def test_computed_rules_exclude_from_list_and_query(ending, has_fallback, store_url, tmp_path):
    model = train_model().with_policy(POLICY + ending + ("" if has_fallback else "DOUBT ignore\n"))
    customers, url = build_customers(), store_url
    is_excluded = pl.Series([case[2 if has_fallback else 3] for case in CASES * 7])
    assert set(choose_audience(model, customers, share=1, key="id").people["id"]) == set(
        customers["id"].filter(~is_excluded)
    )
    Output(url, "customers").write([customers])
    audience = choose_audience(model, url, share=1, key="id", sql=tmp_path / "query.sql", table="customers")
    with connect_autocommit(url) as connection:
        cursor = connection.connection.cursor()
        cursor.execute((tmp_path / "query.sql").read_text("utf-8"))
        rows = cursor.fetchall()
    assert [key for key, _ in rows] == audience.people["id"].to_list()


def test_else_excludes_customers_that_no_rule_approves():
    model = train_model().with_policy("FIELD earned number\nIF earned > 1000 THEN approve\nELSE decline")
    audience = choose_audience(model, customers := build_customers(), share=1, key="id")
    assert set(audience.people["id"]) == set(customers.filter(pl.col("earned") > 1000)["id"])


def test_rule_on_another_model_excludes_where_that_model_is_not_trusted():
    history = pl.DataFrame({"earned": range(900, 1100), "bad": ["yes"] * 102 + ["no"] * 98})
    risk_model = PinnedModel("risk@1", "", rulewood.train(history, "bad", positive="yes", holdout=0))
    text = "MODEL risk = risk@1\nIF risk.p_yes > 0.5 THEN decline\nELSE approve"
    model = train_model().with_policy(text, lambda reference: risk_model)
    customers = generate_customers(30).with_columns(earned=pl.Series([950, 1050, 10**6] * 10))
    assert choose_audience(model, customers, share=1, key="id").people["earned"].to_list() == [1050] * 10


def test_standalone_flow_is_refused():
    flow = rulewood.from_flow("FLOW\nMODEL m = buyer@1\nOUTPUT m.prediction", {"buyer@1": train_model()})
    with pytest.raises(ModelError, match="A flow cannot choose an audience"):
        choose_audience(flow, build_customers(), top=1)
    with pytest.raises(ModelError, match=r"no prediction of its own to evaluate.*'buyer@1'"):
        rulewood.evaluate(build_customers(), model=flow)


def test_evaluation_measures_the_decisions_of_a_policy_without_bands():
    loans = loan_applications(600).drop_nulls().with_columns(debt=pl.col("amount") / 2)
    predictor = rulewood.train(loans.drop("debt"), "default", positive="yes", holdout=0)
    model = predictor.with_policy("FIELD debt number\nIF debt / income > 0.2 THEN decline\nELSE approve")
    is_declined, is_bad = loans["debt"] / loans["income"] > 0.2, loans["default"] == "yes"
    assert rulewood.evaluate(loans, model=model)["accuracy"] == pytest.approx((is_declined == is_bad).mean())
    metrics = rulewood.evaluate(loans.drop("debt"), model=model)
    assert metrics["accuracy"] == rulewood.evaluate(loans, model=predictor)["accuracy"]
    assert "'debt', so its decisions are not measured" in metrics["warnings"][0]
