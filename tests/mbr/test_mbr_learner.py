from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import rulewood
from rulewood.errors import ModelError, OptionError
from rulewood.mbr.distances import distances
from rulewood.mbr.learner import MbrLearner
from rulewood.synthetic import loan_applications
from tests.support import textbook
from tests.support.encoded import MIXED, build_dataset, generate_mixed_block, predict_probabilities


def test_votes_match_sklearn():
    rows, classes = make_classification(3000, n_informative=10, n_classes=3, random_state=0)
    reference = make_pipeline(MinMaxScaler(), KNeighborsClassifier(5)).fit(rows[:2500], classes[:2500])
    actual = predict_probabilities(
        MbrLearner(5, 0, weighting="equal"), build_dataset(rows[:2500].T, classes[:2500]), rows[2500:].T
    )
    np.testing.assert_allclose(actual.T, reference.predict_proba(rows[2500:]))


def train_notebook_model(**options):
    references = textbook.parse_table(textbook.NOTEBOOK)[[0, 2, 3, 5, 10, 12, 14, 15]]
    return rulewood.train(references, "購買筆記型電腦", "mbr", k=3, smoothing=0, holdout=0, **options)


QUERY_RECORD = {"年齡": 35, "婚姻": "已婚", "收入": 40}


def test_notebook_example_matches_textbook():
    model = train_notebook_model()
    expected = [1.2983, 1.0329, 0.1250, 0.4259, 0.4904, 1.0024, 1.0058, 1.2524]
    assert distances(model, QUERY_RECORD) == pytest.approx(expected, abs=5e-5)
    answer = model.predict_one(QUERY_RECORD)
    assert (answer.prediction, answer.probabilities) == ("否", pytest.approx({"否": 2 / 3, "是": 1 / 3}))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"difference": "absolute", "combination": "sum"}, 11 + 1 + 40),
        ({"difference": "squared", "combination": "sum"}, 121 + 1 + 1600),
        ({"difference": "absolute"}, (121 + 1 + 1600) ** 0.5),
        ({"combination": "normalised-sum"}, (11 / 24 + 1 + 40 / 58) / 3),
        ({"difference": "absolute", "combination": "normalised-sum"}, 52 / (24 + 1 + 58)),
        ({"combination": "sum", "feature_weight": {"婚姻": 0, "年齡": 2}}, 22 / 24 + 40 / 58),
        ({"difference": "absolute", "combination": "sum", "rescale": "min-max"}, 11 / 24 + 1 + 40 / 58),
    ],
)
def test_distance_to_first_reference_matches_formula(options, expected):
    assert distances(train_notebook_model(**options), QUERY_RECORD)[0] == pytest.approx(expected)


def test_regression_matches_sklearn():
    rows = np.random.default_rng(0).normal(size=(700, 4))
    table = pl.DataFrame(rows, schema=[*"abcy"])
    options = {"difference": "absolute", "combination": "sum", "vote": "distance", "weighting": "equal"}
    model = rulewood.train(table[:600], "y", "mbr", k=4, holdout=0, **options)
    reference = KNeighborsRegressor(4, weights="distance", p=1).fit(rows[:600, :3], rows[:600, 3])
    np.testing.assert_allclose(model.predict(table[590:])["value"], reference.predict(rows[590:, :3]))


def test_tuning_improves_auc_on_noisy_data():
    train_table, test_table = loan_applications(3000, 0), loan_applications(3000, 1)
    untuned_auc, tuned_auc = (
        roc_auc_score(
            test_table["default"],
            rulewood.train(train_table, "default", "mbr", holdout=0, **options).predict(test_table)["p_yes"],
        )
        for options in ({"k": 5, "weighting": "equal"}, {})
    )
    assert tuned_auc > untuned_auc + 0.05


def test_balanced_references_have_equal_class_weights():
    rng = np.random.default_rng(0)
    classes, weights = rng.choice([0, 0, 0, 1, 1, 3], 300), rng.integers(1, 4, 300)
    predictor = MbrLearner(references="balanced").fit(
        build_dataset(rng.random((2, 300)), classes, weights=weights)
    )
    min_class_weight = weights[classes == 3].sum()
    assert np.bincount(predictor.targets.astype(int), predictor.weights).tolist() == [
        min_class_weight,
        min_class_weight,
        0,
        min_class_weight,
    ]


