"""Builds a model's background distribution from its training rows, and updates it with new rows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rulewood.core.block_scoring import score_in_blocks
from rulewood.core.dataset import Dataset
from rulewood.core.output_columns import parse_probability_column
from rulewood.core.predictor import Predictor
from rulewood.core.result import ScoringResult
from rulewood.core.schema import Feature
from rulewood.evaluation.cutoffs import build_cut_off_table
from rulewood.evaluation.outcomes import LabeledPredictions
from rulewood.explain.background import (
    BackgroundDistribution,
    Histogram,
    MarginalDistribution,
    assign_equivalence_classes,
    compute_bin_fractions,
    get_score_column,
    sample_systematically,
)
from rulewood.rules.atoms import FeatureAtoms
from rulewood.rules.conditions import CategorySet, Condition
from rulewood.rules.ruleset import get_rule_set
from rulewood.stats.thresholds import compute_quantile_cuts
from rulewood.utils.array_types import FloatArray, IntArray

BACKGROUND_SAMPLE_ROWS = 20_000
_SCORING_BUDGET_NS, _MIN_SCORED_ROWS = 1e8, 2000
_HISTOGRAM_BIN_COUNT, _MAX_HISTOGRAM_CATEGORIES, _QUANTILE_COUNT = 10, 20, 64


class ScoredSample(NamedTuple):
    """A sample of training rows with the model's predictions for them."""

    dataset: Dataset
    result: ScoringResult

    @classmethod
    def from_predictor(cls, predictor: Predictor, data: Dataset) -> "ScoredSample":
        """Score a sample of `data`, sized to take about `_SCORING_BUDGET_NS` within fixed row limits."""
        scorer, inputs = predictor.compile(data.schema), predictor.get_input_features(data.schema)
        sample = data.sample_rows(
            min(max(int(_SCORING_BUDGET_NS / scorer.row_cost_ns), _MIN_SCORED_ROWS), BACKGROUND_SAMPLE_ROWS)
        )
        columns = list(sample.build_block([feature.name for feature in inputs]))
        return cls(sample, score_in_blocks(scorer, inputs, columns, len(sample)))

    def compute_cut_offs(self) -> list[dict[str, float]]:
        """Return the cut-off table of the sample."""
        return build_cut_off_table(
            LabeledPredictions.from_result(self.result, self.dataset), self.dataset.schema
        )


def build_background(
    predictor: Predictor, data: Dataset, scored_sample: ScoredSample, sample: Dataset | None = None
) -> BackgroundDistribution:
    """Compute the feature marginals, feature histograms and score histogram of the training rows.

    Args:
        predictor: The fitted predictor. Only the features that it uses get a marginal.
        data: The training rows.
        scored_sample: The predictions for the score histogram.
        sample: The result of `data.sample_rows(BACKGROUND_SAMPLE_ROWS)`, if already drawn.

    Returns:
        The background distribution, with weights scaled to the total of `data`.
    """
    sample, conditions = sample or data.sample_rows(BACKGROUND_SAMPLE_ROWS), defaultdict(set)
    for rule in rule_set.rules if (rule_set := get_rule_set(predictor)) else ():
        for condition in rule.conditions:
            conditions[condition.feature].add(condition)
    weights, marginals, histograms = _scale_sample_weights(sample, data), {}, {}
    input_names = predictor.feature_names
    for index, feature in enumerate(data.schema.features):
        values = sample.get_column(index)
        if sample.weights is None:  # Binning is several times faster on sorted values.
            values = np.sort(values)
        histograms[feature.name] = _build_histogram(feature, values, weights)
        if feature.name in conditions:
            marginals[feature.name] = _build_atom_marginal(
                feature, list(conditions[feature.name]), values, weights
            )
        elif feature.name in input_names:
            marginals[feature.name] = _build_quantile_marginal(values, weights)
    score_column = get_score_column(data.schema)
    return BackgroundDistribution(
        marginals,
        histograms,
        score_column,
        _build_histogram(*_extract_scores(scored_sample, data, score_column)),
    )


def update_background(
    old: BackgroundDistribution,
    predictor: Predictor,
    new_data: Dataset,
    scored_sample: ScoredSample,
    code_maps: Mapping[str, IntArray],
) -> BackgroundDistribution:
    """Add `new_data` to the background `old`, keeping its histogram bins. Old rows are not rescored.

    `code_maps` translates old category codes to new ones, keyed by feature name.
    """
    sample, marginals, histograms = new_data.sample_rows(BACKGROUND_SAMPLE_ROWS), {}, dict(old.histograms)
    weights, input_names = _scale_sample_weights(sample, new_data), predictor.feature_names
    for index, feature in enumerate(new_data.schema.features):
        name, values = feature.name, sample.get_column(index)
        histograms[name] = _update_histogram(old.histograms[name], feature, values, weights)
        if name in input_names:
            old_marginal = old.marginals.get(name, MarginalDistribution((), ()))
            old_values = (
                code_maps[name][list(map(int, old_marginal.values))]
                if name in code_maps
                else old_marginal.values
            )
            old_weights = (
                np.array([*old_marginal.fractions, old_marginal.missing_fraction])
                * old.histograms[name].total_weight
            )
            marginals[name] = _build_quantile_marginal(
                np.concatenate([old_values, [np.nan], values]), np.concatenate([old_weights, weights])
            )
    score_histogram = _update_histogram(
        old.score_histogram, *_extract_scores(scored_sample, new_data, old.score_column)
    )
    return BackgroundDistribution(marginals, histograms, old.score_column, score_histogram)


