"""Forward and backward passes. `WeightLayout` describes `layer_table`, `weights` and `activations`.

`inputs` is shaped (rows, features + 1), as `InputLayer` encodes it.
"""

import math

import numpy as np

from rulewood.network.inputs import ONE_HOT_OFFSET
from rulewood.network.simd_operations import (
    GROUP_SIZE,
    simd_abs,
    simd_broadcast,
    simd_divide,
    simd_load,
    simd_multiply,
    simd_multiply_add,
    simd_select_greater,
    simd_sqrt,
    simd_store,
    simd_sum,
)
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.jit import inline_kernel, kernel
from rulewood.utils.simd import Float32Array

_ZERO, _ONE = np.float32(0), np.float32(1)
_ADAM_BETA1, _ADAM_BETA2 = 0.9, 0.99
_MIN_MAGNITUDE = np.float32(1e-15)
"""Smaller values are flushed to zero, as they would decay to subnormals, which are slow on many processors.
"""
_BATCH_ROWS = 32


@inline_kernel
def _decode_input(encoded: np.float32, input_offset: int) -> tuple[int, np.float32]:
    """Return the index and activation of the input that `encoded` sets."""
    return input_offset + max(
        int(encoded) - ONE_HOT_OFFSET, 0
    ), _ONE if encoded >= ONE_HOT_OFFSET else encoded


@kernel
def _run_forward_pass(
    inputs: Float32Array,
    input_offsets: IntArray,
    layer_table: IntArray,
    weights: Float32Array,
    activations: Float32Array,
) -> None:
    """Fill `activations` for every row of `inputs`. Hidden layers use ReLU, and the last layer is linear."""
    stride, group_count, zero = (
        layer_table[-1, 3] + layer_table[-1, 1],
        layer_table[0, 1],
        simd_broadcast(_ZERO),
    )
    for row in range(len(inputs)):
        for group in range(group_count):
            sums = zero
            for feature in range(len(input_offsets)):
                input_index, activation = _decode_input(inputs[row, feature], input_offsets[feature])
                sums = simd_multiply_add(
                    simd_broadcast(activation), simd_load(weights, input_index * group_count + group), sums
                )
            simd_store(activations, row * stride + group, simd_select_greater(sums, zero, sums))
    for layer in range(1, len(layer_table)):
        group_count, source_offset, layer_offset = (
            layer_table[layer - 1, 1],
            layer_table[layer - 1, 3],
            layer_table[layer, 3],
        )
        floor = _ZERO if layer < len(layer_table) - 1 else np.float32(-np.inf)
        for unit in range(layer_table[layer, 0]):
            weight_offset = layer_table[layer, 2] + unit * (group_count + 1)
            bias = weights[(weight_offset + group_count) * GROUP_SIZE]
            for row in range(len(inputs)):
                sums = zero
                for group in range(group_count):
                    sums = simd_multiply_add(
                        simd_load(activations, row * stride + source_offset + group),
                        simd_load(weights, weight_offset + group),
                        sums,
                    )
                activations[(row * stride + layer_offset) * GROUP_SIZE + unit] = max(
                    simd_sum(sums) + bias, floor
                )


@kernel
def compute_outputs(
    inputs: Float32Array, input_offsets: IntArray, layer_table: IntArray, weights: Float32Array
) -> FloatArray:
    """Return the last layer's activations, shaped (units, rows)."""
    row_count, output_offset, stride = (
        len(inputs),
        layer_table[-1, 3],
        layer_table[-1, 3] + layer_table[-1, 1],
    )
    outputs = np.empty((layer_table[-1, 0], row_count))
    activations = np.zeros(min(row_count, _BATCH_ROWS) * stride * GROUP_SIZE, np.float32)
    for start in range(0, row_count, _BATCH_ROWS):
        batch_inputs = inputs[start : start + _BATCH_ROWS]
        _run_forward_pass(batch_inputs, input_offsets, layer_table, weights, activations)
        for unit in range(len(outputs)):
            for row in range(len(batch_inputs)):
                outputs[unit, start + row] = activations[(row * stride + output_offset) * GROUP_SIZE + unit]
    return outputs


