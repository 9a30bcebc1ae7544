"""The kernel that runs a program: a vectorized interpreter, which applies each instruction to every row."""

import numpy as np

from rulewood.expressions.arithmetic import snap_to_decimal, to_calendar_date, to_day_number
from rulewood.expressions.instructions import Opcode
from rulewood.rules.matcher import match_rules
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray
from rulewood.utils.jit import kernel, kernel_without_refcount

WORDS_PER_INSTRUCTION = 5
"""The opcode, the result register and three arguments, which `Program` encodes."""
CHECK_HEADER_SIZE = 6
"""The source, the result, whether null fails, the minimum, the maximum and the number of special codes."""


@kernel
def run_instructions(
    code: IntArray, start: int, stop: int, block: FeatureBlock, first_row: int, registers: FloatArray
) -> None:
    """Run the instructions in `code[start:stop]`.

    Args:
        code: The instructions and then their tables, as int64 words. A float is stored as its bits.
        start: The offset of the first instruction.
        stop: The offset after the last instruction.
        block: The inputs, shaped (inputs, rows).
        first_row: The row of `block` that the first column of `registers` corresponds to.
        registers: Shaped (registers, rows), and updated in place.
    """
    floats, row_count = code.view(np.float64), registers.shape[1]
    for offset in range(start, stop, WORDS_PER_INSTRUCTION):
        opcode, result = code[offset], code[offset + 1]
        a, b, c = code[offset + 2], code[offset + 3], code[offset + 4]
        if opcode == Opcode.CONSTANT:
            constant = floats[offset + 2]
            for row in range(row_count):
                registers[result, row] = constant
        elif opcode == Opcode.INPUT:
            for row in range(row_count):
                registers[result, row] = block[a, np.uint64(first_row + row)]
        elif opcode <= Opcode.MAX:
            _run_arithmetic(opcode, registers, result, a, b)
        elif opcode <= Opcode.COALESCE:
            _run_logic(opcode, registers, result, a, b, c)
        elif opcode <= Opcode.DATE:
            _run_date_operation(opcode, registers, result, a, b, c)
        elif opcode == Opcode.MATCH:  # The graph is `code[a:b]`, and has `c` groups.
            fired = np.empty((c, row_count), np.int32)
            match_rules(code[a:b], registers, fired)
            for group in range(c):
                for row in range(row_count):
                    registers[result + group, row] = fired[group, row] if fired[group, row] >= 0 else np.nan
        elif opcode == Opcode.FIND_VIOLATION:
            if c:  # The checks read the input block. Otherwise they read the registers, from row 0.
                _find_violations(code, floats, b, block, first_row, registers, result, a)
            else:
                _find_violations(code, floats, b, registers, c, registers, result, a)
        else:
            _run_selection(opcode, code, floats, registers, result, a, b, c)


@kernel_without_refcount
def _run_arithmetic(opcode: int, registers: FloatArray, result: int, a: int, b: int) -> None:
    """Apply an arithmetic `opcode` to the registers `a` and `b`."""
    for row in range(registers.shape[1]):
        x, y = registers[a, row], registers[b, row]
        if x != x or y != y:
            value = np.nan
        elif opcode <= Opcode.SUBTRACT:
            value = snap_to_decimal(x + y if opcode == Opcode.ADD else x - y, max(abs(x), abs(y)))
        elif opcode <= Opcode.POWER:
            value = x * y if opcode == Opcode.MULTIPLY else x / y if opcode == Opcode.DIVIDE else x**y
            value = snap_to_decimal(value, 0.0)
        elif opcode == Opcode.ABS:
            value = abs(x)
        elif opcode == Opcode.FLOOR:
            value = np.floor(x)
        elif opcode == Opcode.ROUND_HALF_EVEN:
            value = np.rint(x) + 0.0
        elif opcode == Opcode.ROUND_HALF_AWAY:
            value = np.trunc(x) + (np.sign(x) if abs(x - np.trunc(x)) >= 0.5 else 0.0)
        elif opcode <= Opcode.LOG:
            value = np.sqrt(x) if opcode == Opcode.SQRT else np.exp(x) if opcode == Opcode.EXP else np.log(x)
            value = snap_to_decimal(value, 0.0)
        else:
            value = min(x, y) if opcode == Opcode.MIN else max(x, y)
        registers[result, row] = value


