import logging
import math
import re

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import rulewood
from rulewood.errors import DataError, OptionError
from rulewood.rules.rule_statistics import list_rules
from rulewood.scorecard.feature_bins import bin_features
from rulewood.scorecard.learner import ScorecardLearner
from rulewood.scorecard.logistic import LogisticProblem, expit
from rulewood.synthetic import loan_applications
from rulewood_store import Store
from tests.support.encoded import MIXED, build_dataset, generate_mixed_block
from tests.support.oracle import evaluate_condition, find_matching_rules, generate_boundary_records

GRADES = list("edcba")


def train_scorecard(table, target="default", **options):
    return rulewood.train(table, target, "scorecard", holdout=0, **options)


def generate_nonmonotonic_table(row_count, seed):
    """Generate synthetic rows whose risk is non-monotonic in each feature, so that constraints are active."""
    rng = np.random.default_rng(seed)
    x, z = rng.integers(0, 40, (2, row_count))
    x = np.where(rng.random(row_count) < 0.1, -9, x)
    grade, is_missing = rng.integers(5, size=row_count), rng.random(row_count) < 0.1
    log_odds = np.where(x == -9, 2, np.sin(x / 3) + x / 20 - 1) + np.cos(grade * 2) + grade / 3 - 1
    log_odds += np.where(is_missing, -1.5, (z > 20) * np.where(x > 25, 1.5, -1.5))
    return pl.DataFrame(
        {
            "x": x,
            "z": pl.Series(np.where(is_missing, np.nan, z), nan_to_null=True),
            "grade": np.take(GRADES, grade),
            "default": np.where(rng.logistic(size=row_count) < log_odds, "bad", "good"),
        }
    )


COLUMN_OPTIONS = {"special": {"x": -9}, "ordered": {"grade": GRADES}}


def test_displayed_points_sum_to_score_and_determine_odds():
    table = generate_nonmonotonic_table(3000, 0)
    model = train_scorecard(table, base_score=500, base_odds=10, points_to_double=40, **COLUMN_OPTIONS)
    rules = model.body.rules
    assert any(
        -9 in condition.special_codes
        for rule in rules
        for condition in rule.conditions
        if condition.feature == "x"
    )
    for record in (
        boundary_record
        for base in table.head(8).to_dicts()
        for boundary_record in generate_boundary_records(model, base)
    ):
        answer = model.predict_one(record)
        displayed_points = [int(re.search(r"THEN ([+-]\d+) points$", rule.text)[1]) for rule in answer.rules]
        assert (
            answer.score
            == sum(displayed_points)
            == sum(rule.points for rule in find_matching_rules(rules, record))
        )
        odds = answer.probabilities["good"] / answer.probabilities["bad"]
        assert answer.score == pytest.approx(500 + 40 * math.log2(odds / 10))


@pytest.mark.parametrize(("row_count", "seed"), [(45, 0), (800, 1), (3000, 2), (21_000, 3)])
def test_monotone_constraints_hold_for_generated_inputs(row_count, seed):
    directions = {"x": "up", "z": "down", "grade": "up"}
    numeric_values = [-1e9, *np.arange(-1, 41, 0.5), 1e9]
    grids = {"x": numeric_values, "z": numeric_values, "grade": GRADES}
    rng = np.random.default_rng(seed)
    base_values = {
        "x": [*numeric_values[::9], -9, None],
        "z": [*numeric_values[::9], None],
        "grade": [*GRADES, "new", None],
    }
    bases = [
        {name: values[rng.integers(len(values))] for name, values in base_values.items()} for _ in range(80)
    ]

    def count_violations(model):
        for name, grid in grids.items():
            answers = model.predict_many([base | {name: value} for base in bases for value in grid])
            risks = np.reshape([answer.probabilities["bad"] for answer in answers], (len(bases), -1))
            yield int((np.diff(risks) * (1 if directions[name] == "up" else -1) < 0).sum())

    model = train_scorecard(
        generate_nonmonotonic_table(row_count, seed), monotone=directions, **COLUMN_OPTIONS
    )
    assert not any(count_violations(model))
    if row_count > 1000:
        assert model.body.feature_names == set(directions)
        assert all(
            count_violations(train_scorecard(generate_nonmonotonic_table(row_count, seed), **COLUMN_OPTIONS))
        )


