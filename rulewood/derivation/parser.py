"""Parsing of `derive` entries, and the binding of their names to the columns of a table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rulewood.core.column_names import normalize_name
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.values import format_category, format_exact_number
from rulewood.derivation.compiled import CompiledDerivation
from rulewood.errors import OptionError, RuleTextError, format_suggestion
from rulewood.expressions.builder import ProgramSizeError
from rulewood.expressions.formatting import format_expression, quote_expression_name
from rulewood.expressions.syntax import Expression, NodeKind, iter_name_nodes
from rulewood.flows.language.fragments import Fragment
from rulewood.policy.steps import Derivation, ValueStep

_MAX_QUOTED_LENGTH = 200


def format_step(step: ValueStep) -> str:
    """Format `step` as NAME = EXPRESSION."""
    return f"{quote_expression_name(step.name)} = {format_expression(step.expression)}"


@contextmanager
def locate_errors(entries: Sequence[str]) -> Iterator[None]:
    """Convert a RuleTextError, whose line is a one-based index into `entries`, to an OptionError."""
    try:
        yield
    except ProgramSizeError as error:
        raise OptionError(f"`derive` is invalid: {error}.") from None
    except RuleTextError as error:
        entry = entries[min(error.line, len(entries)) - 1]
        quoted = repr(entry[:_MAX_QUOTED_LENGTH] + "…" * (len(entry) > _MAX_QUOTED_LENGTH))
        period = "." * (error.cause[-1] not in ".?")
        raise OptionError(f"`derive` {quoted}, column {error.column}: {error.cause}{period}") from None


def parse_entries(entries: Sequence[str]) -> list[ValueStep]:
    """Parse each NAME = EXPRESSION in `entries`. Raise OptionError if one is invalid or repeats a name."""
    texts = (entry.replace("\n", " ").replace("\r", " ") for entry in entries)
    with locate_errors(entries):
        return parse_steps([Fragment(text, line).slice(0) for line, text in enumerate(texts, 1)])


def parse_steps(fragments: Sequence[Fragment]) -> list[ValueStep]:
    """Parse each NAME = EXPRESSION. Raise RuleTextError if one is invalid or repeats a name."""
    steps: dict[str, ValueStep] = {}
    for fragment in fragments:
        name, expression = fragment.take_assignment("ltv = loan / value")
        if not name or name != name.strip():
            raise fragment.create_error("a name cannot be blank, or start or end with a space")
        if normalize_name(name) in steps:
            raise fragment.create_error(f"{name!r} is derived twice")
        steps[normalize_name(name)] = ValueStep(name, expression.parse_expression(), line=fragment.line)
    return list(steps.values())


class NameBinder:
    """Replaces each name in the steps with the exact name of its column or step.

    Attributes:
        steps: The bound steps.
        column_names: The columns that the steps read, in order of first use.
    """

    def __init__(
        self, steps: Sequence[ValueStep], columns: Sequence[str], forbidden_roles: Mapping[str, str]
    ) -> None:
        """Bind `steps`. A step hides the column of its name.

        Args:
            steps: The parsed steps.
            columns: The names of the table's columns.
            forbidden_roles: For each column that cannot be read, its role, such as "the target".

        Raises:
            RuleTextError: If a name is unknown, ambiguous or forbidden, or a step reads itself.
        """
        roles_by_key = {normalize_name(name): role for name, role in forbidden_roles.items()}
        for step in steps:
            if role := roles_by_key.get(normalize_name(step.name)):
                raise step.create_error(f"{step.name!r} is {role}, and so cannot be derived")
        self._step_names, self._forbidden_roles = [step.name for step in steps], roles_by_key
        step_keys = set(map(normalize_name, self._step_names))
        self._names = [
            *self._step_names,
            *(name for name in columns if normalize_name(name) not in step_keys),
        ]
        self._names_by_key: dict[str, list[str]] = {}
        for name in self._names:
            self._names_by_key.setdefault(normalize_name(name), []).append(name)
        self.column_names: dict[str, None] = {}
        self.steps = tuple(map(self._bind_step, steps))

    def _bind_step(self, step: ValueStep) -> ValueStep:
        """Return `step` with exact names."""
        bound_nodes = {id(node): self._bind_name(node, step) for node in iter_name_nodes(step.expression)}

        def rebuild_node(node: Expression) -> Expression:
            return bound_nodes.get(id(node)) or replace(
                node, operands=tuple(map(rebuild_node, node.operands))
            )

        return replace(step, expression=rebuild_node(step.expression))

    def _bind_name(self, node: Expression, step: ValueStep) -> Expression:
        """Bind the longest prefix of the dotted name in `node` that is a column or a step."""
        for length in range(len(node.names), 0, -1):
            written_name = ".".join(node.names[:length])
            if not (candidates := self._names_by_key.get(normalize_name(written_name))):
                continue
            if written_name not in candidates and len(candidates) > 1:
                raise node.create_error(f"{written_name!r} could be {candidates[0]!r} or {candidates[1]!r}")
            name = written_name if written_name in candidates else candidates[0]
            if name == step.name:
                raise node.create_error(f"{name!r} reads itself; give the derived feature a new name")
            if role := self._forbidden_roles.get(normalize_name(name)):
                raise node.create_error(f"{name!r} is {role}, which a feature cannot be computed from")
            if name not in self._step_names:
                self.column_names[name] = None
            return node if name == written_name else replace(node, names=(name, *node.names[length:]))
        name = ".".join(node.names)
        raise node.create_error(f"there is no column {name!r}. {format_suggestion(name, self._names)}")


def build_derivation(steps: Sequence[ValueStep], features: Sequence[Feature]) -> Derivation:
    """Type-check the bound `steps` against the `features` of the columns that they read.

    Raises:
        RuleTextError: If a step is invalid.
    """
    special_codes = {feature.name: feature.special_codes for feature in features}
    for step in steps:
        _reject_special_code_tests(step.expression, special_codes)
    fields = {feature.name: _create_field(feature) for feature in features}

    def add_category(name: str, literal: Expression) -> None:
        """Add the value of `literal` to the categories of the field `name`, if it accepts any category."""
        field = fields[name]
        try:
            if field.open_ended and field.encode(literal.value) == field.unseen_code:
                categories = (*field.categories, format_category(literal.value))
                fields[name] = replace(field, categories=categories).mark_quotes()
        except ValueError as error:
            raise literal.create_error(str(error)) from None

    CompiledDerivation(fields, steps, add_category)
    return Derivation(tuple(fields.values()), tuple(steps))


def _create_field(feature: Feature) -> Feature:
    """Return the field through which expressions read the column of `feature`.

    A special code becomes a missing-value marker. A number keeps its training range.
    """
    feature = replace(feature, had_missing=False)
    if feature.is_numeric:
        return replace(
            feature,
            missing_markers=(*feature.missing_markers, *map(format_exact_number, feature.special_codes)),
            special_codes=(),
        )
    if feature.kind is FeatureKind.CATEGORY and not feature.refuse_unseen:
        return replace(feature, categories=(), spellings={}, open_ended=True, fold_quotes=False)
    return replace(feature, spellings={})


def _reject_special_code_tests(node: Expression, special_codes: Mapping[str, Sequence[float]]) -> None:
    """Raise RuleTextError if `node` tests a field for equality with a special code, which cannot hold."""
    operands = node.operands
    if node.kind is NodeKind.IN:
        tests = (test for test in operands[1].operands if test.names in (("=",), ("!=",)))
        operands = (operands[0], *(test.operands[0] for test in tests))
    if node.kind in (NodeKind.EQUAL, NodeKind.NOT_EQUAL, NodeKind.IN):
        for name in (".".join(operand.names) for operand in operands if operand.kind is NodeKind.NAME):
            code_texts = set(map(format_exact_number, special_codes.get(name, ())))
            for operand in operands if code_texts else ():
                if (text := format_expression(operand)) in code_texts:
                    raise operand.create_error(
                        f"{text} is a special code of {name!r}, and so is null in an expression; "
                        f"write {quote_expression_name(name)} = null"
                    )
    for operand in node.operands:
        _reject_special_code_tests(operand, special_codes)