def _scale_sample_weights(sample: Dataset, dataset: Dataset) -> FloatArray:
    """Return the weights of `sample`, scaled to sum to the total weight of `dataset`."""
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights
    scaled_weights: FloatArray = weights * (
        (len(dataset) if dataset.weights is None else dataset.weights.sum()) / weights.sum()
    )
    return scaled_weights


def _extract_scores(
    scored_sample: ScoredSample, dataset: Dataset, score_column: str
) -> tuple[Feature, FloatArray, FloatArray]:
    """Return the feature, values and scaled weights of `score_column`, as arguments for a histogram."""
    schema, (sample, result) = dataset.schema, scored_sample
    if score_column == "prediction":
        return (
            schema.target,
            np.asarray(result.prediction, np.float64),
            _scale_sample_weights(sample, dataset),
        )
    probabilities = result.probabilities
    scores = (
        result.value
        if probabilities is None
        else probabilities[schema.labels.index(parse_probability_column(score_column))]
    )
    return Feature(score_column), np.asarray(scores), _scale_sample_weights(sample, dataset)


def _build_histogram(feature: Feature, values: FloatArray, weights: FloatArray) -> Histogram:
    """Build a histogram of quantile bins, with one bin per special code, or of the top categories."""
    if feature.is_numeric:
        is_ordinary = ~np.isin(values, feature.special_codes)
        has_equal_weights = weights.min() == weights.max()
        cuts = compute_quantile_cuts(
            values[is_ordinary], None if has_equal_weights else weights[is_ordinary], _HISTOGRAM_BIN_COUNT
        ).tolist()
        cuts += (edge for code in feature.special_codes for edge in (code, math.nextafter(code, math.inf)))
        cuts = sorted(set(filter(math.isfinite, cuts)))
        empty = Histogram(0, (0,) * (len(cuts) + 1), cuts=tuple(cuts), is_integer=True)
    else:
        is_seen = values < feature.unseen_code
        totals = np.bincount(values[is_seen].astype(np.intp), weights[is_seen])
        most_frequent = np.argsort(-totals, kind="stable")[:_MAX_HISTOGRAM_CATEGORIES]
        names = tuple(feature.categories[code] for code in most_frequent if totals[code])
        empty = Histogram(0, (0,) * (len(names) + 1), categories=names)
    return _update_histogram(empty, feature, values, weights)


def _update_histogram(old: Histogram, feature: Feature, values: FloatArray, weights: FloatArray) -> Histogram:
    """Return the histogram `old` with the weighted `values` added to its bins and range."""
    total_weight = old.total_weight + float(weights.sum())
    old_fraction = old.total_weight / total_weight
    fractions = np.array([*old.fractions, old.missing_fraction]) * old_fraction + compute_bin_fractions(
        old, feature, values, weights
    ) * (1 - old_fraction)
    updated = replace(
        old,
        total_weight=total_weight,
        fractions=tuple(fractions[:-1].tolist()),
        missing_fraction=float(fractions[-1]),
    )
    ordinary_values = values[np.isfinite(values) & ~np.isin(values, feature.special_codes)]
    if not feature.is_numeric or not len(ordinary_values):
        return updated
    bounds = [float(ordinary_values.min()), float(ordinary_values.max()), *(old.value_range or ())]
    return replace(
        updated,
        value_range=(min(bounds), max(bounds)),
        is_integer=old.is_integer and bool((ordinary_values == ordinary_values.round()).all()),
    )


def _build_atom_marginal(
    feature: Feature, conditions: Sequence[Condition], values: FloatArray, weights: FloatArray
) -> MarginalDistribution:
    """Build a marginal with one value, the minimum, for each atom that `conditions` distinguish."""
    is_present = ~np.isnan(values)
    present_values = values[is_present]
    if feature.is_numeric:
        atoms = np.searchsorted(FeatureAtoms(feature, conditions).cuts, present_values, "right")
    else:
        class_ids = assign_equivalence_classes(
            feature.categories,
            [condition.values for condition in conditions if isinstance(condition, CategorySet)],
        )
        atoms = np.array([*class_ids, len(class_ids)])[present_values.astype(np.intp)]
    fractions = np.bincount(atoms, weights[is_present]) / weights.sum()
    min_values = np.full(len(fractions), np.inf)
    np.minimum.at(min_values, atoms, present_values)
    missing_fraction = float(weights[~is_present].sum() / weights.sum())
    return MarginalDistribution(
        tuple(min_values[fractions > 0].tolist()), tuple(fractions[fractions > 0].tolist()), missing_fraction
    )


def _build_quantile_marginal(values: FloatArray, weights: FloatArray) -> MarginalDistribution:
    """Build a marginal of the distinct values, downsampled to at most `_QUANTILE_COUNT` quantiles."""
    is_present = ~np.isnan(values)
    missing_fraction = float(weights[~is_present].sum() / weights.sum())
    distinct_values, indexes = np.unique(values[is_present], return_inverse=True)
    fractions = np.bincount(indexes, weights[is_present]) / weights.sum()
    if len(distinct_values) > _QUANTILE_COUNT:
        sampled_indexes, counts = np.unique(
            sample_systematically(fractions, _QUANTILE_COUNT), return_counts=True
        )
        distinct_values, fractions = (
            distinct_values[sampled_indexes],
            counts * (1 - missing_fraction) / _QUANTILE_COUNT,
        )
    return MarginalDistribution(tuple(distinct_values.tolist()), tuple(fractions.tolist()), missing_fraction)
