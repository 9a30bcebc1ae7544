"""Embeds mixed-type rows as points with numeric and categorical axes.

Numeric and ordered features get a numeric axis. If reference rows have missing values or special codes there,
the feature's center is imputed, and an extra categorical axis records the value's state.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.mbr.settings import FeatureScale, MbrSettings
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel

MISSING_VALUE_DIFFERENCE = 0.25
"""The difference for a missing value, as a fraction of the range: the typical one between two values."""

_MAX_COORDINATE = 1e100
_PRESENT, _MISSING, _FIRST_CODE = 0, 1, 2


class DistanceMetric(NamedTuple):
    """A weighted distance over numeric axes followed by categorical axes. NaN coordinates are skipped."""

    centers: FloatArray
    ranges: FloatArray
    weights: FloatArray
    """A numeric axis's term is `weight * abs(difference / range) ** power`."""
    mismatch_costs: FloatArray
    """A categorical axis's term when the two values differ."""
    power: int


class MetricSpace:
    """The point encoding and distance metric of a reference set."""

    def __init__(
        self, scales: Sequence[FeatureScale], values: FeatureBlock, settings: MbrSettings, schema: Schema
    ) -> None:
        features = [schema[scale.feature] for scale in scales]
        is_categorical = np.array([feature.kind is FeatureKind.CATEGORY for feature in features], bool)
        self._numeric_inputs, self._categorical_inputs = (
            np.flatnonzero(~is_categorical),
            np.flatnonzero(is_categorical),
        )
        weights = np.array([scale.weight for scale in scales], float)
        lows, highs, centers = (
            np.array([(scale.low, scale.high, scale.center) for scale in scales], float)
            .reshape(-1, 3)[self._numeric_inputs]
            .T
        )
        # Scaling by a power of two is exact, and prevents overflow in differences.
        self._scale_factors = np.ldexp(1.0, -np.frexp(np.maximum(abs(lows), abs(highs)))[1].clip(-1000, 1000))
        ranges = highs * self._scale_factors - lows * self._scale_factors
        max_differences = np.ones(len(ranges))
        if settings.difference != "normalised":
            max_differences = highs.clip(-_MAX_COORDINATE, _MAX_COORDINATE) - lows.clip(
                -_MAX_COORDINATE, _MAX_COORDINATE
            )
            self._scale_factors = ranges = np.ones(len(ranges))

        codes = [
            _list_imputed_codes(features[input_index], values[input_index])
            for input_index in self._numeric_inputs
        ]
        self._special_codes = np.full((len(codes), max(map(len, codes), default=0)), np.nan)
        has_state = np.zeros((len(codes), _FIRST_CODE + self._special_codes.shape[1]), bool)
        for axis, (input_index, axis_codes) in enumerate(zip(self._numeric_inputs, codes, strict=True)):
            self._special_codes[axis, : len(axis_codes)] = axis_codes
            has_state[axis, _MISSING] = np.isnan(values[input_index]).any()
            has_state[axis, _FIRST_CODE:][: len(axis_codes)] = np.isin(axis_codes, values[input_index])
        # A state that no reference row has is equally far from all of them, so NaN skips the axis.
        self._imputed_values = np.where(has_state, centers[:, None], np.nan)
        has_state_axis = has_state.any(axis=1)
        self._state_axes = np.where(has_state_axis, len(features) + has_state_axis.cumsum() - 1, -1)

        power, numeric_weights = settings.power, weights[self._numeric_inputs]
        max_terms = numeric_weights * np.minimum(max_differences, _MAX_COORDINATE ** (2 / power)) ** power
        self.metric = DistanceMetric(
            centers * self._scale_factors,
            np.where(ranges > 0, ranges, np.inf),
            numeric_weights,
            np.concatenate(
                [
                    weights[self._categorical_inputs],
                    MISSING_VALUE_DIFFERENCE**power * max_terms[has_state_axis],
                ]
            ),
            power,
        )
        self.max_reduced_distance = (
            float(max_terms[ranges > 0].sum() + weights[self._categorical_inputs].sum()) or 1
        )
        """The sum of terms between rows at opposite ends of every range."""

    def encode_points(self, block: FeatureBlock) -> FloatArray:
        """Encode `block`, shaped (features, rows), as points shaped (rows, axes)."""
        points = np.empty((block.shape[1], len(self._scale_factors) + len(self.metric.mismatch_costs)))
        input_indexes = self._numeric_inputs, self._categorical_inputs
        _encode_points(
            block,
            *input_indexes,
            self._scale_factors,
            self._special_codes,
            self._imputed_values,
            self._state_axes,
            points,
        )
        return points


