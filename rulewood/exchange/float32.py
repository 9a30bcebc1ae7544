"""Float64 boundaries for models that round their inputs to float32 before comparing them."""

import math

import numpy as np


def round_to_float32(number: float) -> float:
    """Return the float32 nearest to `number`, which is infinite on overflow."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def compute_float32_boundary(threshold: float, inclusive: bool = True) -> tuple[float, bool]:
    """Convert `float32(x) <= threshold`, or `<` unless `inclusive`, to an upper bound on the float64 `x`.

    Returns:
        The bound, which is the midpoint of two adjacent float32 values, and whether it is inclusive.
    """
    with np.errstate(over="ignore"):
        lower = np.float32(threshold)
        if float(lower) > threshold or (float(lower) == threshold and not inclusive):
            lower = np.nextafter(lower, np.float32(-np.inf))
        upper = np.nextafter(lower, np.float32(np.inf))
    # IEEE 754 rounds as if infinity were 2**128.
    boundary = (max(float(lower), -(2.0**128)) + min(float(upper), 2.0**128)) / 2
    return boundary, round_to_float32(boundary) == float(lower)


def compute_float32_preimage(low: float, high: float) -> tuple[float, float]:
    """Return the closed interval of the float64 values whose float32 is in [`low`, `high`]."""
    low, is_excluded = compute_float32_boundary(low, inclusive=False)
    high, is_included = compute_float32_boundary(high)
    return (
        math.nextafter(low, math.inf) if is_excluded else low,
        high if is_included else math.nextafter(high, -math.inf),
    )
