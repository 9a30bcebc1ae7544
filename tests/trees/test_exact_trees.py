from collections import Counter
from functools import partial

import numpy as np
import polars as pl
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import rulewood
from rulewood.errors import OptionError
from rulewood.rules.counting import recount_rules
from rulewood.synthetic import loan_applications
from rulewood.training.job import TrainingJob
from rulewood.trees.exact.learners import C45Learner
from tests.support.oracle import find_matching_rules, generate_boundary_records
from tests.support.public_data import require_public_data
from tests.trees.test_histogram_tree import format_rule_texts

parametrize_algorithms = pytest.mark.parametrize("algorithm", ["id3", "c45", "cart"])
PRUNING_METHODS = ["none", "pessimistic", "cost-complexity", "reduced-error"]
# Weka 3.6.14 with default options: (leaf count on the full dataset, 10-fold accuracy in percent).
J48_RESULTS = {
    "classic/contact-lenses": (4, 83.3),
    "classic/iris": (5, 96.0),
    "classic/vote": (6, 96.3),
    "classic/soybean": (61, 91.5),
    "classic/labor": (3, 73.7),
    "classic/glass": (30, 66.8),
    "classic/hypothyroid": (15, 99.6),
    "classic/mushroom": (25, 100),
    "classic/car": (131, 92.4),
    "classic/kr-vs-kp": (31, 99.4),
    "classic/segment": (39, 96.9),
    "classic/breast-w": (14, 94.6),
    "credit/credit-g": (103, 70.5),
    "credit/credit-a": (30, 86.1),
}


def fit_model(columns, algorithm, **options):
    return rulewood.train(pl.DataFrame(columns), "y", algorithm, holdout=0, **options)


def generate_loans(row_count):
    """Generate loans with missing values, and the special codes and ordered category of `LOAN_OPTIONS`."""
    table = loan_applications(row_count, 0).rename({"default": "y"})
    row_index = pl.int_range(row_count)
    return table.with_columns(
        age=pl.when(row_index % 9 == 0)
        .then(-9)
        .when(row_index % 13 == 0)
        .then(40)
        .when(row_index % 7 > 0)
        .then("age"),
        housing=pl.when(row_index % 5 > 0).then("housing"),
        band=pl.Series(np.array(["low", "mid", "high"])[table["late_payments"].clip(0, 2)]),
    )


LOAN_OPTIONS = {"special": {"age": [-9, 40]}, "ordered": {"band": ["low", "mid", "high"]}}


def is_same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("numeric", [False, True])
@pytest.mark.parametrize("alpha", [0, 0.01])
def test_cart_splits_match_sklearn(seed, numeric, alpha):
    rng = np.random.default_rng(seed)
    x, weights = rng.normal(size=(600, 4)).astype(np.float32), rng.integers(1, 1000, 600) / 64
    y = x[:, 0] * x[:, 1] + x[:, 2] + rng.normal(size=600)
    y = y if numeric else np.digitize(y, [-1, 1])
    estimator_class = DecisionTreeRegressor if numeric else DecisionTreeClassifier
    reference = estimator_class(max_depth=4, ccp_alpha=alpha, random_state=0).fit(x, y, weights)
    frame = pl.DataFrame(x.astype(float)).with_columns(y=y, w=weights)
    model = fit_model(frame, "cart", max_depth=4, alpha=alpha, weight="w")
    predictions = model.predict(frame)
    assert is_same_partition(
        [answer.rules[0].id for answer in model.predict_many(frame.to_dicts())], reference.apply(x)
    )
    if numeric:
        assert predictions["value"].to_numpy() == pytest.approx(reference.predict(x))
    else:
        assert predictions["prediction"].cast(str).cast(int).to_list() == reference.predict(x).tolist()


def load_learner_and_dataset(name):
    path, job = require_public_data(f"{name}.arff"), TrainingJob.from_options("c45", {})
    return job.learner, job.read_dataset(path, read_last_column_name(path))[0]


def read_last_column_name(path):
    declarations = [line for line in path.read_text().splitlines() if line.lower().startswith("@attribute")]
    return declarations[-1].split()[1].strip("'")


def compute_ten_fold_accuracy(learner, dataset, seed):
    folds = np.empty(len(dataset), int)
    folds[np.lexsort([dataset.hash_groups(seed), dataset.class_indexes])] = np.arange(len(dataset)) % 10
    correct_count = 0
    for fold in range(10):
        recounted_rules = recount_rules(
            learner.fit(dataset.take_rows(folds != fold)), dataset.take_rows(folds == fold)
        )
        correct_count += sum(rule.counts[np.argmax(rule.probabilities)] for rule in recounted_rules.rules)
    return 100 * correct_count / len(dataset)


def test_c45_is_as_accurate_as_j48():
    accuracies = [compute_ten_fold_accuracy(*load_learner_and_dataset(name), seed=0) for name in J48_RESULTS]
    assert np.mean(accuracies) >= np.mean([accuracy for _, accuracy in J48_RESULTS.values()]) - 0.5


