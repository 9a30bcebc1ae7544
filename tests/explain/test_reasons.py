import math
from dataclasses import replace
from itertools import combinations, product

import msgspec
import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.errors import ModelError, OptionError
from rulewood.explain import shapley
from rulewood.explain.background import BackgroundDistribution
from rulewood.rules.conditions import CategorySet, Interval
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from tests.support.lending_models import LOANS, build_model, build_scorecard, train_model
from tests.support.oracle import evaluate_condition

RECORDS = LOANS.head(6).to_dicts()
RECORDS += [RECORDS[0] | {"income": None}, RECORDS[1] | {"housing": "boat"}]


def compute_shapley_values(names, compute_coalition_value):
    """Compute exact Shapley values by enumerating every coalition of `names`."""
    feature_count = len(names)
    coalition_values = {
        frozenset(subset): compute_coalition_value(subset)
        for size in range(feature_count + 1)
        for subset in combinations(names, size)
    }
    return {
        name: sum(
            (coalition_values[coalition | {name}] - value)
            / (feature_count * math.comb(feature_count - 1, len(coalition)))
            for coalition, value in coalition_values.items()
            if name not in coalition
        )
        for name in names
    }


def compute_rule_shapley_values(model, record, get_rule_value, table=LOANS):
    rules = model.body.rules
    conditions = {condition for rule in rules for condition in rule.conditions}
    match_rates = {
        condition: np.mean([evaluate_condition(condition, value) for value in table[condition.feature]])
        for condition in conditions
    }

    def compute_coalition_value(coalition):
        probabilities = {
            condition: evaluate_condition(condition, record[condition.feature])
            if condition.feature in coalition
            else match_rates[condition]
            for condition in conditions
        }
        return sum(
            get_rule_value(rule) * math.prod(probabilities[condition] for condition in rule.conditions)
            for rule in rules
        )

    return compute_shapley_values([feature.name for feature in model.inputs], compute_coalition_value)


def assert_top_reasons(model, record, expected):
    top_contributions = sorted(
        (item for item in expected.items() if item[1] > 1e-9), key=lambda item: -round(item[1], 9)
    )[:4]
    reasons = model.predict_one(record, reasons=True).reasons
    assert [reason.feature for reason in reasons] == [name for name, _ in top_contributions]
    assert [reason.contribution for reason in reasons] == pytest.approx(
        [contribution for _, contribution in top_contributions], rel=1e-7
    )


@pytest.mark.parametrize(
    ("model_factory", "get_rule_value"),
    [
        (lambda: train_model(max_rules=24), lambda rule: rule.probabilities[1]),
        (build_scorecard, lambda rule: -rule.points),
        (lambda: train_model("scorecard", max_rules=12), lambda rule: -rule.points),
    ],
)
def test_rule_set_reasons_match_brute_force_shapley_values(model_factory, get_rule_value):
    model = model_factory()
    for record in RECORDS:
        assert_top_reasons(model, record, compute_rule_shapley_values(model, record, get_rule_value))


def test_reasons_are_exact_for_long_rules_and_zero_support_conditions():
    values = np.random.default_rng(0).random((10, 200))
    table = pl.DataFrame(
        {f"x{index}": row for index, row in enumerate(values)} | {"default": ["no", "yes"] * 100}
    )
    conditions = tuple(Interval(f"x{index}", 0.05 * index) for index in range(10))
    rules = Rule(1, conditions, points=-90), Rule(2, (Interval("x0", 5), Interval("x1", 0.5)), points=-7)
    model = build_model(RuleSet(HitPolicy.SUM, rules, scale=PointScale()), table)
    for value in (0.9, 9):
        record = dict.fromkeys(table.columns, value)
        assert_top_reasons(
            model, record, compute_rule_shapley_values(model, record, lambda rule: -rule.points, table)
        )


@pytest.mark.parametrize("options", [{}, {"gaussian": True}, {"fill": ["median"], "rescale": "z-score"}])
def test_bayes_contributions_are_log_odds_terms(options):
    model = train_model("bayes", **options)

    def compute_mean_log_odds(table):
        predictions = model.predict(table)
        return (predictions["p_yes"].log() - predictions["p_no"].log()).mean()

    for record in RECORDS:
        repeated_record = pl.DataFrame([record] * len(LOANS), LOANS.schema)
        terms = {
            feature.name: compute_mean_log_odds(repeated_record)
            - compute_mean_log_odds(repeated_record.with_columns(LOANS[feature.name]))
            for feature in model.inputs
        }
        assert_top_reasons(model, record, terms)


