"""Translation of a DMN decision table to a TABLE statement."""

from dataclasses import replace

from rulewood.errors import RuleTextError
from rulewood.exchange.dmn.conformance import ConformanceChecker
from rulewood.exchange.dmn.expression_reader import Environment, ExpressionReader
from rulewood.exchange.dmn.feel_parser import create_subset_error
from rulewood.exchange.dmn.flow_builder import FlowBuilder, Term
from rulewood.exchange.dmn.item_types import ItemType, TypeResolver
from rulewood.exchange.dmn.vocabulary import ANY_VALUE, NULL, TRUE
from rulewood.exchange.pmml.elements import XmlElement, create_element_error, require_attribute, require_child
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.policy.steps import TableHitPolicy, TableOutput, TableRow, TableStep

_IS_TRUE = Expression(NodeKind.TESTS, (Expression(NodeKind.COMPARISON_TEST, (TRUE,), ("=",)),))
_SINGLE_OUTPUT_NAME = "result"


class TableReader:
    """Appends decision tables to a flow."""

    def __init__(
        self,
        flow: FlowBuilder,
        types: TypeResolver,
        expressions: ExpressionReader,
        checker: ConformanceChecker,
    ) -> None:
        self._flow, self._types, self._expressions, self._checker = flow, types, expressions, checker

    def read_table(self, table: XmlElement, environment: Environment, result_type: ItemType) -> Term:
        """Translate `table`. Its result is null where an input or an output is outside its listed values."""
        flow, line, rules = self._flow, table.sourceline, table.findall("rule")
        hit_policy, input_clauses, output_clauses = (
            _read_hit_policy(table),
            table.findall("input"),
            table.findall("output"),
        )
        require_child(table, "output")
        subjects = [self._read_input(clause, environment) for clause in input_clauses]
        conditions = [
            self._checker.create_condition(values, subject)
            for clause, subject in zip(input_clauses, subjects, strict=True)
            for values in _list_value_elements(clause, "inputValues")
        ]
        columns, cells, results = [subject.node for subject in subjects], [], []
        for rule in rules:
            input_entries, output_entries = rule.findall("inputEntry"), rule.findall("outputEntry")
            if (len(input_entries), len(output_entries)) != (len(input_clauses), len(output_clauses)):
                raise create_element_error(
                    rule,
                    f"the rule has {len(input_entries)} input and {len(output_entries)} output entries, "
                    f"but the table has {len(input_clauses)} and {len(output_clauses)}",
                )
            cells.append(self._read_cells(input_entries, subjects, columns, environment))
            results.append([self._expressions.read_literal(entry, environment) for entry in output_entries])
        outputs = [
            self._read_output(clause, len(output_clauses) == 1, hit_policy, result_type, environment)
            for clause in output_clauses
        ]
        if len(outputs) > 1 and hit_policy.startswith("collect "):
            raise create_element_error(table, "a table with an aggregation has one output")
        rows = [
            TableRow(
                tuple(tests.get(index, ANY_VALUE) for index in range(len(columns) or 1)),
                tuple(replace(term.require_node(rule.sourceline), line=rule.sourceline) for term in terms),
            )
            for rule, tests, terms in zip(rules, cells, results, strict=True)
        ]
        if not rows:
            raise create_subset_error(line, "a decision table with no rules")
        name = flow.create_unique_name(f"{environment.step_name} table")
        step = TableStep(name, hit_policy, tuple(columns or [TRUE]), tuple(outputs), tuple(rows), line=line)
        result = flow.add_table_step(step, [rule.sourceline for rule in rules])
        for clause, output, terms in zip(output_clauses, outputs, zip(*results, strict=True), strict=True):
            conditions += self._check_output(clause, result, step, output, terms)
        if len(outputs) == 1:
            result = flow.read_member(result, outputs[0].name, line)
            result = replace(result, untyped_paths=flow.unify_types([terms[0] for terms in results]))
        return self._checker.guard_term(result, conditions, line)

    def _read_input(self, clause: XmlElement, environment: Environment) -> Term:
        """Translate the expression of an input column."""
        element = require_child(clause, "inputExpression")
        subject = self._expressions.read_literal(element, environment)
        if subject.node == NULL and not element.findtext("text", "").strip():
            raise create_element_error(element, "the input expression is empty")
        subject.require_node(element.sourceline)
        if subject.untyped_paths:
            self._flow.infer_type(subject, self._types.resolve_type(element).scalar_type)
        return subject

    def _read_cells(
        self,
        entries: list[XmlElement],
        subjects: list[Term],
        columns: list[Expression],
        environment: Environment,
    ) -> dict[int, Expression]:
        """Return a rule's tests by column index. An entry that reads `?` appends a boolean to `columns`."""
        cells = {}
        for index, (entry, subject) in enumerate(zip(entries, subjects, strict=True)):
            tests = self._expressions.read_tests(entry, subject, environment)
            if tests.kind in (NodeKind.TESTS, NodeKind.NEGATED_TESTS):
                cells[index] = tests
                continue
            if tests not in columns[len(subjects) :]:
                columns.append(tests)
            cells[columns.index(tests, len(subjects))] = _IS_TRUE
        return cells

    def _read_output(
        self,
        clause: XmlElement,
        is_single: bool,
        hit_policy: TableHitPolicy,
        result_type: ItemType,
        environment: Environment,
    ) -> TableOutput:
        """Read an output column. Its priorities are its output values, or else its type's allowed values."""
        name = clause.get("name") or (_SINGLE_OUTPUT_NAME if is_single else require_attribute(clause, "name"))
        priorities: tuple[Expression, ...] = ()
        if hit_policy.is_prioritized:
            row_type = result_type.item_type or result_type
            column_type = row_type if is_single else row_type.members.get(name, ItemType())
            elements = [
                *_list_value_elements(clause, "outputValues"),
                *self._types.resolve_type(clause).constraints,
                *column_type.constraints,
            ]
            tests = (
                self._expressions.read_tests(elements[0], self._flow.null, environment)
                if elements
                else ANY_VALUE
            )
            if tests.kind is not NodeKind.TESTS or any(test.names != ("=",) for test in tests.operands):
                raise create_subset_error(elements[0].sourceline, "a priority that is not a single value")
            priorities = tuple(test.operands[0] for test in tests.operands)
        defaults = _list_value_elements(clause, "defaultOutputEntry")
        default = self._expressions.read_literal(defaults[0], environment) if defaults else None
        return TableOutput(name, priorities, default.require_node(clause.sourceline) if default else None)

    def _check_output(
        self, clause: XmlElement, result: Term, step: TableStep, output: TableOutput, terms: tuple[Term, ...]
    ) -> list[Expression]:
        """List the conditions for the column `output` of `result` to be among its output values."""
        line = clause.sourceline
        self._flow.unify_types(terms)
        for term in terms:
            if term.untyped_paths:
                self._flow.infer_type(term, self._types.resolve_type(clause).scalar_type)
        if not (elements := _list_value_elements(clause, "outputValues")):
            return []
        unproven_terms = [
            term for term in terms if not self._checker.is_always_allowed(term.value, elements[0], term.node)
        ]
        if not unproven_terms:
            return []
        if not step.hit_policy.is_single_hit:
            construct = f"an output of a {step.hit_policy} table that can be outside its output values"
            raise create_subset_error(line, construct)
        column = self._flow.read_member(result, output.name, line)
        return self._checker.list_conditions(column, ItemType(constraints=tuple(elements)), line)


def _list_value_elements(clause: XmlElement, tag: str) -> list[XmlElement]:
    """List the children of `clause` that have `tag` and a text. Some editors write empty ones."""
    return [element for element in clause.findall(tag) if element.findtext("text", "").strip()]


def _read_hit_policy(table: XmlElement) -> TableHitPolicy:
    """Read the hit policy and the aggregation of `table`."""
    name = table.get("hitPolicy", "UNIQUE")
    if name == "COLLECT":
        name = f"{name} {table.get('aggregation', '')}".strip()
    if name.lower() not in list(TableHitPolicy):
        raise RuleTextError(table.sourceline, 1, f"there is no hit policy {name[:60]!r}")
    return TableHitPolicy(name.lower())
