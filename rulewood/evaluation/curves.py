"""Chart data, downsampled so that its JSON size is independent of the row count."""

from typing import Any, TypeAlias

import numpy as np

from rulewood.evaluation.outcomes import LabeledPredictions
from rulewood.stats.metrics import RankingCurve
from rulewood.utils.array_types import FloatArray

CurvePoints: TypeAlias = list[tuple[float, float]]

_CURVE_POINT_COUNT, _MAX_SCATTER_POINTS, _CALIBRATION_BINS, _ERROR_BINS = 100, 500, 10, 25
_MAX_CLASSES = 8


def compute_curves(
    outcomes: LabeledPredictions, labels: tuple[str, ...], positive: str | None
) -> dict[str, Any]:
    """Return ROC, gains and calibration curves by label, for `positive` or else the most frequent classes.

    Each is one-vs-rest. With no `labels`, return a predicted-versus-actual sample, a calibration curve and an
    error histogram instead.
    """
    targets, predictions, weights = outcomes
    if not labels:
        rows = np.random.default_rng(0).choice(
            len(targets), min(len(targets), _MAX_SCATTER_POINTS), replace=False
        )
        return {
            "sample": _zip_points(predictions[rows], targets[rows]),
            "calibration": _compute_calibration(predictions, targets, weights),
            "errors": _compute_error_histogram(targets - predictions, weights),
        }
    most_frequent = (-np.bincount(targets.astype(np.intp), weights)).argsort(kind="stable")[:_MAX_CLASSES]
    curves: dict[str, dict[str, CurvePoints]] = {"roc": {}, "gains": {}, "calibration": {}}
    for index in sorted(most_frequent) if positive is None else [labels.index(positive)]:
        if ranking := RankingCurve.from_scores(targets == index, predictions[index], weights):
            path_lengths = ranking.tpr + ranking.fpr
            indexes = np.searchsorted(path_lengths, np.linspace(0, 2, _CURVE_POINT_COUNT))
            # Keep both ends of each long linear segment that tied scores produce.
            point_indexes = np.unique([(indexes - 1).clip(0), indexes])
            curves["roc"][labels[index]] = _zip_points(ranking.fpr[point_indexes], ranking.tpr[point_indexes])
            curves["gains"][labels[index]] = _zip_points(
                ranking.population_fraction[point_indexes], ranking.tpr[point_indexes]
            )
            curves["calibration"][labels[index]] = _compute_calibration(
                predictions[index], (targets == index) * 1.0, weights
            )
    return curves


def _compute_calibration(predictions: FloatArray, targets: FloatArray, weights: FloatArray) -> CurvePoints:
    """Return (mean predicted, mean actual) for each quantile bin of `predictions`."""
    edges = np.quantile(predictions, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS)
    bins = np.unique(np.searchsorted(edges, predictions), return_inverse=True)[1]
    return _zip_points(
        *(
            np.bincount(bins, weights * values) / np.bincount(bins, weights)
            for values in (predictions, targets)
        )
    )


def _compute_error_histogram(errors: FloatArray, weights: FloatArray) -> CurvePoints:
    """Return (bin center, weighted fraction of rows) for bins that are symmetric around zero."""
    max_error = float(abs(errors).max()) or 1.0
    totals, edges = np.histogram(errors, _ERROR_BINS, (-max_error, max_error), weights=weights)
    return _zip_points((edges[:-1] + edges[1:]) / 2, totals / totals.sum())


def _zip_points(*axes: FloatArray) -> CurvePoints:
    """Zip coordinate arrays into a list of points."""
    return list(zip(*(axis.tolist() for axis in axes), strict=True))
