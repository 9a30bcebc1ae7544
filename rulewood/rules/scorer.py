"""Scorers that convert the fired rules to predictions."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rulewood.core.predictor import RuleLookup, Scorer
from rulewood.core.result import Answer, FiredRule, ScoringResult
from rulewood.core.schema import Feature, Schema
from rulewood.errors import ModelError
from rulewood.rules.language.formatting import format_rules
from rulewood.rules.matcher import RuleMatcher, match_rules
from rulewood.rules.rule import PointScale, Rule
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray
from rulewood.utils.gather import gather_values
from rulewood.utils.jit import kernel

_NO_MATCH_MESSAGE = "No rule holds for this input: the rule set has a gap."


class _RuleScorer(Scorer):
    """The base class of rule set scorers, which compiles the matcher."""

    def __init__(
        self, rules: Sequence[Rule], groups: Sequence[range], features: Sequence[Feature], schema: Schema
    ) -> None:
        super().__init__(schema.labels)
        self._rules, self._schema = rules, schema
        self.matcher = RuleMatcher(features, [rule.conditions for rule in rules], groups)
        self.row_cost_ns = 5 + 5 * len(groups)

    @cached_property
    def rules(self) -> list[FiredRule]:
        texts = format_rules(self._rules, self._schema)
        return [FiredRule(rule.id, text) for rule, text in zip(self._rules, texts, strict=True)]


class _MatchOnlyScorer(Scorer):
    """Returns only the fired rule, for callers that look up each rule's result in a precomputed table."""

    row_cost_ns = 10

    def __init__(self, matcher: RuleMatcher) -> None:
        super().__init__(())
        self._matcher = matcher

    def score(self, block: FeatureBlock) -> ScoringResult:
        return ScoringResult(fired_rules=self.match_block(block))

    def match_block(self, block: FeatureBlock) -> IntArray:
        """Return the fired rule indexes, shaped (1, rows). Raise ModelError if a row matches no rule."""
        fired = self._matcher.match_block(block)
        if fired.min(initial=0) < 0:
            raise ModelError(_NO_MATCH_MESSAGE)
        return fired


class _MatchBuffer(threading.local):
    """A thread-local output array for matching one row without an allocation."""

    def __init__(self) -> None:
        self.fired: IntArray = np.empty((1, 1), np.int32)


class SingleRuleScorer(_RuleScorer):
    """Scores `unique` and `first` rule sets, whose result depends only on the one rule that fires."""

    def __init__(
        self, rules: Sequence[Rule], groups: Sequence[range], features: Sequence[Feature], schema: Schema
    ) -> None:
        super().__init__(rules, groups, features, schema)
        if schema.labels:
            probabilities = np.array([rule.probabilities for rule in rules]).T
            self._rule_outcomes = ScoringResult.from_probabilities(np.ascontiguousarray(probabilities))
        else:
            self._rule_outcomes = ScoringResult(value=np.array([rule.value for rule in rules], np.float64))
        self._match_scorer = _MatchOnlyScorer(self.matcher)
        self._match_buffer = _MatchBuffer()

    @property
    def rule_lookup(self) -> RuleLookup:
        return RuleLookup(self._match_scorer, self.per_rule_result)

    def score(self, block: FeatureBlock) -> ScoringResult:
        return self._gather_outcomes(self._match_scorer.match_block(block))

    def predict_answers(self, block: FeatureBlock) -> list[Answer]:
        return [self._answers[rule] for rule in self._match_scorer.match_block(block)[0].tolist()]

    def predict_answer(self, block: FeatureBlock) -> Answer:
        fired = self._match_buffer.fired
        match_rules(self.matcher.graph, block, fired)
        if (rule := fired.item()) < 0:
            raise ModelError(_NO_MATCH_MESSAGE)
        return self._answers[rule]

    def _gather_outcomes(self, fired: IntArray) -> ScoringResult:
        """Build the result for the rule indexes in `fired`, shaped (1, rows)."""
        outcomes = (
            None if column is None else gather_values(column, fired[0]) for column in self._rule_outcomes
        )
        return ScoringResult._make(outcomes)._replace(fired_rules=fired)

    @cached_property
    def per_rule_result(self) -> ScoringResult:
        """A result whose row `i` is the outcome of rule `i`."""
        return self._gather_outcomes(np.arange(len(self._rules), dtype=np.int32)[None, :])

    @cached_property
    def _answers(self) -> list[Answer]:
        """The precomputed answer of each rule."""
        return [self.build_answer(self.per_rule_result, rule) for rule in range(len(self.rules))]


class PointsScorer(_RuleScorer):
    """Scores `sum` rule sets, by adding the points of matching rules and scaling them to a probability."""

    def __init__(
        self,
        rules: Sequence[Rule],
        groups: Sequence[range],
        features: Sequence[Feature],
        schema: Schema,
        scale: PointScale | None,
    ) -> None:
        adverse = scale.get_adverse_class(schema) if scale else None
        if scale is None or adverse is None or adverse not in schema.labels or len(schema.labels) != 2:
            raise ModelError("Rules that add points need a scale and two classes, one of them positive.")
        super().__init__(rules, groups, features, schema)
        self._points = np.array([rule.points for rule in rules], np.float64)
        self._scale = float(scale.base_score), float(scale.points_to_double), math.log2(scale.base_odds)
        self._adverse_index = schema.labels.index(adverse)

    def score(self, block: FeatureBlock) -> ScoringResult:
        fired = self.matcher.match_block(block)
        score = _sum_points(fired, self._points)
        return ScoringResult(
            *_convert_scores_to_probabilities(score, *self._scale, self._adverse_index), None, score, fired
        )

    def build_result_from_scores(self, score: FloatArray) -> ScoringResult:
        """Build the predictions and probabilities for the totals in `score`, shaped (rows,)."""
        return ScoringResult(
            *_convert_scores_to_probabilities(score, *self._scale, self._adverse_index), None, score
        )


@kernel
def _sum_points(fired: IntArray, points: FloatArray) -> FloatArray:
    """Sum `points`, shaped (rules,), over the entries of `fired`, shaped (rules, rows), that are not -1."""
    score = np.zeros(fired.shape[1])
    for rule, rule_points in enumerate(points):
        for row in range(len(score)):
            score[row] += rule_points * (fired[rule, row] >= 0)
    return score


@kernel
def _convert_scores_to_probabilities(
    score: FloatArray, base_score: float, points_to_double: float, base_log2_odds: float, adverse_index: int
) -> tuple[IntArray, FloatArray]:
    """Invert the points-to-double-the-odds (PDO) scaling of `score`, shaped (rows,).

    Returns:
        The predicted class indexes, shaped (rows,), and the probabilities, shaped (2, rows).
    """
    predictions, probabilities = np.empty(len(score), np.int32), np.empty((2, len(score)))
    for row in range(len(score)):
        log2_odds = (score[row] - base_score) / points_to_double + base_log2_odds
        probabilities[adverse_index, row] = 1 / (1 + np.exp2(min(max(log2_odds, -1000), 1000)))
        probabilities[1 - adverse_index, row] = 1 - probabilities[adverse_index, row]
        predictions[row] = probabilities[1, row] > probabilities[0, row]
    return predictions, probabilities