@pytest.mark.parametrize("algorithm", ["prism", "mbr", "network"])
def test_other_models_estimate_shapley_values(algorithm):
    table = LOANS.select("amount", "late_payments", "housing", "default")
    model = train_model(algorithm, table).with_policy("CUTOFF probability 0.2")
    record = {"amount": 30_000, "late_payments": 3, "housing": "rent"}
    assert model.predict_one(record) == model.predict_one(record, reasons=True)
    background = pl.DataFrame([column.shuffle(seed) for seed, column in enumerate(table)])
    expected = compute_shapley_values(
        list(record),
        lambda coalition: model.predict(
            background.with_columns(**{name: pl.lit(record[name]) for name in coalition})
        )["p_yes"].mean(),
    )
    reasons = model.predict_one(record, reasons=True).reasons
    assert dict.fromkeys(record, 0) | {
        reason.feature: reason.contribution for reason in reasons
    } == pytest.approx({name: max(contribution, 0) for name, contribution in expected.items()}, abs=0.03)


def build_first_rule_model(table, conjunctions):
    """Build a `first` rule set whose rules have distinct probabilities, and a default rule with 0.05."""
    probabilities = [*np.linspace(0.9, 0.3, len(conjunctions)).tolist(), 0.05]
    rules = (
        Rule(index + 1, conditions, (1 - probabilities[index], probabilities[index]))
        for index, conditions in enumerate([*conjunctions, ()])
    )
    return build_model(RuleSet(HitPolicy.FIRST, tuple(rules)), table)


def test_first_rule_set_reasons_are_exact_only_with_specific_reasons():
    # Every combination occurs once, so the table is the product of its marginals.
    rows = list(product([0, 1, 2, 3, None], [0, 1, 2], ["a", "b", "c", None], [0, 1]))
    table = pl.DataFrame(rows, ["x", "y", "kind", "shadowed"], orient="row")
    conjunctions = [
        (Interval("x", 1, 3), CategorySet("kind", ("a",))),
        (Interval("x", 1, 2), CategorySet("kind", ("a",)), Interval("shadowed", 1)),
        (Interval("y", 2), CategorySet("kind", ("b",), True, True)),
        (Interval("x", 2, matches_missing=True), Interval("y", 1)),
    ]
    model = build_first_rule_model(table.with_columns(default=pl.Series(["no", "yes"] * 60)), conjunctions)
    sampled, model = model, model.with_policy("CUTOFF probability 0.2\nDOUBT ignore")
    stored = replace(model, policy=replace(model.policy, has_specific_reasons=False))
    probabilities = dict(zip(rows, model.predict(table, reasons=False)["p_yes"], strict=True))
    for record in table.gather_every(7).to_dicts():
        expected = compute_shapley_values(
            table.columns,
            lambda coalition, record=record: np.mean(
                [
                    probabilities[tuple((other | {name: record[name] for name in coalition}).values())]
                    for other in table.to_dicts()
                ]
            ),
        )
        if max(expected.values()) > 1e-9:
            assert_top_reasons(model, record, expected)
        assert (
            stored.predict_one(record, reasons=True).reasons
            == sampled.predict_one(record, reasons=True).reasons
        )


def test_first_rule_set_with_too_many_disjoint_rules_is_sampled():
    values = np.random.default_rng(0).random((40, 200))
    names = [f"x{index}" for index in range(40)]
    table = pl.DataFrame(dict(zip(names, values, strict=True)) | {"default": ["no", "yes"] * 100})
    conjunctions = [(Interval(names[index], 0.9), Interval(names[index + 20], 0.9)) for index in range(20)]
    model = build_first_rule_model(table, conjunctions).with_policy("CUTOFF probability 0.2")
    reasons = model.predict_one(dict.fromkeys(names, 0.5) | {"x0": 0.95, "x20": 0.95}).reasons
    assert isinstance(model.explainer, shapley.SampledShapleyExplainer)
    assert {reason.feature for reason in reasons[:2]} == {"x0", "x20"}


def test_sampled_reasons_do_not_depend_on_steps_per_scorer_call(monkeypatch):
    model = train_model("network")
    expected = model.predict_many(RECORDS, reasons=True)
    assert any(answer.reasons for answer in expected)
    for max_values in (1, 20_000):
        monkeypatch.setattr(shapley, "_MAX_SAMPLE_VALUES", max_values)
        assert model.predict_many(RECORDS, reasons=True) == expected


@pytest.mark.parametrize("algorithm", ["tree", "bayes", "prism", "mbr", "network"])
@pytest.mark.parametrize("reasons", [None, True])
def test_records_batches_and_frames_give_same_reasons(algorithm, reasons):
    model = train_model(algorithm).with_policy("IF age < 25 THEN decline\nCUTOFF probability 0.2")
    table = LOANS.head(30)
    answers = [model.predict_one(record, reasons=reasons) for record in table.to_dicts()]
    assert answers == model.predict_many(table.to_dicts(), reasons=reasons)
    assert any(answer.reasons for answer in answers)
    codes = model.predict(table, reasons).select("^reason_.$").rows()
    assert codes == [
        (*(reason.code for reason in answer.reasons), *[None] * (4 - len(answer.reasons)))
        for answer in answers
    ]


