"""Binding of parsed tests to conditions on typed fields."""

import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from lark import Token

from rulewood.core import values
from rulewood.core.column_names import normalize_name
from rulewood.core.schema import Feature, FeatureKind
from rulewood.errors import format_suggestion
from rulewood.rules.atoms import FeatureAtoms
from rulewood.rules.conditions import CategorySet, Condition, Interval, intersect_conditions
from rulewood.rules.language.syntax import (
    SyntaxNode,
    create_syntax_error,
    get_child_nodes,
    get_child_tokens,
    get_token_text,
    parse_number_token,
)

_MIRRORED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_COMPARISON_FUNCTIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class ConditionBinder:
    """Converts syntax nodes to conditions on `features`.

    A category that a rule names and its field lacks is added to the field, unless the field is ordered or in
    `closed_fields`.
    """

    def __init__(self, features: Iterable[Feature], closed_fields: Iterable[str] = ()) -> None:
        self.features = {feature.name: feature for feature in features}
        self._closed_fields = set(closed_fields)
        self._initial_categories = {name: feature.categories for name, feature in self.features.items()}
        # Cached because the rules of a tree share most of their tests.
        self._bind_test_cached, self.is_satisfiable = (
            cache(self._bind_test),
            cache(self._is_satisfiable),
        )

    def bind_conditions(self, tests: SyntaxNode) -> tuple[Condition, ...]:
        """Convert `tests` to one condition per field, intersecting the tests on the same field.

        Raises:
            RuleTextError: If a test is invalid, or the tests on a field are unsatisfiable.
        """
        conditions: dict[str, Condition] = {}
        for test in get_child_nodes(tests):
            condition = self._bind_test_cached(test)
            if previous_condition := conditions.get(condition.feature):
                condition = intersect_conditions(previous_condition, condition)
            if not self.is_satisfiable(condition):
                raise create_syntax_error(test, f"no value of {condition.feature!r} can pass this rule")
            conditions[condition.feature] = condition
        return tuple(conditions.values())

    def add_field(self, feature: Feature, is_closed: bool) -> None:
        """Add `feature` unless a field has its name. If `is_closed`, a rule cannot add a category to it."""
        if feature.name not in self.features:
            self.features[feature.name], self._initial_categories[feature.name] = feature, feature.categories
            self._closed_fields.update([feature.name] * is_closed)

    def find_field(self, name: str) -> Feature | None:
        """Return the one field that has `name`, exactly or after normalization, or else None."""
        if name in self.features:
            return self.features[name]
        key = normalize_name(name)
        matches = [
            feature for candidate, feature in self.features.items() if normalize_name(candidate) == key
        ]
        return matches[0] if len(matches) == 1 else None

    def resolve_field(self, token: Token) -> Feature:
        """Return the field that `token` names. Raise RuleTextError if there is none."""
        if (feature := self.find_field(name := get_token_text(token))) is None:
            raise create_syntax_error(
                token,
                f"there is no field {name!r}; FIELD declares one. {format_suggestion(name, self.features)}",
            )
        return feature

    def _is_satisfiable(self, condition: Condition) -> bool:
        """Return whether any value, including a missing one, satisfies `condition`."""
        return bool(FeatureAtoms(self.features[condition.feature], [condition]).compute_mask(condition))

    def _bind_test(self, test: SyntaxNode) -> Condition:
        """Convert a test to the union of its OR alternatives, which must be on one field."""
        first, *alternatives = get_child_nodes(test)
        condition = self._bind_simple_test(first)
        for alternative in alternatives:
            feature = self.features[condition.feature]
            if alternative.data in ("missing", "unseen"):
                alternative_condition = self._bind_keyword_test(feature, alternative, str(alternative.data))
            elif alternative.data == "value":
                alternative_condition = self._bind_membership(feature, get_child_tokens(alternative))
            else:
                alternative_condition = self._bind_simple_test(alternative)
            if alternative_condition.feature != condition.feature:
                raise create_syntax_error(
                    alternative, "OR joins tests on one field; for two fields, write a rule for each"
                )
            condition = _compute_union(condition, alternative_condition, alternative)
        return condition

    def _bind_simple_test(self, test: SyntaxNode) -> Condition:
        """Convert a test that has no OR alternatives to a condition."""
        tokens, value_tokens = (
            get_child_tokens(test),
            [token for list_node in get_child_nodes(test) for token in get_child_tokens(list_node)],
        )
        feature = self.resolve_field(tokens[2 if test.data == "between" else 0])
        if test.data == "between":
            if tokens[1] not in _MIRRORED_OPERATORS or tokens[3] not in _MIRRORED_OPERATORS:
                raise create_syntax_error(test, "a range reads like 30 <= age < 40")
            lower = self._bind_comparison(feature, _MIRRORED_OPERATORS[tokens[1]], tokens[0])
            condition = intersect_conditions(lower, self._bind_comparison(feature, tokens[3], tokens[4]))
        elif test.data == "comparison" and tokens[1] in _MIRRORED_OPERATORS:
            condition = self._bind_comparison(feature, tokens[1], tokens[2])
        elif test.data == "comparison":
            condition = self._bind_membership(feature, tokens[2:], negated=tokens[1] == "!=")
        elif test.data in ("among", "not_among"):
            return self._bind_membership(feature, value_tokens, negated=test.data == "not_among")
        else:
            return self._bind_keyword_test(feature, test, str(test.data).removeprefix("is_"))
        return (
            intersect_conditions(condition, self._bind_membership(feature, value_tokens, negated=True))
            if value_tokens
            else condition
        )

    def _bind_comparison(self, feature: Feature, symbol: str, bound: Token) -> Condition:
        """Bind `feature symbol bound`, where `symbol` is <, <=, > or >=, for a numeric or ordered feature."""
        if feature.is_numeric:
            if symbol.startswith("<"):
                return Interval(feature.name, high=parse_number_token(bound), high_closed=symbol == "<=")
            return Interval(feature.name, low=parse_number_token(bound), low_closed=symbol == ">=")
        if feature.kind is not FeatureKind.ORDERED:
            raise create_syntax_error(
                bound, f"{feature.name!r} is a category with no order, so it takes =, != or IN"
            )
        rank = feature.categories.index(self.resolve_category(feature.name, bound))
        matching_categories = (
            category
            for index, category in enumerate(feature.categories)
            if _COMPARISON_FUNCTIONS[symbol](index, rank)
        )
        return CategorySet(feature.name, tuple(sorted(matching_categories)))

    def _bind_membership(
        self, feature: Feature, value_tokens: list[Token], negated: bool = False
    ) -> Condition:
        """Bind the test that `feature` is one of `value_tokens`, or none of them if `negated`."""
        if not feature.is_numeric:
            categories = {self.resolve_category(feature.name, token) for token in value_tokens}
            return CategorySet(feature.name, tuple(sorted(categories)), negated)
        bounds = (-math.inf, math.inf) if negated else (math.inf, -math.inf)
        return Interval(
            feature.name, *bounds, special_codes=tuple(sorted(set(map(parse_number_token, value_tokens))))
        )

    def _bind_keyword_test(self, feature: Feature, node: SyntaxNode, keyword: str) -> Condition:
        """Bind an IS test, where `keyword` is "missing", "not_missing", "unseen" or "anything"."""
        if keyword != "unseen":
            value_condition = self._bind_membership(feature, [], negated=keyword != "missing")
            return replace(value_condition, matches_missing=keyword != "not_missing")
        if feature.is_numeric:
            raise create_syntax_error(
                node, f"{feature.name!r} is a number, and only a category can be unseen"
            )
        return CategorySet(feature.name, tuple(sorted(self._initial_categories[feature.name])), negated=True)

    def resolve_category(self, name: str, token: Token) -> str:
        """Return the canonical spelling of the category in `token`, adding it to the field if allowed."""
        feature, text = self.features[name], values.format_category(get_token_text(token))
        code = (
            replace(feature, refuse_unseen=False).encode(text)
            if feature.refuse_unseen
            else feature.encode(text)
        )
        if math.isnan(code):
            raise create_syntax_error(token, f"{text!r} means missing; write: {name} is missing")
        if code < feature.unseen_code:
            return feature.categories[int(code)]
        if name in self._closed_fields or feature.kind is FeatureKind.ORDERED:
            raise create_syntax_error(
                token, f"{text!r} is not a value of {name!r}. {format_suggestion(text, feature.categories)}"
            )
        self.features[name] = feature.add_category(text)
        return text


def _compute_union(first: Condition, second: Condition, node: SyntaxNode) -> Condition:
    """Return the union of two conditions on one feature. Raise RuleTextError at `node` for two ranges."""
    matches_missing = first.matches_missing or second.matches_missing
    if isinstance(first, CategorySet) and isinstance(second, CategorySet):
        complement = intersect_conditions(
            replace(first, negated=not first.negated), replace(second, negated=not second.negated)
        )
        assert isinstance(complement, CategorySet)
        return replace(complement, negated=not complement.negated, matches_missing=matches_missing)
    assert isinstance(first, Interval)
    assert isinstance(second, Interval)
    if first.low <= first.high and second.low <= second.high:
        raise create_syntax_error(node, "a condition has one range; write a rule for each")
    range_interval = first if first.low <= first.high else second
    codes = {*first.special_codes, *second.special_codes}
    exception_codes = (
        code
        for code in codes
        if range_interval.is_within_bounds(code) != (first.matches_value(code) or second.matches_value(code))
    )
    return replace(
        range_interval, matches_missing=matches_missing, special_codes=tuple(sorted(exception_codes))
    )
