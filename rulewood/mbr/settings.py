"""The hyperparameters and per-feature scales of a nearest-neighbor model."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

DifferenceMethod: TypeAlias = Literal["normalised", "absolute", "squared"]
CombinationMethod: TypeAlias = Literal["euclidean", "sum", "normalised-sum"]
VoteMethod: TypeAlias = Literal["democratic", "distance"]


@dataclass(frozen=True)
class MbrSettings:
    """The distance and vote settings that are stored with the model."""

    k: int = 5
    """The total weight of the voting neighbors. Those tied at the last distance divide the remainder."""
    smoothing: float = 0.0
    """Extra votes, cast at the class base rates or for the mean target."""
    difference: DifferenceMethod = "normalised"
    combination: CombinationMethod = "euclidean"
    vote: VoteMethod = "democratic"

    @property
    def power(self) -> int:
        """Return the exponent, 1, 2 or 4, of each feature's difference in the reduced distance."""
        return (2 if self.difference == "squared" else 1) * (2 if self.combination == "euclidean" else 1)


@dataclass(frozen=True)
class FeatureScale:
    """How one feature's differences are measured. Fixed at training."""

    feature: str
    low: float = 0.0
    high: float = 1.0
    """A normalised difference is divided by `high - low`. If that is zero, it is ignored."""
    center: float = 0.0
    """The value imputed for a missing value or special code."""
    weight: float = 1.0
    """Multiplies the feature's term in the distance."""
