"""SIMD arithmetic on a group of units. Operations are never reordered, so results are batch-independent."""

from typing import Any

from llvmlite import ir
from numba import types

from rulewood.utils.simd import SimdVector, call_llvm_intrinsic, define_intrinsic

GROUP_SIZE = 64
_VECTOR = SimdVector(ir.FloatType(), GROUP_SIZE)
_ZERO = _VECTOR.vector_type(None)


def _emit_intrinsic_call(builder: Any, name: str, *operands: Any) -> Any:
    """Emit a call to the vector form of the LLVM intrinsic `name`."""
    return call_llvm_intrinsic(builder, f"{name}.v{GROUP_SIZE}f32", _VECTOR.vector_type, *operands)


def _emit_sum(builder: Any, vector: Any) -> Any:
    """Emit IR that sums the lanes of `vector` pairwise, in a fixed order."""
    while half := vector.type.count // 2:
        masks = (ir.VectorType(ir.IntType(32), half)(list(range(start, start + half))) for start in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, mask) for mask in masks))
    return builder.extract_element(vector, ir.IntType(32)(0))


def _emit_select_greater(builder: Any, values: Any, threshold: Any, vector: Any) -> Any:
    """Emit IR that selects `vector` where `values > threshold`, and 0 elsewhere."""
    return builder.select(builder.fcmp_ordered(">", values, threshold), vector, _ZERO)


simd_broadcast = define_intrinsic(_VECTOR, _VECTOR.broadcast, 1)
simd_load = define_intrinsic(_VECTOR, _VECTOR.load, 2)
simd_store = define_intrinsic(_VECTOR, _VECTOR.store, 3)
simd_multiply = define_intrinsic(_VECTOR, lambda b, x, y: b.fmul(x, y), 2)
simd_divide = define_intrinsic(_VECTOR, lambda b, x, y: b.fdiv(x, y), 2)
simd_multiply_add = define_intrinsic(
    _VECTOR, lambda b, x, y, z: _emit_intrinsic_call(b, "fmuladd", x, y, z), 3
)
simd_sqrt = define_intrinsic(_VECTOR, lambda b, x: _emit_intrinsic_call(b, "sqrt", x), 1)
simd_abs = define_intrinsic(_VECTOR, lambda b, x: _emit_intrinsic_call(b, "fabs", x), 1)
simd_select_greater = define_intrinsic(_VECTOR, _emit_select_greater, 3)
simd_sum = define_intrinsic(types.float32, _emit_sum, 1)