@pytest.mark.parametrize("k", [None, 3])
def test_condensed_references_classify_every_dropped_row_correctly(k):
    block = np.random.default_rng(0).random((2, 3000))
    dataset = build_dataset(block, (block[0] > block[1]).astype(int))
    predictor = MbrLearner(k, 0, references="condensed").fit(dataset)
    dropped = ~np.isin(block[0], predictor.values[0])
    assert dropped.mean() > 0.9
    assert (predictor.compile(dataset.schema).score(block).prediction == dataset.class_indexes)[dropped].all()


@pytest.mark.parametrize(
    "options",
    [{"feature_weight": "年齡=-1"}, {"feature_weight": dict.fromkeys(QUERY_RECORD, 0)}, {"vote": "loud"}],
)
def test_invalid_option_error_names_option(options):
    with pytest.raises(OptionError, match=r"`feature_weight`|`vote`"):
        train_notebook_model(**options)


def test_evenly_split_duplicates_give_half_regardless_of_base_rate():
    dataset = build_dataset([[1] * 10 + list(range(5, 35))], [0] * 5 + [1] * 35)
    assert predict_probabilities(MbrLearner(k=3), dataset, [[1]])[:, 0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "pair",
    [(16777216, 16777217), (1e308, 1.7e308), (-1.7e308, 1.7e308), (1, 1 + 2**-52), (0, 5e-324), (1, np.nan)],
)
def test_close_and_extreme_values_are_separated(pair):
    probabilities = predict_probabilities(MbrLearner(k=1), build_dataset([pair * 2], [0, 1, 0, 1]), [pair])
    assert probabilities.argmax(axis=0).tolist() == [0, 1]
    assert (probabilities > 0).all()


def test_query_with_overflowing_distance_gets_base_rate():
    probabilities = predict_probabilities(
        MbrLearner(k=1), build_dataset([[0, 1e-9, 2e-9, 3e-9]], [0, 1, 1, 1]), [[1e308, -1e308]]
    )
    np.testing.assert_allclose(probabilities[1], 0.75)


def test_constant_column_does_not_affect_predictions():
    dataset = build_dataset([[-3, -2, -1, 0], [7] * 4], [0, 0, 1, 1])
    assert predict_probabilities(MbrLearner(1, 0), dataset, [[-3, -3, 0], [7, 1e308, -5]])[1].tolist() == [
        0,
        0,
        1,
    ]


def test_integer_weights_equal_repeated_rows():
    rng = np.random.default_rng(0)
    block, classes, weights = (
        generate_mixed_block(rng, 300, 0.1),
        rng.integers(2, size=300),
        rng.integers(1, 4, 300),
    )
    queries = generate_mixed_block(rng, 100, 0.1, include_unseen=True)
    repeated = build_dataset(block.repeat(weights, axis=1), classes.repeat(weights), MIXED)
    np.testing.assert_array_equal(
        predict_probabilities(MbrLearner(), build_dataset(block, classes, MIXED, weights), queries),
        predict_probabilities(MbrLearner(), repeated, queries),
    )


def test_weak_signal_for_rare_class_beats_base_rate():
    rng = np.random.default_rng(0)
    block = rng.normal(size=(3, 20_000))
    classes = (rng.random(20_000) < 1 / (1 + np.exp(3 - block[0]))).astype(int)
    probabilities = predict_probabilities(
        MbrLearner(), build_dataset(block[:, :10_000], classes[:10_000]), block[:, 10_000:]
    )
    assert log_loss(classes[10_000:], probabilities.T) < log_loss(classes[10_000:], [classes.mean()] * 10_000)


@pytest.mark.parametrize(
    "overrides", [{"targets": np.array([0.0, 2.0])}, {"weights": np.zeros(2)}, {"values": np.zeros((1, 3))}]
)
def test_inconsistent_reference_arrays_are_rejected(overrides):
    dataset = build_dataset([[1, 2]], [0, 1])
    with pytest.raises(ModelError, match="reference row"):
        replace(MbrLearner().fit(dataset), **overrides).compile(dataset.schema)
