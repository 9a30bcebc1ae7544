"""Per-row sufficient statistics. They are integers, so a node's sums are exact in any order.

For classification, a node's sums are its weight in each class. For regression they are its weight, and the
weighted sums of the target's deviations and of their squares.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.trees.criteria import ENTROPY, SQUARED_ERROR
from rulewood.utils.array_types import FloatArray, IntArray

_MAX_TOTAL_UNITS = 2.0**52
_MIN_WEIGHT_UNIT = 2.0**-20
_FIXED_POINT_TOTAL = 2.0**61
_SIGNIFICANT_DIGITS = 13


@dataclass(frozen=True)
class TargetScale:
    """The fixed-point encoding `target = center + max_deviation * deviation / fixed_point_scale`.

    A square is summed as `deviation**2 / fixed_point_scale`.
    """

    center: float
    max_deviation: float
    fixed_point_scale: float

    def decode_value(self, deviation: float) -> float:
        """Convert `deviation` to a target value, rounding off the digits that are only quantization error."""
        value = self.center + self.max_deviation * (deviation / self.fixed_point_scale)
        return round(value, _SIGNIFICANT_DIGITS - math.ceil(math.log10(self.max_deviation)))


@dataclass(frozen=True)
class TargetStatistics:
    """Each row's contribution to the sums of a node."""

    criterion: int
    statistic_count: int
    """The number of sums."""
    classes: IntArray
    """The index of the sum to which each row's weight is added."""
    weights: IntArray
    """In units of `weight_unit`. Empty if every row has weight 1."""
    weight_unit: float
    target_moments: IntArray
    """Shaped (rows, 2): weighted deviations and squares. Empty for classes."""
    scale: TargetScale | None = None

    @classmethod
    def from_dataset(
        cls, data: Dataset, criterion: int = ENTROPY, allow_fractions: bool = False
    ) -> "TargetStatistics":
        """Compute the statistics of `data`. `criterion` applies only to classification.

        `allow_fractions` selects a weight unit that is small enough for fractional rows.
        """
        weights: IntArray = np.empty(0, np.int64)
        unit = 1.0
        if data.weights is not None or allow_fractions:
            weights, unit = _quantize_weights(
                np.ones(len(data)) if data.weights is None else data.weights, allow_fractions
            )
        if labels := data.schema.labels:
            return cls(criterion, len(labels), data.class_indexes, weights, unit, np.empty((0, 2), np.int64))
        # Center on the median, so that an outlier does not inflate the other deviations.
        center = float(np.quantile(data.target, 0.5, method="lower"))
        max_deviation = float(np.abs(data.target - center).max()) or 1.0
        scale = TargetScale(center, max_deviation, _FIXED_POINT_TOTAL / (int(weights.sum()) or len(data)))
        deviations = (data.target - center) / max_deviation
        weighted = deviations * scale.fixed_point_scale * (weights if len(weights) else 1)
        moments = np.rint(np.column_stack([weighted, weighted * deviations])).astype(np.int64)
        return cls(SQUARED_ERROR, 3, np.zeros(len(data), np.int32), weights, unit, moments, scale)

    def replace_rows(self, classes: IntArray, row_weights: FloatArray) -> "TargetStatistics":
        """Return statistics with the same criterion for other rows, with `classes` and `row_weights`."""
        weights, unit = _quantize_weights(row_weights, allow_fractions=True)
        return replace(self, classes=classes, weights=weights, weight_unit=unit)

    @property
    def impurity_unit(self) -> float:
        """Return the factor that converts loss per row to bits, Gini index or target variance."""
        if self.scale:
            step = self.scale.max_deviation / self.scale.fixed_point_scale
            return max(step * step, math.ulp(0))
        return 1 / math.log(2) if self.criterion == ENTROPY else 1.0

    def compute_weight(self, counts: FloatArray) -> FloatArray:
        """Return the row weight of `counts`, whose last axis is the sums."""
        return counts[..., 0] if self.scale else counts.sum(axis=-1)

    def sum_rows(self, rows: IntArray) -> FloatArray:
        """Return the sums of the rows at the indexes `rows`."""
        weights = self.weights[rows] if len(self.weights) else None
        sums = np.bincount(self.classes[rows], weights, self.statistic_count).astype(np.float64)
        if self.scale:
            sums[1:] = self.target_moments[rows].sum(axis=0)
        return sums * self.weight_unit

    def compute_impurity(self, counts: FloatArray) -> float:
        """Return the entropy in bits, Gini index or variance of a node with the sums `counts`."""
        means = counts / self.compute_weight(counts)
        if self.scale:
            return float(max(means[2] * self.scale.fixed_point_scale - means[1] ** 2, 0) * self.impurity_unit)
        means = means[means > 0]
        return float(means @ (np.log2(1 / means) if self.criterion == ENTROPY else 1 - means))

    def compute_leaf_loss(self, counts: FloatArray) -> float:
        """Return the loss of a leaf with the sums `counts`, in the units of split gain."""
        return self.compute_impurity(counts) / self.impurity_unit * float(self.compute_weight(counts))

    def compute_prediction_losses(self, counts: FloatArray, estimates: FloatArray) -> FloatArray:
        """Return the log loss of `estimates` on the sums `counts`, or squared error minus a constant."""
        if self.scale:
            means = estimates[..., 1]
            return means * (means * counts[..., 0] - 2 * counts[..., 1])
        losses: FloatArray = -(counts * np.log(estimates.clip(1e-15))).sum(axis=-1)
        return losses


def _quantize_weights(row_weights: FloatArray, allow_fractions: bool) -> tuple[IntArray, float]:
    """Return `row_weights` as positive integer multiples of a power-of-two unit, and that unit."""
    min_unit = _MIN_WEIGHT_UNIT if allow_fractions or (row_weights % 1).any() else 1.0
    unit = max(min_unit, 2.0 ** np.ceil(np.log2(row_weights.sum() / _MAX_TOTAL_UNITS)))
    return np.maximum(np.rint(row_weights / unit), 1).astype(np.int64), unit
