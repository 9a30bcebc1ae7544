"""Parsing of what follows THEN or ELSE: a decision, its REASON and its WITH outputs."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from rulewood.core.values import parse_number
from rulewood.errors import RuleTextError, format_suggestion, truncate_repr
from rulewood.expressions.syntax import Expression, NodeKind, iter_name_nodes
from rulewood.expressions.typed_values import ScalarType, describe_type
from rulewood.flows.language.bare_words import find_misspelled_name
from rulewood.flows.language.fragments import Fragment
from rulewood.flows.scope import FlowScope
from rulewood.policy.definition import PolicyClause, ReasonText
from rulewood.rules.conditions import Condition

_DECISION_PREFIX = re.compile(r"decision\s*=", re.IGNORECASE)
_SECTION_KEYWORDS = r'with|reason(?=\s++(?:[\w.+\-]++\s++)?["“\'])'
_FEEL_CONSTANTS = ("true", "false", "null")


class ParsedOutcome(NamedTuple):
    """A decision, its reason, and the text of each output."""

    decision: str
    reason: ReasonText | None
    outputs: dict[str, Fragment]


def split_rule(statement: Fragment) -> tuple[Fragment, Fragment]:
    """Split the text after IF or BAND at its THEN, skipping the `then` of each `if` expression."""
    open_count = 0
    for keyword in statement.find_keywords("if|then"):
        open_count += 1 if keyword[0].lower() == "if" else -1
        if open_count < 0:
            condition, outcome = statement.split_at([keyword])
            return condition, outcome
    raise statement.slice(len(statement.text)).create_error(
        "expected 'AND' or 'THEN', not the end of the line"
    )


def parse_outcome(text: Fragment, reserved_names: Collection[str]) -> ParsedOutcome:
    """Parse the text after THEN or ELSE. An output cannot have one of `reserved_names`."""
    keywords = [keyword for keyword in text.find_keywords(_SECTION_KEYWORDS) if keyword.start()]
    head, *sections = text.split_at(keywords)
    prefix = _DECISION_PREFIX.match(head.text)
    decision, rest = head.slice(prefix.end() if prefix else 0).take_word("a decision")
    if rest.text:
        raise head.create_error(
            'THEN names one decision, as in THEN decline REASON K01 "Text" WITH limit = 0'
        )
    if not decision.strip():
        raise head.create_error("a decision needs a name")
    reason, outputs = None, dict[str, Fragment]()
    for keyword, section in zip(keywords, sections, strict=True):
        if keyword[0].lower() == "reason":
            if reason:
                raise section.create_error("a rule has one REASON")
            reason = _parse_reason(section)
            continue
        for item in section.split_items():
            name, value = item.take_assignment("WITH limit = 50000")
            if name in outputs or name in reserved_names:
                raise item.create_error(
                    "an output reads like limit = 50000, with a name that is unique and not reserved"
                )
            outputs[name] = value
    return ParsedOutcome(decision, reason, outputs)


def _parse_reason(section: Fragment) -> ReasonText:
    """Parse an optional code and a text."""
    first_word, rest = section.take_word("a reason's code or text")
    if not rest.text:
        return ReasonText(first_word)
    text, rest = rest.take_word("a reason's text")
    rest.require_end()
    return ReasonText(text, first_word)


def build_clauses(
    rules: Sequence[tuple[tuple[Condition, ...], ParsedOutcome]], scope: FlowScope, is_standalone: bool
) -> list[PolicyClause]:
    """Type the outputs of all rules and bands together, and build their clauses.

    Raises:
        RuleTextError: If an output has two types, or is a bare word that is probably a misspelled name.
    """
    names = [name for name in scope.list_names() if " " not in name]  # No bare word spells an implicit step.
    root_names = {name.partition(".")[0] for name in names}
    expressions = {
        text: _parse_output(text, root_names, is_standalone)
        for _, outcome in rules
        for text in outcome.outputs.values()
    }
    types: dict[str, str] = {}
    for name, text in (item for _, outcome in rules for item in outcome.outputs.items()):
        if (node := expressions[text]) is not None:
            actual_type = describe_type(scope.compiler.compile_expression(node))
            if actual_type != ScalarType.NULL and types.setdefault(name, actual_type) != actual_type:
                raise text.create_error(
                    f"the output {name!r} is {types[name]} in one place and {actual_type} in another"
                )
    clauses = []
    for conditions, (decision, reason, outputs) in rules:
        nodes = {
            name: expressions[text]
            or _convert_bare_word(text, name, types.get(name, ScalarType.TEXT), names, is_standalone)
            for name, text in outputs.items()
        }
        constants = {name: node.value for name, node in nodes.items() if isinstance(node.value, float | str)}
        computed_outputs = tuple((name, node) for name, node in nodes.items() if name not in constants)
        clauses.append(PolicyClause(conditions, decision, tuple(constants.items()), computed_outputs, reason))
    return clauses


def _parse_output(text: Fragment, root_names: Collection[str], is_standalone: bool) -> Expression | None:
    """Parse an output's value, or return None if it is a bare word that names no value."""
    if not text.is_bare_word:
        return text.parse_expression()
    if text.text.lstrip("+-.")[:1].isdigit():
        with suppress(ValueError):
            return Expression(
                NodeKind.LITERAL, value=parse_number(text.text), line=text.line, column=text.column
            )
        node = text.slice(text.text.startswith("+")).parse_expression()
        if not any(iter_name_nodes(node)):  # 2027-01-31 is not meant as 1995.
            raise text.create_error(
                f"{truncate_repr(text.text)} is not a number; "
                "put text in double quotes, or spaces around an operator"
            )
        return node
    if text.text.lower() in _FEEL_CONSTANTS and not is_standalone:
        return None
    with suppress(RuleTextError):
        node = text.parse_expression()
        if all(name.names[0] in root_names for name in iter_name_nodes(node)):
            return node
    return None


def _convert_bare_word(
    word: Fragment, output_name: str, output_type: str, names: Collection[str], is_standalone: bool
) -> Expression:
    """Convert a bare word to text, unless its output has another type or it nearly spells a name."""
    if output_type != ScalarType.TEXT:
        if word.text.lower() == "null" or (
            word.text.lower() in _FEEL_CONSTANTS and output_type == "a boolean"
        ):
            return word.parse_expression()
        raise word.create_error(
            f"the output {output_name!r} is {output_type} in one place and text in another, because "
            f"there is no value {word.text!r}. {format_suggestion(word.text, names)}"
        )
    name, parts = find_misspelled_name(word.text, names), re.split(r"[.+\-]", word.text)
    if name is None and len(parts) > 1:
        # `income-dept` is a misspelled difference. In a policy, `low-income` has always been text.
        part_names = [find_misspelled_name(part, names) for part in parts]
        if is_standalone or all(part_names):
            name = next(filter(None, part_names), None)
    if name:
        raise word.create_error(
            f"there is no value {word.text!r}. Did you mean {name!r}? For text, put it in double quotes"
        )
    return Expression(NodeKind.LITERAL, value=word.text, line=word.line, column=word.column)
