"""Checks that validators of untrusted models share. Kernels check no bounds, so they rely on these."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rulewood.core.schema import Feature, Schema
from rulewood.core.values import normalize_category
from rulewood.errors import ModelError

MAX_INT32 = 2**31 - 1


def require_valid(is_valid: object, message: str) -> None:
    """Raise ModelError with `message` and a final period unless `is_valid` is true."""
    if not is_valid:
        raise ModelError(f"{message}.")


def is_finite(numbers: ArrayLike, min_value: float = -np.inf) -> bool:
    """Return whether every element of `numbers` is finite and at least `min_value`."""
    array = np.asarray(numbers, np.float64)
    return bool((np.isfinite(array) & (array >= min_value)).all())


def is_increasing(numbers: Sequence[float]) -> bool:
    """Return whether `numbers` is finite and strictly increasing."""
    return is_finite(numbers) and bool((np.diff(numbers) > 0).all())


def is_distribution(probabilities: Sequence[float]) -> bool:
    """Return whether `probabilities` are non-negative and sum to 1 within 1e-6."""
    return is_finite(probabilities, 0) and abs(sum(probabilities) - 1) < 1e-6


def is_valid_encoding(feature: Feature, values: ArrayLike) -> bool:
    """Return whether each of `values` is NaN, or a finite number or category code as `feature` requires."""
    array = np.asarray(values, np.float64)
    non_missing = array[~np.isnan(array)]
    if feature.is_numeric:
        return is_finite(non_missing)
    return bool(np.isin(non_missing, range(feature.unseen_code + 1)).all())


def validate_features(features: Sequence[Feature]) -> None:
    """Raise ModelError for a duplicate name or category, or for values that do not match a feature's kind."""
    names = {feature.name for feature in features}
    require_valid(len(names) == len(features), "Two features have the same name")
    for feature in features:
        unexpected_values = feature.categories if feature.is_numeric else feature.special_codes
        require_valid(
            not unexpected_values and is_finite(feature.special_codes),
            f"The values of {feature.name!r} do not fit a {feature.kind}",
        )
        if bounds := feature.training_range:
            require_valid(
                feature.is_numeric and is_finite(bounds) and bounds[0] <= bounds[1],
                f"The training range of {feature.name!r} must be a number's finite minimum and maximum, "
                f"got {bounds}",
            )
        keys = {
            normalize_category(text, feature.keep_case, feature.fold_quotes) for text in feature.categories
        }
        require_valid(len(keys) == len(feature.categories), f"{feature.name!r} lists a category twice")


def validate_schema(schema: Schema) -> None:
    """Raise ModelError if the features, the target or the positive class of `schema` are invalid."""
    validate_features(schema.features)
    validate_features([schema.target])
    require_valid(schema.target.is_numeric or len(schema.labels) > 1, "The target needs two classes or more")
    require_valid(schema.positive in (None, *schema.labels), "The positive class is not one of the target's")
