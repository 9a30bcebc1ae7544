"""Selection of short decimal thresholds, and assignment of values to bins."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import kernel

_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(309)])
_SEARCH_BATCH_SIZE = 512


@kernel
def find_shortest_decimal(below: float, above: float) -> float:
    """Return the shortest decimal `t` with `below < t <= above`, breaking ties toward the midpoint."""
    if below < 0 <= above:
        return 0.0
    midpoint = below / 2 + above / 2
    # The interval holds at most one multiple of 10**max_exponent, and every shorter decimal is a multiple.
    max_exponent = math.floor(math.log10(above - below)) + 1
    for exponent in range(min(max_exponent, 308), max(max_exponent - 3, -309), -1):
        power = _POWERS_OF_TEN[abs(exponent)]
        nearest = np.rint(midpoint / power if exponent >= 0 else midpoint * power)
        for multiple in (nearest, nearest + 1):
            candidate = multiple * power if exponent >= 0 else multiple / power
            if below < candidate <= above:
                return float(candidate)
    return above


def compute_quantile_cuts(values: FloatArray, weights: FloatArray | None, max_bins: int) -> FloatArray:
    """Return increasing cuts for at most `max_bins` bins of about equal weight.

    NaNs are ignored. A value equal to a cut is in the upper bin.
    """
    is_present = ~np.isnan(values)
    if weights is None:
        sorted_values = np.sort(values[is_present])
        return _compute_sorted_quantile_cuts(sorted_values, np.ones(len(sorted_values)), max_bins)
    order = np.argsort(values[is_present])
    return _compute_sorted_quantile_cuts(values[is_present][order], weights[is_present][order], max_bins)


@kernel
def _compute_sorted_quantile_cuts(values: FloatArray, weights: FloatArray, max_bins: int) -> FloatArray:
    """Choose equal-frequency cuts greedily from sorted `values` and `weights`, both of shape (rows,)."""
    unique_values, cumulative_weights = np.empty(len(values)), np.empty(len(values))
    unique_count, total = 0, 0.0
    for row in range(len(values)):
        unique_count += row == 0 or values[row] != values[row - 1]
        total += weights[row]
        unique_values[unique_count - 1], cumulative_weights[unique_count - 1] = values[row], total
    cuts = np.empty(max_bins)
    cut_count = below = 0
    while below < unique_count - 1 and cut_count < max_bins - 1:
        above = below + 1
        if unique_count - below > max_bins - cut_count:
            # Divide the remaining weight evenly, so that a very frequent value uses only one bin. A cut
            # may move by 25% of `target_weight` in either direction to reach a shorter decimal.
            assigned_weight = cumulative_weights[below - 1] if below else 0.0
            target_weight = (total - assigned_weight) / (max_bins - cut_count)
            while (
                below < unique_count - 2
                and cumulative_weights[below] < assigned_weight + 0.75 * target_weight
            ):
                below += 1
            above = below + 1
            while (
                above < unique_count - 1
                and cumulative_weights[above] <= assigned_weight + 1.25 * target_weight
            ):
                above += 1
        cuts[cut_count] = find_shortest_decimal(unique_values[below], unique_values[above])
        while unique_values[below] < cuts[cut_count]:
            below += 1
        cut_count += 1
    return cuts[:cut_count]


def assign_bins(
    cuts: ArrayLike, values: FloatArray, missing_bin: int, dtype: DTypeLike = np.intp
) -> IntArray:
    """Return the number of increasing `cuts` that are <= each value, or `missing_bin` for NaN.

    This is much faster than `np.searchsorted`.
    """
    cut_count = np.size(cuts)
    padded = np.full(1 << cut_count.bit_length(), np.nan)
    padded[:cut_count] = cuts
    read_only_values = np.ascontiguousarray(values, np.float64).view()
    read_only_values.flags.writeable = False  # So that the kernel compiles once.
    _search_bins(read_only_values, padded, missing_bin, bins := np.empty(len(values), dtype))
    return bins


@kernel
def _search_bins(values: FloatArray, cuts: FloatArray, missing_bin: int, bins: IntArray) -> None:
    """Write the bin of each of `values` to `bins`, both of shape (rows,), by branchless binary search.

    `cuts` is NaN-padded to a power of two. The searches of a batch are interleaved to hide load latency.
    """
    positions = np.empty(_SEARCH_BATCH_SIZE, np.uint64)
    for start in range(0, len(values), _SEARCH_BATCH_SIZE):
        batch, batch_bins = (
            values[start : start + _SEARCH_BATCH_SIZE],
            bins[start : start + _SEARCH_BATCH_SIZE],
        )
        for row in range(len(batch)):
            positions[row] = 0
        width, one = np.uint64(len(cuts)), np.uint64(1)
        while width := width >> one:
            probes = cuts[width - one :]
            for row in range(len(batch)):
                positions[row] += width & -np.uint64(probes[positions[row]] <= batch[row])
        for row in range(len(batch)):
            batch_bins[row] = missing_bin if batch[row] != batch[row] else np.int64(positions[row])
