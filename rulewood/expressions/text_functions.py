"""Operations on strings. Python applies each once per distinct combination of operands in a chunk."""

import math
import operator
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from rulewood.core.dates import format_day_number, parse_day_number
from rulewood.core.text_pool import TextPool
from rulewood.expressions.instructions import HostFunction
from rulewood.utils.array_types import FloatArray, IntArray

MAX_TEXT_RESULT_LENGTH = 65_536
"""A longer result is null, because repeated concatenation grows exponentially."""
_MIN_VECTORIZED_ROWS = 200


def create_text_function(
    name: str, function: Callable[..., Any], are_operands_text: Sequence[bool], argument: object = None
) -> HostFunction:
    """Wrap `function`, which takes strings and floats, and returns a string, a number or a boolean.

    The result is null if an operand is null, or if `function` returns None or raises ValueError.
    """
    return HostFunction(name, partial(_apply_function, function, are_operands_text), argument=argument)


def _apply_function(
    function: Callable[..., Any], are_operands_text: Sequence[bool], operands: FloatArray, texts: TextPool
) -> FloatArray | list[list[float]]:
    """Apply `function` to each column of `operands`, and return one row of results."""
    if operands.shape[1] == 1:
        return [[_compute_result(function, are_operands_text, texts, operands.ravel().tolist())]]
    compute_result = partial(_compute_result, function, are_operands_text, texts)
    if operands.shape[1] >= _MIN_VECTORIZED_ROWS:
        first_rows, indexes = _find_unique_columns(operands)
        return np.array([list(map(compute_result, operands[:, first_rows].T.tolist()))]).take(indexes, 1)
    rows = list(zip(*operands.tolist(), strict=True))
    results = {codes: compute_result(codes) for codes in dict.fromkeys(rows)}
    return [list(map(results.__getitem__, rows))]


def _compute_result(
    function: Callable[..., Any], are_operands_text: Sequence[bool], texts: TextPool, codes: Sequence[float]
) -> float:
    """Apply `function` to the operands `codes` of one row, and return the code of its result."""
    arguments = []
    for index, code in enumerate(codes):
        if code != code or (argument := texts.get_text(code) if are_operands_text[index] else code) is None:
            return math.nan
        arguments.append(argument)
    try:
        if (result := function(*arguments)) is None:
            return math.nan
        if not isinstance(result, str):
            return float(result)
    except ValueError:
        return math.nan
    return texts.add_text(result) if len(result) <= MAX_TEXT_RESULT_LENGTH else math.nan


def _find_unique_columns(operands: FloatArray) -> tuple[IntArray, IntArray]:
    """Return the position of one of each distinct column of `operands`, and each column's index into them."""
    indexes, unique_count = np.zeros(operands.shape[1], np.intp), 1
    for bits in operands.view(np.int64):
        if (bits != bits[0]).any():
            unique_keys, value_indexes = np.unique(bits, return_inverse=True)
            if unique_count > 1:
                unique_keys, value_indexes = np.unique(
                    value_indexes * unique_count + indexes, return_inverse=True
                )
            indexes, unique_count = value_indexes, len(unique_keys)
    positions = np.empty(unique_count, np.intp)
    positions[indexes] = np.arange(len(indexes))
    return positions, indexes


def _get_substring(text: str, position: float, length: float = math.inf) -> str | None:
    """Return `length` characters from the 1-based `position`, which counts from the end if it is negative."""
    start = int(position) - 1 if position > 0 else len(text) + int(position)
    if not 0 <= start < len(text) or length < 0 or not int(position):
        return None
    return text[start : start + int(min(length, len(text)))]


def _get_text_before(text: str, match: str) -> str:
    """Return the text before the first `match`, or the empty string if there is none."""
    return text[: max(text.find(match), 0)]


def _get_text_after(text: str, match: str) -> str:
    """Return the text after the first `match`, or the empty string if there is none."""
    return text.partition(match)[2] if match else text


def _format_decimal(number: float) -> str:
    """Format `number` with no exponent and no trailing zeros."""
    return f"{Decimal(repr(number + 0.0)).normalize():f}"


CONCATENATE = create_text_function("concatenate", operator.add, [True, True])
TEXT_LESS = create_text_function("text less", operator.lt, [True, True])
TEXT_LESS_EQUAL = create_text_function("text less or equal", operator.le, [True, True])
CONTAINS = create_text_function("contains", operator.contains, [True, True])
STARTS_WITH = create_text_function("starts with", str.startswith, [True, True])
ENDS_WITH = create_text_function("ends with", str.endswith, [True, True])
SUFFIX = create_text_function("suffix", _get_substring, [True, False])
SUBSTRING = create_text_function("substring", _get_substring, [True, False, False])
STRING_LENGTH = create_text_function("string length", len, [True])
UPPER_CASE = create_text_function("upper case", str.upper, [True])
LOWER_CASE = create_text_function("lower case", str.lower, [True])
SUBSTRING_BEFORE = create_text_function("substring before", _get_text_before, [True, True])
SUBSTRING_AFTER = create_text_function("substring after", _get_text_after, [True, True])
TRIM = create_text_function("trim", str.strip, [True])
FORMAT_NUMBER = create_text_function("format number", _format_decimal, [False])
FORMAT_BOOLEAN = create_text_function("format boolean", lambda value: "true" if value else "false", [False])
FORMAT_DATE = create_text_function("format date", format_day_number, [False])
PARSE_DATE = create_text_function("date", parse_day_number, [True])
