"""The stored preprocessing step of a feature, and the transformer that applies it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.validation import is_finite, is_increasing, is_valid_encoding
from rulewood.core.values import format_exact_number
from rulewood.stats.thresholds import assign_bins
from rulewood.utils.array_types import FloatArray


@dataclass(frozen=True)
class PreparationStep:
    """One feature's preprocessing, applied in field order. Special codes are never clipped or rescaled."""

    feature: str
    fill: float | None = None
    """The value to impute for a missing one. For a categorical feature, a category code."""
    clip: tuple[float, float] | None = None
    cuts: tuple[float, ...] | None = None
    """The bin edges. A value equal to a cut is in the upper bin."""
    labels: tuple[str, ...] = ()
    scale: tuple[float, float] | None = None
    """The (offset, divisor) of the transformation (value - offset) / divisor."""
    groups: Mapping[str, str] | None = None
    """The group name of each merged category."""


class FeatureTransformer:
    """Applies a step to the values of its raw feature."""

    def __init__(self, step: PreparationStep, raw_feature: Feature) -> None:
        self.step, self.raw_feature = step, raw_feature

    @cached_property
    def prepared_feature(self) -> Feature:
        """The feature after preprocessing. If it is discretized, special codes come before all bins."""
        step, raw_feature = self.step, self.raw_feature
        kind, categories, codes = raw_feature.kind, raw_feature.categories, raw_feature.special_codes
        if step.cuts is not None:
            bins = step.labels or format_range_labels(step.cuts)
            kind, categories, codes = FeatureKind.ORDERED, (*map(format_exact_number, codes), *bins), ()
        elif step.groups is not None:
            categories = tuple(dict.fromkeys(step.groups.get(category, category) for category in categories))
        elif step.scale is not None:
            codes = tuple(map(_compute_scaled_code, range(len(codes))))
        had_missing = raw_feature.had_missing and step.fill is None
        return Feature(
            raw_feature.name, kind, categories, keep_case=True, special_codes=codes, had_missing=had_missing
        )

    def transform(self, raw_values: FloatArray) -> FloatArray:
        """Return the preprocessed values of the encoded `raw_values`, without modifying them."""
        step = self.step
        values = raw_values if step.fill is None else np.where(np.isnan(raw_values), step.fill, raw_values)
        imputed_values = values
        if step.clip is not None:
            values = values.clip(*step.clip)
        if step.cuts is not None:
            bins = assign_bins(step.cuts, values, 0) + len(self.raw_feature.special_codes)
            values = np.where(np.isnan(values), np.nan, bins)
        elif step.groups is not None:
            values = self.group_codes[np.fmin(values, len(self.group_codes) - 1).astype(np.intp)]
        elif step.scale is not None:
            with np.errstate(over="ignore"):
                values = ((values - step.scale[0]) / step.scale[1]).clip(
                    -_MAX_SCALED_MAGNITUDE, _MAX_SCALED_MAGNITUDE
                )
        for code_index, code in enumerate(self.raw_feature.special_codes):
            prepared_code = (
                code_index if step.cuts is not None else self.prepared_feature.special_codes[code_index]
            )
            values = np.where(imputed_values == code, prepared_code, values)
        return values

    @cached_property
    def group_codes(self) -> FloatArray:
        """The preprocessed code of each raw category, then of an unseen category, then of a missing value."""
        codes, groups = (
            {name: code for code, name in enumerate(self.prepared_feature.categories)},
            self.step.groups or {},
        )
        return np.array(
            [
                *(codes[groups.get(category, category)] for category in self.raw_feature.categories),
                len(codes),
                math.nan,
            ]
        )


_MAX_SCALED_MAGNITUDE = 1e300


def _compute_scaled_code(code_index: int) -> float:
    """Return a replacement for a special code that is outside the range of rescaled values."""
    return _MAX_SCALED_MAGNITUDE * (code_index + 2)


def format_range_labels(cuts: tuple[float, ...]) -> tuple[str, ...]:
    """Return a label for each of the left-closed bins that `cuts` define."""
    if not cuts:
        return ("any",)
    edges = list(map(format_exact_number, cuts))
    return (
        f"< {edges[0]}",
        *(f"[{low}, {high})" for low, high in pairwise(edges)),
        f">= {edges[-1]}",
    )


def is_valid_step(step: PreparationStep, feature: Feature) -> bool:
    """Return whether the parameters of `step` are in range and apply to the kind of `feature`."""
    if step.fill is not None and not is_valid_encoding(feature, [step.fill]):
        return False
    if not feature.is_numeric:
        return step.clip is None and step.cuts is None and step.scale is None
    cuts, (_, divisor) = step.cuts or (), step.scale or (0, 1)
    has_finite_parameters = is_finite([*(step.clip or ()), *(step.scale or ())])
    return (
        step.groups is None
        and has_finite_parameters
        and divisor > 0
        and is_increasing(cuts)
        and len(step.labels) in (0, len(cuts) + 1)
    )
