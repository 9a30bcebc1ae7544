"""Parsing of rule text into syntax trees, with errors that give the line and column."""

import json
from functools import cache
from typing import TypeAlias

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from rulewood.core import values
from rulewood.errors import RuleTextError, truncate_repr

MAX_TEXT_LENGTH = 20_000_000

SyntaxNode: TypeAlias = Tree[Token]

_TERMINAL_DESCRIPTIONS = {
    "WORD": "a name or value",
    "SIGN": "a comparison",
    "_NEWLINE": "the end of the line",
    "RULE_LINE": "'IF'",
    "ELSE_LINE": "'ELSE'",
    "BAND_LINE": "'BAND'",
    "STEP_LINE": "'LET', 'MODEL', 'TABLE', 'OUTPUT'",
    "LET_LINE": "'LET'",
    "POLICY_LINE": "'POLICY'",
}


@cache
def _get_parser(start: str = "start") -> Lark:
    """Return the cached LALR parser for the grammar rule `start`."""
    return Lark.open_from_package(
        "rulewood.rules.language", "grammar.lark", parser="lalr", start=start, propagate_positions=True
    )


def parse_statements(text: str, start: str = "start") -> list[SyntaxNode]:
    """Parse `text` into one syntax node per statement.

    Args:
        text: The text of a policy or a rule file.
        start: The grammar's start rule: "start" for a policy, or "rule_file".

    Raises:
        RuleTextError: If `text` has a syntax error or is longer than `MAX_TEXT_LENGTH`.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise RuleTextError(1, 1, f"the text is longer than the limit of {MAX_TEXT_LENGTH:,} characters")
    return get_child_nodes(_parse_text(text.removeprefix("\ufeff") + "\n", start))


def parse_tests(text: str) -> SyntaxNode:
    """Parse the tests of one rule, joined by AND. Raise RuleTextError for a syntax error."""
    return _parse_text(text, "tests")


def _parse_text(text: str, start: str) -> SyntaxNode:
    """Parse `text` from the grammar rule `start`, converting Lark's errors to RuleTextError."""
    try:
        return _get_parser(start).parse(text)
    except UnexpectedToken as error:
        actual = (
            _TERMINAL_DESCRIPTIONS["_NEWLINE"]
            if error.token.type in ("_NEWLINE", "$END")
            else truncate_repr(str(error.token))
        )
        expected = sorted(
            _describe_terminal(terminal, start)
            for terminal in (error.accepts or error.expected) - {"STRING", "QUOTED_NAME", "$END"}
        )
        hint = ". For two fields, write a rule for each side of OR" * (error.token.lower() == "or")
        raise RuleTextError(
            error.line, error.column, f"expected {' or '.join(expected)}, not {actual}{hint}"
        ) from None
    except UnexpectedInput as error:
        character = text.split("\n")[error.line - 1][error.column - 1 : error.column]
        message = (
            f"{character!r} is not allowed here; put a name or value that has it in straight double quotes"
        )
        raise RuleTextError(error.line, error.column, message) from None


def _describe_terminal(terminal: str, start: str) -> str:
    """Describe a grammar terminal for an error message."""
    return _TERMINAL_DESCRIPTIONS.get(terminal) or repr(
        _get_parser(start).get_terminal(terminal).pattern.value.upper()
    )


def get_child_nodes(node: SyntaxNode) -> list[SyntaxNode]:
    """Return the children of `node` that are subtrees."""
    return [child for child in node.children if isinstance(child, Tree)]


def get_child_tokens(node: SyntaxNode) -> list[Token]:
    """Return the children of `node` that are tokens."""
    return [child for child in node.children if isinstance(child, Token)]


def create_syntax_error(node: SyntaxNode | Token, message: str) -> RuleTextError:
    """Create an error with `message` at the line and column of `node`."""
    location = node if isinstance(node, Token) else node.meta
    return RuleTextError(location.line or 1, location.column or 1, message)


def get_token_text(token: Token) -> str:
    """Return the text of `token`, decoding a quoted string as JSON. Raise RuleTextError for a bad escape."""
    if token.type == "QUOTED_NAME":
        return token[1:-1].replace("``", "`")
    if token.type != "STRING":
        return str(token)
    try:
        text: str = json.loads(token, strict=False)
        text.encode()
    except ValueError:
        raise create_syntax_error(token, "a backslash in quotes must begin an escape, as in JSON") from None
    return text


def parse_number_token(token: Token) -> float:
    """Parse `token` as a number. Raise RuleTextError if it is not one, or is NaN."""
    try:
        if (value := values.parse_number(get_token_text(token))) == value:
            return value
    except ValueError:
        pass
    raise create_syntax_error(token, f"{truncate_repr(get_token_text(token))} is not a number")
