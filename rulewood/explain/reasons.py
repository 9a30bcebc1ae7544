"""Reason codes: the features with the largest adverse contributions, in rank order."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from rulewood.core.explainer import Explainer
from rulewood.core.output_columns import MAX_REASONS
from rulewood.core.predictor import Predictor, Scorer
from rulewood.core.result import Answer, Reason, ScoringResult
from rulewood.core.schema import Feature, Schema
from rulewood.errors import ModelError
from rulewood.explain.background import BackgroundDistribution
from rulewood.explain.baselines import BaselineFinder
from rulewood.explain.objective import AdverseObjective
from rulewood.explain.reason_table import ReasonTable, find_reason_index
from rulewood.explain.shapley import (
    PERMUTATION_COUNT,
    ExactShapleyExplainer,
    SampledShapleyExplainer,
    warm_up_sampling,
)
from rulewood.policy.definition import Policy
from rulewood.rules.analysis.disjoint_rules import build_disjoint_rule_set
from rulewood.rules.ruleset import RuleSet, get_rule_set
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import kernel

_MAX_VALUES_PER_BATCH = 250_000
# Logged reason codes are replayed, so a change to this limit needs a new stored setting.
_MAX_DISJOINT_RULES = 1000
# The columns of an outcome's plan: the adverse direction, or 0 to compute no contributions; the context in
# the reason table; the reason index if there is no other reason, or -1; and the input indexes of the fields
# of a policy rule or fallback, padded with -1.
_SIGN, _CONTEXT, _DEFAULT_REASON, _FIELDS = range(4)


def create_explainer(
    predictor: Predictor,
    schema: Schema,
    scorer: Scorer,
    additive_rule_set: RuleSet | None,
    background: BackgroundDistribution | None,
    objective: AdverseObjective,
) -> Explainer:
    """Create the predictor's closed-form explainer if it has one, and otherwise a Shapley explainer.

    Args:
        predictor: The predictor to explain.
        schema: The model's schema.
        scorer: The compiled `predictor`, without a policy.
        additive_rule_set: The result of `find_additive_rule_set`.
        background: The training distribution, which Shapley values are relative to.
        objective: The output to explain.

    Raises:
        ModelError: If Shapley values are needed and `background` is None.
    """
    if predictor.has_explainer:
        return predictor.create_explainer(schema, objective.class_indexes)
    if background is None:
        raise ModelError("This model has no record of its training rows to measure reasons against.")
    inputs = predictor.get_input_features(schema)
    marginals = [background.marginals[feature.name] for feature in inputs]
    if additive_rule_set:
        return ExactShapleyExplainer(additive_rule_set, schema, inputs, marginals, objective)
    return SampledShapleyExplainer.from_marginals(scorer, marginals, objective)


def find_additive_rule_set(predictor: Predictor, schema: Schema, policy: Policy | None) -> RuleSet | None:
    """Find a `unique` or `sum` rule set that is equivalent to `predictor`, for exact Shapley values.

    Args:
        predictor: The predictor to explain.
        schema: The model's schema.
        policy: The model's policy. A `first` rule set is converted only if it has specific reasons, because
            other stored versions must replay their sampled reasons.

    Returns:
        The rule set, or None if there is none.
    """
    rule_set = get_rule_set(predictor)
    if rule_set is None or rule_set.is_additive:
        return rule_set
    if policy and policy.has_specific_reasons:
        return build_disjoint_rule_set(rule_set, schema, _MAX_DISJOINT_RULES)
    return None


class ReasonCodeScorer(Scorer):
    """Adds reasons to the results of `inner`: to all if `explain_all`, or else to adverse ones.

    A row's outcome is its policy decision, or its prediction if there is no policy. The outcome determines
    whether contributions are computed and with which sign. An adverse policy rule or fallback names its
    fields instead. `table` converts each input and its value to a code and text.

    With `baseline_finder`, every adverse decision has a reason. A row with no adverse contribution is
    explained against the approved rows nearest the cut-off, and failing that gets `POLICY_REASON`. Without
    it, adverse results are explained by default only if `is_exact`.
    """

    def __init__(
        self,
        inner: Scorer,
        input_features: Sequence[Feature],
        policy: Policy | None,
        objective: AdverseObjective,
        table: ReasonTable,
        get_explainer: Callable[[], Explainer],
        baseline_finder: BaselineFinder | None,
        *,
        is_exact: bool,
        explain_all: bool,
    ) -> None:
        super().__init__(inner.labels)
        self._inner, self._get_explainer, self._baseline_finder = inner, get_explainer, baseline_finder
        self._table, self._input_count = table, len(input_features)
        self._predictor_input_count = len(input_features) - (len(policy.fields) if policy else 0)
        self._explains_adverse = is_exact or baseline_finder is not None
        is_sampled = not is_exact and (explain_all or self._explains_adverse)
        self.row_cost_ns = (
            inner.row_cost_ns * (PERMUTATION_COUNT * self._predictor_input_count if is_sampled else 1) + 1000
        )
        self.policy_decisions = inner.policy_decisions
        if policy:
            signs = [0] * len(policy.rules) + list(objective.band_signs)
            signs += [0] * (len(self.policy_decisions) - len(signs))
            outcomes = [
                (decision.decided_by, decision.is_adverse, decision.field_names[:MAX_REASONS])
                for decision in self.policy_decisions
            ]
        else:
            signs = [1] * len(self.labels)
            outcomes = [
                (label, outcome_index in objective.class_indexes, ())
                for outcome_index, label in enumerate(self.labels)
            ]
        self._outcome_indexes = {key: outcome_index for outcome_index, (key, _, _) in enumerate(outcomes)}
        input_indexes = {feature.name: input_index for input_index, feature in enumerate(input_features)}
        self._plans = np.full((len(outcomes), _FIELDS + MAX_REASONS), -1, np.int64)
        self._plans[:, _CONTEXT] = table.outcome_contexts
        for plan, sign, (_, is_adverse, field_names) in zip(self._plans, signs, outcomes, strict=True):
            plan[_SIGN] = sign * (explain_all or (self._explains_adverse and is_adverse))
            plan[_DEFAULT_REASON] = table.policy_reason_index if is_adverse and baseline_finder else -1
            if is_adverse:
                plan[_FIELDS : _FIELDS + len(field_names)] = [input_indexes[name] for name in field_names]
        self._has_reasons = (self._plans[:, _SIGN] != 0) | (self._plans[:, _DEFAULT_REASON:] >= 0).any(axis=1)
        self._single_row_plans = {
            key: (self._plans[index : index + 1], bool(self._plans[index, _SIGN]))
            for key, index in self._outcome_indexes.items()
            if self._has_reasons[index]
        }

    @cached_property
    def _explainer(self) -> Explainer:
        """The explainer, which is created on first use."""
        return self._get_explainer()

    def warm_up(self) -> None:
        block = np.full((self._input_count, 1), np.nan)
        self._rank_fields(block, self._plans[:1])
        if self._baseline_finder or not self._explains_adverse:
            warm_up_sampling()
        if self._explains_adverse:
            self._rank_contributions(self._explainer, block, self._plans[:1])
        if self._baseline_finder:
            for sign in set(self._plans[:, _SIGN].tolist()) - {0}:
                self._baseline_finder.get_cut_off_explainer(sign)

    def score(self, block: FeatureBlock) -> ScoringResult:
        result = self._inner.score(block)
        outcomes = np.asarray(
            result.prediction if result.decision_indexes is None else result.decision_indexes
        )
        reason_indexes = np.full((MAX_REASONS, len(outcomes)), -1, np.int32)
        for row_indexes, ranking in self._iter_rankings(block, outcomes):
            reason_indexes[:, row_indexes] = ranking[:, :, 0].T
        return result._replace(reason_indexes=reason_indexes)

    def rank_reasons(self, block: FeatureBlock) -> FloatArray:
        if block.shape[1] == 1:
            key = _get_outcome_key(self._inner.predict_answer(block))
            if row_plan := self._single_row_plans.get(key):
                plans, is_ranked = row_plan
                return (self._explain_block(block, plans) if is_ranked else self._rank_fields(block, plans)).T
        result = self._inner.score(block)
        outcomes = np.asarray(
            result.prediction if result.decision_indexes is None else result.decision_indexes
        )
        rankings = np.full((len(outcomes), MAX_REASONS, 2), -1.0)
        for row_indexes, ranking in self._iter_rankings(block, outcomes):
            rankings[row_indexes] = ranking
        return rankings.T

    def predict_answer(self, block: FeatureBlock) -> Answer:
        answer = self._inner.predict_answer(block)
        if (row_plan := self._single_row_plans.get(_get_outcome_key(answer))) is None:
            return answer
        plans, is_ranked = row_plan
        ranking = self._explain_block(block, plans) if is_ranked else self._rank_fields(block, plans)
        return answer.with_reasons(self._build_reasons(ranking.tolist()[0]))

    def predict_answers(self, block: FeatureBlock) -> list[Answer]:
        answers = self._inner.predict_answers(block)
        outcomes = np.array([self._outcome_indexes[_get_outcome_key(answer)] for answer in answers], np.intp)
        answers = list(answers)
        for row_indexes, ranking in self._iter_rankings(block, outcomes):
            for row, row_ranking in zip(row_indexes.tolist(), ranking.tolist(), strict=True):
                answers[row] = answers[row].with_reasons(self._build_reasons(row_ranking))
        return answers

    def _iter_rankings(
        self, block: FeatureBlock, outcomes: IntArray
    ) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield the row indexes and rankings of the rows whose `outcomes` have reasons, in batches."""
        row_indexes = np.flatnonzero(self._has_reasons[outcomes])
        is_ranked = self._plans[outcomes[row_indexes], _SIGN] != 0
        if (rows := row_indexes[~is_ranked]).size:
            yield rows, self._rank_fields(block.take(rows, axis=1), self._plans[outcomes[rows]])
        if is_ranked.any():
            for rows in _split_into_batches(row_indexes[is_ranked], self._explainer):
                yield rows, self._explain_block(block.take(rows, axis=1), self._plans[outcomes[rows]])

    def _rank_fields(self, block: FeatureBlock, plans: IntArray) -> FloatArray:
        """Return the ranking of rows that have no contributions, in the format of `_select_reasons`."""
        return _select_reasons(np.empty((0, len(plans))), 0.0, block, plans, self._table.lookup_table)[0]

    def _rank_contributions(
        self, explainer: Explainer, block: FeatureBlock, plans: IntArray
    ) -> tuple[FloatArray, int]:
        """Compute the contributions of `block`, and return the result of `_select_reasons`."""
        contributions = explainer.compute_contributions(block[: self._predictor_input_count])
        return _select_reasons(contributions, explainer.tolerance, block, plans, self._table.lookup_table)

    def _explain_block(self, block: FeatureBlock, plans: IntArray) -> FloatArray:
        """Return the ranking of `block`, using the cut-off baseline for adverse rows that need it."""
        ranking, unexplained_count = self._rank_contributions(self._explainer, block, plans)
        if unexplained_count and self._baseline_finder:
            is_unexplained = ranking[:, 0, 0] == self._table.policy_reason_index
            for sign in set(plans[is_unexplained, _SIGN].tolist()):
                explainer = self._baseline_finder.get_cut_off_explainer(sign)
                row_indexes = np.flatnonzero(is_unexplained & (plans[:, _SIGN] == sign))
                for rows in _split_into_batches(row_indexes, explainer):
                    ranking[rows] = self._rank_contributions(
                        explainer, block.take(rows, axis=1), plans[rows]
                    )[0]
        return ranking

    def _build_reasons(self, row_ranking: list[list[float]]) -> tuple[Reason, ...]:
        """Convert one row's (reason index, contribution) pairs to reasons."""
        templates, new_tuple = self._table.reasons, tuple.__new__  # Twice as fast as calling `Reason`.
        return tuple(
            [
                new_tuple(Reason, (*templates[int(reason_index)][:3], contribution))
                for reason_index, contribution in row_ranking
                if reason_index >= 0
            ]
        )


