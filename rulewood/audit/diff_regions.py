"""The result types of `diff`, and the merging of its regions."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from rulewood.rules.analysis.regions import InputSpace, build_conditions
from rulewood.rules.atoms import RegionMasks
from rulewood.rules.conditions import Condition

_MAX_REGIONS_TO_MERGE = 5000


@dataclass(frozen=True)
class FlowChange:
    """One added, removed or edited statement."""

    kind: str
    """`field`, `value`, `model`, `table`, `table row`, `rule`, `output` or `setting`."""
    name: str
    before: str | None
    """None if it was added."""
    after: str | None
    """None if it was removed."""


@dataclass(frozen=True)
class DiffRegion:
    """A conjunction of conditions under which the outcome changes, with an example record."""

    text: str
    before: str
    after: str
    example: Mapping[str, Any]
    conditions: tuple[Condition, ...]
    is_confirmed: bool = True
    """False if no record was found that has these computed values. `example` is then empty."""


@dataclass(frozen=True)
class ModelDiff:
    """The result of `diff`."""

    compared_output: str
    """`decision` if both models have a policy, otherwise `prediction` or `value`. `answer` for flows."""
    is_complete: bool
    """False if the search exceeded its budget or a change is undecided, so more inputs may differ."""
    region_count: int
    """The number of disjoint regions found, before `limit` is applied."""
    regions: list[DiffRegion]
    """Up to `limit` regions, those that constrain the fewest features first."""
    changes: tuple[FlowChange, ...] | None = None
    """The statements that differ. None if the models are compared by their rules alone."""
    notes: tuple[str, ...] = ()
    """What `regions` does not describe."""
    example: DiffRegion | None = None
    """A record whose answers differ, if one was found and no region has one."""


def merge_regions(space: InputSpace, boxes: list[RegionMasks]) -> list[RegionMasks]:
    """Merge regions that differ in one feature, where the union of its values is still a single condition."""
    is_single_condition = cache(
        lambda input_index, mask: (
            not space.features[input_index].is_numeric
            or len(build_conditions(space.atoms[input_index], mask)) == 1
        )
    )
    if len(boxes) > _MAX_REGIONS_TO_MERGE:
        return boxes
    previous_count = len(boxes) + 1
    while len(boxes) < previous_count:
        previous_count = len(boxes)
        for input_index in sorted({input_index for box in boxes for input_index in box}):
            masks_by_rest = defaultdict(list)
            for box in (candidate for candidate in boxes if input_index in candidate):
                masks_by_rest[frozenset(box.items()) - {(input_index, box[input_index])}].append(
                    box[input_index]
                )
            boxes = [box for box in boxes if input_index not in box]
            for rest, masks in masks_by_rest.items():
                merged_masks = [(masks := sorted(masks))[0]]
                for next_mask in masks[1:]:
                    merged_masks[-1:] = (
                        [merged_masks[-1] | next_mask]
                        if is_single_condition(input_index, merged_masks[-1] | next_mask)
                        else [merged_masks[-1], next_mask]
                    )
                boxes += [
                    dict(rest) | ({} if mask == space.full_region[input_index] else {input_index: mask})
                    for mask in merged_masks
                ]
    return boxes
