"""Wrappers that apply preprocessing steps to a block before it is scored or explained."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from rulewood.core.explainer import Explainer
from rulewood.core.predictor import Scorer
from rulewood.core.result import FiredRule, ScoringResult
from rulewood.core.schema import Feature
from rulewood.preprocessing.steps import FeatureTransformer
from rulewood.utils.array_types import FeatureBlock, FloatArray


class BlockTransformer:
    """Applies `transformers`, keyed by feature name, to blocks that have one row per item of `features`."""

    def __init__(self, features: Sequence[Feature], transformers: Mapping[str, FeatureTransformer]) -> None:
        self._transformers = [
            (input_index, transformers[feature.name])
            for input_index, feature in enumerate(features)
            if feature.name in transformers
        ]
        self.step_count = len(self._transformers)

    def transform_block(self, block: FeatureBlock) -> FeatureBlock:
        """Return a preprocessed copy of `block`."""
        prepared_block = block.copy()
        for input_index, transformer in self._transformers:
            prepared_block[input_index] = transformer.transform(block[input_index])
        return prepared_block


class PreparedScorer(Scorer):
    """Scores raw blocks with a scorer that expects preprocessed values."""

    def __init__(self, inner: Scorer, transformer: BlockTransformer) -> None:
        super().__init__(inner.labels)
        self._inner, self._transformer = inner, transformer
        self.row_cost_ns = inner.row_cost_ns + 10 * transformer.step_count

    @cached_property
    def rules(self) -> Sequence[FiredRule]:
        return self._inner.rules

    def score(self, block: FeatureBlock) -> ScoringResult:
        return self._inner.score(self._transformer.transform_block(block))


class PreparedExplainer(Explainer):
    """Explains raw blocks with an explainer that expects preprocessed values."""

    def __init__(self, inner: Explainer, transformer: BlockTransformer) -> None:
        self._inner, self._transformer = inner, transformer
        self.tolerance, self.values_per_row = inner.tolerance, inner.values_per_row

    def compute_contributions(self, block: FeatureBlock) -> FloatArray:
        return self._inner.compute_contributions(self._transformer.transform_block(block))
