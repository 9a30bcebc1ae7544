"""A predictor fitted on preprocessed values, together with its preprocessing steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from rulewood.core.category_codes import map_category_codes
from rulewood.core.column_view import decode_column
from rulewood.core.dataset import Dataset
from rulewood.core.explainer import Explainer
from rulewood.core.predictor import Predictor, Scorer
from rulewood.core.schema import Schema
from rulewood.core.validation import require_valid
from rulewood.preprocessing.scorer import BlockTransformer, PreparedExplainer, PreparedScorer
from rulewood.preprocessing.steps import FeatureTransformer, PreparationStep, is_valid_step
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray


@dataclass(frozen=True)
class Preparation:
    """A model's preprocessing steps, at most one per feature."""

    steps: tuple[PreparationStep, ...]

    def bind_steps(self, schema: Schema) -> dict[str, FeatureTransformer]:
        """Return a transformer for each step, keyed by feature name."""
        return {step.feature: FeatureTransformer(step, schema[step.feature]) for step in self.steps}

    def transform_schema(self, raw_schema: Schema) -> Schema:
        """Return the schema after preprocessing, with the features in the same order."""
        transformers = self.bind_steps(raw_schema)
        return replace(
            raw_schema,
            features=tuple(
                transformers[feature.name].prepared_feature if feature.name in transformers else feature
                for feature in raw_schema.features
            ),
        )

    def transform_dataset(self, raw_dataset: Dataset) -> Dataset:
        """Return the dataset with its schema and columns preprocessed."""
        transformers = self.bind_steps(raw_dataset.schema)
        columns = tuple(
            transformers[feature.name].transform(decode_column(column))
            if feature.name in transformers
            else column
            for feature, column in zip(raw_dataset.schema.features, raw_dataset.table_columns, strict=True)
        )
        return replace(raw_dataset, schema=self.transform_schema(raw_dataset.schema), table_columns=columns)

    def recode_fill_values(self, code_maps: Mapping[str, IntArray]) -> "Preparation":
        """Return a copy whose imputed category codes are translated by `code_maps`, keyed by feature."""
        return Preparation(
            tuple(
                replace(step, fill=float(code_maps[step.feature][int(step.fill)]))
                if step.fill is not None and step.feature in code_maps
                else step
                for step in self.steps
            )
        )


@dataclass(frozen=True, eq=False)
class PreparedPredictor(Predictor):
    """Applies `preparation` before `inner`. Rule sets are instead rewritten in terms of raw values."""

    kind: ClassVar[str] = "prepared"
    supports_preprocessing: ClassVar[bool] = False

    preparation: Preparation
    inner: Predictor

    @property
    def feature_names(self) -> frozenset[str]:
        return frozenset(self.inner.feature_names)

    @property
    def size_description(self) -> str:
        return self.inner.size_description

    def compile(self, schema: Schema) -> Scorer:
        inner_scorer = self.inner.compile(self.preparation.transform_schema(schema))
        return PreparedScorer(inner_scorer, self._create_transformer(schema))

    def unwrap_preprocessing(self, schema: Schema) -> tuple[Predictor, Schema]:
        return self.inner, self.preparation.transform_schema(schema)

    @property
    def has_explainer(self) -> bool:
        return self.inner.has_explainer

    def create_explainer(self, schema: Schema, class_indexes: Sequence[int]) -> Explainer:
        inner_explainer = self.inner.create_explainer(
            self.preparation.transform_schema(schema), class_indexes
        )
        return PreparedExplainer(inner_explainer, self._create_transformer(schema))

    @property
    def updatable_features(self) -> Sequence[str] | None:
        return self.inner.updatable_features

    def add_rows(self, dataset: Dataset, previous_schema: Schema) -> "PreparedPredictor":
        preparation = self.preparation.recode_fill_values(map_category_codes(previous_schema, dataset.schema))
        inner = self.inner.add_rows(
            preparation.transform_dataset(dataset), self.preparation.transform_schema(previous_schema)
        )
        return PreparedPredictor(preparation, inner)

    def compute_reference_distances(self, schema: Schema, block: FeatureBlock) -> FloatArray | None:
        prepared_block = self._create_transformer(schema).transform_block(block)
        return self.inner.compute_reference_distances(
            self.preparation.transform_schema(schema), prepared_block
        )

    def _validate_parameters(self, schema: Schema) -> None:
        require_valid(self.inner.supports_preprocessing, "This kind is never prepared")
        for step in self.preparation.steps:
            require_valid(
                is_valid_step(step, schema[step.feature]),
                f"The preparation of {step.feature!r} does not fit it",
            )
        self.inner.validate(self.preparation.transform_schema(schema))

    def _create_transformer(self, schema: Schema) -> BlockTransformer:
        """Return a transformer for blocks of this predictor's input features."""
        return BlockTransformer(self.get_input_features(schema), self.preparation.bind_steps(schema))
