"""The stored text of expressions and unary tests."""

from dataclasses import replace

from rulewood.errors import RuleTextError, truncate_repr
from rulewood.expressions.formatting import format_expression
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood_store.errors import StoreError


class ExpressionCodec:
    """Converts between syntax trees and text. It parses each text once, because table cells repeat."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[str, bool], Expression] = {}

    def format(self, expression: Expression) -> str:
        """Format an expression or unary tests.

        Raises:
            StoreError: If the text does not parse back to `expression`, so the version could not be loaded.
        """
        text = format_expression(expression)
        try:
            parsed = self.parse(text, is_test=expression.kind in (NodeKind.TESTS, NodeKind.NEGATED_TESTS))
            cause = "" if parsed == expression else "its text parses to a different expression"
        except RuleTextError as error:
            cause = error.cause
        if cause:
            raise StoreError(
                f"The expression {truncate_repr(text)} on line {expression.line} cannot be stored: {cause}."
            )
        return text

    def parse(self, text: str, line: int = 1, is_test: bool = False) -> Expression:
        """Parse `text` as unary tests if `is_test`, or else as an expression. Its root is at `line`."""
        if (node := self._nodes.get((text, is_test))) is None:
            from rulewood.expressions import parser  # Only a flow loads the parser.

            parse_text = parser.parse_unary_tests if is_test else parser.parse_expression
            node = self._nodes[text, is_test] = parse_text(text, line)
        return node if node.line == line else replace(node, line=line)
