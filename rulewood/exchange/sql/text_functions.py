"""SQL for the functions of `rulewood.expressions.text_functions`. Text compares by code point."""

from collections.abc import Sequence
from functools import cache

from rulewood.exchange.sql.arithmetic import build_day_number
from rulewood.exchange.sql.dialects import join_terms
from rulewood.exchange.sql.staged_query import StagedQuery
from rulewood.expressions.text_functions import MAX_TEXT_RESULT_LENGTH

TEXT_RESULT_FUNCTIONS = frozenset({"concatenate", "suffix", "substring", "upper case", "lower case"})
_YEAR_PATTERN, _TWO_DIGITS = "[0-9]" * 4 + "[./-]", "[0-9]" * 2
_CASED_CODE_POINT_LIMIT, _MAX_RANGE_GAP = 0x1F000, 32


def build_text_function(query: StagedQuery, name: str, operands: Sequence[str]) -> str | None:
    """Build a call of the text function `name`, or return None if it has no translation."""
    dialect, text, other = query.dialect, operands[0], operands[-1]
    length, other_length = (f"{dialect.length_function}({operand})" for operand in (text, other))
    left, right = map(dialect.apply_binary_collation, (text, other))
    match name:
        case "concatenate":
            result = dialect.concatenate_strings(operands)
            return f"CASE WHEN {length} + {other_length} <= {MAX_TEXT_RESULT_LENGTH} THEN {result} END"
        case "string length":
            return length
        case "suffix" | "substring":
            return _build_substring(query, *operands)
        case "upper case" | "lower case":
            query.add_check(
                dialect.build_character_predicate(text, _build_cased_character_class(name)),
                f"SQL computes {name} only for ASCII letters, in {query.step_name}: ",
                text,
            )
            return f"{name[:5].upper()}({dialect.cast_to_exact_text(text)})"
        case "date":
            return build_date_parser(query, query.add_column(dialect.cast_to_text(text), "text"))
        case "text less" | "text less or equal":
            test = f"{left} {'<' if name == 'text less' else '<='} {right}"
        case "contains" | "starts with":
            test = f"{dialect.position_function}({left}, {right}) {'> 0' if name == 'contains' else '= 1'}"
        case "ends with":
            suffix = f"SUBSTR({text}, {dialect.max_function}({length} - {other_length}, 0) + 1)"
            test = f"{dialect.apply_binary_collation(suffix)} = {right}"
        case _:
            return None
    return f"CASE WHEN {text} IS NULL OR {other} IS NULL THEN NULL WHEN {test} THEN 1 ELSE 0 END"


def _build_substring(query: StagedQuery, text: str, position: str, count: str | None = None) -> str:
    """Build `substring`, whose position counts from the end if it is negative."""
    dialect = query.dialect
    length, offset = f"{dialect.length_function}({text})", dialect.build_floor(f"ABS({position})")
    numbers = [f"CASE WHEN {position} > 0 THEN {offset} ELSE {length} + 1 - {offset} END"]
    tests = [f"{offset} BETWEEN 1 AND {length}"]
    if count is not None:
        numbers.append(dialect.build_floor(f"{dialect.min_function}({count}, {length})"))
        tests.append(f"{count} >= 0")
    arguments = ", ".join(f"CAST({number} AS {dialect.integer_type})" for number in numbers)
    return f"CASE WHEN {' AND '.join(tests)} THEN SUBSTR({text}, {arguments}) END"


def build_date_parser(query: StagedQuery, text: str) -> str:
    """Build the day number of the trimmed `text`, or NULL if it is not a date.

    The query fails for text that starts with a year but lacks two-digit parts, which may be a valid date.
    """
    dialect = query.dialect
    matches = dialect.build_character_predicate
    time_tests = [
        matches(f"SUBSTR({text}, 11, 6)", f"[T ]{_TWO_DIGITS}:{_TWO_DIGITS}"),
        f"NOT ({matches(f'SUBSTR({text}, 12)', '[^0-9:.,+Z -]')})",
    ]
    tests = [
        matches(f"SUBSTR({text}, 1, 10)", f"{_YEAR_PATTERN}{_TWO_DIGITS}[./-]{_TWO_DIGITS}"),
        f"SUBSTR({text}, 5, 1) = SUBSTR({text}, 8, 1)",
        f"({dialect.length_function}({text}) = 10 OR {join_terms('AND', time_tests)})",
    ]
    is_date = join_terms("AND", tests)
    query.add_check(
        f"{matches(f'SUBSTR({text}, 1, 5)', _YEAR_PATTERN)} AND NOT {is_date}",
        f"Not a date in the format YYYY-MM-DD in {query.step_name}: ",
        text,
    )
    parts = (
        query.add_number_column(dialect.cast_to_number(f"SUBSTR({text}, {start}, {size})"), name)
        for name, start, size in (("year", 1, 4), ("month", 6, 2), ("day", 9, 2))
    )
    return f"CASE WHEN {is_date} THEN {build_day_number(dialect, *parts)} END"


@cache
def _build_cased_character_class(function_name: str) -> str:
    """Build a character class with every non-ASCII character that "upper case" or "lower case" changes."""
    convert = str.upper if function_name == "upper case" else str.lower
    ranges: list[list[int]] = []
    for code_point in range(128, _CASED_CODE_POINT_LIMIT):
        if convert(chr(code_point)) != chr(code_point):
            if not ranges or code_point - ranges[-1][1] > _MAX_RANGE_GAP:
                ranges.append([code_point, code_point])
            ranges[-1][1] = code_point
    return f"[{''.join(f'{start:c}-{end:c}' for start, end in ranges)}]"
