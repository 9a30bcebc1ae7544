"""The row mapping for memory-based reasoning (k-nearest neighbors): one row for each reference.

A reference's values are one JSON array. One row for each value would be many times slower to load, and one
column for each feature would need a table for each model.
"""

from typing import Self

import msgspec
import numpy as np
from sqlalchemy import Column, Double

from rulewood.core.schema import Schema
from rulewood.exchange.codec.base import StoredObject
from rulewood.mbr.predictor import ReferenceSet
from rulewood.mbr.settings import CombinationMethod, DifferenceMethod, FeatureScale, MbrSettings, VoteMethod
from rulewood.utils.array_types import FloatArray
from rulewood_store.database.column_types import TEXT_TYPE
from rulewood_store.errors import StoreError
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import RowsByTable, content_table

references_table = content_table(
    "rulewood_mbr_references",
    ["reference"],
    Column("target", Double),
    Column("weight", Double),
    Column("cells", TEXT_TYPE, nullable=False),
)

_DECODE_BATCH_SIZE = 2048  # Bounds the number of references that are held as Python floats.


class _StoredScale(StoredObject):
    """The stored format of a `FeatureScale`."""

    feature: str
    low: float = 0.0
    high: float = 1.0
    center: float = msgspec.field(name="centre", default=0.0)
    weight: float = 1.0

    @classmethod
    def from_scale(cls, scale: FeatureScale) -> Self:
        """Convert a feature scale to its stored format."""
        return cls(
            feature=scale.feature, low=scale.low, high=scale.high, center=scale.center, weight=scale.weight
        )

    def to_scale(self) -> FeatureScale:
        """Convert the stored format to a `FeatureScale`."""
        return FeatureScale(
            feature=self.feature, low=self.low, high=self.high, center=self.center, weight=self.weight
        )


class _StoredHyperparameters(StoredObject):
    """The stored format of `MbrSettings`."""

    k: int = 5
    smoothing: float = 0.0
    difference: DifferenceMethod = "normalised"
    combination: CombinationMethod = "euclidean"
    vote: VoteMethod = "democratic"


class _StoredMbrSettings(StoredObject):
    """A memory-based predictor without its reference rows."""

    scales: tuple[_StoredScale, ...]
    hyperparameters: _StoredHyperparameters = msgspec.field(
        name="settings", default_factory=_StoredHyperparameters
    )

    @classmethod
    def from_predictor(cls, predictor: ReferenceSet) -> Self:
        """Extract the feature scales and hyperparameters of `predictor`."""
        hyperparameters = _StoredHyperparameters(
            k=predictor.settings.k,
            smoothing=predictor.settings.smoothing,
            difference=predictor.settings.difference,
            combination=predictor.settings.combination,
            vote=predictor.settings.vote,
        )
        return cls(
            scales=tuple(map(_StoredScale.from_scale, predictor.scales)), hyperparameters=hyperparameters
        )

    def build_predictor(self, values: FloatArray, targets: FloatArray, weights: FloatArray) -> ReferenceSet:
        """Combine these settings with the separately stored reference rows."""
        settings = MbrSettings(
            k=self.hyperparameters.k,
            smoothing=self.hyperparameters.smoothing,
            difference=self.hyperparameters.difference,
            combination=self.hyperparameters.combination,
            vote=self.hyperparameters.vote,
        )
        scales = tuple(scale.to_scale() for scale in self.scales)
        return ReferenceSet(scales=scales, values=values, targets=targets, weights=weights, settings=settings)


def to_rows(predictor: ReferenceSet, schema: Schema) -> tuple[str, RowsByTable]:
    """Return the settings as JSON, and the reference rows. Raise StoreError if a value is infinite."""
    if np.isinf(predictor.values).any():
        raise StoreError("The model cannot be stored, as a reference row holds an infinite value.")
    # msgspec writes the shortest text that round-trips exactly, and null for NaN.
    json_arrays = [msgspec.json.encode(row.tolist()).decode() for row in predictor.values.T]
    rows = zip(
        range(len(json_arrays)),
        predictor.targets.astype(float).tolist(),
        predictor.weights.tolist(),
        json_arrays,
        strict=True,
    )
    return to_json(_StoredMbrSettings.from_predictor(predictor)), {references_table: list(rows)}


def from_rows(settings: str, rows: RowsByTable, schema: Schema) -> ReferenceSet:
    """Rebuild a reference set from the output of `to_rows`."""
    references = rows[references_table]
    values = np.empty((len(msgspec.json.decode(references[0][3])) if references else 0, len(references)))
    for start in range(0, len(references), _DECODE_BATCH_SIZE):
        batch = [
            msgspec.json.decode(json_array)
            for *_, json_array in references[start : start + _DECODE_BATCH_SIZE]
        ]
        values[:, start : start + _DECODE_BATCH_SIZE] = np.array(batch, np.float64).T  # None becomes NaN.
    targets, weights = (np.array([row[index] for row in references], np.float64) for index in (1, 2))
    return from_json(settings, _StoredMbrSettings).build_predictor(values, targets, weights)
