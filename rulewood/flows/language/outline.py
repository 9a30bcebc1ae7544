"""What a policy's text mentions, for callers that have no model to bind it to."""

import re

from rulewood.flows.language.clause_parser import parse_outcome, split_rule
from rulewood.flows.language.fragments import Fragment, split_lines
from rulewood.flows.language.step_parser import ModelResolver, parse_model_step
from rulewood.policy.definition import ModelStep

_NAME_OR_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"|`(?:[^`]|``)++`|\w[\w.\-]*')
_READING_STATEMENT = re.compile(r"\||(field|if|else|band|let|model|output)\b", re.IGNORECASE)


def list_mentioned_names(text: str) -> list[str]:
    """List every word or quotation in the statements of `text` that can declare or read a field."""
    words = [
        Fragment(match[0], line.line, line.column + match.start()).take_word("a name")[0]
        for line in split_lines(text)
        if _READING_STATEMENT.match(line.text)
        for match in _NAME_OR_STRING.finditer(line.text)
    ]
    words += [part for word in words for part in word.split("-")]
    return list(dict.fromkeys([*words, *(word.rpartition(".")[0] or word for word in words)]))


def list_model_steps(text: str, resolve_model: ModelResolver) -> list[ModelStep]:
    """Parse the MODEL statements of `text`. Raise RuleTextError if one is invalid or its model is unknown."""
    return [
        parse_model_step(line.slice(keyword.end()), resolve_model)[0]
        for line in split_lines(text)
        if (keyword := re.match(r"model\s", line.text, re.IGNORECASE))
    ]


def list_decisions(text: str) -> list[str]:
    """List the decision of each IF, ELSE and BAND statement of `text`."""
    decisions = []
    for line in split_lines(text):
        if keyword := re.match(r"(if|band)\b|else\b", line.text, re.IGNORECASE):
            rest = line.slice(keyword.end())
            decisions.append(parse_outcome(split_rule(rest)[1] if keyword[1] else rest, ()).decision)
    return decisions


def list_rule_texts(text: str) -> list[str]:
    """List the IF and ELSE statements of `text` without their comments, in the order of `Policy.rules`."""
    return [
        line.text
        for line in split_lines(text)
        if re.match(r"(if|else)(?![\w.+\-])", line.text, re.IGNORECASE)
    ]
