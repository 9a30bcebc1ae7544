"""Formatting of rules as IF-THEN text that parses back to the same conditions."""

import json
import math
import re
from collections.abc import Iterable
from functools import cache

from rulewood.core.schema import Feature, Schema
from rulewood.core.values import format_exact_number
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.rules.rule import Rule

_KEYWORDS = frozenset(
    {
        "if",
        "then",
        "else",
        "and",
        "or",
        "not",
        "in",
        "is",
        "except",
        "missing",
        "unseen",
        "anything",
        "always",
        "with",
        "points",
    }
)
_BARE_NAME = re.compile(r"[^\W\d][\w.\-]*")
_BARE_VALUE = re.compile(r"\w[\w.\-]*")


def format_rules(rules: Iterable[Rule], schema: Schema) -> list[str]:
    """Format each rule as `IF conditions THEN outcome`."""
    to_text = cache(lambda condition: format_condition(condition, schema[condition.feature]))
    return [
        f"IF {' AND '.join(map(to_text, rule.conditions)) or 'always'} THEN {_format_outcome(rule, schema)}"
        for rule in rules
    ]


def format_condition(condition: Condition, feature: Feature, keep_negation: bool = False) -> str:
    """Format `condition` on `feature` as one test, in parentheses if it has OR alternatives.

    Unless `keep_negation` is true, a test that excludes most categories lists the others, or `unseen`.
    """
    name = quote_name(feature.name)
    if isinstance(condition, Interval):
        test, alternatives = _format_interval_parts(condition, name)
    else:
        test, alternatives = _format_category_parts(condition, name, feature, keep_negation)
    if condition.matches_missing:
        if test == f"{name} is not missing":
            return f"{name} is anything"
        alternatives.append("missing")
    if test is None:
        test = f"{name} is {alternatives.pop(0)}" if alternatives else f"{name} in {{}}"
    return f"({' or '.join([test, *alternatives])})" if alternatives else test


def _format_outcome(rule: Rule, schema: Schema) -> str:
    """Format the text after THEN: the rule's points, value or most probable class."""
    if rule.points is not None:
        return f"{rule.points:+d} points"
    if rule.value is not None:
        outcome = format_exact_number(rule.value)
    else:
        class_index = rule.probabilities.index(max(rule.probabilities))
        outcome = quote_value(schema.labels[class_index])
    return f"{quote_name(schema.target.name)} = {outcome}"


def _format_interval_parts(interval: Interval, name: str) -> tuple[str | None, list[str]]:
    """Return the main test of `interval`, or None if it matches no number, and its OR alternatives."""
    included_codes = [
        format_exact_number(code) for code in interval.special_codes if not interval.is_within_bounds(code)
    ]
    excluded_codes = [
        format_exact_number(code) for code in interval.special_codes if interval.is_within_bounds(code)
    ]
    if interval.low > interval.high or interval.high == -math.inf or interval.low == math.inf:
        return (_format_membership(name, included_codes) if included_codes else None), []
    low, high = format_exact_number(interval.low), format_exact_number(interval.high)
    upper_bound = f"{'<=' if interval.high_closed else '<'} {high}"
    if interval.low == -math.inf and interval.high == math.inf:
        return (
            _format_membership(name, excluded_codes, negated=True)
            if excluded_codes
            else f"{name} is not missing"
        ), []
    if interval.low == -math.inf:
        test = f"{name} {upper_bound}"
    elif interval.high == math.inf:
        test = f"{name} {'>=' if interval.low_closed else '>'} {low}"
    elif interval.low == interval.high and interval.is_within_bounds(interval.low):
        test = f"{name} = {low}"
    else:
        test = f"{low} {'<=' if interval.low_closed else '<'} {name} {upper_bound}"
    return (f"{test} except {{{', '.join(excluded_codes)}}}" if excluded_codes else test), included_codes


def _format_category_parts(
    condition: CategorySet, name: str, feature: Feature, keep_negation: bool
) -> tuple[str | None, list[str]]:
    """Return the main test of `condition`, or None if it lists no category, and its OR alternatives."""
    categories, negated, alternatives = condition.values, condition.negated, []
    if negated and not categories:
        return f"{name} is not missing", []
    if negated and not keep_negation and 2 * len(categories) > len(feature.categories):
        # Most categories are excluded, so list the shorter complement.
        excluded = set(categories)
        categories = tuple(category for category in feature.categories if category not in excluded)
        negated, alternatives = False, ["unseen"]
    quoted_categories = [quote_value(category) for category in categories]
    return (_format_membership(name, quoted_categories, negated) if quoted_categories else None), alternatives


def _format_membership(name: str, members: list[str], negated: bool = False) -> str:
    """Format a membership test, with = or != if there is only one member."""
    if len(members) == 1:
        return f"{name} {'!=' if negated else '='} {members[0]}"
    return f"{name} {'not in' if negated else 'in'} {{{', '.join(members)}}}"


def quote_name(name: str) -> str:
    """Quote a field name, unless it is a valid bare name."""
    return _quote_if_needed(name, _BARE_NAME)


def quote_value(value: str) -> str:
    """Quote a category, unless it is a valid bare value."""
    return _quote_if_needed(value, _BARE_VALUE)


def _quote_if_needed(text: str, bare_pattern: re.Pattern[str]) -> str:
    """Quote `text` as a JSON string, unless it matches `bare_pattern` and is not a keyword."""
    if bare_pattern.fullmatch(text) and text.casefold() not in _KEYWORDS:
        return text
    return json.dumps(text, ensure_ascii=False)
