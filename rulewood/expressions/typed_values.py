"""The static types of expressions, and the registers that hold a value of each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, TypeAlias

from rulewood.core.schema import Feature
from rulewood.expressions.builder import MAX_REGISTERS, ProgramBuilder, ProgramSizeError
from rulewood.expressions.instructions import Opcode, Register
from rulewood.expressions.syntax import MAX_NAME_PARTS, Expression

MAX_STRUCTURE_DEPTH = 32


class ScalarType(StrEnum):
    """The type of a value that fits one register."""

    NUMBER = "number"
    TEXT = "text"
    BOOLEAN = "boolean"
    DATE = "date"
    NULL = "null"
    """The type of the literal `null`, which is compatible with every type."""


class CategoryCodes(NamedTuple):
    """The codes of a category field, which compare with a literal as the field's encoder does."""

    register: Register
    get_feature: Callable[[], Feature]
    encode_literal: Callable[[Expression], float]
    """Returns the code of a literal. Raises RuleTextError if it cannot be a category of the field."""


@dataclass(frozen=True)
class Scalar:
    """A number, text, boolean or date in `register`."""

    type: ScalarType
    register: Register
    possible_texts: frozenset[str] | None = None
    """Every string that a text value can be, if they are all constants."""
    category: CategoryCodes | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Structure:
    """Named members. They are all null where the structure is."""

    members: Mapping[str, "Value"]
    presence: Register | None = None
    """True where the structure is not null. None if it never is."""
    lazy_members: Mapping[str, Callable[[], "Value"]] = field(default_factory=dict, compare=False)
    """Functions that emit further members. These can be read by name, but are not part of the value."""

    def find_member(self, path: Sequence[str]) -> "tuple[Value | None, Sequence[str]]":
        """Return the member that the longest prefix of `path` names, or None, and the rest of `path`."""
        for length in range(min(len(path), MAX_NAME_PARTS), 0, -1):
            if (name := ".".join(path[:length])) in self.members:
                return self.members[name], path[length:]
        return self.lazy_members[path[0]]() if path[0] in self.lazy_members else None, path[1:]

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The number of nested values, and the depth of nesting."""
        return _measure_values(list(self.members.values()))


@dataclass(frozen=True)
class ValueList:
    """A list of those `items` whose entry in `item_presences` is true or None."""

    items: tuple["Value", ...]
    item_presences: tuple[Register | None, ...]
    presence: Register | None = None
    """True where the list is not null. None if it never is."""

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The number of nested values, and the depth of nesting."""
        return _measure_values(self.items)


Value: TypeAlias = Scalar | Structure | ValueList


def _measure_values(values: Sequence[Value]) -> tuple[int, int]:
    """Return the `extent` of a container of `values`."""
    extents = [(1, 0) if isinstance(value, Scalar) else value.extent for value in values]
    return 1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0)


def validate_extent(value: Value, node: Expression) -> Value:
    """Return `value`. Raise if it is too large: shared members can double its size at each level."""
    size, depth = (1, 0) if isinstance(value, Scalar) else value.extent
    if depth > MAX_STRUCTURE_DEPTH:
        raise node.create_error(f"structures and lists nest more than {MAX_STRUCTURE_DEPTH} deep")
    if size > MAX_REGISTERS:
        raise ProgramSizeError
    return value


def is_null_type(value: Value) -> bool:
    """Return whether `value` has the type of the literal `null`."""
    return isinstance(value, Scalar) and value.type is ScalarType.NULL


def describe_type(value: Value) -> str:
    """Return the type of `value` as a noun phrase, such as "a number"."""
    if isinstance(value, Scalar):
        return value.type if value.type in (ScalarType.TEXT, ScalarType.NULL) else f"a {value.type}"
    return "a structure" if isinstance(value, Structure) else "a list"


def are_equality_comparable(left: Value, right: Value) -> bool:
    """Return whether `=` applies: to null, scalars of one type, or structures of the same such members."""
    if is_null_type(left) or is_null_type(right):
        return True
    if isinstance(left, Structure) and isinstance(right, Structure):
        return left.members.keys() == right.members.keys() and all(
            are_equality_comparable(member, right.members[name]) for name, member in left.members.items()
        )
    return isinstance(left, Scalar) and isinstance(right, Scalar) and left.type is right.type


