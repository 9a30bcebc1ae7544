"""Kernels that sum naive Bayes log-likelihoods."""

import math

import numpy as np
from llvmlite import ir

from rulewood.utils.array_types import BoolArray, FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel
from rulewood.utils.simd import SimdVector, define_intrinsic

_LANE_COUNT = 32
_BATCH_ROWS = 16 * _LANE_COUNT
_MAX_COMPARISONS = 32
"""Above this many comparisons over all classes, it is faster to find the bin once and look it up."""

_VECTOR = SimdVector(ir.DoubleType(), _LANE_COUNT)
_simd_broadcast = define_intrinsic(_VECTOR, _VECTOR.broadcast, 1)
_simd_load = define_intrinsic(_VECTOR, _VECTOR.load, 2)
_simd_store = define_intrinsic(_VECTOR, _VECTOR.store, 3)
_simd_add = define_intrinsic(_VECTOR, lambda b, x, y: b.fadd(x, y), 2)
_simd_select_greater_equal = define_intrinsic(
    _VECTOR, lambda b, x, y, if_true, if_false: b.select(b.fcmp_ordered(">=", x, y), if_true, if_false), 4
)


_MAX_Z_SCORE = 1e100


@kernel
def sum_log_likelihoods(
    block: FeatureBlock,
    is_numeric: BoolArray,
    bin_offsets: IntArray,
    edges: FloatArray,
    log_likelihoods: FloatArray,
    log_priors: FloatArray,
) -> FloatArray:
    """Return the log prior plus each feature's log-likelihood, shaped (classes, rows).

    `block` is shaped (features, rows), `edges` (bins,) and `log_likelihoods` (classes, bins), relative to the
    first class. The bins of feature `f` are `bin_offsets[f]:bin_offsets[f + 1]`.
    """
    feature_count, row_count = block.shape
    class_count = len(log_priors)
    log_odds = np.empty((class_count, row_count))
    capacity = min(row_count + _LANE_COUNT, _BATCH_ROWS)  # Padded for full vectors.
    sums, tail_buffer, bin_indexes = (
        np.empty((class_count, capacity)),
        np.zeros(_LANE_COUNT),
        np.empty(capacity, np.uint64),
    )
    for start in range(0, row_count, _BATCH_ROWS):
        stop = min(start + _BATCH_ROWS, row_count)
        for class_index in range(class_count):
            sums[class_index].fill(log_priors[class_index])
        for feature in range(feature_count):
            values, first, end = block[feature, start:stop], bin_offsets[feature], bin_offsets[feature + 1]
            if (end - first) * (class_count - 1) <= _MAX_COMPARISONS:
                for class_index in range(1, class_count):
                    _add_step_function(
                        values,
                        edges[first:end],
                        log_likelihoods[class_index, first:end],
                        sums[class_index],
                        tail_buffer,
                    )
                continue
            _find_bin_indexes(values, edges[first:end], is_numeric[feature], bin_indexes)
            for class_index in range(1, class_count):
                class_sums, bin_log_likelihoods = sums[class_index], log_likelihoods[class_index, first:end]
                for row in range(len(values)):
                    class_sums[row] += bin_log_likelihoods[bin_indexes[row]]
        for class_index in range(class_count):
            class_sums, output = sums[class_index], log_odds[class_index, start:stop]
            for row in range(len(output)):
                output[row] = class_sums[row]
    return log_odds


@inline_kernel
def _add_step_function(
    values: FloatArray, edges: FloatArray, heights: FloatArray, sums: FloatArray, tail_buffer: FloatArray
) -> None:
    """Add to `sums` the height at the last edge <= each value, computed in SIMD registers."""
    full_groups, remainder = len(values) // _LANE_COUNT, len(values) % _LANE_COUNT
    for lane in range(remainder):
        tail_buffer[lane] = values[full_groups * _LANE_COUNT + lane]
    for group in range(full_groups + (remainder > 0)):
        vector = _simd_load(values, group) if group < full_groups else _simd_load(tail_buffer, 0)
        height = _simd_broadcast(heights[0])
        for bin_index in range(1, len(edges)):
            height = _simd_select_greater_equal(
                vector, _simd_broadcast(edges[bin_index]), _simd_broadcast(heights[bin_index]), height
            )
        _simd_store(sums, group, _simd_add(_simd_load(sums, group), height))


@inline_kernel
def _find_bin_indexes(values: FloatArray, edges: FloatArray, is_numeric: bool, bin_indexes: IntArray) -> None:
    """Write the bin of each of `values` to `bin_indexes`. Bin 0 is for missing values."""
    if not is_numeric:
        for row in range(len(values)):
            bin_indexes[row] = min(int(values[row]) + 1, len(edges) - 1) if values[row] >= 0 else 0
        return
    bin_indexes.fill(0)
    last = len(edges) - 1
    for edge_index in range(1, len(edges), 4):
        a, b, c, d = (
            edges[edge_index],
            edges[min(edge_index + 1, last)],
            edges[min(edge_index + 2, last)],
            edges[min(edge_index + 3, last)],
        )
        for row in range(len(values)):
            x = values[row]
            bin_indexes[row] = min(
                np.int64(bin_indexes[row]) + (x >= a) + (x >= b) + (x >= c) + (x >= d), last
            )


@kernel
def add_gaussian_log_density(
    values: FloatArray, special_codes: FloatArray, parameters: FloatArray, weight: float, log_odds: FloatArray
) -> None:
    """Add `weight` times each value's Gaussian log density to `log_odds`, shaped (classes, rows).

    `parameters` is shaped (2, classes): means and standard deviations. Missing values and `special_codes` add
    nothing.
    """
    for class_index in range(len(log_odds)):
        mean, deviation = parameters[0, class_index], parameters[1, class_index]
        log_peak = -math.log(deviation)
        for row in range(len(values)):
            is_ordinary = not math.isnan(values[row])
            for code in special_codes:
                is_ordinary &= values[row] != code
            z_score = min(abs(values[row] - mean) / deviation, _MAX_Z_SCORE)
            log_odds[class_index, row] += weight * (log_peak - z_score * z_score / 2) if is_ordinary else 0.0
