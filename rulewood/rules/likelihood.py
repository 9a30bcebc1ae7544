"""Rule quality measures. Counts are shaped (..., 2): incorrectly, then correctly classified rows."""

import numpy as np

from rulewood.utils.array_types import FloatArray

_WILSON_Z_SCORE = 2.0


def compute_likelihood_gain(subset_counts: FloatArray, total_counts: FloatArray) -> FloatArray:
    """Return the log-likelihood gain of splitting `subset_counts` from the rest of `total_counts`.

    The gain is 0 unless the subset has a higher precision than the total.
    """
    gain = (
        _compute_total_entropy(total_counts)
        - _compute_total_entropy(subset_counts)
        - _compute_total_entropy(total_counts - subset_counts)
    )
    return np.where(
        subset_counts[..., 1] * total_counts[..., 0] > subset_counts[..., 0] * total_counts[..., 1], gain, 0.0
    )


def compute_pessimistic_precision(counts: FloatArray) -> FloatArray:
    """Return the lower bound of the Wilson score interval for the precision."""
    incorrect, correct, z = counts[..., 0], counts[..., 1], _WILSON_Z_SCORE
    total = np.maximum(incorrect + correct, 1e-300)
    lower_bound: FloatArray = (correct + z**2 / 2 - z * np.sqrt(incorrect * correct / total + z**2 / 4)) / (
        total + z**2
    )
    return lower_bound


def _compute_total_entropy(counts: FloatArray) -> FloatArray:
    """Return the binary entropy of `counts` in nats, multiplied by the total count."""
    incorrect, correct = counts[..., 0], counts[..., 1]
    return _compute_xlogx(incorrect + correct) - _compute_xlogx(incorrect) - _compute_xlogx(correct)


def _compute_xlogx(counts: FloatArray) -> FloatArray:
    """Return `counts * log(counts)`, which is 0 for a count of 0."""
    return counts * np.log(np.maximum(counts, 1e-300))
