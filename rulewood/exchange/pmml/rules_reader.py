"""Import of a third-party PMML TreeModel or RuleSetModel as a rule set."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from rulewood.audit.structure import RuleSetAnalyzer
from rulewood.core.schema import NO_PREDICTION_LABEL, Schema
from rulewood.exchange.float32 import round_to_float32
from rulewood.exchange.pmml.elements import (
    XmlElement,
    create_element_error,
    create_unsupported_error,
    get_enum_attribute,
    get_nonnegative_attribute,
    parse_finite_number,
    require_attribute,
    require_child,
)
from rulewood.exchange.pmml.field_reader import PmmlFieldRegistry
from rulewood.exchange.pmml.predicate_reader import PredicateEvaluator, TruthValue
from rulewood.rules.atoms import MISSING_BIT, RegionMasks
from rulewood.rules.rule import Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet

LeafRegions: TypeAlias = tuple[list[RegionMasks], XmlElement | None]
"""Input regions, and the element that gives their prediction, or None if they have no prediction."""


def read_tree(model: XmlElement, fields: PmmlFieldRegistry) -> tuple[Schema, RuleSet]:
    """Convert a TreeModel element to a schema and a rule set.

    Raises:
        ModelError: If the element is malformed or cannot be imported exactly.
        BudgetExceededError: If the conversion exhausts its search budget.
    """
    predicates = PredicateEvaluator(model, fields)
    missing_strategies = ("none", "lastPrediction", "nullPrediction", "defaultChild")
    missing_strategy = get_enum_attribute(model, "missingValueStrategy", missing_strategies, "none")
    no_child_strategies = ("returnNullPrediction", "returnLastPrediction")
    returns_last_prediction = (
        get_enum_attribute(model, "noTrueChildStrategy", no_child_strategies, no_child_strategies[0])
        == no_child_strategies[1]
    )

    def iter_leaves(node: XmlElement, regions: list[RegionMasks]) -> Iterator[LeafRegions]:
        """Yield the leaf regions into which the subtree at `node` partitions `regions`."""
        children, scored_node = node.findall("Node"), _get_node_if_scored(node)
        regions_by_child, unknown_regions = {}, []
        for child in children:
            partition = predicates.split_regions(child, regions)
            regions_by_child[child], regions = partition[TruthValue.TRUE], partition[TruthValue.FALSE]
            if missing_strategy == "none":
                regions = predicates.merge_regions(regions + partition[TruthValue.UNKNOWN])
            else:
                unknown_regions += partition[TruthValue.UNKNOWN]
        if unknown_regions and missing_strategy == "defaultChild":
            default_id = require_attribute(node, "defaultChild")
            if (
                default := next((child for child in children if child.get("id") == default_id), None)
            ) is None:
                raise create_element_error(node, "defaultChild names none of its children")
            regions_by_child[default], unknown_regions = (
                predicates.merge_regions(regions_by_child[default] + unknown_regions),
                [],
            )
        for child, child_regions in regions_by_child.items():
            if child_regions:
                yield from iter_leaves(child, child_regions)
        unknown_element = scored_node if missing_strategy == "lastPrediction" else None
        unmatched_element = scored_node if returns_last_prediction or not children else None
        if unknown_element is unmatched_element:
            yield predicates.merge_regions(unknown_regions + regions), unmatched_element
        else:
            yield from ((unknown_regions, unknown_element), (regions, unmatched_element))

    root = require_child(model, "Node")
    root_partition = predicates.split_regions(root, [{}])
    has_one_level = root.find("Node") is not None and root.find("Node/Node") is None
    if has_one_level and missing_strategy == "none" and root_partition[TruthValue.TRUE] == [{}]:
        # A tree of depth 1 is already a decision list. Making its rules disjoint could multiply them.
        child_leaves = [
            (predicates.split_regions(node, [{}])[TruthValue.TRUE], _get_node_if_scored(node))
            for node in root.findall("Node")
        ]
        return _build_first_hit_rule_set(
            model,
            fields,
            predicates,
            child_leaves,
            _get_node_if_scored(root) if returns_last_prediction else None,
        )
    leaf_regions = [
        *iter_leaves(root, root_partition[TruthValue.TRUE]),
        (root_partition[TruthValue.FALSE] + root_partition[TruthValue.UNKNOWN], None),
    ]
    return _build_rule_set(model, fields, predicates, HitPolicy.UNIQUE, leaf_regions)


def read_rule_set(model: XmlElement, fields: PmmlFieldRegistry) -> tuple[Schema, RuleSet]:
    """Convert a RuleSetModel element with the firstHit criterion to a schema and a rule set.

    Raises:
        ModelError: If the element is malformed or cannot be imported exactly.
        BudgetExceededError: If the conversion exhausts its search budget.
    """
    predicates, rules = PredicateEvaluator(model, fields), require_child(model, "RuleSet")
    get_enum_attribute(require_child(rules, "RuleSelectionMethod"), "criterion", ("firstHit",))

    def iter_leaves(parent: XmlElement, regions: list[RegionMasks]) -> Iterator[LeafRegions]:
        """Yield each SimpleRule under `parent` with the subsets of `regions` that it matches."""
        for rule in parent.iterchildren("SimpleRule", "CompoundRule"):
            matching_regions = predicates.split_regions(rule, regions)[TruthValue.TRUE]
            yield from (
                [(matching_regions, rule)]
                if rule.tag == "SimpleRule"
                else iter_leaves(rule, matching_regions)
            )

    default = rules if "defaultScore" in rules.attrib else None
    return _build_first_hit_rule_set(model, fields, predicates, list(iter_leaves(rules, [{}])), default)


def _build_first_hit_rule_set(
    model: XmlElement,
    fields: PmmlFieldRegistry,
    predicates: PredicateEvaluator,
    leaves: list[LeafRegions],
    default: XmlElement | None,
) -> tuple[Schema, RuleSet]:
    """Build a `first` rule set from ordered `leaves`, followed by a default rule that predicts `default`."""
    if default is None:
        space = predicates.space
        conjunctions = (
            conjunction
            for regions, _ in leaves
            for region in regions
            for conjunction in space.to_conjunctions(region)
        )
        partial_rule_set = RuleSet(HitPolicy.FIRST, tuple(Rule(0, conditions) for conditions in conjunctions))
        if not any(
            RuleSetAnalyzer(
                partial_rule_set, Schema(fields.build_features(), fields.build_feature(fields.target_name))
            ).find_gaps()
        ):
            default = leaves.pop()[1]  # Without gaps, the last rule matches every input that reaches it.
    return _build_rule_set(model, fields, predicates, HitPolicy.FIRST, [*leaves, ([{}], default)])


def _build_rule_set(
    model: XmlElement,
    fields: PmmlFieldRegistry,
    predicates: PredicateEvaluator,
    hit_policy: HitPolicy,
    leaves: list[LeafRegions],
) -> tuple[Schema, RuleSet]:
    """Build the schema, and a rule set with one rule per conjunction in each leaf's regions."""
    leaves = [leaf for leaf in leaves if leaf[0]]
    if fields.is_numeric(fields.target_name) and fields.refuse_missing_values(
        {
            predicates.space.atoms[input_index].feature.name
            for regions, element in leaves
            if element is None
            for region in regions
            for input_index, mask in region.items()
            if mask == MISSING_BIT
        }
    ):
        # A regression has no "(no answer)" class, so the missing values that have no prediction are errors.
        return (read_tree if model.tag == "TreeModel" else read_rule_set)(model, fields)
    for regions, element in leaves:
        if fields.is_numeric(fields.target_name):
            if element is None:
                raise create_unsupported_error(
                    model, f"a model that gives no number for {predicates.space.build_example(regions[0])}"
                )
        elif element is None:
            fields.register_no_prediction_class()
        else:
            _read_class_probabilities(element, fields)  # Registers any undeclared class.
    schema = Schema(fields.build_features(), fields.build_feature(fields.target_name))
    rules: list[Rule] = []
    for regions, element in leaves:
        outcome = _read_outcome(element, fields, schema.labels)
        for region in regions:
            for conditions in predicates.space.to_conjunctions(region):
                predicates.budget.consume_steps(10)
                rules.append(replace(outcome, id=len(rules) + 1, conditions=conditions))
    return schema, RuleSet(hit_policy, tuple(rules))


