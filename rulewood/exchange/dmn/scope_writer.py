"""Translation of the fields, expressions and tables of one flow to standard FEEL."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TypeAlias

from rulewood.core.schema import Feature
from rulewood.errors import ModelError
from rulewood.exchange.dmn.cells import convert_condition, create_date, create_equality_tests
from rulewood.exchange.dmn.document import DmnDocument, TypedExpression, read_member
from rulewood.exchange.dmn.feature_writer import (
    create_trim,
    mask_expression,
    write_category_text,
    write_feature,
)
from rulewood.exchange.dmn.vocabulary import (
    ANY_VALUE,
    NULL,
    combine_conditions,
    create_call,
    create_literal,
    create_member,
    create_membership,
    create_operation,
)
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.compiler import MIRRORED_OPERATORS, ExpressionCompiler, get_date_constant
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import Scalar, ScalarType, Structure, Value
from rulewood.flows.cell_conditions import convert_tests
from rulewood.flows.conversions import SCALAR_TYPES
from rulewood.flows.scope import FlowScope
from rulewood.flows.table_compiler import order_rows
from rulewood.policy.steps import TableHitPolicy, TableOutput, TableRow, TableStep


@dataclass(frozen=True)
class Record:
    """A structure whose members are separate FEEL expressions."""

    members: Mapping[str, Expression]
    write_structure: Callable[[], Expression]
    """Returns the expression of the whole structure."""


Binding: TypeAlias = Expression | Record
_Locals: TypeAlias = Mapping[str, tuple[Expression, Value]]
_NO_LOCALS: _Locals = {}


class ScopeWriter:
    """Writes the values of a compiled `FlowScope`.

    Attributes:
        bindings: The FEEL of each step that has been written.
        result_columns: The FEEL of each column of the implicit model.
    """

    def __init__(
        self,
        document: DmnDocument,
        prefix: str,
        scope: FlowScope,
        builder: ProgramBuilder,
        read_source: Callable[[str], TypedExpression],
        sources: Sequence[Expression],
    ) -> None:
        """Prepare to write `scope`.

        Args:
            document: The document being written.
            prefix: The start of the name of each decision that is added.
            scope: The compiled values, which give the types.
            builder: The program in which `scope` is compiled.
            read_source: Returns the FEEL of an input, by name.
            sources: Every expression of the flow.
        """
        self._document, self._prefix, self.scope, self._builder = document, prefix, scope, builder
        self.read_source, self._sources = read_source, sources
        self.bindings: dict[str, Binding] = {}
        self.result_columns: dict[str, Expression] = {}
        self._features: list[tuple[Feature, TypedExpression]] = []
        self._read_field = cache(self._write_field)

    def read_feature(self, feature: Feature) -> TypedExpression:
        """Return the input of the same name, encoded as `feature`."""
        for known_feature, expression in self._features:
            if known_feature is feature:
                return expression
        self._features.append(
            (feature, write_feature(self._document, feature, self.read_source(feature.name)))
        )
        return self._features[-1][1]

    def read_value(self, name: str) -> TypedExpression | None:
        """Return the scalar that a step or the implicit model computes under the dotted `name`, or None."""
        if not isinstance(value := self.scope.find_computed_value(name), Scalar):
            return None
        parts = name.split(".")
        for length in range(len(parts), 0, -1):
            prefix = ".".join(parts[:length])
            if binding := self.bindings.get(prefix) or self.result_columns.get(prefix):
                member_path, parent = parts[length:], self.scope.find_computed_value(prefix)
                if isinstance(parent, Structure) and ".".join(member_path) in parent.members:
                    member_path = [".".join(member_path)]
                return TypedExpression(_read_path(binding, member_path), value.type)
        return None

    def write_expression(self, node: Expression, local_values: _Locals = _NO_LOCALS) -> Expression:
        """Translate `node`, in which `local_values` are the earlier members of the enclosing structures."""
        operands = node.operands
        match node.kind:
            case NodeKind.NAME:
                return self._write_name(node.names, local_values)
            case NodeKind.STRUCTURE:
                return self._write_structure(node, local_values)
            case NodeKind.IN if self._find_category(operands[0], local_values):
                return self._write_category_tests(operands[0], operands[1], local_values)
            case kind if kind in MIRRORED_OPERATORS:
                if comparison := self._write_category_comparison(
                    kind, operands[0], operands[1], local_values
                ):
                    return comparison
        if (day_number := get_date_constant(node)) is not None:
            return create_date(day_number) if day_number == day_number else NULL
        operands = tuple(self.write_expression(operand, local_values) for operand in operands)
        if node.kind is NodeKind.MEMBER:
            return read_member(operands[0], node.names[0])
        return (
            self._write_call(node.names[0], operands)
            if node.kind is NodeKind.CALL
            else replace(node, operands=operands)
        )

    def write_table(self, step: TableStep) -> Binding:
        """Add the decision table of `step`. DMN gives a table with one output no structure around it."""
        columns = {index: self._write_column(node) for index, node in enumerate(step.inputs)}
        extra_columns: dict[Expression, int] = {}
        cells = [dict(self._iter_cells(step, row, extra_columns)) for row in step.rows]
        inputs = (*columns.values(), *extra_columns)
        rows = tuple(
            TableRow(
                tuple(tests.get(index, ANY_VALUE) for index in range(len(inputs))),
                tuple(map(self.write_expression, row.outputs)),
            )
            for tests, row in zip(cells, step.rows, strict=True)
        )
        outputs = tuple(
            TableOutput(
                output.name,
                tuple(
                    map(self.write_expression, output.priorities if step.hit_policy.is_prioritized else ())
                ),
                output.default and self.write_expression(output.default),
            )
            for output in step.outputs
        )
        table, name = replace(step, inputs=inputs, outputs=outputs, rows=rows), self._prefix + step.name
        add_decision, create_structure = self._document.add_decision, self._document.create_structure
        if step.hit_policy.startswith("collect "):
            members = {
                output.name: add_decision(
                    f"{name} {output.name}" if len(outputs) > 1 else name,
                    replace(
                        table,
                        outputs=(output,),
                        rows=tuple(TableRow(row.tests, (row.outputs[index],)) for row in rows),
                    ),
                )
                for index, output in enumerate(outputs)
            }
            presences = [create_operation(NodeKind.NOT_EQUAL, node, NULL) for node in members.values()]
            presence = combine_conditions(NodeKind.OR, presences)
            return Record(members, lambda: mask_expression(presence, create_structure(members)))
        if len(outputs) > 1:
            return add_decision(name, table)
        write_structure = cache(partial(self._write_structure_table, table, order_rows(step)))
        return Record({outputs[0].name: add_decision(name, table)}, write_structure)

    def _write_structure_table(self, table: TableStep, row_order: Sequence[int]) -> Expression:
        """Add a copy of a table with one output, in which each output entry is a context of that output."""
        (output,), hit_policy = table.outputs, table.hit_policy
        if hit_policy.is_prioritized:
            hit_policy = TableHitPolicy.FIRST if hit_policy.is_single_hit else TableHitPolicy.RULE_ORDER

        def create_context(node: Expression) -> Expression:
            return self._document.create_structure({output.name: node})

        rows = (table.rows[index] for index in row_order)
        table = replace(
            table,
            hit_policy=hit_policy,
            outputs=(TableOutput(output.name, (), output.default and create_context(output.default)),),
            rows=tuple(TableRow(row.tests, (create_context(row.outputs[0]),)) for row in rows),
        )
        return self._document.add_decision(f"{self._prefix}{table.name} context", table)

    def _write_column(self, node: Expression) -> Expression:
        """Translate the input expression of a table."""
        category = self._find_category(node, {})
        return self._read_category(category) if category else self.write_expression(node)

    def _iter_cells(
        self, step: TableStep, row: TableRow, extra_columns: dict[Expression, int]
    ) -> Iterator[tuple[int, Expression]]:
        """Yield the column index and tests of each cell. One that needs a boolean adds to `extra_columns`."""
        for index, (node, tests) in enumerate(zip(step.inputs, row.tests, strict=True)):
            if not tests.operands or (category := self._find_category(node, {})) is None:
                yield index, self.write_expression(tests)
            elif (conditions := convert_tests("", category, tests)) and (
                cell := convert_condition(conditions[0], ScalarType.TEXT)
            ):
                yield index, cell
            else:
                condition = self._write_category_tests(node, tests, {})
                column_index = extra_columns.setdefault(condition, len(step.inputs) + len(extra_columns))
                yield column_index, create_equality_tests([True]) or ANY_VALUE

    def _compile_expression(self, node: Expression, local_values: _Locals) -> Value:
        """Return the static type of `node`."""
        values = {name: value for name, (_, value) in local_values.items()}
        return ExpressionCompiler(self._builder, self.scope, values).compile_expression(node)

    def _find_category(self, node: Expression, local_values: _Locals) -> Scalar | None:
        """Return the value of `node` if it is a category field, which compares by its codes."""
        if node.kind not in (NodeKind.NAME, NodeKind.MEMBER):
            return None
        value = self._compile_expression(node, local_values)
        return value if isinstance(value, Scalar) and value.category else None

    def _read_category(self, value: Scalar) -> Expression:
        """Return the canonical category of `value`, a result of `_find_category`."""
        assert value.category
        return self.read_feature(value.category.get_feature()).node

    def _write_category_comparison(
        self, operator: str, left: Expression, right: Expression, local_values: _Locals
    ) -> Expression | None:
        """Translate a comparison of a category field with a literal. Return None for any other."""
        if left.kind is NodeKind.LITERAL:
            operator, left, right = MIRRORED_OPERATORS[operator], right, left
        if right.kind is not NodeKind.LITERAL or (value := self._find_category(left, local_values)) is None:
            return None
        assert value.category
        category, categories = self._read_category(value), value.category.get_feature().categories
        if right.value is None:
            return create_operation(NodeKind(operator), category, NULL)
        code = int(value.category.encode_literal(right))
        if operator in ("=", "!="):
            return create_operation(NodeKind(operator), category, create_literal(categories[code]))
        matches = (
            categories[: code + ("=" in operator)]
            if "<" in operator
            else categories[code + ("=" not in operator) :]
        )
        known_tests, tests = create_equality_tests(categories), create_equality_tests(matches)
        result = create_membership(category, tests) if tests else create_literal(False)
        return mask_expression(known_tests and create_membership(category, known_tests), result)

    def _write_category_tests(
        self, subject: Expression, tests: Expression, local_values: _Locals
    ) -> Expression:
        """Translate unary tests of a category field to a boolean expression."""
        alternatives = [
            combine_conditions(
                NodeKind.AND,
                [
                    self.write_expression(
                        create_operation(NodeKind(operator), subject, operand), local_values
                    )
                    for operator, operand in zip(test.names, test.operands, strict=True)
                ],
            )
            for test in tests.operands
        ]
        result = combine_conditions(NodeKind.OR, alternatives)
        return create_call("not", result) if tests.kind is NodeKind.NEGATED_TESTS else result

    def _write_structure(self, node: Expression, local_values: _Locals) -> Expression:
        """Translate a structure literal. Each member that is not a name or a literal becomes a decision."""
        local_values, members = dict(local_values), {}
        for name, operand in zip(node.names, node.operands, strict=True):
            members[name] = self._document.bind_expression(
                self._prefix + name, self.write_expression(operand, local_values)
            )
            local_values[name] = members[name], self._compile_expression(operand, local_values)
        return self._document.create_structure(members)

    def _write_call(self, name: str, arguments: Sequence[Expression]) -> Expression:
        """Translate a call. A function that FEEL lacks is expanded."""
        match name:
            case "coalesce":
                result = arguments[-1]
                for argument in reversed(arguments[:-1]):
                    node = self._document.bind_expression(f"{self._prefix}candidate", argument)
                    result = create_operation(
                        NodeKind.IF, create_operation(NodeKind.NOT_EQUAL, node, NULL), node, result
                    )
                return result
            case "round":
                return create_call("round half up", *[*arguments, create_literal(0.0)][:2])
            case "trim":
                return create_trim(arguments[0])
            case "days_between":
                return create_member(create_operation(NodeKind.SUBTRACT, *arguments[::-1]), "days")
            case "years_between" | "months_between":
                period = create_call("years and months duration", *arguments)
                years = create_member(period, "years")
                whole_years = create_operation(NodeKind.MULTIPLY, years, create_literal(12.0))
                months = create_operation(NodeKind.ADD, whole_years, create_member(period, "months"))
                return years if name == "years_between" else months
        return create_call(name, *arguments)

    def _write_name(self, parts: Sequence[str], local_values: _Locals) -> Expression:
        """Translate a dotted name, whose longest prefix that is a value is followed by members."""
        if parts[0] in local_values:
            return _read_path(local_values[parts[0]][0], parts[1:])
        for length in range(len(parts), 0, -1):
            if binding := self._find_binding(".".join(parts[:length])):
                return _read_path(binding, parts[length:])
        raise ModelError(f"DMN export cannot find the value {'.'.join(parts)!r}.")

    def _find_binding(self, name: str) -> Binding | None:
        """Return the FEEL of `name`, with the precedence of `FlowScope.find_value`."""
        if name in self.bindings:
            return self.bindings[name]
        if name in self.scope.fields:
            return self._read_field(name)
        if name in self.result_columns or not isinstance(record := self.scope.find_value(name), Structure):
            return self.result_columns.get(name)
        return self._document.create_structure(
            {key: self._write_name([name, key], {}) for key in record.members}
        )

    def _write_field(self, name: str) -> Expression:
        """Translate the value that an expression reads from the field `name`."""
        feature = self.scope.fields[name]
        node = self.read_feature(feature).node
        if feature.kind in SCALAR_TYPES:
            return node
        return write_category_text(self._document, feature, node, self._text_constants)

    @cached_property
    def _text_constants(self) -> list[str]:
        """The string literals of the flow."""
        nodes = list(self._sources)
        for node in nodes:
            nodes.extend(node.operands)
        return list(dict.fromkeys(node.value for node in nodes if isinstance(node.value, str)))


def _read_path(binding: Binding, member_names: Sequence[str]) -> Expression:
    """Return the FEEL for the nested member of `binding` at `member_names`."""
    if isinstance(binding, Record):
        if not member_names:
            return binding.write_structure()
        binding, member_names = binding.members[member_names[0]], member_names[1:]
    for name in member_names:
        binding = read_member(binding, name)
    return binding
