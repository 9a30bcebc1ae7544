"""The layout of a network's weights in the flat array that the kernels use."""

from collections.abc import Iterator, Sequence

import numpy as np

from rulewood.network.simd_operations import GROUP_SIZE
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.simd import Float32Array, allocate_aligned_zeros


class WeightLayout:
    """Offsets in SIMD groups of units. Groups are padded with zeros, which training never changes.

    The first layer has consecutive groups for each input, so that a row reads only the inputs that it sets. A
    later layer has consecutive groups for each of its units, followed by a group that starts with the bias.
    """

    def __init__(self, input_count: int, unit_counts: Sequence[int]) -> None:
        """Compute the layout for layers of `unit_counts`. `input_count` includes the bias."""
        self._input_count, self._unit_counts = input_count, unit_counts
        group_counts = -(-np.array(unit_counts) // GROUP_SIZE)
        sizes = [input_count * group_counts[0], *(unit_counts[1:] * (group_counts[:-1] + 1))]
        self.weight_count = int(sum(sizes)) * GROUP_SIZE
        self.layer_table: IntArray = np.column_stack(
            [unit_counts, group_counts, np.cumsum(sizes) - sizes, group_counts.cumsum() - group_counts]
        )
        """Shaped (layers, 4): unit count, group count, and the group offsets of weights and of activations.
        """

    def pack_weights(self, layers: Sequence[FloatArray]) -> Float32Array:
        """Copy `layers`, shaped as in `Network.layers`, into a flat aligned array."""
        weights = allocate_aligned_zeros(self.weight_count)
        for (matrix, biases), layer in zip(self._iter_layer_views(weights), layers, strict=True):
            matrix[:], biases[:] = layer[:-1], layer[-1]
        return weights

    def unpack_weights(self, weights: Float32Array) -> tuple[FloatArray, ...]:
        """Convert a flat array to float64 layers, shaped as in `Network.layers`."""
        return tuple(
            np.vstack(parts, dtype=np.float64).copy("C") for parts in self._iter_layer_views(weights)
        )

    def allocate_activations(self, row_count: int) -> Float32Array:
        """Allocate a zeroed buffer for the activations of every unit in `row_count` rows."""
        return allocate_aligned_zeros(row_count * int(self.layer_table[:, 1].sum()) * GROUP_SIZE)

    def _iter_layer_views(self, weights: Float32Array) -> Iterator[tuple[Float32Array, Float32Array]]:
        """Yield each layer's weight matrix and biases, as views of `weights` without the padding."""
        first, *later = np.split(weights, self.layer_table[1:, 2] * GROUP_SIZE)
        by_input = first.reshape(self._input_count, -1)[:, : self._unit_counts[0]]
        yield by_input[:-1], by_input[-1]
        for part, source_count, unit_count in zip(
            later, self._unit_counts, self._unit_counts[1:], strict=False
        ):
            by_source = part.reshape(unit_count, -1).T
            yield by_source[:source_count], by_source[-GROUP_SIZE]
