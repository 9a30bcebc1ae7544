"""Export of a `unique` or `first` rule set as a PMML TreeModel.

A RuleSetModel is not used because it cannot return probabilities or numeric predictions.
"""

from itertools import count

from rulewood.core.schema import Schema
from rulewood.exchange.pmml.elements import XmlElement, create_element
from rulewood.exchange.pmml.field_writer import PmmlFieldWriter
from rulewood.rules.analysis.tree_reconstruction import TreeReconstructor
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet

_MAX_DEPTH, _MAX_BRANCHES = 200, 32
"""XML parsers allow at most 256 nesting levels."""


def build_tree_element(rule_set: RuleSet, schema: Schema, field_writer: PmmlFieldWriter) -> XmlElement:
    """Build the root Node of the tree.

    A PMML evaluator selects the first matching child, so rules that no split separates become siblings.
    """
    reconstructor, node_numbers = (
        TreeReconstructor(rule_set, schema) if rule_set.hit_policy is HitPolicy.UNIQUE else None,
        count(1),
    )

    def build_children(rule_indexes: list[int], depth: int) -> list[XmlElement]:
        """Build the child nodes that select among the rules at `rule_indexes`."""
        if not (
            branches := reconstructor.split_into_branches(rule_indexes, _MAX_BRANCHES)
            if reconstructor and depth < _MAX_DEPTH
            else []
        ):
            rules = (rule_set.rules[index] for index in rule_indexes)
            return [
                _build_leaf(rule, field_writer.build_predicate(rule.conditions), schema) for rule in rules
            ]
        tests = [
            *(field_writer.build_predicate(branch.conditions, "or") for branch in branches[:-1]),
            create_element("True"),
        ]
        return [
            build_node(test, branch.rule_indexes, depth + 1)
            for test, branch in zip(tests, branches, strict=True)
        ]

    def build_node(test: XmlElement, rule_indexes: list[int], depth: int) -> XmlElement:
        """Build the node with the predicate `test`: a leaf for one rule, and otherwise a subtree."""
        if len(rule_indexes) == 1:
            return _build_leaf(rule_set.rules[rule_indexes[0]], test, schema)
        return create_element(
            "Node", test, *build_children(rule_indexes, depth), id=f"fork {next(node_numbers)}"
        )

    all_rule_indexes = (
        reconstructor.satisfiable_rule_indexes if reconstructor else list(range(len(rule_set.rules)))
    )
    return create_element("Node", create_element("True"), *build_children(all_rule_indexes, 0), id="root")


def _build_leaf(rule: Rule, predicate: XmlElement, schema: Schema) -> XmlElement:
    """Build the leaf Node with the prediction and class distribution of `rule`."""
    if not schema.labels:
        return create_element("Node", predicate, id=rule.id, score=rule.value)
    counts = rule.counts or (0.0,) * len(schema.labels)
    distributions = (
        create_element("ScoreDistribution", value=label, recordCount=count, probability=probability)
        for label, count, probability in zip(schema.labels, counts, rule.probabilities, strict=True)
    )
    predicted_class = schema.labels[rule.probabilities.index(max(rule.probabilities))]
    return create_element("Node", predicate, *distributions, id=rule.id, score=predicted_class)
