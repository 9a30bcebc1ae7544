"""Binding of a decision table's cells to conditions on its input columns."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

from rulewood.core.schema import Feature, create_boolean_feature
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.compiler import ExpressionCompiler
from rulewood.expressions.formatting import format_expression
from rulewood.expressions.instructions import Register
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import Scalar, ScalarType
from rulewood.flows.cell_conditions import convert_tests
from rulewood.flows.context import BoundTable
from rulewood.flows.conversions import create_tested_feature, emit_tested_value
from rulewood.policy.steps import TableHitPolicy, TableStep
from rulewood.rules.analysis.region_search import IntersectionIndex
from rulewood.rules.analysis.regions import InputSpace, iter_set_bits
from rulewood.rules.conditions import CategorySet, Condition, intersect_conditions

_MAX_BOXES_PER_ROW = 16
_TEST_KINDS = (NodeKind.TESTS, NodeKind.NEGATED_TESTS, NodeKind.COMPARISON_TEST, NodeKind.RANGE_TEST)


def format_value_name(expression: Expression) -> str:
    """Return the name under which conditions test `expression`: its dotted name, or else its text."""
    return ".".join(expression.names) if expression.kind is NodeKind.NAME else format_expression(expression)


def bind_table(
    builder: ProgramBuilder, compiler: ExpressionCompiler, step: TableStep, step_name: str
) -> tuple[BoundTable, list[Register]]:
    """Convert the input cells of `step` to conditions, and return the register of each feature too."""
    names = list(map(format_value_name, step.inputs))
    subjects = list(map(compiler.compile_expression, step.inputs))
    opaque_registers: dict[str, Register] = {}

    @cache
    def bind_opaque_cell(column: int, tests: Expression) -> list[Condition]:
        """Compute the cell's result as a boolean feature, and return the condition that it is true."""
        name = f"{names[column]} in ({format_expression(tests)})"
        opaque_registers[name] = compiler.compile_tests(subjects[column], tests)
        return [CategorySet(name, ("true",))]

    @cache
    def bind_cell(column: int, tests: Expression) -> list[Condition]:
        """Return the alternative conditions of a cell."""
        subject = subjects[column]
        constant_tests = _inline_constants(builder, compiler, tests)
        conditions = (
            convert_tests(names[column], subject, constant_tests) if isinstance(subject, Scalar) else None
        )
        return conditions or bind_opaque_cell(column, tests)

    boxes: list[tuple[Condition, ...]] = []
    box_rows: list[int] = []
    for row_index, row in enumerate(step.rows):
        cells, box_count = [], 1
        for column, tests in enumerate(row.tests):
            if tests.operands:
                conditions = bind_cell(column, tests)
                if box_count * len(conditions) > _MAX_BOXES_PER_ROW:
                    conditions = bind_opaque_cell(column, tests)
                cells.append(conditions)
                box_count *= len(conditions)
        boxes += map(_merge_conditions, product(*cells))
        box_rows += [row_index] * box_count
    tested_categories: dict[str, set[str]] = {}
    for condition in {condition for box in boxes for condition in box}:
        categories = tested_categories.setdefault(condition.feature, set())
        categories.update(condition.values if isinstance(condition, CategorySet) else ())
    columns = {
        name: _bind_column(builder, name, subject, tested_categories[name])
        for name, subject in zip(names, subjects, strict=True)
        if name in tested_categories and isinstance(subject, Scalar)
    }
    columns |= {name: (create_boolean_feature(name), register) for name, register in opaque_registers.items()}
    features = tuple(feature for feature, _ in columns.values())
    table = BoundTable(step_name, step, features, frozenset(opaque_registers), tuple(boxes), tuple(box_rows))
    return table, [register for _, register in columns.values()]


def _inline_constants(builder: ProgramBuilder, compiler: ExpressionCompiler, node: Expression) -> Expression:
    """Replace each operand of the unary tests `node` that names a constant number with that number."""
    if node.kind is NodeKind.NAME:
        value = compiler.compile_expression(node)
        if isinstance(value, Scalar) and value.type is ScalarType.NUMBER:
            constant = builder.constant_values.get(value.register)
            return (
                node if constant is None else replace(node, kind=NodeKind.LITERAL, names=(), value=constant)
            )
    elif node.kind in _TEST_KINDS:
        return replace(
            node, operands=tuple(_inline_constants(builder, compiler, item) for item in node.operands)
        )
    return node


def _bind_column(
    builder: ProgramBuilder, name: str, subject: Scalar, tested_categories: set[str]
) -> tuple[Feature, Register]:
    """Return the feature of an input column, and the register that holds its encoded value."""
    if subject.category:
        return replace(subject.category.get_feature(), name=name), subject.category.register
    feature = create_tested_feature(name, subject)
    feature = replace(feature, categories=tuple(sorted({*feature.categories, *tested_categories})))
    return feature, emit_tested_value(builder, subject, feature)


def _merge_conditions(conditions: tuple[Condition, ...]) -> tuple[Condition, ...]:
    """Intersect the `conditions` on each feature, since two columns can have the same input."""
    merged: dict[str, Condition] = {}
    for condition in conditions:
        previous = merged.get(condition.feature)
        merged[condition.feature] = intersect_conditions(previous, condition) if previous else condition
    return tuple(merged.values())


def iter_conflicting_rows(table: BoundTable) -> Iterator[tuple[int, int, dict[str, float | str | None]]]:
    """Yield the pairs of row indexes that overlap against a `unique` or `any` hit policy, with an example.

    Rows that have an opaque cell are skipped, because their overlap cannot be confirmed.
    """
    if table.step.hit_policy not in (TableHitPolicy.UNIQUE, TableHitPolicy.ANY):
        return
    transparent_boxes = [
        (row_index, box)
        for row_index, box in zip(table.box_rows, table.boxes, strict=True)
        if table.opaque_names.isdisjoint(condition.feature for condition in box)
    ]
    space, rows = InputSpace(table.features, [box for _, box in transparent_boxes]), table.step.rows
    find_intersecting = IntersectionIndex(space, space.boxes)
    compatible_boxes: dict[object, int] = {}
    is_any = table.step.hit_policy is TableHitPolicy.ANY
    keys = [rows[index].outputs if is_any else index for index, _ in transparent_boxes]
    for box_index, (region, key) in enumerate(zip(space.boxes, keys, strict=True)):
        compatible_boxes[key] = compatible_boxes.get(key, 0) | 1 << box_index
        for other in iter_set_bits(find_intersecting(region) & (1 << box_index) - 1 & ~compatible_boxes[key]):
            if (overlap := space.intersect_regions(space.boxes[other], region)) is not None:
                example = {
                    name: value
                    for name, value in space.build_example(overlap).items()
                    if name not in table.opaque_names
                }
                yield transparent_boxes[other][0], transparent_boxes[box_index][0], example
