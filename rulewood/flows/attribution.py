"""Counterfactual attribution, which finds the models whose results decide a rule's conditions.

A condition that reads a model's result need not depend on it: the other side of an OR can hold, or a table's
row can test only the income. So the tested values are computed again with a favorable result of each model.
"""

import math
from collections.abc import Mapping, Sequence

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.output_columns import ColumnRole, list_predictor_columns
from rulewood.core.trained_model import TrainedModel
from rulewood.expressions.instructions import Opcode, Register
from rulewood.flows.context import FlowContext
from rulewood.flows.decision_compiler import DecisionCompiler
from rulewood.rules.analysis.regions import iter_set_bits
from rulewood.rules.conditions import Condition

_EXTREME_NUMBER = 1e12
_MAX_FAVORABLE_CLASSES = 4


def list_favorable_results(model: TrainedModel, registers: Sequence[Register]) -> list[dict[Register, float]]:
    """List the `ResultSource.favorable_results` of a predictor whose columns are in `registers`."""
    schema, adverse_class = model.schema, infer_adverse_class(model.schema)
    class_indexes = [
        index
        for index, label in enumerate(schema.labels)
        if label != adverse_class and schema.favorable in (None, label)
    ]
    results = []
    for position, class_index in enumerate(class_indexes[:_MAX_FAVORABLE_CLASSES] or [0, 0]):
        extreme = -_EXTREME_NUMBER if position % 2 and adverse_class is None else _EXTREME_NUMBER
        values = {ColumnRole.PREDICTION: class_index, ColumnRole.RULE: math.nan}
        results.append(
            {
                register: float(column.row_index == class_index)
                if column.role is ColumnRole.PROBABILITY
                else values.get(column.role, extreme)
                for column, register in zip(
                    list_predictor_columns(schema, model.body), registers, strict=True
                )
            }
        )
    return results


class SourceAttribution:
    """Emits, for each of `conditions`, the rows in which each result source decides it.

    A source decides a condition if one of its `favorable_results` changes whether the condition holds, or
    makes the tested value null. If no source does so alone, but all do together, they all decide it.

    Attributes:
        causes: For each condition that reads a source, a boolean register by index in `context.sources`.
    """

    def __init__(
        self, context: FlowContext, decider: DecisionCompiler, conditions: Sequence[Condition]
    ) -> None:
        self._builder, self._decider, builder = context.builder, decider, context.builder
        masks = {item: mask for item in conditions if (mask := decider.get_rule_mask([item]))}
        self._conditions = list(masks)
        self._first_match = decider.emit_matches([[item] for item in masks], are_separate=True)
        self._instructions = builder.list_live_instructions([self._first_match])
        self._source_registers = {
            register
            for source in context.sources
            for result in source.favorable_results
            for register in result
        }
        self.causes: dict[Condition, dict[int, Register]] = {condition: {} for condition in masks}
        joint_result: dict[Register, float] = {}
        for source_index in iter_set_bits(decider.get_rule_mask(self._conditions)):
            for result in reversed(context.sources[source_index].favorable_results):
                joint_result |= result
                positions = [index for index, mask in enumerate(masks.values()) if mask >> source_index & 1]
                for condition, change in self._emit_changes(result, positions).items():
                    previous = self.causes[condition].get(source_index)
                    self.causes[condition][source_index] = (
                        change if previous is None else builder.emit(Opcode.OR, previous, change)
                    )
        positions = [index for index, causes in enumerate(self.causes.values()) if len(causes) > 1]
        for condition, change in self._emit_changes(joint_result, positions).items():
            causes = self.causes[condition]
            has_single_cause = builder.emit_reduction(Opcode.OR, causes.values())
            for source_index, cause in causes.items():
                causes[source_index] = builder.emit(Opcode.SELECT, has_single_cause, cause, change)

    def _emit_changes(
        self, result: Mapping[Register, float], positions: Sequence[int]
    ) -> dict[Condition, Register]:
        """Emit whether `result` changes each of the conditions at `positions`."""
        builder, changes = self._builder, {}
        copies = self._emit_counterfactual(result) if positions else {}
        for position in positions:
            condition, match = self._conditions[position], self._first_match + position
            value = self._decider.tested_registers[condition.feature]
            becomes_null = builder.emit(
                Opcode.LESS, builder.emit_is_null(value), builder.emit_is_null(copies.get(value, value))
            )
            is_same = builder.emit(Opcode.EQUAL, match, copies.get(match, match))
            changes[condition] = builder.emit(Opcode.LESS_EQUAL, is_same, becomes_null)
        return changes

    def _emit_counterfactual(self, result: Mapping[Register, float]) -> dict[Register, Register]:
        """Copy the instructions that depend on the registers of `result`, with its values in their place.

        A skipped model stays null, and another model keeps its result even if it reads these.
        """
        builder = self._builder
        copies = {
            register: builder.emit_mask(builder.emit_is_present(register), builder.emit_constant(value))
            for register, value in result.items()
        }
        for opcode, first, count, operands, argument in self._instructions:
            if first not in self._source_registers and not copies.keys().isdisjoint(operands):
                copied_operands = [copies.get(operand, operand) for operand in operands]
                copy = builder.emit(opcode, *copied_operands, argument=argument, result_count=count)
                copies |= {first + index: copy + index for index in range(count)}
        return copies
