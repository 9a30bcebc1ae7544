"""Naive Bayes scoring in log space."""

import math
from collections.abc import Sequence

import numpy as np

from rulewood.bayes.kernels import add_gaussian_log_density, sum_log_likelihoods
from rulewood.bayes.settings import BayesSettings
from rulewood.core.predictor import Scorer
from rulewood.core.result import ScoringResult
from rulewood.core.schema import Feature, Schema
from rulewood.stats.contingency import CountTable, compute_bin_indexes
from rulewood.stats.moments import pool_moments
from rulewood.stats.softmax import apply_softmax
from rulewood.utils.array_types import FeatureBlock, FloatArray

_LOG_ZERO = -1e4
"""Substitute for log(0). It is finite, so that a row with zero likelihood in every class has a prediction."""


class BayesScorer(Scorer):
    """Maps each value to a bin, and sums the bins' log-likelihoods for every class.

    A bin includes its lower edge. A feature's first bin, whose edge is NaN, is for missing values. Each
    category has a bin, and a special code has a bin that is one float wide.
    """

    def __init__(
        self, class_counts: FloatArray, tables: Sequence[CountTable], settings: BayesSettings, schema: Schema
    ) -> None:
        super().__init__(schema.labels)
        edges, log_likelihoods = [np.empty(0)], [np.empty((0, len(self.labels)))]
        for table in tables:
            feature = schema[table.feature]
            edges.append(compute_bin_edges(feature, table))
            log_likelihoods.append(compute_bin_log_likelihoods(feature, table, edges[-1], settings.smoothing))
        self._edges = np.concatenate(edges)
        self._bin_offsets = np.cumsum([len(feature_edges) for feature_edges in edges])
        self._is_numeric = np.array([schema[table.feature].is_numeric for table in tables], np.bool_)
        # Only differences between classes matter, so the first class needs no sum.
        by_class = np.concatenate(log_likelihoods).T * settings.evidence_weight
        self._log_likelihoods = np.ascontiguousarray(by_class - by_class[0])
        with np.errstate(divide="ignore"):
            self.log_priors: FloatArray = np.log(class_counts / class_counts.sum())
        self._gaussians = [
            (input_index, np.array(schema[table.feature].special_codes, float), parameters)
            for input_index, table in enumerate(tables)
            if (parameters := compute_gaussian_parameters(table, settings.variance_floor)) is not None
        ]
        self._evidence_weight = float(settings.evidence_weight)
        self.row_cost_ns = (len(tables) + 8 * len(self._gaussians) + 10) * len(self.labels) / 4

    def compute_log_odds(self, block: FeatureBlock) -> FloatArray:
        """Return the unnormalized log probabilities of `block`, shaped (classes, rows)."""
        log_odds = sum_log_likelihoods(
            block, self._is_numeric, self._bin_offsets, self._edges, self._log_likelihoods, self.log_priors
        )
        for input_index, codes, parameters in self._gaussians:
            add_gaussian_log_density(block[input_index], codes, parameters, self._evidence_weight, log_odds)
        return log_odds

    def score(self, block: FeatureBlock) -> ScoringResult:
        probabilities = self.compute_log_odds(block)
        return ScoringResult(apply_softmax(probabilities), probabilities)


def compute_gaussian_parameters(table: CountTable, variance_floor: float) -> FloatArray | None:
    """Return the class means and standard deviations, shaped (2, classes), or None if there is no Gaussian.

    A class with no numeric values uses the moments of all rows.
    """
    if table.moments is None or not table.variance:
        return None
    overall = pool_moments(table.counts[0], table.moments)
    means, variances = np.where(table.counts[0] > 0, table.moments, overall[:, None])
    return np.array(
        [means, np.maximum(np.sqrt(variances), math.sqrt(variance_floor) * math.sqrt(overall[1]))]
    )


def compute_bin_edges(feature: Feature, table: CountTable) -> FloatArray:
    """Return the lower edge of each scorer bin of `feature`, starting with NaN for missing values."""
    if not feature.is_numeric:
        return np.append(np.nan, np.arange(feature.unseen_code + 1))
    codes = feature.special_codes
    edges = np.unique([-math.inf, *table.cuts, *codes, *(math.nextafter(code, math.inf) for code in codes)])
    return np.append(np.nan, edges)


def compute_bin_log_likelihoods(
    feature: Feature, table: CountTable, edges: FloatArray, smoothing: float
) -> FloatArray:
    """Return the smoothed log-likelihoods, shaped (edges, classes). A bin with no training rows gets 0."""
    has_rows = table.counts.any(axis=1)
    counts = table.counts[has_rows] + smoothing
    by_table_bin = np.zeros_like(table.counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        by_table_bin[has_rows] = np.fmax(np.log(counts / counts.sum(axis=0)), _LOG_ZERO)
    by_scorer_bin = by_table_bin[compute_bin_indexes(feature, table.cuts, edges)]
    if not feature.is_numeric:
        by_scorer_bin[-1] = 0  # An unseen category also gets 0.
    return by_scorer_bin
