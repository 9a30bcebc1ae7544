"""SIMD vector types and intrinsics for Numba kernels, emitted as portable LLVM IR."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

Float32Array: TypeAlias = NDArray[np.float32]


class SimdVector(types.Type):  # type: ignore[misc]
    """A Numba type for a fixed-width vector. LLVM lowers it to the CPU's vector registers."""

    def __init__(self, element_type: Any, lane_count: int) -> None:
        self.vector_type = ir.VectorType(element_type, lane_count)
        super().__init__(f"Lanes_{element_type}_{lane_count}")

    def broadcast(self, builder: Any, value: Any) -> Any:
        """Emit a vector with `value` in every lane."""
        first = builder.insert_element(self.vector_type(None), value, ir.IntType(32)(0))
        return builder.shuffle_vector(
            first, first, ir.VectorType(ir.IntType(32), self.vector_type.count)(None)
        )

    def load(self, builder: Any, pointer: Any, row: Any) -> Any:
        """Emit a load of the vector at index `row` of `pointer`."""
        return builder.load(self._get_row_address(builder, pointer, row), align=4, typ=self.vector_type)

    def store(self, builder: Any, pointer: Any, row: Any, lanes: Any) -> Any:
        """Emit a store of `lanes` to the vector at index `row` of `pointer`, and return `lanes`."""
        builder.store(lanes, self._get_row_address(builder, pointer, row), align=4)
        return lanes

    def gather(self, builder: Any, pointer: Any, indexes: list[Any]) -> Any:
        """Emit `pointer[indexes]` as scalar loads, which are faster than gather instructions."""
        lanes = self.vector_type(None)
        for lane, index in enumerate(indexes):
            element = builder.load(builder.gep(pointer, [builder.zext(index, ir.IntType(64))]))
            lanes = builder.insert_element(lanes, element, ir.IntType(32)(lane))
        return lanes

    def permute(self, builder: Any, lanes: Any, order: Any) -> Any:
        """Emit `lanes[order]` for 32-bit lanes. LLVM uses a single permute instruction if the CPU has one."""
        # Without the fence, the optimizer scalarizes `order` before it can recognize the permutation.
        floats = ir.VectorType(ir.FloatType(), self.vector_type.count)
        fenced = call_llvm_intrinsic(
            builder, f"arithmetic.fence.v{floats.count}f32", floats, builder.bitcast(order, floats)
        )
        order = builder.bitcast(fenced, self.vector_type)
        permuted = self.vector_type(None)
        for lane in map(ir.IntType(32), range(self.vector_type.count)):
            element = builder.extract_element(lanes, builder.extract_element(order, lane))
            permuted = builder.insert_element(permuted, element, lane)
        return permuted

    def _get_row_address(self, builder: Any, pointer: Any, row: Any) -> Any:
        """Emit the address of vector `row`, treating `pointer` as an array of vectors."""
        return builder.gep(
            builder.bitcast(pointer, self.vector_type.as_pointer()), [row], source_etype=self.vector_type
        )


register_model(SimdVector)(
    lambda manager, simd_type: models.PrimitiveModel(manager, simd_type, simd_type.vector_type)
)


def call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *operands: Any) -> Any:
    """Emit a call to the intrinsic `llvm.<name>`."""
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), operands
    )


def allocate_aligned_zeros(size: int) -> Float32Array:
    """Allocate `size` zeros aligned to a 64-byte cache line. A vector that spans two lines costs double."""
    buffer = np.zeros(size + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:size]


def define_intrinsic(return_type: Any, emit: Callable[..., Any], arity: int) -> Any:
    """Define a function that kernels can call.

    Args:
        return_type: The Numba type of the result.
        emit: Emits the LLVM IR, given the builder and the operands. An array is passed as its data pointer.
        arity: The number of operands, from 1 to 4.
    """

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        """Call `emit` with the unwrapped operands."""

        def unwrap_operand(numba_type: Any, operand: Any) -> Any:
            """Return the data pointer of an array, or any other operand unchanged."""
            if isinstance(numba_type, types.Array):
                return cgutils.create_struct_proxy(numba_type)(context, builder, operand).data
            return operand

        return emit(builder, *map(unwrap_operand, signature.args, operands))

    typers = {
        1: lambda _, a: (return_type(a), generate_code),
        2: lambda _, a, b: (return_type(a, b), generate_code),
        3: lambda _, a, b, c: (return_type(a, b, c), generate_code),
        4: lambda _, a, b, c, d: (return_type(a, b, c, d), generate_code),
    }
    return intrinsic(typers[arity])


def _emit_prefetch(builder: Any, pointer: Any, index: Any) -> None:
    """Emit a read prefetch of `pointer[index]` into all cache levels."""
    address = builder.bitcast(builder.gep(pointer, [index]), ir.IntType(8).as_pointer())
    read_access, max_locality, data_cache = map(ir.IntType(32), (0, 3, 1))
    call_llvm_intrinsic(builder, "prefetch.p0", ir.VoidType(), address, read_access, max_locality, data_cache)


prefetch = define_intrinsic(types.void, _emit_prefetch, 2)
"""Prefetch the element of an array at a flat index, to hide the latency of a later random access."""
