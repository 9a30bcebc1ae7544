"""Parsing of expressions and unary tests, with errors that give the line and column."""

import math
import re
from contextvars import ContextVar
from dataclasses import replace
from functools import cache

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken, v_args

from rulewood.errors import RuleTextError, truncate_repr
from rulewood.expressions.syntax import MAX_EXPRESSION_LENGTH, Expression, NodeKind
from rulewood.rules.language.syntax import get_token_text

_NEGATED_TESTS = re.compile(r"\s*not\s*\((.*)\)\s*", re.IGNORECASE | re.DOTALL)
_CONSTANTS = {"TRUE": True, "FALSE": False, "NULL": None}
_start_location: ContextVar[tuple[int, int]] = ContextVar("start_location")


def parse_expression(text: str, line: int = 1, column: int = 1) -> Expression:
    """Parse an expression.

    Args:
        text: The expression's source.
        line: The line of its file on which `text` starts.
        column: The column at which it starts.

    Raises:
        RuleTextError: If `text` has a syntax error, or exceeds the limit of length or depth.
    """
    return _parse_text(text, "expression", line, column)


def parse_unary_tests(text: str, line: int = 1, column: int = 1) -> Expression:
    """Parse an input cell of a decision table as a TESTS or NEGATED_TESTS node. See `parse_expression`."""
    if text.strip() == "-":
        return Expression(NodeKind.TESTS, line=line, column=column)
    if match := _NEGATED_TESTS.fullmatch(text):
        tests = _parse_text(match[1], "unary_tests", line, column + match.start(1))
        return replace(tests, kind=NodeKind.NEGATED_TESTS)
    return _parse_text(text, "unary_tests", line, column)


