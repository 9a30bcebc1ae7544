"""Parsing of FEEL text, by rewriting its names and strings in the syntax of flow expressions.

A FEEL name can contain spaces and operators, so it is the longest name in scope that the text spells. A call
`f(a: 1)` becomes `call(f, named(a), 1)`, since the expression grammar has only positional arguments.
"""

import json
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from rulewood.errors import RuleTextError, truncate_repr
from rulewood.exchange.dmn.vocabulary import FEEL_KEYWORDS
from rulewood.expressions.parser import parse_expression, parse_unary_tests
from rulewood.expressions.syntax import MAX_EXPRESSION_LENGTH, Expression, NodeKind

INPUT_PLACEHOLDER = "?"

_MAX_NAME_TOKENS = 48
_TOKEN = re.compile(
    r'(?P<space>\s+|//[^\n]*|/\*.*?(?:\*/|\Z))|(?P<string>"(?:[^"\\]|\\.)*+")'
    r"|(?P<number>(?:\d++(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++)?(?!\w))"
    r"|(?P<word>(?:\w|[^\x00-\x7f\s\u2018-\u201f])+)|(?P<symbol>\.\.|\*\*|[<>!=]=|.)",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{6})|(['\"\\nrt]))")
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
_NAME_SYMBOLS = frozenset("./-'\u2019+*")
_OPERATORS = frozenset({"+", "-", "*", "/", "**", "<", "<=", ">", ">=", "=", "!=", ",", ".", ".."})
_BUILT_IN_NAMES = frozenset({"date and time", "years and months duration"})
_UNSUPPORTED_KEYWORDS = {
    "for": "iteration with 'for'",
    "some": "iteration with 'some'",
    "every": "iteration with 'every'",
    "function": "a function literal",
    "instance": "'instance of'",
}


class _Token(NamedTuple):
    kind: str
    text: str
    line: int
    follows_space: bool


def create_subset_error(line: int, construct: str) -> RuleTextError:
    """Create the error for a `construct` that is valid DMN but cannot be imported."""
    return RuleTextError(line, 1, f"{construct} is outside the supported subset of DMN")


def normalize_name(name: str) -> str:
    """Collapse the whitespace in `name`, which FEEL ignores."""
    return " ".join(name.split())


def parse_feel(
    text: str, line: int, scopes: Sequence[Container[str]], member_names: Container[str], is_tests: bool
) -> Expression:
    """Parse a FEEL expression, or unary tests if `is_tests`.

    Args:
        text: The FEEL source.
        line: The line of the DMN file on which `text` starts.
        scopes: The names that can be read. A later item applies only where no earlier one has a match.
        member_names: The names that can follow a dot.
        is_tests: Whether `text` is unary tests. Those that read `?` give a LIST of boolean expressions, or
            `not` of such a list.

    Raises:
        RuleTextError: For a syntax error, or syntax that is outside the subset.
    """
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise RuleTextError(line, 1, f"the text is longer than {MAX_EXPRESSION_LENGTH:,} characters")
    tokens = _split_tokens(text, line)
    if not tokens:
        return Expression(NodeKind.TESTS if is_tests else NodeKind.LITERAL, line=line)
    rewriter = _Rewriter(tokens, scopes, member_names)
    source, line = rewriter.rewrite_tokens(), tokens[0].line
    if not is_tests:
        return parse_expression(source, line)
    if not rewriter.reads_placeholder:
        return parse_unary_tests(source, line)
    return parse_expression(f"[{source}]", line)


def _split_tokens(text: str, line: int) -> list[_Token]:
    """Split `text`, which starts on `line`, into tokens without whitespace and comments."""
    tokens, follows_space = [], False
    for match in _TOKEN.finditer(text):
        if match.lastgroup != "space":
            tokens.append(_Token(str(match.lastgroup), match[0], line, follows_space))
        elif match[0].startswith("/*") and not match[0].endswith("*/", 2):
            raise RuleTextError(line, 1, "a comment that starts with /* has no */")
        line, follows_space = line + match[0].count("\n"), match.lastgroup == "space"
    return tokens


def _decode_string(token: _Token) -> str:
    """Return the value of a string literal. A backslash that starts no escape stands for itself."""

    def decode_escape(match: re.Match[str]) -> str:
        return _CONTROL_CHARACTERS.get(match[3], match[3]) or chr(int(match[1] or match[2], 16))

    try:
        return _ESCAPE.sub(decode_escape, token.text[1:-1]).encode("utf-16", "surrogatepass").decode("utf-16")
    except ValueError:
        raise RuleTextError(token.line, 1, f"{truncate_repr(token.text)} has an invalid escape") from None


def _quote_name(name: str) -> str:
    """Put `name` in backticks."""
    return f"`{name.replace('`', '``')}`"


class _Rewriter:
    """Rewrites the tokens of one FEEL text, and keeps each on its line."""

    def __init__(
        self, tokens: list[_Token], scopes: Sequence[Container[str]], member_names: Container[str]
    ) -> None:
        self._tokens, self._scopes, self._member_names = tokens, scopes, member_names
        self._index, self._follows_operand = 0, False
        self._open_brackets: list[str] = []
        """Each is a bracket, "call" for an argument list, or ".." for a range."""
        self._context_keys: set[str] = set()
        self.reads_placeholder = False

    def rewrite_tokens(self) -> str:
        """Return the text in the syntax of flow expressions."""
        parts, line = [], self._tokens[0].line
        while self._index < len(self._tokens):
            token = self._tokens[self._index]
            parts.append("\n" * (token.line - line) + (self._rewrite_key() or self._rewrite_token(token)))
            line = token.line
        return " ".join(parts)

    def _get_text(self, offset: int) -> str:
        """Return the text of the token at `offset` from the current one, or "" if there is none."""
        index = self._index + offset
        return self._tokens[index].text if 0 <= index < len(self._tokens) else ""

    def _list_prefixes(self) -> list[str]:
        """List the text of the next token, of the next two, and so on."""
        prefixes, text = [], ""
        for token in self._tokens[self._index : self._index + _MAX_NAME_TOKENS]:
            text += " " * (token.follows_space and bool(text)) + token.text
            prefixes.append(text)
        return prefixes

    def _rewrite_key(self) -> str:
        """Consume a context's key or an argument's name, and its colon. Return "" if there is none."""
        bracket = self._open_brackets[-1] if self._open_brackets else ""
        if bracket not in ("{", "call") or self._get_text(-1) not in ("{", "(", ","):
            return ""
        tokens = self._tokens[self._index : self._index + _MAX_NAME_TOKENS]
        if is_string := tokens[0].kind == "string":
            length = 1
        else:
            is_name_part = [item.kind in ("word", "number") or item.text in _NAME_SYMBOLS for item in tokens]
            length = [*is_name_part, False].index(False)
        if not length or self._get_text(length) != ":":
            return ""
        key = _decode_string(tokens[0]) if is_string else self._list_prefixes()[length - 1]
        self._index += length + 1
        if bracket == "call":
            return f"named({_quote_name(key)}),"
        self._context_keys.add(key)
        return f"{json.dumps(key)}:"

    def _rewrite_token(self, token: _Token) -> str:
        """Consume `token`, and the rest of the name that it starts."""
        if not self._follows_operand and token.kind != "string" and (name := self._take_name(token)):
            return self._rewrite_name(name)
        follows_operand, text = self._follows_operand, token.text
        self._index += 1
        self._follows_operand = token.kind in ("string", "number") or text in ("true", "false", "null", "?")
        if token.kind == "string":
            return json.dumps(_decode_string(token))
        if text in _UNSUPPORTED_KEYWORDS:
            raise create_subset_error(token.line, _UNSUPPORTED_KEYWORDS[text])
        if token.kind == "number" or text in FEEL_KEYWORDS or text in _OPERATORS:
            if text == ".." and self._open_brackets:
                self._open_brackets[-1] = text
            return text
        if text == INPUT_PLACEHOLDER:
            self.reads_placeholder = True
            return _quote_name(text)
        if text == "@" and self._get_text(0).startswith('"'):
            if not re.fullmatch(r'"\d{4}-\d\d-\d\d"', literal := self._get_text(0)):
                raise create_subset_error(token.line, f"the time or duration @{literal[:60]}")
            self._index, self._follows_operand = self._index + 1, True
            return f"call(date, {literal})"
        if text not in ("(", ")", "[", "]", "{", "}"):
            raise RuleTextError(token.line, 1, f"{truncate_repr(text)} is not valid FEEL at this point")
        return self._rewrite_bracket(token, follows_operand)

    def _rewrite_bracket(self, token: _Token, follows_operand: bool) -> str:
        """Track the open brackets. A range can start with `]` and end with `[`."""
        brackets, text = self._open_brackets, token.text
        if text == "[" and follows_operand and brackets[-1:] != [".."]:
            raise create_subset_error(token.line, "a filter or an index in square brackets")
        is_empty_list = text == "]" and self._get_text(-2) == "["
        if text in ")}" or (text in "[]" and follows_operand) or is_empty_list:
            del brackets[-1:]
            self._follows_operand = True
        else:
            brackets.append(text)
        return text

    def _take_name(self, token: _Token) -> str | None:
        """Consume the longest known name, or else the words up to a keyword. Return None if there is none."""
        if token.kind != "word" and (token.kind == "number" or token.text in "([{-<>=!,)]}"):
            return None
        prefixes, word_count = self._list_prefixes(), 0
        for item in self._tokens[self._index : self._index + len(prefixes)]:
            if item.kind not in ("word", "number") or item.text in FEEL_KEYWORDS:
                break
            word_count += 1
        is_member = self._get_text(-1) == "."
        min_length = max(word_count, 1 + (token.text in FEEL_KEYWORDS and not is_member))
        length = word_count
        for names in [self._member_names] if is_member else self._scopes:
            lengths = [
                index
                for index, text in enumerate(prefixes[min_length - 1 :], min_length)
                if text in names or text in self._context_keys or text in _BUILT_IN_NAMES
            ]
            if lengths:
                length = lengths[-1]
                break
        self._index += length
        return prefixes[length - 1] if length else None

    def _rewrite_name(self, name: str) -> str:
        """Rewrite a name that has been consumed, and the parenthesis that follows it in a call."""
        if self._get_text(0) != "(":
            self._follows_operand = True
            return _quote_name(name)
        self._index += 1
        self._open_brackets.append("call")
        return "not(" if name == "not" else f"call({_quote_name(name)}{',' * (self._get_text(0) != ')')}"
