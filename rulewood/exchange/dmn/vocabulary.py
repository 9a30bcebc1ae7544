"""The names and constants that the DMN reader and writer share."""

from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import ScalarType

EXTENSION_NAMESPACE = "urn:rulewood:dmn"
FIELD_ATTRIBUTE = f"{{{EXTENSION_NAMESPACE}}}field"
"""On input data, the name of the field if it is not a valid FEEL name."""
OUTPUT_ATTRIBUTE = f"{{{EXTENSION_NAMESPACE}}}output"
"""On a decision, the name of its output if that differs. It is empty for an intermediate value."""

FEEL_TYPE_NAMES = {
    ScalarType.NUMBER: "number",
    ScalarType.TEXT: "string",
    ScalarType.BOOLEAN: "boolean",
    ScalarType.DATE: "date",
}
FEEL_KEYWORDS = frozenset(
    "if then else and or in between instance true false null for some every function return satisfies".split()  # noqa: SIM905
)
TRIM_PATTERN = r"^\s+|\s+$"
"""FEEL has no `trim`, so it is written as `replace` of this pattern with the empty string."""


def create_literal(value: float | str | bool | None) -> Expression:
    """Create the node of a constant."""
    return Expression(NodeKind.LITERAL, value=value)


def create_name(*parts: str) -> Expression:
    """Create the node of a dotted name."""
    return Expression(NodeKind.NAME, names=parts)


def create_call(function_name: str, *arguments: Expression) -> Expression:
    """Create the node of a function call."""
    return Expression(NodeKind.CALL, arguments, (function_name,))


def create_operation(kind: NodeKind, *operands: Expression) -> Expression:
    """Create the node of an operator."""
    return Expression(kind, operands)


def create_member(base: Expression, name: str) -> Expression:
    """Create the node that reads the member `name` of `base`."""
    if base.kind is NodeKind.NAME:
        return create_name(*base.names, name)
    return Expression(NodeKind.MEMBER, (base,), (name,))


def create_membership(subject: Expression, tests: Expression) -> Expression:
    """Create the boolean expression that `subject` passes the unary `tests`, which are not `-`."""
    membership = create_operation(NodeKind.IN, subject, Expression(NodeKind.TESTS, tests.operands))
    return create_call("not", membership) if tests.kind is NodeKind.NEGATED_TESTS else membership


def combine_conditions(kind: NodeKind, conditions: list[Expression]) -> Expression:
    """Join one or more `conditions` with AND or OR. A long list is split, to bound the depth."""
    if len(conditions) == 1:
        return conditions[0]
    split_index = len(conditions) - 1 if len(conditions) <= 16 else len(conditions) // 2
    parts = conditions[:split_index], conditions[split_index:]
    return create_operation(kind, *(combine_conditions(kind, part) for part in parts))


NULL = create_literal(None)
TRUE = create_literal(True)
ANY_VALUE = Expression(NodeKind.TESTS)
