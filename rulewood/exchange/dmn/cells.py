"""Conversion of conditions to FEEL unary tests."""

import math
from collections.abc import Iterable
from dataclasses import replace

from rulewood.core.dates import format_day_number
from rulewood.exchange.dmn.vocabulary import ANY_VALUE, create_call, create_literal
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import ScalarType
from rulewood.rules.conditions import CategorySet, Condition, Interval


def create_equality_tests(
    values: Iterable[float | str | bool | None], is_negated: bool = False
) -> Expression | None:
    """Create the tests for any of `values`, or for none if `is_negated`. Return None if nothing can pass."""
    tests = tuple(_create_comparison("=", create_literal(value)) for value in values)
    if not tests:
        return ANY_VALUE if is_negated else None
    return Expression(NodeKind.NEGATED_TESTS if is_negated else NodeKind.TESTS, tests)


def convert_condition(condition: Condition, scalar_type: ScalarType) -> Expression | None:
    """Create the tests of `condition` on a value of `scalar_type`, or None if it never holds."""
    if isinstance(condition, CategorySet):
        values = [text == "true" if scalar_type is ScalarType.BOOLEAN else text for text in condition.values]
        nulls = [None] * (condition.matches_missing != condition.negated)
        return create_equality_tests([*values, *nulls], condition.negated)
    excluded_codes = [code for code in condition.special_codes if condition.is_within_bounds(code)]
    if (condition.low, condition.high) == (-math.inf, math.inf) and scalar_type is ScalarType.NUMBER:
        return create_equality_tests([*excluded_codes, *[None] * (not condition.matches_missing)], True)
    intervals, remainder = [], condition
    for code in excluded_codes:
        intervals.append(replace(remainder, high=code, high_closed=False))
        remainder = replace(remainder, low=code, low_closed=False)
    intervals.append(remainder)
    intervals += (
        Interval("", code, code, True, True) for code in condition.special_codes if code not in excluded_codes
    )
    tests = [
        _convert_interval(item, scalar_type)
        for item in intervals
        if item.low < item.high
        or (item.low == item.high and item.low_closed and item.high_closed and math.isfinite(item.low))
    ]
    tests += [_create_comparison("=", create_literal(None))] * condition.matches_missing
    return Expression(NodeKind.TESTS, tuple(tests)) if tests else None


def create_bounds_tests(bounds: tuple[float | None, float | None], scalar_type: ScalarType) -> Expression:
    """Create the tests for null, or a value from a field's minimum to its maximum."""
    low, high = -math.inf if bounds[0] is None else bounds[0], math.inf if bounds[1] is None else bounds[1]
    return convert_condition(Interval("", low, high, True, True, True), scalar_type) or ANY_VALUE


def create_date(day_number: float) -> Expression:
    """Create the FEEL constant of a date."""
    return create_call("date", create_literal(format_day_number(day_number)))


def _create_comparison(operator: str, operand: Expression) -> Expression:
    """Create one unary test."""
    return Expression(NodeKind.COMPARISON_TEST, (operand,), (operator,))


def _convert_interval(interval: Interval, scalar_type: ScalarType) -> Expression:
    """Create the test for the bounds of `interval`, which is not empty."""
    bounds = {
        ">=" if interval.low_closed else ">": interval.low,
        "<=" if interval.high_closed else "<": interval.high,
    }
    if interval.low == interval.high:
        bounds = {"=": interval.low}
    endpoints = {
        operator: create_date(bound) if scalar_type is ScalarType.DATE else create_literal(float(bound))
        for operator, bound in bounds.items()
        if math.isfinite(bound)
    } or {"!=": create_literal(None)}
    kind = NodeKind.RANGE_TEST if len(endpoints) == 2 else NodeKind.COMPARISON_TEST
    return Expression(kind, tuple(endpoints.values()), tuple(endpoints))
