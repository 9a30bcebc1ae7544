"""The stored format of a model's background distribution."""

from collections.abc import Mapping
from typing import Self

from msgspec import field

from rulewood.exchange.codec.base import StoredObject
from rulewood.explain.background import BackgroundDistribution, Histogram, MarginalDistribution


class StoredMarginal(StoredObject):
    """The stored format of a `MarginalDistribution`."""

    values: tuple[float, ...]
    proportions: tuple[float, ...] = field(name="shares")
    missing_fraction: float = field(name="missing", default=0.0)

    @classmethod
    def from_marginal(cls, marginal: MarginalDistribution) -> Self:
        """Convert a marginal distribution to its stored format."""
        return cls(
            values=marginal.values, proportions=marginal.fractions, missing_fraction=marginal.missing_fraction
        )

    def to_marginal(self) -> MarginalDistribution:
        """Convert the stored format to a `MarginalDistribution`."""
        return MarginalDistribution(
            values=self.values, fractions=self.proportions, missing_fraction=self.missing_fraction
        )


class StoredHistogram(StoredObject):
    """The stored format of a `Histogram`."""

    weight: float
    proportions: tuple[float, ...] = field(name="shares")
    missing_fraction: float = field(name="missing", default=0.0)
    cuts: tuple[float, ...] = ()
    categories: tuple[str, ...] = ()
    value_range: tuple[float, float] | None = field(name="span", default=None)
    is_integer: bool = field(name="whole", default=False)

    @classmethod
    def from_histogram(cls, histogram: Histogram) -> Self:
        """Convert a histogram to its stored format."""
        return cls(
            weight=histogram.total_weight,
            proportions=histogram.fractions,
            missing_fraction=histogram.missing_fraction,
            cuts=histogram.cuts,
            categories=histogram.categories,
            value_range=histogram.value_range,
            is_integer=histogram.is_integer,
        )

    def to_histogram(self) -> Histogram:
        """Convert the stored format to a `Histogram`."""
        return Histogram(
            total_weight=self.weight,
            fractions=self.proportions,
            missing_fraction=self.missing_fraction,
            cuts=self.cuts,
            categories=self.categories,
            value_range=self.value_range,
            is_integer=self.is_integer,
        )


class StoredBackground(StoredObject):
    """The stored format of a `BackgroundDistribution`."""

    marginals: Mapping[str, StoredMarginal]
    histograms: Mapping[str, StoredHistogram]
    score_column: str = field(name="measure")
    score_histogram: StoredHistogram = field(name="score")

    @classmethod
    def from_background(cls, background: BackgroundDistribution) -> Self:
        """Convert a background distribution to its stored format."""
        return cls(
            marginals={
                name: StoredMarginal.from_marginal(marginal)
                for name, marginal in background.marginals.items()
            },
            histograms={
                name: StoredHistogram.from_histogram(histogram)
                for name, histogram in background.histograms.items()
            },
            score_column=background.score_column,
            score_histogram=StoredHistogram.from_histogram(background.score_histogram),
        )

    def to_background(self) -> BackgroundDistribution:
        """Convert the stored format to a `BackgroundDistribution`."""
        return BackgroundDistribution(
            marginals={name: marginal.to_marginal() for name, marginal in self.marginals.items()},
            histograms={name: histogram.to_histogram() for name, histogram in self.histograms.items()},
            score_column=self.score_column,
            score_histogram=self.score_histogram.to_histogram(),
        )
