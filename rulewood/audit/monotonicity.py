"""Proves that a rule set is monotonic in a feature, or finds pairs of records that are counterexamples."""

from collections.abc import Iterator
from itertools import pairwise

from rulewood.audit.findings import Finding
from rulewood.audit.structure import RuleSetAnalyzer
from rulewood.rules.analysis.region_search import IntersectionIndex, SearchBudget
from rulewood.rules.analysis.regions import InputSpace, iter_set_bits
from rulewood.rules.atoms import MISSING_BIT, RegionMasks, get_lowest_set_bit
from rulewood.rules.conditions import Interval
from rulewood.rules.ruleset import HitPolicy


def find_monotonicity_violations(
    analyzer: RuleSetAnalyzer, feature_name: str, rule_outputs: list[float]
) -> Iterator[Finding]:
    """Yield a finding wherever the output decreases as the feature increases.

    `rule_outputs` has one value per rule; in a `sum` rule set the values of matching rules are added. Missing
    values, unseen categories and special codes are outside the order and are ignored.
    """
    space = analyzer.space
    input_index = next(
        (input_index for input_index, feature in enumerate(space.features) if feature.name == feature_name),
        None,
    )
    if input_index is None:
        return
    atoms = space.atoms[input_index]
    if atoms.feature.is_numeric:
        ordered_mask = atoms.compute_mask(Interval(feature_name, special_codes=atoms.feature.special_codes))
    else:
        ordered_mask = atoms.full_mask >> 1 & ~MISSING_BIT
    search = (
        _find_sum_violations if analyzer.rule_set.hit_policy is HitPolicy.SUM else _find_region_violations
    )
    for rules, rest, lower, higher in search(analyzer, input_index, ordered_mask, rule_outputs):
        records = tuple(space.build_example(rest | {input_index: atom}) for atom in (lower, higher))
        ids = tuple(analyzer.rules[rule].id for rule in rules)
        value_change = " to ".join(repr(record[feature_name]) for record in records)
        yield Finding(
            f"The answer moves the wrong way as {feature_name} goes from {value_change}.", ids, records
        )


_Violation = tuple[list[int], RegionMasks, int, int]
"""Rule indexes, the region of the other features, and the masks of the lower and the higher atom."""


def _find_region_violations(
    analyzer: RuleSetAnalyzer, input_index: int, ordered_mask: int, rule_outputs: list[float]
) -> Iterator[_Violation]:
    """Yield violations of a `unique` or `first` rule set, by comparing each region with those above it."""
    space, budget = analyzer.space, SearchBudget(analyzer.budget)
    explicit_regions = (
        ({input_index: space.full_region[input_index]} | box, rule)
        for box, rule in analyzer.regions
        if rule >= 0
    )
    regions = [(box, rule) for box, rule in explicit_regions if box[input_index] & ordered_mask]
    regions.sort(key=lambda region: rule_outputs[region[1]])
    intersection_index = IntersectionIndex(space, [box for box, _ in regions])
    for index, (box, rule) in enumerate(regions):
        lowest = get_lowest_set_bit(box[input_index] & ordered_mask)
        above = ordered_mask & -(lowest << 1)
        for other_index in iter_set_bits(intersection_index(box | {input_index: above}) & (1 << index) - 1):
            budget.consume_steps()
            other_box, other_rule = regions[other_index]
            if rule_outputs[other_rule] < rule_outputs[rule]:
                rest = space.intersect_regions(box | {input_index: above}, other_box) or {}
                yield [rule, other_rule], rest, lowest, get_lowest_set_bit(rest[input_index])
                break


def _find_sum_violations(
    analyzer: RuleSetAnalyzer, input_index: int, ordered_mask: int, rule_outputs: list[float]
) -> Iterator[_Violation]:
    """Yield violations of a `sum` rule set, by checking each pair of adjacent atoms for a negative change."""
    space, budget = analyzer.space, SearchBudget(analyzer.budget)
    for lower, higher in pairwise(1 << atom for atom in iter_set_bits(ordered_mask)):
        changes = {
            rule: rule_outputs[rule] * (bool(box[input_index] & higher) - bool(box[input_index] & lower))
            for rule, box in enumerate(space.boxes)
            if input_index in box and bool(box[input_index] & higher) != bool(box[input_index] & lower)
        }
        terms = [
            (
                {
                    other_index: mask
                    for other_index, mask in space.boxes[rule].items()
                    if other_index != input_index
                },
                delta,
            )
            for rule, delta in changes.items()
        ]
        if (rest := _find_negative_region(space, terms, budget)) is not None:
            yield list(changes), rest, lower, higher


def _find_negative_region(
    space: InputSpace, terms: list[tuple[RegionMasks, float]], budget: SearchBudget
) -> RegionMasks | None:
    """Return a region where the deltas of the matching terms sum to less than zero, or None.

    The search is a depth-first branch and bound over the terms' conditions.
    """
    stack = [(space.full_region, terms)]
    while stack:
        region, terms = stack.pop()
        budget.consume_steps(1 + len(terms))
        terms = [
            (box, delta)
            for box, delta in terms
            if all(region[input_index] & mask for input_index, mask in box.items())
        ]
        cuts = [
            [(input_index, mask) for input_index, mask in box.items() if region[input_index] & ~mask]
            for box, _ in terms
        ]
        if (
            sum(
                delta for (_, delta), term_cuts in zip(terms, cuts, strict=True) if delta < 0 or not term_cuts
            )
            >= 0
        ):
            continue
        if not any(cuts):
            return region
        input_index, mask = next(term_cuts[0] for term_cuts in cuts if term_cuts)
        stack += [(region | {input_index: region[input_index] & side}, terms) for side in (mask, ~mask)]
    return None
