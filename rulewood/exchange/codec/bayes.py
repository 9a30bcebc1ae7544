"""The stored format of naive Bayes predictors."""

from typing import Self

import numpy as np
from msgspec import field
from msgspec.structs import asdict

from rulewood.bayes.predictor import NaiveBayes
from rulewood.bayes.settings import BayesSettings
from rulewood.exchange.codec.base import StoredObject
from rulewood.stats.contingency import CountTable
from rulewood.utils.array_types import FloatArray


class StoredCountTable(StoredObject):
    """The stored form of `CountTable`."""

    feature: str
    counts: list[list[float]]
    cuts: tuple[float, ...]
    moments: list[list[float]] | None

    @classmethod
    def from_table(cls, table: CountTable) -> Self:
        moments = None if table.moments is None else table.moments.tolist()
        return cls(feature=table.feature, counts=table.counts.tolist(), cuts=table.cuts, moments=moments)

    def to_table(self) -> CountTable:
        return CountTable(
            feature=self.feature,
            counts=np.array(self.counts, np.float64),
            cuts=self.cuts,
            moments=None if self.moments is None else np.array(self.moments, np.float64),
        )


class StoredBayesHyperparameters(StoredObject):
    """The stored form of `BayesSettings`."""

    smoothing: float = 1.0
    evidence_weight: float = 1.0
    variance_floor: float = 0.001


class StoredBayesSettings(StoredObject, kw_only=True):
    """A naive Bayes predictor without its counts, which the store keeps in SQL rows."""

    hyperparameters: StoredBayesHyperparameters = field(
        name="settings", default_factory=StoredBayesHyperparameters
    )

    @staticmethod
    def from_predictor(predictor: NaiveBayes) -> "StoredBayesSettings":
        hyperparameters = StoredBayesHyperparameters(
            smoothing=predictor.settings.smoothing,
            evidence_weight=predictor.settings.evidence_weight,
            variance_floor=predictor.settings.variance_floor,
        )
        return StoredBayesSettings(hyperparameters=hyperparameters)

    def build_predictor(self, class_counts: FloatArray, tables: tuple[CountTable, ...]) -> NaiveBayes:
        """Combine these settings with the separately stored counts."""
        settings = BayesSettings(
            smoothing=self.hyperparameters.smoothing,
            evidence_weight=self.hyperparameters.evidence_weight,
            variance_floor=self.hyperparameters.variance_floor,
        )
        return NaiveBayes(class_counts=class_counts, tables=tables, settings=settings)


class StoredNaiveBayes(StoredBayesSettings, tag_field="kind", tag="bayes"):
    """The stored form of a complete `NaiveBayes` predictor."""

    class_counts: list[float]
    tables: tuple[StoredCountTable, ...]

    @classmethod
    def from_predictor(cls, predictor: NaiveBayes) -> Self:
        return cls(
            class_counts=predictor.class_counts.tolist(),
            tables=tuple(map(StoredCountTable.from_table, predictor.tables)),
            **asdict(StoredBayesSettings.from_predictor(predictor)),
        )

    def to_predictor(self) -> NaiveBayes:
        tables = tuple(table.to_table() for table in self.tables)
        return self.build_predictor(np.array(self.class_counts, np.float64), tables)
