"""Reconstruct the tree of a `unique` rule set, one page-sized subtree at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rulewood.core.schema import Schema
from rulewood.errors import OptionError, truncate_repr
from rulewood.rules.analysis.tree_reconstruction import TreeReconstructor
from rulewood.rules.conditions import Condition
from rulewood.rules.language.formatting import format_condition
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import RuleSet

MAX_VISIBLE_LEAVES, MAX_VISIBLE_DEPTH, _MAX_BRANCHES = 24, 4, 8


@dataclass
class TreeViewNode:
    """A node of the displayed tree, with the rules below it."""

    path: tuple[int, ...]
    """The child index at each split, from the root."""
    conditions: tuple[str, ...]
    """The condition text for each element of `path`."""
    rule_indexes: list[int]
    """The indexes of `rules` in the rule set."""
    rules: list[Rule]
    counts: Sequence[float]
    """The training row counts, as in `Rule.counts`."""
    children: list["TreeViewNode"] = field(default_factory=list)
    """Empty for a leaf and for a collapsed subtree."""


class TreeView:
    """Builds the nodes of a rule set's tree on demand."""

    def __init__(self, rule_set: RuleSet, schema: Schema) -> None:
        self._rules, self._schema, self._reconstructor = (
            rule_set.rules,
            schema,
            TreeReconstructor(rule_set, schema),
        )

    def build_visible_subtree(self, path: Sequence[int] = ()) -> TreeViewNode:
        """Build the subtree at `path`, expanding the nodes with the most training rows first.

        Expansion stops at `MAX_VISIBLE_DEPTH` levels or `MAX_VISIBLE_LEAVES` leaves. The subtree's root is
        expanded regardless of its number of children.

        Args:
            path: The child index at each split, from the root of the full tree.

        Returns:
            The root of the subtree.

        Raises:
            OptionError: If an index in `path` is out of range.
        """
        root = self._build_node((), (), self._reconstructor.satisfiable_rule_indexes)
        for child_index in path:
            if not 0 <= child_index < len(children := self._build_children(root)):
                raise OptionError(f"The tree has no branch at path {truncate_repr(list(path))}.")
            root = children[child_index]
        frontier, leaf_count = [root], 1
        while frontier:
            frontier.sort(key=lambda node: (sum(node.counts), -len(node.path)))
            node = frontier.pop()
            children = self._build_children(node) if len(node.path) < len(path) + MAX_VISIBLE_DEPTH else []
            if children and (node is root or leaf_count + len(children) - 1 <= MAX_VISIBLE_LEAVES):
                node.children = children
                frontier += children
                leaf_count += len(children) - 1
        return root

    def _build_children(self, parent: TreeViewNode) -> list[TreeViewNode]:
        """Build the children of `parent`, or none if it holds a single rule."""
        if len(parent.rule_indexes) == 1:
            return []
        branches = [
            (self._format_conditions(branch.conditions, " or "), branch.rule_indexes)
            for branch in self._reconstructor.split_into_branches(parent.rule_indexes, _MAX_BRANCHES)
        ]
        # Hand-written rules may have no separating split. Each rule then becomes one branch.
        branches = branches or [
            (self._format_conditions(self._rules[index].conditions, " AND "), [index])
            for index in parent.rule_indexes
        ]
        return [
            self._build_node((*parent.path, child_index), (*parent.conditions, text), rule_indexes)
            for child_index, (text, rule_indexes) in enumerate(branches)
        ]

    def _format_conditions(self, conditions: Sequence[Condition], separator: str) -> str:
        """Format `conditions` and join them with `separator`."""
        return separator.join(
            format_condition(condition, self._schema[condition.feature]) for condition in conditions
        )

    def _build_node(
        self, path: tuple[int, ...], conditions: tuple[str, ...], rule_indexes: list[int]
    ) -> TreeViewNode:
        """Build a node without children, summing the counts of its rules."""
        rules = [self._rules[index] for index in rule_indexes]
        counts = list(map(sum, zip(*(rule.counts for rule in rules), strict=False)))
        return TreeViewNode(path, conditions, rule_indexes, rules, counts)
