"""The row mapping for a preprocessed predictor: the steps as JSON, and the inner predictor's rows."""

from collections.abc import Mapping
from typing import Self

from msgspec import field

from rulewood.core.schema import Schema
from rulewood.exchange.codec.base import StoredObject
from rulewood.preprocessing.predictor import Preparation, PreparedPredictor
from rulewood.preprocessing.steps import PreparationStep
from rulewood_store.serialization import predictors
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import RowsByTable


class _StoredStep(StoredObject):
    """The stored format of a `PreparationStep`."""

    feature: str
    fill: float | None = None
    clip: tuple[float, float] | None = None
    cuts: tuple[float, ...] | None = None
    labels: tuple[str, ...] = ()
    scale: tuple[float, float] | None = None
    groups: Mapping[str, str] | None = None

    @classmethod
    def from_step(cls, step: PreparationStep) -> Self:
        """Convert a preprocessing step to its stored format."""
        return cls(
            feature=step.feature,
            fill=step.fill,
            clip=step.clip,
            cuts=step.cuts,
            labels=step.labels,
            scale=step.scale,
            groups=step.groups,
        )

    def to_step(self) -> PreparationStep:
        """Convert the stored format to a `PreparationStep`."""
        return PreparationStep(
            feature=self.feature,
            fill=self.fill,
            clip=self.clip,
            cuts=self.cuts,
            labels=self.labels,
            scale=self.scale,
            groups=self.groups,
        )


class _StoredPreprocessing(StoredObject):
    """The stored format of a `Preparation`."""

    steps: tuple[_StoredStep, ...]


class _StoredSettings(StoredObject):
    """The preprocessing steps, and the kind and JSON settings of the inner predictor."""

    preprocessing: _StoredPreprocessing = field(name="preparation")
    inner_kind: str
    inner_settings: str


def to_rows(predictor: PreparedPredictor, schema: Schema) -> tuple[str, RowsByTable]:
    """Return the steps and inner settings as JSON, and the inner predictor's rows."""
    inner_settings, rows = predictors.get_predictor_mapping(predictor.inner.kind).to_rows(
        predictor.inner, predictor.preparation.transform_schema(schema)
    )
    preprocessing = _StoredPreprocessing(steps=tuple(map(_StoredStep.from_step, predictor.preparation.steps)))
    stored = _StoredSettings(
        preprocessing=preprocessing, inner_kind=predictor.inner.kind, inner_settings=inner_settings
    )
    return to_json(stored), rows


def from_rows(settings: str, rows: RowsByTable, schema: Schema) -> PreparedPredictor:
    """Rebuild a preprocessed predictor from the output of `to_rows`."""
    stored = from_json(settings, _StoredSettings)
    preprocessing = Preparation(steps=tuple(step.to_step() for step in stored.preprocessing.steps))
    inner_predictor = predictors.get_predictor_mapping(stored.inner_kind).from_rows(
        stored.inner_settings, rows, preprocessing.transform_schema(schema)
    )
    return PreparedPredictor(preprocessing, inner_predictor)