def iter_registers(value: Value) -> Iterator[Register]:
    """Yield every register of `value`."""
    if isinstance(value, Scalar):
        yield value.register
        return
    presences = [value.presence, *(value.item_presences if isinstance(value, ValueList) else ())]
    yield from (presence for presence in presences if presence is not None)
    for child in value.items if isinstance(value, ValueList) else value.members.values():
        yield from iter_registers(child)


def iter_scalars(value: Value) -> Iterator[Scalar]:
    """Yield `value` if it is a scalar, and otherwise every scalar inside it."""
    if isinstance(value, Scalar):
        yield value
    else:
        for child in value.items if isinstance(value, ValueList) else value.members.values():
            yield from iter_scalars(child)


def map_registers(value: Value, convert: Callable[[Register], Register]) -> Value:
    """Return a value of the same type, with each register replaced by the result of `convert`."""

    def convert_optional(register: Register | None) -> Register | None:
        return None if register is None else convert(register)

    if isinstance(value, Scalar):
        return Scalar(value.type, convert(value.register), value.possible_texts)
    if isinstance(value, Structure):
        members = {name: map_registers(member, convert) for name, member in value.members.items()}
        return Structure(members, convert_optional(value.presence))
    items = tuple(map_registers(item, convert) for item in value.items)
    return ValueList(
        items, tuple(map(convert_optional, value.item_presences)), convert_optional(value.presence)
    )


def emit_is_null(builder: ProgramBuilder, value: Value) -> Register:
    """Return whether `value` is null."""
    if isinstance(value, Scalar):
        return builder.emit_is_null(value.category.register if value.category else value.register)
    if value.presence is None:
        return builder.emit_constant(0)
    return builder.emit(Opcode.NOT, builder.emit(Opcode.EQUAL, value.presence, builder.emit_constant(1)))


def merge_values(
    builder: ProgramBuilder,
    values: Sequence[Value],
    nodes: Sequence[Expression],
    choose: Callable[[list[Register]], Register],
) -> Value:
    """Combine alternative `values` of one type into the one that `choose` selects, register by register.

    Raises:
        RuleTextError: At the item of `nodes` for the first value whose type differs from the others'.
    """
    null = Scalar(ScalarType.NULL, builder.null)
    typed_values = [value for value in values if not is_null_type(value)]
    if not typed_values:
        return null
    expected_type = describe_type(first := typed_values[0])
    for value, node in zip(values, nodes, strict=True):
        if describe_type(value) not in (expected_type, ScalarType.NULL):
            raise node.create_error(f"this is {describe_type(value)}, but its alternative is {expected_type}")
    if isinstance(first, Scalar):
        scalars = [value for value in values if isinstance(value, Scalar)]
        text_sets = [scalar.possible_texts for scalar in scalars if scalar.type is not ScalarType.NULL]
        possible_texts = None if None in text_sets else frozenset().union(*filter(None, text_sets))
        return Scalar(first.type, choose([scalar.register for scalar in scalars]), possible_texts)

    def choose_presence(presences: list[Register | None]) -> Register:
        return choose([builder.emit_constant(1) if item is None else item for item in presences])

    presence = choose_presence(
        [builder.null if isinstance(value, Scalar) else value.presence for value in values]
    )
    if isinstance(first, Structure):
        members = [value.members if isinstance(value, Structure) else {} for value in values]
        merged_members = {
            name: merge_values(builder, [items.get(name, null) for items in members], nodes, choose)
            for name in dict.fromkeys(name for items in members for name in items)
        }
        return Structure(merged_members, presence)
    lists = [value if isinstance(value, ValueList) else ValueList((), ()) for value in values]
    columns = [
        [
            (value.items[index], value.item_presences[index])
            if index < len(value.items)
            else (null, builder.null)
            for value in lists
        ]
        for index in range(max(len(value.items) for value in lists))
    ]
    return ValueList(
        tuple(merge_values(builder, [item for item, _ in column], nodes, choose) for column in columns),
        tuple(choose_presence([item_presence for _, item_presence in column]) for column in columns),
        presence,
    )


def select_value(
    builder: ProgramBuilder, condition: Register, values: Sequence[Value], nodes: Sequence[Expression]
) -> Value:
    """Return `values[0]` where `condition` is true, and `values[1]` elsewhere. See `merge_values`."""
    return merge_values(
        builder, values, nodes, lambda registers: builder.emit(Opcode.SELECT, condition, *registers)
    )
