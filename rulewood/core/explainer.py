"""The interface of per-feature attribution, from which reason codes are ranked."""

from typing import Protocol

from rulewood.utils.array_types import FeatureBlock, FloatArray

ROUNDING_TOLERANCE = 1e-10


class Explainer(Protocol):
    """An attribution method that splits the adverse objective into per-feature contributions."""

    tolerance: float
    """A contribution no larger than this is a rounding error."""
    values_per_row: int
    """The approximate number of array elements allocated per row."""

    def compute_contributions(self, block: FeatureBlock) -> FloatArray:
        """Return each value's contribution to the adverse objective, in the shape of `block`."""
