"""Compilation of rules into a graph of binary tests that leads each input to its first matching rule.

Rules extracted from a tree compile back into a tree. Other rules are split into a tree until a duplication
budget is exhausted. Each leaf then tests its remaining rules sequentially, so the graph's size is bounded.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from rulewood.rules.atoms import MISSING_BIT, FeatureAtoms, RegionMasks, get_lowest_set_bit

NO_RULE = 0
_BASE_COPY_BUDGET = 2_000
_COPY_BUDGET_PER_RULE = 3
_SAMPLED_RULE_COUNT = 4
_MAX_DEPTH = 200


class BranchNode(NamedTuple):
    """A binary test that selects `high_child` for the atoms in `high_mask`.

    For a numeric input, `high_mask` has every atom above a cut, and optionally the missing value.
    """

    input_index: int
    high_mask: int
    low_child: int
    high_child: int


class RuleCompiler:
    """Builds the graph. Node 0 is `NO_RULE`, node `i + 1` is rule `i`, and later nodes are `branch_nodes`."""

    def __init__(self, atoms: Sequence[FeatureAtoms], boxes: Sequence[RegionMasks]) -> None:
        self.branch_nodes: list[BranchNode] = []
        self._atoms = atoms
        self._boxes = boxes

    def compile_first_match(self, rules: Sequence[int]) -> int:
        """Compile a graph that finds the first match among the rule indexes `rules`, and return its root."""
        satisfiable_rules = [rule for rule in rules if all(self._boxes[rule].values())]
        region = [atoms.full_mask for atoms in self._atoms]
        return self._compile_subtree(
            satisfiable_rules, region, _BASE_COPY_BUDGET + _COPY_BUDGET_PER_RULE * len(rules), 0
        )

    def _compile_subtree(self, rules: list[int], region: list[int], copy_budget: int, depth: int) -> int:
        """Compile `rules` for the inputs in `region`, and return the root node.

        `copy_budget` is the number of times that rules may still be duplicated into both sides of a split.
        """
        split = None
        if len(rules) > 1 and depth < _MAX_DEPTH and not (split := self._find_disjoint_split(rules, region)):
            if len(reachable_rules := self._drop_unreachable_rules(rules, region)) < len(rules):
                return self._compile_subtree(reachable_rules, region, copy_budget, depth)
            split = self._find_best_split(rules, region, copy_budget)
        if split is None:
            return self._compile_sequentially(rules, region)
        input_index, high_mask = split
        region_mask = region[input_index]
        sides = [
            (submask, self._filter_intersecting_rules(rules, input_index, submask))
            for submask in (region_mask & ~high_mask, region_mask & high_mask)
        ]
        assignment_count = sum(len(side_rules) for _, side_rules in sides)
        copy_budget -= assignment_count - len(rules)
        children = []
        for region[input_index], side_rules in sides:
            children.append(
                self._compile_subtree(
                    side_rules, region, copy_budget * len(side_rules) // assignment_count, depth + 1
                )
            )
        region[input_index] = region_mask
        return self._add_branch(input_index, high_mask, *children)

    def _drop_unreachable_rules(self, rules: list[int], region: list[int]) -> list[int]:
        """Return `rules` up to and including the first that matches all of `region`."""
        for index, rule in enumerate(rules):
            if all(
                region[input_index] & mask == region[input_index]
                for input_index, mask in self._boxes[rule].items()
            ):
                return rules[: index + 1]
        return rules

    def _filter_intersecting_rules(self, rules: list[int], input_index: int, submask: int) -> list[int]:
        """Return the `rules` whose mask for the input intersects `submask`."""
        boxes = self._boxes
        return [rule for rule in rules if boxes[rule].get(input_index, submask) & submask]

    def _find_disjoint_split(self, rules: list[int], region: list[int]) -> tuple[int, int] | None:
        """Find an (input index, high mask) split that duplicates no rule, or return None."""
        boxes = [self._boxes[rule] for rule in rules]
        for input_index, first_mask in boxes[0].items():
            region_mask = region[input_index]
            # This constant-time check rejects most inputs.
            if (
                first_mask & region_mask == region_mask
                or boxes[-1].get(input_index, -1) & region_mask == region_mask
            ):
                continue
            masks = {box.get(input_index, -1) & region_mask for box in boxes}
            if region_mask in masks:
                continue
            components = _merge_overlapping_masks(masks, self._atoms[input_index].feature.is_numeric)
            if len(components) > 1:
                return input_index, self._to_high_mask(input_index, sum(components[len(components) // 2 :]))
        return None

    def _to_high_mask(self, input_index: int, mask: int) -> int:
        """Convert `mask` to a valid `high_mask`, extending it up to infinity for a numeric input."""
        if not self._atoms[input_index].feature.is_numeric:
            return mask
        return (
            self._atoms[input_index].full_mask & -get_lowest_set_bit(mask & ~MISSING_BIT) | mask & MISSING_BIT
        )

    def _find_best_split(
        self, rules: list[int], region: list[int], copy_budget: int
    ) -> tuple[int, int] | None:
        """Find the split that minimizes the sum of its sides' squared rule counts, or return None.

        The candidates are the boundaries of a sample of `rules` that stay within `copy_budget`.
        """
        best_split, min_cost = None, 2 * len(rules) ** 2
        boxes = [self._boxes[rule] for rule in rules]
        get_masks = cache(lambda input_index: [box[input_index] for box in boxes if input_index in box])
        for rule in rules[:: -(-len(rules) // _SAMPLED_RULE_COUNT)]:
            for input_index, mask in self._boxes[rule].items():
                for high_mask in self._iter_boundary_masks(input_index, mask, region[input_index]):
                    submasks = region[input_index] & ~high_mask, region[input_index] & high_mask
                    low_count, high_count = (
                        len(rules) - _count_disjoint_masks(get_masks(input_index), submask)
                        for submask in submasks
                    )
                    cost = low_count**2 + high_count**2
                    if cost < min_cost and low_count + high_count - len(rules) <= copy_budget:
                        best_split, min_cost = (input_index, high_mask), cost
        return best_split

    def _compile_sequentially(self, rules: list[int], region: list[int]) -> int:
        """Compile a chain that tests `rules` in order, and return its first node."""
        mismatch_node = NO_RULE
        for rule in reversed(rules):
            node = rule + 1
            for input_index, mask in reversed(self._boxes[rule].items()):
                if region[input_index] & ~mask:
                    node = self._compile_condition(
                        input_index, mask, region[input_index], node, mismatch_node
                    )
            mismatch_node = node
        return mismatch_node

    def _compile_condition(
        self, input_index: int, mask: int, reachable_mask: int, match_node: int, mismatch_node: int
    ) -> int:
        """Compile tests that send the reachable atoms in `mask` to `match_node`, and the rest elsewhere."""
        if not reachable_mask & mask:
            return mismatch_node
        if not reachable_mask & ~mask:
            return match_node
        high_mask = next(self._iter_boundary_masks(input_index, mask, reachable_mask))
        low_child = self._compile_condition(
            input_index, mask, reachable_mask & ~high_mask, match_node, mismatch_node
        )
        return self._add_branch(
            input_index,
            high_mask,
            low_child,
            self._compile_condition(input_index, mask, reachable_mask & high_mask, match_node, mismatch_node),
        )

    def _iter_boundary_masks(self, input_index: int, mask: int, reachable_mask: int) -> Iterator[int]:
        """Yield the high mask at each boundary of `mask` within `reachable_mask`, in ascending order."""
        match_mask, mismatch_mask = reachable_mask & mask, reachable_mask & ~mask
        if not (match_mask and mismatch_mask):
            return
        if not self._atoms[input_index].feature.is_numeric:
            yield mask
            return
        value_mask = reachable_mask & ~MISSING_BIT
        if value_mask in (match_mask, mismatch_mask):
            yield MISSING_BIT
        while value_mask & match_mask and value_mask & mismatch_mask:
            upper_mask = mismatch_mask if get_lowest_set_bit(value_mask) & match_mask else match_mask
            value_mask &= -get_lowest_set_bit(upper_mask & value_mask)
            yield self._to_high_mask(input_index, value_mask | upper_mask & MISSING_BIT)

    def _add_branch(self, input_index: int, high_mask: int, low_child: int, high_child: int) -> int:
        """Append a branch node and return its index. If both children are the same, return that child."""
        if low_child == high_child:
            return low_child
        self.branch_nodes.append(BranchNode(input_index, high_mask, low_child, high_child))
        return len(self._boxes) + len(self.branch_nodes)


def _count_disjoint_masks(masks: list[int], submask: int) -> int:
    """Count the `masks` that do not intersect `submask`."""
    return list(map(submask.__and__, masks)).count(0)


def _merge_overlapping_masks(masks: set[int], keep_order: bool) -> list[int]:
    """Merge `masks` into disjoint components.

    If `keep_order` is true, interleaved masks are merged too, so that a threshold separates any two adjacent
    components.
    """
    components: list[int] = []
    if not keep_order:
        union_mask = 0
        for mask in sorted(masks):
            if mask & union_mask:
                mask |= sum(component for component in components if component & mask)
                components = [component for component in components if not component & mask]
            components.append(mask)
            union_mask |= mask
        return components
    if any(mask & MISSING_BIT for mask in masks - {MISSING_BIT}):
        masks = masks - {MISSING_BIT}
    for mask in sorted(masks, key=lambda mask: get_lowest_set_bit(mask & ~MISSING_BIT)):
        # The missing value can take either side, but two masks that include it merge with all between them.
        while components and (
            0 < get_lowest_set_bit(mask & ~MISSING_BIT) <= components[-1]
            or (mask & MISSING_BIT and any(component & MISSING_BIT for component in components))
        ):
            mask |= components.pop()
        components.append(mask)
    return components
