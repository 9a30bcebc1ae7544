"""The category spellings that a model accepts but an export cannot match, and the decisions they affect.

SQL and PMML have no Unicode normalization. A value that matches no category, and has a character that
normalization could map into one, is ambiguous. An export refers it instead of approving it.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache

from rulewood.core.schema import Feature
from rulewood.core.values import COMMON_MISSING_MARKERS
from rulewood.policy.definition import DECLINE, REFER, Policy
from rulewood.policy.fallback import FALLBACK_SOURCE, UNSEEN_CATEGORY, list_fallback_checks

AMBIGUOUS_SOURCE = f"{FALLBACK_SOURCE}: ambiguous spelling"
"""The value of `decided_by` when an export refers an ambiguous value."""

_CODE_POINT_LIMIT = 0x30000  # No later character has a decomposition or a case mapping.
_HANGUL_JAMO, _HANGUL_SYLLABLES = range(0x1100, 0x1200), range(0xAC00, 0xD7A4)
_FOLDING_FEATURE = Feature("").enable_quote_folding()


def list_non_approvals(policy: Policy) -> set[str]:
    """Return the decisions of `policy` that cannot mean approval to the caller."""
    decisions = {DECLINE, REFER, policy.fallback_decision or REFER, *(band.decision for band in policy.bands)}
    decisions |= {rule.decision for rule in policy.rules if policy.is_known_non_approval(rule)}
    return decisions - set(policy.approvals)


def list_unguarded_inputs(policy: Policy, input_features: Sequence[Feature]) -> list[int]:
    """Return the indexes of the categorical `input_features` with which an unseen value can be approved."""
    guarded_indexes = {
        check.input_index
        for check in list_fallback_checks(policy, input_features)
        if check.trigger is UNSEEN_CATEGORY
        and policy.fallback_decision not in policy.approvals
        and check.rule_exemptions == tuple(map(policy.is_known_non_approval, policy.rules))
    }
    return [
        index
        for index, feature in enumerate(input_features)
        if not (feature.is_numeric or feature.domain or index in guarded_indexes)
    ]


def list_ambiguous_ranges(feature: Feature) -> list[tuple[int, int]]:
    """Return the inclusive code point ranges of the characters that make an unmatched value ambiguous."""
    texts = (*feature.categories, *map(str, feature.missing_markers), *COMMON_MISSING_MARKERS)
    alphabet = set(_decompose_text(" ".join(texts) + (".01truefalse" if feature.is_boolean else ".0")))
    ranges: list[tuple[int, int]] = []
    for code_point, characters in _build_unstable_characters().items():
        if characters <= alphabet:
            start = ranges.pop()[0] if ranges and ranges[-1][1] == code_point - 1 else code_point
            ranges.append((start, code_point))
    return ranges


def has_case_sensitive_boolean(feature: Feature) -> bool:
    """Return whether `feature` has `keep_case` but matches true or false in any case."""
    has_boolean = any(category.lower() in ("true", "false") for category in feature.categories)
    return feature.keep_case and (feature.is_boolean or has_boolean)


def _decompose_text(text: str) -> str:
    """Return the category key of `text` in Unicode normalization form KD."""
    return unicodedata.normalize("NFKD", _FOLDING_FEATURE.get_category_key(text))


@cache
def _build_unstable_characters() -> dict[int, frozenset[str]]:
    """Map each code point that normalization can change to its decomposition, except printable ASCII."""
    characters = map(
        chr, [*range(32), *range(128, _HANGUL_SYLLABLES.start), *range(0xE000, _CODE_POINT_LIMIT)]
    )
    return {
        ord(character): frozenset(_decompose_text(character.strip()))
        for character in characters
        if character.isspace()
        or ord(character) in _HANGUL_JAMO
        or unicodedata.category(character) in ("Mn", "Mc")
        or _FOLDING_FEATURE.get_category_key(character) != character
    }
