"""The fitted parameters of a neural network: input scalings and layer weights."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from rulewood.core.predictor import Predictor, Scorer
from rulewood.core.schema import Schema
from rulewood.errors import ModelError
from rulewood.network.scaling import StandardScaling, count_feature_inputs
from rulewood.utils.array_types import FloatArray

_MAX_ACTIVATION = 1e30


@dataclass(frozen=True, eq=False)
class Network(Predictor):
    """A multilayer perceptron with ReLU hidden layers."""

    kind: ClassVar[str] = "network"

    features: dict[str, StandardScaling]
    """In schema order."""
    layers: tuple[FloatArray, ...]
    """Each is shaped (input units + 1, output units), with the biases in the last row.

    The first layer's rows are the inputs of each feature in order. The last layer has one unit per class, or
    one for a numeric target.
    """
    target: StandardScaling = StandardScaling()  # Converts the output to a numeric target's units.

    @property
    def feature_names(self) -> frozenset[str]:
        return frozenset(self.features)

    @property
    def size_description(self) -> str:
        return f"{sum(layer.size for layer in self.layers):,} weights"

    def compile(self, schema: Schema) -> Scorer:
        from rulewood.network.scorer import (
            NetworkScorer,  # Deferred, so that only this kind loads its kernels.
        )

        self._validate_parameters(schema)
        scalings = list(self.features.values())
        return NetworkScorer(
            self.get_input_features(schema), scalings, self.layers, self.target, schema.labels
        )

    def _validate_parameters(self, schema: Schema) -> None:
        features = self.get_input_features(schema)
        if list(self.features) != [feature.name for feature in features]:
            raise ModelError("The network must name features of the schema, in its order.")
        input_count, output_count = sum(map(count_feature_inputs, features)), len(schema.labels) or 1
        unit_counts = [input_count, *(layer.shape[-1] for layer in self.layers[:-1]), output_count]
        expected_shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(unit_counts)]
        if (
            len(self.layers) < 2
            or not all(unit_counts[1:])
            or [layer.shape for layer in self.layers] != expected_shapes
        ):
            raise ModelError("The network's layers do not fit each other, its features or its target.")
        scalings = [
            (scaling.center, scaling.standard_deviation) for scaling in (*self.features.values(), self.target)
        ]
        activation_bound = math.prod(max(float(abs(layer).sum(axis=0).max()), 1) for layer in self.layers)
        if not (np.isfinite(scalings).all() and activation_bound < _MAX_ACTIVATION):
            raise ModelError("The network holds a number that is not finite, or weights that could overflow.")
