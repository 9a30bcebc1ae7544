"""Row sets as bitsets, with 64 rows per int64 word."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from rulewood.utils.array_types import BoolArray, FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel


@intrinsic  # type: ignore[untyped-decorator]
def count_set_bits(_context: Any, word: Any) -> Any:
    """Count the set bits of `word` with LLVM's `ctpop`. Callable only from kernels."""
    return word(word), lambda _context, builder, _signature, arguments: builder.ctpop(arguments[0])


@inline_kernel
def find_lowest_set_row(word_index: int, word: int) -> np.uint64:
    """Return the row of the lowest set bit of the nonzero `word` at `word_index` in a bitset."""
    return np.uint64(64 * word_index + count_set_bits(~word & (word - 1)))


def pack_bits(flags: BoolArray) -> IntArray:
    """Pack the last axis of `flags` into zero-padded int64 words, least significant bit first."""
    packed_bytes = np.packbits(flags, axis=-1, bitorder="little")
    words = np.zeros((*packed_bytes.shape[:-1], -(-packed_bytes.shape[-1] // 8) * 8), np.uint8)
    words[..., : packed_bytes.shape[-1]] = packed_bytes
    return words.view(np.int64)


def build_bit_planes(weights: FloatArray, plane_count: int) -> tuple[IntArray, float]:
    """Quantize `weights` to integers, rounding up, and slice them into bit planes.

    Returns:
        The planes, shaped (plane_count, words), least significant first, and the weight of one unit.
    """
    unit = max(float(weights.max()), 1e-300) / (2**plane_count - 1.5)
    quantized = (weights / unit).astype(np.uint16) + np.uint16(1)
    return pack_bits(quantized & (1 << np.arange(plane_count, dtype=np.uint16))[:, None] != 0), unit


@kernel
def build_cumulative_bitsets(bins: IntArray, bin_offsets: IntArray) -> IntArray:
    """Return the rows in each bin or a lower bin of the same feature, shaped (total bins, words).

    `bins` has shape (features, rows). `bin_offsets` holds each feature's first bin, then the total.
    """
    bitsets = np.zeros((bin_offsets[-1], (bins.shape[1] + 63) // 64), np.int64)
    for feature in range(len(bins)):
        for row in range(bins.shape[1]):
            bitsets[bin_offsets[feature] + bins[feature, row], row >> 6] |= 1 << (row & 63)
        for bin_index in range(bin_offsets[feature] + 1, bin_offsets[feature + 1]):
            for word in range(bitsets.shape[1]):
                bitsets[bin_index, word] |= bitsets[bin_index - 1, word]
    return bitsets


@kernel
def build_term_bitsets(
    conditions: IntArray, cumulative_bitsets: IntArray, bin_offsets: IntArray, term_count: int
) -> IntArray:
    """Return the rows that satisfy every condition of each term, shaped (term_count, words).

    Each row of `conditions`, shaped (conditions, 3), is a term index, a feature index and a bit mask of bins.
    `cumulative_bitsets` comes from `build_cumulative_bitsets`.
    """
    word_count = cumulative_bitsets.shape[1]
    bitsets, matches = np.empty((term_count, word_count), np.int64), np.empty(word_count, np.int64)
    for term in range(term_count):
        for word in range(word_count):
            bitsets[term, word] = cumulative_bitsets[-1, word]
    for condition in range(len(conditions)):
        term_bitset, first_bin, mask = (
            bitsets[conditions[condition, 0]],
            bin_offsets[conditions[condition, 1]],
            conditions[condition, 2],
        )
        for word in range(word_count):
            matches[word] = 0
        for bin_index in range(63):
            if (mask ^ (mask >> 1)) >> bin_index & 1:  # A run of bins starts or ends here.
                boundary_bitset = cumulative_bitsets[first_bin + bin_index]
                for word in range(word_count):
                    matches[word] ^= boundary_bitset[word]
        for word in range(word_count):
            term_bitset[word] &= matches[word]
    return bitsets


@kernel
def compute_weighted_overlaps(
    left_bitsets: IntArray, right_bitsets: IntArray, planes: IntArray
) -> FloatArray:
    """Return the quantized weight of each pairwise intersection, shaped (left bitsets, right bitsets).

    All arguments have shape (n, words). `planes` comes from `build_bit_planes`, and the result is in its
    units.
    """
    overlaps, masked = np.empty((len(left_bitsets), len(right_bitsets))), np.empty_like(planes)
    for left in range(len(left_bitsets)):
        for plane_index in range(len(planes)):
            for word in range(planes.shape[1]):
                masked[plane_index, word] = planes[plane_index, word] & left_bitsets[left, word]
        for right in range(len(right_bitsets)):
            units, right_bitset = 0, right_bitsets[right]
            for plane_index in range(len(planes)):
                count, plane = 0, masked[plane_index]
                for word in range(len(right_bitset)):
                    count += count_set_bits(plane[word] & right_bitset[word])
                units += count << plane_index
            overlaps[left, right] = units
    return overlaps


@kernel
def sum_by_bitset(bitsets: IntArray, weights: FloatArray) -> FloatArray:
    """Sum `weights`, shaped (rows,), over the rows of each of `bitsets`, shaped (bitsets, words)."""
    sums = np.empty(len(bitsets))
    for bitset_index in range(len(bitsets)):
        total = 0.0
        for word_index in range(bitsets.shape[1]):
            word = bitsets[bitset_index, word_index]
            while word:
                total += weights[find_lowest_set_row(word_index, word)]
                word &= word - 1
        sums[bitset_index] = total
    return sums


@kernel
def sum_by_row(bitsets: IntArray, weights: FloatArray, row_count: int) -> FloatArray:
    """Sum `weights`, shaped (bitsets,), over the bitsets that contain each row. Return shape (row_count,)."""
    sums = np.zeros(row_count)
    for bitset_index in range(len(bitsets)):
        weight = weights[bitset_index]
        for word_index in range(bitsets.shape[1]):
            word = bitsets[bitset_index, word_index]
            while word:
                sums[find_lowest_set_row(word_index, word)] += weight
                word &= word - 1
    return sums
