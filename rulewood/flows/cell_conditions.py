"""Conversion of unary tests on constants to conditions, which the matcher runs and the audits analyze."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from rulewood.core.schema import FeatureKind
from rulewood.expressions.compiler import get_date_constant
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import Scalar, ScalarType
from rulewood.rules.conditions import CategorySet, Condition, Interval, intersect_conditions

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}


def convert_tests(name: str, subject: Scalar, tests: Expression) -> list[Condition] | None:
    """Convert unary `tests` of `subject` to conditions on the feature `name`, of which one must hold.

    Returns:
        The conditions, or None unless every test compares with constants of the subject's type.
    """
    is_negated, items = tests.kind is NodeKind.NEGATED_TESTS, list(tests.operands)
    if [item.names for item in items] == [("!=",)]:
        is_negated, items = not is_negated, [replace(items[0], names=("=",))]
    if any("!=" in item.names for item in items):
        return None
    value_tests = [
        item for item in items if not (item.names == ("=",) and _is_null_literal(item.operands[0]))
    ]
    lists_null = len(value_tests) < len(items)
    # An ordering of null is null, and so is its negation.
    are_equalities = all(item.names == ("=",) for item in value_tests)
    matches_missing = (not lists_null and are_equalities) if is_negated else lists_null
    if subject.type in (ScalarType.NUMBER, ScalarType.DATE):
        intervals = [_convert_number_test(name, subject.type, item) for item in value_tests]
        if None in intervals:
            return None
        return _combine_intervals(name, list(filter(None, intervals)), is_negated, matches_missing)
    category_sets = [_list_matching_categories(subject, item) for item in value_tests]
    if None in category_sets or subject.type is ScalarType.NULL:
        return None
    if is_negated and not are_equalities:  # The order of an unseen category is null.
        return None
    categories = sorted({category for categories in category_sets for category in categories or ()})
    return [CategorySet(name, tuple(categories), is_negated, matches_missing)]


def _is_null_literal(node: Expression) -> bool:
    """Return whether `node` is the literal `null`."""
    return node.kind is NodeKind.LITERAL and node.value is None


def _convert_number_test(name: str, subject_type: ScalarType, test: Expression) -> Interval | None:
    """Convert one test of a number or a date to an interval, or return None if a bound is not constant."""
    interval: Condition = Interval(name)
    for symbol, operand in zip(test.names, test.operands, strict=True):
        bound = get_date_constant(operand) if subject_type is ScalarType.DATE else operand.value
        if not isinstance(bound, float) or bound != bound:
            return None
        low, high = -math.inf if "<" in symbol else bound, math.inf if ">" in symbol else bound
        interval = intersect_conditions(
            interval, Interval(name, low, high, symbol != ">", symbol in ("<=", "="))
        )
    assert isinstance(interval, Interval)
    return interval


def _combine_intervals(
    name: str, intervals: Sequence[Interval], is_negated: bool, matches_missing: bool
) -> list[Condition]:
    """Return conditions whose union is the union of `intervals`, or its complement if `is_negated`."""
    points = {interval.low for interval in intervals if interval.low == interval.high}
    ranges = sorted(
        (interval for interval in intervals if interval.low < interval.high),
        key=lambda interval: (interval.low, not interval.low_closed),
    )
    if not is_negated:
        if points or not ranges:
            ranges.append(Interval(name, math.inf, -math.inf, special_codes=tuple(sorted(points))))
        return [replace(ranges[0], matches_missing=matches_missing), *ranges[1:]]
    gaps, start = [], (-math.inf, False)  # The second item is whether the start is excluded.
    for interval in [*ranges, Interval(name, math.inf, math.inf)]:
        if start < (interval.low, not interval.low_closed):
            gap = Interval(
                name, start[0], interval.low, not start[1], not interval.low_closed, matches_missing
            )
            gaps.append(replace(gap, special_codes=tuple(sorted(filter(gap.is_within_bounds, points)))))
        start = max(start, (interval.high, interval.high_closed))
    return [*gaps] or [Interval(name, math.inf, -math.inf)]


def _list_matching_categories(subject: Scalar, test: Expression) -> list[str] | None:
    """List the categories that pass one test of text or a boolean, or return None unless it is constant."""
    if any(operand.kind is not NodeKind.LITERAL or operand.value is None for operand in test.operands):
        return None
    if category := subject.category:
        codes, feature = list(map(category.encode_literal, test.operands)), category.get_feature()
        if test.names == ("=",):
            return [feature.categories[int(codes[0])]]
        if feature.kind is not FeatureKind.ORDERED:
            return None
        return [
            name
            for index, name in enumerate(feature.categories)
            if all(_COMPARISONS[symbol](index, code) for symbol, code in zip(test.names, codes, strict=True))
        ]
    constant = test.operands[0].value
    if test.names != ("=",) or type(constant) is not (str if subject.type is ScalarType.TEXT else bool):
        return None
    return [constant if isinstance(constant, str) else str(constant).lower()]
