"""Distances to 128 points at once, in float32 SIMD registers.

With auto-vectorization the compiler keeps a loop's running sums in memory. A `SimdVector` holds all 128 in
one value, which LLVM maps to the processor's vector registers.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rulewood.utils.jit import inline_kernel
from rulewood.utils.simd import (
    Float32Array,
    SimdVector,
    allocate_aligned_zeros,
    call_llvm_intrinsic,
    define_intrinsic,
)

LANE_COUNT = 128

_FLOAT_VECTOR, _INT_VECTOR = SimdVector(ir.FloatType(), LANE_COUNT), SimdVector(ir.IntType(32), LANE_COUNT)
_FMA_FLAGS = ("contract",)


def _emit_any_less_equal(builder: Any, vector: Any, limits: Any) -> Any:
    """Emit IR that tests whether any lane of `vector` is <= that of `limits`."""
    mask = builder.bitcast(builder.fcmp_ordered("<=", vector, limits), ir.IntType(LANE_COUNT))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


def _emit_argmin(builder: Any, values: Any) -> Any:
    """Emit IR for the argmin of non-negative floats, which sort like their bit patterns, with NaN last."""
    bit_patterns = _INT_VECTOR.load(builder, values, ir.IntType(64)(0))
    minimum = call_llvm_intrinsic(
        builder, f"vector.reduce.umin.v{LANE_COUNT}i32", ir.IntType(32), bit_patterns
    )
    mask = builder.bitcast(
        builder.icmp_unsigned("==", bit_patterns, _INT_VECTOR.broadcast(builder, minimum)),
        ir.IntType(LANE_COUNT),
    )
    return builder.trunc(builder.cttz(mask, ir.IntType(1)(1)), ir.IntType(64))


_simd_broadcast = define_intrinsic(_FLOAT_VECTOR, _FLOAT_VECTOR.broadcast, 1)
_simd_load = define_intrinsic(_FLOAT_VECTOR, _FLOAT_VECTOR.load, 2)
_simd_store = define_intrinsic(_FLOAT_VECTOR, _FLOAT_VECTOR.store, 3)
_simd_subtract = define_intrinsic(_FLOAT_VECTOR, lambda b, x, y: b.fsub(x, y), 2)
_simd_min = define_intrinsic(_FLOAT_VECTOR, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y), 2)
_simd_max = define_intrinsic(_FLOAT_VECTOR, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y), 2)
_simd_add = define_intrinsic(_FLOAT_VECTOR, lambda b, x, y: b.fadd(x, y, flags=_FMA_FLAGS), 2)
_simd_negate = define_intrinsic(_FLOAT_VECTOR, lambda b, x: b.fneg(x), 1)
_simd_multiply = define_intrinsic(_FLOAT_VECTOR, lambda b, x, y: b.fmul(x, y, flags=_FMA_FLAGS), 2)
_simd_select_unequal = define_intrinsic(
    _FLOAT_VECTOR,
    lambda b, x, y, z: b.select(b.fcmp_ordered("!=", x, y), z, _FLOAT_VECTOR.vector_type(None)),
    3,
)
_simd_any_less_equal = define_intrinsic(types.boolean, _emit_any_less_equal, 2)
find_min_lane = define_intrinsic(types.int64, _emit_argmin, 1)


@inline_kernel
def _add_term(total: Any, difference: Any, power: int) -> Any:
    """Return `total + abs(difference) ** power`, lane by lane."""
    if power == 1:
        return _simd_add(total, _simd_max(difference, _simd_negate(difference)))
    factor = difference if power == 2 else _simd_multiply(difference, difference)
    return _simd_add(total, _simd_multiply(factor, factor))


@inline_kernel
def compute_block_distances(
    points: Float32Array,
    block: int,
    queries: Float32Array,
    query: int,
    mismatch_costs: Float32Array,
    power: int,
    limit: float,
    output: Float32Array,
) -> bool:
    """Return whether any point of `block` is within `limit`. If so, write its reduced distances to `output`.

    `points` is shaped (blocks, axes, LANE_COUNT). The last `len(mismatch_costs)` axes are categorical.
    """
    axis_count = points.shape[1]
    numeric_count = axis_count - len(mismatch_costs)
    total = _simd_broadcast(np.float32(0))
    for axis in range(numeric_count):
        value = queries[query, axis]
        if not np.isnan(value):
            difference = _simd_subtract(_simd_broadcast(value), _simd_load(points, block * axis_count + axis))
            total = _add_term(total, difference, power)
    for axis in range(numeric_count, axis_count):
        category, cost = (
            _simd_broadcast(queries[query, axis]),
            _simd_broadcast(mismatch_costs[axis - numeric_count]),
        )
        total = _simd_add(
            total, _simd_select_unequal(category, _simd_load(points, block * axis_count + axis), cost)
        )
    is_any_within: bool = _simd_any_less_equal(total, _simd_broadcast(np.float32(limit)))
    if is_any_within:
        _simd_store(output, 0, total)
    return is_any_within


@inline_kernel
def compute_box_distances(
    lower_bounds: Float32Array,
    upper_bounds: Float32Array,
    queries: Float32Array,
    query: int,
    mismatch_costs: Float32Array,
    power: int,
    output: Float32Array,
) -> None:
    """Fill `output[query]` with the minimum reduced distance to each bounding box.

    `lower_bounds` and `upper_bounds` are shaped (groups of boxes, axes, LANE_COUNT).
    """
    group_count, axis_count, _ = lower_bounds.shape
    numeric_count = axis_count - len(mismatch_costs)
    for group in range(group_count):
        total = _simd_broadcast(np.float32(0))
        for axis in range(axis_count):
            if np.isnan(queries[query, axis]):
                continue
            value, row = _simd_broadcast(queries[query, axis]), group * axis_count + axis
            nearest = _simd_min(
                _simd_max(value, _simd_load(lower_bounds, row)), _simd_load(upper_bounds, row)
            )
            if axis < numeric_count:
                difference = _simd_subtract(value, nearest)
                total = _add_term(total, difference, power)
            else:
                total = _simd_add(
                    total,
                    _simd_select_unequal(
                        value, nearest, _simd_broadcast(mismatch_costs[axis - numeric_count])
                    ),
                )
        _simd_store(output, query * group_count + group, total)


def to_lane_layout(rows: Float32Array) -> Float32Array:
    """Rearrange `rows` from (points, axes) to (blocks, axes, LANE_COUNT), padding with the last point."""
    block_count, axis_count = -(-len(rows) // LANE_COUNT), rows.shape[1]
    padded = rows[np.minimum(np.arange(block_count * LANE_COUNT), len(rows) - 1)]
    blocks = allocate_aligned_zeros(padded.size).reshape(block_count, axis_count, LANE_COUNT)
    blocks[...] = padded.reshape(block_count, LANE_COUNT, axis_count).transpose(0, 2, 1)
    return blocks
