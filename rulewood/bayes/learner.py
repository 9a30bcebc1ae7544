"""The naive Bayes learner: counts values by class, and bins numeric features or fits Gaussians to them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import msgspec
import numpy as np

from rulewood.bayes.predictor import NaiveBayes
from rulewood.bayes.settings import BayesSettings
from rulewood.core.dataset import Dataset, PartialSums
from rulewood.core.learner import Learner
from rulewood.errors import OptionError
from rulewood.options import NonNegativeFloat, option
from rulewood.stats.contingency import FINE_BIN_COUNT, CountTable, build_count_table, compute_supervised_cuts
from rulewood.stats.moments import compute_class_moments
from rulewood.utils.threads import map_in_threads

_CUT_SAMPLE_ROWS = 200_000
_MAX_CALIBRATION_VALUES = 50_000
_EVIDENCE_WEIGHTS = [0.8**power for power in range(25)]


@dataclass(frozen=True)
class BayesLearner(Learner):
    smoothing: NonNegativeFloat = option(
        1.0, "Pseudocount added to every count, so that a rare value excludes no class."
    )
    bins: Annotated[int, msgspec.Meta(ge=2, le=FINE_BIN_COUNT)] = option(
        16, "Maximum bins per numeric feature."
    )
    gaussian: bool = option(False, "Fit a Gaussian per class to each numeric feature instead of binning it.")
    variance_floor: Annotated[float, msgspec.Meta(ge=1e-12, le=1)] = option(
        BayesSettings.variance_floor,
        "Minimum variance of a Gaussian, as a fraction of its feature's variance.",
    )

    def __post_init__(self) -> None:
        if self.gaussian and self.bins != BayesLearner.bins:
            raise OptionError("`bins` does not apply with `gaussian=True`.")
        if not self.gaussian and self.variance_floor != BayesLearner.variance_floor:
            raise OptionError("`variance_floor` applies only with `gaussian=True`.")

    def fit(self, data: Dataset) -> NaiveBayes:
        sample, features = data.sample_rows(_CUT_SAMPLE_ROWS).collect_rows(), data.schema.features
        cost_ns = 25 * len(data) * len(features)
        cuts = map_in_threads(
            lambda index: () if self.gaussian else compute_supervised_cuts(sample, index, self.bins),
            range(len(features)),
            cost_ns=cost_ns,
        )
        class_counts, *counts = data.sum_over_partitions(partial(_count_partition, cuts))

        def build_table(index: int) -> CountTable:
            """Return the count table of feature `index`, with class moments if it is Gaussian."""
            table = CountTable(features[index].name, counts[index], cuts[index])
            is_gaussian = self.gaussian and features[index].is_numeric
            return replace(table, moments=compute_class_moments(data, index)) if is_gaussian else table

        tables = map_in_threads(build_table, range(len(features)), cost_ns=cost_ns * self.gaussian)
        settings = BayesSettings(self.smoothing, variance_floor=self.variance_floor)
        predictor = NaiveBayes(class_counts, tuple(tables), settings)
        return replace(
            predictor, settings=replace(settings, evidence_weight=_fit_evidence_weight(predictor, data))
        )


def _count_partition(cuts: list[tuple[float, ...]], data: Dataset) -> PartialSums:
    """Return the weight of each class in `data`, followed by each feature's counts."""
    class_counts = np.bincount(data.class_indexes, data.weights, len(data.schema.labels)).astype(np.float64)
    counts = map_in_threads(
        lambda index: build_count_table(data, index, cuts[index]).counts,
        range(len(cuts)),
        cost_ns=25 * len(data) * len(cuts),
    )
    return [class_counts, *counts]


def _fit_evidence_weight(predictor: NaiveBayes, data: Dataset) -> float:
    """Return the log-likelihood multiplier that minimizes log loss on a sample of `data`.

    Return 1 unless correlated features make the model so overconfident that it loses half of the achievable
    reduction in loss.
    """
    sample = data.sample_rows(max(_MAX_CALIBRATION_VALUES // len(predictor.class_counts), 2000))
    scorer = predictor.compile(data.schema)
    present = predictor.class_counts > 0
    log_priors = scorer.log_priors[present, None]
    block = sample.build_block([table.feature for table in predictor.informative_tables])
    log_likelihoods = scorer.compute_log_odds(block)[present] - log_priors
    target_indexes = (present.cumsum() - 1)[sample.class_indexes], np.arange(len(sample))

    def compute_log_loss(weight: float) -> float:
        """Return the mean log loss with the log-likelihoods multiplied by `weight`."""
        log_odds = log_priors + weight * log_likelihoods
        log_odds -= log_odds.max(axis=0)
        return float(
            np.average(
                np.log(np.exp(log_odds).sum(axis=0)) - log_odds[target_indexes], weights=sample.weights
            )
        )

    best_weight = min(_EVIDENCE_WEIGHTS, key=compute_log_loss)
    return (
        round(best_weight, 3)
        if compute_log_loss(1) > (compute_log_loss(best_weight) + compute_log_loss(0)) / 2 + 1e-9
        else 1.0
    )
