"""Tests of the nearest-neighbor index against brute-force search."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from rulewood.core.schema import Feature, FeatureKind
from rulewood.mbr.learner import MbrLearner
from rulewood.mbr.settings import CombinationMethod, DifferenceMethod, VoteMethod
from tests.support.encoded import MIXED, build_dataset, generate_mixed_block


def sum_distance_terms(predictor, schema, query):
    """Sum the per-feature distance terms from `query` to each reference.

    Terms are added in the same order as in the scorer, so that rounding produces the same ties.
    """
    numeric_terms, category_terms, missing_terms, settings = [], [], [], predictor.settings

    def compute_term(deltas):
        difference = deltas * deltas if settings.difference == "squared" else abs(deltas)
        return difference * difference if settings.combination == "euclidean" else difference

    for scale, reference_values, value in zip(predictor.scales, predictor.values, query, strict=True):
        feature = schema[scale.feature]
        is_equal = (reference_values == value) | (np.isnan(reference_values) & np.isnan(value))
        if feature.kind is FeatureKind.CATEGORY:
            category_terms.append(scale.weight * ~is_equal)
            continue
        reference_missing = np.isnan(reference_values) | np.isin(reference_values, feature.special_codes)
        is_unseen = feature.kind is FeatureKind.ORDERED and not is_equal.any()
        query_missing = np.isnan(value) or value in feature.special_codes or is_unseen
        span = scale.high - scale.low if settings.difference == "normalised" else 1
        if span and (is_equal.any() or not query_missing):
            deltas = (scale.center if query_missing else value) - np.where(
                reference_missing, scale.center, reference_values
            )
            numeric_terms.append(scale.weight * compute_term(deltas / span))
        if reference_missing.any():
            cost = 0.25 if settings.difference == "normalised" else (scale.high - scale.low) / 4
            missing_terms.append(
                ((reference_missing | query_missing) & ~is_equal) * scale.weight * compute_term(cost)
            )
    return sum(numeric_terms + category_terms + missing_terms, np.zeros(len(predictor.targets)))


def compute_brute_force_votes(predictor, schema, query):
    distances, k = sum_distance_terms(predictor, schema, query), predictor.settings.k
    order = np.argsort(distances)
    candidate_radii = distances[order][predictor.weights[order].cumsum() >= k]
    radius = candidate_radii[0] if len(candidate_radii) else np.inf
    weights, tied = predictor.weights * (distances <= radius), distances == radius
    if radius > 0 and tied.any():
        weights[tied] *= (k - weights[~tied].sum()) / weights[tied].sum()
    if predictor.settings.vote == "distance":
        metric_distances = np.sqrt(distances) if predictor.settings.combination == "euclidean" else distances
        weights = (
            weights * (metric_distances == 0) if metric_distances.min() == 0 else weights / metric_distances
        )
    if not schema.labels:
        return np.average(predictor.targets, weights=weights)
    return np.bincount(predictor.targets.astype(int), weights, len(schema.labels)) / weights.sum()


def assert_matches_brute_force(dataset, queries, k, **options):
    predictor = MbrLearner(k, 0, **{"weighting": "equal"} | options).fit(dataset)
    result = predictor.compile(dataset.schema).score(np.ascontiguousarray(queries))
    actual = result.probabilities.T if dataset.schema.labels else result.value
    expected = [compute_brute_force_votes(predictor, dataset.schema, query) for query in queries.T]
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("difference", get_args(DifferenceMethod))
@pytest.mark.parametrize("combination", get_args(CombinationMethod))
@pytest.mark.parametrize("vote", get_args(VoteMethod))
@pytest.mark.parametrize("seed", range(4))
def test_every_distance_and_vote_method_matches_brute_force(difference, combination, vote, seed):
    rng = np.random.default_rng(seed)
    block = generate_mixed_block(rng, 1500, 0.1)
    dataset = build_dataset(block, rng.integers(3, size=1500), MIXED, rng.choice([0.25, 1, 3], 1500))
    if seed % 2:
        dataset = replace(
            dataset, schema=replace(dataset.schema, target=Feature("y")), table_target=rng.normal(size=1500)
        )
    queries = np.hstack([block[:, :10], generate_mixed_block(rng, 40, 0.15, include_unseen=True)])
    options = {"difference": difference, "combination": combination, "vote": vote}
    weight_options = {"weighting": "learned", "feature_weight": ("amount=40", "home=0.3")} if seed > 1 else {}
    assert_matches_brute_force(dataset, queries, [1, 4, 7, 60][seed], **options, **weight_options)


@pytest.mark.parametrize("vote", get_args(VoteMethod))
def test_leave_one_out_votes_match_removing_each_row(vote):
    rng = np.random.default_rng(0)
    dataset = build_dataset(rng.integers(9, size=(2, 150)), rng.integers(3, size=150))
    predictor = MbrLearner(1, 0, vote=vote, weighting="equal").fit(dataset)
    scorer = predictor.compile(dataset.schema)
    row_indexes, k_values = scorer.index.reference_indexes, [1, 3, 20]
    votes_by_k, _ = scorer.compute_votes(
        predictor.values.take(row_indexes, axis=1),
        scorer.build_vote_parameters(k_values, np.arange(len(row_indexes))),
    )
    for k, votes in zip(k_values, votes_by_k[:, :-1], strict=True):
        for row, fractions in zip(row_indexes, (votes / votes.sum(axis=0)).T, strict=True):
            remaining_arrays = {
                name: np.delete(getattr(predictor, name), row, -1)
                for name in ("values", "targets", "weights")
            }
            reduced_predictor = replace(
                predictor, settings=replace(predictor.settings, k=k), **remaining_arrays
            )
            assert fractions == pytest.approx(
                compute_brute_force_votes(reduced_predictor, dataset.schema, predictor.values[:, row])
            )


@pytest.mark.parametrize("seed", range(40))
def test_mixed_features_with_ties_and_weights_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([1, 4, 127, 129, 700, 4000])
    weights = rng.choice([0.25, 1, 3], row_count) if seed % 2 else None
    block = generate_mixed_block(rng, row_count, rng.choice([0, 0.15]))
    dataset = build_dataset(block, rng.integers(3, size=row_count), MIXED, weights, labels=3)
    queries = np.hstack([block[:, :20], generate_mixed_block(rng, 70, 0.15, include_unseen=True)])
    assert_matches_brute_force(dataset, queries, int(rng.choice([1, 3, 5, 200])))


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape) ** 3,
    "finer than float32": lambda rng, shape: rng.integers(3, size=shape[1]) + 2e-7 * rng.random(shape),
    "far from zero": lambda rng, shape: 1e15 + rng.integers(50, size=shape),
    "tiny": lambda rng, shape: rng.random(shape) * 10.0 ** -rng.integers(15, 40, shape[1]),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("feature_count", "row_count"), [(1, 2000), (3, 17_000), (20, 2000)])
@pytest.mark.parametrize("options", [{}, {"combination": "sum"}, {"difference": "squared"}])
def test_float32_filter_never_drops_a_neighbor(distribution, feature_count, row_count, options):
    rng = np.random.default_rng(feature_count)
    block = DISTRIBUTIONS[distribution](rng, (feature_count, row_count + 70))
    assert_matches_brute_force(
        build_dataset(block[:, :row_count], rng.integers(5, size=row_count)),
        block[:, row_count:],
        k=5,
        **options,
    )


def test_results_are_bit_identical_for_any_reference_order_and_batch_size():
    rng = np.random.default_rng(0)
    dataset = build_dataset(
        generate_mixed_block(rng, 3000, 0.1),
        rng.integers(3, size=3000),
        MIXED,
        rng.random(3000) + 0.1,
    )
    queries = generate_mixed_block(rng, 150, 0.1, include_unseen=True)
    expected = (
        MbrLearner(5, 1, vote="distance").fit(dataset).compile(dataset.schema).score(queries).probabilities
    )
    shuffled_scorer = (
        MbrLearner(5, 1, vote="distance")
        .fit(dataset.take_rows(rng.permutation(3000)))
        .compile(dataset.schema)
    )
    single_row_results = [shuffled_scorer.score(queries[:, [row]].copy()).probabilities for row in range(150)]
    np.testing.assert_array_equal(np.hstack(single_row_results), expected)
