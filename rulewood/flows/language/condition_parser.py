"""Parsing of the condition of an IF statement, in which a test is rule syntax or else an expression."""

import re
from dataclasses import replace

from lark import Token

from rulewood.core.schema import LEARNABLE_KINDS, Feature, FeatureKind
from rulewood.core.values import COMMON_MISSING_MARKERS, normalize_category
from rulewood.errors import RuleTextError, format_suggestion
from rulewood.expressions.compiler import MIRRORED_OPERATORS
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import Scalar, ScalarType, describe_type
from rulewood.flows.cell_conditions import convert_tests
from rulewood.flows.conversions import create_tested_feature
from rulewood.flows.language.bare_words import quote_bare_words
from rulewood.flows.language.fragments import Fragment
from rulewood.flows.scope import FlowScope
from rulewood.flows.table_binding import format_value_name
from rulewood.policy.steps import ValueStep
from rulewood.rules.conditions import CategorySet, Condition, intersect_conditions
from rulewood.rules.language.binding import ConditionBinder
from rulewood.rules.language.syntax import (
    SyntaxNode,
    create_syntax_error,
    get_child_nodes,
    get_child_tokens,
    get_token_text,
    parse_tests,
)

_NUMBER = re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)(e[-+]?\d++)?", re.IGNORECASE)
_MISSING_TEST = re.compile(r"\sis\s++(not\s++)?missing$", re.IGNORECASE)
_ORDERING = re.compile("[<>]=?")


