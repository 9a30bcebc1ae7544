"""FEEL's operators and built-in functions, as typed terms of a flow.

FEEL gives null for operands of the wrong type. So does this module if they are constants. If they depend on
an input, the type error is raised, because the decision would be null for every request.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rulewood.errors import RuleTextError, format_suggestion
from rulewood.exchange.dmn.feel_parser import create_subset_error, normalize_name
from rulewood.exchange.dmn.flow_builder import FlowBuilder, Term
from rulewood.exchange.dmn.vocabulary import NULL, TRIM_PATTERN, create_literal
from rulewood.expressions.compiler import MIRRORED_OPERATORS, get_date_constant
from rulewood.expressions.functions import FUNCTIONS
from rulewood.expressions.parser import parse_expression
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import (
    ScalarType,
    Structure,
    ValueList,
    are_equality_comparable,
    describe_type,
)

_ROUNDING_FUNCTIONS = (
    "floor",
    "ceiling",
    "decimal",
    "round half up",
    "round half down",
    "round up",
    "round down",
)
_PARAMETER_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "not": (("negand",),),
    "abs": (("n",),),
    **dict.fromkeys(("sqrt", "exp", "log", "even", "odd"), (("number",),)),
    **dict.fromkeys(_ROUNDING_FUNCTIONS, (("n", "scale"),)),
    **dict.fromkeys(("floor", "ceiling"), (("n",), ("n", "scale"))),
    "modulo": (("dividend", "divisor"),),
    **dict.fromkeys(("min", "max", "sum", "mean"), (("list",),)),
    **dict.fromkeys(
        ("contains", "starts with", "ends with", "substring before", "substring after"),
        (("string", "match"),),
    ),
    "substring": (("string", "start position"), ("string", "start position", "length")),
    **dict.fromkeys(("string length", "upper case", "lower case"), (("string",),)),
    "string": (("from",),),
    "date": (("from",), ("year", "month", "day")),
}
"""The supported functions, and the parameter names of each overload."""
_EXPANSIONS = {
    "even": "modulo(n, 2) in [0..0]",
    "odd": "modulo(n, 2) in [1..1]",
    "round half up": "round(n, scale)",
    "round up": "if n < 0 then floor(n, scale) else ceiling(n, scale)",
    "round down": "if n < 0 then ceiling(n, scale) else floor(n, scale)",
    "round half down": "if abs(round(n, scale) - n) * 10 ** floor(scale) = 0.5 "
    "then (if n < 0 then ceiling(n, scale) else floor(n, scale)) else round(n, scale)",
}
"""The FEEL functions that flows lack, as flow expressions of their arguments `n` and `scale`."""
_MIN_EXACT_SCALE, _MAX_SCALE = 290, 6176
"""FEEL allows these scales, at which rounding changes no practical number but a double overflows."""
_DATE_MEMBERS = ("year", "month", "day")
_ISO_DATE, _EXTENDED_DATE = (
    re.compile(r"(?!0000)\d{4}-\d\d-\d\d"),
    re.compile(r"(-\d{4,9}|[1-9]\d{4,8})-\d\d-\d\d"),
)


class FeelOperations:
    """Applies operators and built-in functions to terms."""

    def __init__(self, flow: FlowBuilder) -> None:
        self._flow = flow

    def convert_type_error(self, error: RuleTextError, operands: Sequence[Term]) -> Term:
        """Return null, with a warning, if `operands` are constants. Otherwise raise `error`."""
        if any(map(self._flow.get_dependency_mask, operands)):
            raise error
        self._flow.add_warning(error.line, f"this is always null: {error.cause.rstrip('.')}")
        return self._flow.null

    def require_type(self, term: Term, scalar_type: ScalarType, line: int) -> Term:
        """Return `term` if it has `scalar_type`. Otherwise see `convert_type_error`."""
        self._flow.infer_type(term, scalar_type)
        term.require_node(line)
        if term.scalar_type in (scalar_type, ScalarType.NULL):
            return term
        if isinstance(term.value, ValueList):
            raise create_subset_error(line, f"a list in place of a {scalar_type} value")
        error = RuleTextError(
            line, 1, f"expected a {scalar_type} value, but this is {describe_type(term.value)}"
        )
        return self.convert_type_error(error, [term])

    def apply_operator(self, node: Expression, operands: Sequence[Term]) -> Term:
        """Apply the operator of `node`, or the list literal, to `operands`."""
        flow, kind, line = self._flow, node.kind, node.line
        if kind is NodeKind.LIST:
            return flow.apply_node(node, operands)
        if kind in (NodeKind.AND, NodeKind.OR):
            return flow.apply_node(
                node, [self.require_type(item, ScalarType.BOOLEAN, line) for item in operands]
            )
        if kind is NodeKind.IF:
            condition, *branches = operands
            condition = self.require_type(condition, ScalarType.BOOLEAN, line)
            if condition.node.kind is NodeKind.LITERAL:
                return branches[not condition.node.value]
            return replace(
                flow.apply_node(node, [condition, *branches]), untyped_paths=flow.unify_types(branches)
            )
        if kind in MIRRORED_OPERATORS:
            if not self._are_comparable(kind, operands[0], operands[1], line):
                return flow.null
            return flow.apply_node(node, operands)
        untyped_paths, types = flow.unify_types(operands), {item.scalar_type for item in operands}
        if kind is NodeKind.SUBTRACT and types == {ScalarType.DATE}:
            raise create_subset_error(line, "the duration between two dates, except its member 'days',")
        if kind is NodeKind.ADD and types == {ScalarType.NULL}:
            return replace(
                flow.apply_node(node, operands), value=flow.null.value, untyped_paths=untyped_paths
            )
        is_text = kind is NodeKind.ADD and ScalarType.TEXT in types and ScalarType.NUMBER not in types
        operand_type = ScalarType.TEXT if is_text else ScalarType.NUMBER
        if types - {operand_type, ScalarType.NULL} and any(map(flow.get_dependency_mask, operands)):
            return flow.apply_node(node, operands)  # This raises the type error.
        return flow.apply_node(node, [self.require_type(item, operand_type, line) for item in operands])

    def convert_test(self, subject: Term, test: Expression, operands: Sequence[Term]) -> Expression:
        """Return the unary `test` of `subject`, with `operands` as its endpoints."""
        for operator, operand in zip(test.names, operands, strict=True):
            if not self._are_comparable(operator, subject, operand, test.line):
                return test.create_node(NodeKind.COMPARISON_TEST, NULL, names=("<",))
        return replace(test, operands=tuple(operand.node for operand in operands))

    def _are_comparable(self, operator: str, left: Term, right: Term, line: int) -> bool:
        """Return whether `operator` applies to the two types. See `convert_type_error` if it does not."""
        operands, types = (left, right), {left.scalar_type, right.scalar_type}
        self._flow.unify_types(operands)
        if any(term.members for term in operands):
            raise create_subset_error(line, "a comparison of a structured input, rather than of its members,")
        for term in operands:
            term.require_node(line)
        if ScalarType.NULL in types:
            return True
        if types == {None} and operator in ("=", "!=") and are_equality_comparable(left.value, right.value):
            return True
        if types == {None} or any(isinstance(term.value, ValueList) for term in operands):
            raise create_subset_error(line, "a comparison with a list, or this comparison of two structures,")
        if len(types) == 1 and (operator in ("=", "!=") or ScalarType.BOOLEAN not in types):
            return True
        message = f"{operator} cannot compare {describe_type(left.value)} with {describe_type(right.value)}"
        self.convert_type_error(RuleTextError(line, 1, message), operands)
        return False

    def read_member(self, base: Term, name: str, line: int) -> Term:
        """Return the member `name` of a structure, a date, or each item of a list."""
        flow = self._flow
        if base.untyped_paths:
            for path in base.untyped_paths:
                flow.inferred_types.setdefault(path, ScalarType.DATE if name in _DATE_MEMBERS else None)
            return replace(base, untyped_paths=tuple((*path, name) for path in base.untyped_paths))
        if base.scalar_type is ScalarType.NULL and not base.unsupported_name:
            return flow.null
        if base.scalar_type is ScalarType.DATE and name not in _DATE_MEMBERS:
            raise create_subset_error(line, f"the member {name!r} of a date")
        if isinstance(base.value, Structure):
            name = next((key for key in base.value.members if normalize_name(key) == name), name)
        if name in base.members:
            return base.members[name]
        if base.members and base.node.names in flow.inferred_types:
            return replace(flow.null, untyped_paths=((*base.node.names, name),))
        if isinstance(base.value, Structure) and name not in base.value.members:
            suggestion = format_suggestion(name, base.value.members)
            return self.convert_type_error(
                RuleTextError(line, 1, f"there is no member {name!r}. {suggestion}"), [base]
            )
        return flow.read_member(base, name, line)

    def measure_period(self, function_name: str, dates: Sequence[Term], line: int) -> Term:
        """Apply `days_between`, `months_between` or `years_between` to a start and an end."""
        dates = [self.require_type(term, ScalarType.DATE, line) for term in dates]
        return self._flow.apply_node(Expression(NodeKind.CALL, names=(function_name,), line=line), dates)

    def call_function(
        self, name: str, arguments: Sequence[Term], named_arguments: Mapping[str, Term], line: int
    ) -> Term:
        """Call the built-in function `name`. Raise RuleTextError if it is outside the subset."""
        flow, constants = self._flow, [argument.node.value for argument in arguments]
        if name == "get value" and len(arguments) == 2 and isinstance(constants[1], str):
            return self.read_member(arguments[0], constants[1], line)
        if name == "replace" and constants[1:] == [TRIM_PATTERN, ""]:
            name, arguments = "trim", arguments[:1]
        elif name not in _PARAMETER_NAMES:
            raise create_subset_error(line, f"the function {name!r}")
        if named_arguments:
            names = next((item for item in _PARAMETER_NAMES[name] if {*item} == named_arguments.keys()), None)
            if names is None:
                error = RuleTextError(line, 1, f"{name} has no parameters ({', '.join(named_arguments)})")
                return self.convert_type_error(error, list(named_arguments.values()))
            arguments = [named_arguments[item] for item in names]
        for argument in arguments:
            argument.require_node(line)
        scale = arguments[1].node.value if name in _ROUNDING_FUNCTIONS and len(arguments) == 2 else None
        if isinstance(scale, float) and _MIN_EXACT_SCALE <= scale <= _MAX_SCALE:
            return self.require_type(arguments[0], ScalarType.NUMBER, line)
        if name in _EXPANSIONS:
            return self._expand_function(name, arguments, line)
        template = Expression(NodeKind.CALL, names=(name,), line=line)
        if name == "date" and len(arguments) == 1 and isinstance(arguments[0].node.value, str):
            return self._create_date_constant(replace(template, operands=(arguments[0].node,)))
        overloads = FUNCTIONS[name]
        overload = next(
            (item for item in overloads if len(item.parameter_types) == len(arguments)), overloads[0]
        )
        flow.unify_types(arguments if overload.is_variadic else ())
        parameter_types = overload.parameter_types * (len(arguments) if overload.is_variadic else 1)
        for argument, parameter_type in zip(arguments, parameter_types, strict=False):
            flow.infer_type(argument, None if name == "string" else parameter_type)
        try:
            return flow.apply_node(template, arguments)
        except RuleTextError as error:
            if any(argument.scalar_type is None for argument in arguments):
                actual = ", ".join(describe_type(argument.value) for argument in arguments[:10])
                raise create_subset_error(line, f"{name} of ({actual})") from None
            return self.convert_type_error(error, arguments)

    def _expand_function(self, name: str, arguments: Sequence[Term], line: int) -> Term:
        """Substitute `arguments` in the item `name` of `_EXPANSIONS`."""
        flow, max_count = self._flow, len(_PARAMETER_NAMES[name][-1])
        if not 1 <= len(arguments) <= max_count:
            error = RuleTextError(line, 1, f"{name} does not take {len(arguments)} arguments")
            return self.convert_type_error(error, arguments)
        numbers = [
            flow.bind_term(f"{name}: argument", self.require_type(item, ScalarType.NUMBER, line), line).node
            for item in arguments
        ]
        nodes = dict(zip(("n", "scale"), [*numbers, create_literal(0.0)], strict=False))

        def substitute_names(node: Expression) -> Expression:
            if node.kind is NodeKind.NAME:
                return nodes[node.names[0]]
            return replace(node, operands=tuple(map(substitute_names, node.operands)))

        return flow.create_term(substitute_names(parse_expression(_EXPANSIONS[name], line)))

    def _create_date_constant(self, call: Expression) -> Term:
        """Convert `date` of a string literal. FEEL accepts only the ISO format."""
        text = str(call.operands[0].value)
        if _EXTENDED_DATE.fullmatch(text):
            raise create_subset_error(call.line, f"the date {text!r}, whose year is not from 1 to 9999,")
        try:
            if _ISO_DATE.fullmatch(text) and get_date_constant(call) is not None:
                return self._flow.create_term(call)
        except RuleTextError:
            pass
        error = RuleTextError(call.line, 1, f"{text[:60]!r} is not a date in the format YYYY-MM-DD")
        return self.convert_type_error(error, ())
