"""Exact searches over the boxes of rules. Some take exponential time, so they have a step budget."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np

from rulewood.rules.analysis.regions import InputSpace, iter_set_bits
from rulewood.rules.atoms import RegionMasks, get_lowest_set_bit
from rulewood.rules.compiler import RuleCompiler

DEFAULT_SEARCH_BUDGET = 2_000_000
_CANDIDATE_BOX_COUNT = 4


class BudgetExceededError(Exception):
    """A search exhausted its budget before reaching a result."""


class SearchBudget:
    """A limit on the number of steps that searches may take."""

    def __init__(self, steps: float) -> None:
        self._remaining_steps = steps

    def consume_steps(self, steps: int = 1) -> None:
        """Deduct `steps`. Raise BudgetExceededError if the budget is exhausted."""
        self._remaining_steps -= steps
        if self._remaining_steps < 0:
            raise BudgetExceededError


class FirstMatchPartition:
    """The partition of the input space by which of the boxes at `box_indexes` matches first."""

    def __init__(self, space: InputSpace, box_indexes: Sequence[int]) -> None:
        compiler = RuleCompiler(space.atoms, space.boxes)
        self._root = compiler.compile_first_match(box_indexes)
        self._branch_nodes, self._leaf_count, self._full_region = (
            compiler.branch_nodes,
            len(space.boxes) + 1,
            space.full_region,
        )

    def iter_regions(
        self, within: RegionMasks, budget: SearchBudget, skip: Callable[[int], bool] | None = None
    ) -> Iterator[tuple[RegionMasks, int]]:
        """Yield each region of the partition with the index of its first matching box, or -1 if none.

        Args:
            within: The region to partition.
            budget: Charged for each visited node.
            skip: Takes a branch node's index, and returns whether to prune its subtree.

        Raises:
            BudgetExceededError: If `budget` is exhausted.
        """
        stack = [(self._root, within)]
        while stack:
            node, region = stack.pop()
            steps = 0
            while node >= self._leaf_count and not (skip and skip(node)):
                input_index, high_mask, low_child, high_child = self._branch_nodes[node - self._leaf_count]
                mask = region.get(input_index) or self._full_region[input_index]
                low_submask, high_submask = mask & ~high_mask, mask & high_mask
                if low_submask and high_submask:
                    stack.append((high_child, region | {input_index: high_submask}))
                    region = region | {input_index: low_submask}
                node, steps = low_child if low_submask else high_child, steps + 1
            budget.consume_steps(1 + steps)
            if node < self._leaf_count:
                yield region, node - 1

    def compute_reachable_masks(self, get_box_mask: Callable[[int], int]) -> list[int]:
        """Return, for each node, the union of `get_box_mask` over the box indexes (or -1) that it reaches."""
        masks = [get_box_mask(leaf - 1) for leaf in range(self._leaf_count)]
        for branch in self._branch_nodes:
            masks.append(masks[branch.low_child] | masks[branch.high_child])
        return masks


class IntersectionIndex:
    """An index of the boxes that intersect a region."""

    def __init__(self, space: InputSpace, boxes: Sequence[RegionMasks]) -> None:
        self._space, self._boxes = space, boxes
        self._masks: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for index, box in enumerate(boxes):
            for input_index, mask in box.items():
                self._masks[input_index][index] = mask
        self._get_mask_table, self._get_disjoint_boxes = (
            cache(self._build_mask_table),
            cache(self._find_disjoint_boxes),
        )

    def __call__(self, region: RegionMasks) -> int:
        """Return a bitset of the boxes that intersect `region`."""
        disjoint_boxes = 0
        for input_index, mask in region.items():
            disjoint_boxes |= self._get_disjoint_boxes(input_index, mask)
        return (1 << len(self._boxes)) - 1 & ~disjoint_boxes

    def find_uncovered_point(
        self, region: RegionMasks, box_mask: int, budget: SearchBudget
    ) -> RegionMasks | None:
        """Find a point of `region` that is in none of the boxes in the bitset `box_mask`.

        Returns:
            One atom per input, or None if the boxes cover `region`.

        Raises:
            BudgetExceededError: If `budget` is exhausted.
        """
        full_region = self._space.full_region
        stack = [full_region | region]
        while stack:
            subregion = stack.pop()
            budget.consume_steps(1 + len(subregion))
            point = {input_index: get_lowest_set_bit(mask) for input_index, mask in subregion.items()}
            if not (covering_boxes := self(point) & box_mask):
                return point
            # Subtract one box that covers the point. The largest overlap leaves the least to search.
            candidate_indexes = (
                *islice(iter_set_bits(covering_boxes), _CANDIDATE_BOX_COUNT),
                covering_boxes.bit_length() - 1,
            )
            box = max(
                (self._boxes[index] for index in candidate_indexes),
                key=lambda box: _compute_overlap_fraction(box, subregion),
            )
            for input_index, mask in box.items():
                if outside := subregion[input_index] & ~mask:
                    stack.append(subregion | {input_index: outside})
                    subregion[input_index] &= mask
        return None

    def expand_point(self, point: RegionMasks, region: RegionMasks, box_mask: int) -> RegionMasks:
        """Widen an uncovered `point` to the mask of `region` in each input where it remains uncovered."""
        for input_index in point:
            expanded_point = point | {
                input_index: region.get(input_index, self._space.full_region[input_index])
            }
            point = point if self(expanded_point) & box_mask else expanded_point
        return point

    def _build_mask_table(self, input_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the boxes that test an input, their distinct masks as rows of bytes, and each box's row."""
        masks = self._masks[input_index]
        rows = {mask: row for row, mask in enumerate(set(masks.values()))}
        byte_count = self._space.atoms[input_index].atom_count // 8 + 1
        table = np.frombuffer(b"".join(mask.to_bytes(byte_count, "little") for mask in rows), np.uint8)
        return (
            np.array([*masks], int),
            table.reshape(-1, byte_count),
            np.array([rows[mask] for mask in masks.values()], int),
        )

    def _find_disjoint_boxes(self, input_index: int, mask: int) -> int:
        """Return a bitset of the boxes whose mask for the input is disjoint from `mask`."""
        boxes, table, rows = self._get_mask_table(input_index)
        start, stop = max(get_lowest_set_bit(mask).bit_length() - 1, 0) // 8, (mask.bit_length() + 7) // 8
        mask_bytes = np.frombuffer((mask >> 8 * start).to_bytes(stop - start, "little"), np.uint8)
        is_disjoint = np.zeros(len(self._boxes), bool)
        is_disjoint[boxes] = ~(table[:, start:stop] & mask_bytes).any(axis=1)[rows]
        return int.from_bytes(np.packbits(is_disjoint, bitorder="little").tobytes(), "little")


def _compute_overlap_fraction(box: RegionMasks, subregion: RegionMasks) -> float:
    """Return the fraction of the atom combinations in `subregion` that are inside `box`."""
    return math.prod(
        (subregion[input_index] & mask).bit_count() / subregion[input_index].bit_count()
        for input_index, mask in box.items()
    )
