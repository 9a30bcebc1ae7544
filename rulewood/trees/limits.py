"""Stopping criteria for tree growth."""

from dataclasses import dataclass

from rulewood.utils.array_types import IntArray


@dataclass(frozen=True)
class GrowthLimits:
    """The size, gain and monotonicity constraints on a tree."""

    max_leaves: int
    max_depth: int | None
    min_leaf: float
    min_gain: float
    monotone_directions: IntArray | None = None
    """As the `directions` of `find_best_node_splits`."""
