"""Tests of distillation, lookahead, and the `min_support` and `monotone` constraints."""

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss, roc_auc_score

import rulewood
from rulewood.errors import OptionError
from rulewood.synthetic import loan_applications
from rulewood.training.job import TrainingJob
from rulewood.trees.size_selection import build_validation_folds
from tests.support.oracle import find_matching_rules

GRADES = list("edcba")
TEST_LOANS = loan_applications(20_000, 99)


def train_tree(table, target="y", **options):
    return rulewood.train(table, target, holdout=0, **options)


def test_distilled_tree_outranks_greedy_tree_and_is_calibrated(monkeypatch):
    labels = (TEST_LOANS["default"] == "yes").to_numpy()

    def train_and_predict():
        models = (train_tree(loan_applications(1000, seed), "default", max_rules=32) for seed in range(4))
        return np.array([model.predict(TEST_LOANS)["p_yes"] for model in models])

    distilled = train_and_predict()
    monkeypatch.setattr("rulewood.trees.histogram.learner._try_distillation", lambda *_: None)
    greedy = train_and_predict()
    assert (
        np.mean(
            [
                roc_auc_score(labels, a) - roc_auc_score(labels, b)
                for a, b in zip(distilled, greedy, strict=True)
            ]
        )
        > 0.01
    )
    assert sum(log_loss(labels, probabilities) for probabilities in distilled) < sum(
        log_loss(labels, probabilities) for probabilities in greedy
    )
    bands = np.digitize(distilled, [0.1, 0.2, 0.3, 0.5])
    for band in range(5):
        assert (distilled - labels)[bands == band].mean() == pytest.approx(0, abs=0.06)


@pytest.mark.parametrize("row_count", [600, 6000])
@pytest.mark.parametrize("prune", ["validation", "none"])
@pytest.mark.parametrize("min_support", [0.01, 0.1])
def test_min_support_excludes_synthetic_distillation_rows(row_count, prune, min_support):
    loans = loan_applications(row_count)
    rules = train_tree(loans, "default", min_support=min_support, prune=prune, max_rules=20).body.rules
    expected_counts = {rule.id: [0, 0] for rule in rules}
    for record in loans.to_dicts():
        (rule,) = find_matching_rules(rules, record)
        expected_counts[rule.id][record["default"] == "yes"] += 1
    assert expected_counts == {rule.id: list(rule.counts) for rule in rules}
    assert min(map(sum, expected_counts.values())) >= min_support * row_count
    assert len(rules) > 3


def test_min_support_uses_sample_weights():
    loans = loan_applications(2000).with_columns(w=0.5 + pl.col("age") / 10)
    rules = train_tree(loans, "default", min_support=0.05, weight="w").body.rules
    assert len(rules) > 3
    assert min(sum(rule.counts) for rule in rules) >= 0.05 * loans["w"].sum() - 0.01


def test_lookahead_beats_greedy_splits_on_large_table(monkeypatch):
    features, classes = make_classification(140_000, 20, n_informative=10, flip_y=0.05, random_state=3)
    table = pl.DataFrame(features).with_columns(y=classes)

    def compute_test_loss():
        model = train_tree(table.head(110_000), max_rules=32, prune="none")
        return log_loss(classes[110_000:], model.predict(table.tail(30_000))["p_1"])

    lookahead_loss = compute_test_loss()
    monkeypatch.setattr("rulewood.trees.histogram.learner._LOOKAHEAD_LEVELS", 0)
    assert lookahead_loss < compute_test_loss()


