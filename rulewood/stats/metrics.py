"""Classification and regression metrics. A metric whose denominator is zero is None.

scikit-learn has most of these, but importing it would double the time of a small training job.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from rulewood.utils.array_types import BoolArray, FloatArray, IntArray

DECILES = np.arange(1, 11) / 10


@dataclass(frozen=True)
class OneVsRestRates:
    """The metrics of one class against all other classes."""

    tpr: float | None
    fpr: float | None
    specificity: float | None
    ppv: float | None
    npv: float | None
    fdr: float | None
    f1: float | None
    ks: float | None
    lift: float | None
    """The lift in the top decile of predicted probability."""

    def to_dict(self) -> dict[str, Any]:
        """Serialize the metrics under the keys that `provenance.evaluation` stores."""
        return {
            "tpr": self.tpr,
            "fpr": self.fpr,
            "specificity": self.specificity,
            "ppv": self.ppv,
            "npv": self.npv,
            "fdr": self.fdr,
            "f1": self.f1,
            "ks": self.ks,
            "lift": self.lift,
        }


@dataclass(frozen=True)
class PerClassMetrics(OneVsRestRates):
    """The one-vs-rest metrics of one class, with its total row weight as `rows`."""

    rows: float
    mcc: float | None
    auc: float | None
    gains: list[float] | None
    """The cumulative fraction of the class captured at each decile of predicted probability, highest first.
    """

    def to_dict(self) -> dict[str, Any]:
        """Serialize the metrics under the keys that `provenance.evaluation` stores."""
        return super().to_dict() | {
            "rows": self.rows,
            "mcc": self.mcc,
            "auc": self.auc,
            "gains": self.gains,
        }


@dataclass(frozen=True)
class ClassificationMetrics(OneVsRestRates):
    """A classifier's metrics. The rates are the positive class's, or else macro averages where defined."""

    accuracy: float
    error_rate: float
    majority_accuracy: float
    """The accuracy of always predicting the majority class."""
    auc: float | None
    """The macro-averaged one-vs-rest AUC. None unless at least two classes occur."""
    mcc: float | None
    log_loss: float
    brier: float
    confusion: list[list[float]]
    """A row for each true class, and a column for each predicted one."""
    per_class: list[PerClassMetrics]

    def to_dict(self) -> dict[str, Any]:
        """Serialize all but `per_class`, which needs the labels, under the stored keys."""
        return super().to_dict() | {
            "accuracy": self.accuracy,
            "error_rate": self.error_rate,
            "majority_accuracy": self.majority_accuracy,
            "auc": self.auc,
            "gini": None if self.auc is None else 2 * self.auc - 1,
            "mcc": self.mcc,
            "log_loss": self.log_loss,
            "brier": self.brier,
            "confusion": self.confusion,
        }


@dataclass(frozen=True)
class RegressionMetrics:
    """A regression model's metrics. `r2` is None if the target is constant."""

    mae: float
    rmse: float
    r2: float | None
    baseline_rmse: float
    """The RMSE of always predicting the mean."""

    def to_dict(self) -> dict[str, Any]:
        """Serialize the metrics under the keys that `provenance.evaluation` stores."""
        return {
            "mae": self.mae,
            "rmse": self.rmse,
            "r2": self.r2,
            "baseline_rmse": self.baseline_rmse,
        }


class RankingCurve(NamedTuple):
    """Cumulative class weights from 0, at each unique score in descending order. Ties form one step."""

    cumulative_positives: FloatArray
    cumulative_negatives: FloatArray

    @classmethod
    def from_scores(cls, is_positive: BoolArray, scores: FloatArray, weights: FloatArray) -> Self | None:
        """Build the curve, or return None unless there are both positive and negative rows."""
        if is_positive.all() or not is_positive.any():
            return None
        ranks = np.unique(-scores, return_inverse=True)[1] + 1
        return cls(*(np.bincount(ranks, weights * mask).cumsum() for mask in (is_positive, ~is_positive)))

    @property
    def tpr(self) -> FloatArray:
        return self.cumulative_positives / float(self.cumulative_positives[-1])

    @property
    def fpr(self) -> FloatArray:
        return self.cumulative_negatives / float(self.cumulative_negatives[-1])

    @property
    def population_fraction(self) -> FloatArray:
        """The cumulative fraction of the total weight at each point."""
        cumulative_weights = self.cumulative_positives + self.cumulative_negatives
        return cumulative_weights / float(cumulative_weights[-1])


