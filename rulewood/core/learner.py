"""The learner interface and the registry of algorithms."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, ClassVar

from rulewood.core.column_names import ColumnResolver, parse_column_assignments
from rulewood.core.dataset import Dataset
from rulewood.core.predictor import Predictor
from rulewood.core.schema import Schema
from rulewood.errors import OptionError, format_suggestion

ALGORITHMS = {
    "tree": "rulewood.trees.histogram.learner:TreeLearner",
    "id3": "rulewood.trees.exact.learners:Id3Learner",
    "c45": "rulewood.trees.exact.learners:C45Learner",
    "cart": "rulewood.trees.exact.learners:CartLearner",
    "prism": "rulewood.prism.learner:PrismLearner",
    "scorecard": "rulewood.scorecard.learner:ScorecardLearner",
    "bayes": "rulewood.bayes.learner:BayesLearner",
    "mbr": "rulewood.mbr.learner:MbrLearner",
    "network": "rulewood.network.learner:NetworkLearner",
}
_PER_COLUMN_OPTIONS = {"monotone", "feature_weight"}


@dataclass(frozen=True)
class Learner(ABC):
    """A training algorithm. Each subclass is a frozen dataclass whose fields are its options."""

    supports_regression: ClassVar[bool] = False
    """Whether `fit` also takes a numeric target, for which the schema has no labels."""
    supports_multiclass: ClassVar[bool] = True
    produces_rules: ClassVar[bool] = False
    supports_tracing: ClassVar[bool] = False
    """Whether `fit` reports each step to `rulewood.core.tracing.current_trace_listener`."""
    max_holdout_training_rows: ClassVar[int] = sys.maxsize
    """The maximum number of training rows for the holdout run, for learners that are slow on large tables."""

    @abstractmethod
    def fit(self, data: Dataset) -> Predictor:
        """Fit a predictor. The result depends only on the rows and options, and not on the thread count.

        Args:
            data: The training rows. A category or class in its schema may have no rows, as in a
                cross-validation fold. Such a category is treated as unseen.

        Returns:
            The fitted parameters.
        """

    def restrict_to_schema(self, full_schema: Schema, reduced_schema: Schema) -> "Learner":
        """Return a copy without the per-column option values for features not in `reduced_schema`."""
        resolver, changes = (
            ColumnResolver([feature.name for feature in full_schema.features]),
            dict[str, Any](),
        )
        for option in _PER_COLUMN_OPTIONS & vars(self).keys():
            texts = getattr(self, option)
            assignments = zip(texts, parse_column_assignments(resolver, option, texts), strict=True)
            changes[option] = tuple(text for text, (name, _) in assignments if name in reduced_schema)
        return replace(self, **changes)


def get_learner_class(algorithm: str) -> type[Learner]:
    """Import and return the learner class of `algorithm`. Raise OptionError if it is not registered."""
    if algorithm not in ALGORITHMS:
        raise OptionError(f"There is no algorithm {algorithm!r}. {format_suggestion(algorithm, ALGORITHMS)}")
    learner_class: type[Learner] = resolve_name(ALGORITHMS[algorithm])
    return learner_class
