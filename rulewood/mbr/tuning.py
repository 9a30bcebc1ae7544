"""Chooses feature weights, k and smoothing by leave-one-out validation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.schema import FeatureKind, Schema
from rulewood.mbr.predictor import ReferenceSet
from rulewood.mbr.settings import MbrSettings
from rulewood.stats.feature_scores import compute_relevance
from rulewood.utils.array_types import FloatArray

K_CANDIDATES = (1, 2, 3, 5, 8, 12, 20, 32, 50)
SMOOTHING_CANDIDATES = tuple(2.0**power for power in range(-4, 9))
_MAX_QUERIES, _MAX_VOTE_VALUES = 3000, 100_000
_MIN_FEATURE_WEIGHT = 0.001


class TuningResult(NamedTuple):
    """Settings with their leave-one-out loss."""

    loss: float
    """The mean squared error of the probabilities or numeric predictions."""
    settings: MbrSettings


def tune_settings(
    predictor: ReferenceSet, schema: Schema, k_values: Sequence[int], smoothings: Sequence[float]
) -> TuningResult:
    """Return the settings with the lowest leave-one-out loss among `k_values` and `smoothings`."""
    if predictor.weights.sum() <= 1:  # Leaving one row out would leave none.
        return TuningResult(0, replace(predictor.settings, k=k_values[0], smoothing=smoothings[0]))
    scorer = predictor.compile(schema)
    index, class_count = scorer.index, len(schema.labels)
    max_queries = min(_MAX_QUERIES, _MAX_VOTE_VALUES // (class_count or 1))
    query_indexes = np.arange(
        0, len(index.reference_indexes), len(index.reference_indexes) // max_queries + 1
    )
    votes, radii = scorer.compute_votes(
        predictor.values.take(index.reference_indexes[query_indexes], axis=1),
        scorer.build_vote_parameters(k_values, query_indexes),
    )
    row_fractions, classes = (
        index.weights[query_indexes] / index.weights[query_indexes].sum(),
        index.classes[query_indexes],
    )
    targets = np.arange(class_count)[:, None] == classes if class_count else index.targets[query_indexes]

    def evaluate_k(k_index: int) -> TuningResult:
        """Return the loss of `k_values[k_index]`, with the smoothing that minimizes its log loss."""

        def predict_queries(smoothing: float) -> FloatArray:
            return scorer.predict_from_votes(votes[k_index], radii[k_index], smoothing)

        def compute_log_loss(smoothing: float) -> float:
            return -float(
                row_fractions
                @ np.log(predict_queries(smoothing)[classes, np.arange(len(query_indexes))] + 1e-300)
            )

        smoothing = min(smoothings, key=compute_log_loss) if class_count else smoothings[0]
        loss = float(((predict_queries(smoothing) - targets) ** 2 * row_fractions).sum())
        return TuningResult(loss, replace(predictor.settings, k=k_values[k_index], smoothing=smoothing))

    return min(map(evaluate_k, range(len(k_values))), key=lambda result: result.loss)


def propose_feature_weights(predictor: ReferenceSet, data: Dataset) -> list[FloatArray]:
    """Return candidate weights: each feature's information gain, alone and divided by its typical term."""
    scores = [compute_relevance(data, index) for index in range(len(predictor.scales))]
    rows_per_weight = len(data) / predictor.weights.sum()
    gains = np.array(
        [score.gain - (score.gain - score.bias_corrected_gain) * rows_per_weight for score in scores]
    )
    if gains.max() <= 0:
        return [np.ones(len(gains))]
    gains = np.maximum(gains / gains.max(), _MIN_FEATURE_WEIGHT)
    typical_terms = np.array(
        [_estimate_typical_term(predictor, data.schema, index) for index in range(len(gains))]
    )
    return [
        _round_weights(gains),
        _round_weights(gains / typical_terms),
        _round_weights(np.sqrt(gains) / typical_terms),
    ]


def _estimate_typical_term(predictor: ReferenceSet, schema: Schema, index: int) -> float:
    """Estimate the distance term of feature `index` between two random rows.

    The estimate has a floor, because dividing by a tiny one would magnify a few outliers.
    """
    scale, values = predictor.scales[index], predictor.values[index]
    feature, row_fractions = schema[scale.feature], predictor.weights / predictor.weights.sum()
    if feature.kind is FeatureKind.CATEGORY:
        by_category = np.bincount(np.nan_to_num(values + 1).astype(np.intp), row_fractions)
        return max(1 - float(by_category @ by_category), 0.1)
    if not (half_range := scale.high / 2 - scale.low / 2):
        return 1
    is_ordinary = ~np.isnan(values) & ~np.isin(values, feature.special_codes)
    difference = max(
        float(row_fractions[is_ordinary] @ (abs(values[is_ordinary] / 2 - scale.center / 2) / half_range))
        * 2,
        0.01,
    )
    unit = 1 if predictor.settings.difference == "normalised" else min(max(2 * half_range, 1e-30), 1e30)
    return (difference * unit) ** predictor.settings.power


def _round_weights(weights: FloatArray) -> FloatArray:
    """Scale `weights` to a maximum of 1 and round to 3 digits, which row order does not affect."""
    return np.array([float(f"{weight:.3g}") for weight in weights / weights.max()])
