"""The interfaces of every model kind: a `Predictor` is plain data, and compiles to a `Scorer`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from functools import cached_property
from typing import ClassVar, NamedTuple

from rulewood.core.dataset import Dataset
from rulewood.core.explainer import Explainer
from rulewood.core.result import Answer, FiredRule, PolicyDecision, ScoringResult
from rulewood.core.schema import Feature, Schema
from rulewood.core.text_pool import TextPool
from rulewood.core.validation import require_valid, validate_schema
from rulewood.utils.array_types import FeatureBlock, FloatArray


class Scorer(ABC):
    """The compiled form of a predictor. Its methods are thread-safe."""

    row_cost_ns: float = 50
    """The approximate scoring time per row, which determines the block size and whether threads are used."""
    policy_decisions: Sequence[PolicyDecision] = ()
    """The decisions that `ScoringResult.decision_indexes` refers to."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self.labels = labels

    @cached_property
    def rules(self) -> Sequence[FiredRule]:
        """The rules that `ScoringResult.fired_rules` refers to."""
        return ()

    @property
    def rule_lookup(self) -> "RuleLookup | None":
        """A faster way to score tables, if a row's result depends only on the one rule that matches it."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Compile the kernels that scoring a row of missing values might not call."""

    def bind_texts(self, texts: TextPool) -> "Scorer":
        """Return a scorer for blocks whose text is in `texts`, from `Model.create_text_pool`."""
        return self

    def rank_reasons(self, block: FeatureBlock) -> FloatArray:
        """Return the reason indexes and their contributions, shaped (2, ranks, rows). Index -1 means none.

        Raises:
            NotImplementedError: If this scorer does not explain a predictor.
        """
        raise NotImplementedError(f"{type(self).__name__} computes no contributions.")

    @abstractmethod
    def score(self, block: FeatureBlock) -> ScoringResult:
        """Score `block`, of shape (inputs, rows). A row's result is bit-identical in any block."""

    def predict_answer(self, block: FeatureBlock) -> Answer:
        """Score a block of one row and return its `Answer`."""
        return self.build_answer(self.score(block), 0)

    def predict_answers(self, block: FeatureBlock) -> list[Answer]:
        """Score `block` and return one `Answer` per row."""
        result = self.score(block)
        return [self.build_answer(result, row) for row in range(block.shape[1])]

    def build_answer(self, result: ScoringResult, row: int) -> Answer:
        """Convert row `row` of `result` to an `Answer`, without reason codes."""
        prediction, probabilities, value, score, fired_rules, decision_indexes = result[:6]
        row_probabilities = [] if probabilities is None else probabilities[:, row].tolist()
        return Answer(
            None if prediction is None else self.labels[prediction.item(row)],
            tuple(zip(self.labels, row_probabilities, strict=True)),
            None if value is None else value.item(row),
            None if score is None else score.item(row),
            ()
            if fired_rules is None
            else tuple(self.rules[rule] for rule in fired_rules[:, row].tolist() if rule >= 0),
            None if decision_indexes is None else self.policy_decisions[decision_indexes.item(row)],
        )


class RuleLookup(NamedTuple):
    """Scoring in two steps: find each row's rule, then look up that rule's precomputed result."""

    matcher: Scorer
    """A scorer that sets only `ScoringResult.fired_rules`."""
    results: ScoringResult
    """One row per rule."""


class Predictor(ABC):
    """The fitted parameters of one kind of model.

    Callers test a capability or call a method, and never test the class. Each default is that of a
    kind without the capability. For the rules themselves, use `Model.rule_set` or
    `Model.require_rule_set`, or `rulewood.rules.ruleset.get_rule_set` where there is no model.
    """

    kind: ClassVar[str]
    """The key of this kind in the store and in the exporters' registries."""
    has_prediction: ClassVar[bool] = True
    """False for the body of a standalone flow, whose results are those of its `policy`."""
    has_rules: ClassVar[bool] = False
    """Whether the predictor is a `RuleSet`."""
    supports_preprocessing: ClassVar[bool] = True
    """Whether the predictor may be wrapped with preprocessing steps."""

    @property
    def has_score(self) -> bool:
        """Whether results include a `score` in points."""
        return False

    @property
    def has_deciding_rule(self) -> bool:
        """Whether exactly one rule fires for each row and determines its prediction."""
        return False

    def get_score_adverse_class(self, schema: Schema) -> str | None:
        """Return the class that a low `score` indicates, or None if there is no score."""
        return None

    @property
    @abstractmethod
    def feature_names(self) -> Set[str]:
        """The features that can affect a prediction. Callers must supply these, and no others are read."""

    @property
    @abstractmethod
    def size_description(self) -> str:
        """A human-readable size, such as "12 rules"."""

    @abstractmethod
    def compile(self, schema: Schema) -> Scorer:
        """Create a scorer for input blocks shaped (features, rows), in `get_input_features(schema)` order."""

    def get_input_features(self, schema: Schema) -> tuple[Feature, ...]:
        """Return the features in `feature_names`, in schema order."""
        used_names = self.feature_names
        return tuple(feature for feature in schema.features if feature.name in used_names)

    def validate(self, schema: Schema) -> None:
        """Check a predictor from an untrusted source, and its schema.

        Raises:
            ModelError: If either is invalid. The message names the invalid part.
        """
        validate_schema(schema)
        require_valid(
            all(name in schema for name in self.feature_names),
            "The model uses a feature that its schema lacks",
        )
        self._validate_parameters(schema)

    @abstractmethod
    def _validate_parameters(self, schema: Schema) -> None:
        """Raise ModelError if a parameter is out of range. `schema` is already validated."""

    def unwrap_preprocessing(self, schema: Schema) -> tuple["Predictor", Schema]:
        """Return the predictor inside any preprocessing steps, and the schema that it was fitted on."""
        return self, schema

    @property
    def has_explainer(self) -> bool:
        """Whether `create_explainer` is supported. Other kinds are explained by Shapley values."""
        return False

    def create_explainer(self, schema: Schema, class_indexes: Sequence[int]) -> Explainer:
        """Create a closed-form explainer, which needs no background distribution.

        Args:
            schema: The model's schema.
            class_indexes: The indexes in `schema.labels` of the classes to explain.

        Raises:
            NotImplementedError: If `has_explainer` is false.
        """
        raise NotImplementedError(f"A predictor of kind {self.kind!r} has no closed-form explainer.")

    @property
    def updatable_features(self) -> Sequence[str] | None:
        """The features that `add_rows` reads, in schema order, or None if `add_rows` is unsupported."""
        return None

    def add_rows(self, dataset: Dataset, previous_schema: Schema) -> "Predictor":
        """Return a predictor fitted on both the original rows and `dataset`, with unchanged settings.

        Args:
            dataset: The new rows. Its features are `updatable_features`, and may have new categories.
            previous_schema: The schema that this predictor's category codes refer to.

        Raises:
            NotImplementedError: If `updatable_features` is None.
        """
        raise NotImplementedError(f"A predictor of kind {self.kind!r} cannot be updated incrementally.")

    def compute_reference_distances(self, schema: Schema, block: FeatureBlock) -> FloatArray | None:
        """Return the distance from the one row of `block` to each stored row, or None if none are stored."""
        return None
