"""The stored format of a model's provenance."""

from collections.abc import Mapping
from typing import Any, Self

from msgspec import field

from rulewood.exchange.codec.base import StoredObject
from rulewood.model import Provenance


class StoredProvenance(StoredObject):
    """The stored format of the column `rulewood_versions.provenance`."""

    algorithm: str
    options: Mapping[str, Any] = field(default_factory=dict)
    fingerprint: str = ""
    data: Mapping[str, Any] = field(default_factory=dict)
    evaluation: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_provenance(cls, provenance: Provenance) -> Self:
        """Convert a provenance to its stored format."""
        return cls(
            algorithm=provenance.algorithm,
            options=provenance.options,
            fingerprint=provenance.fingerprint,
            data=provenance.data,
            evaluation=provenance.evaluation,
        )

    def to_provenance(self) -> Provenance:
        """Convert the stored format to a `Provenance`."""
        return Provenance(
            algorithm=self.algorithm,
            options=self.options,
            fingerprint=self.fingerprint,
            data=self.data,
            evaluation=self.evaluation,
        )
