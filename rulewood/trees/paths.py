"""Converts a tree to rules, one per root-to-leaf path."""

from collections.abc import Iterator

from rulewood.rules.conditions import Condition, intersect_conditions
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.trees.nodes import TreeNode
from rulewood.trees.smoothing import NodeEstimates, compute_node_estimates, enforce_majority_class
from rulewood.trees.target_statistics import TargetStatistics


def iter_paths(root: TreeNode) -> Iterator[tuple[TreeNode, tuple[Condition, ...]]]:
    """Yield each node in preorder, with the conditions on its path, intersected to one per feature."""
    paths: dict[TreeNode, dict[str, Condition]] = {root: {}}
    for node in root.iter_preorder():
        path = paths.pop(node)
        yield node, tuple(path.values())
        for child, condition in zip(
            node.children, node.split.build_conditions() if node.split else (), strict=True
        ):
            existing = path.get(condition.feature)
            paths[child] = path | {
                condition.feature: intersect_conditions(existing, condition) if existing else condition
            }


def build_smoothed_rules(
    root: TreeNode, statistics: TargetStatistics, smoothing: float, preserve_majority: bool = False
) -> RuleSet:
    """Return one rule per leaf, with each estimate smoothed towards its parent's by `smoothing` rows."""
    return build_rules(
        root, statistics, compute_node_estimates(root, smoothing, statistics), preserve_majority
    )


def build_rules(
    root: TreeNode, statistics: TargetStatistics, estimates: NodeEstimates, preserve_majority: bool = False
) -> RuleSet:
    """Return one rule per leaf, with its outcome from `estimates`.

    With `preserve_majority`, a leaf always predicts its majority class, or its parent's if it is empty.
    """
    parents = {child: node for node in root.iter_preorder() for child in node.children}
    rules: list[Rule] = []
    for node, path in iter_paths(root):
        if node.children:
            continue
        estimate, counts, rule_id = estimates[node], node.counts.tolist(), len(rules) + 1
        if statistics.scale:
            rules.append(
                Rule(rule_id, path, value=statistics.scale.decode_value(estimate[1]), counts=(counts[0],))
            )
            continue
        if preserve_majority:
            estimate = enforce_majority_class(
                estimate, counts if any(counts) else parents[node].counts.tolist()
            )
        rules.append(Rule(rule_id, path, tuple(estimate), counts=tuple(counts)))
    totals = root.counts[:1] if statistics.scale else root.counts
    return RuleSet(HitPolicy.UNIQUE, tuple(rules), tuple(totals.tolist()))
