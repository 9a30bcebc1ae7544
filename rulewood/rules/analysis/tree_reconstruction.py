"""Reconstruction of a decision tree from a `unique` rule set, because a model stores only the rules."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rulewood.core.schema import Schema
from rulewood.rules.analysis.regions import InputSpace, build_conditions
from rulewood.rules.conditions import Condition
from rulewood.rules.ruleset import RuleSet


class TreeBranch(NamedTuple):
    """One branch of a split, and the rules that it leads to."""

    conditions: Sequence[Condition]
    """Conditions on one feature. The branch is taken if any of them matches."""
    rule_indexes: list[int]


class TreeReconstructor:
    """Finds splits that partition rules, which are identified by their indexes in the rule set."""

    def __init__(self, rule_set: RuleSet, schema: Schema) -> None:
        self._space = InputSpace(
            rule_set.get_input_features(schema), [rule.conditions for rule in rule_set.rules]
        )
        self.satisfiable_rule_indexes = [
            index for index, box in enumerate(self._space.boxes) if all(box.values())
        ]
        """The indexes of the rules that match at least one input."""

    def split_into_branches(self, rule_indexes: list[int], max_branches: int) -> list[TreeBranch]:
        """Partition `rule_indexes` into at most `max_branches` branches on one feature.

        Returns:
            The branches, or an empty list if no feature separates the rules. Unseen categories take the last
            branch.
        """
        boxes = self._space.boxes
        for input_index in boxes[rule_indexes[0]]:
            atoms = self._space.atoms[input_index]
            groups = _group_overlapping_masks(
                {index: boxes[index].get(input_index, atoms.full_mask) for index in rule_indexes}
            )
            if len(groups) > 1:
                masks, step = sorted(groups), -(-len(groups) // max_branches)
                mask_groups = (masks[start : start + step] for start in range(0, len(masks), step))
                return [
                    TreeBranch(
                        build_conditions(atoms, sum(mask_group)),
                        sorted(index for mask in mask_group for index in groups[mask]),
                    )
                    for mask_group in mask_groups
                ]
        return []


def _group_overlapping_masks(masks: dict[int, int]) -> dict[int, list[int]]:
    """Group rule indexes into connected components of overlapping `masks`, keyed by each group's union."""
    rules_by_mask = defaultdict(list)
    for rule, mask in masks.items():
        rules_by_mask[mask].append(rule)
    groups, union_mask = dict[int, list[int]](), 0
    for mask, rules in sorted(rules_by_mask.items()):
        for other in [group_mask for group_mask in groups if group_mask & mask] if mask & union_mask else ():
            mask, rules = mask | other, groups.pop(other) + rules
        groups[mask], union_mask = rules, union_mask | mask
    return groups
