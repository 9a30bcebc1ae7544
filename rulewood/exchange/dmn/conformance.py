"""Conformance of values to their declared types and allowed values. DMN makes any other value null."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rulewood.errors import RuleTextError
from rulewood.exchange.dmn.feel_operations import FeelOperations
from rulewood.exchange.dmn.feel_parser import create_subset_error
from rulewood.exchange.dmn.flow_builder import FlowBuilder, Term
from rulewood.exchange.dmn.item_types import ItemType
from rulewood.exchange.dmn.vocabulary import (
    NULL,
    TRUE,
    combine_conditions,
    create_membership,
    create_operation,
)
from rulewood.exchange.pmml.elements import XmlElement
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import Scalar, ScalarType, Structure, Value, ValueList, describe_type
from rulewood.flows.cell_conditions import convert_tests
from rulewood.rules.conditions import Interval


class ConformanceChecker:
    """Builds the conditions under which a term conforms to a type."""

    def __init__(self, flow: FlowBuilder, read_tests: Callable[[XmlElement, Term], Expression]) -> None:
        """`read_tests` translates an element's unary tests of a term, to tests or to a boolean expression."""
        self._flow, self._read_tests, self._operations = flow, read_tests, FeelOperations(flow)

    def coerce_term(
        self, term: Term, item_type: ItemType, name: str, line: int
    ) -> tuple[Term, list[Expression]]:
        """Apply DMN's conversions to and from a singleton list, and list the conditions for conformance."""
        flow, value = self._flow, term.value
        flow.infer_type(term, item_type.scalar_type)
        if term.unsupported_name or term.scalar_type is ScalarType.NULL:
            return term, []
        if item_type.unsupported_name:
            raise create_subset_error(line, item_type.unsupported_name)
        if item_type.item_type and not isinstance(value, ValueList):
            term, conditions = self.coerce_term(term, item_type.item_type, name, line)
            term = flow.bind_term(name, term, line)
            singleton = flow.apply_node(Expression(NodeKind.LIST, line=line), [term])
            return self.guard_term(
                singleton, [create_operation(NodeKind.NOT_EQUAL, term.node, NULL)], line
            ), conditions
        if isinstance(value, ValueList) and (item_type.scalar_type or item_type.members):
            if len(term.items) != 1:
                raise create_subset_error(line, "a list whose declared type is not a collection")
            return self.coerce_term(term.items[0], item_type, name, line)
        if mismatch := self._find_mismatch(value, item_type, line):
            self._operations.convert_type_error(RuleTextError(line, 1, mismatch), [term])
            return flow.null, [NULL]
        if not self._has_runtime_checks(value, item_type, line):
            return term, []
        term = flow.bind_term(f"{name}: unchecked", term, line)
        return term, self.list_conditions(term, item_type, line)

    def conform_term(self, term: Term, item_type: ItemType, name: str, line: int) -> Term:
        """Return `term` where it conforms to `item_type`, and null elsewhere."""
        return self.guard_term(*self.coerce_term(term, item_type, name, line), line)

    def guard_term(self, term: Term, conditions: Sequence[Expression], line: int) -> Term:
        """Return `term` where all of `conditions` are true, and null elsewhere."""
        if not conditions:
            return term
        condition = self._flow.create_term(combine_conditions(NodeKind.AND, list(dict.fromkeys(conditions))))
        return self._operations.apply_operator(
            Expression(NodeKind.IF, line=line), [condition, term, self._flow.null]
        )

    def list_conditions(self, term: Term, item_type: ItemType, line: int) -> list[Expression]:
        """List the conditions for `term` and its members to be null or among their allowed values."""
        if not self._has_runtime_checks(term.value, item_type, line):
            return []
        if isinstance(term.value, ValueList):
            raise create_subset_error(line, "a check of a list's computed items against allowed values")
        is_null = create_operation(NodeKind.EQUAL, term.node, NULL)
        conditions = [
            create_operation(NodeKind.OR, is_null, self.create_condition(element, term))
            for element in item_type.constraints
            if not self.is_always_allowed(term.value, element)
        ]
        for name, member_type in item_type.members.items():
            if isinstance(term.value, Structure) and name in term.value.members:
                member = term.members.get(name) or self._flow.read_member(term, name, line)
                conditions += self.list_conditions(member, member_type, line)
        return conditions

    def create_condition(self, element: XmlElement, term: Term) -> Expression:
        """Return the condition that `term` passes the unary tests of `element`."""
        tests = self._read_tests(element, term)
        if tests.kind not in (NodeKind.TESTS, NodeKind.NEGATED_TESTS):
            return tests
        return create_membership(term.node, tests) if tests.operands else TRUE

    def is_always_allowed(self, value: Value, element: XmlElement, node: Expression = NULL) -> bool:
        """Return whether `value` is null or passes the tests of `element`. `node` can be its literal."""
        if not isinstance(value, Scalar):
            return False
        if value.type is ScalarType.NULL:
            return True
        tests = self._read_tests(element, replace(self._flow.null, value=value))
        if tests.kind is not NodeKind.TESTS:
            return False
        if isinstance(number := node.value, float | bool):
            conditions = convert_tests("", value, tests) or []
            return any(
                item.matches_value(number)
                if isinstance(item, Interval)
                else (str(number).lower() in item.values) != item.negated
                for item in conditions
            )
        constants = {test.operands[0].value for test in tests.operands if test.names == ("=",)}
        return not tests.operands or (value.possible_texts is not None and value.possible_texts <= constants)

    def _has_runtime_checks(self, value: Value, item_type: ItemType, line: int) -> bool:
        """Return whether `value` or a value inside it can be outside its allowed values."""
        return any(
            not self.is_always_allowed(part, element)
            for part, part_type in self._list_parts(value, item_type, line)
            for element in part_type.constraints
        )

    def _find_mismatch(self, value: Value, item_type: ItemType, line: int) -> str | None:
        """Describe the first difference between the static type of `value` and `item_type`."""
        for part, part_type in self._list_parts(value, item_type, line):
            if part_type.scalar_type:
                expected = describe_type(Scalar(part_type.scalar_type, 0))
            else:
                expected = "a structure" if part_type.members else "a list" if part_type.item_type else ""
            if expected and describe_type(part) not in (expected, ScalarType.NULL):
                return f"the declared type is {expected}, but the value is {describe_type(part)}"
        return None

    def _list_parts(self, value: Value, item_type: ItemType, line: int) -> list[tuple[Value, ItemType]]:
        """Pair `value` and each value inside it with its declared type."""
        parts = [(value, item_type)]
        for part, part_type in parts:
            self._flow.count_operation(line)
            if isinstance(part, Structure):
                parts.extend(
                    (part.members[name], item)
                    for name, item in part_type.members.items()
                    if name in part.members
                )
            elif isinstance(part, ValueList) and part_type.item_type:
                parts.extend((item, part_type.item_type) for item in part.items)
        return parts
