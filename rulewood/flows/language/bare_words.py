"""Bare words, which are text unless they name a value or nearly spell one."""

from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches

from rulewood.expressions.syntax import Expression, NodeKind

_MIN_SIMILARITY, _MIN_MISSPELLED_LENGTH = 0.8, 3


def find_misspelled_name(word: str, names: Collection[str]) -> str | None:
    """Return the item of `names` that `word` nearly spells, or None."""
    if len(word) < _MIN_MISSPELLED_LENGTH:
        return None
    key, names_by_key = word.casefold(), {name.casefold(): name for name in names}
    matches = get_close_matches(key, names_by_key, 1, _MIN_SIMILARITY) or [
        name for name in names_by_key if len(name) == len(key) and _has_one_typo(key, name)
    ]
    return names_by_key[matches[0]] if matches else None


def _has_one_typo(word: str, name: str) -> bool:
    """Return whether `word` transposes two letters of `name`, or replaces one of at least four."""
    differences = [pair for pair in zip(word, name, strict=True) if pair[0] != pair[1]]
    if len(differences) == 2:
        return differences[0] == differences[1][::-1]
    return len(differences) == 1 and len(word) > _MIN_MISSPELLED_LENGTH


def quote_bare_words(condition: Expression, names: Collection[str]) -> Expression:
    """Convert each bare word that `condition` tests for equality with, as in `grade = D`, to text."""

    def convert_word(node: Expression) -> Expression:
        if node.kind is not NodeKind.NAME or len(node.names) > 1:
            return node
        word = node.names[0]
        is_name = word in names or find_misspelled_name(word, names)
        return node if is_name else replace(node, kind=NodeKind.LITERAL, names=(), value=word)

    if not condition.operands or condition.kind is NodeKind.STRUCTURE:
        return condition
    operands = [quote_bare_words(operand, names) for operand in condition.operands]
    is_equality_test = condition.kind is NodeKind.COMPARISON_TEST and condition.names[0] in ("=", "!=")
    if is_equality_test or condition.kind in (NodeKind.EQUAL, NodeKind.NOT_EQUAL):
        operands[-1] = convert_word(operands[-1])
    return replace(condition, operands=tuple(operands))
