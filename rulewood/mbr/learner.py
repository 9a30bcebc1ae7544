"""The MBR learner: selects reference rows, and tunes the distance and vote settings."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec
import numpy as np

from rulewood.core.column_names import ColumnResolver, parse_column_assignments, parse_option_numbers
from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.errors import OptionError
from rulewood.mbr.predictor import ReferenceSet, build_reference_set
from rulewood.mbr.references import balance_classes, condense_references
from rulewood.mbr.settings import CombinationMethod, DifferenceMethod, MbrSettings, VoteMethod
from rulewood.mbr.tuning import K_CANDIDATES, SMOOTHING_CANDIDATES, propose_feature_weights, tune_settings
from rulewood.options import NonNegativeFloat, option
from rulewood.utils.array_types import FloatArray

_TUNING_SAMPLE_ROWS = 20_000
_MIN_ROWS_FOR_WEIGHTING = 20


@dataclass(frozen=True)
class MbrLearner(Learner):
    k: Annotated[int, msgspec.Meta(ge=1, le=1000)] | None = option(
        None, "Number of nearest neighbors that vote. Default: chosen by validation."
    )
    smoothing: NonNegativeFloat | None = option(
        None, "Extra votes, cast at the base rates. Default for classes: chosen by validation."
    )
    difference: DifferenceMethod = option(
        "normalised", "Difference between numeric values: normalised (by range), absolute or squared."
    )
    combination: CombinationMethod = option(
        "euclidean", "How differences are combined: euclidean, sum or normalised-sum."
    )
    vote: VoteMethod = option(
        "democratic", "democratic (equal votes), or distance (inverse-distance weights)."
    )
    weighting: Literal["auto", "equal", "learned"] = option(
        "auto", "Feature weights: equal, learned, or auto for whichever validates better."
    )
    feature_weight: tuple[str, ...] = option((), "COL=WEIGHT: one feature's weight in the distance.")
    references: Literal["all", "balanced", "condensed"] = option(
        "all", "The rows to keep: all, balanced between the classes, or condensed to those needed."
    )

    supports_regression = True
    max_holdout_training_rows = 100_000

    def fit(self, data: Dataset) -> ReferenceSet:
        if self.references != "all" and not data.schema.labels:
            raise OptionError(f"`references={self.references!r}` needs a target with classes.")
        explicit_weights = self._parse_feature_weights(data)
        if not len(used_features := np.flatnonzero(explicit_weights != 0)):
            raise OptionError("`feature_weight` cannot be 0 for every feature.")
        data = data.select_features(used_features.tolist())
        if self.references == "balanced":
            data = balance_classes(data)
        predictor = build_reference_set(
            data,
            *self._tune_hyperparameters(
                data.sample_rows(_TUNING_SAMPLE_ROWS), explicit_weights[used_features]
            ),
        )
        return condense_references(predictor, data) if self.references == "condensed" else predictor

    def _parse_feature_weights(self, data: Dataset) -> FloatArray:
        """Return each feature's weight from `feature_weight`, or NaN if it has none."""
        names = [feature.name for feature in data.schema.features]
        weights = np.full(len(names), np.nan)
        for name, tokens in parse_column_assignments(
            ColumnResolver(names), "feature_weight", self.feature_weight
        ):
            weight, *extra_values = parse_option_numbers("feature_weight", tokens)
            if extra_values or not 0 <= weight <= 1e15:
                raise OptionError(f"`feature_weight` takes one number from 0 to 1e15 for {name!r}.")
            weights[names.index(name)] = weight
        return weights

    def _tune_hyperparameters(
        self, sample: Dataset, explicit_weights: FloatArray
    ) -> tuple[MbrSettings, FloatArray]:
        """Return the settings and feature weights with the lowest leave-one-out loss on `sample`."""
        # Condensing keeps only the rows needed for its k, and k=1 needs the fewest.
        k_values = (self.k,) if self.k else (1,) if self.references == "condensed" else K_CANDIDATES
        smoothings = (
            SMOOTHING_CANDIDATES
            if self.smoothing is None and sample.schema.labels
            else (self.smoothing or 0.0,)
        )
        settings = MbrSettings(k_values[0], smoothings[0], self.difference, self.combination, self.vote)
        equal_weights = np.ones(len(explicit_weights))
        predictor = build_reference_set(sample, settings, equal_weights)
        candidates = [equal_weights]
        if self.weighting == "learned":
            candidates = propose_feature_weights(predictor, sample)
        elif (
            self.weighting == "auto"
            and not self.feature_weight
            and predictor.weights.sum() >= _MIN_ROWS_FOR_WEIGHTING
        ):
            candidates += propose_feature_weights(predictor, sample)
        candidates = [
            np.where(np.isnan(explicit_weights), weights, explicit_weights) for weights in candidates
        ]
        if len(candidates) == len(k_values) == len(smoothings) == 1:
            return settings, candidates[0]
        trials = [
            tune_settings(_replace_feature_weights(predictor, weights), sample.schema, k_values, smoothings)
            for weights in candidates
        ]
        best_index = int(np.argmin([trial.loss for trial in trials]))
        return trials[best_index].settings, candidates[best_index]


def _replace_feature_weights(predictor: ReferenceSet, weights: FloatArray) -> ReferenceSet:
    """Return a copy of `predictor` with the feature weights `weights`."""
    pairs = zip(predictor.scales, weights.tolist(), strict=True)
    return replace(predictor, scales=tuple(replace(scale, weight=weight) for scale, weight in pairs))