@kernel_without_refcount
def _run_logic(opcode: int, registers: FloatArray, result: int, a: int, b: int, c: int) -> None:
    """Apply a comparison or a three-valued logical `opcode` to the registers `a`, `b` and `c`."""
    rows = range(registers.shape[1])
    if opcode == Opcode.SELECT:
        for row in rows:
            x, y = registers[b, row], registers[c, row]
            registers[result, row] = x if registers[a, row] == 1 else y
    elif opcode == Opcode.COALESCE:
        for row in rows:
            x, y = registers[a, row], registers[b, row]
            registers[result, row] = x if x == x else y
    elif opcode == Opcode.EQUAL:
        for row in rows:
            x, y = registers[a, row], registers[b, row]
            registers[result, row] = (x == y) | ((x != x) & (y != y))
    elif opcode == Opcode.NOT:
        for row in rows:
            registers[result, row] = 1 - registers[a, row]
    elif opcode <= Opcode.LESS_EQUAL:
        for row in rows:
            x, y = registers[a, row], registers[b, row]
            holds = (x < y) | ((opcode == Opcode.LESS_EQUAL) & (x == y))
            registers[result, row] = np.nan if (x != x) | (y != y) else holds
    else:
        dominant = 1.0 if opcode == Opcode.OR else 0.0
        for row in rows:
            x, y = registers[a, row], registers[b, row]
            registers[result, row] = dominant if (x == dominant) | (y == dominant) else x * y


@kernel_without_refcount
def _run_date_operation(opcode: int, registers: FloatArray, result: int, a: int, b: int, c: int) -> None:
    """Apply a date `opcode` to the registers `a`, `b` and `c`."""
    for row in range(registers.shape[1]):
        value = registers[a, row]
        if opcode == Opcode.DATE:
            value = to_day_number(value, registers[b, row], registers[c, row])
        elif value == value:
            year, month, day = to_calendar_date(int(value))
            value = year if opcode == Opcode.YEAR else month if opcode == Opcode.MONTH else day
        registers[result, row] = value


@kernel_without_refcount
def _run_selection(
    opcode: int,
    code: IntArray,
    floats: FloatArray,
    registers: FloatArray,
    result: int,
    a: int,
    b: int,
    c: int,
) -> None:
    """Run LOOKUP, PICK or FIND_DISTINCT on a table of `c` items at offset `b`.

    `a` is the index register, or the result count of FIND_DISTINCT.
    """
    rows = range(registers.shape[1])
    if opcode == Opcode.LOOKUP:
        for row in rows:
            index = registers[a, row]
            registers[result, row] = floats[b + int(min(index, c - 1))] if index >= 0 else np.nan
    elif opcode == Opcode.PICK:
        for row in rows:
            index = registers[a, row]
            registers[result, row] = registers[code[b + int(index)], row] if 0 <= index < c else np.nan
    else:
        for row in rows:
            found_count = 0
            for candidate in range(c):
                value = registers[code[b + candidate], row]
                if value == value and found_count < a:
                    is_new = True
                    for rank in range(found_count):
                        is_new &= registers[code[b + int(registers[result + rank, row])], row] != value
                    registers[result + found_count, row] = candidate
                    found_count += is_new
            for rank in range(found_count, a):
                registers[result + rank, row] = np.nan


@kernel_without_refcount
def _find_violations(
    code: IntArray,
    floats: FloatArray,
    offset: int,
    values: FeatureBlock,
    first_row: int,
    registers: FloatArray,
    result: int,
    selector: int,
) -> None:
    """Run FIND_VIOLATION on `values`, which is the input block or the registers.

    The table at `offset` has the number of checks and of selector values, and then the checks in reverse
    order, so that the first wins. A check is its header, its special codes, and its exemption flags.
    """
    row_count, check_count, selector_count = registers.shape[1], code[offset], code[offset + 1]
    for row in range(row_count):
        registers[result, row] = np.nan
    offset += 2
    for _ in range(check_count):
        source, rejects_null = code[offset], code[offset + 2] != 0
        low, high = floats[offset + 3], floats[offset + 4]
        exemptions_offset = offset + CHECK_HEADER_SIZE + code[offset + 5]
        has_violation = False
        for row in range(row_count):  # This loop has no branch, so it is vectorized.
            value = values[source, np.uint64(first_row + row)]
            has_violation |= (value < low) | (value > high) | (rejects_null & (value != value))
        for row in range(row_count if has_violation else 0):
            value = values[source, first_row + row]
            if value < low or value > high or (rejects_null and value != value):
                index = registers[selector, row]
                is_exempt = 0 <= index < selector_count and code[exemptions_offset + int(index)] != 0
                for code_offset in range(offset + CHECK_HEADER_SIZE, exemptions_offset):
                    is_exempt |= value == floats[code_offset]
                if not is_exempt:
                    registers[result, row] = code[offset + 1]
        offset = exemptions_offset + selector_count
