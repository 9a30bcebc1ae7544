"""The statements of the flow that a DMN file becomes, and the typed terms from which they are built."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rulewood.errors import RuleTextError
from rulewood.exchange.dmn.feel_parser import create_subset_error
from rulewood.exchange.dmn.vocabulary import NULL, create_member, create_name
from rulewood.exchange.pmml.elements import XmlElement
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.compiler import ExpressionCompiler
from rulewood.expressions.formatting import format_expression, quote_expression_name
from rulewood.expressions.instructions import Opcode
from rulewood.expressions.syntax import Expression, NodeKind, iter_name_nodes
from rulewood.expressions.typed_values import (
    Scalar,
    ScalarType,
    Structure,
    Value,
    iter_registers,
    validate_extent,
)
from rulewood.flows.context import BoundTable
from rulewood.flows.language.parser import MAX_STEP_COUNT
from rulewood.flows.table_binding import bind_table, iter_conflicting_rows
from rulewood.flows.table_compiler import TableCompiler
from rulewood.policy.steps import TableHitPolicy, TableStep

MAX_OPERATION_COUNT = 500_000
_MAX_COLUMN_WIDTH, _MAX_NAME_LENGTH = 40, 120

FieldPath = tuple[str, ...]


@dataclass(frozen=True)
class Term:
    """An expression of the flow, and its static type."""

    node: Expression
    value: Value
    untyped_paths: tuple[FieldPath, ...] = ()
    """The inputs whose type is not yet inferred, and is the type of this term."""
    members: Mapping[str, "Term"] = field(default_factory=dict)
    """The members of a structured input."""
    items: tuple["Term", ...] = ()
    """The items of a list literal."""
    unsupported_name: str | None = None
    """Describes the term if a flow can read at most its `members`."""

    @property
    def scalar_type(self) -> ScalarType | None:
        """The type of a scalar, or None for a structure or a list."""
        return self.value.type if isinstance(self.value, Scalar) else None

    def require_node(self, line: int) -> Expression:
        """Return `node`. Raise RuleTextError at `line` if a flow cannot read the term."""
        if self.unsupported_name:
            raise create_subset_error(line, self.unsupported_name)
        return self.node


class FlowBuilder:
    """Collects statements, and type-checks each with the flow compiler.

    Attributes:
        element: The DMN element that is being translated.
        lines: Each line of the flow, with its DMN element and its line in the DMN file.
        inferred_types: The type of each input without a declared one. None marks a structure.
        untyped_reads: The element and the line that read each input whose type is unknown.
        warnings: The probable mistakes in the DMN file.
    """

    def __init__(
        self,
        root: XmlElement,
        reserved_names: Iterable[str],
        inferred_types: dict[FieldPath, ScalarType | None],
    ) -> None:
        self.element, self.inferred_types = root, inferred_types
        self.lines: list[tuple[str, XmlElement, int]] = []
        self.warnings: list[str] = []
        self.untyped_reads: dict[FieldPath, tuple[XmlElement, int]] = {}
        self._builder, self._used_names = ProgramBuilder(), set(reserved_names)
        self._values: dict[str, Value] = {}
        self._name_counts = Counter[str]()
        self._bound_names: dict[Expression, Expression] = {}
        self._step_count = self._operation_count = 0
        self.null = self.create_term(NULL)

    def find_value(self, name: str) -> Value | None:
        return self._values.get(name)

    def list_names(self) -> Iterable[str]:
        return self._values

    def add_line(self, text: str, line: int) -> None:
        """Append `text`, which translates `line` of the DMN file."""
        self.lines.append((text, self.element, line))

    def add_warning(self, line: int, message: str) -> None:
        """Record a warning about `line` of the DMN file."""
        self.warnings.append(f"Line {line}, {describe_element(self.element)}: {message}.")

    def count_operation(self, line: int) -> None:
        """Count one unit of work. Raise RuleTextError past `MAX_OPERATION_COUNT`."""
        self._operation_count += 1
        if self._operation_count > MAX_OPERATION_COUNT:
            raise RuleTextError(line, 1, f"the model expands to more than {MAX_OPERATION_COUNT:,} operations")

    def create_term(self, node: Expression) -> Term:
        """Type-check `node`, which reads only fields and steps."""
        return Term(node, ExpressionCompiler(self._builder, self).compile_expression(node))

    def apply_node(self, template: Expression, operands: Sequence[Term]) -> Term:
        """Return `template` applied to `operands`. Raise RuleTextError at its line for a type error."""
        nodes = tuple(operand.require_node(template.line) for operand in operands)
        values = {str(index): operand.value for index, operand in enumerate(operands)}
        placeholders = tuple(template.create_node(NodeKind.NAME, names=(name,)) for name in values)
        compiler = ExpressionCompiler(self._builder, self, values)
        value = compiler.compile_expression(replace(template, operands=placeholders))
        items = tuple(operands) if template.kind is NodeKind.LIST else ()
        return Term(replace(template, operands=nodes), value, items=items)

    def get_dependency_mask(self, term: Term) -> int:
        """Return the union of the masks of the fields that `term` depends on. It is 0 for a constant."""
        return self._builder.get_dependency_mask(iter_registers(term.value))

    def infer_type(self, term: Term, scalar_type: ScalarType | None) -> None:
        """Record that the untyped inputs of `term` have `scalar_type`, unless that is unknown too."""
        if scalar_type not in (None, ScalarType.NULL):
            for path in term.untyped_paths:
                self.inferred_types.setdefault(path, scalar_type)

    def unify_types(self, terms: Sequence[Term]) -> tuple[FieldPath, ...]:
        """Infer that `terms` have one type, and return their untyped inputs."""
        known_type = next(
            (term.scalar_type for term in terms if term.scalar_type is not ScalarType.NULL), None
        )
        for term in terms:
            self.infer_type(term, known_type)
        return tuple(dict.fromkeys(path for term in terms for path in term.untyped_paths))

    def declare_field(
        self, path: FieldPath, scalar_type: ScalarType, dependency_mask: int, line: int
    ) -> Term:
        """Append a FIELD statement, and return its term."""
        name = ".".join(path)
        register = self._builder.emit(Opcode.PARAMETER, argument=name)
        self._builder.dependency_masks[register] = dependency_mask
        self.add_line(
            f"FIELD {'.'.join(path) if _is_plain_path(path) else quote_expression_name(name)} {scalar_type}",
            line,
        )
        return self.register_input(path, Scalar(scalar_type, register))

    def register_input(self, path: FieldPath, value: Value) -> Term:
        """Make an input or one of its members readable, and return its term."""
        self._values[".".join(path)] = value
        self._used_names.add(".".join(path))
        return Term(create_name(*path), value)

    def create_unique_name(self, name: str) -> str:
        """Reserve and return `name`, with a number appended if it is in use."""
        unique_name = name = name[-_MAX_NAME_LENGTH:].strip()
        while unique_name in self._used_names:
            self._name_counts[name] += 1
            unique_name = f"{name} {self._name_counts[name] + 1}"
        self._used_names.add(unique_name)
        return unique_name

    def add_value_step(self, name: str, term: Term, line: int) -> Term:
        """Append `LET name = term`, and return the term that reads it."""
        self._count_step(line)
        self.add_line(
            f"LET {quote_expression_name(name)} = {format_expression(term.require_node(line))}", line
        )
        self._values[name] = term.value
        return replace(term, node=create_name(name))

    def bind_term(self, name: str, term: Term, line: int) -> Term:
        """Return a term that can be repeated: `term` if it is a name or a literal, or else a new step."""
        if term.node.kind in (NodeKind.NAME, NodeKind.LITERAL):
            return term
        if term.node not in self._bound_names:
            self._bound_names[term.node] = self.add_value_step(self.create_unique_name(name), term, line).node
        return replace(term, node=self._bound_names[term.node])

    def create_structure(self, name: str, members: Mapping[str, Term], line: int) -> Term:
        """Create a structure literal. A member that reads a name that an earlier key hides becomes a step."""
        self._used_names.update(members)
        earlier_keys, terms = set[str](), []
        for key, term in members.items():
            is_hidden = any(node.names[0] in earlier_keys for node in iter_name_nodes(term.node))
            terms.append(
                self.add_value_step(self.create_unique_name(f"{name}: {key}"), term, line)
                if is_hidden
                else term
            )
            earlier_keys.add(key)
        nodes = tuple(term.require_node(line) for term in terms)
        node = Expression(NodeKind.STRUCTURE, nodes, tuple(members), line=line)
        value = Structure({key: term.value for key, term in members.items()})
        return Term(node, validate_extent(value, node))

    def read_member(self, base: Term, name: str, line: int) -> Term:
        """Return the member `name` of `base`. Raise RuleTextError if there is none."""
        value = self.apply_node(Expression(NodeKind.MEMBER, names=(name,), line=line), [base]).value
        node = create_member(base.node, name)
        if node.kind is NodeKind.NAME and (path := ".".join(node.names)) in self._used_names:
            raise create_subset_error(line, f"the path {path!r}, which is also a name,")
        return Term(node, value)

    def add_table_step(self, step: TableStep, row_lines: Sequence[int]) -> Term:
        """Append a TABLE statement whose rows translate `row_lines`, and return the term that reads it."""
        self._count_step(step.line)
        compiler = ExpressionCompiler(self._builder, self)
        table, operands = bind_table(self._builder, compiler, step, step.name)
        if step.hit_policy is TableHitPolicy.ANY:
            _reject_computed_overlap(table, row_lines)
        self._values[step.name] = TableCompiler(self._builder, compiler, table, operands, True).value
        self.add_line(f"TABLE {quote_expression_name(step.name)} {step.hit_policy}", step.line)
        for text, line in zip(_format_table_rows(step), [step.line, *row_lines, step.line], strict=False):
            self.add_line(text, line)
        return Term(create_name(step.name), self._values[step.name])

    def _count_step(self, line: int) -> None:
        """Count one step. Raise RuleTextError past `MAX_STEP_COUNT`."""
        self._step_count += 1
        if self._step_count > MAX_STEP_COUNT:
            raise RuleTextError(line, 1, f"the model expands to more than {MAX_STEP_COUNT:,} steps")


def describe_element(element: XmlElement) -> str:
    """Return the tag and the name of `element`, for a message."""
    return f"<{element.tag}> {element.get('name', '')[:_MAX_NAME_LENGTH]!r}"


def _reject_computed_overlap(table: BoundTable, row_lines: Sequence[int]) -> None:
    """Raise RuleTextError if rows of an `any` table overlap, and only a request shows whether they agree."""
    rows = table.step.rows
    is_computed = [any(any(iter_name_nodes(cell)) for cell in row.outputs) for row in rows]
    for first, second, _ in iter_conflicting_rows(table) if any(is_computed) else ():
        if is_computed[first] or is_computed[second]:
            construct = f"an overlap with rule {first + 1} of an ANY table, with different computed outputs,"
            raise create_subset_error(row_lines[second], construct)


def _is_plain_path(path: FieldPath) -> bool:
    """Return whether every part of `path` can be written without backticks."""
    return all(quote_expression_name(part) == part for part in path)


def _format_table_rows(step: TableStep) -> list[str]:
    """Format the header, the rows and the default row of `step`, with aligned columns."""
    output_headers = [
        quote_expression_name(output.name)
        + f" {{{', '.join(map(format_expression, output.priorities))}}}" * bool(output.priorities)
        for output in step.outputs
    ]
    rows = [[*map(format_expression, step.inputs), *output_headers]]
    rows += ([*map(format_expression, (*row.tests, *row.outputs))] for row in step.rows)
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    input_count, lines = len(step.inputs), []
    for row in rows:
        cells = list(map(str.ljust, row, widths))
        lines.append(f"| {' | '.join(cells[:input_count])} || {' | '.join(cells[input_count:])} |")
    if any(output.default for output in step.outputs):
        defaults = (format_expression(output.default or NULL) for output in step.outputs)
        lines.append(f"| ELSE || {' | '.join(defaults)} |")
    return lines
