"""Conditions on a single feature. Each specifies whether it matches a missing value."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Interval:
    """A numeric range. If `low > high` it is empty, and matches only special codes or a missing value."""

    feature: str
    low: float = -math.inf
    high: float = math.inf
    low_closed: bool = True
    high_closed: bool = False
    matches_missing: bool = False
    special_codes: tuple[float, ...] = ()
    """Sorted exceptions: a code within the bounds does not match, and a code outside them matches."""

    def is_within_bounds(self, number: float) -> bool:
        """Return whether `number` is between `low` and `high`, ignoring `special_codes`."""
        satisfies_low = number >= self.low if self.low_closed else number > self.low
        return satisfies_low and (number <= self.high if self.high_closed else number < self.high)

    def matches_value(self, number: float) -> bool:
        """Return whether the non-missing `number` satisfies the condition, including `special_codes`."""
        return self.is_within_bounds(number) != (number in self.special_codes)


@dataclass(frozen=True, slots=True)
class CategorySet:
    """Matches the categories in `values` or, if `negated`, all others, including unseen categories."""

    feature: str
    values: tuple[str, ...]
    """Sorted, in the schema's canonical spelling."""
    negated: bool = False
    matches_missing: bool = False


Condition: TypeAlias = Interval | CategorySet


def intersect_conditions(first: Condition, second: Condition) -> Condition:
    """Return the condition that matches where both `first` and `second`, on the same feature, match."""
    matches_missing = first.matches_missing and second.matches_missing
    if isinstance(first, Interval) and isinstance(second, Interval):
        low, low_open = max((interval.low, not interval.low_closed) for interval in (first, second))
        high, high_closed = min((interval.high, interval.high_closed) for interval in (first, second))
        if low > high or (low == high and (low_open or not high_closed)):
            low, high, low_open, high_closed = math.inf, -math.inf, False, False
        intersection = Interval(first.feature, low, high, not low_open, high_closed, matches_missing)
        if not (codes := {*first.special_codes, *second.special_codes}):
            return intersection
        exception_codes = (
            code
            for code in codes
            if intersection.is_within_bounds(code)
            != (first.matches_value(code) and second.matches_value(code))
        )
        return replace(intersection, special_codes=tuple(sorted(exception_codes)))
    assert isinstance(first, CategorySet)
    assert isinstance(second, CategorySet)
    if first.negated and second.negated:
        return CategorySet(
            first.feature, tuple(sorted({*first.values, *second.values})), True, matches_missing
        )
    positive_set, other = (second, first) if first.negated else (first, second)
    other_values = set(other.values)
    common_values = tuple(value for value in positive_set.values if (value in other_values) != other.negated)
    return CategorySet(first.feature, common_values, False, matches_missing)
