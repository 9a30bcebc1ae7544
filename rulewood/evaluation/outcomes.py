"""Predictions paired with their actual target values."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rulewood.core.block_scoring import score_in_blocks
from rulewood.core.dataset import Dataset
from rulewood.core.predictor import Predictor
from rulewood.core.result import ScoringResult
from rulewood.stats.metrics import compute_classification_metrics, compute_regression_metrics
from rulewood.utils.array_types import FloatArray


class LabeledPredictions(NamedTuple):
    """The actual targets, predictions and weights of a set of rows."""

    targets: FloatArray
    """Each row's class index, or its value for a numeric target."""
    predictions: FloatArray
    """Probabilities of shape (classes, rows), or values of shape (rows,) for a numeric target."""
    weights: FloatArray

    @classmethod
    def from_result(cls, result: ScoringResult, data: Dataset) -> "LabeledPredictions":
        """Pair the predictions in `result` with the targets and weights of `data`."""
        predictions = result.probabilities if data.schema.labels else result.value
        assert predictions is not None
        return cls(data.target, predictions, np.ones(len(data)) if data.weights is None else data.weights)

    @classmethod
    def concatenate(cls, parts: Iterable["LabeledPredictions"]) -> "LabeledPredictions":
        """Concatenate `parts` along the row axis."""
        return cls._make(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))

    def compute_metrics(self, labels: tuple[str, ...], positive: str | None) -> dict[str, Any]:
        """Return all metrics as a JSON-compatible dict. Empty `labels` selects regression metrics."""
        if not labels:
            return compute_regression_metrics(*self).to_dict()
        positive_index = None if positive is None else labels.index(positive)
        metrics = compute_classification_metrics(
            self.targets.astype(np.intp), self.predictions, self.weights, positive_index
        )
        predicted_weights = np.sum(metrics.confusion, axis=0)
        return metrics.to_dict() | {
            "per_class": {
                label: class_metrics.to_dict()
                for label, class_metrics in zip(labels, metrics.per_class, strict=True)
            },
            "positive": positive,
            "labels": list(labels),
            "never_predicted": [
                label for label, weight in zip(labels, predicted_weights, strict=True) if not weight
            ],
        }


def select_positive_class(data: Dataset) -> str | None:
    """Return the declared positive class, otherwise the minority class of a binary target, otherwise None."""
    schema = data.schema
    if schema.positive is not None or len(schema.labels) != 2:
        return schema.positive
    ((first_weight, second_weight),) = data.select_features([]).sum_over_partitions(
        lambda partition: [np.bincount(partition.class_indexes, partition.weights, 2)]
    )
    return schema.labels[int(second_weight <= first_weight)]


def score_rows(predictor: Predictor, data: Dataset) -> ScoringResult:
    """Compile `predictor` and score every row of `data`."""
    inputs = predictor.get_input_features(data.schema)
    columns = list(data.build_block([feature.name for feature in inputs]))
    return score_in_blocks(predictor.compile(data.schema), inputs, columns, len(data))
