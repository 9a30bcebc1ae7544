"""SQL for the numeric and logical instructions, with the results of `rulewood.expressions.kernel`.

Every operand is a double, a boolean is 0 or 1, and an operand's SQL is short enough to repeat.
"""

from collections.abc import Sequence

from rulewood.exchange.sql.dialects import SqlDialect
from rulewood.exchange.sql.staged_query import StagedQuery
from rulewood.expressions.arithmetic import (
    MAX_SNAPPED_MAGNITUDE,
    MIN_SNAPPED_MAGNITUDE,
    SIGNIFICANT_DIGITS,
    SNAP_TOLERANCE,
)
from rulewood.expressions.instructions import Opcode

INTEGER_OPERATORS = {Opcode.ADD: "+", Opcode.SUBTRACT: "-", Opcode.MULTIPLY: "*"}
"""The operations that are exact on integers."""

_MAX_DOUBLE, _HALF_MAX_DOUBLE = "1.797693134862315e308", "8.98846567431157e307"
_MAX_LOGARITHM, _MIN_LOGARITHM = "709.782712893384e0", "-745e0"
# Adding and then subtracting these rounds half to even: a nonnegative number, and one below 2**51.
_UNSIGNED_ROUNDING_OFFSET, _SIGNED_ROUNDING_OFFSET = f"{2**52}e0", f"{3 * 2**51}e0"

EXACT_TEMPLATES = {
    Opcode.ABS: "ABS({0})",
    Opcode.FLOOR: "{floor}",
    Opcode.ROUND_HALF_EVEN: f"CASE WHEN ABS({{0}}) < {_UNSIGNED_ROUNDING_OFFSET} THEN SIGN({{0}}) * "
    f"((ABS({{0}}) + {_UNSIGNED_ROUNDING_OFFSET}) - {_UNSIGNED_ROUNDING_OFFSET}) + 0e0 ELSE {{0}} END",
    Opcode.ROUND_HALF_AWAY: "SIGN({0}) * ({floor_abs} + "
    "CASE WHEN ABS({0}) - {floor_abs} >= 0.5e0 THEN 1 ELSE 0 END) + 0e0",
    Opcode.MIN: "CASE WHEN {0} <= {1} THEN {0} WHEN {0} > {1} THEN {1} END",
    Opcode.MAX: "CASE WHEN {0} >= {1} THEN {0} WHEN {0} < {1} THEN {1} END",
    Opcode.LESS: "CASE WHEN {0} < {1} THEN 1 WHEN {0} >= {1} THEN 0 END",
    Opcode.LESS_EQUAL: "CASE WHEN {0} <= {1} THEN 1 WHEN {0} > {1} THEN 0 END",
    Opcode.EQUAL: "CASE WHEN {0} = {1} OR {0} IS NULL AND {1} IS NULL THEN 1 ELSE 0 END",
    Opcode.NOT: "1 - {0}",
    Opcode.AND: "CASE WHEN {0} = 0 OR {1} = 0 THEN 0 ELSE {0} * {1} END",
    Opcode.OR: "CASE WHEN {0} = 1 OR {1} = 1 THEN 1 ELSE {0} * {1} END",
}
"""The operations that need no rounding to decimals."""

# A database fails the query for an overflow or a domain error, where the kernel gives null.
_GUARDED_TEMPLATES = {
    Opcode.ADD: f"CASE WHEN ABS({{0}} / 2 + {{1}} / 2) < {_HALF_MAX_DOUBLE} THEN {{0}} + {{1}} END",
    Opcode.SUBTRACT: f"CASE WHEN ABS({{0}} / 2 - {{1}} / 2) < {_HALF_MAX_DOUBLE} THEN {{0}} - {{1}} END",
    Opcode.MULTIPLY: f"CASE WHEN ABS({{0}}) < {_MAX_DOUBLE} / {{max}}(ABS({{1}}), 1) THEN {{0}} * {{1}} END",
    Opcode.DIVIDE: f"CASE WHEN ABS({{0}}) < {_MAX_DOUBLE} * {{min}}(ABS({{1}}), 1) THEN {{0}} / {{1}} END",
    Opcode.POWER: "CASE WHEN {0} = 0 THEN CASE WHEN {1} > 0 THEN 0 WHEN {1} = 0 THEN 1 END "
    "WHEN {0} < 0 AND {1} <> CEIL({1}) THEN NULL "
    f"WHEN {{1}} * LN(NULLIF(ABS({{0}}), 0)) < {_MIN_LOGARITHM} THEN 0 "
    f"WHEN {{1}} * LN(NULLIF(ABS({{0}}), 0)) < {_MAX_LOGARITHM} THEN POWER({{0}}, {{1}}) END",
    Opcode.SQRT: "CASE WHEN {0} >= 0 THEN SQRT({0}) END",
    Opcode.EXP: f"CASE WHEN {{0}} < {_MIN_LOGARITHM} THEN 0 "
    f"WHEN {{0}} < {_MAX_LOGARITHM} THEN EXP({{0}}) END",
    Opcode.LOG: "CASE WHEN {0} > 0 THEN LN({0}) END",
}


