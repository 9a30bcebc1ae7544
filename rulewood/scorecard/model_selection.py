"""Chooses a scorecard's size and L2 penalty by cross-validation."""

import math
from dataclasses import replace

import numpy as np

from rulewood import progress
from rulewood.core.dataset import Dataset
from rulewood.scorecard.logistic import Coefficients, LogisticProblem
from rulewood.scorecard.search import COARSE_TOLERANCE, TermSearch
from rulewood.scorecard.teacher import predict_soft_labels
from rulewood.trees.size_selection import MAX_FOLD_COUNT, MIN_ROWS_FOR_VALIDATION, build_validation_folds
from rulewood.utils import bitsets as bits

_MAX_DISTILLATION_ROWS = 20_000
_MAX_SEARCH_ROWS, _SAMPLE_SEED = 100_000, 7
_TARGET_VALIDATION_ROWS = 4_000
_L2_PENALTIES = (0.1, 1.0, 4.0, 16.0)
_SEARCH_L2_PENALTY = 1.0
_CONDITION_PENALTY = 3.0
_DISTILLED_CONDITION_PENALTY = 0.1
_UNVALIDATED_CONDITION_PENALTY = 0.5
_LABEL_WEIGHT = 0.1
"""The weight of a row's true label in its soft label. The rest is the teacher's probability."""
_TOLERANCE = 0.002
_FINAL_ROUND_COUNT = 4


def fit_coefficients(
    full_problem: LogisticProblem, data: Dataset, max_rules: int, min_support: float
) -> Coefficients:
    """Select up to `max_rules` terms and fit their coefficients.

    `data` has the same rows as `full_problem`, and determines the folds. Each term must match at least the
    fraction `min_support` of the weight.
    """
    adverse_weight = float((full_problem.weights * full_problem.targets).sum())
    coefficients: Coefficients = {
        (): math.log((adverse_weight + 0.5) / (float(full_problem.weights.sum()) - adverse_weight + 0.5))
    }
    if not full_problem.feature_bins:
        return coefficients
    problem, row_count = full_problem, len(data)
    if row_count > _MAX_SEARCH_ROWS:
        sample_mask = data.hash_rows(_SAMPLE_SEED) < _MAX_SEARCH_ROWS / row_count
        problem, data = full_problem.take_rows(sample_mask), data.take_rows(sample_mask)
    folds = build_validation_folds(data, MAX_FOLD_COUNT)
    if row_count < MIN_ROWS_FOR_VALIDATION or not all(fold.any() for fold in folds):
        problem, l2_penalty, condition_penalty, size = (
            full_problem,
            _SEARCH_L2_PENALTY,
            _UNVALIDATED_CONDITION_PENALTY,
            max_rules,
        )
        coefficients = _build_model_path(
            TermSearch(problem, min_support, l2_penalty, condition_penalty), coefficients, max_rules
        )[-1]
    else:
        fold_problems, condition_penalty = (
            [problem] * math.ceil(MAX_FOLD_COUNT * _TARGET_VALIDATION_ROWS / len(data)),
            _CONDITION_PENALTY,
        )
        validation_problems = [problem.take_rows(fold) for fold in folds[: len(fold_problems)]]
        if row_count <= _MAX_DISTILLATION_ROWS:
            soft_labels = _LABEL_WEIGHT * problem.targets + (1 - _LABEL_WEIGHT) * predict_soft_labels(
                problem, folds, coefficients[()]
            )
            fold_problems, condition_penalty = (
                [replace(problem, targets=targets) for targets in soft_labels],
                _DISTILLED_CONDITION_PENALTY,
            )
            problem = full_problem = replace(problem, targets=soft_labels.mean(axis=0))
        searches = [
            TermSearch(fold_problem.take_rows(~fold), min_support, _SEARCH_L2_PENALTY, condition_penalty)
            for fold_problem, fold, _ in zip(fold_problems, folds, validation_problems, strict=False)
        ]
        coefficients, size, l2_penalty = _cross_validate(
            searches, validation_problems, coefficients, max_rules
        )
    search = TermSearch(problem, min_support, l2_penalty, condition_penalty)
    coefficients = _filter_by_support(coefficients, problem, min_support)
    for _ in range(_FINAL_ROUND_COUNT):
        coefficients = search.run_round(coefficients, size)
    return full_problem.refit_coefficients(
        _filter_by_support(coefficients, full_problem, min_support), l2_penalty, 1e-2
    )


def _cross_validate(
    searches: list[TermSearch],
    validation_problems: list[LogisticProblem],
    intercept_only: Coefficients,
    max_terms: int,
) -> tuple[Coefficients, int, float]:
    """Return initial coefficients, the smallest size with nearly the best loss, and its best L2 penalty."""
    paths = []
    with progress.track_task("Choosing rules", len(searches)) as advance:
        for search in searches:
            paths.append(_build_model_path(search, intercept_only, max_terms))
            advance(1)
    stages = [[path[min(stage, len(path) - 1)] for path in paths] for stage in range(max(map(len, paths)))]
    losses = np.array(
        [sum(map(LogisticProblem.compute_loss, validation_problems, models)) for models in stages]
    )
    models = stages[int(np.argmax(losses <= losses.min() + _TOLERANCE * (losses[0] - losses.min())))]

    def compute_validation_loss(l2_penalty: float) -> float:
        """Return the total validation loss of the fold models, refitted with `l2_penalty`."""
        refitted = (
            fold_search.problem.refit_coefficients(coefficients, l2_penalty, COARSE_TOLERANCE)
            for fold_search, coefficients in zip(searches, models, strict=False)
        )
        return sum(map(LogisticProblem.compute_loss, validation_problems, refitted))

    return models[0], max(map(len, models)), min(_L2_PENALTIES, key=compute_validation_loss)


def _build_model_path(search: TermSearch, intercept_only: Coefficients, max_terms: int) -> list[Coefficients]:
    """Return models of increasing size, until `max_terms` or until no term's gain exceeds its penalty."""
    models, size = [intercept_only], 1
    while size < max_terms and size <= 2 * len(models[-1]) + 4:
        size = min(size + 1 + min(size // 2, max(size // 4, 5)), max_terms)
        models.append(search.run_round(models[-1], size))
    return models


def _filter_by_support(
    coefficients: Coefficients, problem: LogisticProblem, min_support: float
) -> Coefficients:
    """Drop the terms that match less than the fraction `min_support` of the weight."""
    support = bits.sum_by_bitset(problem.build_row_bitsets(list(coefficients)), problem.weights)
    return {
        term: coefficients[term]
        for term, term_support in zip(coefficients, support, strict=True)
        if term_support >= min_support * support[0]
    }