@pytest.mark.parametrize("seed", range(5))
def test_condition_matches_rows_in_its_bin_mask(seed):
    rng = np.random.default_rng(seed)
    block = generate_mixed_block(rng, 200, missing_fraction=0.1 * (seed % 2))
    all_feature_bins, bins = bin_features(
        build_dataset(block, [0, 1] * 100, MIXED), np.zeros(len(MIXED), int)
    )
    for feature_bins, column, bin_indexes in zip(all_feature_bins, block, bins.tolist(), strict=True):
        names = feature_bins.feature.categories
        values = [value if not names or math.isnan(value) else names[int(value)] for value in column.tolist()]
        for _ in range(20):
            low, high = sorted(rng.integers(feature_bins.ordered_bin_count + 1, size=2).tolist())
            mask = (
                (1 << high) - (1 << low) | int(rng.integers(256)) << feature_bins.ordered_bin_count
            ) & feature_bins.searchable_mask
            condition = feature_bins.build_condition(mask)
            assert [evaluate_condition(condition, value) for value in values] == [
                bool(mask >> bin_index & 1) for bin_index in bin_indexes
            ]


def test_coefficients_match_sklearn_l2_logistic_regression():
    rng = np.random.default_rng(0)
    block, weights = rng.integers(2, size=(3, 500)), rng.uniform(0.2, 5, 500)
    classes = (rng.logistic(size=500) < block[0] - 2 * block[1] * block[2]).astype(int)
    problem = LogisticProblem(
        *bin_features(build_dataset(block, classes), np.zeros(3, int)), classes * 1.0, weights
    )
    coefficients = problem.refit_coefficients({(): 0.0, ((0, 2),): 0.0, ((1, 2), (2, 2)): 0.0}, 4.0, 1e-8)
    reference = LogisticRegression(C=1 / 4, tol=1e-10).fit(
        np.c_[block[0], block[1] * block[2]], classes, weights
    )
    assert list(coefficients.values()) == pytest.approx(
        [*reference.intercept_, *reference.coef_[0]], abs=1e-3
    )


@pytest.mark.parametrize("row_count", [2000, 21_000])
@pytest.mark.parametrize(("max_rules", "min_support"), [(1, 0), (2, 0), (6, 0.3), (32, 0.05)])
def test_max_rules_and_min_support_are_enforced(row_count, max_rules, min_support):
    model = train_scorecard(loan_applications(row_count), max_rules=max_rules, min_support=min_support)
    rules = model.body.rules
    assert min(max_rules, 4) <= len(rules) <= max_rules
    assert [bool(rule.conditions) for rule in rules] == [False] + [True] * (len(rules) - 1)
    assert max(len(rule.conditions) for rule in rules) <= 3
    assert min(rule.support for rule in list_rules(model.body, model.schema)) >= min_support


@pytest.mark.parametrize("row_count", [2000, 25_000])
def test_probabilities_are_calibrated(row_count):
    test_table = loan_applications(30_000, 1)
    probabilities = (
        train_scorecard(loan_applications(row_count), positive="yes").predict(test_table)["p_yes"].to_numpy()
    )
    is_bad = (test_table["default"] == "yes").to_numpy()
    assert probabilities.mean() == pytest.approx(is_bad.mean(), abs=0.02)
    slope = (
        LogisticRegression(C=1e6)
        .fit(np.log(probabilities / (1 - probabilities))[:, None], is_bad)
        .coef_.item()
    )
    assert slope == pytest.approx(1, abs=0.15)