def test_only_adverse_answers_have_reasons_by_default():
    model, records = train_model(), LOANS.head(200).to_dicts()
    assert all(bool(answer.reasons) == (answer.prediction == "yes") for answer in model.predict_many(records))
    assert "reason_1" not in model.predict(LOANS)
    model = model.with_policy("CUTOFF probability 0.3")
    assert all(
        bool(answer.reasons) == (answer.decision == "decline") for answer in model.predict_many(records)
    )
    assert not any(answer.reasons for answer in model.predict_many(records, reasons=False))
    assert "reason_1" not in model.predict(LOANS, reasons=False)


def test_policy_rule_and_fallback_report_their_fields_as_reasons():
    model = build_scorecard().with_policy(
        'IF age < 21 AND amount > 9 THEN decline\nREASON age A1 "Too young"'
    )
    age_reason, amount_reason = model.predict_one(RECORDS[0] | {"age": 19}).reasons
    assert (age_reason, amount_reason.code) == (("A1", "Too young", "age", 0), "amount")
    assert model.predict_one(RECORDS[0] | {"age": None}).reasons == (
        ("age:missing", "age was not given", "age", 0),
    )


@pytest.mark.parametrize(
    "bands",
    [
        "BAND score >= 560 THEN approve\nBAND score < 560 THEN decline",
        "BAND p_no >= 0.9 THEN approve\nBAND p_no < 0.9 THEN decline",
        "BAND prediction = no THEN approve\nBAND prediction = yes THEN decline",
    ],
)
def test_score_probability_and_prediction_bands_give_same_reasons(bands):
    model, records = build_scorecard(), RECORDS[:7]
    cut_off_model = model.with_policy("CUTOFF probability 0.1")
    expected = [answer.reasons for answer in cut_off_model.predict_many(records, reasons=True)]
    assert [
        answer.reasons for answer in model.with_policy(bands).predict_many(records, reasons=True)
    ] == expected


def test_regression_contribution_is_distance_from_approval_band():
    table = pl.DataFrame({"x": [*range(100)] * 3, "y": [value + 0.5 for value in range(100)] * 3})
    model = rulewood.train(table, "y", holdout=0).with_policy(
        "BAND value < 30 THEN decline\nBAND 30 <= value < 70 THEN approve\nBAND value >= 70 THEN decline"
    )
    for x in (5, 95):
        answer = model.predict_one({"x": x})
        assert answer.reasons[0].contribution == pytest.approx(abs(answer.value - 50), abs=0.5)


def test_unavailable_reasons_raise_only_when_requested():
    without_positive, without_background = train_model(positive=None), replace(train_model(), background=None)
    for model, error in ((without_positive, OptionError), (without_background, ModelError)):
        model.warm_up()
        assert not any(answer.reasons for answer in model.predict_many(LOANS.head(100).to_dicts()))
        with pytest.raises(error, match=r"`positive`|no record"):
            model.predict_one(RECORDS[0], reasons=True)


@pytest.mark.parametrize("algorithm", ["tree", "bayes"])
def test_background_round_trips_as_small_json(algorithm):
    rng, row_count = np.random.default_rng(0), 200_000
    shop = rng.integers(50_000, size=row_count)
    table = pl.DataFrame({"shop": shop.astype(str), "x": rng.choice([-1.7e308, 0, 1.7e308], row_count)})
    table = table.with_columns(default=pl.Series(["no", "yes"]).gather(shop % 2))
    background = train_model(algorithm, table).background
    text = msgspec.json.encode(background)
    assert "shop" in background.histograms
    assert len(text) < 10_000
    assert msgspec.json.decode(text, type=BackgroundDistribution) == background


def test_update_adds_new_rows_to_background():
    old_rows, new_rows = LOANS.head(2000), LOANS.tail(1000).with_columns(housing=pl.lit("boat"), income=None)
    model, all_rows = (
        rulewood.update(train_model("mbr", old_rows), new_rows),
        pl.concat([old_rows, new_rows], how="vertical_relaxed"),
    )
    histogram, marginal = model.background.histograms["income"], model.background.marginals["housing"]
    assert (histogram.total_weight, model.background.score_histogram.total_weight) == pytest.approx(
        (3000, 3000)
    )
    counts = np.histogram(all_rows["income"].drop_nulls(), [0, *histogram.cuts, math.inf])[0]
    assert (*histogram.fractions, histogram.missing_fraction) == pytest.approx(
        [*counts / 3000, all_rows["income"].null_count() / 3000]
    )
    names = (model.schema["housing"].categories[int(code)] for code in marginal.values)
    expected_fractions = dict(all_rows["housing"].value_counts(normalize=True).rows())
    assert dict(zip(names, marginal.fractions, strict=True)) == pytest.approx(expected_fractions)
