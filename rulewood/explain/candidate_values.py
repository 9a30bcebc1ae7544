"""Candidate values of a field for the counterfactual search, and the cost of changing to each."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from rulewood.core.schema import Feature
from rulewood.core.values import normalize_category
from rulewood.explain.background import Histogram, assign_equivalence_classes
from rulewood.rules.atoms import FeatureAtoms
from rulewood.rules.conditions import CategorySet, Condition

FIELD_CHANGE_COST, DEFAULT_DISTANCE_COST = 0.1, 0.5
_MAX_FLOAT = math.nextafter(math.inf, 0)


def list_category_candidates(
    features: Sequence[Feature], conditions: Sequence[Condition], histogram: Histogram | None
) -> list[tuple[str, float]]:
    """List one (category, cost) pair per equivalence class of `conditions`.

    Args:
        features: The field's features in the predictor and in the policy. No candidate is unseen by any.
        conditions: All conditions on the field.
        histogram: The training histogram, if any, which selects the most frequent category of each class.
    """

    def get_key(category: str) -> str:
        return normalize_category(category, features[0].keep_case)

    category_sets = [condition.values for condition in conditions if isinstance(condition, CategorySet)]
    names = [
        *(histogram.categories if histogram else ()),
        *(name for feature in features for name in feature.categories),
    ]
    for feature in features:
        if feature.can_be_unseen:
            category_keys = set(map(get_key, feature.categories))
            names = [name for name in names if get_key(name) in category_keys]
    representatives: dict[int, str] = {}
    for name, class_id in zip(
        names,
        assign_equivalence_classes(
            map(get_key, names), (map(get_key, category_set) for category_set in category_sets)
        ),
        strict=True,
    ):
        representatives.setdefault(class_id, name)
    return [(name, FIELD_CHANGE_COST + DEFAULT_DISTANCE_COST) for name in representatives.values()]


def iter_numeric_candidates(
    feature: Feature, conditions: Sequence[Condition], histogram: Histogram | None, current_value: float
) -> Iterator[tuple[float, float]]:
    """Yield one (value, cost) pair for each other interval that `conditions` distinguish.

    The value is the round number nearest to `current_value` that is within the interval and the training
    range. The cost is `FIELD_CHANGE_COST` plus the fraction of training rows between the two values, or plus
    `DEFAULT_DISTANCE_COST` if that is undefined. If `current_value` is out of range, its own interval is
    included.
    """
    cuts = FeatureAtoms(feature, conditions).cuts
    is_ordinary = current_value == current_value and current_value not in feature.special_codes
    if histogram and histogram.value_range:
        (low, high), is_integer = histogram.value_range, histogram.is_integer
        knots = [low, *(cut for cut in histogram.cuts if low < cut <= high), high]
        first_bin = int(np.searchsorted(histogram.cuts, low, "right"))
        cumulative_fractions = np.cumsum([0, *histogram.fractions[first_bin : first_bin + len(knots) - 1]])
        default_target = knots[int(np.searchsorted(cumulative_fractions, cumulative_fractions[-1] / 2))]
        inner_knots = knots[1:-1] if len(knots) > 3 else knots
        half_range = inner_knots[-1] / 2 - inner_knots[0] / 2
    else:  # There is no training range, as for a policy-only field, so the thresholds set the scale.
        thresholds = [
            min(cut, math.nextafter(cut, -math.inf), key=lambda threshold: len(repr(threshold)))
            for cut in cuts
        ]
        low, high, knots, default_target = -_MAX_FLOAT, _MAX_FLOAT, [], thresholds[0] if thresholds else 0.0
        is_integer = all(number.is_integer() for number in (*thresholds, *[current_value] * is_ordinary))
        half_range = max(map(abs, thresholds), default=0.0) / 2
    exponent = math.floor(math.log10(half_range)) - 1 if half_range > 0 else 0
    target_value = current_value if is_ordinary else default_target
    low, high = max(low, feature.allowed_range[0]), min(high, feature.allowed_range[1])
    is_in_range = not feature.is_out_of_range(current_value)
    for start, stop in pairwise([-math.inf, *cuts, math.inf]):
        min_value, max_value = max(start, low), min(math.nextafter(stop, -math.inf), high)
        value = (
            None
            if (is_in_range and start <= current_value < stop) or min_value > max_value
            else _round_within_range(target_value, min_value, max_value, exponent, is_integer)
        )
        if value is not None and value not in feature.special_codes:
            distance = (
                np.ptp(np.interp([current_value, value], knots, cumulative_fractions))
                if knots and is_ordinary
                else DEFAULT_DISTANCE_COST
            )
            yield (
                int(value) if is_integer and abs(value) < 2**53 else value,
                FIELD_CHANGE_COST + float(distance),
            )


def _round_within_range(
    target_value: float, min_value: float, max_value: float, exponent: int, is_integer: bool
) -> float | None:
    """Round `target_value` to the nearest multiple of `10 ** exponent` in [`min_value`, `max_value`].

    Smaller powers of ten are tried until one has a multiple in range. If none does, return None if
    `is_integer`, and otherwise `min_value`.
    """
    exact_target, exact_min, exact_max = (
        Fraction(repr(number)) for number in (target_value, min_value, max_value)
    )
    for power in range(max(exponent, 0) if is_integer else exponent, -1 if is_integer else exponent - 20, -1):
        step = Fraction(10) ** power
        if (min_multiple := math.ceil(exact_min / step)) <= (max_multiple := math.floor(exact_max / step)):
            return float(min(max(round(exact_target / step), min_multiple), max_multiple) * step)
    return None if is_integer else min_value