@inline_kernel
def compute_power(difference: float, power: int) -> float:
    """Return `abs(difference) ** power`, for a `power` of 1, 2 or 4."""
    return (
        difference * difference
        if power == 2
        else abs(difference)
        if power == 1
        else (difference * difference) * (difference * difference)
    )


@inline_kernel
def compute_root(term: float, power: int) -> float:
    """Return `term ** (1 / power)`, for a `power` of 1, 2 or 4."""
    return math.sqrt(term) if power == 2 else term if power == 1 else math.sqrt(math.sqrt(term))


@inline_kernel
def compute_reduced_distance(
    metric: DistanceMetric, queries: FloatArray, query: int, points: FloatArray, point: int
) -> float:
    """Return the reduced distance (the sum of terms) from `queries[query]` to `points[point]`."""
    numeric_count, total = len(metric.ranges), 0.0
    for axis in range(numeric_count):
        difference = (queries[query, axis] - points[point, axis]) / metric.ranges[axis]
        total += (
            0.0 if np.isnan(difference) else metric.weights[axis] * compute_power(difference, metric.power)
        )
    for axis in range(numeric_count, points.shape[1]):
        total += metric.mismatch_costs[axis - numeric_count] * (queries[query, axis] != points[point, axis])
    return total


def _list_imputed_codes(feature: Feature, values: FloatArray) -> list[float]:
    """Return the codes to impute: special codes, or ordered categories absent from `values`."""
    if feature.is_numeric:
        return list(feature.special_codes)
    unseen: list[float] = np.setdiff1d(np.arange(feature.unseen_code + 1), values).tolist()
    return unseen


@kernel
def _encode_points(
    block: FeatureBlock,
    numeric_inputs: IntArray,
    categorical_inputs: IntArray,
    scale_factors: FloatArray,
    codes: FloatArray,
    imputed_values: FloatArray,
    state_axes: IntArray,
    points: FloatArray,
) -> None:
    """Fill `points`, shaped (rows, axes), from `block`, shaped (features, rows).

    `codes` is shaped (numeric axes, codes) and padded with NaN. `imputed_values` is shaped (numeric axes,
    states). `state_axes` has each numeric axis's state axis, or -1.
    """
    for row in range(len(points)):
        for axis in range(len(numeric_inputs)):
            value = block[numeric_inputs[axis], row]
            state = _MISSING if math.isnan(value) else _PRESENT
            for code in range(codes.shape[1]):
                if value == codes[axis, code]:
                    state = _FIRST_CODE + code
            coordinate = (value if state == _PRESENT else imputed_values[axis, state]) * scale_factors[axis]
            # Adding zero makes -0.0 and 0.0 one point.
            points[row, axis] = (
                math.copysign(_MAX_COORDINATE, coordinate)
                if abs(coordinate) > _MAX_COORDINATE
                else coordinate + 0.0
            )
            if state_axes[axis] >= 0:
                points[row, state_axes[axis]] = state
        for axis in range(len(categorical_inputs)):
            category = block[categorical_inputs[axis], row]
            points[row, len(numeric_inputs) + axis] = -1.0 if math.isnan(category) else category