def _read_outcome(element: XmlElement | None, fields: PmmlFieldRegistry, labels: tuple[str, ...]) -> Rule:
    """Return a rule without conditions that has the prediction of `element`, or no prediction if None."""
    if element is None:
        return Rule(0, (), tuple(float(label == NO_PREDICTION_LABEL) for label in labels))
    if not labels:
        value = parse_finite_number(element, require_attribute(element, _get_score_attribute_name(element)))
        data_type = fields.get_data_type(fields.target_name)
        if data_type == "integer" and not value.is_integer():
            raise create_unsupported_error(element, f"the score {value} of a target with dataType='integer'")
        return Rule(0, (), value=round_to_float32(value) if data_type == "float" else value)
    predicted_class, probabilities = _read_class_probabilities(element, fields)
    confidence_name = "defaultConfidence" if element.tag == "RuleSet" else "confidence"
    if element.tag != "Node" and confidence_name in element.attrib:
        probabilities = _apply_confidence(element, confidence_name, predicted_class, probabilities, labels)
    max_probability = max(probabilities.values())
    if probabilities.get(predicted_class, 0) < max_probability:
        raise create_unsupported_error(
            element, f"the score {predicted_class!r}, which is not the likeliest class,"
        )
    if any(
        probability == max_probability and label < predicted_class
        for label, probability in probabilities.items()
    ):
        # Break the tie, which would otherwise go to the first label.
        probabilities[predicted_class] = math.nextafter(max_probability, 1)
    if element.tag == "Node":
        _validate_node_confidences(element, fields, probabilities)
    return Rule(0, (), tuple(probabilities.get(label, 0.0) for label in labels))


