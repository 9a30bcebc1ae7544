import numpy as np
import pytest
from scipy.stats import ks_2samp
from sklearn import metrics

from rulewood.stats.metrics import compute_classification_metrics, compute_regression_metrics


def generate_tied_probabilities(class_count):
    rng = np.random.default_rng(class_count)
    targets, weights = rng.integers(class_count, size=300), rng.random(300)
    probabilities = rng.integers(1, 4, (300, class_count)) + np.eye(class_count)[targets]
    return targets, probabilities / probabilities.sum(axis=1, keepdims=True), weights


@pytest.mark.parametrize("class_count", [2, 4])
def test_classification_metrics_match_scikit_learn(class_count):
    targets, probabilities, weights = generate_tied_probabilities(class_count)
    actual, predictions, weight_kwargs = (
        compute_classification_metrics(targets, probabilities.T, weights),
        probabilities.argmax(1),
        {"sample_weight": weights},
    )
    scores = probabilities[:, 1] if class_count == 2 else probabilities
    expected = {
        "auc": metrics.roc_auc_score(targets, scores, multi_class="ovr", **weight_kwargs),
        "log_loss": metrics.log_loss(targets, probabilities, **weight_kwargs),
        "brier": metrics.brier_score_loss(targets, scores, **weight_kwargs),
        "accuracy": metrics.accuracy_score(targets, predictions, **weight_kwargs),
        "error_rate": metrics.zero_one_loss(targets, predictions, **weight_kwargs),
        "mcc": metrics.matthews_corrcoef(targets, predictions, **weight_kwargs),
        "f1": metrics.f1_score(targets, predictions, average="macro", **weight_kwargs),
        "ppv": metrics.precision_score(targets, predictions, average="macro", **weight_kwargs),
    }
    assert {name: getattr(actual, name) for name in expected} == pytest.approx(expected)
    assert np.allclose(actual.confusion, metrics.confusion_matrix(targets, predictions, **weight_kwargs))


@pytest.mark.parametrize(("class_count", "positive"), [(2, 0), (2, 1), (4, 2)])
def test_one_vs_rest_metrics_match_scikit_learn(class_count, positive):
    targets, probabilities, _ = generate_tied_probabilities(class_count)
    actual = compute_classification_metrics(targets, probabilities.T, None, positive)
    is_positive, predictions, scores = (
        targets == positive,
        probabilities.argmax(1) == positive,
        probabilities[:, positive],
    )
    (npv, ppv), (specificity, tpr), (_, f1), _ = metrics.precision_recall_fscore_support(
        is_positive, predictions
    )
    expected = {"tpr": tpr, "fpr": 1 - specificity, "specificity": specificity, "f1": f1}
    expected |= {
        "ppv": ppv,
        "npv": npv,
        "fdr": 1 - ppv,
        "ks": ks_2samp(scores[is_positive], scores[~is_positive]).statistic,
    }
    for result in (actual, actual.per_class[positive]):
        assert {name: getattr(result, name) for name in expected} == pytest.approx(expected)
    assert actual.per_class[positive].mcc == pytest.approx(
        metrics.matthews_corrcoef(is_positive, predictions)
    )
    assert actual.per_class[positive].auc == pytest.approx(metrics.roc_auc_score(is_positive, scores))


def test_gains_accumulate_by_rank_and_average_ties():
    rng = np.random.default_rng(0)
    scores = rng.random(200)
    targets = (rng.random(200) < scores).astype(int)
    actual = compute_classification_metrics(targets, np.array([1 - scores, scores]), None, 1)
    expected_gains = targets[np.argsort(-scores)].cumsum()[19::20] / targets.sum()
    assert actual.per_class[1].gains == pytest.approx(expected_gains)
    assert actual.lift == pytest.approx(expected_gains[0] * 10)
    assert compute_classification_metrics(
        np.sort(targets), np.full((2, 200), 0.5), None, 1
    ).lift == pytest.approx(1)


def test_regression_metrics_match_scikit_learn():
    targets, values, weights = np.random.default_rng(0).random((3, 100))
    actual = compute_regression_metrics(targets, values, weights)
    reference_metrics = metrics.mean_absolute_error, metrics.root_mean_squared_error, metrics.r2_score
    assert [actual.mae, actual.rmse, actual.r2] == pytest.approx(
        [metric(targets, values, sample_weight=weights) for metric in reference_metrics]
    )


def test_undefined_metrics_are_none():
    actual = compute_classification_metrics(np.array([1, 1]), np.array([[0.2, 0.4], [0.8, 0.6]]), None, 1)
    assert {actual.auc, actual.ks, actual.lift, actual.mcc, actual.fpr, actual.npv} == {None}
    assert actual.tpr == 1
    assert compute_regression_metrics(np.full(3, 0.1), np.zeros(3), None).r2 is None
