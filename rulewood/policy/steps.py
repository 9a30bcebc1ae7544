"""The steps that compute a flow's named values. MODEL refers to a policy, and so is in `definition`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from rulewood.core.schema import Feature
from rulewood.errors import RuleTextError
from rulewood.expressions.syntax import Expression, iter_name_nodes


@dataclass(frozen=True)
class NamedStep:
    """A step's name, and the line of the source that declares it."""

    name: str
    line: int = field(default=1, compare=False, kw_only=True)

    def create_error(self, message: str) -> RuleTextError:
        """Create an error with `message` at the start of this step."""
        return RuleTextError(self.line, 1, message)


@dataclass(frozen=True)
class ValueStep(NamedStep):
    """A LET statement."""

    expression: Expression
    is_implicit: bool = False
    """Whether it stands for an expression in a rule's condition. Its name is then the expression's text."""


@dataclass(frozen=True)
class Derivation:
    """The expressions that compute a model's derived features from the `fields` that callers send."""

    fields: tuple[Feature, ...]
    """A special code of a training column is one of its field's `missing_markers`, and so is null."""
    steps: tuple[ValueStep, ...]

    def select_steps(self, names: Iterable[str]) -> "Derivation | None":
        """Return the part that computes the steps among `names`, or None if there are no such steps."""
        steps_by_name = {step.name: step for step in self.steps}
        known_names = steps_by_name.keys() | {feature.name for feature in self.fields}
        selected_names = steps_by_name.keys() & names
        pending_names = list(selected_names)
        while pending_names:
            for node in iter_name_nodes(steps_by_name[pending_names.pop()].expression):
                prefixes = (".".join(node.names[:length]) for length in range(len(node.names), 0, -1))
                name = next((prefix for prefix in prefixes if prefix in known_names), None)
                if name is not None and name not in selected_names:
                    selected_names.add(name)
                    pending_names += [name] * (name in steps_by_name)
        steps = tuple(step for step in self.steps if step.name in selected_names)
        fields = tuple(feature for feature in self.fields if feature.name in selected_names)
        return Derivation(fields, steps) if steps else None


class TableHitPolicy(StrEnum):
    """How a decision table combines the rows that hold, as DMN defines it."""

    UNIQUE = "unique"
    FIRST = "first"
    PRIORITY = "priority"
    ANY = "any"
    COLLECT = "collect"
    RULE_ORDER = "rule order"
    OUTPUT_ORDER = "output order"
    COLLECT_SUM = "collect sum"
    COLLECT_MIN = "collect min"
    COLLECT_MAX = "collect max"
    COLLECT_COUNT = "collect count"

    @property
    def is_single_hit(self) -> bool:
        """Whether one row gives the result."""
        return self in ("unique", "first", "priority", "any")

    @property
    def is_prioritized(self) -> bool:
        """Whether the rows are ranked by `TableOutput.priorities`."""
        return self in ("priority", "output order")


@dataclass(frozen=True)
class TableOutput:
    """An output column of a decision table."""

    name: str
    priorities: tuple[Expression, ...] = ()
    """The column's values, highest priority first."""
    default: Expression | None = None
    """The value where no row holds."""


@dataclass(frozen=True)
class TableRow:
    """A row of a decision table: unary tests for each input, and an expression for each output."""

    tests: tuple[Expression, ...]
    outputs: tuple[Expression, ...]


@dataclass(frozen=True)
class TableStep(NamedStep):
    """A TABLE statement."""

    hit_policy: TableHitPolicy
    inputs: tuple[Expression, ...]
    outputs: tuple[TableOutput, ...]
    rows: tuple[TableRow, ...]