def _validate_node_confidences(
    node: XmlElement, fields: PmmlFieldRegistry, probabilities: dict[str, float]
) -> None:
    """Raise ModelError if the model outputs confidences, and those of `node` are not its `probabilities`."""
    model = next(node.iterancestors("TreeModel"))
    if model.find("Output/OutputField[@feature='confidence']") is None:
        return
    if parse_finite_number(model, model.get("missingValuePenalty", "1")) != 1:
        raise create_unsupported_error(model, "missingValuePenalty with a confidence output")
    for distribution in node.iterfind("ScoreDistribution[@confidence]"):
        confidence = get_nonnegative_attribute(distribution, "confidence")
        probability = probabilities.get(fields.register_target_class(distribution, "value"), 0.0)
        if not math.isclose(confidence, probability, abs_tol=1e-6):
            raise create_unsupported_error(
                distribution,
                f"the output confidence={confidence}, which is not the probability {probability},",
            )


def _apply_confidence(
    rule: XmlElement,
    attribute_name: str,
    predicted_class: str,
    probabilities: dict[str, float],
    labels: tuple[str, ...],
) -> dict[str, float]:
    """Return class probabilities in which that of `predicted_class` is the confidence of `rule`.

    The other classes share the remainder in proportion to `probabilities`, or equally if those are all 0.
    """
    confidence = get_nonnegative_attribute(rule, attribute_name)
    other_labels = [label for label in labels if label not in (predicted_class, NO_PREDICTION_LABEL)]
    weights = {label: probabilities.get(label, 0.0) for label in other_labels}
    if not any(weights.values()):
        weights = dict.fromkeys(other_labels, 1.0)
    total = sum(weights.values())
    remainder = {label: (1 - confidence) * weight / total for label, weight in weights.items()}
    if not max(remainder.values(), default=1) <= confidence <= 1:
        raise create_unsupported_error(
            rule, f"{attribute_name}={confidence}, which is not the probability of a likeliest class,"
        )
    return {predicted_class: confidence, **remainder}


def _read_class_probabilities(element: XmlElement, fields: PmmlFieldRegistry) -> tuple[str, dict[str, float]]:
    """Return the predicted class of `element`, and the probability of each class."""
    distributions = _list_score_distributions(element)
    has_probability = {"probability" in distribution.attrib for distribution in distributions}
    if len(has_probability) > 1:
        raise create_unsupported_error(element, "a probability on only some ScoreDistributions")
    attribute_name = "probability" if all(has_probability) else "recordCount"
    probabilities = {
        fields.register_target_class(distribution, "value"): get_nonnegative_attribute(
            distribution, attribute_name
        )
        for distribution in distributions
    }
    total, score_attribute = sum(probabilities.values()), _get_score_attribute_name(element)
    uses_score = score_attribute in element.attrib or not total
    predicted_class = (
        fields.register_target_class(element, score_attribute)
        if uses_score
        else max(probabilities, key=probabilities.__getitem__)
    )
    if not total:
        return predicted_class, {predicted_class: 1.0}
    if attribute_name == "recordCount":
        return predicted_class, {label: count / total for label, count in probabilities.items()}
    if not math.isclose(total, 1, abs_tol=1e-6):
        raise create_element_error(element, f"its probabilities add up to {total}")
    return predicted_class, probabilities


def _get_node_if_scored(node: XmlElement) -> XmlElement | None:
    """Return `node` if it has a score or a score distribution, and otherwise None."""
    return node if "score" in node.attrib or _list_score_distributions(node) else None


def _list_score_distributions(element: XmlElement) -> list[XmlElement]:
    """List the ScoreDistribution children of a node or rule. Those of a RuleSet are ignored."""
    return [] if element.tag == "RuleSet" else list(element.findall("ScoreDistribution"))


def _get_score_attribute_name(element: XmlElement) -> str:
    """Return the name of the attribute that holds the prediction of `element`."""
    return "defaultScore" if element.tag == "RuleSet" else "score"
