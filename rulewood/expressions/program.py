"""A runnable program: the instructions that some results need, encoded for the kernel."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rulewood.core.text_pool import TextPool
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import (
    HostFunction,
    Instruction,
    MatchTable,
    Opcode,
    RangeChecks,
    Register,
)
from rulewood.expressions.kernel import WORDS_PER_INSTRUCTION, run_instructions
from rulewood.rules.matcher import RuleMatcher
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray

_REGISTER_VALUES_PER_CHUNK = 200_000
_MIN_CHUNK_ROWS = 32
_INSTRUCTION_COST_NS = 1.5


class _HostCall(NamedTuple):
    """A call of `function` that precedes the instruction at `code_offset`."""

    code_offset: int
    function: HostFunction
    operands: IntArray
    results: slice


class Program:
    """Computes `results` from a block of inputs. It is immutable, and needs no JIT compilation of its own.

    Attributes:
        instructions: The instructions that the results depend on, with the builder's register numbers.
        parameter_names: The argument of each PARAMETER instruction, in the order in which `run` takes them.
        texts: The text constants.
        row_cost_ns: The approximate running time per row.
    """

    def __init__(
        self, builder: ProgramBuilder, results: Sequence[Register], input_indexes: Mapping[Hashable, int]
    ) -> None:
        """Link the instructions of `builder`. `input_indexes` gives the block row of each INPUT's key."""
        self.instructions, self.texts = builder.list_live_instructions(results), builder.texts
        self._input_indexes = input_indexes
        parameters = [item for item in self.instructions if item.opcode is Opcode.PARAMETER]
        operations = [item for item in self.instructions if item.opcode is not Opcode.PARAMETER]
        self.parameter_names: list[str] = [instruction.argument for instruction in parameters]
        registers = [
            instruction.result + index
            for instruction in parameters + operations
            for index in range(instruction.result_count)
        ]
        self._rows = {register: row for row, register in enumerate(registers)}
        self.result_rows = [self._rows[register] for register in results]
        """The row of each result in the array from `run_row`."""
        self._result_indexes = np.array(self.result_rows, np.intp)
        self._row_shape = len(registers), 1
        self._chunk_size = max(_REGISTER_VALUES_PER_CHUNK // (len(registers) + 1), _MIN_CHUNK_ROWS)
        self._host_calls: list[_HostCall] = []
        self._code_end = WORDS_PER_INSTRUCTION * sum(
            item.opcode is not Opcode.HOST_CALL for item in operations
        )
        self._code = self._encode_instructions(operations)
        self.row_cost_ns = _INSTRUCTION_COST_NS * len(registers) + sum(
            call.function.row_cost_ns for call in self._host_calls
        )

    def run_row(
        self, block: FeatureBlock, parameters: Sequence[float] = (), texts: TextPool | None = None
    ) -> tuple[FloatArray, TextPool]:
        """Run on a block of one row, and return all registers, and the pool of their text. See `run`."""
        registers = np.empty(self._row_shape)
        for row, value in enumerate(parameters) if parameters else ():
            registers[row, 0] = value
        if self._host_calls:
            self._run_chunk(block, 0, registers, texts := self._create_pool(texts))
        else:
            run_instructions(self._code, 0, self._code_end, block, 0, registers)
        return registers, self.texts if texts is None else texts

    def run(
        self, block: FeatureBlock, parameters: Sequence[FloatArray] = (), texts: TextPool | None = None
    ) -> tuple[FloatArray, TextPool]:
        """Run on every row of `block`, in chunks whose registers fit the CPU cache.

        Args:
            block: The inputs, shaped (inputs, rows).
            parameters: One column for each of `parameter_names`.
            texts: The pool of the text in `block`, which must extend `self.texts`. It is not modified.

        Returns:
            The results, shaped (results, rows), and the pool that their text codes refer to.
        """
        row_count, pool = block.shape[1], self._create_pool(texts)
        results = np.empty((len(self.result_rows), row_count))
        for start in range(0, row_count, self._chunk_size):
            stop = min(start + self._chunk_size, row_count)
            registers = np.empty((len(self._rows), stop - start))
            for row, column in enumerate(parameters):
                registers[row] = column[start:stop]
            self._run_chunk(block, start, registers, pool)
            results[:, start:stop] = registers[self._result_indexes]
        return results, pool

    def _create_pool(self, texts: TextPool | None) -> TextPool:
        """Return the pool for one run. Only a host call can add to it."""
        pool = self.texts if texts is None else texts
        return TextPool(pool) if self._host_calls else pool

    def _run_chunk(self, block: FeatureBlock, first_row: int, registers: FloatArray, pool: TextPool) -> None:
        """Alternate between the kernel and the host calls, to fill `registers`."""
        start = 0
        for stop, function, operands, results in self._host_calls:
            if start < stop:
                run_instructions(self._code, start, stop, block, first_row, registers)
            registers[results], start = function.compute(registers.take(operands, 0), pool), stop
        run_instructions(self._code, start, self._code_end, block, first_row, registers)

    def _encode_instructions(self, instructions: Sequence[Instruction]) -> IntArray:
        """Encode `instructions` and their tables as the kernel's `code`, and record the host calls."""
        words: list[int] = []
        tables: list[IntArray] = []
        table_offset = self._code_end
        for opcode, result, result_count, operand_registers, argument in instructions:
            result, operands = self._rows[result], [self._rows[operand] for operand in operand_registers]
            table = None
            match opcode:
                case Opcode.HOST_CALL:
                    results = slice(result, result + result_count)
                    self._host_calls.append(
                        _HostCall(len(words), argument, np.array(operands, np.intp), results)
                    )
                    continue
                case Opcode.CONSTANT:
                    arguments = [_to_words([argument]).item(), 0, 0]
                case Opcode.INPUT:
                    arguments = [self._input_indexes[argument], 0, 0]
                case Opcode.LOOKUP:
                    table, arguments = _to_words(argument), [operands[0], table_offset, len(argument)]
                case Opcode.PICK:
                    table = np.array(operands[1:], np.int64)
                    arguments = [operands[0], table_offset, len(table)]
                case Opcode.FIND_DISTINCT:
                    table = np.array(operands, np.int64)
                    arguments = [result_count, table_offset, len(table)]
                case Opcode.MATCH:
                    table = _compile_match_graph(argument, operands)
                    arguments = [table_offset, table_offset + len(table), result_count]
                case Opcode.FIND_VIOLATION:
                    table = _encode_checks(argument, operands)
                    arguments = [operands[0], table_offset, argument.reads_input_block]
                case _:
                    arguments = (operands * 3)[:3]
            words += opcode, result, *arguments
            if table is not None:
                tables.append(table)
                table_offset += len(table)
        return np.concatenate([np.array(words, np.int64), *tables])


def _to_words(numbers: Sequence[float]) -> IntArray:
    """Return the bits of each float64 in `numbers` as an int64."""
    return np.array(numbers, np.float64).view(np.int64)


def _compile_match_graph(table: MatchTable, operands: Sequence[int]) -> IntArray:
    """Compile a matcher graph that reads each feature from its operand's row of the registers."""
    return RuleMatcher(table.features, table.rules, table.groups, block_rows=operands).graph


def _encode_checks(range_checks: RangeChecks, operands: Sequence[int]) -> IntArray:
    """Encode the table of a FIND_VIOLATION instruction, in the layout that `_find_violations` describes."""
    checks, exemptions = range_checks.checks, range_checks.exemptions
    words = [len(checks), len(exemptions)]
    for check, exemption_flags in zip(checks[::-1], exemptions.T[::-1].tolist(), strict=True):
        source = check.source if range_checks.reads_input_block else operands[check.source]
        low, high, *codes = _to_words([check.low, check.high, *check.special_codes]).tolist()
        words += source, check.result, check.rejects_null, low, high, len(codes), *codes, *exemption_flags
    return np.array(words, np.int64)