class ConditionParser:
    """Binds the tests of rules to conditions on fields and on computed values.

    Attributes:
        value_binder: Holds the feature of each computed value, date or text field that has been tested.
        implicit_steps: The step of each expression that has been tested.
    """

    def __init__(self, scope: FlowScope, field_binder: ConditionBinder, is_standalone: bool) -> None:
        self._scope, self._field_binder, self._is_standalone = scope, field_binder, is_standalone
        self._names = dict.fromkeys(scope.list_names())
        self.value_binder = ConditionBinder([])
        self.implicit_steps: dict[str, ValueStep] = {}
        self._conditions_by_text: dict[str, Condition] = {}

    def parse_conditions(self, text: Fragment) -> tuple[Condition, ...]:
        """Convert the tests in `text` to one condition per value. Raise RuleTextError if one is invalid."""
        conditions: dict[str, Condition] = {}
        for test in [] if text.text.lower() == "always" else _split_conjunction(text):
            if (condition := self._conditions_by_text.get(test.text)) is None:
                condition = self._conditions_by_text[test.text] = self._parse_test(test)
            name = condition.feature
            if name in conditions:
                condition = intersect_conditions(conditions[name], condition)
            binder = self.value_binder if name in self.value_binder.features else self._field_binder
            if not binder.is_satisfiable(condition):
                raise test.create_error(f"no value of {name!r} can pass this rule")
            conditions[name] = condition
        return tuple(conditions.values())

    def find_binder(self, name: str) -> ConditionBinder | None:
        """Return the binder that has the field or the computed value `name`, or None if there is neither."""
        value = self._scope.find_computed_value(name)
        field = None if value else self._field_binder.find_field(name)
        if value is None and field and field.kind in (FeatureKind.DATE, FeatureKind.TEXT):
            name, value = field.name, self._scope.load_field(field.name)
        if isinstance(value, Scalar):
            self.value_binder.add_field(create_tested_feature(name, value), value.possible_texts is not None)
            return self.value_binder
        return self._field_binder if field and value is None else None

    def _parse_test(self, test: Fragment) -> Condition:
        """Bind `test` as rule syntax if it compares one value with constants, or else as an expression."""
        try:
            with test.relocate_errors():
                tests = parse_tests(test.text)
        except RuleTextError as rule_error:
            try:
                expression = _parse_test_expression(test)
            except RuleTextError as expression_error:
                raise max(rule_error, expression_error, key=lambda error: error.column) from None
            return self._bind_expression(expression)
        alternatives = [
            alternative for node in get_child_nodes(tests) for alternative in get_child_nodes(node)
        ]
        with test.relocate_errors():
            subjects = set(map(self._find_subject, alternatives)) - {""}
        if len(subjects) == 1 and len(get_child_nodes(tests)) == 1 and (name := subjects.pop()):
            value = self._scope.find_computed_value(name)
            if isinstance(value, Scalar) and value.category:  # A LET that only renames a category field.
                _rename_subject(alternatives, name, name := value.category.get_feature().name)
            with test.relocate_errors():
                binder = self.find_binder(name) or self._field_binder
                return binder.bind_conditions(tests)[0]
        try:
            expression = _parse_test_expression(test)
        except RuleTextError:
            with test.relocate_errors():
                self._field_binder.bind_conditions(tests)  # Its error is more specific.
            raise
        return self._bind_expression(expression)

    def _find_subject(self, alternative: SyntaxNode) -> str | None:
        """Return the name that an alternative compares with constants, "" if it has none, or else None."""
        if alternative.data in ("value", "missing", "unseen"):
            return ""
        tokens = get_child_tokens(alternative)
        subject = tokens.pop(2 if alternative.data == "between" else 0)
        operands = [token for token in tokens if token.type != "SIGN"]
        name, scope = get_token_text(subject), self._scope
        value = scope.find_computed_value(name)
        field = None if value else self._field_binder.find_field(name)
        if value is None and field is None:
            if subject.type == "WORD" and (not name.isidentifier() or scope.find_value(name)):
                return None  # It can be a number, or an arithmetic expression.
            suggestion = format_suggestion(name, scope.list_names())
            raise create_syntax_error(
                subject, f"there is no field {name!r}; FIELD declares one. {suggestion}"
            )
        if value is None and field:
            name = field.name
        elif not isinstance(value, Scalar):
            return None
        is_date = (
            value.type is ScalarType.DATE if value else field is not None and field.kind is FeatureKind.DATE
        )
        if is_date and (operands or get_child_nodes(alternative)):
            return None
        is_text = (
            value.type is ScalarType.TEXT and not value.category
            if value
            else field is not None and field.kind is FeatureKind.TEXT
        )
        if is_text and (any(map(_ORDERING.fullmatch, tokens)) or not all(map(_is_exact_category, operands))):
            return None
        return (
            None
            if any(self._is_reference(operand, None if value else field) for operand in operands)
            else name
        )

    def _is_reference(self, operand: Token, field: Feature | None) -> bool:
        """Return whether `operand`, which is compared with `field` or a computed value, is not a constant."""
        text = get_token_text(operand)
        if operand.type != "WORD" or _NUMBER.fullmatch(text):
            return operand.type == "QUOTED_NAME"
        other = self._scope.fields.get(text)
        if field and not field.is_numeric and (other or self._scope.find_computed_value(text)):
            if field.get_category_key(text) in map(field.get_category_key, field.categories):
                return False
            if other:  # In a policy, `purpose = housing` has always tested for a category.
                is_category_test = not self._is_standalone and {field.kind, other.kind} <= {*LEARNABLE_KINDS}
                return not (other.is_numeric or is_category_test)
        is_number = field.is_numeric if field else False
        return is_number or text.lower() == "null" or bool(other or self._scope.find_computed_value(text))

    def _bind_expression(self, expression: Expression) -> Condition:
        """Bind a boolean expression to a condition on the value that it compares, or else on itself."""
        scope = self._scope
        expression = quote_bare_words(expression, self._names)
        result = scope.compiler.compile_expression(expression)
        if not (isinstance(result, Scalar) and result.type is ScalarType.BOOLEAN):
            raise expression.create_error(
                f"a condition is true or false, but this is {describe_type(result)}"
            )
        if comparison := _split_comparison(expression):
            subject, tests = comparison
            value = scope.compiler.compile_expression(subject)
            if isinstance(value, Scalar) and value.type is ScalarType.NUMBER:
                name = format_value_name(subject)
                if (conditions := convert_tests(name, value, tests)) and len(conditions) == 1:
                    self._add_tested_expression(name, subject)
                    tests_for_null = any(test.operands[0].value is None for test in tests.operands)
                    return conditions[0] if tests_for_null else replace(conditions[0], matches_missing=False)
        name = format_value_name(expression)
        if expression.kind in (NodeKind.OR, NodeKind.IF):
            name = f"({name})"
        self._add_tested_expression(name, _propagate_nulls(expression))
        return CategorySet(name, ("true",))

    def _add_tested_expression(self, name: str, expression: Expression) -> None:
        """Make `name` testable, with an implicit step for `expression` unless it is already a value."""
        if name not in self._scope.fields and self._scope.find_computed_value(name) is None:
            self._scope.values[name] = self._scope.compiler.compile_expression(expression)
            self.implicit_steps[name] = ValueStep(name, expression, is_implicit=True, line=expression.line)
        self.find_binder(name)


