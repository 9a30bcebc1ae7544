"""Sparse input encoding: one float32 per feature, however many network inputs the feature has.

A value below `ONE_HOT_OFFSET` is the activation of the feature's first input. `ONE_HOT_OFFSET + i` sets its
input `i` to 1.
"""

import math
from collections.abc import Sequence

import numpy as np

from rulewood.core.schema import Feature
from rulewood.network.scaling import StandardScaling, count_feature_inputs
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import kernel
from rulewood.utils.simd import Float32Array

ONE_HOT_OFFSET = 16
_MAX_LINEAR_Z_SCORE = 4.0
"""Beyond this many standard deviations from its center, a value is compressed logarithmically."""


class InputLayer:
    """Encodes feature blocks as network inputs."""

    def __init__(self, features: Sequence[Feature], scalings: Sequence[StandardScaling]) -> None:
        self.input_offsets: IntArray = np.cumsum([0, *map(count_feature_inputs, features)])
        """The index of each feature's first input, followed by that of the bias."""
        self._category_counts = np.array(
            [-1 if feature.is_numeric else len(feature.categories) for feature in features], int
        )
        self._scalings = np.array(
            [(scaling.center, scaling.standard_deviation) for scaling in scalings], float
        ).reshape(-1, 2)
        self._special_codes = np.array(
            [code for feature in features for code in feature.special_codes], float
        )
        self._code_offsets = np.cumsum([0, *(len(feature.special_codes) for feature in features)])

    def encode_block(self, block: FeatureBlock) -> Float32Array:
        """Return the encoded rows, shaped (rows, features + 1). The last column is 1, for the bias."""
        return _encode_inputs(
            block, self._category_counts, self._scalings, self._special_codes, self._code_offsets
        )


def fit_scaling(values: FloatArray, weights: FloatArray | None, trim: float = 0) -> StandardScaling:
    """Return the weighted mean and standard deviation, after winsorizing the fraction `trim` at each end."""
    if not len(values) or values.min() == values.max():
        return StandardScaling(float(values[0]) if len(values) else 0.0)
    if trim:
        low, high = np.quantile(values, [trim, 1 - trim], method="inverted_cdf", weights=weights)
        values = values.clip(low, high) if low < high else values
    magnitude = float(abs(values).max())
    normalized = values / magnitude  # Prevents overflow in the squares.
    mean = np.average(normalized, weights=weights)
    deviation = math.sqrt(np.average((normalized - mean) ** 2, weights=weights))
    return StandardScaling(float(mean) * magnitude, min(deviation, 1) * magnitude)


@kernel
def _encode_inputs(
    block: FeatureBlock,
    category_counts: IntArray,
    scalings: FloatArray,
    codes: FloatArray,
    code_offsets: IntArray,
) -> Float32Array:
    """Encode `block`, shaped (features, rows), as inputs shaped (rows, features + 1).

    `category_counts` is -1 for a numeric feature. `scalings` is shaped (features, 2): centers and standard
    deviations.
    """
    feature_count, row_count = block.shape
    inputs = np.empty((row_count, feature_count + 1), np.float32)
    for row in range(row_count):
        for feature in range(feature_count):
            value, category_count = block[feature, row], category_counts[feature]
            first, end = code_offsets[feature], code_offsets[feature + 1]
            if value != value:
                encoded = float(ONE_HOT_OFFSET + (category_count if category_count >= 0 else 1 + end - first))
            elif category_count >= 0:
                encoded = ONE_HOT_OFFSET + value if 0 <= value < category_count else 0.0
            else:
                center, deviation = scalings[feature, 0], scalings[feature, 1]
                encoded = (value - center) / deviation if deviation > 0 else 0.0
                if abs(encoded) > _MAX_LINEAR_Z_SCORE:
                    encoded = math.copysign(
                        min(
                            _MAX_LINEAR_Z_SCORE + math.log1p(abs(encoded) - _MAX_LINEAR_Z_SCORE),
                            ONE_HOT_OFFSET - 1,
                        ),
                        encoded,
                    )
                for code in range(first, end):
                    if value == codes[code]:
                        encoded = ONE_HOT_OFFSET + 1 + code - first
            inputs[row, feature] = encoded
        inputs[row, feature_count] = 1
    return inputs
