"""Construction of a program's instructions, with common subexpression elimination."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial, reduce

from rulewood.core.text_pool import TextPool
from rulewood.expressions.instructions import Instruction, Opcode, Register

MAX_REGISTERS = 500_000


class ProgramSizeError(Exception):
    """A program needs more than `MAX_REGISTERS` registers."""

    def __str__(self) -> str:
        return f"the program is larger than the limit of {MAX_REGISTERS:,} operations"


class ProgramBuilder:
    """A growing list of instructions. A `Program` keeps those that its results need."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.texts = TextPool()
        """The text constants."""
        self.dependency_masks: list[int] = []
        """For each register, the union of the masks that `set_dependency_mask` gave to its sources."""
        self.constant_values: dict[Register, float] = {}
        self._results: dict[Hashable, Register] = {}
        self.null = self.emit_constant(math.nan)

    def emit(
        self, opcode: Opcode, *operands: Register, argument: Hashable = None, result_count: int = 1
    ) -> Register:
        """Append an instruction unless it is already present, and return its first result register.

        Raises:
            ProgramSizeError: If the program becomes too large.
        """
        if (result := self._results.get(key := (opcode, operands, argument))) is None:
            result = self._results[key] = len(self.dependency_masks)
            if result + result_count > MAX_REGISTERS:
                raise ProgramSizeError
            self.instructions.append(Instruction(opcode, result, result_count, operands, argument))
            self.dependency_masks += [self.get_dependency_mask(operands)] * result_count
        return result

    def emit_constant(self, value: float | str) -> Register:
        """Return a register that holds a number, or the code of a text."""
        number = self.texts.add_text(value) if isinstance(value, str) else value + 0.0
        register = self.emit(Opcode.CONSTANT, argument=number if number == number else math.nan)
        self.constant_values[register] = number
        return register

    def emit_reduction(self, opcode: Opcode, operands: Iterable[Register]) -> Register:
        """Combine one or more `operands` with a binary operation, from left to right."""
        return reduce(partial(self.emit, opcode), operands)

    def emit_coalesce(self, operands: Iterable[Register]) -> Register:
        """Return the first of any number of `operands` that is not null."""
        candidates = [operand for operand in operands if operand != self.null]
        return self.emit_reduction(Opcode.COALESCE, candidates or [self.null])

    def emit_lookup(self, index: Register, items: Sequence[float], default: float = math.nan) -> Register:
        """Return the item at `index`: `default` if it is past the end, and null if it is null."""
        return self.emit(Opcode.LOOKUP, index, argument=(*map(float, items), default))

    def emit_pick(self, index: Register, operands: Sequence[Register]) -> Register:
        """Return the operand at `index`, or null if `index` is null."""
        if all(operand in self.constant_values for operand in operands):
            return self.emit_lookup(index, [self.constant_values[operand] for operand in operands])
        return self.emit(Opcode.PICK, index, *operands)

    def emit_is_null(self, operand: Register) -> Register:
        """Return whether `operand` is null."""
        return self.emit(Opcode.EQUAL, operand, self.null)

    def emit_is_present(self, operand: Register) -> Register:
        """Return whether `operand` is not null."""
        return self.emit(Opcode.NOT, self.emit_is_null(operand))

    def emit_mask(self, condition: Register | None, operand: Register) -> Register:
        """Return `operand` where `condition` is true and null elsewhere, or everywhere if it is None."""
        if condition is None or operand == self.null:
            return operand
        return self.emit(Opcode.SELECT, condition, operand, self.null)

    def set_dependency_mask(self, operand: Register, mask: int) -> Register:
        """Return a copy of `operand` whose entry in `dependency_masks` is `mask`."""
        result = self.emit(Opcode.COALESCE, operand, self.null, argument=(mask, len(self.instructions)))
        self.dependency_masks[result] = mask
        return result

    def get_dependency_mask(self, registers: Iterable[Register]) -> int:
        """Return the union of the dependency masks of `registers`."""
        mask = 0
        for register in registers:
            mask |= self.dependency_masks[register]
        return mask

    def list_live_instructions(self, results: Iterable[Register]) -> list[Instruction]:
        """List the instructions that `results` depend on, in order."""
        live_registers, live_instructions = set(results), []
        for instruction in reversed(self.instructions):
            if not live_registers.isdisjoint(
                range(instruction.result, instruction.result + instruction.result_count)
            ):
                live_instructions.append(instruction)
                live_registers.update(instruction.operands)
        return live_instructions[::-1]
