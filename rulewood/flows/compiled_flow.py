"""A flow or policy compiled to programs, and the layout of their inputs and results."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from rulewood.core.result import PolicyDecision, Reason
from rulewood.core.schema import Feature
from rulewood.expressions.instructions import Opcode, Register
from rulewood.expressions.program import Program
from rulewood.expressions.typed_values import Structure, Value, iter_registers, map_registers
from rulewood.flows.context import FlowContext, InputSlot
from rulewood.flows.model_compiler import ModelCompiler
from rulewood.policy.definition import FlowModel, Policy


class ResultLayout(NamedTuple):
    """The positions in the results of a scoring program. The decision index is at position 0."""

    outputs: slice
    step_hits: slice
    reasons: slice
    """For each rank, a reason index and its contribution. Empty if the program computes no reasons."""


class CompiledFlow:
    """The instructions of `policy` on `model`.

    Attributes:
        context: The instructions, and the steps, tables and hits that they compute.
        input_features: The feature of each row of the input block: the predictor's inputs, the policy's
            fields, and then the inputs of its models.
        input_gates: For each input that a conditional model reads, that model's index in `step_hits`.
        optional_fields: For each field that only conditional models read, their indexes in `step_hits`.
        decisions: The decisions that a decision index refers to.
        outputs: The outputs, whose registers are rows of `ScoringResult.outputs`. Empty unless
            `policy.is_computed`, because each decision then holds its own constants.
    """

    def __init__(
        self, model: FlowModel, policy: Policy, predictor_inputs: Sequence[Feature] | None = None
    ) -> None:
        """Compile `policy`. `predictor_inputs` replaces the inputs that the fallback checks, if not None.

        Raises:
            RuleTextError: If an expression or a step is invalid.
        """
        self.model, self.policy, self.context = model, policy, FlowContext()
        if predictor_inputs is None:
            predictor_inputs = model.body.get_input_features(model.schema)
        self.predictor_input_count = len(predictor_inputs)
        fixed_slots = [InputSlot(feature) for feature in (*predictor_inputs, *policy.fields)]
        slots_by_id = {id(slot.feature): slot for slot in reversed(fixed_slots)}

        def load_input(feature: Feature, gate_index: int | None) -> Register:
            slot = slots_by_id.get(id(feature)) if gate_index is None else None
            return self.context.emit_input(slot or InputSlot(feature, gate_index))

        fields = {feature.name: feature for feature in policy.fields}
        self.root = ModelCompiler(self.context, model, fields, load_input)
        self.root.compile_policy(policy, predictor_inputs)
        self.decisions: Sequence[PolicyDecision] = self.root.decider.decisions if self.root.decider else ()
        outputs = self.root.outputs if policy.is_computed else {}
        output_rows: dict[Register, int] = {}
        self.outputs: dict[str, Value] = {
            name: map_registers(value, lambda register: output_rows.setdefault(register, len(output_rows)))
            for name, value in outputs.items()
        }
        self.step_hits = self.context.step_hits
        self._results = [self.root.decision_index, *output_rows, *(hit.register for hit in self.step_hits)]
        hits_start = 1 + len(output_rows)
        self.layout = ResultLayout(
            slice(1, hits_start), slice(hits_start, len(self._results)), slice(len(self._results), None)
        )
        self._assign_input_rows(fixed_slots)
        decider, conditions = self.root.decider, [rule.conditions for rule in policy.rules]
        first_match = decider.emit_matches(conditions, are_separate=True) if decider else 0
        self.rule_matches = range(first_match, first_match + len(conditions))
        """For each rule, a register that is null unless the rule holds."""
        self._lock = threading.Lock()

    def _assign_input_rows(self, fixed_slots: Sequence[InputSlot]) -> None:
        """Append the other inputs that are read to `fixed_slots`, and find those that are conditional."""
        step_registers = (
            register for step in self.context.step_values for register in iter_registers(step.value)
        )
        instructions = self.context.builder.list_live_instructions([*self._results, *step_registers])
        read_slots = [
            instruction.argument for instruction in instructions if instruction.opcode is Opcode.INPUT
        ]
        slots = list(dict.fromkeys([*fixed_slots, *read_slots]))
        self._input_indexes: dict[Hashable, int] = {slot: index for index, slot in enumerate(slots)}
        self.input_features = tuple(slot.feature for slot in slots)
        self.input_gates = {
            index: slot.gate_index for index, slot in enumerate(slots) if slot.gate_index is not None
        }
        always_read = {
            slot.feature.name
            for slot in (*slots[: self.predictor_input_count], *read_slots)
            if slot.gate_index is None
        }
        self.optional_fields: dict[str, set[int]] = {}
        for index, gate_index in self.input_gates.items():
            if (name := slots[index].feature.name) not in always_read:
                self.optional_fields.setdefault(name, set()).add(gate_index)

    def link_program(self, results: Sequence[Register]) -> Program:
        """Create the program that computes `results` from a block of `input_features`."""
        return Program(self.context.builder, results, self._input_indexes)

    def link_scoring_program(self, reasons: bool | None) -> Program:
        """Create the program whose results are in `layout`. `reasons` is as in `Model.predict_one`."""
        reason_registers = [] if reasons is False else self._reason_registers[bool(reasons)]
        return self.link_program([*self._results, *reason_registers])

    @cached_property
    def output_columns(self) -> dict[str, Value]:
        """The scalars and lists in `outputs`, by column name. A structure has a dotted column per member."""
        return dict(column for name, value in self.outputs.items() for column in _iter_columns(name, value))

    @cached_property
    def reason_templates(self) -> list[Reason]:
        """The reasons that a reason index refers to, with contribution 0."""
        self._reason_registers  # noqa: B018  Emitting the reasons fills the table.
        return list(self.context.reasons)

    @cached_property
    def _reason_registers(self) -> list[list[Register]]:
        """The registers of `layout.reasons`: for adverse decisions, and for every result."""
        with self._lock:
            rankings = map(self.root.emit_reasons, (False, True))
            return [[register for pair in ranking for register in pair] for ranking in rankings]


def _iter_columns(name: str, value: Value) -> Iterator[tuple[str, Value]]:
    """Yield `value` under `name`, or each member under a dotted name if it is a structure."""
    if isinstance(value, Structure):
        for member_name, member in value.members.items():
            yield from _iter_columns(f"{name}.{member_name}", member)
    else:
        yield name, value
