"""Type checking of expressions, and their compilation to instructions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from rulewood.core.dates import parse_day_number
from rulewood.core.schema import FeatureKind
from rulewood.errors import format_suggestion, truncate_repr
from rulewood.expressions import text_functions
from rulewood.expressions.builder import ProgramBuilder, ProgramSizeError
from rulewood.expressions.functions import FUNCTIONS, emit_negation
from rulewood.expressions.instructions import Opcode, Register
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import (
    Scalar,
    ScalarType,
    Structure,
    Value,
    ValueList,
    are_equality_comparable,
    describe_type,
    emit_is_null,
    is_null_type,
    select_value,
    validate_extent,
)

MIRRORED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "=", "!=": "!="}
"""For each comparison, the one that gives the same result with the operands swapped."""

_ARITHMETIC_OPCODES = {
    NodeKind.ADD: Opcode.ADD,
    NodeKind.SUBTRACT: Opcode.SUBTRACT,
    NodeKind.MULTIPLY: Opcode.MULTIPLY,
    NodeKind.DIVIDE: Opcode.DIVIDE,
    NodeKind.POWER: Opcode.POWER,
}
_DATE_MEMBER_OPCODES = {"year": Opcode.YEAR, "month": Opcode.MONTH, "day": Opcode.DAY}


class Scope(Protocol):
    """The named values that an expression can read. A name can contain dots."""

    def find_value(self, name: str) -> Value | None:
        """Return the value called `name`, or None."""

    def list_names(self) -> Iterable[str]:
        """List the names, for suggestions."""


class ExpressionCompiler:
    """Compiles expressions over the names of `scope` into `builder`."""

    def __init__(self, builder: ProgramBuilder, scope: Scope, local_values: Mapping[str, Value] = {}) -> None:
        self._builder, self._scope, self._local_values = builder, scope, local_values

    def compile_expression(self, node: Expression) -> Value:
        """Emit the instructions for `node`, and return its typed value.

        Raises:
            RuleTextError: For an unknown name or function, a type error, or a program that is too large.
        """
        try:
            return validate_extent(self._compile_node(node), node)
        except ProgramSizeError as error:
            raise node.create_error(str(error)) from None

    def compile_scalar(self, node: Expression, expected_type: ScalarType) -> Register:
        """Compile `node`, and return its register. Raise RuleTextError unless it has `expected_type`."""
        return _require_type(self.compile_expression(node), expected_type, node)

    def compile_tests(self, subject: Value, tests: Expression) -> Register:
        """Return whether `subject` satisfies the unary `tests`."""
        builder, results = self._builder, []
        for test in tests.operands:
            comparisons = [
                self._compile_comparison(operator, subject, self.compile_expression(operand), operand)
                for operator, operand in zip(test.names, test.operands, strict=True)
            ]
            results.append(builder.emit_reduction(Opcode.AND, comparisons))
        result = builder.emit_reduction(Opcode.OR, results) if results else builder.emit_constant(1)
        return builder.emit(Opcode.NOT, result) if tests.kind is NodeKind.NEGATED_TESTS else result

    def _compile_node(self, node: Expression) -> Value:
        """Compile `node` according to its kind."""
        builder, operands, compile_expression = self._builder, node.operands, self.compile_expression
        match node.kind:
            case NodeKind.LITERAL:
                return compile_literal(builder, node.value)
            case NodeKind.NAME:
                return self._resolve_name(node)
            case NodeKind.MEMBER:
                return self._get_member(compile_expression(operands[0]), node.names, node)
            case NodeKind.CALL:
                return self._compile_call(node, list(map(compile_expression, operands)))
            case NodeKind.LIST:
                return ValueList(tuple(map(compile_expression, operands)), (None,) * len(operands))
            case NodeKind.STRUCTURE:
                return self._compile_structure(node)
            case NodeKind.IF:
                condition = self.compile_scalar(operands[0], ScalarType.BOOLEAN)
                branches = list(map(compile_expression, operands[1:]))
                return select_value(builder, condition, branches, operands[1:])
            case NodeKind.NEGATE:
                number = self.compile_scalar(operands[0], ScalarType.NUMBER)
                return Scalar(ScalarType.NUMBER, emit_negation(builder, number))
            case NodeKind.AND | NodeKind.OR:
                booleans = [self.compile_scalar(operand, ScalarType.BOOLEAN) for operand in operands]
                return Scalar(ScalarType.BOOLEAN, builder.emit(Opcode[node.kind.name], *booleans))
            case NodeKind.IN:
                subject = compile_expression(operands[0])
                return Scalar(ScalarType.BOOLEAN, self.compile_tests(subject, operands[1]))
        left, right = map(compile_expression, operands)
        if node.kind in _ARITHMETIC_OPCODES:
            return self._compile_arithmetic(node, left, right)
        if operands[0].kind is NodeKind.LITERAL:
            result = self._compile_comparison(MIRRORED_OPERATORS[node.kind], right, left, operands[0])
        else:
            result = self._compile_comparison(node.kind, left, right, operands[1])
        return Scalar(ScalarType.BOOLEAN, result)

    def _resolve_name(self, node: Expression) -> Value:
        """Find the longest prefix of a dotted name that is a value, and then its members."""
        for length in [1] if node.names[0] in self._local_values else range(len(node.names), 0, -1):
            name = ".".join(node.names[:length])
            if value := self._local_values.get(name) or self._scope.find_value(name):
                return self._get_member(value, node.names[length:], node)
        name = ".".join(node.names)
        suggestion = format_suggestion(name, [*self._local_values, *self._scope.list_names()])
        hint = " For text, put it in double quotes" * name[:1].isupper()
        raise node.create_error(f"there is no value {truncate_repr(name)}. {suggestion}{hint}")

    def _get_member(self, base: Value, path: Sequence[str], node: Expression) -> Value:
        """Follow `path` into a structure or a date, or into each item of a list."""
        if not path or is_null_type(base):
            return base
        if isinstance(base, Structure):
            member, rest = base.find_member(path)
            if member is None:
                suggestion = format_suggestion(path[0], [*base.members, *base.lazy_members])
                raise node.create_error(f"there is no member {truncate_repr(path[0])}. {suggestion}")
            return self._get_member(member, rest, node)
        if isinstance(base, ValueList):
            items = tuple(self._get_member(item, path, node) for item in base.items)
            return ValueList(items, base.item_presences, base.presence)
        if base.type is ScalarType.DATE and (opcode := _DATE_MEMBER_OPCODES.get(path[0])):
            part = Scalar(ScalarType.NUMBER, self._builder.emit(opcode, base.register))
            return self._get_member(part, path[1:], node)
        raise node.create_error(f"{describe_type(base)} has no member {truncate_repr(path[0])}")

    def _compile_structure(self, node: Expression) -> Structure:
        """Compile a structure literal, in which each member can read the members before it."""
        local_values, members = dict(self._local_values), {}
        compiler = ExpressionCompiler(self._builder, self._scope, local_values)
        for name, operand in zip(node.names, node.operands, strict=True):
            members[name] = local_values[name] = compiler.compile_expression(operand)
        return Structure(members)

    def _compile_arithmetic(self, node: Expression, left: Value, right: Value) -> Scalar:
        """Compile an arithmetic operator, or the concatenation of text."""
        types = describe_type(left), describe_type(right)
        if node.kind is NodeKind.SUBTRACT and types == ("a date", "a date"):
            raise node.create_error("dates cannot be subtracted; use days_between(start, end)")
        is_text = node.kind is NodeKind.ADD and set(types) - {ScalarType.NULL} == {ScalarType.TEXT}
        result_type = ScalarType.TEXT if is_text else ScalarType.NUMBER
        operands = [
            _require_type(value, result_type, operand)
            for value, operand in zip((left, right), node.operands, strict=True)
        ]
        opcode = Opcode.HOST_CALL if is_text else _ARITHMETIC_OPCODES[node.kind]
        argument = text_functions.CONCATENATE if is_text else None
        return Scalar(result_type, self._builder.emit(opcode, *operands, argument=argument))

    def _compile_comparison(
        self, operator: str, left: Value, right: Value, right_node: Expression
    ) -> Register:
        """Compare two values. A category field compares with a literal by its codes."""
        builder = self._builder
        if operator == "!=":
            return builder.emit(Opcode.NOT, self._compile_comparison("=", left, right, right_node))
        if is_null_type(left) or is_null_type(right):
            return (
                emit_is_null(builder, right if is_null_type(left) else left)
                if operator == "="
                else builder.null
            )
        if operator == "=" and isinstance(left, Structure) and isinstance(right, Structure):
            if not are_equality_comparable(left, right):
                raise right_node.create_error(
                    "= requires structures with the same member names and types, and no lists"
                )
            results = [builder.emit(Opcode.EQUAL, emit_is_null(builder, left), emit_is_null(builder, right))]
            for name, member in left.members.items():
                results.append(self._compile_comparison("=", member, right.members[name], right_node))
            return builder.emit_reduction(Opcode.AND, results)
        if isinstance(left, Scalar) and (category := left.category) and right_node.kind is NodeKind.LITERAL:
            code, feature = category.encode_literal(right_node), category.get_feature()
            register = category.register
            if operator != "=":
                if feature.kind is not FeatureKind.ORDERED:
                    raise right_node.create_error(f"{feature.name!r} is a category with no order")
                register = builder.emit_lookup(register, range(feature.unseen_code))
            left, right = Scalar(ScalarType.NUMBER, register), compile_literal(builder, code)
        elif (
            not (isinstance(left, Scalar) and isinstance(right, Scalar))
            or left.type is not right.type
            or (left.type is ScalarType.BOOLEAN and operator != "=")
        ):
            hint = '; write a date as date("2027-01-31")' * (describe_type(left) == "a date")
            raise right_node.create_error(
                f"{operator} cannot compare {describe_type(left)} with {describe_type(right)}{hint}"
            )
        operands = [left.register, right.register][:: -1 if operator.startswith(">") else 1]
        if operator == "=":
            return builder.emit(Opcode.EQUAL, *operands)
        if left.type is ScalarType.TEXT:
            function = text_functions.TEXT_LESS_EQUAL if "=" in operator else text_functions.TEXT_LESS
            return builder.emit(Opcode.HOST_CALL, *operands, argument=function)
        return builder.emit(Opcode.LESS_EQUAL if "=" in operator else Opcode.LESS, *operands)

    def _compile_call(self, node: Expression, arguments: Sequence[Value]) -> Value:
        """Compile a call of the first overload that accepts `arguments`."""
        builder, name = self._builder, node.names[0]
        if name == "coalesce" and arguments:
            result = arguments[0]
            for argument, operand in zip(arguments[1:], node.operands[1:], strict=True):
                is_present = builder.emit(Opcode.NOT, emit_is_null(builder, result))
                result = select_value(builder, is_present, [result, argument], [node, operand])
            return result
        if (day_number := get_date_constant(node)) is not None:
            return Scalar(ScalarType.DATE, builder.emit_constant(day_number))
        if name not in FUNCTIONS:
            suggestion = format_suggestion(name, [*FUNCTIONS, "coalesce"])
            raise node.create_error(
                "coalesce needs an argument"
                if name == "coalesce"
                else f"there is no function {name!r}. {suggestion}"
            )
        for parameter_types, result_type, emit, is_variadic in FUNCTIONS[name]:
            values = _unpack_list_literal(arguments) if is_variadic else arguments
            types = parameter_types * max(len(values), 1) if is_variadic else parameter_types
            registers = [
                value.register
                for value, expected_type in zip(values, types, strict=False)
                if isinstance(value, Scalar) and value.type in (expected_type, ScalarType.NULL)
            ]
            if len(registers) == len(values) == len(types):
                return Scalar(result_type, emit(builder, *registers))
        expected = " or ".join(
            f"({', '.join([*signature.parameter_types, *['...'] * signature.is_variadic])})"
            for signature in FUNCTIONS[name]
        )
        actual = ", ".join(describe_type(argument).removeprefix("a ") for argument in arguments[:10])
        raise node.create_error(f"{name} takes {expected}, not ({actual})")


def compile_literal(builder: ProgramBuilder, value: float | str | bool | None) -> Scalar:
    """Return a constant of the type of `value`."""
    if value is None:
        return Scalar(ScalarType.NULL, builder.null)
    if isinstance(value, str):
        return Scalar(ScalarType.TEXT, builder.emit_constant(value), frozenset([value]))
    return Scalar(
        ScalarType.BOOLEAN if isinstance(value, bool) else ScalarType.NUMBER, builder.emit_constant(value)
    )


def get_date_constant(node: Expression) -> float | None:
    """Return the day number if `node` is like `date("2027-01-31")`. Raise RuleTextError if it is no date."""
    if node.kind is not NodeKind.CALL or node.names != ("date",) or len(node.operands) != 1:
        return None
    if not isinstance(text := node.operands[0].value, str):
        return None
    try:
        return parse_day_number(text)
    except ValueError as error:
        raise node.operands[0].create_error(str(error)) from None


def _unpack_list_literal(arguments: Sequence[Value]) -> Sequence[Value]:
    """Return the items of the only argument if it is a list of fixed length, and otherwise `arguments`."""
    match arguments:
        case [ValueList(items, item_presences, None)] if all(item is None for item in item_presences):
            return items
    return arguments


def _require_type(value: Value, expected_type: ScalarType, node: Expression) -> Register:
    """Return the register of `value`. Raise RuleTextError at `node` unless it has `expected_type`."""
    if isinstance(value, Scalar) and value.type in (expected_type, ScalarType.NULL):
        return value.register
    expected = describe_type(Scalar(expected_type, 0))
    raise node.create_error(f"expected {expected}, but this is {describe_type(value)}")
