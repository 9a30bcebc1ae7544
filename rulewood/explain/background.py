"""The background distribution: a summary of the training rows, the baseline for reason codes and drift."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.output_columns import format_probability_column
from rulewood.core.schema import Feature, Schema
from rulewood.stats.thresholds import assign_bins
from rulewood.utils.array_types import FloatArray, IntArray


@dataclass(frozen=True)
class MarginalDistribution:
    """The training distribution of one input, as weighted representative values.

    For a rule set, each value represents all those that no condition distinguishes from it, which is
    lossless. For other models, the values are evenly spaced quantiles. `fractions` and `missing_fraction` sum
    to 1.
    """

    values: tuple[float, ...]
    """Encoded as in a `FeatureBlock`."""
    fractions: tuple[float, ...]
    missing_fraction: float = 0.0


@dataclass(frozen=True)
class Histogram:
    """A coarse histogram of one column. `fractions` and `missing_fraction` sum to 1."""

    total_weight: float
    """The total weight of the summarized rows."""
    fractions: tuple[float, ...]
    """One per numeric bin in ascending order, or one per item of `categories` and one for all others."""
    missing_fraction: float = 0.0
    cuts: tuple[float, ...] = ()
    """The bin boundaries. A value equal to a cut is in the upper bin."""
    categories: tuple[str, ...] = ()
    """The most frequent categories, in descending order of frequency."""
    value_range: tuple[float, float] | None = None
    """The minimum and maximum value, excluding special codes."""
    is_integer: bool = False
    """Whether every value, excluding special codes, is an integer."""


@dataclass(frozen=True)
class BackgroundDistribution:
    """The training distributions of a model's features and output."""

    marginals: Mapping[str, MarginalDistribution]
    """One per model input, keyed by name."""
    histograms: Mapping[str, Histogram]
    """One per schema feature, keyed by name."""
    score_column: str
    """The result column that `score_histogram` describes: `value`, `prediction` or `p_LABEL`."""
    score_histogram: Histogram


def sample_systematically(fractions: FloatArray, sample_count: int) -> IntArray:
    """Draw `sample_count` ascending indexes in proportion to `fractions`, by systematic sampling."""
    cumulative_fractions = fractions.cumsum()
    indexes: IntArray = np.searchsorted(
        cumulative_fractions, (np.arange(sample_count) + 0.5) / sample_count * cumulative_fractions[-1]
    )
    return indexes


def assign_equivalence_classes(
    categories: Iterable[str], category_sets: Iterable[Iterable[str]]
) -> list[int]:
    """Return a class id per category. Categories that are in the same `category_sets` have the same id."""
    memberships = defaultdict(list)
    for set_index, category_set in enumerate(category_sets):
        for category in category_set:
            memberships[category].append(set_index)
    class_ids: dict[tuple[int, ...], int] = {}
    return [
        class_ids.setdefault(tuple(memberships.get(category, ())), len(class_ids)) for category in categories
    ]


def compute_bin_fractions(
    histogram: Histogram, feature: Feature, values: FloatArray, weights: FloatArray
) -> FloatArray:
    """Compute the distribution of new values over the bins of `histogram`.

    Args:
        histogram: Defines the bins.
        feature: The feature that encoded `values`.
        values: The encoded values, shaped (rows,).
        weights: The sample weights, shaped (rows,).

    Returns:
        The fraction of the weight in each bin, followed by the fraction that is missing.
    """
    bin_count = len(histogram.fractions)
    if feature.is_numeric:
        bin_indexes = assign_bins(histogram.cuts, values, bin_count)
    else:
        bins_by_category = {category: index for index, category in enumerate(histogram.categories)}
        bins_by_code = np.array(
            [
                *(bins_by_category.get(category, bin_count - 1) for category in feature.categories),
                bin_count - 1,
                bin_count,
            ]
        )
        bin_indexes = bins_by_code[np.fmin(values, len(bins_by_code) - 1).astype(np.intp)]
    fractions: FloatArray = np.bincount(bin_indexes, weights, bin_count + 1) / weights.sum()
    return fractions


def get_score_column(schema: Schema) -> str:
    """Return the name of the result column whose distribution is monitored for drift."""
    if (label := schema.favorable or infer_adverse_class(schema)) is not None:
        return format_probability_column(label)
    return {0: "value", 2: format_probability_column("".join(schema.labels[-1:]))}.get(
        len(schema.labels), "prediction"
    )
