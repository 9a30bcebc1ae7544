"""Access to the statements of a rule file by kind, and to their WITH settings."""

import math
from collections import defaultdict
from collections.abc import Collection

from lark import Token

from rulewood.core.validation import MAX_INT32
from rulewood.errors import RuleTextError, format_suggestion
from rulewood.rules.language.syntax import (
    SyntaxNode,
    create_syntax_error,
    get_child_nodes,
    get_child_tokens,
    get_token_text,
    parse_number_token,
    parse_statements,
)


class RuleFile:
    """A parsed rule file that has at least one rule."""

    def __init__(self, text: str) -> None:
        self._statements_by_kind: defaultdict[str, list[SyntaxNode]] = defaultdict(list)
        for statement in parse_statements(text, "rule_file"):
            self._statements_by_kind[str(statement.data)].append(statement)
        self.rules = self._statements_by_kind["model_rule"]
        if not self.rules:
            raise RuleTextError(1, 1, "there is no rule; one reads like IF age < 30 THEN risk = high")

    def get_statements(self, kind: str) -> list[SyntaxNode]:
        """Return the statements of the grammar rule `kind`, in file order."""
        return self._statements_by_kind[kind]

    def get_single_statement(self, kind: str) -> SyntaxNode | None:
        """Return the statement of `kind`, or None. Raise RuleTextError if there are several."""
        if len(statements := self._statements_by_kind[kind]) > 1:
            raise create_syntax_error(statements[1], f"a file has one {kind.upper()} line")
        return statements[0] if statements else None


def find_child_node(statement: SyntaxNode, *kinds: str) -> SyntaxNode | None:
    """Return the first child of `statement` whose grammar rule is in `kinds`, or None."""
    return next((child for child in get_child_nodes(statement) if child.data in kinds), None)


def get_outcome_node(rule: SyntaxNode) -> SyntaxNode:
    """Return the node after THEN or ELSE in `rule`."""
    outcome = find_child_node(rule, "points", "assignment", "decision")
    assert outcome is not None
    return outcome


def parse_integer_token(token: Token) -> int:
    """Parse an integer. Raise RuleTextError if it is fractional or its magnitude exceeds `MAX_INT32`."""
    if not (value := parse_number_token(token)).is_integer() or abs(value) > MAX_INT32:
        raise create_syntax_error(
            token, f"{get_token_text(token)} is not a whole number from {-MAX_INT32} to {MAX_INT32}"
        )
    return int(value)


class StatementSettings:
    """The settings after WITH in one statement. Invalid settings raise RuleTextError."""

    def __init__(self, statement: SyntaxNode | None, allowed_names: Collection[str]) -> None:
        self._settings: dict[str, SyntaxNode] = {}
        list_node = None if statement is None else find_child_node(statement, "settings")
        for setting in get_child_nodes(list_node) if list_node else ():
            name = get_token_text(get_child_tokens(setting)[0]).lower()
            if name not in allowed_names:
                raise create_syntax_error(
                    setting, f"there is no setting {name!r} here. {format_suggestion(name, allowed_names)}"
                )
            if self._settings.setdefault(name, setting) is not setting:
                raise create_syntax_error(setting, f"{name} is given twice")

    def has_flag(self, name: str) -> bool:
        """Return whether the setting `name`, which must have no value, is present."""
        if name in self._settings and len(get_child_tokens(self._settings[name])) > 1:
            raise create_syntax_error(
                self._settings[name], f"{name} takes no value; leave it out to turn it off"
            )
        return name in self._settings

    def get_values(self, name: str) -> list[Token]:
        """Return the value tokens of the setting `name`, or an empty list if it is absent."""
        if (setting := self._settings.get(name)) is None:
            return []
        _, *tokens = get_child_tokens(setting)
        if tokens[:1] != ["="]:
            raise create_syntax_error(setting, f"{name} needs = and a value")
        return [
            *tokens[1:],
            *(token for list_node in get_child_nodes(setting) for token in get_child_tokens(list_node)),
        ]

    def get_value(self, name: str) -> Token | None:
        """Return the single value token of the setting `name`, or None if it is absent."""
        if len(tokens := self.get_values(name)) > 1:
            raise create_syntax_error(tokens[1], f"{name} takes one value")
        return tokens[0] if tokens else None

    def parse_numbers(self, name: str, count: int, expected_sum: float | None = None) -> tuple[float, ...]:
        """Parse the setting `name` as `count` nonnegative numbers, or return an empty tuple if it is absent.

        If `expected_sum` is not None, the numbers must sum to it within 1e-6.
        """
        numbers = tuple(map(parse_number_token, self.get_values(name)))
        if numbers and (len(numbers) != count or min(numbers) < 0):
            raise create_syntax_error(self._settings[name], f"{name} takes {count} numbers, none below zero")
        if (
            numbers
            and expected_sum is not None
            and not math.isclose(sum(numbers), expected_sum, abs_tol=1e-6)
        ):
            raise create_syntax_error(self._settings[name], f"{name} must add up to {expected_sum:g}")
        return numbers
