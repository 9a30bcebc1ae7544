"""The syntax tree of an expression."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from rulewood.errors import RuleTextError

MAX_EXPRESSION_LENGTH = 100_000
MAX_EXPRESSION_DEPTH = 150
MAX_NAME_PARTS = 100


class NodeKind(StrEnum):
    """The kind of an `Expression`. The value of an operator is its symbol."""

    LITERAL = "literal"
    NAME = "name"
    """A dotted name, whose parts are in `names`."""
    MEMBER = "member"
    """The member `names[0]` of the operand."""
    CALL = "call"
    """The function `names[0]`, applied to the operands."""
    LIST = "list"
    STRUCTURE = "structure"
    """One operand for each of `names`. An operand can refer to the names before it."""
    IF = "if"
    NEGATE = "negate"
    ADD = "+"
    SUBTRACT = "-"
    MULTIPLY = "*"
    DIVIDE = "/"
    POWER = "**"
    AND = "and"
    OR = "or"
    EQUAL = "="
    NOT_EQUAL = "!="
    LESS = "<"
    LESS_EQUAL = "<="
    GREATER = ">"
    GREATER_EQUAL = ">="
    IN = "in"
    """A value, and a TESTS node."""
    TESTS = "tests"
    """Unary tests, of which one must hold. With no operands it is `-`, which always holds."""
    NEGATED_TESTS = "negated tests"
    """Unary tests, of which none may hold."""
    COMPARISON_TEST = "comparison test"
    """A unary test that compares with the operand by the operator `names[0]`."""
    RANGE_TEST = "range test"
    """A unary test of two endpoints. `names` has the two operators, such as (">=", "<")."""


@dataclass(frozen=True, slots=True)
class Expression:
    """A node of a syntax tree. Equality ignores its location in the source."""

    kind: NodeKind
    operands: tuple["Expression", ...] = ()
    names: tuple[str, ...] = ()
    value: float | str | bool | None = None
    """The value of a LITERAL."""
    line: int = field(default=1, compare=False)
    column: int = field(default=1, compare=False)
    depth: int = field(init=False, compare=False, repr=False)
    _value_type: type = field(init=False, repr=False)  # Python considers True equal to 1.0.

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", 1 + max([operand.depth for operand in self.operands], default=0))
        object.__setattr__(self, "_value_type", type(self.value))
        if self.depth > MAX_EXPRESSION_DEPTH:
            raise self.create_error(f"the expression nests more than {MAX_EXPRESSION_DEPTH} operations")

    def __deepcopy__(self, memo: object) -> "Expression":
        return self  # It is immutable, and copying a deep tree would exceed the recursion limit.

    def create_error(self, message: str) -> RuleTextError:
        """Create an error with `message` at this node's location."""
        return RuleTextError(self.line, self.column, message)

    def create_node(
        self, kind: NodeKind, *operands: "Expression", names: tuple[str, ...] = ()
    ) -> "Expression":
        """Create another node at this node's location."""
        return Expression(kind, operands, names, line=self.line, column=self.column)


def iter_name_nodes(
    expression: Expression, local_names: frozenset[str] = frozenset()
) -> Iterator[Expression]:
    """Yield the NAME nodes of `expression`, except those that refer to an entry of a structure literal."""
    if expression.kind is NodeKind.NAME and expression.names[0] not in local_names:
        yield expression
    for index, operand in enumerate(expression.operands):
        if index and expression.kind is NodeKind.STRUCTURE:
            local_names |= {expression.names[index - 1]}
        yield from iter_name_nodes(operand, local_names)
