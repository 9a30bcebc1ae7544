"""The stored format of rule sets."""

from typing import Self

from msgspec.structs import asdict

from rulewood.exchange.codec.base import StoredObject
from rulewood.exchange.codec.conditions import StoredCondition
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet


class StoredRule(StoredObject):
    """The stored form of `Rule`."""

    id: int
    conditions: tuple[StoredCondition, ...]
    probabilities: tuple[float, ...]
    value: float | None
    points: int | None
    counts: tuple[float, ...]

    @classmethod
    def from_rule(cls, rule: Rule) -> Self:
        return cls(
            id=rule.id,
            conditions=tuple(map(StoredCondition.from_condition, rule.conditions)),
            probabilities=rule.probabilities,
            value=rule.value,
            points=rule.points,
            counts=rule.counts,
        )

    def to_rule(self) -> Rule:
        return Rule(
            id=self.id,
            conditions=tuple(condition.to_condition() for condition in self.conditions),
            probabilities=self.probabilities,
            value=self.value,
            points=self.points,
            counts=self.counts,
        )


class StoredPointScale(StoredObject):
    """The stored form of `PointScale`."""

    base_score: float = 600.0
    base_odds: float = 50.0
    points_to_double: float = 20.0
    adverse: str | None = None

    @classmethod
    def from_scale(cls, scale: PointScale) -> Self:
        return cls(
            base_score=scale.base_score,
            base_odds=scale.base_odds,
            points_to_double=scale.points_to_double,
            adverse=scale.adverse,
        )

    def to_scale(self) -> PointScale:
        return PointScale(
            base_score=self.base_score,
            base_odds=self.base_odds,
            points_to_double=self.points_to_double,
            adverse=self.adverse,
        )


class StoredRuleSetSettings(StoredObject, kw_only=True):
    """A rule set without its rules, which the store keeps in SQL rows."""

    hit_policy: HitPolicy
    class_totals: tuple[float, ...] = ()
    scale: StoredPointScale | None = None

    @staticmethod
    def from_rule_set(rule_set: RuleSet) -> "StoredRuleSetSettings":
        return StoredRuleSetSettings(
            hit_policy=rule_set.hit_policy,
            class_totals=rule_set.class_totals,
            scale=None if rule_set.scale is None else StoredPointScale.from_scale(rule_set.scale),
        )

    def build_rule_set(self, rules: tuple[Rule, ...]) -> RuleSet:
        """Combine these settings with the separately stored rules."""
        scale = None if self.scale is None else self.scale.to_scale()
        return RuleSet(hit_policy=self.hit_policy, rules=rules, class_totals=self.class_totals, scale=scale)


class StoredRuleSet(StoredRuleSetSettings, tag_field="kind", tag="rules"):
    """The stored form of a complete `RuleSet`."""

    hit_policy: HitPolicy  # Redeclared so that it is written before `rules`.
    rules: tuple[StoredRule, ...]

    @classmethod
    def from_rule_set(cls, rule_set: RuleSet) -> Self:
        settings = StoredRuleSetSettings.from_rule_set(rule_set)
        return cls(rules=tuple(map(StoredRule.from_rule, rule_set.rules)), **asdict(settings))

    def to_rule_set(self) -> RuleSet:
        return self.build_rule_set(tuple(rule.to_rule() for rule in self.rules))
