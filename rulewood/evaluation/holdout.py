"""The out-of-sample metrics that `train` stores in a model's provenance."""

from typing import Any, NamedTuple

from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.evaluation.curves import CurvePoints, compute_curves
from rulewood.evaluation.cutoffs import compute_bad_rates
from rulewood.evaluation.folds import Fold, count_sampling_units, split_holdout, split_k_fold
from rulewood.evaluation.outcomes import LabeledPredictions, select_positive_class
from rulewood.explain.decision_metrics import PROBABILITY_GROUPS_KEY, group_by_probability

HOLDOUT_SEED = 3  # Reserved: a learner that sampled with this seed would select exactly the held-out rows.
MAX_CROSS_VALIDATION_ROWS, _MAX_HOLDOUT_ROWS = 2000, 20_000
_MAX_FOLDS = 10
_MAX_CURVE_POINTS = 50


class HoldoutPredictions(NamedTuple):
    """The pooled predictions for the test sets of all folds."""

    method: str
    outcomes: LabeledPredictions
    test_sets: list[Dataset]


def compute_holdout_metrics(learner: Learner, data: Dataset, holdout_fraction: float) -> dict[str, Any]:
    """Estimate the out-of-sample metrics of `learner`. See `predict_holdout` and `summarize_holdout`."""
    return summarize_holdout(predict_holdout(learner, data, holdout_fraction), data)


def predict_holdout(learner: Learner, data: Dataset, holdout_fraction: float) -> HoldoutPredictions:
    """Predict held-out rows of `data` with models that were fitted without them.

    Args:
        learner: The learner to fit on each training split.
        data: The rows. The latest are held out if they have times. Otherwise a table of more than
            `MAX_CROSS_VALIDATION_ROWS` rows is split once, and a smaller one is cross-validated.
        holdout_fraction: The approximate fraction of rows in each test set.
    """
    if data.times is not None:
        method, folds = "the latest rows", [split_holdout(data, holdout_fraction, HOLDOUT_SEED)]
    elif len(data) > MAX_CROSS_VALIDATION_ROWS:
        method, folds = (
            "hold-out",
            [_split_by_hash(data, min(holdout_fraction, _MAX_HOLDOUT_ROWS / len(data)))],
        )
    else:
        fold_count = min(max(round(1 / holdout_fraction), 2), _MAX_FOLDS, count_sampling_units(data))
        method, folds = (
            f"{fold_count}-fold cross-validation",
            list(split_k_fold(data, fold_count, HOLDOUT_SEED)),
        )
    if data.groups is not None:
        method += ", by group"
    if len(folds[0].training) > (max_training_rows := learner.max_holdout_training_rows):
        method += f", for a model of {max_training_rows:,} of the rows"
    outcomes = LabeledPredictions.concatenate(
        Fold(fold.training.sample_rows(max_training_rows), fold.test).evaluate_learner(learner)
        for fold in folds
    )
    return HoldoutPredictions(method, outcomes, [fold.test for fold in folds])


def summarize_holdout(holdout: HoldoutPredictions, data: Dataset) -> dict[str, Any]:
    """Return a JSON-compatible dict of the method, test row count, metrics, curves and bad rates."""
    method, outcomes, _ = holdout
    labels, positive = data.schema.labels, select_positive_class(data)
    metrics = outcomes.compute_metrics(labels, positive) | {
        "curves": _compute_compact_curves(outcomes, labels, positive)
    }
    cut_offs = compute_bad_rates(outcomes, data.schema)
    if len(labels) == 2:
        metrics[PROBABILITY_GROUPS_KEY] = group_by_probability(
            outcomes.predictions, outcomes.targets, outcomes.weights
        )
    return {"method": method, "rows": len(outcomes.targets), **metrics, "cut_offs": cut_offs}


def _compute_compact_curves(
    outcomes: LabeledPredictions, labels: tuple[str, ...], positive: str | None
) -> dict[str, Any]:
    """Return curves to store with every version: downsampled, and without any individual row's values."""
    curves = compute_curves(outcomes, labels, positive)
    if not labels:
        return {name: list(map(list, curves[name])) for name in ("calibration", "errors")}
    return {
        name: {label: _downsample_points(points) for label, points in curves[name].items()} for name in curves
    }


def _downsample_points(points: CurvePoints) -> list[list[float]]:
    """Return about `_MAX_CURVE_POINTS` points at most, including both ends, rounded to four decimals."""
    sampled_points = [*points[: -1 : 1 + len(points) // _MAX_CURVE_POINTS], points[-1]]
    return [[round(x, 4), round(y, 4)] for x, y in sampled_points]


def _split_by_hash(data: Dataset, holdout_fraction: float) -> Fold:
    """Split by row hash to avoid sorting. Use `split_holdout` for groups, or if a side would be empty."""
    test_mask = data.hash_rows(HOLDOUT_SEED) < holdout_fraction
    if data.groups is not None or test_mask.all() or not test_mask.any():
        return split_holdout(data, holdout_fraction, HOLDOUT_SEED)
    return Fold(data.take_rows(~test_mask), data.take_rows(test_mask))
