"""The instructions that run a predictor, and that explain its predictions."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from rulewood.core.output_columns import MAX_REASONS, ColumnRole, OutputColumn, list_predictor_columns
from rulewood.core.predictor import Predictor, Scorer
from rulewood.core.result import Answer, ScoringResult
from rulewood.core.schema import Schema
from rulewood.core.text_pool import TextPool
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import HostFunction, Opcode, Register
from rulewood.expressions.typed_values import Scalar, ScalarType
from rulewood.flows.context import FlowContext, RankedReasons
from rulewood.policy.definition import FlowModel, Policy
from rulewood.rules.ruleset import get_rule_set
from rulewood.utils.array_types import FeatureBlock, FloatArray

_BlockFunction: TypeAlias = Callable[[FeatureBlock], FloatArray | list[FloatArray]]


def create_column_getter(column: OutputColumn) -> Callable[[ScoringResult], FloatArray]:
    """Create the function that gets `column` from a result. A class or a rule is given by its index."""
    if column.role is ColumnRole.PROBABILITY:
        return lambda result: np.asarray(result.probabilities)[column.row_index]
    if column.role is ColumnRole.RULE:
        return lambda result: np.asarray(result.fired_rules)[0]
    return attrgetter(column.name)


def create_answer_getter(column: OutputColumn, scorer: Scorer) -> Callable[[Answer], float]:
    """Create the function that gets `column` from an answer of `scorer`, as `create_column_getter` does."""
    if column.role is ColumnRole.PROBABILITY:
        class_index = column.row_index
        return lambda answer: answer.label_probabilities[class_index][1]
    if column.role is ColumnRole.RULE:
        rule_indexes = {rule.id: index for index, rule in enumerate(scorer.rules)}
        return lambda answer: rule_indexes[answer.rules[0].id]
    if column.role is ColumnRole.PREDICTION:
        return lambda answer: scorer.labels.index(str(answer.prediction))
    return attrgetter(column.name)


def convert_result_column(
    builder: ProgramBuilder, column: OutputColumn, register: Register, schema: Schema, predictor: Predictor
) -> Scalar:
    """Convert `register`, which holds `column` as `create_column_getter` gives it, to a typed value."""
    if column.role is ColumnRole.PREDICTION:
        text = builder.emit_lookup(register, list(map(builder.texts.add_text, schema.labels)))
        return Scalar(ScalarType.TEXT, text, frozenset(schema.labels))
    if column.role is ColumnRole.RULE and (rule_set := get_rule_set(predictor)):
        register = builder.emit_lookup(register, rule_set.rule_ids.tolist())
    return Scalar(ScalarType.NUMBER, register)


def emit_predictor_call(
    builder: ProgramBuilder, model: FlowModel, gate: Register, inputs: Sequence[Register]
) -> list[Register]:
    """Emit the scoring of `inputs` where `gate` is true, and return `list_predictor_columns`' registers."""
    scorer = model.predictor_scorer
    getters = list(map(create_column_getter, list_predictor_columns(model.schema, model.body)))

    def score_rows(block: FeatureBlock) -> list[FloatArray]:
        result = scorer.score(block)
        return [get_column(result) for get_column in getters]

    results_by_rule: dict[int, FloatArray] = {}

    def score_row_by_rule(block: FeatureBlock) -> FloatArray:
        """Score one row of a model whose results depend only on the rule that fires."""
        rule_id = scorer.predict_answer(block).rules[0].id
        if (results := results_by_rule.get(rule_id)) is None:
            results = results_by_rule[rule_id] = np.array(score_rows(block), np.float64)
        return results

    def warm_up() -> None:
        scorer.predict_answer(np.full((len(inputs), 1), np.nan))
        for row_count in (1, 2):
            scorer.score(np.full((len(inputs), row_count), np.nan))

    score_row = score_row_by_rule if scorer.rule_lookup else score_rows
    compute = _create_gated_function(score_rows, score_row, len(getters))
    function = HostFunction("predict", compute, scorer.row_cost_ns, model, warm_up)
    first = builder.emit(Opcode.HOST_CALL, gate, *inputs, argument=function, result_count=len(getters))
    return list(range(first, first + len(getters)))


def emit_prediction_reasons(
    context: FlowContext,
    model: FlowModel,
    outer_policy: Policy,
    gate: Register,
    inputs: Sequence[Register],
    is_needed: Register,
) -> RankedReasons:
    """Emit the reasons for the predictions of `model`, where `gate` and `is_needed` are true."""
    if (reason_model := model.create_reason_model(outer_policy)) is None:
        return ()
    builder, scorer = context.builder, reason_model.get_scorer(True)
    reason_indexes = np.array([*map(context.add_reason, reason_model.reason_templates), np.nan])

    def explain_rows(block: FeatureBlock) -> FloatArray:
        ranking = scorer.rank_reasons(block)
        return np.concatenate([reason_indexes[ranking[0].astype(np.intp)], ranking[1]])

    compute = _create_gated_function(explain_rows, explain_rows, 2 * MAX_REASONS)
    function = HostFunction("explain", compute, scorer.row_cost_ns / 4, reason_model, scorer.warm_up)
    operands = builder.emit(Opcode.AND, gate, is_needed), *inputs
    first = builder.emit(Opcode.HOST_CALL, *operands, argument=function, result_count=2 * MAX_REASONS)
    return [(first + rank, first + MAX_REASONS + rank) for rank in range(MAX_REASONS)]


def _create_gated_function(
    compute_rows: _BlockFunction, compute_row: _BlockFunction, result_count: int
) -> Callable[[FloatArray, TextPool], FloatArray]:
    """Create a function that computes from `operands[1:]` where `operands[0]` is true, and is null elsewhere.

    `compute_row` is used for a block of one row, and `compute_rows` for any other.
    """
    null_row = np.full((result_count, 1), np.nan)

    def compute_gated_rows(operands: FloatArray, _texts: TextPool) -> FloatArray:
        if (row_count := operands.shape[1]) == 1:
            return np.asarray(compute_row(operands[1:]), np.float64) if operands.item(0) == 1 else null_row
        (rows,) = (operands[0] == 1).nonzero()
        if len(rows) == row_count:
            return np.asarray(compute_rows(operands[1:]), np.float64)
        results = null_row.repeat(row_count, 1)
        if len(rows):
            results[:, rows] = compute_rows(operands[1:].take(rows, 1))
        return results

    return compute_gated_rows
