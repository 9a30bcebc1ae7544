"""A single rule, and the scale that converts the points of rules to probabilities."""

from dataclasses import dataclass

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.schema import Schema
from rulewood.rules.conditions import Condition


@dataclass(frozen=True, slots=True)
class Rule:
    """A conjunction of conditions and its outcome.

    The outcome is `points` in a `sum` rule set, and otherwise `probabilities` for classification or `value`
    for regression.
    """

    id: int
    conditions: tuple[Condition, ...]
    """At most one condition per feature."""
    probabilities: tuple[float, ...] = ()
    value: float | None = None
    points: int | None = None
    counts: tuple[float, ...] = ()
    """The weight of the training rows that the rule fired for: one per class, or one total in regression."""


@dataclass(frozen=True, slots=True)
class PointScale:
    """A score of `base_score` means odds of `base_odds` to 1 against the adverse class."""

    base_score: float = 600.0
    base_odds: float = 50.0
    points_to_double: float = 20.0
    adverse: str | None = None
    """The class that a low score indicates, or None for the schema's positive class."""

    def get_adverse_class(self, schema: Schema) -> str | None:
        """Return `adverse`, or else the adverse class that the positive class of `schema` implies."""
        return self.adverse or (schema.positive and infer_adverse_class(schema))
