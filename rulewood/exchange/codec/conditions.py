"""The stored format of conditions."""

import math
from typing import Any

from rulewood.exchange.codec.base import StoredObject, UntaggedUnion
from rulewood.rules.conditions import CategorySet, Condition, Interval


class StoredCondition(UntaggedUnion):
    """A `StoredCategories` if the object has the key `values`, and otherwise a `StoredInterval`."""

    __slots__ = ()

    @classmethod
    def select_type(cls, value: dict[str, Any]) -> type[StoredObject]:
        return StoredCategories if "values" in value else StoredInterval

    @staticmethod
    def from_condition(condition: Condition) -> "StoredCondition":
        if isinstance(condition, CategorySet):
            return StoredCategories(
                feature=condition.feature,
                values=condition.values,
                negated=condition.negated,
                missing=condition.matches_missing,
            )
        return StoredInterval(
            feature=condition.feature,
            low=condition.low,
            high=condition.high,
            low_closed=condition.low_closed,
            high_closed=condition.high_closed,
            missing=condition.matches_missing,
            codes=condition.special_codes,
        )

    def to_condition(self) -> Condition:
        raise NotImplementedError


class StoredInterval(StoredObject, StoredCondition):
    """The stored form of `Interval`."""

    feature: str
    low: float = -math.inf
    high: float = math.inf
    low_closed: bool = True
    high_closed: bool = False
    missing: bool = False
    codes: tuple[float, ...] = ()

    def to_condition(self) -> Interval:
        return Interval(
            feature=self.feature,
            low=self.low,
            high=self.high,
            low_closed=self.low_closed,
            high_closed=self.high_closed,
            matches_missing=self.missing,
            special_codes=self.codes,
        )


class StoredCategories(StoredObject, StoredCondition):
    """The stored form of `CategorySet`."""

    feature: str
    values: tuple[str, ...]
    negated: bool = False
    missing: bool = False

    def to_condition(self) -> CategorySet:
        return CategorySet(
            feature=self.feature, values=self.values, negated=self.negated, matches_missing=self.missing
        )
