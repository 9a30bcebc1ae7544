"""The named values of one flow or policy: its fields, and the results of its steps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter

from rulewood.core.schema import Feature
from rulewood.errors import truncate_repr
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.compiler import ExpressionCompiler
from rulewood.expressions.instructions import Register
from rulewood.expressions.syntax import MAX_NAME_PARTS, Expression, iter_name_nodes
from rulewood.expressions.typed_values import (
    MAX_STRUCTURE_DEPTH,
    CategoryCodes,
    Scalar,
    ScalarType,
    Structure,
    Value,
)
from rulewood.flows.conversions import SCALAR_TYPES, create_text_field, emit_category_text
from rulewood.policy.definition import ModelStep, Step
from rulewood.policy.steps import ValueStep


class FlowScope:
    """Resolves names for the expressions of one flow.

    Attributes:
        fields: The fields that can be read.
        values: The values of the steps that have been compiled.
        result_columns: The implicit model's columns. A field or a step of the same name hides one.
        read_fields: The names of the fields that an expression has read.
    """

    def __init__(
        self,
        builder: ProgramBuilder,
        fields: Mapping[str, Feature],
        load_input: Callable[[Feature], Register],
        add_category: Callable[[str, Expression], object] | None = None,
    ) -> None:
        """Create a scope with no steps.

        Args:
            builder: The program being built.
            fields: The fields by name.
            load_input: Returns the register of a field, in the encoding of its argument.
            add_category: While parsing, adds a literal to the categories of the named item of `fields`.
        """
        self._builder, self.fields, self.load_input, self._add_category = (
            builder,
            fields,
            load_input,
            add_category,
        )
        self.values: dict[str, Value] = {}
        self.result_columns: Mapping[str, Value] = {}
        self.read_fields: set[str] = set()
        self._field_values: dict[str, Scalar] = {}
        self.compiler = ExpressionCompiler(builder, self)

    def list_names(self) -> list[str]:
        return [*self.values, *self.fields, *self.result_columns]

    def find_value(self, name: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        if name in self.fields:
            self.read_fields.add(name)
            return self.load_field(name)
        return self.result_columns.get(name) or self._build_nested_record(name)

    def find_computed_value(self, name: str) -> Value | None:
        """Return the value of a step or a result column, or of a dotted path into one. Otherwise None."""
        if name in self.fields:
            return None
        parts = name.split(".")
        for length in range(min(len(parts), MAX_NAME_PARTS), 0, -1):
            prefix = ".".join(parts[:length])
            if value := self.values.get(prefix) or self.result_columns.get(prefix):
                return _find_member(value, parts[length:])
        return None

    def load_field(self, name: str) -> Scalar:
        """Return the value of the field `name`."""
        if name not in self._field_values:
            feature = self.fields[name]
            register = self.load_input(feature)
            if scalar_type := SCALAR_TYPES.get(feature.kind):
                self._field_values[name] = Scalar(scalar_type, register)
            else:
                codes = CategoryCodes(
                    register, lambda: self.fields[name], partial(self._encode_category, name)
                )
                text = self._emit_category_text(feature, register)
                self._field_values[name] = Scalar(ScalarType.TEXT, text, category=codes)
        return self._field_values[name]

    def _emit_category_text(self, feature: Feature, codes: Register) -> Register:
        """Convert the `codes` of a category field to text."""
        return emit_category_text(self._builder, feature, codes, self.load_input)

    def _encode_category(self, name: str, literal: Expression) -> float:
        """Return the code of `literal` in the category field `name`."""
        if self._add_category:
            self._add_category(name, literal)
        try:
            code = self.fields[name].encode(literal.value)
        except ValueError:
            code = math.nan
        if not code < self.fields[name].unseen_code:
            raise literal.create_error(f"{truncate_repr(literal.value)} is not a value of {name!r}")
        return code

    def _build_nested_record(self, name: str) -> Structure | None:
        """Build the structure of the fields whose names start with `name` and a dot, if there are any."""
        prefix = f"{name}."
        member_names = dict.fromkeys(
            field.removeprefix(prefix).partition(".")[0] for field in self.fields if field.startswith(prefix)
        )
        if not member_names or prefix.count(".") > MAX_STRUCTURE_DEPTH:
            return None
        return Structure(
            {member: value for member in member_names if (value := self.find_value(prefix + member))}
        )


class DerivationScope(FlowScope):
    """The scope of derived features, which reads the text of an open-ended category as it was sent.

    Respelling it would depend on the program's other constants, which differ between training and serving.
    """

    def _emit_category_text(self, feature: Feature, codes: Register) -> Register:
        if not feature.open_ended:
            return super()._emit_category_text(feature, codes)
        raw_text = self.load_input(create_text_field(feature.name))
        return self._builder.emit_mask(self._builder.emit_is_present(codes), raw_text)


def _find_member(value: Value, path: Sequence[str]) -> Value | None:
    """Follow `path` into `value`. A member's own name can contain dots."""
    member: Value | None = value
    while path and isinstance(member, Structure):
        member, path = member.find_member(path)
    return None if path else member


def sort_steps(steps: Sequence[Step]) -> list[Step]:
    """Order `steps` so that each follows those that it reads. Raise RuleTextError for a cycle."""
    steps_by_name = {step.name: step for step in steps}
    # An implicit step such as `start.year` has the name that it reads.
    declared_names = {step.name for step in steps if not (isinstance(step, ValueStep) and step.is_implicit)}
    sorter = TopologicalSorter[str]()
    for step in steps:
        prefixes = (
            ".".join(parts[:length]) for parts in iter_read_names(step) for length in range(1, len(parts) + 1)
        )
        sorter.add(step.name, *(prefix for prefix in dict.fromkeys(prefixes) if prefix in declared_names))
    try:
        return [steps_by_name[name] for name in sorter.static_order()]
    except CycleError as error:
        cycle = error.args[1][::-1]
        names = " → ".join([*cycle[:10], *["…"] * (len(cycle) > 10)])
        raise steps_by_name[cycle[0]].create_error(f"these values form a cycle: {names}") from None


def iter_step_expressions(step: Step) -> Iterator[Expression]:
    """Yield every expression and table cell of `step`."""
    if isinstance(step, ValueStep):
        yield step.expression
    elif isinstance(step, ModelStep):
        yield from [step.condition] if step.condition else []
    else:
        yield from step.inputs
        yield from (output.default for output in step.outputs if output.default)
        yield from (cell for row in step.rows for cell in (*row.tests, *row.outputs))


def iter_read_names(step: Step) -> Iterator[Sequence[str]]:
    """Yield the parts of each dotted name that `step` reads."""
    for expression in iter_step_expressions(step):
        yield from (node.names for node in iter_name_nodes(expression))
    if isinstance(step, ModelStep):
        yield from (feature.name.split(".") for feature in step.pinned.model.inputs)
