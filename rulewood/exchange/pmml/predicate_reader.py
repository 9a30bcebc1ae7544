"""Evaluation of PMML predicates over input regions, in three-valued logic."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum

from rulewood.exchange.float32 import compute_float32_boundary, round_to_float32
from rulewood.exchange.pmml.elements import (
    XmlElement,
    create_element_error,
    create_unsupported_error,
    get_enum_attribute,
    parse_finite_number,
    require_attribute,
    require_child,
)
from rulewood.exchange.pmml.field_reader import InputReference, PmmlFieldRegistry
from rulewood.rules.analysis.region_search import SearchBudget
from rulewood.rules.analysis.regions import InputSpace
from rulewood.rules.atoms import MISSING_BIT, RegionMasks
from rulewood.rules.conditions import CategorySet, Condition, Interval

_PREDICATE_TAGS = ("True", "False", "SimplePredicate", "SimpleSetPredicate", "CompoundPredicate")
_MISSING_OPERATORS = ("isMissing", "isNotMissing")
_ORDERING_OPERATORS = ("lessThan", "lessOrEqual", "greaterThan", "greaterOrEqual")
_ARRAY_ITEM = re.compile(r'"((?:\\"|[^"])*+)"|(\S+)')
_MAX_SEARCH_STEPS = 5_000_000


class TruthValue(IntEnum):
    """A value of three-valued logic, ordered so that AND is the minimum and OR is the maximum."""

    FALSE = 0
    UNKNOWN = 1
    TRUE = 2


_SHORT_CIRCUIT_VALUES = {
    # For each operator, the intermediate results that no later operand can change.
    "and": (TruthValue.FALSE,),
    "or": (TruthValue.TRUE,),
    "xor": (TruthValue.UNKNOWN,),
    "surrogate": (TruthValue.FALSE, TruthValue.TRUE),
}


class PredicateEvaluator:
    """Partitions input regions by the truth values of a model's predicates, within a search budget."""

    def __init__(self, model: XmlElement, fields: PmmlFieldRegistry) -> None:
        self._fields, self.budget = fields, SearchBudget(_MAX_SEARCH_STEPS)
        tests = list(model.iter("SimplePredicate", "SimpleSetPredicate"))
        conditions = [self._parse_condition(test) for test in tests]
        self.space = InputSpace(fields.build_features(), [[condition] for condition in conditions])
        self._boxes = dict(zip(tests, self.space.boxes, strict=True))

    def split_regions(
        self, element: XmlElement, regions: list[RegionMasks]
    ) -> dict[TruthValue, list[RegionMasks]]:
        """Partition `regions` by the truth value of the predicate of `element`, a node or a rule."""
        if (predicate := next(element.iterchildren(*_PREDICATE_TAGS), None)) is None:
            raise create_element_error(element, "it needs a predicate")
        return self._split_by_predicate(predicate, regions)

    def merge_regions(self, regions: Iterable[RegionMasks]) -> list[RegionMasks]:
        """Greedily merge pairs of regions that differ in exactly one feature."""
        merged_regions: list[RegionMasks] = []
        full_region = self.space.full_region
        for region in regions:
            self.budget.consume_steps(1 + len(merged_regions))
            for index, other in enumerate(merged_regions):
                masks = (
                    (
                        input_index,
                        region.get(input_index, full_region[input_index]),
                        other.get(input_index, full_region[input_index]),
                    )
                    for input_index in region | other
                )
                if (
                    len(
                        union_masks := {
                            input_index: mask | other_mask
                            for input_index, mask, other_mask in masks
                            if mask != other_mask
                        }
                    )
                    == 1
                ):
                    merged_regions[index] = other | union_masks
                    break
            else:
                merged_regions.append(region)
        return merged_regions

    def _split_by_predicate(
        self, predicate: XmlElement, regions: list[RegionMasks]
    ) -> dict[TruthValue, list[RegionMasks]]:
        """Partition `regions` by the truth value of `predicate`."""
        self.budget.consume_steps(1 + len(regions))
        if predicate.tag in ("True", "False"):
            return _build_constant_partition(
                TruthValue.TRUE if predicate.tag == "True" else TruthValue.FALSE, regions
            )
        if predicate.tag == "CompoundPredicate":
            return self._split_by_compound_predicate(predicate, regions)
        ((input_index, true_mask),) = self._boxes[predicate].items()
        name = self.space.atoms[input_index].feature.name
        has_replacement = self._fields.get_missing_replacement(name) is not None
        unknown_mask = (
            0 if has_replacement or predicate.get("operator") in _MISSING_OPERATORS else MISSING_BIT
        )
        masks = {
            TruthValue.TRUE: true_mask,
            TruthValue.UNKNOWN: unknown_mask,
            TruthValue.FALSE: ~(true_mask | unknown_mask),
        }
        return {
            truth: [
                subregion
                for region in regions
                if (subregion := self.space.intersect_regions(region, {input_index: mask}))
            ]
            for truth, mask in masks.items()
        }

    def _split_by_compound_predicate(
        self, predicate: XmlElement, regions: list[RegionMasks]
    ) -> dict[TruthValue, list[RegionMasks]]:
        """Partition `regions` by a CompoundPredicate, evaluating its operands from left to right."""
        operator = get_enum_attribute(predicate, "booleanOperator", _SHORT_CIRCUIT_VALUES)
        if not (operands := list(predicate.iterchildren(*_PREDICATE_TAGS))):
            raise create_element_error(predicate, "it needs predicates")
        partition = self._split_by_predicate(operands[0], regions)
        for operand in operands[1:]:
            final_values = _SHORT_CIRCUIT_VALUES[operator]
            next_partition = {
                truth: list(partition[truth]) if truth in final_values else [] for truth in TruthValue
            }
            for previous_truth in (truth for truth in TruthValue if truth not in final_values):
                for truth, subregions in self._split_by_predicate(operand, partition[previous_truth]).items():
                    next_partition[_combine_truth_values(operator, previous_truth, truth)] += subregions
            partition = {
                truth: self.merge_regions(subregions) for truth, subregions in next_partition.items()
            }
        return partition

    def _parse_condition(self, test: XmlElement) -> Condition:
        """Convert a simple predicate to a condition, applying the field's missing value replacement."""
        name = (reference := self._fields.resolve_reference(test)).name
        if test.tag == "SimpleSetPredicate":
            negated = get_enum_attribute(test, "booleanOperator", ("isIn", "isNotIn")) == "isNotIn"
            items = _ARRAY_ITEM.findall(require_child(test, "Array").text or "")
            texts = [bare or quoted.replace('\\"', '"') for quoted, bare in items]
            condition = self._build_membership_condition(test, reference, texts, negated)
        elif (
            op := get_enum_attribute(
                test, "operator", (*_MISSING_OPERATORS, *_ORDERING_OPERATORS, "equal", "notEqual")
            )
        ) in _MISSING_OPERATORS:
            condition = replace(
                self._build_membership_condition(test, reference, [], op == "isNotMissing"),
                matches_missing=op == "isMissing",
            )
        elif op not in _ORDERING_OPERATORS:
            condition = self._build_membership_condition(
                test, reference, [require_attribute(test, "value")], op == "notEqual"
            )
        elif not self._fields.is_numeric(name):
            raise create_unsupported_error(test, f"{op} on the category {name!r}")
        elif test.get("value") in ("INF", "Infinity") and op in ("lessOrEqual", "greaterThan"):
            # scikit-learn uses this threshold to separate missing values from all others.
            condition = self._build_membership_condition(test, reference, [], op == "lessOrEqual")
        else:
            bound = parse_finite_number(test, require_attribute(test, "value"))
            is_inclusive = op in ("lessOrEqual", "greaterThan")  # Whether `bound` is in the lower interval.
            if reference.is_rounded:
                bound, is_inclusive = compute_float32_boundary(
                    round_to_float32(bound) if reference.is_float32 else bound, is_inclusive
                )
            condition = (
                Interval(name, high=bound, high_closed=is_inclusive)
                if op.startswith("less")
                else Interval(name, bound, low_closed=not is_inclusive)
            )
        if (replacement := self._fields.get_missing_replacement(name)) is None:
            return condition
        if isinstance(condition, Interval):
            return replace(
                condition, matches_missing=condition.matches_value(parse_finite_number(test, replacement))
            )
        is_listed = self._fields.register_category(name, test, replacement) in condition.values
        return replace(condition, matches_missing=is_listed != condition.negated)

    def _build_membership_condition(
        self, test: XmlElement, reference: InputReference, texts: list[str], negated: bool
    ) -> Condition:
        """Build the condition that an input is one of `texts`, or none of them if `negated`."""
        name = reference.name
        if texts and reference.is_rounded:
            raise create_unsupported_error(test, f"an equality test on the float field {name!r}")
        if self._fields.is_numeric(name):
            codes = tuple(sorted({parse_finite_number(test, text) for text in texts}))
            return (
                Interval(name, special_codes=codes)
                if negated
                else Interval(name, math.inf, -math.inf, special_codes=codes)
            )
        return CategorySet(
            name, tuple(sorted({self._fields.register_category(name, test, text) for text in texts})), negated
        )


def _build_constant_partition(
    truth: TruthValue, regions: list[RegionMasks]
) -> dict[TruthValue, list[RegionMasks]]:
    """Build the partition that assigns all `regions` to `truth`."""
    return {value: regions if value is truth else [] for value in TruthValue}


def _combine_truth_values(operator: str, first: TruthValue, second: TruthValue) -> TruthValue:
    """Apply `operator` to two truth values. `first` must not be one of its short-circuit values."""
    if operator == "surrogate" or (operator == "xor" and second is TruthValue.UNKNOWN):
        return second
    if operator == "xor":
        return TruthValue.FALSE if first is second else TruthValue.TRUE
    return min(first, second) if operator == "and" else max(first, second)