def compute_classification_metrics(
    class_indexes: IntArray,
    probabilities: FloatArray,
    weights: FloatArray | None,
    positive: int | None = None,
) -> ClassificationMetrics:
    """Compute weighted classification metrics.

    Args:
        class_indexes: The true class of each row.
        probabilities: The predicted probabilities, shaped (classes, rows).
        weights: The row weights, or None for equal weights.
        positive: The index of the class whose rates to report, or None for macro averages.
    """
    class_count = len(probabilities)
    weights = np.ones(len(class_indexes)) if weights is None else weights
    flat_indexes = class_indexes * class_count + probabilities.argmax(axis=0)
    confusion = (
        np.bincount(flat_indexes, weights, class_count * class_count)
        .astype(float)
        .reshape(class_count, class_count)
    )
    per_class = [
        _compute_one_vs_rest(
            confusion,
            class_index,
            RankingCurve.from_scores(class_indexes == class_index, probabilities[class_index], weights),
        )
        for class_index in range(class_count)
    ]
    averaged_classes = per_class if positive is None else [per_class[positive]]
    true_class_probabilities = probabilities[class_indexes, np.arange(len(class_indexes))]
    squared_errors = np.einsum("cr,cr->r", probabilities, probabilities) - 2 * true_class_probabilities + 1
    accuracy = float(confusion.trace() / confusion.sum())
    return ClassificationMetrics(
        tpr=_average_defined([rates.tpr for rates in averaged_classes]),
        fpr=_average_defined([rates.fpr for rates in averaged_classes]),
        specificity=_average_defined([rates.specificity for rates in averaged_classes]),
        ppv=_average_defined([rates.ppv for rates in averaged_classes]),
        npv=_average_defined([rates.npv for rates in averaged_classes]),
        fdr=_average_defined([rates.fdr for rates in averaged_classes]),
        f1=_average_defined([rates.f1 for rates in averaged_classes]),
        ks=_average_defined([rates.ks for rates in averaged_classes]),
        lift=_average_defined([rates.lift for rates in averaged_classes]),
        accuracy=accuracy,
        error_rate=1 - accuracy,
        majority_accuracy=float(confusion.sum(axis=1).max() / confusion.sum()),
        auc=_average_defined([class_metrics.auc for class_metrics in per_class[class_count == 2 :]]),
        mcc=_compute_mcc(confusion),
        log_loss=float(
            np.average(-np.log(true_class_probabilities.clip(np.finfo(float).eps)), weights=weights)
        ),
        brier=float(np.average(squared_errors, weights=weights)) / (2 if class_count == 2 else 1),
        confusion=confusion.tolist(),
        per_class=per_class,
    )


def replace_confusion_matrix(metrics: Mapping[str, Any], confusion: FloatArray) -> dict[str, Any]:
    """Return serialized `metrics` with `confusion`, and with every metric that depends on it recomputed."""
    labels, positive = metrics["labels"], metrics["positive"]
    rate_names = ("tpr", "fpr", "specificity", "ppv", "npv", "fdr", "f1")
    per_class = {}
    for index, label in enumerate(labels):
        rates = _compute_one_vs_rest(confusion, index, None).to_dict()
        per_class[label] = metrics["per_class"][label] | {name: rates[name] for name in (*rate_names, "mcc")}
    averaged_classes = list(per_class.values()) if positive is None else [per_class[positive]]
    accuracy = float(confusion.trace() / confusion.sum())
    return {
        **metrics,
        **{name: _average_defined([rates[name] for rates in averaged_classes]) for name in rate_names},
        "accuracy": accuracy,
        "error_rate": 1 - accuracy,
        "mcc": _compute_mcc(confusion),
        "confusion": confusion.tolist(),
        "per_class": per_class,
        "never_predicted": [
            label for label, weights in zip(labels, confusion.T, strict=True) if not weights.any()
        ],
    }


def compute_regression_metrics(
    actual: FloatArray, predicted: FloatArray, weights: FloatArray | None
) -> RegressionMetrics:
    """Compute the metrics of `predicted` against `actual`, with equal weights if `weights` is None."""
    mse = float(np.average((predicted - actual) ** 2, weights=weights))
    variance = float(np.average((actual - np.average(actual, weights=weights)) ** 2, weights=weights))
    return RegressionMetrics(
        mae=float(np.average(abs(predicted - actual), weights=weights)),
        rmse=mse**0.5,
        r2=1 - mse / variance if variance and actual.min() < actual.max() else None,
        baseline_rmse=variance**0.5,
    )


def _compute_one_vs_rest(confusion: FloatArray, index: int, ranking: RankingCurve | None) -> PerClassMetrics:
    """Compute the metrics of class `index` against all other classes."""
    # Sum the entries, because subtracting from totals would leave rounding errors instead of exact zeros.
    is_other = np.arange(len(confusion)) != index
    tp, fn, fp = confusion[index, index], confusion[index] @ is_other, is_other @ confusion[:, index]
    tn = is_other @ confusion @ is_other
    gains = np.interp(DECILES, ranking.population_fraction, ranking.tpr).tolist() if ranking else None
    return PerClassMetrics(
        tpr=_compute_rate(tp, fn),
        fpr=_compute_rate(fp, tn),
        specificity=_compute_rate(tn, fp),
        ppv=_compute_rate(tp, fp),
        npv=_compute_rate(tn, fn),
        fdr=_compute_rate(fp, tp),
        f1=_compute_rate(2 * tp, fp + fn),
        ks=float(abs(ranking.tpr - ranking.fpr).max()) if ranking else None,
        lift=gains[0] * 10 if gains else None,
        rows=float(tp + fn),
        mcc=_compute_mcc(np.array([[tp, fn], [fp, tn]])),
        auc=float(np.trapezoid(ranking.tpr, ranking.fpr)) if ranking else None,
        gains=gains,
    )


def _compute_mcc(confusion: FloatArray) -> float | None:
    """Return the multiclass Matthews correlation coefficient, or None if it is undefined."""
    proportions = confusion / confusion.sum()
    actual, predicted = proportions.sum(axis=1), proportions.sum(axis=0)
    variance_product = (1 - actual @ actual) * (1 - predicted @ predicted)
    if min(np.count_nonzero(actual), np.count_nonzero(predicted)) < 2 or variance_product <= 0:
        return None
    return float((proportions.trace() - actual @ predicted) / variance_product**0.5)


def _compute_rate(count: float, complement_count: float) -> float | None:
    """Return `count / (count + complement_count)`, or None if the denominator is zero."""
    return float(count / (count + complement_count)) if count + complement_count else None


def _average_defined(values: list[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if all are."""
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None
