"""Conditions as bit masks, for exact and fast set algebra.

The conditions on a feature partition its values into atoms, within which every condition is constant. A mask
has one bit per matching atom. Bit 0 is the missing value, and bit `i + 1` is atom `i`.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np

from rulewood.core.schema import Feature
from rulewood.errors import ModelError
from rulewood.rules.conditions import CategorySet, Condition, Interval

MISSING_BIT = 1

RegionMasks: TypeAlias = dict[int, int]
"""A region of the input space: a mask for each restricted feature, keyed by input index."""


class FeatureAtoms:
    """The atoms of one feature. A category's atom is its code; a number's is the count of `cuts` <= it."""

    def __init__(self, feature: Feature, conditions: Iterable[Condition]) -> None:
        self.feature = feature
        edges = {
            edge
            for condition in conditions
            if isinstance(condition, Interval)
            for edge in _list_edges(condition)
        }
        self.cuts = sorted(edge for edge in edges if math.isfinite(edge))
        self.atom_count = 1 + (len(self.cuts) if feature.is_numeric else len(feature.categories))
        self.full_mask = (2 << self.atom_count) - 1

    def compute_mask(self, condition: Condition) -> int:
        """Return the mask of `condition`. Raise ModelError if its type or a category is not the feature's."""
        if isinstance(condition, Interval) != self.feature.is_numeric:
            raise ModelError(f"A condition on {self.feature.name!r} does not fit a {self.feature.kind}.")
        atom_mask = (
            self._compute_interval_mask(condition)
            if isinstance(condition, Interval)
            else self._compute_category_mask(condition)
        )
        return atom_mask << 1 | condition.matches_missing

    def _compute_interval_mask(self, interval: Interval) -> int:
        """Return the atoms that `interval` matches, with atom 0 at bit 0."""
        start, stop, *_ = _list_edges(interval)
        atom_mask = max(0, self._compute_mask_below(stop) - self._compute_mask_below(start))
        for code in interval.special_codes:
            atom_mask ^= 1 << bisect_right(self.cuts, code)
        return atom_mask

    def _compute_mask_below(self, edge: float) -> int:
        """Return the atoms below `edge`, with atom 0 at bit 0."""
        atom_count = self.atom_count if edge == math.inf else bisect_right(self.cuts, edge)
        return (1 << atom_count) - 1

    def _compute_category_mask(self, condition: CategorySet) -> int:
        """Return the atoms that `condition` matches, with atom 0 at bit 0."""
        is_listed = np.zeros(self.atom_count, np.bool_)
        try:
            is_listed[[self._codes[value] for value in condition.values]] = True
        except KeyError as error:
            raise ModelError(f"{error} is not a category of {self.feature.name!r}.") from None
        return int.from_bytes(
            np.packbits(is_listed ^ condition.negated, bitorder="little").tobytes(), "little"
        )

    @cached_property
    def _codes(self) -> dict[str, int]:
        """The code of each category."""
        return {category: code for code, category in enumerate(self.feature.categories)}


def _list_edges(interval: Interval) -> list[float]:
    """List the values at which the result of `interval` changes, each as the first float after the change."""
    start = interval.low if interval.low_closed or math.isinf(interval.low) else _get_next_float(interval.low)
    stop = (
        _get_next_float(interval.high)
        if interval.high_closed and math.isfinite(interval.high)
        else interval.high
    )
    return [start, stop, *interval.special_codes, *map(_get_next_float, interval.special_codes)]


def _get_next_float(number: float) -> float:
    """Return the smallest float greater than `number`."""
    return math.nextafter(number, math.inf)


def build_boxes(
    features: Sequence[Feature], rules: Sequence[Sequence[Condition]]
) -> tuple[list[FeatureAtoms], list[RegionMasks]]:
    """Discretize `features` by the conditions of `rules`.

    Returns:
        The atoms of each feature, and the box (region) that each rule matches.

    Raises:
        ModelError: If a condition is invalid for `features`, or a rule has two conditions on one feature.
    """
    input_indexes = {feature.name: input_index for input_index, feature in enumerate(features)}
    condition_ids: dict[Condition, int] = {}  # Hashing a condition is expensive, so do it once per use.
    ids_by_rule = [
        [condition_ids.setdefault(condition, len(condition_ids)) for condition in conditions]
        for conditions in rules
    ]
    conditions_by_feature: defaultdict[str, list[Condition]] = defaultdict(list)
    for condition in condition_ids:
        conditions_by_feature[condition.feature].append(condition)
    if unknown_features := conditions_by_feature.keys() - input_indexes.keys():
        raise ModelError(f"A rule tests {min(unknown_features)!r}, which is not in the schema.")
    atoms = [FeatureAtoms(feature, conditions_by_feature[feature.name]) for feature in features]
    masks = [
        (input_index := input_indexes[condition.feature], atoms[input_index].compute_mask(condition))
        for condition in condition_ids
    ]
    boxes = [dict(map(masks.__getitem__, ids)) for ids in ids_by_rule]
    if any(len(box) < len(conditions) for box, conditions in zip(boxes, rules, strict=True)):
        raise ModelError("A rule has two conditions on one feature.")
    return atoms, boxes


def get_lowest_set_bit(mask: int) -> int:
    """Return `mask` with all but its lowest set bit cleared."""
    return mask & -mask
