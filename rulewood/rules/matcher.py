"""Rule matching for one row or many, by partitioning the rows through the compiled graph with SIMD."""

from collections.abc import Sequence
from functools import cache, partial
from struct import pack, unpack
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rulewood.core.schema import Feature
from rulewood.rules.atoms import MISSING_BIT, FeatureAtoms, build_boxes, get_lowest_set_bit
from rulewood.rules.compiler import BranchNode, RuleCompiler
from rulewood.rules.conditions import Condition
from rulewood.utils.array_types import FeatureBlock, IntArray
from rulewood.utils.gc import raise_gc_threshold
from rulewood.utils.jit import inline_kernel, kernel
from rulewood.utils.simd import SimdVector, define_intrinsic

# The graph is a single array of 64-bit words, because passing one more kernel argument costs as much as
# matching one row. It holds a header, the tests, and the bitsets of large category sets.
_DEPTH, _ROOTS = 0, 1
# The words of a test. A link is the offset of a test, -1 for no rule, or -2 minus a rule's index.
# A flip of -1 inverts the result of the test.
_LOW_LINK, _HIGH_LINK, _INPUT_INDEX, _KIND, _OPERAND, _FLIP, _WORDS_PER_TEST = range(7)
# The test kinds. NaN fails _AT_LEAST and passes _NOT_BELOW. The operand of _IN_SMALL_SET is the bitset
# itself, and that of _IN_SET is the bitset's offset.
_AT_LEAST, _NOT_BELOW, _IN_SMALL_SET, _IN_SET = range(4)
_LANE_COUNT = 8
# For each lane mask, the permutation that lists the lanes with a clear bit, then the others in reverse.
_PARTITION_PERMUTATIONS = np.array(
    [
        sorted(range(_LANE_COUNT), key=lambda lane: 2 * _LANE_COUNT - lane if bits >> lane & 1 else lane)
        for bits in range(1 << _LANE_COUNT)
    ],
    np.uint32,
)
_INT64 = ir.IntType(64)


class RuleMatcher:
    """Finds the first matching rule in each of `groups`, which are sequences of indexes into `rules`.

    `block_rows` gives the row of the block that holds each of `features`, if they are not its first rows.
    """

    @raise_gc_threshold()
    def __init__(
        self,
        features: Sequence[Feature],
        rules: Sequence[Sequence[Condition]],
        groups: Sequence[Sequence[int]],
        block_rows: Sequence[int] | None = None,
    ) -> None:
        atoms, boxes = build_boxes(features, rules)
        compiler = RuleCompiler(atoms, boxes)
        roots = [compiler.compile_first_match(group) for group in groups]
        self.group_count = len(groups)
        self.branch_count = len(compiler.branch_nodes)
        self.graph = _serialize_graph(
            compiler.branch_nodes, atoms, len(rules) + 1, roots, block_rows or range(len(atoms))
        )

    def match_block(self, block: FeatureBlock) -> IntArray:
        """Return the index of each group's first matching rule, or -1, shaped (groups, rows)."""
        fired = np.empty((self.group_count, block.shape[1]), np.int32)
        match_rules(self.graph, block, fired)
        return fired


