"""Conversion of a `first` rule set to an equivalent `unique` one, by subtracting each rule's region."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice, product

from rulewood.core.schema import Schema
from rulewood.rules.analysis.regions import build_conditions
from rulewood.rules.atoms import FeatureAtoms, RegionMasks, build_boxes
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet


def build_disjoint_rule_set(rule_set: RuleSet, schema: Schema, max_rule_count: int) -> RuleSet | None:
    """Split the rules of a `first` rule set into disjoint rules that give the same outcomes.

    Args:
        rule_set: The `first` rule set.
        schema: The model's schema.
        max_rule_count: The limit on the size of the result, which can be exponential in that of `rule_set`.

    Returns:
        A `unique` rule set without training counts, or None if it would exceed `max_rule_count`.
    """
    atoms, boxes = build_boxes(
        rule_set.get_input_features(schema), [rule.conditions for rule in rule_set.rules]
    )
    get_conditions = cache(lambda input_index, mask: build_conditions(atoms[input_index], mask))
    matched_regions: list[tuple[Rule, RegionMasks]] = []
    unmatched_regions: list[RegionMasks] = [{}]
    for rule, box in zip(rule_set.rules, boxes, strict=True):
        regions, unmatched_regions = unmatched_regions, []
        for region in regions:
            for subregion, is_match in _split_region(region, box, atoms):
                if is_match:
                    matched_regions.append((rule, subregion))
                else:
                    unmatched_regions.append(subregion)
        if len(matched_regions) + len(unmatched_regions) > max_rule_count:
            return None
    conjunctions = (
        (rule, conditions)
        for rule, region in matched_regions
        for conditions in product(*(get_conditions(*item) for item in sorted(region.items())))
    )
    rules = tuple(
        replace(rule, id=rule_id, conditions=conditions, counts=())
        for rule_id, (rule, conditions) in enumerate(islice(conjunctions, max_rule_count + 1), start=1)
    )
    return RuleSet(HitPolicy.UNIQUE, rules) if len(rules) <= max_rule_count else None


def _split_region(
    region: RegionMasks, box: RegionMasks, atoms: Sequence[FeatureAtoms]
) -> Iterator[tuple[RegionMasks, bool]]:
    """Yield disjoint non-empty subregions whose union is `region`, each with whether it is inside `box`."""
    if not all(region.get(input_index, mask) & mask for input_index, mask in box.items()):
        yield region, False
        return
    for input_index, mask in box.items():
        region_mask = region.get(input_index, atoms[input_index].full_mask)
        if region_mask & ~mask:
            yield region | {input_index: region_mask & ~mask}, False
            region = region | {input_index: region_mask & mask}
    yield region, True