def _parse_test_expression(test: Fragment) -> Expression:
    """Parse an expression, or one in rule syntax's `… is missing` or `low < … <= high`."""
    if not test.find_keywords("or|if"):
        if match := _MISSING_TEST.search(test.top_level_text):
            subject = test.slice(0, match.start()).parse_expression()
            kind = NodeKind.NOT_EQUAL if match[1] else NodeKind.EQUAL
            return subject.create_node(kind, subject, subject.create_node(NodeKind.LITERAL))
        signs = list(_ORDERING.finditer(test.top_level_text))
        if len(signs) == 2 and signs[0][0][0] == signs[1][0][0]:
            parts = [part.parse_expression() for part in test.split_at(signs)]
            step = 1 if signs[0][0][0] == "<" else -1
            (low, subject, high), (low_sign, high_sign) = parts[::step], signs[::step]
            operators = ">" + low_sign[0][1:], "<" + high_sign[0][1:]
            tests = low.create_node(
                NodeKind.TESTS, low.create_node(NodeKind.RANGE_TEST, low, high, names=operators)
            )
            return subject.create_node(NodeKind.IN, subject, tests)
    return test.parse_expression()


def _is_exact_category(token: Token) -> bool:
    """Return whether binding `token` as a category keeps its text, as a comparison of text requires."""
    text = get_token_text(token)
    return (
        text == normalize_category(text.strip(), keep_case=True)
        and normalize_category(text) not in COMMON_MISSING_MARKERS
    )


def _split_conjunction(text: Fragment) -> list[Fragment]:
    """Split `text` at each top-level AND. It is one test if it has a top-level OR or `if`."""
    separators, open_range_count = [], 0
    for keyword in text.find_keywords("and|or|if|between"):
        if (word := keyword[0].lower()) in ("or", "if"):
            return [text]
        if word == "and" and not open_range_count:
            separators.append(keyword)
        else:
            open_range_count += 1 if word == "between" else -1
    return text.split_at(separators)


def _rename_subject(alternatives: list[SyntaxNode], name: str, new_name: str) -> None:
    """Replace the first token `name` of each of `alternatives` with `new_name`."""
    for alternative in alternatives:
        for index, child in enumerate(alternative.children):
            if isinstance(child, Token) and get_token_text(child) == name:
                alternative.children[index] = child.update("WORD", new_name)
                break


def _split_comparison(expression: Expression) -> tuple[Expression, Expression] | None:
    """Return the subject and the unary tests of a comparison or an `in`, or None for another expression."""
    if expression.kind is NodeKind.IN:
        return expression.operands[0], expression.operands[1]
    if expression.kind not in MIRRORED_OPERATORS:
        return None
    (subject, bound), operator = expression.operands, expression.kind.value
    if subject.kind is NodeKind.LITERAL:
        subject, bound, operator = bound, subject, MIRRORED_OPERATORS[operator]
    test = bound.create_node(NodeKind.COMPARISON_TEST, bound, names=(operator,))
    return subject, bound.create_node(NodeKind.TESTS, test)


def _propagate_nulls(condition: Expression) -> Expression:
    """Make each equality in `condition` null for a null operand, unless it tests for null.

    In FEEL it would be false, and a rule would ignore the null instead of triggering the fallback.
    """
    operands, create_node = condition.operands, condition.create_node
    if condition.kind in (NodeKind.AND, NodeKind.OR) or (condition.kind, condition.names) == (
        NodeKind.CALL,
        ("not",),
    ):
        return replace(condition, operands=tuple(map(_propagate_nulls, operands)))
    null = create_node(NodeKind.LITERAL)
    if condition.kind is NodeKind.IN:
        operands = (operands[0], *(operand for test in operands[1].operands for operand in test.operands))
    elif condition.kind not in (NodeKind.EQUAL, NodeKind.NOT_EQUAL):
        return condition
    if null not in operands:
        for operand in operands[: 1 if condition.kind is NodeKind.IN else 2]:
            if operand.kind is not NodeKind.LITERAL:
                condition = create_node(
                    NodeKind.IF, create_node(NodeKind.EQUAL, operand, null), null, condition
                )
    return condition