def generate_nonmonotonic_table(row_count, seed):
    """Generate synthetic rows whose risk trends up in `a` and down in `b` and `grade`, non-monotonically."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, row_count)).round(2)
    grade, shop = rng.integers(5, size=(2, row_count))
    risk = a * (1 + c) + np.sin(4 * a) - b + np.cos(3 * b) * (shop - 2) - 0.4 * grade + (grade == 3)
    b[rng.random(row_count) < 0.1] = -9
    table = pl.DataFrame(
        {"a": a, "b": b, "c": c, "grade": np.take(GRADES, grade), "shop": np.take(list("vwxyz"), shop)}
    )
    nullable_columns = (pl.when(pl.Series(rng.random(row_count) > 0.1)).then(name) for name in table.columns)
    return table.with_columns(*nullable_columns, y=risk + rng.logistic(size=row_count))


def compute_output_deltas(model, column, values, output):
    """Return the change in `output` between consecutive `values` of `column`, for generated records."""
    records = generate_nonmonotonic_table(300, 77).with_columns(
        pl.col("shop").replace("v", "unseen"), pl.col("grade").replace("c", "unseen")
    )
    predictions = model.predict(
        records.drop(column).join(pl.DataFrame({column: values}), how="cross", maintain_order="left_right")
    )
    return np.diff(predictions[output].to_numpy().reshape(len(records), -1))


@pytest.mark.parametrize("positive", ["high", "low", None])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prune": "none", "max_rules": 150},
        {"fill": "mode", "clip": "0.05"},
        {"discretize": "equal-frequency:8", "merge": "grade=top:a,b"},
    ],
    ids=str,
)
def test_monotone_constraints_hold_for_generated_inputs(positive, options):
    table, output = generate_nonmonotonic_table(3000, 0), f"p_{positive}" if positive else "value"
    if positive:
        table = table.with_columns(y=pl.when(pl.col("y") > 0).then(pl.lit("high")).otherwise(pl.lit("low")))
    options = options | {"positive": positive, "ordered": {"grade": GRADES}, "special": {"b": -9}}
    signs = {"a": 1, "b": -1, "grade": -1} if positive != "low" else {"a": -1, "b": 1, "grade": 1}
    model = train_tree(
        table, monotone={name: "up" if sign > 0 else "down" for name, sign in signs.items()}, **options
    )
    unconstrained_model, numeric_values = train_tree(table, **options), [-1e9, *np.arange(-4, 4, 0.02), 1e9]
    for name, sign in signs.items():
        deltas = sign * compute_output_deltas(
            model, name, GRADES if name == "grade" else numeric_values, output
        )
        assert deltas.min() >= 0
        assert name == "grade" or deltas.max() > 0
    assert (signs["b"] * compute_output_deltas(unconstrained_model, "b", numeric_values, output)).min() < 0


def test_valid_monotone_constraint_barely_increases_loss():
    loans = loan_applications(5000)
    constraints = {"income": "down", "amount": "up", "late_payments": "up"}
    unconstrained_loss, constrained_loss = (
        log_loss(
            TEST_LOANS["default"],
            train_tree(loans, "default", positive="yes", max_rules=32, monotone=monotone).predict(TEST_LOANS)[
                "p_yes"
            ],
        )
        for monotone in (None, constraints)
    )
    assert constrained_loss < unconstrained_loss + 0.005


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monotone": "income=down"}, "`positive`"),
        ({"monotone": "housing=up", "positive": "yes"}, "needs an order"),
        ({"monotone": "income=sideways", "positive": "yes"}, "income=up or income=down"),
        ({"min_support": 1.5}, "`min_support`"),
    ],
)
def test_invalid_constraints_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        train_tree(loan_applications(200), "default", **options)


def test_time_column_gives_period_folds_latest_first():
    months = np.random.default_rng(0).permutation(np.arange(1000) % 10)
    loans = loan_applications(1000).with_columns(month=months, half=months // 5)

    def list_months_by_fold(time_column, ignored_column):
        dataset, _ = TrainingJob.from_options(
            "tree", {"time": time_column, "ignore": ignored_column}
        ).read_dataset(loans, "default")
        return [set(months[fold]) for fold in build_validation_folds(dataset)]

    assert list_months_by_fold("month", "half") == [{8, 9}, {6, 7}, {4, 5}, {2, 3}, {0, 1}]
    assert list_months_by_fold("half", "month") == [set(range(10))] * 5