def _serialize_graph(
    branch_nodes: Sequence[BranchNode],
    atoms: Sequence[FeatureAtoms],
    leaf_count: int,
    roots: Sequence[int],
    block_rows: Sequence[int],
) -> IntArray:
    """Serialize `branch_nodes` and the groups' `roots` to the int64 array that `match_rules` reads."""
    tests_offset = _ROOTS + len(roots)
    bitsets_offset = tests_offset + _WORDS_PER_TEST * len(branch_nodes)
    links = [*range(-1, -1 - leaf_count, -1), *range(tests_offset, bitsets_offset, _WORDS_PER_TEST)]
    depths, words = [0] * leaf_count, []
    bitsets = bytearray()

    @cache
    def encode_test(input_index: int, high_mask: int) -> tuple[int, int]:
        """Return the kind and operand of a test, appending its bitset to `bitsets` if it is large."""
        if atoms[input_index].feature.is_numeric:
            (bits,) = unpack("q", pack("d", _get_threshold(atoms[input_index], high_mask)))
            return _NOT_BELOW if high_mask & MISSING_BIT else _AT_LEAST, bits
        if atoms[input_index].full_mask.bit_length() < 64:
            return _IN_SMALL_SET, high_mask
        bitset_offset = bitsets_offset + len(bitsets) // 8
        bitsets.extend(high_mask.to_bytes(8 * (atoms[input_index].atom_count // 64 + 1), "little"))
        return _IN_SET, bitset_offset

    for input_index, high_mask, low_child, high_child in branch_nodes:
        # Rows that fail any test of a rule converge on the next rule, which has a lower node index. That
        # must be the low side, because only low rows are merged on the stack.
        flip = high_child >= leaf_count and not leaf_count <= low_child < high_child
        sides = [links[high_child], links[low_child]] if flip else [links[low_child], links[high_child]]
        words += [*sides, block_rows[input_index], *encode_test(input_index, high_mask), -flip]
        depths.append(1 + max(depths[low_child], depths[high_child]))
    header = [max(depths), *(links[root] for root in roots)]
    return np.concatenate([np.array(header + words, np.int64), np.frombuffer(bitsets, "<i8")])


def _get_threshold(atoms: FeatureAtoms, high_mask: int) -> float:
    """Return the smallest number in `high_mask`, or infinity if it has only the missing value."""
    lowest_atom = get_lowest_set_bit(high_mask & ~MISSING_BIT).bit_length() - 2
    return np.inf if lowest_atom < 0 else atoms.cuts[lowest_atom - 1] if lowest_atom else -np.inf


def _emit_high_bits(width: int, builder: Any, graph: Any, test: Any, values: Any, rows: Any) -> Any:
    """Emit LLVM IR for a bit mask of which of the next `width` rows take the high side of `test`."""
    float_vector, int_vector = SimdVector(ir.DoubleType(), width), SimdVector(_INT64, width)
    kind, operand, flip = (
        builder.load(builder.gep(graph, [builder.add(test, _INT64(word))]))
        for word in (_KIND, _OPERAND, _FLIP)
    )
    row_indexes = [builder.load(builder.gep(rows, [_INT64(lane)])) for lane in range(width)]
    value = float_vector.gather(builder, values, row_indexes)

    def emit_threshold_test(compare: Any) -> Any:
        return compare(
            ">=", value, float_vector.broadcast(builder, builder.bitcast(operand, ir.DoubleType()))
        )

    def emit_set_test(is_small: bool) -> Any:
        """Emit the lookup of each category's bit. NaN maps to bit 0, the missing value."""
        code = builder.select(
            builder.fcmp_ordered(">=", value, float_vector.vector_type(0.0)),
            value,
            float_vector.vector_type(-1.0),
        )
        bit = builder.add(builder.fptosi(code, int_vector.vector_type), int_vector.vector_type(1))
        words = int_vector.broadcast(builder, operand)
        if not is_small:
            offset = builder.add(words, builder.lshr(bit, int_vector.vector_type(6)))
            words = int_vector.gather(
                builder, graph, [builder.extract_element(offset, _INT64(lane)) for lane in range(width)]
            )
        shifted = builder.lshr(words, builder.and_(bit, int_vector.vector_type(63)))
        return builder.trunc(shifted, ir.VectorType(ir.IntType(1), width))

    cases = {
        _AT_LEAST: partial(emit_threshold_test, builder.fcmp_ordered),
        _NOT_BELOW: partial(emit_threshold_test, builder.fcmp_unordered),
        _IN_SMALL_SET: partial(emit_set_test, is_small=True),
        _IN_SET: partial(emit_set_test, is_small=False),
    }
    bits = cgutils.alloca_once_value(builder, _INT64(0))
    for case, emit_test in cases.items():
        with builder.if_then(builder.icmp_signed("==", kind, _INT64(case))):
            builder.store(builder.zext(builder.bitcast(emit_test(), ir.IntType(width)), _INT64), bits)
    return builder.and_(builder.xor(builder.load(bits), flip), _INT64((1 << width) - 1))


_ROW_VECTOR = SimdVector(ir.IntType(32), _LANE_COUNT)
_load = define_intrinsic(_ROW_VECTOR, _ROW_VECTOR.load, 2)
_store = define_intrinsic(_ROW_VECTOR, _ROW_VECTOR.store, 3)
_permute = define_intrinsic(_ROW_VECTOR, _ROW_VECTOR.permute, 2)
_count_bits = define_intrinsic(types.int64, lambda builder, bits: builder.ctpop(bits), 1)
_test_rows = define_intrinsic(types.int64, partial(_emit_high_bits, _LANE_COUNT), 4)
_test_row = define_intrinsic(types.int64, partial(_emit_high_bits, 1), 4)
# Raw pointers avoid the reference counting of array slices.
_get_row_pointer = define_intrinsic(
    types.CPointer(types.uint32), lambda builder, rows, offset: builder.gep(rows, [offset]), 2
)
_get_value_pointer = define_intrinsic(
    types.CPointer(types.float64), lambda builder, block, offset: builder.gep(block, [offset]), 2
)


@inline_kernel
def _partition_rows(
    graph: IntArray, test: int, values: Any, rows: IntArray, start: int, stop: int, scratch_end: int
) -> int:
    """Partition `rows[start:stop]` by `test` with SIMD permutations, and return the end of the low rows.

    High rows are written downward from `scratch_end`, and then copied back after the low rows. Loads and
    stores are full vectors, so up to `_LANE_COUNT` elements after `stop` are overwritten.
    """
    low, high = start, scratch_end
    for offset in range(start, stop, _LANE_COUNT):
        row_pointer, active_lanes = _get_row_pointer(rows, offset), min(stop - offset, _LANE_COUNT)
        # Lanes past `stop` count as high, so the permutation puts them between the low and high rows.
        low_bits = ~_test_rows(graph, test, values, row_pointer) & (1 << active_lanes) - 1
        lanes = _permute(
            _load(row_pointer, 0), _load(_PARTITION_PERMUTATIONS, low_bits ^ (1 << _LANE_COUNT) - 1)
        )
        _store(_get_row_pointer(rows, low), 0, lanes)
        _store(_get_row_pointer(rows, high - _LANE_COUNT), 0, lanes)
        low += _count_bits(low_bits)
        high -= active_lanes - _count_bits(low_bits)
    for copy_offset in range(0, scratch_end - high, _LANE_COUNT):
        _store(
            _get_row_pointer(rows, low + copy_offset), 0, _load(_get_row_pointer(rows, high + copy_offset), 0)
        )
    return low


@kernel
def match_rules(graph: IntArray, block: FeatureBlock, fired: IntArray) -> None:
    """Find each group's first matching rule, by depth-first partitioning of the row indexes.

    Args:
        graph: The array from `_serialize_graph`.
        block: The encoded inputs, shaped (features, rows).
        fired: The output, shaped (groups, rows). Receives rule indexes, or -1 where no rule matches.
    """
    row_count = block.shape[1]
    # `rows` holds the row indexes, scratch space for partitioning, and a stack of (link, start) pairs.
    # It is zero-filled, so that every lane that is loaded is a valid row index.
    scratch_end = 2 * (row_count + _LANE_COUNT)
    stack_base = scratch_end + _LANE_COUNT
    rows = np.zeros(stack_base + 2 * graph[_DEPTH], np.uint32)
    for group in range(len(fired) if row_count else 0):
        for row in range(row_count):
            rows[row], fired[group, row] = row, -1
        link, start, stop, stack_top = graph[_ROOTS + group], 0, row_count, stack_base
        while True:
            while link >= 0:
                if stack_top > stack_base and rows[stack_top - 2] == link:  # Merge with rows pending here.
                    start, stack_top = np.int64(rows[stack_top - 1]), stack_top - 2  # type: ignore[assignment]
                values = _get_value_pointer(block, graph[link + _INPUT_INDEX] * row_count)
                if stop - start == 1:
                    link = graph[
                        link + _LOW_LINK + _test_row(graph, link, values, _get_row_pointer(rows, start))
                    ]
                    continue
                split_index = _partition_rows(graph, link, values, rows, start, stop, scratch_end)
                if start < split_index < stop:  # Visit high rows first, so no pending row is after `stop`.
                    if stack_top == stack_base or rows[stack_top - 2] != np.uint32(graph[link + _LOW_LINK]):
                        rows[stack_top], rows[stack_top + 1], stack_top = (
                            graph[link + _LOW_LINK],
                            start,
                            stack_top + 2,
                        )
                    start = split_index
                link = graph[link + _LOW_LINK + (split_index < stop)]
            for index in range(np.uint64(start), np.uint64(stop if link < -1 else start)):
                fired[group, rows[index]] = -2 - link
            if stack_top == stack_base:
                break
            stack_top -= 2
            link, start, stop = np.int32(rows[stack_top]), np.int64(rows[stack_top + 1]), start  # type: ignore[assignment]
