"""A structural type of `rulewood.model.Model`, for the layers that cannot import it."""

from collections.abc import Mapping
from typing import Any, Protocol

from rulewood.core.predictor import Predictor
from rulewood.core.schema import Schema


class TrainingRecord(Protocol):
    """The read-only view of a model's provenance."""

    @property
    def algorithm(self) -> str: ...

    @property
    def data(self) -> Mapping[str, Any]: ...


class TrainedModel(Protocol):
    """The parts of a model that do not depend on its policy."""

    @property
    def schema(self) -> Schema: ...

    @property
    def body(self) -> Predictor: ...

    @property
    def provenance(self) -> TrainingRecord: ...
