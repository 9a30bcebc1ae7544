"""The conditions of a split's branches. Exactly one of them holds for every value."""

import math
from collections.abc import Iterable, Mapping

from rulewood.core.schema import Feature
from rulewood.rules.conditions import CategorySet, Condition, Interval


def build_numeric_conditions(
    feature: Feature, threshold: float, codes_high: Iterable[bool], missing_high: bool
) -> tuple[Condition, ...]:
    """Return the conditions of the low and high branches. Values >= `threshold` go high.

    `codes_high` has the side of each special code. An infinite `threshold` gives one side an empty range.
    """
    routes = zip(feature.special_codes, codes_high, strict=False)
    exceptions = tuple(sorted(code for code, is_high in routes if is_high != (code >= threshold)))
    low = (-math.inf, threshold) if threshold > -math.inf else (math.inf, -math.inf)
    high = (threshold, math.inf) if threshold < math.inf else (math.inf, -math.inf)
    return (
        Interval(feature.name, *low, matches_missing=not missing_high, special_codes=exceptions),
        Interval(feature.name, *high, matches_missing=missing_high, special_codes=exceptions),
    )


def build_categorical_conditions(
    feature: Feature, branch_count: int, routes: Mapping[int, int], unseen_branch: int, missing_branch: int
) -> tuple[Condition, ...]:
    """Return each branch's condition. `routes` maps category codes to branches.

    The condition of `unseen_branch` is the negation of all other branches' categories.
    """
    branch_values: list[list[str]] = [[] for _ in range(branch_count)]
    for code, branch in routes.items():
        if branch != unseen_branch:
            branch_values[branch].append(feature.categories[code])
            branch_values[unseen_branch].append(feature.categories[code])
    return tuple(
        CategorySet(feature.name, tuple(sorted(values)), branch == unseen_branch, branch == missing_branch)
        for branch, values in enumerate(branch_values)
    )
