"""The neural network learner: mini-batch AdamW with early stopping."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, pairwise
from typing import Annotated, ClassVar, NamedTuple

import msgspec
import numpy as np

from rulewood import progress
from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.errors import OptionError, truncate_repr
from rulewood.network.inputs import InputLayer, fit_scaling
from rulewood.network.kernels import compute_outputs, count_input_occurrences, train_batches
from rulewood.network.layout import WeightLayout
from rulewood.network.predictor import Network
from rulewood.network.scaling import StandardScaling
from rulewood.options import PositiveInt, Seed, option
from rulewood.utils.array_types import FloatArray, IntArray
from rulewood.utils.simd import Float32Array, allocate_aligned_zeros

_MAX_LAYERS, _MAX_UNITS, _MAX_WEIGHTS = 5, 2048, 50_000_000
_SCALING_SAMPLE_ROWS, _TRIM_FRACTION = 10_000, 0.005
_MIN_VALIDATION_ROWS, _MAX_VALIDATION_ROWS = 20, 20_000
_MAX_STEPS_PER_CHECK, _AVERAGING_INTERVAL_STEPS = 1000, 32
_VALUES_PER_BATCH = 200_000
_RARE_INPUT_ROWS = 20
"""An input set by this many rows has half the learning rate, so that rare categories are not memorized."""
_MIN_IMPROVEMENT = 2e-4
"""As a fraction of the initial loss."""


class EncodedRows(NamedTuple):
    """Rows in the form that the training kernels take."""

    inputs: Float32Array
    targets: Float32Array
    sample_weights: Float32Array
    """Row weights, with a mean of 1."""


@dataclass(frozen=True)
class NetworkLearner(Learner):
    supports_regression: ClassVar[bool] = True

    hidden: tuple[str, ...] = option(("64",), "Units in the hidden layer; 64,32 makes two layers.")
    learning_rate: Annotated[float, msgspec.Meta(gt=0, le=1)] = option(0.01, "Initial learning rate.")
    weight_decay: Annotated[float, msgspec.Meta(ge=0, le=1)] = option(0.02, "Decay of the weights towards 0.")
    batch: Annotated[int, msgspec.Meta(ge=1, le=4096)] | None = option(
        None, "Batch size in rows. Default: 16 to 256, depending on the row count."
    )
    epochs: PositiveInt = option(200, "Maximum number of passes over the rows.")
    validation: Annotated[float, msgspec.Meta(ge=0, le=0.5)] = option(
        0.1, "Fraction of rows held out for early stopping."
    )
    patience: PositiveInt = option(4, "Stop after this many consecutive checks with no improvement.")
    seed: Seed = option(0, "Random seed for the initial weights and the row order.")

    def __post_init__(self) -> None:
        try:
            unit_counts = self._parse_hidden_units()
        except ValueError:
            unit_counts = []
        if not (
            0 < len(unit_counts) <= _MAX_LAYERS
            and all(0 < unit_count <= _MAX_UNITS for unit_count in unit_counts)
        ):
            raise OptionError(
                f"`hidden` cannot be {truncate_repr(','.join(self.hidden))}. "
                f"Give up to {_MAX_LAYERS} layers of 1 to {_MAX_UNITS} units, such as 64,32."
            )

    def _parse_hidden_units(self) -> list[int]:
        """Return the unit count of each hidden layer. Raise ValueError if one is not an integer."""
        return [int(token) for text in self.hidden for token in str(text).split(",")]

    def fit(self, data: Dataset) -> Network:
        features, sample = data.schema.features, data.sample_rows(_SCALING_SAMPLE_ROWS)
        scalings = {
            feature.name: _fit_feature_scaling(sample, data, index) for index, feature in enumerate(features)
        }
        target_scaling = StandardScaling() if data.schema.labels else fit_scaling(data.target, data.weights)
        input_layer = InputLayer(features, list(scalings.values()))
        unit_counts = [*self._parse_hidden_units(), len(data.schema.labels) or 1]
        layout = WeightLayout(int(input_layer.input_offsets[-1]) + 1, unit_counts)
        if layout.weight_count > _MAX_WEIGHTS:
            raise OptionError(
                f"The network would have over {_MAX_WEIGHTS:,} weights. "
                "Make `hidden` smaller, or `ignore` the column with the most categories."
            )
        rng = np.random.default_rng(self.seed)
        initial_weights = layout.pack_weights(_initialize_layers(data, input_layer, unit_counts, rng))
        train_rows, validation_rows = self._split_validation(
            _encode_shuffled_rows(data, input_layer, target_scaling, rng)
        )
        counts = count_input_occurrences(train_rows.inputs, input_layer.input_offsets)
        input_rate_scales = counts / (counts + min(_RARE_INPUT_ROWS, counts[-1] / _RARE_INPUT_ROWS))
        best_weights = self._train_weights(
            initial_weights,
            train_rows,
            validation_rows,
            input_layer.input_offsets,
            layout,
            input_rate_scales,
            rng,
        )
        return Network(scalings, layout.unpack_weights(best_weights), target_scaling)

    def _split_validation(self, rows: EncodedRows) -> tuple[EncodedRows, EncodedRows]:
        """Return the training and validation rows. They overlap if `validation` is 0 or the table is tiny."""
        validation_count = min(
            max(round(self.validation * len(rows.inputs)), _MIN_VALIDATION_ROWS), _MAX_VALIDATION_ROWS
        )
        if not self.validation or len(rows.inputs) < 4 * _MIN_VALIDATION_ROWS:
            return rows, EncodedRows._make(array[:_MAX_VALIDATION_ROWS] for array in rows)
        return EncodedRows._make(array[validation_count:] for array in rows), EncodedRows._make(
            array[:validation_count] for array in rows
        )

    def _train_weights(
        self,
        best_weights: Float32Array,
        train_rows: EncodedRows,
        validation_rows: EncodedRows,
        input_offsets: IntArray,
        layout: WeightLayout,
        input_rate_scales: FloatArray,
        rng: np.random.Generator,
    ) -> Float32Array:
        """Train from `best_weights`, and return the weights with the lowest validation loss at any check.

        A check evaluates the mean of the weights since the previous check, which averages out the noise of
        single steps. A check with no improvement halves the learning rate.
        """
        batch_size = self.batch or min(max(math.isqrt(len(train_rows.inputs)) // 2, 16), 256)
        state = allocate_aligned_zeros(4 * layout.weight_count).reshape(4, -1)
        state[0], workspace, layer_table = (
            best_weights,
            (layout.allocate_activations(batch_size), layout.allocate_activations(batch_size)),
            layout.layer_table,
        )
        best_loss = initial_loss = _compute_loss(
            compute_outputs(validation_rows.inputs, input_offsets, layer_table, best_weights), validation_rows
        )
        rate, decay, step_count, stalled_checks = float(self.learning_rate), float(self.weight_decay), 0, 0
        with progress.track_task("Training the network") as advance:
            for batches in _iter_check_intervals(len(train_rows.inputs), batch_size, self.epochs, rng):
                chunks, mean_weights = (
                    np.array_split(batches, len(batches) // _AVERAGING_INTERVAL_STEPS + 1),
                    allocate_aligned_zeros(layout.weight_count),
                )
                for chunk in chunks:
                    train_batches(
                        (*train_rows,),
                        chunk,
                        input_offsets,
                        layer_table,
                        state,
                        workspace,
                        input_rate_scales,
                        step_count,
                        rate,
                        decay,
                    )
                    step_count += len(chunk)
                    mean_weights += state[0]
                mean_weights /= len(chunks)
                loss = _compute_loss(
                    compute_outputs(validation_rows.inputs, input_offsets, layer_table, mean_weights),
                    validation_rows,
                )
                stalled_checks = (
                    0 if loss < best_loss - _MIN_IMPROVEMENT * initial_loss else stalled_checks + 1
                )
                if loss < best_loss:
                    best_loss, best_weights = loss, mean_weights
                if stalled_checks >= self.patience:
                    break
                rate /= 2 if stalled_checks else 1
                advance(1)
        return best_weights


def _fit_feature_scaling(sample: Dataset, data: Dataset, index: int) -> StandardScaling:
    """Fit the scaling of feature `index` to `sample`, or to `data` if it is constant in `sample`."""
    feature, scaling = data.schema.features[index], StandardScaling()
    for rows in (sample, data) if feature.is_numeric else ():  # A sample can miss the few rows that differ.
        values = rows.get_column(index)
        is_ordinary = ~(np.isnan(values) | np.isin(values, feature.special_codes))
        scaling = fit_scaling(
            values[is_ordinary], None if rows.weights is None else rows.weights[is_ordinary], _TRIM_FRACTION
        )
        if scaling.standard_deviation:
            break
    return scaling


def _encode_shuffled_rows(
    data: Dataset, input_layer: InputLayer, target_scaling: StandardScaling, rng: np.random.Generator
) -> EncodedRows:
    """Encode `data` in random order, so that a mini-batch is a contiguous slice."""
    names = [feature.name for feature in data.schema.features]
    inputs = np.empty((len(data), len(names) + 1), np.float32)
    targets, step = np.empty(len(data), np.float32), max(_VALUES_PER_BATCH // (len(names) + 1), 1000)
    rng.shuffle(positions := np.arange(len(data), dtype=np.uint32))
    for start, batch in zip(count(0, step), data.iter_batches(step)):
        destination = positions[start : start + step]
        inputs[destination] = input_layer.encode_block(batch.build_block(names))
        targets[destination] = (batch.target - target_scaling.center) / (
            target_scaling.standard_deviation or 1
        )
    if data.weights is None:
        (sample_weights := positions.view(np.float32)).fill(1)  # Reuse the buffer: memory is at its peak.
    else:
        (sample_weights := np.empty_like(targets))[positions] = data.weights / data.weights.mean()
    return EncodedRows(inputs, targets, sample_weights)


def _initialize_layers(
    data: Dataset, input_layer: InputLayer, unit_counts: list[int], rng: np.random.Generator
) -> list[FloatArray]:
    """Return random layers whose output is near the base rate.

    One-hot inputs start at zero, so an input that no training row sets has no effect.
    """
    features = data.schema.features
    numeric_inputs = [
        start
        for start, feature in zip(input_layer.input_offsets, features, strict=False)
        if feature.is_numeric
    ]
    first_layer = np.zeros((input_layer.input_offsets[-1] + 1, unit_counts[0]))
    first_layer[numeric_inputs] = rng.normal(
        0, (len(features) + 1) ** -0.5, (len(numeric_inputs), unit_counts[0])
    )
    first_layer[-1] = rng.uniform(0.01, 0.2, unit_counts[0])  # Positive biases, so that no ReLU starts dead.
    layers = [
        first_layer,
        *(rng.normal(0, fan_in**-0.5, (fan_in + 1, fan_out)) for fan_in, fan_out in pairwise(unit_counts)),
    ]
    for layer in layers[1:]:
        layer[-1] = 0.1
    layers[-1] *= 0.1
    layers[-1][-1] = 0
    if data.schema.labels:
        # Avoid `data.class_indexes`, which is cached and would stay in memory during training.
        totals = np.bincount(data.target.astype(np.intp), data.weights, unit_counts[-1])
        layers[-1][-1] = np.log(totals / totals.max() + 1e-9)
    return layers


def _iter_check_intervals(
    row_count: int, batch_size: int, epochs: int, rng: np.random.Generator
) -> Iterator[IntArray]:
    """Yield the batches between validation checks: about one epoch, or several for a small table."""

    def draw_epoch_batches() -> IntArray:
        """Return one epoch's (start, stop) row ranges, with a random offset and order."""
        edges = np.array([0, *range(int(rng.integers(batch_size)) + 1, row_count, batch_size), row_count])
        return np.column_stack([edges[:-1], edges[1:]])[rng.permutation(len(edges) - 1)]

    passes = (draw_epoch_batches() for _ in range(epochs))
    while epoch_group := list(islice(passes, max(10 * batch_size // row_count, 1))):
        batches = np.concatenate(epoch_group)
        yield from np.array_split(batches, -(-len(batches) // _MAX_STEPS_PER_CHECK))


def _compute_loss(outputs: FloatArray, rows: EncodedRows) -> float:
    """Return the mean squared error or log loss of `outputs`, shaped (units, rows), which it may modify."""
    if len(outputs) == 1:
        losses = (outputs[0] - rows.targets) ** 2
    else:
        outputs -= outputs.max(axis=0)
        losses = (
            np.log(np.exp(outputs).sum(axis=0))
            - outputs[rows.targets.astype(int), np.arange(outputs.shape[1])]
        )
    return float(np.average(losses, weights=rows.sample_weights))