def _parse_text(text: str, start_rule: str, line: int, column: int) -> Expression:
    """Parse `text`, which starts at `line` and `column`, from the grammar rule `start_rule`."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise RuleTextError(
            line, column, f"the expression is longer than the limit of {MAX_EXPRESSION_LENGTH:,} characters"
        )
    _start_location.set((line, column))
    try:
        expression = _get_parser().parse(text, start_rule)
    except UnexpectedToken as error:
        if error.token.type != "$END":
            message = f"{truncate_repr(str(error.token))} is not allowed at this point of an expression"
            raise RuleTextError(*_get_location(error.line, error.column), message) from None
        lines = text.rstrip().split("\n")
        location = _get_location(len(lines), len(lines[-1]) + 1)
        raise RuleTextError(*location, "the expression is incomplete") from None
    except UnexpectedInput as error:
        message = (
            f"{text[error.pos_in_stream or 0]!r} is not allowed here; write text in straight double quotes, "
            "and a name that is not a plain word in backticks"
        )
        raise RuleTextError(*_get_location(error.line, error.column), message) from None
    assert isinstance(expression, Expression)
    return expression


@cache
def _get_parser() -> Lark:
    """Return the cached LALR parser. It builds nodes as it reduces, so deep input causes no recursion."""
    return Lark.open_from_package(
        "rulewood.expressions",
        "grammar.lark",
        parser="lalr",
        start=["expression", "unary_tests"],
        transformer=_NodeFactory(),
        maybe_placeholders=False,
    )


def _get_location(line: int | None, column: int | None) -> tuple[int, int]:
    """Convert a location in the text being parsed to a location in its file."""
    start_line, start_column = _start_location.get()
    line, column = line or 1, column or 1
    return start_line + line - 1, column + start_column - 1 if line == 1 else column


def _create_node(
    token: Token,
    kind: NodeKind,
    *operands: Expression,
    names: tuple[str, ...] = (),
    value: float | str | bool | None = None,
) -> Expression:
    """Create a node at the location of `token`."""
    return Expression(kind, operands, names, value, *_get_location(token.line, token.column))


def _decode_token(token: Token) -> str:
    """Return the text of a name or a string, without its quotes and escapes."""
    try:
        return get_token_text(token)
    except RuleTextError as error:
        raise RuleTextError(*_get_location(error.line, error.column), error.cause) from None


def _select_nodes(children: tuple[Token | Expression, ...]) -> list[Expression]:
    """Return the `children` that are not punctuation."""
    return [child for child in children if isinstance(child, Expression)]


def _create_tests(tests: list[Expression]) -> Expression:
    """Create a TESTS node. A plain value tests for equality, and a list for equality with any item."""
    items = [item for test in tests for item in (test.operands if test.kind is NodeKind.LIST else [test])]
    if not items:
        raise tests[0].create_error("no value is in an empty list")
    return items[0].create_node(
        NodeKind.TESTS,
        *(
            item
            if item.kind in (NodeKind.COMPARISON_TEST, NodeKind.RANGE_TEST)
            else item.create_node(NodeKind.COMPARISON_TEST, item, names=("=",))
            for item in items
        ),
    )


@v_args(inline=True)
class _NodeFactory(Transformer[Token, Expression]):
    """Builds the node for each grammar rule, in the method of that rule's name."""

    def conditional(self, keyword: Token, *operands: Expression) -> Expression:
        return _create_node(keyword, NodeKind.IF, *operands)

    def binary(self, left: Expression, operator: Token, right: Expression) -> Expression:
        return _create_node(operator, NodeKind(operator.lower().replace("==", "=")), left, right)

    def between(
        self, subject: Expression, keyword: Token, low: Expression, _: Token, high: Expression
    ) -> Expression:
        test = _create_node(keyword, NodeKind.RANGE_TEST, low, high, names=(">=", "<="))
        return _create_node(keyword, NodeKind.IN, subject, _create_tests([test]))

    def membership_test(self, subject: Expression, keyword: Token, test: Expression) -> Expression:
        tests = test if test.kind is NodeKind.TESTS else _create_tests([test])
        return _create_node(keyword, NodeKind.IN, subject, tests)

    def negation(self, sign: Token, operand: Expression) -> Expression:
        if isinstance(operand.value, float):
            return _create_node(sign, NodeKind.LITERAL, value=0 - operand.value)
        return _create_node(sign, NodeKind.NEGATE, operand)

    def member(self, base: Expression, name: Token) -> Expression:
        if base.kind is NodeKind.NAME and len(base.names) < 100:
            return replace(base, names=(*base.names, _decode_token(name)))
        return _create_node(name, NodeKind.MEMBER, base, names=(_decode_token(name),))

    def number(self, token: Token) -> Expression:
        node = _create_node(token, NodeKind.LITERAL, value=float(token))
        if math.isinf(float(token)):
            raise node.create_error(f"{truncate_repr(str(token))} is too large for a number")
        return node

    def string(self, token: Token) -> Expression:
        return _create_node(token, NodeKind.LITERAL, value=_decode_token(token))

    def constant(self, token: Token) -> Expression:
        return _create_node(token, NodeKind.LITERAL, value=_CONSTANTS[token.type])

    def name(self, token: Token) -> Expression:
        return _create_node(token, NodeKind.NAME, names=(_decode_token(token),))

    def call(self, name: Token, *children: Token | Expression) -> Expression:
        function_name = " ".join(name.lower().split()) if name.isascii() else str(name)
        return _create_node(name, NodeKind.CALL, *_select_nodes(children), names=(function_name,))

    def parenthesized(self, _open: Token, operand: Expression, _close: Token) -> Expression:
        return operand

    def list_literal(self, bracket: Token, *children: Token | Expression) -> Expression:
        return _create_node(bracket, NodeKind.LIST, *_select_nodes(children))

    def entry(self, name: Token, operand: Expression) -> tuple[str, Expression]:
        return _decode_token(name), operand

    def structure(self, brace: Token, *entries: tuple[str, Expression]) -> Expression:
        members = dict(entries)
        node = _create_node(brace, NodeKind.STRUCTURE, *members.values(), names=tuple(members))
        if len(members) < len(entries):
            raise node.create_error("a structure has two members with the same name")
        return node

    def comparison_test(self, operator: Token, operand: Expression) -> Expression:
        return _create_node(operator, NodeKind.COMPARISON_TEST, operand, names=(operator.replace("==", "="),))

    def range_test(self, start: Token, low: Expression, high: Expression, end: Token) -> Expression:
        operators = ">=" if start == "[" else ">", "<=" if end == "]" else "<"
        return _create_node(start, NodeKind.RANGE_TEST, low, high, names=operators)

    def test_group(self, *children: Token | Expression) -> Expression:
        return _create_tests(_select_nodes(children))

    unary_tests = test_group
