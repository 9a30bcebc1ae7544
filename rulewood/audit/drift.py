"""Population stability of live values against training. Servers import this module, so it avoids Polars."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rulewood.core.schema import Feature
from rulewood.core.values import format_exact_number
from rulewood.explain.background import Histogram, compute_bin_fractions
from rulewood.model import Model
from rulewood.utils.array_types import FloatArray

MODERATE_PSI, LARGE_PSI = 0.1, 0.25
MIN_DRIFT_ROWS = 500
"""The minimum row count for a drift level. Sampling noise alone gives a PSI of about bins / rows."""

_MIN_BIN_FRACTION = 1e-4  # An empty bin would make the PSI infinite.


@dataclass(frozen=True)
class DriftBin:
    """The fractions of training rows and of live rows in one bin."""

    label: str
    training_fraction: float
    live_fraction: float


@dataclass(frozen=True)
class DriftReport:
    """The drift of one feature or of the model's score."""

    name: str
    is_used: bool
    """Whether the model reads the feature. Callers may omit an unused one, so its nulls are not compared."""
    row_count: int
    psi: float | None
    """The population stability index, or None if there are no rows."""
    level: str
    """`stable`, `moderate`, `large`, `too few rows` or `not sent`."""
    bins: tuple[DriftBin, ...]

    @property
    def most_shifted_bin(self) -> DriftBin | None:
        """The bin with the largest absolute change in fraction, or None if there are no bins."""
        return max(
            self.bins,
            key=lambda drift_bin: abs(drift_bin.live_fraction - drift_bin.training_fraction),
            default=None,
        )


def compute_psi(training_fractions: FloatArray, live_fractions: FloatArray) -> float:
    """Return the population stability index between two arrays of bin fractions."""
    expected, actual = (
        np.maximum(training_fractions, _MIN_BIN_FRACTION),
        np.maximum(live_fractions, _MIN_BIN_FRACTION),
    )
    return float((actual - expected) @ np.log(actual / expected))


def encode_or_default(feature: Feature, value: object) -> float:
    """Encode `value`, mapping an invalid one to NaN or the unseen code.

    The service does not validate fields that the model does not read, so they can hold any value.
    """
    try:
        return feature.encode(value)
    except ValueError:
        return np.nan if feature.is_numeric else feature.unseen_code


class DriftAccumulator:
    """Counts one column's live values in the bins of its training histogram."""

    def __init__(self, name: str, feature: Feature, training: Histogram, is_used: bool = True) -> None:
        self.feature = feature
        self.name, self._training, self.is_used = name, training, is_used
        self._counts = np.zeros(len(training.fractions) + 1)

    @classmethod
    def create_for_features(cls, model: Model) -> list["DriftAccumulator"]:
        """Create an accumulator for each feature that has a training histogram."""
        histograms = model.background.histograms if model.background else {}
        used_names = {feature.name for feature in (*model.inputs, *model.input_features)}
        return [
            cls(feature.name, feature, histograms[feature.name], feature.name in used_names)
            for feature in model.schema.features
            if feature.name in histograms
        ]

    @classmethod
    def create_for_score(cls, model: Model) -> "DriftAccumulator | None":
        """Create an accumulator for the model's score, or return None if the model has no background."""
        if not (background := model.background):
            return None
        feature = (
            model.schema.target
            if background.score_column == "prediction"
            else Feature(background.score_column)
        )
        return cls(background.score_column, feature, background.score_histogram)

    def add(self, encoded_values: FloatArray) -> None:
        """Count a batch of encoded values."""
        if row_count := len(encoded_values):
            self._counts += np.rint(
                compute_bin_fractions(self._training, self.feature, encoded_values, np.ones(row_count))
                * row_count
            )

    def compute_drift(self) -> DriftReport:
        """Return the PSI, drift level and non-empty bins of the values counted so far."""
        training, counts = (
            np.array([*self._training.fractions, self._training.missing_fraction]),
            self._counts,
        )
        if not self.is_used:
            training, counts = training[:-1] / (training[:-1].sum() or 1), counts[:-1]
        if not (row_count := int(counts.sum())):
            level = "not sent" if self._counts.any() else "too few rows"
            return DriftReport(self.name, self.is_used, 0, None, level, ())
        live = counts / row_count
        psi = compute_psi(training, live)
        level = "large" if psi >= LARGE_PSI else "moderate" if psi >= MODERATE_PSI else "stable"
        bins = map(DriftBin, [*self._format_bin_labels(), "(missing)"], training.tolist(), live.tolist())
        nonempty_bins = tuple(
            drift_bin for drift_bin in bins if drift_bin.training_fraction or drift_bin.live_fraction
        )
        return DriftReport(
            self.name,
            self.is_used,
            row_count,
            psi,
            level if row_count >= MIN_DRIFT_ROWS else "too few rows",
            nonempty_bins,
        )

    def _format_bin_labels(self) -> list[str]:
        """Return the label of each bin except the missing-value bin."""
        if not self.feature.is_numeric:
            return [*self._training.categories, "(other)"]
        if not (cuts := self._training.cuts):
            return ["any number"]
        special_codes = self.feature.special_codes
        inner_labels = (
            _format_cut(low) if low in special_codes else f"{_format_cut(low)} to {_format_cut(high)}"
            for low, high in pairwise(cuts)
        )
        return [f"< {_format_cut(cuts[0])}", *inner_labels, f">= {_format_cut(cuts[-1])}"]


def _format_cut(cut: float) -> str:
    """Format a cut point to six significant digits."""
    return format_exact_number(float(f"{cut:.6g}"))
