"""Compilation of a decision table: matching its rows, and combining their outputs by the hit policy."""

import sys
from collections.abc import Sequence
from functools import cache

from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.compiler import ExpressionCompiler, compile_literal
from rulewood.expressions.formatting import format_expression
from rulewood.expressions.instructions import MatchTable, Opcode, Register
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import (
    Scalar,
    ScalarType,
    Structure,
    Value,
    ValueList,
    merge_values,
    select_value,
)
from rulewood.flows.context import BoundTable
from rulewood.policy.steps import TableHitPolicy, TableStep

_AGGREGATIONS = {
    TableHitPolicy.COLLECT_SUM: (Opcode.ADD, 0.0),
    TableHitPolicy.COLLECT_COUNT: (Opcode.ADD, 0.0),
    TableHitPolicy.COLLECT_MIN: (Opcode.MIN, sys.float_info.max),
    TableHitPolicy.COLLECT_MAX: (Opcode.MAX, -sys.float_info.max),
}
"""The operation of each aggregating hit policy, and its identity element."""


class TableCompiler:
    """Emits the instructions of one table.

    Attributes:
        hits: Registers that hold the index of a row that gave the result, or null.
        value: A structure of the output columns, or a list of them if the hit policy lists every hit.
    """

    def __init__(
        self,
        builder: ProgramBuilder,
        compiler: ExpressionCompiler,
        table: BoundTable,
        operands: Sequence[Register],
        allows_overlap: bool,
    ) -> None:
        """Compile `table`, whose features are in `operands`.

        `allows_overlap` is whether the parser has not refused rows that conflict under the hit policy.
        """
        self._builder, self._compiler, self._table, self._operands = builder, compiler, table, operands
        self._step, self._compile_cell = table.step, cache(compiler.compile_expression)
        self._boxes_by_row: list[list[int]] = [[] for _ in table.step.rows]
        for box_index, row_index in enumerate(table.box_rows):
            self._boxes_by_row[row_index].append(box_index)
        self.hits: list[Register] = []
        if table.step.hit_policy.is_single_hit:
            self.value = self._compile_single_hit(allows_overlap or bool(table.opaque_names))
        else:
            self.value = self._compile_multiple_hits()

    def _emit_matches(self, row_groups: Sequence[Sequence[int]]) -> list[Register]:
        """For each group of row indexes, emit the first whose row holds."""
        builder, table = self._builder, self._table
        groups = [[box for row in rows for box in self._boxes_by_row[row]] for rows in row_groups]
        argument = MatchTable(table.features, table.boxes, groups)
        first = builder.emit(Opcode.MATCH, *self._operands, argument=argument, result_count=len(groups))
        matches = range(first, first + len(groups))
        if len(table.boxes) == len(self._boxes_by_row):
            return list(matches)
        if len(groups) <= 2:
            return [builder.emit_lookup(match, table.box_rows) for match in matches]
        return [  # Each group is one row.
            builder.emit_lookup(match, [], rows[0]) for match, rows in zip(matches, row_groups, strict=True)
        ]

    def _compile_single_hit(self, checks_conflicts: bool) -> Value:
        """Pick the outputs of one row. If `checks_conflicts`, conflicting rows give null."""
        builder, step = self._builder, self._step
        order, classes = order_rows(step), list(range(len(step.rows)))
        if step.hit_policy is TableHitPolicy.ANY:
            first_rows: dict[object, int] = {}
            classes = [first_rows.setdefault(row.outputs, index) for index, row in enumerate(step.rows)]
            order.sort(key=classes.__getitem__)
        if checks_conflicts and step.hit_policy in (TableHitPolicy.UNIQUE, TableHitPolicy.ANY):
            first_hit, last_hit = self._emit_matches([order, order[::-1]])
            is_consistent = builder.emit(
                Opcode.EQUAL, builder.emit_lookup(first_hit, classes), builder.emit_lookup(last_hit, classes)
            )
            hit = builder.emit_mask(is_consistent, first_hit)
        else:
            hit = first_hit = self._emit_matches([order])[0]
        self.hits.append(hit)
        members = {}
        for column, output in enumerate(step.outputs):
            cells = [row.outputs[column] for row in step.rows]
            members[output.name] = merge_values(
                builder,
                list(map(self._compile_cell, cells)),
                cells,
                lambda items: builder.emit_pick(hit, items),
            )
        return self._apply_defaults(Structure(members, builder.emit_is_present(hit)), first_hit)

    def _compile_multiple_hits(self) -> Value:
        """List or aggregate the outputs of every row that holds."""
        builder, step = self._builder, self._step
        order = order_rows(step)
        self.hits = self._emit_matches([[row] for row in order])
        presences, any_hit = list(map(builder.emit_is_present, self.hits)), builder.emit_coalesce(self.hits)
        has_hit, names = builder.emit_is_present(any_hit), [output.name for output in step.outputs]
        if step.hit_policy not in _AGGREGATIONS:
            for cells in zip(*(row.outputs for row in step.rows), strict=True):  # This checks the types.
                merge_values(builder, list(map(self._compile_cell, cells)), cells, lambda items: items[0])
            items = (
                dict(zip(names, map(self._compile_cell, step.rows[row].outputs), strict=True))
                for row in order
            )
            return self._apply_defaults(
                ValueList(tuple(map(Structure, items)), tuple(presences), has_hit), any_hit
            )
        opcode, identity = _AGGREGATIONS[step.hit_policy]
        is_count, members = step.hit_policy is TableHitPolicy.COLLECT_COUNT, {}
        for column, name in enumerate(names):
            terms = [
                builder.emit(
                    Opcode.SELECT,
                    presence,
                    presence
                    if is_count
                    else self._compiler.compile_scalar(row.outputs[column], ScalarType.NUMBER),
                    builder.emit_constant(identity),
                )
                for presence, row in zip(presences, step.rows, strict=True)
            ]
            total = builder.emit_reduction(opcode, terms)
            members[name] = Scalar(
                ScalarType.NUMBER, total if is_count else builder.emit_mask(has_hit, total)
            )
        return self._apply_defaults(Structure(members, None if is_count else has_hit), any_hit)

    def _apply_defaults(self, value: Value, any_hit: Register) -> Value:
        """Replace `value` with the default outputs where `any_hit` is null."""
        builder, outputs = self._builder, self._step.outputs
        if not (nodes := [output.default for output in outputs if output.default]):
            return value
        defaults: Value = Structure(
            {
                output.name: self._compile_cell(output.default)
                if output.default
                else compile_literal(builder, None)
                for output in outputs
            }
        )
        if isinstance(value, ValueList):
            defaults = ValueList((defaults,), (None,))
        return select_value(builder, builder.emit_is_present(any_hit), [value, defaults], nodes[:1] * 2)


def order_rows(step: TableStep) -> list[int]:
    """Return the row indexes, ranked by their outputs if the hit policy has priorities."""
    order = list(range(len(step.rows)))
    if not step.hit_policy.is_prioritized:
        return order
    ranks = [{value: rank for rank, value in enumerate(output.priorities)} for output in step.outputs]
    if not any(ranks):
        raise step.create_error(
            f'{step.hit_policy} needs an output that lists its values, as in grade {{"A", "B"}}'
        )

    def get_rank(column_ranks: dict[Expression, int], cell: Expression) -> int:
        """Return the priority of an output cell. Null is the lowest."""
        if column_ranks and cell not in column_ranks and cell != Expression(NodeKind.LITERAL):
            raise cell.create_error(
                f"{format_expression(cell)} is not among the values that its column lists"
            )
        return column_ranks.get(cell, len(column_ranks))

    return sorted(order, key=lambda row: list(map(get_rank, ranks, step.rows[row].outputs)))