@pytest.mark.parametrize("name", ["classic/contact-lenses", "classic/iris", "classic/vote", "classic/car"])
def test_c45_leaf_count_matches_j48(name):
    learner, dataset = load_learner_and_dataset(name)
    assert len(learner.fit(dataset).rules) == J48_RESULTS[name][0]


@parametrize_algorithms
@pytest.mark.parametrize("prune", PRUNING_METHODS)
def test_exactly_one_rule_matches_and_counts_are_correct(algorithm, prune):
    table = generate_loans(400)
    model = fit_model(table, algorithm, prune=prune, max_depth=6, **LOAN_OPTIONS)
    for record in generate_boundary_records(model, table.row(1, named=True)):
        assert len(find_matching_rules(model.body.rules, record)) == 1
    expected_counts = Counter(
        (find_matching_rules(model.body.rules, row)[0].id, row["y"]) for row in table.to_dicts()
    )
    for rule in model.body.rules:
        assert rule.counts == tuple(expected_counts[rule.id, label] for label in model.schema.labels)


@parametrize_algorithms
@pytest.mark.parametrize("prune", PRUNING_METHODS[1:])
def test_pruning_removes_noise_and_keeps_signal(algorithm, prune):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (2000, 8))
    frame = pl.DataFrame(x).with_columns(y=x[:, 0] ^ (rng.random(2000) < 0.2))
    model = fit_model(frame, algorithm, prune=prune)
    assert 2 * len(model.body.rules) < len(fit_model(frame, algorithm, prune="none").body.rules)
    assert (model.predict(frame)["prediction"].cast(str).cast(int).to_numpy() == x[:, 0]).mean() > 0.95


@parametrize_algorithms
def test_growth_limits_are_enforced(algorithm):
    table = generate_loans(1500)
    for max_rules in (1, 3, 10):
        assert (
            1 + (max_rules > 1)
            <= len(fit_model(table, algorithm, max_rules=max_rules, prune="none").body.rules)
            <= max_rules
        )
        assert (
            len(fit_model(table, algorithm, max_rules=max_rules, prune="none", simplify=True).body.rules)
            <= max_rules
        )
    assert (
        max(
            len(rule.conditions) for rule in fit_model(table, algorithm, max_depth=2, prune="none").body.rules
        )
        == 2
    )
    numeric_table = table.select("late_payments", "y", x=pl.int_range(1500))
    assert (
        min(
            sum(rule.counts)
            for rule in fit_model(numeric_table, algorithm, min_leaf=40, prune="none").body.rules
        )
        >= 40
    )
    steps = []
    fit_model(table, algorithm, min_gain=0.01, trace=steps.append)
    assert min(candidate.gain for step in steps for candidate in step.candidates if candidate.chosen) >= 0.01


@parametrize_algorithms
def test_integer_weights_equal_repeated_rows(algorithm):
    table = generate_loans(300).with_columns(w=pl.int_range(300) % 3 + 1)
    repeated = table[np.repeat(np.arange(300), table["w"])].drop("w")
    weighted_model, repeated_model = (
        fit_model(table, algorithm, weight="w", prune="none"),
        fit_model(repeated, algorithm, prune="none"),
    )
    for actual, expected in zip(weighted_model.body.rules, repeated_model.body.rules, strict=True):
        assert (actual.conditions, actual.counts) == (expected.conditions, expected.counts)
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-5)


@parametrize_algorithms
@pytest.mark.parametrize("pair", [(16777216, 16777217), (1e308, 1.7e308), (1, 1 + 2**-52), (1e-6, 2e-6)])
def test_close_and_extreme_values_are_separated(algorithm, pair):
    frame = pl.DataFrame({"x": list(map(float, pair)) * 5, "y": ["a", "b"] * 5})
    assert fit_model(frame, algorithm).predict(frame)["prediction"].to_list() == ["a", "b"] * 5


@parametrize_algorithms
def test_unseen_category_follows_largest_nonmissing_branch(algorithm):
    model = fit_model(
        {"x": ["own"] * 9 + ["rent"] * 5 + [None] * 20, "y": ["a"] * 9 + ["b"] * 25}, algorithm, prune="none"
    )
    assert model.predict_one({"x": "boat"}).rules[0].id == model.predict_one({"x": "own"}).rules[0].id
    assert model.predict_one({"x": "boat"}).rules[0].id != model.predict_one({"x": "rent"}).rules[0].id


def test_id3_stops_at_pure_exhausted_and_empty_nodes():
    rows = ["aqn"] * 3 + ["apy"] * 2 + ["apn"] + ["bpy"] * 9 + ["bqy"] * 9 + ["bry"]
    model = fit_model(
        dict(zip(["first", "second", "y"], map(list, zip(*rows, strict=True)), strict=True)), "id3"
    )
    one_class, no_attribute_left, empty = (
        model.predict_one({"first": first, "second": second}) for first, second in ("bp", "ap", "ar")
    )
    counts = {rule.id: rule.counts for rule in model.body.rules}
    assert [
        (answer.prediction, counts[answer.rules[0].id]) for answer in (one_class, no_attribute_left, empty)
    ] == [
        ("y", (0, 19)),
        ("y", (1, 2)),
        ("n", (0, 0)),
    ]


