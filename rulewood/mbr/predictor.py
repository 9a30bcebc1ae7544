"""The fitted parameters of an MBR model: reference rows, feature scales and settings."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from rulewood.core.category_codes import map_category_codes
from rulewood.core.dataset import Dataset
from rulewood.core.predictor import Predictor
from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.core.validation import MAX_INT32, is_finite, is_valid_encoding, require_valid
from rulewood.errors import ModelError
from rulewood.mbr.settings import FeatureScale, MbrSettings
from rulewood.utils.array_types import ColumnArray, FeatureBlock, FloatArray

if TYPE_CHECKING:
    from rulewood.mbr.scorer import MbrScorer


@dataclass(frozen=True, eq=False)
class ReferenceSet(Predictor):
    """The reference rows of a k-nearest neighbors model, and its distance settings."""

    kind: ClassVar[str] = "mbr"

    scales: tuple[FeatureScale, ...]
    """In schema order."""
    values: FeatureBlock
    """Encoded and unscaled, shaped (scales, references). Predictions do not depend on their order."""
    targets: ColumnArray
    """Each reference row's class index or numeric target."""
    weights: FloatArray
    """Positive frequency weights: 2 counts as two rows."""
    settings: MbrSettings = MbrSettings()

    @property
    def feature_names(self) -> frozenset[str]:
        return frozenset(scale.feature for scale in self.scales)

    @property
    def size_description(self) -> str:
        return f"{len(self.targets):,} reference row{'s' * (len(self.targets) != 1)}"

    def compile(self, schema: Schema) -> "MbrScorer":
        from rulewood.mbr.scorer import MbrScorer  # Deferred, so that only this kind loads its kernels.

        self._validate_shapes(schema)
        return MbrScorer(self.scales, self.values, self.targets, self.weights, self.settings, schema)

    def compute_reference_distances(self, schema: Schema, block: FeatureBlock) -> FloatArray:
        from rulewood.mbr.scorer import compute_distances  # Deferred, as in `compile`.

        return compute_distances(self.scales, self.values, self.settings, schema, block)

    @property
    def updatable_features(self) -> list[str]:
        return [scale.feature for scale in self.scales]

    def add_rows(self, dataset: Dataset, previous_schema: Schema) -> "ReferenceSet":
        code_maps = map_category_codes(previous_schema, dataset.schema)

        def concatenate_column(name: str, old_values: ColumnArray, new_values: FloatArray) -> FloatArray:
            """Append `new_values` to `old_values`, after mapping old category codes to new ones."""
            if name in code_maps:
                old_codes = np.nan_to_num(old_values, nan=-1).astype(np.intp)
                old_values = np.append(code_maps[name], np.nan)[old_codes]
            return np.concatenate([old_values, new_values])

        new_weights = np.ones(len(dataset)) if dataset.weights is None else dataset.weights
        combined = Dataset(
            dataset.schema,
            tuple(
                concatenate_column(scale.feature, self.values[index], dataset.get_column(index))
                for index, scale in enumerate(self.scales)
            ),
            concatenate_column(dataset.schema.target.name, self.targets, dataset.target),
            np.concatenate([self.weights, new_weights]),
        )
        return build_reference_set(combined, self.settings, np.array([scale.weight for scale in self.scales]))

    def _validate_parameters(self, schema: Schema) -> None:
        settings = self.settings
        require_valid(settings.k <= MAX_INT32, f"k must be at most {MAX_INT32}, got {settings.k}")
        require_valid(
            is_finite(settings.smoothing, 0), f"smoothing must be finite and >= 0, got {settings.smoothing}"
        )
        require_valid(
            is_finite(self.targets) and is_finite(self.weights.sum()),
            "A reference's target or weight is not finite",
        )
        for scale, values in zip(self.scales, self.values, strict=False):
            is_valid_scale = is_finite([scale.low, scale.high, scale.center]) and 0 <= scale.weight < 1e30
            require_valid(
                is_valid_scale
                and scale.low <= scale.high
                and is_valid_encoding(schema[scale.feature], values),
                f"The scale or reference values of {scale.feature!r} are invalid",
            )

    def _validate_shapes(self, schema: Schema) -> None:
        """Raise ModelError if the arrays do not match each other or `schema`. Kernels check no bounds."""
        row_count = len(self.targets)
        if [scale.feature for scale in self.scales] != [
            feature.name for feature in self.get_input_features(schema)
        ]:
            raise ModelError("The scales must name features of the schema, in its order.")
        if self.values.shape != (len(self.scales), row_count) or self.weights.shape != (row_count,):
            raise ModelError("Each reference row needs a value for every feature, a target and a weight.")
        if not (row_count and self.settings.k >= 1 and (self.weights > 0).all()):
            raise ModelError(
                "A memory-based model needs reference rows with positive weights, and k of 1 or more."
            )
        if schema.labels and not np.isin(self.targets, np.arange(len(schema.labels))).all():
            raise ModelError(f"A reference row's class is not one of those of {schema.target.name!r}.")


def build_reference_set(data: Dataset, settings: MbrSettings, feature_weights: FloatArray) -> ReferenceSet:
    """Return a reference set of all rows of `data`, with feature scales fitted to them."""
    # Fit the scales first, so that their temporary arrays are freed before the table is copied.
    scales = tuple(
        replace(
            _fit_scale(feature, data.get_column(index), data.weights), weight=float(feature_weights[index])
        )
        for index, feature in enumerate(data.schema.features)
    )
    weights = np.broadcast_to(1.0, len(data)) if data.weights is None else data.weights.copy()
    class_count = len(data.schema.labels)
    targets = data.target.astype(np.min_scalar_type(class_count) if class_count else np.float64)
    return ReferenceSet(
        scales, data.build_block([scale.feature for scale in scales]), targets, weights, settings
    )


def _fit_scale(feature: Feature, values: FloatArray, weights: FloatArray | None) -> FeatureScale:
    """Return the range and weighted median of `values`, ignoring missing values and special codes."""
    is_ordinary = ~np.isnan(values) & ~np.isin(values, feature.special_codes)
    if feature.kind is FeatureKind.CATEGORY or not is_ordinary.any():
        return FeatureScale(feature.name)
    numeric_values = values[is_ordinary] + 0.0
    median = np.quantile(
        numeric_values, 0.5, weights=None if weights is None else weights[is_ordinary], method="inverted_cdf"
    )
    return FeatureScale(feature.name, float(numeric_values.min()), float(numeric_values.max()), float(median))
