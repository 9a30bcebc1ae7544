"""Numerically stable weighted means and variances that can be pooled across groups."""

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.errors import DataError
from rulewood.utils.array_types import FloatArray

_MAX_MAGNITUDE = 1e100


def compute_class_moments(data: Dataset, index: int) -> FloatArray:
    """Return the mean and variance of feature `index` in each class, shaped (2, classes).

    Missing values and special codes are excluded.

    Raises:
        DataError: If a value's magnitude exceeds `_MAX_MAGNITUDE`.
    """
    feature, values, class_count = (
        data.schema.features[index],
        data.get_column(index),
        len(data.schema.labels),
    )
    is_ordinary = ~np.isnan(values) & ~np.isin(values, feature.special_codes)
    if not is_ordinary.any():
        return np.zeros((2, class_count))
    numeric_values, class_indexes = values[is_ordinary], data.class_indexes[is_ordinary]
    if abs(numeric_values).max() > _MAX_MAGNITUDE:
        raise DataError(
            f"Column {feature.name!r} holds numbers beyond the limit of {_MAX_MAGNITUDE:g} for `gaussian`."
        )
    weights = np.ones(len(numeric_values)) if data.weights is None else data.weights[is_ordinary]
    proportions = weights / np.bincount(class_indexes, weights, class_count)[class_indexes]
    # Shift by the first value, so that a constant feature has a variance of exactly zero.
    means = numeric_values[0] + np.bincount(
        class_indexes, proportions * (numeric_values - numeric_values[0]), class_count
    )
    return np.array(
        [
            means,
            np.bincount(
                class_indexes, proportions * (numeric_values - means[class_indexes]) ** 2, class_count
            ),
        ]
    )


def pool_moments(weights: FloatArray, moments: FloatArray) -> FloatArray:
    """Return the pooled mean and variance of groups with `weights` (groups,) and `moments` (2, groups)."""
    if not weights.any():
        return np.zeros(2)
    (means, variances), proportions = moments, weights / weights.sum()
    origin = means[proportions.argmax()]
    mean = origin + proportions @ (means - origin)
    return np.array([mean, proportions @ (variances + (means - mean) ** 2)])
