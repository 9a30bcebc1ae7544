from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.naive_bayes import CategoricalNB, GaussianNB

import rulewood
from rulewood.bayes.learner import BayesLearner
from rulewood.bayes.predictor import NaiveBayes
from rulewood.bayes.settings import BayesSettings
from rulewood.core.schema import Feature, FeatureKind
from rulewood.errors import ModelError
from rulewood.stats.contingency import build_count_table
from rulewood.stats.softmax import apply_softmax
from tests.support import textbook
from tests.support.encoded import MIXED, build_dataset, generate_mixed_block, predict_probabilities


def build_category_features(feature_count, category_count):
    return [
        Feature(f"x{index}", FeatureKind.CATEGORY, tuple("abcdefghij"[:category_count]))
        for index in range(feature_count)
    ]


def get_bin_label(feature, cuts, value):
    if np.isnan(value):
        return "missing"
    if feature.is_numeric and value not in feature.special_codes:
        return f"bin {sum(value >= cut for cut in cuts)}"
    return f"value {value}"


def compute_reference_probabilities(dataset, cuts, smoothing, queries):
    """Compute naive Bayes probabilities directly from the rows, without count tables or logarithms."""
    class_weights = np.eye(len(dataset.schema.labels))[dataset.class_indexes] * dataset.weights[:, None]
    products = np.tile(class_weights.sum(axis=0), (queries.shape[1], 1))
    for index, feature in enumerate(dataset.schema.features):
        train_bins = [get_bin_label(feature, cuts[index], value) for value in dataset.get_column(index)]
        for product, value in zip(products, queries[index], strict=True):
            if (query_bin := get_bin_label(feature, cuts[index], value)) in train_bins:
                bin_weights = class_weights[[train_bin == query_bin for train_bin in train_bins]].sum(axis=0)
                product *= (bin_weights + smoothing) / (
                    class_weights.sum(axis=0) + smoothing * len(set(train_bins))
                )
    return (products / products.sum(axis=1, keepdims=True)).T


@pytest.mark.parametrize("seed", range(25))
def test_probabilities_are_products_of_smoothed_frequencies(seed):
    rng = np.random.default_rng(seed)
    row_count, smoothing = rng.choice([2, 30, 200]), rng.choice([0.1, 1, 5])
    class_count = 4 if seed % 2 else 2
    block, weights = generate_mixed_block(rng, row_count, rng.choice([0, 0.2])), rng.random(row_count) + 0.1
    dataset = build_dataset(
        block, rng.integers(min(class_count, 3), size=row_count), MIXED, weights, labels=class_count
    )
    cuts = [
        tuple(np.unique(rng.integers(-20, 20, rng.integers(30)) / 2)) if feature.is_numeric else ()
        for feature in MIXED
    ]
    tables = tuple(build_count_table(dataset, index, feature_cuts) for index, feature_cuts in enumerate(cuts))
    predictor = NaiveBayes(tables[0].counts.sum(axis=0), tables, BayesSettings(smoothing))
    scorer, input_mask = (
        predictor.compile(dataset.schema),
        [feature.name in predictor.feature_names for feature in MIXED],
    )
    queries = generate_mixed_block(rng, 60, 0.2, include_unseen=True)
    result = scorer.score(queries[input_mask])
    np.testing.assert_allclose(
        result.probabilities, compute_reference_probabilities(dataset, cuts, smoothing, queries)
    )
    np.testing.assert_array_equal(result.prediction, result.probabilities.argmax(axis=0))
    single_row_results = [
        scorer.score(queries[input_mask][:, [row]].copy()).probabilities for row in range(60)
    ]
    np.testing.assert_array_equal(np.hstack(single_row_results), result.probabilities)


def test_categorical_probabilities_match_sklearn():
    rng = np.random.default_rng(0)
    rows = rng.integers(4, size=(1500, 6))
    classes = (rows[:, 0] + rows[:, 1] + rng.integers(3, size=1500)) // 3
    actual = predict_probabilities(
        BayesLearner(), build_dataset(rows.T, classes, build_category_features(6, 4)), rows.T
    )
    np.testing.assert_allclose(actual.T, CategoricalNB().fit(rows, classes).predict_proba(rows))


def test_notebook_example_matches_textbook():
    cuts = {"年齡": [30], "收入": [30, 50]}
    table = textbook.parse_table(textbook.NOTEBOOK)
    model = rulewood.train(table, "購買筆記型電腦", "bayes", discretize=cuts, smoothing=0, holdout=0)
    answer = model.predict_one({"年齡": 35, "婚姻": "已婚", "收入": 40})
    assert (answer.prediction, answer.probabilities["是"]) == ("否", pytest.approx(0.16168, abs=1e-5))
    predictor = model.body.inner
    assert model.schema.labels == ("否", "是")
    married_index = model.schema["婚姻"].categories.index("已婚")
    likelihoods = [
        count_table.counts[bin_index] / predictor.class_counts
        for count_table, bin_index in zip(predictor.tables, [1, married_index, 1], strict=True)
    ]
    assert predictor.class_counts / 16 * np.prod(likelihoods, axis=0) == pytest.approx(
        [0.1215278, 0.0234375], abs=1e-7
    )


def test_gaussian_probabilities_match_sklearn():
    rng = np.random.default_rng(0)
    classes, weights = rng.integers(3, size=500), rng.random(500) + 0.5
    rows = rng.normal(classes[:, None], 1 + classes[:, None], (500, 3)) * [1, 1e-6, 1e3] + [1e6, 0, 0]
    actual = predict_probabilities(
        BayesLearner(gaussian=True), build_dataset(rows.T, classes, weights=weights), rows.T
    )
    expected = GaussianNB(var_smoothing=0).fit(rows, classes, weights).predict_proba(rows)
    np.testing.assert_allclose(actual.T, expected, rtol=1e-6)


