"""A learner wrapper that fits preprocessing first, so that each fold fits it on its own training rows."""

from dataclasses import dataclass

from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.core.predictor import Predictor
from rulewood.errors import OptionError
from rulewood.preprocessing.fitting import PreparationOptions, fit_preparation
from rulewood.preprocessing.predictor import Preparation, PreparedPredictor
from rulewood.preprocessing.raw_rules import convert_rules_to_raw_values
from rulewood.rules.ruleset import get_rule_set
from rulewood.stats.feature_scores import compute_relevance


@dataclass(frozen=True)
class PreparingLearner(Learner):
    """Fits the preprocessing in `options`, then fits `inner` on the transformed rows."""

    inner: Learner
    options: PreparationOptions

    @classmethod
    def wrap_learner(cls, inner: Learner, options: PreparationOptions) -> Learner:
        """Wrap `inner` if `options` request any preprocessing. Raise OptionError for `rescale` with rules."""
        if options.rescale and inner.produces_rules:
            raise OptionError("`rescale` does not apply to rules, which are the same in any units.")
        return inner if options == PreparationOptions() else cls(inner, options)

    @property
    def produces_rules(self) -> bool:  # type: ignore[override]
        return self.inner.produces_rules

    @property
    def max_holdout_training_rows(self) -> int:  # type: ignore[override]
        return self.inner.max_holdout_training_rows

    def fit(self, data: Dataset) -> Predictor:
        preparation = fit_preparation(data, self.options)
        prepared = select_features(preparation.transform_dataset(data), self.options.select)
        predictor = self.inner.restrict_to_schema(data.schema, prepared.schema).fit(prepared)
        preparation = Preparation(
            tuple(step for step in preparation.steps if step.feature in prepared.schema)
        )
        if rule_set := get_rule_set(predictor):
            return convert_rules_to_raw_values(rule_set, preparation, data)
        return PreparedPredictor(preparation, predictor) if preparation.steps else predictor


def select_features(data: Dataset, feature_count: int | None) -> Dataset:
    """Keep the `feature_count` features with the highest bias-corrected information gain, or all if None."""
    if feature_count is None:
        return data
    features = range(len(data.schema.features))
    ranked_indexes = sorted(features, key=lambda index: -compute_relevance(data, index).bias_corrected_gain)
    return data.select_features(sorted(ranked_indexes[:feature_count]))
