"""Converts neighbor votes to probabilities or numeric predictions. Results never expose the neighbors."""

from collections.abc import Sequence

import numpy as np

from rulewood.core.predictor import Scorer
from rulewood.core.result import ScoringResult
from rulewood.core.schema import Schema
from rulewood.mbr.embedding import DistanceMetric, MetricSpace, compute_reduced_distance
from rulewood.mbr.index import build_neighbor_index
from rulewood.mbr.search import VoteParameters, compute_neighbor_capacity, count_votes
from rulewood.mbr.settings import FeatureScale, MbrSettings
from rulewood.utils.array_types import ColumnArray, FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import kernel


class MbrScorer(Scorer):
    """Scores rows by exact k-nearest neighbor search."""

    def __init__(
        self,
        scales: Sequence[FeatureScale],
        values: FeatureBlock,
        targets: ColumnArray,
        weights: FloatArray,
        settings: MbrSettings,
        schema: Schema,
    ) -> None:
        super().__init__(schema.labels)
        self._settings = settings
        self._space = MetricSpace(scales, values, settings, schema)
        points = self._space.encode_points(np.ascontiguousarray(values))
        self.index = build_neighbor_index(
            points, targets.astype(np.float64), weights, self._space.metric, bool(self.labels)
        )
        self._vote_parameters = self.build_vote_parameters([settings.k], np.empty(0, np.intp))
        totals = np.bincount(self.index.classes, self.index.weights, len(self.labels))
        self._base_rates: FloatArray = totals / totals.sum()
        self._mean = float(np.average(self.index.targets, weights=self.index.weights))
        self.row_cost_ns = 1000 + self.index.points.size / 100

    def build_vote_parameters(self, k_values: Sequence[int], excluded_indexes: IntArray) -> VoteParameters:
        """Return the parameters for ascending `k_values`. `excluded_indexes` is empty except for
        leave-one-out.
        """
        distance_exponent = 0.5 if self._settings.combination == "euclidean" else 1.0
        return VoteParameters(
            np.array(k_values, np.float64),
            compute_neighbor_capacity(k_values[-1] + 1, self.index.weights),
            len(self.labels) or 1,
            distance_exponent if self._settings.vote == "distance" else 0.0,
            excluded_indexes,
        )

    def compute_votes(self, block: FeatureBlock, parameters: VoteParameters) -> tuple[FloatArray, FloatArray]:
        """Return the votes and radii of `count_votes` for the rows of `block`."""
        return count_votes(self.index, self._space.metric, self._space.encode_points(block), parameters)

    def predict_from_votes(self, votes: FloatArray, radii: FloatArray, smoothing: float) -> FloatArray:
        """Return probabilities shaped (classes, rows), or numeric predictions, from the votes for one k."""
        if self.labels:
            return compute_smoothed_probabilities(votes, radii, self._base_rates, float(smoothing))
        prior_weight = np.where(radii > 0, smoothing, 0)
        values: FloatArray = (votes[1] + prior_weight * self._mean) / (votes[0] + prior_weight)
        return values

    def score(self, block: FeatureBlock) -> ScoringResult:
        votes, radii = self.compute_votes(block, self._vote_parameters)
        predictions = self.predict_from_votes(votes[0], radii[0], self._settings.smoothing)
        return (
            ScoringResult.from_probabilities(predictions) if self.labels else ScoringResult(value=predictions)
        )


@kernel
def compute_smoothed_probabilities(
    votes: FloatArray, radii: FloatArray, base_rates: FloatArray, smoothing: float
) -> FloatArray:
    """Return probabilities shaped (classes, rows), with `smoothing` extra votes at the base rates.

    If all neighbors match exactly (radius 0), only classes with no votes are smoothed, with at most one extra
    vote.
    """
    probabilities = np.empty((len(base_rates), len(radii)))
    for row in range(len(radii)):
        total = 0.0
        for class_index in range(len(base_rates)):
            prior_weight = (
                smoothing if radii[row] > 0 else min(smoothing, 1.0) * (votes[class_index, row] == 0)
            )
            probabilities[class_index, row] = votes[class_index, row] + prior_weight * base_rates[class_index]
            total += probabilities[class_index, row]
        for class_index in range(len(base_rates)):
            probabilities[class_index, row] /= total
    return probabilities


def compute_distances(
    scales: Sequence[FeatureScale],
    values: FeatureBlock,
    settings: MbrSettings,
    schema: Schema,
    query: FeatureBlock,
) -> FloatArray:
    """Return the distance from `query`, shaped (scales, 1), to each reference row in `values`."""
    space = MetricSpace(scales, values, settings, schema)
    sums = _compute_reduced_distances(
        space.metric, space.encode_points(query), space.encode_points(np.ascontiguousarray(values))
    )
    if settings.combination == "euclidean":
        return np.sqrt(sums)
    return sums / space.max_reduced_distance if settings.combination == "normalised-sum" else sums


@kernel
def _compute_reduced_distances(metric: DistanceMetric, queries: FloatArray, points: FloatArray) -> FloatArray:
    """Return the reduced distance from `queries[0]` to each of `points`, shaped (points, axes)."""
    sums = np.empty(len(points))
    for point in range(len(points)):
        sums[point] = compute_reduced_distance(metric, queries, 0, points, point)
    return sums