@kernel
def accumulate_gradient(
    inputs: Float32Array,
    targets: Float32Array,
    sample_weights: Float32Array,
    input_offsets: IntArray,
    layer_table: IntArray,
    weights: Float32Array,
    activations: Float32Array,
    deltas: Float32Array,
    gradient: Float32Array,
) -> None:
    """Add the batch's loss gradient to `gradient`, by backpropagation.

    The loss is log loss, or half the squared error if there is one output. `activations` and `deltas` are
    scratch buffers.
    """
    _run_forward_pass(inputs, input_offsets, layer_table, weights, activations)
    output_count, stride, zero = (
        layer_table[-1, 0],
        layer_table[-1, 3] + layer_table[-1, 1],
        simd_broadcast(_ZERO),
    )
    for row in range(len(inputs)):
        first = (row * stride + layer_table[-1, 3]) * GROUP_SIZE
        if output_count == 1:
            deltas[first] = (activations[first] - targets[row]) * sample_weights[row]
            continue
        max_logit, total = activations[first], _ZERO
        for unit in range(first + 1, first + output_count):
            max_logit = max(max_logit, activations[unit])
        for unit in range(first, first + output_count):
            deltas[unit] = math.exp(max(activations[unit] - max_logit, np.float32(-20)))
            total += deltas[unit]
        for unit in range(first, first + output_count):
            deltas[unit] *= sample_weights[row] / total
        deltas[first + int(targets[row])] -= sample_weights[row]

    for layer in range(len(layer_table) - 1, 0, -1):
        group_count, source_offset, layer_offset = (
            layer_table[layer - 1, 1],
            layer_table[layer - 1, 3],
            layer_table[layer, 3],
        )
        for row in range(len(inputs)):
            delta_offset = (row * stride + layer_offset) * GROUP_SIZE
            for group in range(group_count):
                activation, source_delta = simd_load(activations, row * stride + source_offset + group), zero
                for unit in range(layer_table[layer, 0]):
                    weight_index, delta = (
                        layer_table[layer, 2] + unit * (group_count + 1) + group,
                        simd_broadcast(deltas[delta_offset + unit]),
                    )
                    source_delta = simd_multiply_add(delta, simd_load(weights, weight_index), source_delta)
                    simd_store(
                        gradient,
                        weight_index,
                        simd_multiply_add(delta, activation, simd_load(gradient, weight_index)),
                    )
                simd_store(
                    deltas,
                    row * stride + source_offset + group,
                    simd_select_greater(activation, zero, source_delta),
                )
            for unit in range(layer_table[layer, 0]):
                gradient[(layer_table[layer, 2] + unit * (group_count + 1) + group_count) * GROUP_SIZE] += (
                    deltas[delta_offset + unit]
                )

    group_count = layer_table[0, 1]
    for row in range(len(inputs)):
        for group in range(group_count):
            delta = simd_load(deltas, row * stride + group)
            for feature in range(len(input_offsets)):
                input_index, input_activation = _decode_input(inputs[row, feature], input_offsets[feature])
                weight_index = input_index * group_count + group
                simd_store(
                    gradient,
                    weight_index,
                    simd_multiply_add(
                        simd_broadcast(input_activation), delta, simd_load(gradient, weight_index)
                    ),
                )


@kernel
def _apply_adam_step(state: Float32Array, first: int, end: int, rate: float, decay: float) -> None:
    """Apply an AdamW step to the weight groups `first:end`, and zero their gradient."""
    group_count, epsilon = state.shape[1] // GROUP_SIZE, simd_broadcast(_MIN_MAGNITUDE)
    for group in range(first, end):
        gradient = simd_load(state, group_count + group)
        mean = simd_multiply(
            simd_broadcast(np.float32(_ADAM_BETA1)), simd_load(state, 2 * group_count + group)
        )
        mean = simd_multiply_add(simd_broadcast(np.float32(1 - _ADAM_BETA1)), gradient, mean)
        mean_square = simd_multiply_add(
            simd_broadcast(np.float32(_ADAM_BETA2)), simd_load(state, 3 * group_count + group), epsilon
        )
        mean_square = simd_multiply_add(
            simd_multiply(simd_broadcast(np.float32(1 - _ADAM_BETA2)), gradient), gradient, mean_square
        )
        weight = simd_multiply(simd_broadcast(np.float32(1 - decay)), simd_load(state, group))
        weight = simd_multiply_add(
            simd_broadcast(np.float32(-rate)), simd_divide(mean, simd_sqrt(mean_square)), weight
        )
        simd_store(state, group, simd_select_greater(simd_abs(weight), epsilon, weight))
        simd_store(state, group_count + group, simd_broadcast(_ZERO))
        simd_store(state, 2 * group_count + group, simd_select_greater(simd_abs(mean), epsilon, mean))
        simd_store(state, 3 * group_count + group, mean_square)


@kernel
def train_batches(
    rows: tuple[Float32Array, Float32Array, Float32Array],
    batches: IntArray,
    input_offsets: IntArray,
    layer_table: IntArray,
    state: Float32Array,
    workspace: tuple[Float32Array, Float32Array],
    input_rate_scales: FloatArray,
    previous_steps: int,
    rate: float,
    decay: float,
) -> None:
    """Run one AdamW step per batch. `batches` is shaped (batches, 2): start and stop rows.

    The rows of `state` are the weights, their gradient, and its running mean and mean square. The weights of
    inputs that a batch does not set are not updated, so unused categories cost no time.
    """
    (inputs, targets, sample_weights), (activations, deltas) = rows, workspace
    group_count, last_batch = layer_table[0, 1], np.full(len(input_rate_scales), -1)
    for batch in range(len(batches)):
        first, end, step = batches[batch, 0], batches[batch, 1], previous_steps + batch + 1.0
        batch_inputs = inputs[first:end]
        accumulate_gradient(
            batch_inputs,
            targets[first:end],
            sample_weights[first:end],
            input_offsets,
            layer_table,
            state[0],
            activations,
            deltas,
            state[1],
        )
        corrected_rate = rate * math.sqrt(1 - _ADAM_BETA2**step) / (1 - _ADAM_BETA1**step)
        for feature in range(len(input_offsets)):
            for row in range(len(batch_inputs)):
                input_index = _decode_input(batch_inputs[row, feature], input_offsets[feature])[0]
                if last_batch[input_index] != batch:
                    last_batch[input_index] = batch
                    _apply_adam_step(
                        state,
                        input_index * group_count,
                        (input_index + 1) * group_count,
                        corrected_rate * input_rate_scales[input_index],
                        rate * decay,
                    )
        _apply_adam_step(state, layer_table[1, 2], state.shape[1] // GROUP_SIZE, corrected_rate, rate * decay)


@kernel
def count_input_occurrences(inputs: Float32Array, input_offsets: IntArray) -> FloatArray:
    """Return the number of rows that set each input."""
    counts = np.zeros(input_offsets[-1] + 1)
    for row in range(len(inputs)):
        for feature in range(len(input_offsets)):
            counts[_decode_input(inputs[row, feature], input_offsets[feature])[0]] += 1
    return counts
