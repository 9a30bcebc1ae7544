"""The built-in functions: their signatures, and the instructions that compute them."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from rulewood.expressions import text_functions
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import HostFunction, Opcode, Register
from rulewood.expressions.typed_values import ScalarType

_NUMBER, _TEXT, _BOOLEAN, _DATE = ScalarType.NUMBER, ScalarType.TEXT, ScalarType.BOOLEAN, ScalarType.DATE


class Signature(NamedTuple):
    """One overload of a function."""

    parameter_types: tuple[ScalarType, ...]
    result_type: ScalarType
    emit: Callable[..., Register]
    """Takes the builder and one register per argument, and returns the result's register."""
    is_variadic: bool = False
    """Whether it takes one or more arguments of its one parameter type, or a list literal of them."""


def _emit_operation(opcode: Opcode, builder: ProgramBuilder, *operands: Register) -> Register:
    """Emit one instruction."""
    return builder.emit(opcode, *operands)


def _emit_host_call(function: HostFunction, builder: ProgramBuilder, *operands: Register) -> Register:
    """Emit one call of a text function."""
    return builder.emit(Opcode.HOST_CALL, *operands, argument=function)


def _emit_reduction(opcode: Opcode, builder: ProgramBuilder, *operands: Register) -> Register:
    """Combine `operands` from left to right."""
    return builder.emit_reduction(opcode, operands)


def emit_negation(builder: ProgramBuilder, operand: Register) -> Register:
    """Emit the negative of `operand`."""
    return builder.emit(Opcode.MULTIPLY, operand, builder.emit_constant(-1))


def _emit_rounding(
    opcode: Opcode, builder: ProgramBuilder, number: Register, digits: Register | None = None
) -> Register:
    """Round `number` with `opcode` to `digits` decimal places, or to an integer if `digits` is None."""
    if digits is None:
        return builder.emit(opcode, number)
    scale = builder.emit(Opcode.POWER, builder.emit_constant(10), builder.emit(Opcode.FLOOR, digits))
    return builder.emit(
        Opcode.DIVIDE, builder.emit(opcode, builder.emit(Opcode.MULTIPLY, number, scale)), scale
    )


def _emit_ceiling(builder: ProgramBuilder, number: Register, digits: Register | None = None) -> Register:
    """Round `number` up. See `_emit_rounding`."""
    return emit_negation(
        builder, _emit_rounding(Opcode.FLOOR, builder, emit_negation(builder, number), digits)
    )


def _emit_modulo(builder: ProgramBuilder, dividend: Register, divisor: Register) -> Register:
    """Emit the remainder, which has the sign of `divisor`."""
    quotient = builder.emit(Opcode.FLOOR, builder.emit(Opcode.DIVIDE, dividend, divisor))
    return builder.emit(Opcode.SUBTRACT, dividend, builder.emit(Opcode.MULTIPLY, divisor, quotient))


def _emit_mean(builder: ProgramBuilder, *operands: Register) -> Register:
    """Emit the arithmetic mean of `operands`."""
    total = builder.emit_reduction(Opcode.ADD, operands)
    return builder.emit(Opcode.DIVIDE, total, builder.emit_constant(len(operands)))


def _emit_text_extremum(opcode: Opcode, builder: ProgramBuilder, *operands: Register) -> Register:
    """Emit the MIN or MAX of the text `operands` by code point, or null if one of them is null."""

    def emit_pair(left: Register, right: Register) -> Register:
        is_less = _emit_host_call(text_functions.TEXT_LESS, builder, left, right)
        branches = (left, right) if opcode is Opcode.MIN else (right, left)
        selected = builder.emit(Opcode.SELECT, is_less, *branches)
        return builder.emit_mask(builder.emit_is_present(is_less), selected)

    return reduce(emit_pair, operands)


def _emit_whole_periods(
    months_per_period: int, builder: ProgramBuilder, start: Register, end: Register
) -> Register:
    """Count the whole periods from the date `start` to `end`, rounding toward zero.

    A date becomes 32 times its month number plus its day, so that a month is complete on the same day of a
    later month.
    """
    emit, constant = builder.emit, builder.emit_constant

    def emit_position(date: Register) -> Register:
        year_offset = emit(Opcode.MULTIPLY, emit(Opcode.YEAR, date), constant(12 * 32))
        month_offset = emit(Opcode.MULTIPLY, emit(Opcode.MONTH, date), constant(32))
        return builder.emit_reduction(Opcode.ADD, [year_offset, month_offset, emit(Opcode.DAY, date)])

    distance = emit(Opcode.SUBTRACT, emit_position(end), emit_position(start))
    periods = emit(Opcode.DIVIDE, distance, constant(32 * months_per_period))
    is_negative = emit(Opcode.LESS, periods, constant(0))
    return emit(Opcode.SELECT, is_negative, _emit_ceiling(builder, periods), emit(Opcode.FLOOR, periods))


