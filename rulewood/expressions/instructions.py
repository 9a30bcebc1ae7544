"""The instruction set of a program.

A register holds one float64 per row, and NaN is null. A boolean is 0 or 1, a date is a day number, and text
is a code in a `TextPool`. Every register is written by exactly one instruction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple, TypeAlias

from rulewood.core.schema import Feature
from rulewood.core.text_pool import TextPool
from rulewood.rules.conditions import Condition
from rulewood.utils.array_types import BoolArray, FloatArray

Register: TypeAlias = int


class Opcode(IntEnum):
    """An operation on the operands a, b and c. Unless stated otherwise, a null operand gives null."""

    # These four read no register, or are not run by the kernel.
    CONSTANT = auto()
    """The argument, a float."""
    INPUT = auto()
    """A row of the input block. The argument is its key in `Program`'s `input_indexes`."""
    PARAMETER = auto()
    """A value that the caller writes before the program runs. The argument is its name."""
    HOST_CALL = auto()
    """The results of the argument, a `HostFunction`."""
    # Arithmetic. The first five apply `snap_to_decimal`, and a result that is not finite is null.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    ABS = auto()
    FLOOR = auto()
    ROUND_HALF_EVEN = auto()
    ROUND_HALF_AWAY = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    MIN = auto()
    MAX = auto()
    # Logic.
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    """Never null. Null equals null."""
    NOT = auto()
    AND = auto()
    """False if either operand is false."""
    OR = auto()
    """True if either operand is true."""
    SELECT = auto()
    """b if a is true, and otherwise c."""
    COALESCE = auto()
    """a, or b if a is null."""
    # Dates.
    YEAR = auto()
    MONTH = auto()
    DAY = auto()
    DATE = auto()
    """The day number of year a, month b and day c, or null if there is no such date."""
    # Operations on tables, or on any number of operands.
    LOOKUP = auto()
    """Item a of the argument, a tuple of floats. Its last item is the result for any larger a."""
    PICK = auto()
    """The operand at the index that the first operand gives, counting from the second."""
    MATCH = auto()
    """For each group of the argument, a `MatchTable`, the index of the first matching rule, or null."""
    FIND_VIOLATION = auto()
    """The result of the first check of the argument, a `RangeChecks`, that fails, or null."""
    FIND_DISTINCT = auto()
    """The indexes of the first operands that are distinct and not null, one per result, and then nulls."""


class Instruction(NamedTuple):
    """An operation that writes `result_count` consecutive registers, starting at `result`."""

    opcode: Opcode
    result: Register
    result_count: int
    operands: tuple[Register, ...]
    argument: Any = None


@dataclass(frozen=True, eq=False)
class MatchTable:
    """The rules of a MATCH instruction, which has one operand for each of `features`."""

    features: Sequence[Feature]
    rules: Sequence[Sequence[Condition]]
    groups: Sequence[Sequence[int]]


class RangeCheck(NamedTuple):
    """A check that fails for a value outside [low, high] that is not a special code."""

    source: int
    """An index into the input block, or into the instruction's operands."""
    result: int
    rejects_null: bool
    low: float
    high: float
    special_codes: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class RangeChecks:
    """The checks of a FIND_VIOLATION instruction. Its first operand selects a row of `exemptions`."""

    checks: Sequence[RangeCheck]
    exemptions: BoolArray
    """Whether a check is skipped, shaped (selector values, checks). A null selector skips none."""
    reads_input_block: bool


@dataclass(frozen=True, eq=False)
class HostFunction:
    """An operation that Python runs between two kernel calls, such as scoring a model."""

    name: str
    compute: Callable[[FloatArray, TextPool], FloatArray | Sequence[Sequence[float]]]
    """Maps the operands, shaped (operands, rows), to the results, shaped (results, rows)."""
    row_cost_ns: float = 300
    argument: object = None
    """What the function applies, such as a predictor, for translating the program to another language."""
    warm_up: Callable[[], None] | None = None
    """Compiles the kernels that `compute` can call."""
