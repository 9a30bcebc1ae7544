"""Feature contributions for naive Bayes: each feature's log-odds term minus its training mean."""

from collections.abc import Sequence

import numpy as np

from rulewood.bayes.kernels import add_gaussian_log_density
from rulewood.bayes.scorer import BayesScorer
from rulewood.bayes.settings import BayesSettings
from rulewood.core.explainer import ROUNDING_TOLERANCE
from rulewood.core.schema import Schema
from rulewood.stats.contingency import CountTable, compute_bin_indexes
from rulewood.stats.moments import pool_moments
from rulewood.utils.array_types import BoolArray, FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import kernel


class LogOddsExplainer(BayesScorer):
    """Explains the log odds between a row's most probable classes inside and outside `class_indexes`.

    The count tables are the training marginals, so the means are exact.
    """

    tolerance = ROUNDING_TOLERANCE

    def __init__(
        self,
        class_counts: FloatArray,
        tables: Sequence[CountTable],
        settings: BayesSettings,
        schema: Schema,
        class_indexes: Sequence[int],
    ) -> None:
        super().__init__(class_counts, tables, settings, schema)
        self._class_mask = np.isin(np.arange(len(self.labels)), class_indexes)
        self._means = np.empty((len(tables), len(self.labels)))
        for input_index, table in enumerate(tables):
            feature, start = schema[table.feature], self._bin_offsets[input_index]
            # Use the first scorer bin of each table bin: that of missing values, not of unseen categories.
            edges = self._edges[start : self._bin_offsets[input_index + 1]]
            table_bins, first_bins = np.unique(
                compute_bin_indexes(feature, table.cuts, edges), return_index=True
            )
            self._means[input_index] = self._log_likelihoods[:, start + first_bins] @ table.counts[
                table_bins
            ].sum(axis=1)
            self._means[input_index] /= table.counts.sum()
        for input_index, _, (class_means, deviations) in self._gaussians:
            counts, moments = tables[input_index].counts, tables[input_index].moments
            assert moments is not None
            mean, variance = pool_moments(counts[0], moments)
            squares = variance / deviations**2 + ((mean - class_means) / deviations) ** 2
            weight = self._evidence_weight * counts[0].sum() / counts.sum()
            self._means[input_index] -= weight * (np.log(deviations) + squares / 2)
        self.values_per_row = (len(tables) + 1) * (len(self.labels) + 2)

    def compute_contributions(self, block: FeatureBlock) -> FloatArray:
        terms = _look_up_terms(block, self._bin_offsets, self._edges, self._log_likelihoods)
        for input_index, codes, parameters in self._gaussians:
            add_gaussian_log_density(
                block[input_index], codes, parameters, self._evidence_weight, terms[input_index]
            )
        return _compute_class_contrasts(terms, self._means, self.log_priors, self._class_mask)


@kernel
def _look_up_terms(
    block: FeatureBlock, bin_offsets: IntArray, edges: FloatArray, log_likelihoods: FloatArray
) -> FloatArray:
    """Return each value's log-likelihood, shaped (features, classes, rows), by binary search of `edges`."""
    terms = np.empty((len(block), len(log_likelihoods), block.shape[1]))
    for feature in range(len(block)):
        for row in range(block.shape[1]):
            low, high = bin_offsets[feature], bin_offsets[feature + 1]
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if block[feature, row] >= edges[middle] else (low, middle)
            for class_index in range(len(log_likelihoods)):
                terms[feature, class_index, row] = log_likelihoods[class_index, low]
    return terms


@kernel
def _compute_class_contrasts(
    terms: FloatArray, means: FloatArray, log_priors: FloatArray, class_mask: BoolArray
) -> FloatArray:
    """Return the centered difference in `terms` between two classes, shaped (features, rows).

    The classes are each row's most probable inside and outside `class_mask`. `terms` is shaped (features,
    classes, rows) and `means` (features, classes).
    """
    feature_count, class_count, row_count = terms.shape
    contributions = np.empty((feature_count, row_count))
    for row in range(row_count):
        best_class, best_log_odds, other_class, other_log_odds = 0, -np.inf, 0, -np.inf
        for class_index in range(class_count):
            log_odds = log_priors[class_index]
            for feature in range(feature_count):
                log_odds += terms[feature, class_index, row]
            if class_mask[class_index] and log_odds >= best_log_odds:
                best_class, best_log_odds = class_index, log_odds
            elif not class_mask[class_index] and log_odds >= other_log_odds:
                other_class, other_log_odds = class_index, log_odds
        for feature in range(feature_count):
            difference = terms[feature, best_class, row] - terms[feature, other_class, row]
            contributions[feature, row] = difference - (
                means[feature, best_class] - means[feature, other_class]
            )
    return contributions
