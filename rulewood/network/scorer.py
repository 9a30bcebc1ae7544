"""Neural network scoring, with the same forward pass as training."""

from collections.abc import Sequence

from rulewood.core.predictor import Scorer
from rulewood.core.result import ScoringResult
from rulewood.core.schema import Feature
from rulewood.network.inputs import InputLayer
from rulewood.network.kernels import compute_outputs
from rulewood.network.layout import WeightLayout
from rulewood.network.scaling import StandardScaling
from rulewood.stats.softmax import apply_softmax
from rulewood.utils.array_types import FeatureBlock, FloatArray


class NetworkScorer(Scorer):
    """Scores rows with a network's packed float32 weights."""

    def __init__(
        self,
        features: Sequence[Feature],
        scalings: Sequence[StandardScaling],
        layers: Sequence[FloatArray],
        target: StandardScaling,
        labels: tuple[str, ...],
    ) -> None:
        super().__init__(labels)
        self._input_layer = InputLayer(features, scalings)
        layout = WeightLayout(len(layers[0]), [layer.shape[1] for layer in layers])
        self._layer_table, self._weights, self._target_scaling = (
            layout.layer_table,
            layout.pack_weights(layers),
            target,
        )
        weights_per_row = len(features) * layers[0].shape[1] + sum(layer.size for layer in layers[1:])
        self.row_cost_ns = 20 + weights_per_row / 20

    def score(self, block: FeatureBlock) -> ScoringResult:
        outputs = compute_outputs(
            self._input_layer.encode_block(block),
            self._input_layer.input_offsets,
            self._layer_table,
            self._weights,
        )
        if self.labels:
            return ScoringResult(apply_softmax(outputs), outputs)
        return ScoringResult(
            value=self._target_scaling.center + self._target_scaling.standard_deviation * outputs[0]
        )
