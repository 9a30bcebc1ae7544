"""The output columns of a model: their names and order, and when each is present.

Table scoring, SQL and PMML export, policy bands and the inference protocol all read this list.
"""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from rulewood.core.predictor import Predictor
from rulewood.core.schema import Schema

MAX_REASONS = 4
PROBABILITY_PREFIX = "p_"


class ColumnRole(Enum):
    """What an output column contains."""

    PREDICTION = auto()
    PROBABILITY = auto()
    VALUE = auto()
    SCORE = auto()
    RULE = auto()
    DECISION = auto()
    DECIDED_BY = auto()
    POLICY_OUTPUT = auto()
    REASON = auto()
    UNSEEN = auto()
    OUT_OF_RANGE = auto()


class OutputColumn(NamedTuple):
    """One column of `Model.predict`."""

    name: str
    role: ColumnRole
    row_index: int = 0
    """The row of `ScoringResult.probabilities` or `ScoringResult.reason_indexes`, for those two roles."""


PREDICTION_COLUMN = OutputColumn("prediction", ColumnRole.PREDICTION)
VALUE_COLUMN = OutputColumn("value", ColumnRole.VALUE)
SCORE_COLUMN = OutputColumn("score", ColumnRole.SCORE)
RULE_COLUMN = OutputColumn("rule", ColumnRole.RULE)
DECISION_COLUMN = OutputColumn("decision", ColumnRole.DECISION)
DECIDED_BY_COLUMN = OutputColumn("decided_by", ColumnRole.DECIDED_BY)
UNSEEN_COLUMN = OutputColumn("unseen", ColumnRole.UNSEEN)
OUT_OF_RANGE_COLUMN = OutputColumn("out_of_range", ColumnRole.OUT_OF_RANGE)
REASON_COLUMNS = tuple(
    OutputColumn(f"reason_{index + 1}", ColumnRole.REASON, index) for index in range(MAX_REASONS)
)
RESERVED_COLUMN_NAMES = frozenset(
    column.name
    for column in (
        PREDICTION_COLUMN,
        VALUE_COLUMN,
        SCORE_COLUMN,
        RULE_COLUMN,
        DECISION_COLUMN,
        DECIDED_BY_COLUMN,
        UNSEEN_COLUMN,
        OUT_OF_RANGE_COLUMN,
        *REASON_COLUMNS,
    )
)
"""The names that a policy cannot give to its own outputs."""


def format_probability_column(label: str | None) -> str:
    """Return the name of the column that contains the probability of the class `label`."""
    return f"{PROBABILITY_PREFIX}{label}"


def parse_probability_column(column_name: str) -> str:
    """Return the class label of a probability column. Any other `column_name` is returned unchanged."""
    return column_name.removeprefix(PROBABILITY_PREFIX)


def list_predictor_columns(schema: Schema, predictor: Predictor) -> list[OutputColumn]:
    """List the columns that `predictor` computes, which come first in a model's output."""
    if not predictor.has_prediction:
        return []
    columns = [PREDICTION_COLUMN if schema.labels else VALUE_COLUMN]
    columns += (
        OutputColumn(format_probability_column(label), ColumnRole.PROBABILITY, index)
        for index, label in enumerate(schema.labels)
    )
    if predictor.has_score:
        columns.append(SCORE_COLUMN)
    if predictor.has_deciding_rule:
        columns.append(RULE_COLUMN)
    return columns


def list_output_columns(
    schema: Schema,
    predictor: Predictor,
    *,
    has_decisions: bool,
    policy_output_names: Iterable[str],
    has_reasons: bool,
    has_unseen: bool,
    has_out_of_range: bool,
) -> list[OutputColumn]:
    """List every column that a model can output, in order.

    Args:
        schema: The model's schema.
        predictor: The model's predictor.
        has_decisions: Whether there is a policy with rules or bands.
        policy_output_names: The columns of the outputs that the policy assigns.
        has_reasons: Whether the model can compute reason codes.
        has_unseen: Whether any input can have an unseen category.
        has_out_of_range: Whether any input has a training range.
    """
    columns = list_predictor_columns(schema, predictor)
    if has_decisions:
        columns += DECISION_COLUMN, DECIDED_BY_COLUMN
    columns += (OutputColumn(name, ColumnRole.POLICY_OUTPUT) for name in policy_output_names)
    if has_reasons:
        columns += REASON_COLUMNS
    if has_unseen:
        columns.append(UNSEEN_COLUMN)
    if has_out_of_range:
        columns.append(OUT_OF_RANGE_COLUMN)
    return columns
