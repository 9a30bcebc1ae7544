"""Formatting of a syntax tree as text that parses back to the same tree."""

import json
import re
from collections.abc import Callable

from rulewood.core.values import format_exact_number
from rulewood.expressions.syntax import Expression, NodeKind

_KEYWORDS = frozenset({"if", "then", "else", "and", "or", "between", "in", "true", "false", "null"})
_PLAIN_NAME = re.compile(r"[^\W\d]\w*")
_COMPARISON_PRECEDENCE, _SUM_PRECEDENCE, _NEGATE_PRECEDENCE, _ATOM_PRECEDENCE = 3, 4, 7, 8
_PRECEDENCES = {
    NodeKind.IF: 0,
    NodeKind.OR: 1,
    NodeKind.AND: 2,
    **dict.fromkeys(map(NodeKind, ("=", "!=", "<", "<=", ">", ">=", "in")), _COMPARISON_PRECEDENCE),
    NodeKind.ADD: _SUM_PRECEDENCE,
    NodeKind.SUBTRACT: _SUM_PRECEDENCE,
    NodeKind.MULTIPLY: 5,
    NodeKind.DIVIDE: 5,
    NodeKind.POWER: 6,
    NodeKind.NEGATE: _NEGATE_PRECEDENCE,
}


def quote_expression_name(name: str) -> str:
    """Put `name` in backticks, unless it is a plain word and not a keyword."""
    if _PLAIN_NAME.fullmatch(name) and name.casefold() not in _KEYWORDS:
        return name
    return f"`{name.replace('`', '``')}`"


def format_literal(value: float | str | bool | None) -> str:
    """Format a number exactly, and any other value as JSON."""
    return format_exact_number(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def format_expression(
    expression: Expression, quote_name: Callable[[str], str] = quote_expression_name
) -> str:
    """Format an expression or unary tests on one line, with names written by `quote_name`."""

    def format_node(node: Expression, min_precedence: int = 0) -> str:
        """Format `node`, in parentheses if it binds less tightly than `min_precedence`."""
        precedence, operands = _PRECEDENCES.get(node.kind, _ATOM_PRECEDENCE), node.operands
        match node.kind:
            case NodeKind.LITERAL:
                text = format_literal(node.value)
            case NodeKind.NAME:
                text = ".".join(map(quote_name, node.names))
            case NodeKind.MEMBER:
                is_literal = operands[0].kind is NodeKind.LITERAL
                text = f"{format_node(operands[0], precedence + is_literal)}.{quote_name(node.names[0])}"
            case NodeKind.CALL:
                text = f"{node.names[0]}({', '.join(map(format_node, operands))})"
            case NodeKind.LIST:
                text = f"[{', '.join(map(format_node, operands))}]"
            case NodeKind.STRUCTURE:
                entries = zip(node.names, map(format_node, operands), strict=True)
                members = (
                    f"{quote_name(name) if name else format_literal(name)}: {value}"
                    for name, value in entries
                )
                text = f"{{{', '.join(members)}}}"
            case NodeKind.IF:
                text = "if {} then {} else {}".format(*map(format_node, operands))
            case NodeKind.NEGATE:
                text = f"-{format_node(operands[0], precedence)}"
            case NodeKind.IN:
                subject, tests = format_node(operands[0], _SUM_PRECEDENCE), format_node(operands[1])
                is_range = [test.kind for test in operands[1].operands] == [NodeKind.RANGE_TEST]
                text = f"{subject} in {tests}" if is_range else f"{subject} in ({tests})"
            case NodeKind.TESTS:
                text = ", ".join(map(format_node, operands)) or "-"
            case NodeKind.NEGATED_TESTS:
                text = f"not({', '.join(map(format_node, operands))})"
            case NodeKind.COMPARISON_TEST:
                text = format_node(operands[0], _SUM_PRECEDENCE)
                if node.names[0] != "=" or text.startswith(("not(", "[")):
                    text = f"{node.names[0]} {text}"
            case NodeKind.RANGE_TEST:
                start, end = "[" if node.names[0] == ">=" else "(", "]" if node.names[1] == "<=" else ")"
                low, high = (format_node(operand, _SUM_PRECEDENCE) for operand in operands)
                text = f"{start}{low}..{high}{end}"
            case _:
                left = format_node(operands[0], precedence + (precedence == _COMPARISON_PRECEDENCE))
                text = f"{left} {node.kind} {format_node(operands[1], precedence + 1)}"
        return f"({text})" if precedence < min_precedence else text

    return format_node(expression)