def _get_outcome_key(answer: Answer) -> str:
    """Return the source of the decision of `answer`, or its prediction if it has no decision."""
    return answer.policy_decision.decided_by if answer.policy_decision else answer.prediction or ""


def _split_into_batches(row_indexes: IntArray, explainer: Explainer) -> list[IntArray]:
    """Split `row_indexes` so that `explainer` holds about `_MAX_VALUES_PER_BATCH` values at a time."""
    batch_size = max(_MAX_VALUES_PER_BATCH // (explainer.values_per_row + 1), 1)
    return [row_indexes[start : start + batch_size] for start in range(0, len(row_indexes), batch_size)]


@kernel
def _select_reasons(
    contributions: FloatArray, tolerance: float, block: FeatureBlock, plans: IntArray, table: FloatArray
) -> tuple[FloatArray, int]:
    """Select each row's fields or largest adverse contributions, by partial selection sort.

    Args:
        contributions: Shaped (features, rows). The selected entries are overwritten with 0.
        tolerance: Differences up to this are ties, which go to the lower input index.
        block: The encoded inputs, shaped (inputs, rows).
        plans: The plan of each row's outcome, shaped (rows, _FIELDS + MAX_REASONS).
        table: `ReasonTable.lookup_table`.

    Returns:
        (reason index, contribution) pairs, shaped (rows, MAX_REASONS, 2), with index -1 in unused ranks; and
        the number of rows that got their plan's default reason.
    """
    feature_count, row_count = contributions.shape
    ranking, default_count = np.empty((row_count, MAX_REASONS, 2)), 0
    for row in range(row_count):
        sign = float(plans[row, _SIGN])
        for rank in range(MAX_REASONS):
            best_index, max_contribution = -1, 0.0
            for input_index in range(feature_count):
                if sign * contributions[input_index, row] > max_contribution + tolerance:
                    best_index, max_contribution = input_index, sign * contributions[input_index, row]
            if best_index >= 0:
                contributions[best_index, row] = 0
            else:
                best_index = plans[row, _FIELDS + rank]
            ranking[row, rank, 0], ranking[row, rank, 1] = -1, max_contribution
            if best_index >= 0:
                ranking[row, rank, 0] = find_reason_index(
                    table, best_index, block[best_index, row], plans[row, _CONTEXT]
                )
        if ranking[row, 0, 0] < 0 <= plans[row, _DEFAULT_REASON]:
            ranking[row, 0, 0] = plans[row, _DEFAULT_REASON]
            default_count += 1
    return ranking, default_count
