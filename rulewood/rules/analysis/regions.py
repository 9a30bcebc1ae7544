"""Regions of the input space, and their conversion to conditions and example records."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from rulewood.core.schema import Feature
from rulewood.rules.atoms import MISSING_BIT, FeatureAtoms, RegionMasks, build_boxes, get_lowest_set_bit
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.stats.thresholds import find_shortest_decimal

UNSEEN_EXAMPLE = "(unseen)"


class InputSpace:
    """Features discretized into atoms by conjunctions of conditions. `boxes` holds their regions."""

    def __init__(self, features: Sequence[Feature], conjunctions: Sequence[Sequence[Condition]]) -> None:
        special_code_conjunctions = [
            [Interval(feature.name, special_codes=feature.special_codes)]
            for feature in features
            if feature.special_codes
        ]
        self.features = features
        self.atoms, boxes = build_boxes(features, [*conjunctions, *special_code_conjunctions])
        self.boxes = boxes[: len(conjunctions)]
        self.full_region: RegionMasks = {
            input_index: atoms.full_mask >> (atoms.feature.refuse_unseen and not atoms.feature.is_numeric)
            & ~(MISSING_BIT if atoms.feature.refuses_missing else 0)
            for input_index, atoms in enumerate(self.atoms)
        }
        """The region of all inputs that a model accepts."""

    def intersect_regions(self, first: RegionMasks, second: RegionMasks) -> RegionMasks | None:
        """Return the intersection of two regions, or None if it is empty."""
        intersection = dict(first)
        for input_index, mask in second.items():
            intersection[input_index] = intersection.get(input_index, self.full_region[input_index]) & mask
        return intersection if all(intersection.values()) else None

    def build_example(self, region: RegionMasks) -> dict[str, float | str | None]:
        """Build a record in `region`, preferring non-missing values and short decimals."""
        return {
            atoms.feature.name: _select_example_value(
                atoms, region.get(input_index, self.full_region[input_index])
            )
            for input_index, atoms in enumerate(self.atoms)
        }

    def to_conjunctions(self, region: RegionMasks) -> list[tuple[Condition, ...]]:
        """Convert `region` to disjoint conjunctions: one, unless a numeric feature has several ranges."""
        restricted_indexes = (
            input_index
            for input_index in sorted(region)
            if region[input_index] != self.full_region[input_index]
        )
        return list(
            product(
                *(
                    build_conditions(self.atoms[input_index], region[input_index])
                    for input_index in restricted_indexes
                )
            )
        )


def iter_set_bits(bits: int) -> Iterator[int]:
    """Yield the positions of the set bits in `bits`, in ascending order."""
    while bits:
        yield (lowest_bit := get_lowest_set_bit(bits)).bit_length() - 1
        bits ^= lowest_bit


def build_conditions(atoms: FeatureAtoms, mask: int) -> list[Condition]:
    """Build disjoint conditions whose union is `mask`: one per numeric range, or one category set."""
    feature, matches_missing = atoms.feature, bool(mask & MISSING_BIT)
    if not feature.is_numeric:
        negated = bool(mask >> atoms.atom_count)
        category_codes = iter_set_bits((~mask if negated else mask) >> 1 & (1 << atoms.atom_count - 1) - 1)
        return [
            CategorySet(
                feature.name,
                tuple(sorted(feature.categories[code] for code in category_codes)),
                negated,
                matches_missing,
            )
        ]
    runs = compute_ranges(atoms, mask)
    ranges: list[Interval] = []
    points = [low for low, high in runs if _is_point(low, high)]
    for low, high in runs:
        if _is_point(low, high):
            continue
        if ranges and _is_point(excluded_value := ranges[-1].high, low):
            ranges[-1] = Interval(
                feature.name, ranges[-1].low, high, special_codes=(*ranges[-1].special_codes, excluded_value)
            )
        else:
            ranges.append(Interval(feature.name, low, high))
    first, *others = map(_simplify_interval, ranges or [Interval(feature.name, math.inf, -math.inf)])
    codes = tuple(sorted({*first.special_codes, *points}))
    return [
        Interval(
            feature.name, first.low, first.high, first.low_closed, first.high_closed, matches_missing, codes
        ),
        *others,
    ]


def compute_ranges(atoms: FeatureAtoms, mask: int) -> list[tuple[float, float]]:
    """Return the numeric atoms in `mask` as ascending half-open ranges [low, high)."""
    transitions = iter_set_bits((value_mask := mask >> 1) ^ value_mask << 1)
    bounds = [
        -math.inf if atom == 0 else math.inf if atom == atoms.atom_count else atoms.cuts[atom - 1]
        for atom in transitions
    ]
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def _is_point(low: float, high: float) -> bool:
    """Return whether [low, high) contains exactly one finite float."""
    return math.isfinite(low) and math.nextafter(low, math.inf) == high


def _simplify_interval(interval: Interval) -> Interval:
    """Rewrite the bounds of a half-open `interval` in their shorter form: > 5 for >= 5.000000000000001."""
    low, high = simplify_boundary(interval.low), simplify_boundary(interval.high)
    return Interval(
        interval.feature,
        low,
        high,
        low == interval.low,
        high != interval.high,
        special_codes=interval.special_codes,
    )


def simplify_boundary(boundary: float) -> float:
    """Return the float just below `boundary` if its repr is shorter, and otherwise `boundary`."""
    predecessor = math.nextafter(boundary, -math.inf)
    return (
        predecessor if math.isfinite(boundary) and len(repr(predecessor)) < len(repr(boundary)) else boundary
    )


def _select_example_value(atoms: FeatureAtoms, mask: int) -> float | str | None:
    """Return a representative value from `mask`, or None if it contains only the missing value."""
    if mask == MISSING_BIT:
        return None
    if not atoms.feature.is_numeric:
        return (*atoms.feature.categories, UNSEEN_EXAMPLE)[next(iter_set_bits(mask >> 1))]
    edges = [-math.inf, *atoms.cuts, math.inf]
    # Prefer any atom to the lowest, which is unbounded below and can give unrealistic values.
    atom = next(iter_set_bits(mask >> 2 << 1 or 1))
    low, high = edges[atom : atom + 2]
    if low == -math.inf:
        return 0.0 if high == math.inf else min(float(math.ceil(high) - 1), math.nextafter(high, low))
    if simplify_boundary(low) == low or _is_point(low, high):
        return low
    return find_shortest_decimal(math.nextafter(low, -math.inf), min(math.nextafter(high, low), low + 1))