def test_c45_distributes_missing_values_fractionally_in_training():
    steps = []
    columns = {"x": [*"aaaaaabb", None, None], "z": [*"ppppqqpqpq"], "y": [*"yyyyynnnnn"]}
    fit_model(columns, "c45", trace=steps.append, min_leaf=1)
    assert steps[0].candidates[0].gain == pytest.approx(0.8 * (0.95443 - 0.75 * 0.65002), abs=1e-5)
    assert steps[0].candidates[0].split_information == pytest.approx(1.37095, abs=1e-5)
    assert steps[1].counts == {"n": 2.5, "y": 5}


def test_option_of_another_pruning_method_is_rejected():
    with pytest.raises(OptionError, match="`confidence` applies only"):
        fit_model(generate_loans(60), "cart", confidence=0.1)


@pytest.mark.parametrize("algorithm", ["tree", "cart"])
@pytest.mark.parametrize(
    ("low", "high"), [(10.1, 20.3), (1e12 + 0.5, 1e12 + 1.5), (-1.5e99, 1.7e99), (1e-9, 2.5e-9)]
)
def test_step_function_is_fitted_at_any_scale(algorithm, low, high):
    model = fit_model({"x": range(40), "y": [low] * 25 + [high] * 15}, algorithm, number="y")
    assert [(rule.value, rule.counts) for rule in model.body.rules] == [(low, (25,)), (high, (15,))]
    assert "x < 25" in format_rule_texts(model)[0]


@pytest.mark.parametrize("seed", range(5))
def test_histogram_tree_finds_best_regression_split(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 30, (200, 1)), rng.normal(size=200)
    model = fit_model({"x": x[:, 0], "y": y}, "tree", max_depth=1, min_leaf=1, prune="none")
    expected = DecisionTreeRegressor(max_depth=1).fit(x, y).predict(x)
    assert model.predict(pl.DataFrame({"x": x[:, 0]}))["value"].to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize("noise", [1, 0.05])
def test_early_growth_stop_gives_same_tree_as_full_growth(noise, monkeypatch):
    rng = np.random.default_rng(0)
    first, second = rng.integers(6, size=(2, 400))
    table = pl.DataFrame({"a": first, "b": second, "c": rng.random(400)})
    table = table.with_columns(y=first + second / 3 + rng.normal(0, noise, 400))
    early_stopped_tree = rulewood.train(table, "y", "cart", holdout=0).body
    monkeypatch.setattr("rulewood.trees.exact.learners._MIN_NODE_LOSS_FACTORS", (0,))
    assert early_stopped_tree == rulewood.train(table, "y", "cart", holdout=0).body


@pytest.mark.parametrize("options", [{}, {"select": 3}])
def test_holdout_training_cap_affects_only_evaluation(monkeypatch, options):
    train_model = partial(
        rulewood.train, loan_applications(3000), "default", "c45", positive="yes", **options
    )
    uncapped = train_model()
    monkeypatch.setattr(C45Learner, "max_holdout_training_rows", 500)
    capped = train_model()
    assert "for a model of 500 of the rows" in capped.provenance.evaluation["method"]
    assert (capped.body, capped.provenance.data) == (uncapped.body, uncapped.provenance.data)


@parametrize_algorithms
def test_node_with_only_special_codes_and_missing_values_is_split(algorithm):
    columns = {"x": [-1, -2, -3, None, 5, 6] * 20, "y": list("abcdee") * 20}
    model = fit_model(columns, algorithm, special={"x": [-1, -2, -3]}, prune="none")
    assert model.predict(pl.DataFrame(columns))["prediction"].to_list()[:3] == list("abc")


@pytest.mark.parametrize("seed", range(30))
def test_first_cut_is_optimal_when_single_class_runs_are_skipped(seed):
    rng = np.random.default_rng(seed)
    x, weights, min_leaf = np.sort(rng.integers(400, size=120)), rng.integers(1, 5, 120), 1 + 4 * seed
    y = np.repeat(np.arange(12) % 3, rng.multinomial(108, np.ones(12) / 12) + 1)

    def compute_loss(cut):
        side_counts = [np.bincount(y[side], weights[side]) for side in (x < cut, x >= cut)]
        return sum(-counts[counts > 0] @ np.log(counts[counts > 0] / counts.sum()) for counts in side_counts)

    valid_cuts = [
        cut for cut in np.unique(x) if min_leaf <= weights[x < cut].sum() <= weights.sum() - min_leaf
    ]
    model = fit_model({"x": x, "y": y, "w": weights}, "id3", weight="w", min_leaf=min_leaf, max_depth=1)
    assert compute_loss(model.body.rules[0].conditions[0].high) == pytest.approx(
        min(map(compute_loss, valid_cuts))
    )