def test_planted_rule_is_recovered_and_noise_is_excluded():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.integers(10, size=(22_000, 6)), list("abcdef"))
    matches_rule = table.select(
        (pl.col("a") >= 5) & pl.col("b").is_between(3, 6) & (pl.col("c") < 7)
    ).to_series()
    is_bad = rng.random(len(table)) < expit(3.0 * matches_rule.to_numpy() - 2)
    model = train_scorecard(table.with_columns(default=np.where(is_bad, "bad", "good")))
    strongest, *other_rules = sorted(
        list_rules(model.body, model.schema)[1:], key=lambda rule: -abs(rule.points)
    )
    assert strongest.text.startswith("IF a >= 5 AND 3 <= b < 7 AND c < 7 THEN")
    assert strongest.points == pytest.approx(-3 * 20 / math.log(2), abs=8)
    assert len(other_rules) <= 2


@pytest.mark.parametrize("ordered", [False, True])
def test_feature_with_400_categories_gives_near_optimal_auc(ordered):
    rng = np.random.default_rng(0)
    names = [f"area {index:03}" for index in range(400)]
    areas = rng.zipf(1.3, 16_000) % 400
    risks = expit(np.where(areas >= 20 if ordered else areas % 2, 1.0, -1.5))
    is_bad = rng.random(len(areas)) < risks
    table = pl.DataFrame({"area": np.take(names, areas), "default": np.where(is_bad, "bad", "good")})
    model = train_scorecard(
        table.head(8000), **({"ordered": {"area": names}} if ordered else {"category": "area"})
    )
    probabilities = model.predict(table.tail(8000))["p_bad"]
    assert roc_auc_score(is_bad[8000:], probabilities) > roc_auc_score(is_bad[8000:], risks[8000:]) - 0.03


def test_integer_weights_approximate_repeated_rows():
    table, test_table = loan_applications(6000), loan_applications(5000, 1)
    weighted = train_scorecard(table.with_columns(w=(pl.col("default") == "yes") * 2 + 1), weight="w")
    repeated_table = pl.concat([table, *[table.filter(default="yes")] * 2])
    test_table = pl.concat([test_table, *[test_table.filter(default="yes")] * 2])
    actual, expected = (
        model.predict(test_table)["p_yes"] for model in (weighted, train_scorecard(repeated_table))
    )
    assert weighted.predict(repeated_table)["p_yes"].mean() == pytest.approx(
        (repeated_table["default"] == "yes").mean(), abs=0.01
    )
    assert log_loss(test_table["default"], actual) < log_loss(test_table["default"], expected) + 0.005


def test_minority_class_is_adverse_by_default_and_is_logged(caplog, tmp_path):
    table = loan_applications(1000)
    with caplog.at_level(logging.INFO, "rulewood"):
        model = rulewood.train(table, "default", "scorecard")
    assert caplog.text.count("'yes', the rarer class") == 1
    assert (model.schema.positive, model.body.scale.adverse) == (None, "yes")
    assert list_rules(model.body, model.schema)[0].confidence == (table["default"] == "yes").mean()
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("card", model)
        assert store.load("card").predict(table).equals(train_scorecard(table, positive="yes").predict(table))
    inverted_predictions = train_scorecard(table, positive="no").predict(table)
    assert np.corrcoef(inverted_predictions["score"], model.predict(table)["score"])[0, 1] < -0.95


def test_uninformative_tables_give_only_base_rule():
    for columns, classes in [([[1, 1]], [0, 1]), ([[np.nan] * 80], [0, 1] * 40), ([range(80)], [0] * 80)]:
        assert len(ScorecardLearner().fit(build_dataset(columns, classes, labels=2)).rules) == 1


def test_invalid_input_error_names_column_or_option():
    table = loan_applications(300)
    with pytest.raises(DataError, match="'housing' has 4 classes"):
        train_scorecard(table, "housing")
    with pytest.raises(OptionError, match="`positive`"):
        train_scorecard(table, monotone="income=down")
    for name in ("base_odds", "points_to_double"):
        with pytest.raises(OptionError, match=f"`{name}`"):
            train_scorecard(table, **{name: 0})


def test_chunked_indexing_gives_same_scorecard(monkeypatch):
    loans = loan_applications(600)
    expected = train_scorecard(loans).body
    monkeypatch.setattr("rulewood.scorecard.logistic._MAX_CHUNK_ROWS", 256)
    assert train_scorecard(loans).body == expected