def build_exact_operation(dialect: SqlDialect, opcode: Opcode, operands: Sequence[str]) -> str:
    """Build an operation of `EXACT_TEMPLATES`."""
    floor, floor_abs = dialect.build_floor(operands[0]), dialect.build_floor(f"ABS({operands[0]})")
    return EXACT_TEMPLATES[opcode].format(*operands, floor=floor, floor_abs=floor_abs)


def build_snapped_operation(query: StagedQuery, opcode: Opcode, operands: Sequence[str]) -> str:
    """Build an arithmetic operation followed by `snap_to_decimal`. Its result is null unless it is finite."""
    dialect = query.dialect
    sql = _GUARDED_TEMPLATES[opcode].format(*operands, min=dialect.min_function, max=dialect.max_function)
    result = query.add_number_column(sql, "unrounded")
    magnitude = f"ABS({result})"
    if opcode in (Opcode.ADD, Opcode.SUBTRACT):
        magnitude = f"{dialect.max_function}({magnitude}, ABS({operands[0]}), ABS({operands[1]}))"
    # The nearest power of ten is insensitive to the error of LOG10, and a comparison then gives the floor.
    exponent, ten = f"ROUND(LOG10({magnitude}))", f"CAST(10 AS {dialect.double_type})"
    scale = (
        f"POWER({ten}, {SIGNIFICANT_DIGITS - 1} - {exponent} + "
        f"CASE WHEN {magnitude} < POWER({ten}, {exponent}) THEN 1 ELSE 0 END)"
    )
    decimal = f"(({result} * {scale} + {_SIGNED_ROUNDING_OFFSET}) - {_SIGNED_ROUNDING_OFFSET}) / {scale}"
    low, high, tolerance = map(
        dialect.format_number, (MIN_SNAPPED_MAGNITUDE, MAX_SNAPPED_MAGNITUDE, SNAP_TOLERANCE)
    )
    return (
        f"CASE WHEN {magnitude} < {low} OR {magnitude} >= {high} THEN {result} + 0e0\n"
        f"    WHEN ABS({decimal} - {result}) <= {tolerance} * {magnitude}\n"
        f"    THEN {decimal} ELSE {result} END"
    )


def build_day_number(dialect: SqlDialect, year: str, month: str, day: str) -> str:
    """Build the day number of a Gregorian date, or NULL if there is no such date in the years 1 to 9999."""
    march_year = f"({year} - CASE WHEN {month} < 3 THEN 1 ELSE 0 END)"
    leap_day = " ".join(
        f"WHEN {year} = {period} * CEIL({year} / {period}) THEN {days}"
        for period, days in ((400, 29), (100, 28), (4, 29))
    )
    month_length = (
        f"CASE WHEN {month} IN (4, 6, 9, 11) THEN 30 WHEN {month} <> 2 THEN 31 {leap_day} ELSE 28 END"
    )
    tests = [
        f"{part} BETWEEN 1 AND {high} AND {part} = CEIL({part})"
        for part, high in ((year, 9999), (month, 12), (day, month_length))
    ]
    fourth, hundredth, four_hundredth = (dialect.build_floor(f"{march_year} / {n}") for n in (4, 100, 400))
    month_start = dialect.build_floor(f"(153 * ({month} + CASE WHEN {month} < 3 THEN 9 ELSE -3 END) + 2) / 5")
    return (
        f"CASE WHEN {' AND '.join(tests)}\n    THEN 365 * {march_year} + {fourth} - {hundredth} "
        f"+ {four_hundredth} + {month_start} + {day} - 719469 END"
    )
