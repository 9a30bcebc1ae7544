"""Univariate feature scores: information gain, gain ratio and information value."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rulewood.core.dataset import Dataset
from rulewood.core.schema import FeatureKind
from rulewood.stats.contingency import (
    build_count_table,
    compute_equal_frequency_cuts,
    compute_supervised_cuts,
)
from rulewood.stats.thresholds import compute_quantile_cuts
from rulewood.utils.array_types import FloatArray

RELEVANCE_SAMPLE_ROWS = 200_000
_FEATURE_BINS, _TARGET_BINS = 10, 5


@dataclass(frozen=True)
class FeatureRelevance:
    """One feature's scores. Gains are in bits, with numbers binned by decile and a bin for missing values."""

    gain: float
    gain_ratio: float
    bias_corrected_gain: float
    """`gain` minus the expected gain of an independent feature with the same number of bins."""
    information_value: float | None
    """None unless the target has exactly two classes and both occur."""


def compute_relevance(data: Dataset, index: int) -> FeatureRelevance:
    """Score feature `index` against the target, on a sample of about `RELEVANCE_SAMPLE_ROWS` rows at most."""
    data = _discretize_target(data.sample_rows(RELEVANCE_SAMPLE_ROWS))
    counts = build_count_table(data, index, compute_equal_frequency_cuts(data, index, _FEATURE_BINS)).counts
    counts = counts[counts.any(axis=1)]
    bin_totals, class_totals = counts.sum(axis=1), counts.sum(axis=0)
    gain = max(compute_entropy(bin_totals) + compute_entropy(class_totals) - compute_entropy(counts), 0)
    bias = (len(counts) - 1) * (np.count_nonzero(class_totals) - 1) / (2 * len(data) * np.log(2))
    information_value = None
    if len(class_totals) == 2 and class_totals.all():
        # Replace zero counts with 0.5, because their weight of evidence would be infinite.
        first, second = (np.where(counts > 0, counts, 0.5) / class_totals).T
        information_value = float((first - second) @ np.log(first / second))
    return FeatureRelevance(
        gain, gain / compute_entropy(bin_totals) if gain else 0, float(gain - bias), information_value
    )


def compute_entropy_cuts(data: Dataset, index: int, max_bins: int) -> tuple[float, ...]:
    """Return minimum description length cuts for feature `index`, from a sample, for any target type."""
    return compute_supervised_cuts(
        _discretize_target(data.sample_rows(RELEVANCE_SAMPLE_ROWS)), index, max_bins
    )


def compute_entropy(counts: Any) -> float:
    """Return the Shannon entropy, in bits, of the distribution proportional to `counts`."""
    proportions: FloatArray = counts[counts > 0] / counts.sum()
    return float(-proportions @ np.log2(proportions))


def _discretize_target(data: Dataset) -> Dataset:
    """Return `data` with a numeric target binned by quintile. A categorical target is unchanged."""
    if data.schema.labels:
        return data
    cuts = compute_quantile_cuts(data.target, data.weights, _TARGET_BINS)
    target = replace(
        data.schema.target, kind=FeatureKind.ORDERED, categories=tuple(map(str, range(len(cuts) + 1)))
    )
    class_indexes = np.searchsorted(cuts, data.table_target, "right")
    return replace(data, schema=replace(data.schema, target=target), table_target=class_indexes)