def test_variance_floor_is_per_feature():
    dataset = build_dataset([[0, 0, 2, 2], [0, 1e9, 0, 1e9], [0.1] * 4], [0, 0, 1, 1])
    learner = BayesLearner(gaussian=True, variance_floor=0.25)
    assert learner.fit(dataset).feature_names == {"x0", "x1"}
    probabilities = predict_probabilities(learner, dataset, [[1.25, np.nan, 1e308], [5, 5, -1e308]])
    assert probabilities[1] == pytest.approx([1 / (1 + np.exp(-2)), 0.5, 0.5])


def test_special_code_is_excluded_from_gaussian():
    dataset = build_dataset(
        [[1, 2, 3, -9, -9, -9]], [0, 0, 0, 1, 1, 1], [Feature("x", special_codes=(-9.0,))]
    )
    assert predict_probabilities(BayesLearner(gaussian=True), dataset, [[-9, 2]])[1] == pytest.approx(
        [0.8, 0.2]
    )


def test_400_small_likelihoods_do_not_underflow():
    dataset = build_dataset(
        [list(range(10)) * 2] * 400, [0] * 10 + [1] * 10, build_category_features(400, 10)
    )
    result = BayesLearner().fit(dataset).compile(dataset.schema).score(np.zeros((400, 1)))
    assert result.probabilities[:, 0].tolist() == [0.5, 0.5]
    assert result.prediction[0] == 0


def test_zero_likelihood_for_every_class_still_gives_probabilities():
    dataset = build_dataset([[0, 1, 1], [0, 1, 1]], [0, 1, 1], build_category_features(2, 2))
    np.testing.assert_allclose(
        predict_probabilities(BayesLearner(0), dataset, [[0, 0], [1, 0]]), [[1 / 3, 1], [2 / 3, 0]]
    )


@pytest.mark.parametrize(
    "pair",
    [(16777216, 16777217), (1e308, 1.7e308), (-1.7e308, 1.7e308), (1, 1 + 2**-52), (0, 5e-324), (1, np.nan)],
)
def test_close_and_extreme_values_are_separated(pair):
    probabilities = predict_probabilities(BayesLearner(), build_dataset([pair * 2], [0, 1, 0, 1]), [pair])
    np.testing.assert_allclose(probabilities[1], [0.25, 0.75])


def test_cuts_follow_class_boundaries_and_ignore_noise():
    rng = np.random.default_rng(0)
    block = rng.integers(100, size=(2, 2000))
    dataset = build_dataset(block, ((block[0] >= 30) & (block[0] < 40)).astype(int))
    assert [table.cuts for table in BayesLearner().fit(dataset).tables] == [(30, 40), ()]
    assert BayesLearner(bins=2).fit(dataset).tables[0].cuts == (40,)


def test_integer_weights_equal_repeated_rows():
    rng = np.random.default_rng(0)
    block, weights = generate_mixed_block(rng, 300, 0.1), rng.integers(1, 4, 300)
    classes = (block[0] > rng.normal(0, 3, 300)).astype(int)
    weighted = BayesLearner().fit(build_dataset(block, classes, MIXED, weights))
    repeated = BayesLearner().fit(
        build_dataset(block.repeat(weights, axis=1), classes.repeat(weights), MIXED)
    )
    assert weighted.tables[0].cuts
    for actual, expected in zip(weighted.tables, repeated.tables, strict=True):
        assert (actual.cuts, actual.counts.tolist()) == (expected.cuts, expected.counts.tolist())


def test_correlated_features_still_beat_base_rate():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=6000)
    classes = (signal + rng.normal(0, 2, 6000) > 1).astype(int)
    block = signal + rng.normal(0, 0.1, (12, 6000))
    probabilities = predict_probabilities(
        BayesLearner(), build_dataset(block[:, :3000], classes[:3000]), block[:, 3000:]
    )
    assert log_loss(classes[3000:], probabilities.T) < log_loss(classes[3000:], [classes.mean()] * 3000)


def test_count_table_with_wrong_shape_is_rejected():
    dataset = build_dataset([[1, 2]], [0, 1])
    predictor = BayesLearner().fit(dataset)
    with pytest.raises(ModelError, match="'x0'"):
        replace(predictor, tables=(replace(predictor.tables[0], cuts=(1.0, 2.0, 3.0)),)).compile(
            dataset.schema
        )


def test_softmax_matches_scipy():
    logits = np.random.default_rng(0).normal(size=(3, 5000)) * np.geomspace(1e-9, 1e4, 5000)
    logits[0, ::7] = -np.inf
    expected = softmax(logits, axis=0)
    np.testing.assert_array_equal(apply_softmax(logits), expected.argmax(axis=0))
    np.testing.assert_allclose(logits, expected, rtol=2e-15, atol=1e-300)


def test_50_000_categories_match_sklearn():
    codes = np.arange(120_001) % 50_000
    classes = np.random.default_rng(0).integers(3, size=len(codes))
    dataset = build_dataset(
        [codes], classes, [Feature("x", FeatureKind.CATEGORY, tuple(map(str, range(50_000))))]
    )
    expected = CategoricalNB().fit(codes[:, None], classes).predict_proba(codes[:, None])
    np.testing.assert_allclose(predict_probabilities(BayesLearner(), dataset, [codes]).T, expected)


def test_uninformative_feature_is_not_an_input():
    dataset = build_dataset([[1, 1, 1, 1], [0, 1, 0, 1], [1, np.nan, 1, np.nan]], [0, 1, 0, 1])
    assert BayesLearner().fit(dataset).feature_names == {"x1", "x2"}
