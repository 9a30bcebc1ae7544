"""The rule set predictor and its hit policies."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import ClassVar, cast

import numpy as np

from rulewood.core.predictor import Predictor, Scorer
from rulewood.core.schema import Schema
from rulewood.core.validation import MAX_INT32, is_distribution, is_finite, is_increasing, require_valid
from rulewood.rules.conditions import Interval
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.scorer import PointsScorer, SingleRuleScorer
from rulewood.utils.array_types import IntArray


class HitPolicy(StrEnum):
    """How a rule set combines its matching rules into a prediction."""

    UNIQUE = "unique"
    """Exactly one rule fires for every input."""
    FIRST = "first"
    """The first matching rule fires. The last rule has no conditions, and is the default."""
    SUM = "sum"
    """Every matching rule adds its points to the score."""


@dataclass(frozen=True)
class RuleSet(Predictor):
    """A predictor made of rules: a tree's leaves, a decision list or a scorecard."""

    kind: ClassVar[str] = "rules"
    has_rules: ClassVar[bool] = True
    supports_preprocessing: ClassVar[bool] = False

    hit_policy: HitPolicy
    rules: tuple[Rule, ...]
    class_totals: tuple[float, ...] = ()
    """The counts of all training rows, as in `Rule.counts`. The denominators of support and lift."""
    scale: PointScale | None = None
    """Converts scores to probabilities in a `sum` rule set."""

    @property
    def has_score(self) -> bool:
        return self.hit_policy is HitPolicy.SUM

    @property
    def has_deciding_rule(self) -> bool:
        return self.hit_policy is not HitPolicy.SUM

    @property
    def is_additive(self) -> bool:
        """Whether the output is a sum over the matching rules, so that rule order is irrelevant."""
        return self.hit_policy is not HitPolicy.FIRST

    def get_score_adverse_class(self, schema: Schema) -> str | None:
        return self.scale.get_adverse_class(schema) if self.has_score and self.scale else None

    @cached_property
    def feature_names(self) -> frozenset[str]:
        return frozenset(condition.feature for rule in self.rules for condition in rule.conditions)

    @property
    def match_groups(self) -> list[range]:
        """The groups of rule indexes for `RuleMatcher`. The first matching rule of each group fires."""
        rule_count = len(self.rules)
        return (
            [range(rule, rule + 1) for rule in range(rule_count)]
            if self.hit_policy is HitPolicy.SUM
            else [range(rule_count)]
        )

    @cached_property
    def rule_ids(self) -> IntArray:
        """The id of each rule, in order."""
        return np.array([rule.id for rule in self.rules], np.int32)

    @property
    def size_description(self) -> str:
        return "1 rule" if len(self.rules) == 1 else f"{len(self.rules):,} rules"

    def compile(self, schema: Schema) -> Scorer:
        return self.create_points_scorer(schema) if self.has_score else self.create_single_rule_scorer(schema)

    def create_points_scorer(self, schema: Schema) -> PointsScorer:
        """Compile a `sum` rule set. Raise ModelError unless it has a scale and a binary target."""
        return PointsScorer(
            self.rules, self.match_groups, self.get_input_features(schema), schema, self.scale
        )

    def create_single_rule_scorer(self, schema: Schema) -> SingleRuleScorer:
        """Compile a `unique` or `first` rule set."""
        return SingleRuleScorer(self.rules, self.match_groups, self.get_input_features(schema), schema)

    def _validate_parameters(self, schema: Schema) -> None:
        class_count = len(schema.labels)
        ids, allowed_lengths = {rule.id for rule in self.rules}, (0, class_count or 1)
        require_valid(0 < len(ids) == len(self.rules), "A rule set needs rules, each with a unique id")
        require_valid(
            len(self.class_totals) in allowed_lengths and is_finite(self.class_totals, 0),
            f"class_totals must be empty or have {class_count or 1} finite values >= 0",
        )
        if scale := self.scale:
            positive_parameters = (scale.base_odds, scale.points_to_double)
            require_valid(
                is_finite([scale.base_score, *positive_parameters]) and min(positive_parameters) > 0,
                f"The point scale must be finite, with base_odds and points_to_double > 0, got {scale}",
            )
        for rule in self.rules:
            outcome_count = bool(rule.probabilities) + (rule.value is not None) + (rule.points is not None)
            if self.hit_policy is HitPolicy.SUM:
                has_valid_outcome = rule.points is not None and abs(rule.points) <= MAX_INT32
            elif class_count:
                has_valid_outcome = len(rule.probabilities) == class_count and is_distribution(
                    rule.probabilities
                )
            else:
                has_valid_outcome = rule.value is not None and is_finite(rule.value)
            require_valid(
                has_valid_outcome and outcome_count == 1,
                f"Rule {rule.id} must have exactly one outcome: points up to {MAX_INT32} in a sum rule set, "
                "a probability for each class, or a finite value",
            )
            has_valid_counts = len(rule.counts) in allowed_lengths and is_finite(rule.counts, 0)
            require_valid(
                has_valid_counts and abs(rule.id) <= MAX_INT32,
                f"Rule {rule.id} must have an id up to {MAX_INT32}, and counts that are finite, >= 0 and fit "
                f"the target, got {rule.counts}",
            )
            for condition in rule.conditions:
                if isinstance(condition, Interval):
                    has_valid_bounds = condition.low == condition.low and condition.high == condition.high
                    require_valid(
                        has_valid_bounds
                        and (not condition.special_codes or is_increasing(condition.special_codes)),
                        f"Rule {rule.id} has an interval with a NaN bound or invalid special codes",
                    )


def get_rule_set(predictor: Predictor) -> RuleSet | None:
    """Return `predictor` typed as a rule set, or None if it has no rules."""
    return cast(RuleSet, predictor) if predictor.has_rules else None
