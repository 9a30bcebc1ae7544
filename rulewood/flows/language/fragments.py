"""Pieces of a source line that know their location, and splitting them outside quotes and brackets."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from lark import Token

from rulewood.errors import RuleTextError, truncate_repr
from rulewood.expressions.parser import parse_expression
from rulewood.expressions.syntax import Expression
from rulewood.rules.language.syntax import MAX_TEXT_LENGTH, get_token_text

MAX_LINE_COUNT = 100_000
MAX_LINE_LENGTH = 1_000_000

_QUOTED_TEXT = r'"(?:[^"\\]|\\.)*+"|`(?:[^`]|``)++`'
_WORD = re.compile(rf"{_QUOTED_TEXT}|[-+]?[\w.][\w.+\-]*")
_QUOTE_OR_COMMENT = re.compile(rf'{_QUOTED_TEXT}|[#"`].*')
_BRACKET = re.compile(r"[\[({\])}]")
_TEXT_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*+"?')


def normalize_text_literals(text: str) -> str:
    """Normalize the double-quoted literals of a flow or policy file's `text` to NFC, as text cells are."""
    return _TEXT_LITERAL.sub(lambda match: unicodedata.normalize("NFC", match[0]), text)


@dataclass(frozen=True)
class Fragment:
    """Part of one line of a flow."""

    text: str
    line: int
    column: int = 1

    def create_error(self, message: str) -> RuleTextError:
        """Create an error with `message` at the start of this fragment."""
        return RuleTextError(self.line, self.column, message)

    def slice(self, start: int, stop: int | None = None) -> "Fragment":
        """Return `text[start:stop]` without its surrounding spaces."""
        text = self.text[start:stop]
        return Fragment(text.strip(), self.line, self.column + start + len(text) - len(text.lstrip()))

    @cached_property
    def unquoted_text(self) -> str:
        """The text with the inside of each quotation replaced by underscores."""
        return _QUOTE_OR_COMMENT.sub(lambda match: _mask_inside(match[0]), self.text)

    @cached_property
    def top_level_text(self) -> str:
        """`unquoted_text` with the inside of each pair of brackets replaced by underscores."""
        text, parts, depth, start = self.unquoted_text, list[str](), 0, 0
        for bracket in _BRACKET.finditer(text):
            parts += "_" * (bracket.start() - start) if depth else text[start : bracket.start()], bracket[0]
            depth, start = depth + 1 if bracket[0] in "[({" else max(depth - 1, 0), bracket.end()
        return "".join([*parts, text[start:]])

    def find_keywords(self, pattern: str) -> list[re.Match[str]]:
        """Find the top-level words that match `pattern`, except operands as in `state = OR`."""
        matches = re.finditer(
            rf"([=<>]\s*+)?(?<![\w.])({pattern})(?![\w.]|\s*+[=<>!])", self.top_level_text, re.IGNORECASE
        )
        return [match for match in matches if not match[1]]

    def split_at(self, separators: list[re.Match[str]]) -> list["Fragment"]:
        """Return the fragments before, between and after `separators`."""
        starts, stops = (
            [0, *(match.end() for match in separators)],
            [*(match.start() for match in separators), None],
        )
        return list(map(self.slice, starts, stops))

    def split_items(self) -> list["Fragment"]:
        """Split at the top-level commas."""
        return self.split_at(list(re.finditer(",", self.top_level_text)))

    def take_word(self, description: str) -> tuple[str, "Fragment"]:
        """Return the leading word or quoted text, and the rest. An error names it by `description`."""
        if not (match := _WORD.match(self.text)):
            actual = truncate_repr(self.text) if self.text else "the end of the line"
            hint = "; write text in straight double quotes" * self.text.startswith(("“", "”", "‘", "'"))
            raise self.create_error(f"expected {description}, not {actual}{hint}")
        token_type = {'"': "STRING", "`": "QUOTED_NAME"}.get(match[0][0], "WORD")
        token = Token(token_type, match[0], line=self.line, column=self.column)
        return get_token_text(token), self.slice(match.end())

    def take_assignment(self, example: str) -> tuple[str, "Fragment"]:
        """Split `name = value` into its two sides. `example` is for the error if it has another form."""
        name, rest = self.take_word("a name")
        if not rest.text.startswith("=") or rest.text.startswith("=="):
            raise rest.create_error(f"expected =, as in {example}")
        return name, rest.slice(1)

    def require_end(self) -> None:
        """Raise RuleTextError unless this fragment is empty."""
        if self.text:
            raise self.create_error(f"expected the end of the line, not {truncate_repr(self.text)}")

    @property
    def is_bare_word(self) -> bool:
        """Whether the whole fragment is one unquoted word."""
        return self.text[:1] not in '"`' and _WORD.fullmatch(self.text) is not None

    def parse_expression(self) -> Expression:
        """Parse this fragment as an expression."""
        return parse_expression(self.text, self.line, self.column)

    @contextmanager
    def relocate_errors(self) -> Iterator[None]:
        """Convert the location of an error in `text` alone to its location in the file."""
        try:
            yield
        except RuleTextError as error:
            raise RuleTextError(self.line, self.column + error.column - 1, error.cause) from None


def _mask_inside(quotation: str) -> str:
    """Replace all but the first and the last character of `quotation` with underscores."""
    return quotation[0] + "_" * (len(quotation) - 2) + quotation[0] * (len(quotation) > 1)


def split_lines(text: str) -> list[Fragment]:
    """Split `text` into lines without their comments, and omit those that are then empty.

    Raises:
        RuleTextError: If `text` exceeds `MAX_TEXT_LENGTH` or `MAX_LINE_COUNT`, or a line without its comment
            exceeds `MAX_LINE_LENGTH`.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise RuleTextError(1, 1, f"the text is longer than the limit of {MAX_TEXT_LENGTH:,} characters")
    if text.count("\n") > MAX_LINE_COUNT:
        raise RuleTextError(
            MAX_LINE_COUNT + 1, 1, f"the text has more than the limit of {MAX_LINE_COUNT:,} lines"
        )
    lines = [Fragment(line, number) for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1)]
    statements = [line.slice(0, len(line.unquoted_text.partition("#")[0])) for line in lines]
    for statement in statements:
        if len(statement.text) > MAX_LINE_LENGTH:
            raise RuleTextError(
                statement.line, 1, f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters"
            )
    return [statement for statement in statements if statement.text]
