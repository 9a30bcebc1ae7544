"""The fitted parameters of a naive Bayes model. Counts are unsmoothed, so updates add to them."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import ClassVar

from rulewood.bayes.incremental import add_counts
from rulewood.bayes.log_odds import LogOddsExplainer
from rulewood.bayes.scorer import BayesScorer
from rulewood.bayes.settings import BayesSettings
from rulewood.core.category_codes import map_category_codes
from rulewood.core.dataset import Dataset
from rulewood.core.predictor import Predictor
from rulewood.core.schema import Schema
from rulewood.core.validation import is_finite, is_increasing, require_valid
from rulewood.errors import ModelError
from rulewood.stats.contingency import CountTable, get_bin_count
from rulewood.utils.array_types import FloatArray


@dataclass(frozen=True, eq=False)
class NaiveBayes(Predictor):
    """Class counts, and one count table per feature."""

    kind: ClassVar[str] = "bayes"

    class_counts: FloatArray
    """The weight of the training rows in each class."""
    tables: tuple[CountTable, ...]
    """In schema order."""
    settings: BayesSettings = BayesSettings()

    @property
    def informative_tables(self) -> list[CountTable]:
        """Return the tables of the non-constant features. Scoring reads no other feature."""
        return [table for table in self.tables if table.counts.any(axis=1).sum() > 1 or table.variance > 0]

    @property
    def feature_names(self) -> frozenset[str]:
        return frozenset(table.feature for table in self.informative_tables)

    @property
    def size_description(self) -> str:
        return f"{len(self.tables):,} count table{'s' * (len(self.tables) != 1)}"

    def compile(self, schema: Schema) -> BayesScorer:
        self._validate_shapes(schema)
        return BayesScorer(self.class_counts, self.informative_tables, self.settings, schema)

    @property
    def has_explainer(self) -> bool:
        return True

    def create_explainer(self, schema: Schema, class_indexes: Sequence[int]) -> LogOddsExplainer:
        self._validate_shapes(schema)
        return LogOddsExplainer(
            self.class_counts, self.informative_tables, self.settings, schema, class_indexes
        )

    @property
    def updatable_features(self) -> list[str]:
        return [table.feature for table in self.tables]

    def add_rows(self, dataset: Dataset, previous_schema: Schema) -> "NaiveBayes":
        code_maps = map_category_codes(previous_schema, dataset.schema)
        return NaiveBayes(*add_counts(self.class_counts, self.tables, dataset, code_maps), self.settings)

    def _validate_parameters(self, schema: Schema) -> None:
        require_valid(
            is_finite(self.class_counts, 0) and is_finite(astuple(self.settings), 0),
            "A class count or setting is negative or not finite",
        )
        for table in self.tables:
            is_valid = schema[table.feature].is_numeric or (not table.cuts and table.moments is None)
            is_valid &= table.moments is None or (is_finite(table.moments) and is_finite(table.moments[1], 0))
            require_valid(
                is_valid and is_increasing(table.cuts) and is_finite(table.counts, 0),
                f"The count table of {table.feature!r} has invalid cuts, counts or moments",
            )

    def _validate_shapes(self, schema: Schema) -> None:
        """Raise ModelError if an array's shape does not match `schema`. Kernels check no bounds."""
        class_count = len(schema.labels)
        names = [table.feature for table in self.tables]
        name_set = set(names)
        if names != [feature.name for feature in schema.features if feature.name in name_set]:
            raise ModelError("The count tables must name features of the schema, in its order.")
        if self.class_counts.shape != (class_count,) or not self.class_counts.any():
            raise ModelError(f"Naive Bayes needs a count for each class of {schema.target.name!r}.")
        for table in self.tables:
            if table.moments is not None and (table.moments.shape != (2, class_count) or table.cuts):
                raise ModelError(f"The Gaussian {table.feature!r} needs moments for each class, and no cuts.")
        for table in self.informative_tables:
            if table.counts.shape != (get_bin_count(schema[table.feature], table.cuts), class_count):
                raise ModelError(
                    f"The count table of {table.feature!r} needs a count for each bin and class."
                )
