"""The state that is shared while a flow and the models inside it compile to one program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from rulewood.core.result import Reason
from rulewood.core.schema import Feature
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import Opcode, Register
from rulewood.expressions.typed_values import Value
from rulewood.policy.definition import Step
from rulewood.policy.steps import TableStep
from rulewood.rules.conditions import Condition

MAX_MODEL_COUNT = 200
MAX_MODEL_DEPTH = 8


@dataclass(frozen=True, eq=False)
class InputSlot:
    """A row of the input block. Each model reads a field in its own encoding, and so has its own row."""

    feature: Feature
    gate_index: int | None = None
    """The index in `step_hits` of the conditional model that reads it. None if it is always read."""


class StepHit(NamedTuple):
    """A register with the index of a table's row that holds, or 0 if a model ran. It is otherwise null."""

    step_name: str
    """The step's name, after the names of the MODEL steps that contain it, joined by dots."""
    is_table: bool
    register: Register


class StepValue(NamedTuple):
    """The value that a step computes."""

    step_name: str
    """As in `StepHit`."""
    step: Step
    value: Value


@dataclass(frozen=True)
class BoundTable:
    """A decision table as conditions on its input columns."""

    step_name: str
    """As in `StepHit`."""
    step: TableStep
    features: tuple[Feature, ...]
    """The input columns, named by their expressions, and the tests in `opaque_names`."""
    opaque_names: frozenset[str]
    """The boolean features that each stand for a cell that does not compare with constants."""
    boxes: tuple[tuple[Condition, ...], ...]
    """Conjunctions of conditions. A row has several if a cell lists several ranges."""
    box_rows: tuple[int, ...]
    """The row index of each box."""


RankedReasons: TypeAlias = Sequence[tuple[Register, Register]]
"""For each rank, the registers of an index into `FlowContext.reasons` and of the contribution."""


class ResultSource(NamedTuple):
    """A model's prediction or decision. Bit `i` of a dependency mask refers to source `i`."""

    doubt: Register
    """An index into `FlowContext.doubts` where the result is not trusted, and otherwise null."""
    explain: Callable[[Register], RankedReasons]
    """Emits the reasons for the rows where its argument is true."""
    favorable_results: Sequence[Mapping[Register, float]]
    """Values of the result's registers that favor an applicant most. Each extreme, if that is unknown."""


@dataclass
class FlowContext:
    """The program being built, and the tables that its registers refer to."""

    builder: ProgramBuilder = field(default_factory=ProgramBuilder)
    step_hits: list[StepHit] = field(default_factory=list)
    step_values: list[StepValue] = field(default_factory=list)
    tables: list[BoundTable] = field(default_factory=list)
    sources: list[ResultSource] = field(default_factory=list)
    doubts: dict[tuple[str, str], int] = field(default_factory=dict)
    """The index of each (value name, fallback trigger name) pair."""
    reasons: dict[Reason, int] = field(default_factory=dict)
    input_names: set[str] = field(default_factory=set)
    model_count: int = 0

    def emit_input(self, slot: InputSlot) -> Register:
        """Return the register that reads `slot`."""
        self.input_names.add(slot.feature.name)
        return self.builder.emit(Opcode.INPUT, argument=slot)

    def add_doubt(self, name: str, trigger_name: str) -> int:
        """Return the index of a cause of the fallback, adding it if it is new."""
        return self.doubts.setdefault((name, trigger_name), len(self.doubts))

    def add_reason(self, reason: Reason) -> int:
        """Return the index of `reason`, adding it if it is new."""
        return self.reasons.setdefault(reason, len(self.reasons))
