"""A vectorized softmax kernel."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel
from rulewood.utils.simd import define_intrinsic


def _emit_multiply_add(builder: Any, *operands: Any) -> Any:
    """Emit `a * b + c`, fused if the CPU supports it, in both vector and scalar code."""
    double = ir.DoubleType()
    fmuladd = builder.module.declare_intrinsic(
        "llvm.fmuladd", [double], ir.FunctionType(double, [double] * 3)
    )
    return builder.call(fmuladd, operands)


_multiply_add = define_intrinsic(types.float64, _emit_multiply_add, 3)

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
"""A Cody-Waite split of log(2). The high part has few enough bits that its multiples are exact."""

_EXP_SERIES = tuple((1 / math.factorial(power), 1 / math.factorial(power + 1)) for power in range(12, -1, -2))

_MIN_EXPONENT = -708.0


@kernel
def apply_softmax(logits: FloatArray) -> IntArray:
    """Convert `logits`, shaped (classes, rows), to probabilities in place, and return each row's argmax.

    A tie goes to the first class.
    """
    class_count, row_count = logits.shape
    maximums, totals, predictions = (
        np.full(row_count, -np.inf),
        np.zeros(row_count),
        np.zeros(row_count, np.int32),
    )
    for class_index in range(class_count):
        for row in range(row_count):
            maximums[row] = (
                logits[class_index, row] if logits[class_index, row] > maximums[row] else maximums[row]
            )
    for class_index in range(class_count):
        class_values = logits[class_index]
        for row in range(row_count):
            class_values[row] = _compute_exp(class_values[row] - maximums[row])
        for row in range(row_count):
            totals[row] += class_values[row]
    for row in range(row_count):
        maximums[row] = 1 / totals[row]
    for class_index in range(class_count):
        class_values = logits[class_index]
        for row in range(row_count):
            class_values[row] *= maximums[row]
        for row in range(row_count):  # Branchless argmax: increment until the maximum is reached.
            predictions[row] += (predictions[row] == class_index) & (class_values[row] < maximums[row])
    return predictions


@inline_kernel
def _compute_exp(exponent: float) -> float:
    """Compute `exp(exponent)` for `exponent <= 0`, by range reduction and a Taylor polynomial.

    Unlike `math.exp`, it allows the calling loop to be vectorized.
    """
    clamped = exponent if exponent > _MIN_EXPONENT else _MIN_EXPONENT
    binary_exponent = np.rint(clamped * (1 / math.log(2)))
    remainder = _multiply_add(binary_exponent, -_LN2_LOW, _multiply_add(binary_exponent, -_LN2_HIGH, clamped))
    square, polynomial = remainder * remainder, 0.0
    for even, odd in _EXP_SERIES:  # Two terms per step, which halves the dependency chain.
        polynomial = _multiply_add(polynomial, square, _multiply_add(odd, remainder, even))
    power_of_two: float = np.int64((np.int64(binary_exponent) + 1023) << 52).view(np.float64)
    return polynomial * power_of_two if exponent > _MIN_EXPONENT else 0.0