def _emit_day_difference(builder: ProgramBuilder, start: Register, end: Register) -> Register:
    """Count the days from the date `start` to `end`."""
    return builder.emit(Opcode.SUBTRACT, end, start)


def _list_unary_overloads(opcode: Opcode) -> list[Signature]:
    """List the overload of a function from a number to a number."""
    return [Signature((_NUMBER,), _NUMBER, partial(_emit_operation, opcode))]


def _list_rounding_overloads(emit: Callable[..., Register]) -> list[Signature]:
    """List the overloads of a rounding function, with and without a number of digits."""
    return [Signature((_NUMBER,) * count, _NUMBER, emit) for count in (1, 2)]


def _list_extremum_overloads(opcode: Opcode) -> list[Signature]:
    """List the overloads of `min` or `max`, for numbers, dates and text."""
    return [
        *(Signature((kind,), kind, partial(_emit_reduction, opcode), True) for kind in (_NUMBER, _DATE)),
        Signature((_TEXT,), _TEXT, partial(_emit_text_extremum, opcode), True),
    ]


def _create_text_overload(function: HostFunction, result_type: ScalarType, *types: ScalarType) -> Signature:
    """Create the overload of a text function whose parameters have `types`."""
    return Signature(types, result_type, partial(_emit_host_call, function))


FUNCTIONS: dict[str, list[Signature]] = {
    "not": [Signature((_BOOLEAN,), _BOOLEAN, partial(_emit_operation, Opcode.NOT))],
    "abs": _list_unary_overloads(Opcode.ABS),
    "sqrt": _list_unary_overloads(Opcode.SQRT),
    "exp": _list_unary_overloads(Opcode.EXP),
    "log": _list_unary_overloads(Opcode.LOG),
    "floor": _list_rounding_overloads(partial(_emit_rounding, Opcode.FLOOR)),
    "ceiling": _list_rounding_overloads(_emit_ceiling),
    "decimal": _list_rounding_overloads(partial(_emit_rounding, Opcode.ROUND_HALF_EVEN))[1:],
    "round": _list_rounding_overloads(partial(_emit_rounding, Opcode.ROUND_HALF_AWAY)),
    "modulo": [Signature((_NUMBER, _NUMBER), _NUMBER, _emit_modulo)],
    "min": _list_extremum_overloads(Opcode.MIN),
    "max": _list_extremum_overloads(Opcode.MAX),
    "sum": [Signature((_NUMBER,), _NUMBER, partial(_emit_reduction, Opcode.ADD), True)],
    "mean": [Signature((_NUMBER,), _NUMBER, _emit_mean, True)],
    "contains": [_create_text_overload(text_functions.CONTAINS, _BOOLEAN, _TEXT, _TEXT)],
    "starts with": [_create_text_overload(text_functions.STARTS_WITH, _BOOLEAN, _TEXT, _TEXT)],
    "ends with": [_create_text_overload(text_functions.ENDS_WITH, _BOOLEAN, _TEXT, _TEXT)],
    "substring": [
        _create_text_overload(text_functions.SUFFIX, _TEXT, _TEXT, _NUMBER),
        _create_text_overload(text_functions.SUBSTRING, _TEXT, _TEXT, _NUMBER, _NUMBER),
    ],
    "string length": [_create_text_overload(text_functions.STRING_LENGTH, _NUMBER, _TEXT)],
    "upper case": [_create_text_overload(text_functions.UPPER_CASE, _TEXT, _TEXT)],
    "lower case": [_create_text_overload(text_functions.LOWER_CASE, _TEXT, _TEXT)],
    "substring before": [_create_text_overload(text_functions.SUBSTRING_BEFORE, _TEXT, _TEXT, _TEXT)],
    "substring after": [_create_text_overload(text_functions.SUBSTRING_AFTER, _TEXT, _TEXT, _TEXT)],
    "trim": [_create_text_overload(text_functions.TRIM, _TEXT, _TEXT)],
    "string": [
        Signature((_TEXT,), _TEXT, partial(_emit_reduction, Opcode.MIN)),
        _create_text_overload(text_functions.FORMAT_NUMBER, _TEXT, _NUMBER),
        _create_text_overload(text_functions.FORMAT_BOOLEAN, _TEXT, _BOOLEAN),
        _create_text_overload(text_functions.FORMAT_DATE, _TEXT, _DATE),
    ],
    "date": [
        _create_text_overload(text_functions.PARSE_DATE, _DATE, _TEXT),
        Signature((_NUMBER,) * 3, _DATE, partial(_emit_operation, Opcode.DATE)),
        Signature((_DATE,), _DATE, partial(_emit_reduction, Opcode.MIN)),
    ],
    "years_between": [Signature((_DATE, _DATE), _NUMBER, partial(_emit_whole_periods, 12))],
    "months_between": [Signature((_DATE, _DATE), _NUMBER, partial(_emit_whole_periods, 1))],
    "days_between": [Signature((_DATE, _DATE), _NUMBER, _emit_day_difference)],
}
"""The overloads of each function, except `coalesce`, which accepts any type."""
