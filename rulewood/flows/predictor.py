"""The body of a standalone flow, which has no predictor of its own."""

from dataclasses import dataclass
from typing import ClassVar

from rulewood.core.predictor import Predictor, Scorer
from rulewood.core.result import Answer, ScoringResult
from rulewood.core.schema import Feature, Schema
from rulewood.utils.array_types import FeatureBlock

FLOW_ALGORITHM = "flow"
FLOW_TARGET = Feature("decision")
"""The placeholder in `Schema.target` of a standalone flow, which predicts nothing."""

_EMPTY_ANSWER = Answer()


@dataclass(frozen=True)
class FlowBody(Predictor):
    """Reads nothing and predicts nothing. The flow itself is the model's `policy`."""

    kind: ClassVar[str] = "flow"
    has_prediction: ClassVar[bool] = False
    supports_preprocessing: ClassVar[bool] = False

    @property
    def feature_names(self) -> frozenset[str]:
        return frozenset()

    @property
    def size_description(self) -> str:
        return "no predictor"

    def compile(self, schema: Schema) -> Scorer:
        return _EmptyScorer(())

    def _validate_parameters(self, schema: Schema) -> None:
        """Accept any schema, because there are no parameters."""


class _EmptyScorer(Scorer):
    """Returns results with no columns."""

    row_cost_ns = 0

    def score(self, block: FeatureBlock) -> ScoringResult:
        return ScoringResult()

    def predict_answer(self, block: FeatureBlock) -> Answer:
        return _EMPTY_ANSWER

    def predict_answers(self, block: FeatureBlock) -> list[Answer]:
        return [_EMPTY_ANSWER] * block.shape[1]
