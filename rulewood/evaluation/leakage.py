"""Target leakage detection: finds the features that account for much of a model's performance."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.errors import RulewoodError
from rulewood.evaluation.folds import split_holdout
from rulewood.evaluation.holdout import HOLDOUT_SEED, MAX_CROSS_VALIDATION_ROWS, compute_holdout_metrics
from rulewood.stats.feature_scores import compute_entropy, compute_relevance

_SAMPLE_ROWS = 20_000
_MIN_SKILL_FRACTION = 0.2
_MIN_AUC_DROP = 0.05
# A feature's information gain, as a fraction of the target's entropy.
_STRONG_GAIN_FRACTION, _DETERMINING_GAIN_FRACTION = 1 / 3, 0.9
_MIN_GAIN_RATIO = 3


def find_dominant_feature(
    learner: Learner, data: Dataset, holdout_fraction: float, metrics: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Retrain without the most informative features, and report them if the held-out AUC drops substantially.

    They are removed together, because a model without one leaking feature would use another.

    Args:
        learner: The learner that `metrics` were computed for.
        data: The training rows.
        holdout_fraction: The fraction of rows to hold out.
        metrics: The result of `compute_holdout_metrics` with all features.

    Returns:
        A dict of `column`, `auc_without` and `accuracy_without`, with `other_columns` if several features
        were removed. None if no feature is dominant.
    """
    features = data.schema.features
    if len(features) < 2 or metrics.get("auc") is None:
        return None
    sample = data.sample_rows(_SAMPLE_ROWS)
    gains = [compute_relevance(sample, index).bias_corrected_gain for index in range(len(features))]
    entropy = compute_entropy(np.bincount(sample.class_indexes, sample.weights))
    skill = entropy - metrics["log_loss"] / np.log(2)
    if max(gains) < _MIN_SKILL_FRACTION * skill:  # Too weak to justify another training run.
        return None
    suspect_indexes = _select_suspect_features(gains, entropy)
    first_name, *other_names = (features[index].name for index in suspect_indexes)
    names: dict[str, Any] = {"column": first_name} | ({"other_columns": other_names} if other_names else {})
    if len(suspect_indexes) == len(features):
        return names | {"auc_without": 0.5, "accuracy_without": metrics["majority_accuracy"]}
    ablated_data = data.select_features(
        [index for index in range(len(features)) if index not in suspect_indexes]
    )
    learner = learner.restrict_to_schema(data.schema, ablated_data.schema)
    auc_threshold = metrics["auc"] - max(_MIN_SKILL_FRACTION * (metrics["auc"] - 0.5), _MIN_AUC_DROP)
    try:
        # Screening on a sample saves time only if the full evaluation has more rows or several folds.
        should_screen = len(data) > _SAMPLE_ROWS or len(data) <= MAX_CROSS_VALIDATION_ROWS
        if (
            should_screen
            and _estimate_auc_lower_bound(
                learner, ablated_data.sample_rows(_SAMPLE_ROWS).collect_rows(), holdout_fraction
            )
            > auc_threshold
        ):
            return None
        ablated_metrics = compute_holdout_metrics(learner, ablated_data, holdout_fraction)
    except RulewoodError:  # An option refers to the removed column.
        return None
    if ablated_metrics["auc"] > auc_threshold:
        return None
    return names | {"auc_without": ablated_metrics["auc"], "accuracy_without": ablated_metrics["accuracy"]}


def _select_suspect_features(gains: Sequence[float], entropy: float) -> list[int]:
    """Return the indexes of the features to remove, in descending order of `gains`.

    They are the best feature, every feature that nearly determines the target, and any group of strong
    features whose gains are at least `_MIN_GAIN_RATIO` times that of every other feature.
    """
    indexes = sorted(range(len(gains)), key=lambda index: -gains[index])
    suspect_count = 1
    for count, index in enumerate(indexes, start=1):
        is_above_gap = count < len(gains) and gains[index] >= _MIN_GAIN_RATIO * gains[indexes[count]]
        if gains[index] >= entropy * (_STRONG_GAIN_FRACTION if is_above_gap else _DETERMINING_GAIN_FRACTION):
            suspect_count = count
    return indexes[:suspect_count]


def _estimate_auc_lower_bound(learner: Learner, data: Dataset, holdout_fraction: float) -> float:
    """Return the AUC of one holdout split minus about one standard error, which rules out most features."""
    fold = split_holdout(data, holdout_fraction, HOLDOUT_SEED)
    auc: float = fold.evaluate_learner(learner).compute_metrics(data.schema.labels, None)["auc"] or 0
    minority_count = len(fold.test) - int(np.bincount(fold.test.class_indexes).max())
    return auc - 0.3 / math.sqrt(minority_count or 1)
