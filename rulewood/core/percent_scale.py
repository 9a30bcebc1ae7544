"""Vectorized detection of percentages that lack their percent sign."""

import numpy as np

from rulewood.core.number_notation import describe_unscaled_percent
from rulewood.core.schema import Feature
from rulewood.errors import NotationError
from rulewood.utils.array_types import BoolArray, ColumnArray


def validate_percent_scale(
    feature: Feature, numbers: ColumnArray, has_percent_sign: BoolArray | None = None
) -> None:
    """Apply the scale check of `Feature.parse_number` to a column.

    Args:
        feature: A numeric feature.
        numbers: The parsed values, of shape (rows,).
        has_percent_sign: Whether each value was written with a percent sign, or None if none was.

    Raises:
        NotationError: If a number without a percent sign is in `feature.unscaled_percent_ranges`.
    """
    for low, high in feature.unscaled_percent_ranges:
        rows = np.flatnonzero(numbers > np.float64(low) if low > 0 else numbers < np.float64(high))
        candidates = numbers[rows].astype(np.float64)
        is_invalid = (candidates > low) & (candidates < high) & ~np.isin(candidates, feature.special_codes)
        if has_percent_sign is not None:
            is_invalid &= ~has_percent_sign[rows]
        if is_invalid.any():
            row = int(rows[is_invalid.argmax()])
            raise NotationError(feature.name, row, describe_unscaled_percent(float(numbers[row])))
