"""The output tensors of a model: the columns of `rulewood predict`, plus the decision ID."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from rulewood.core.output_columns import ColumnRole, OutputColumn
from rulewood.core.ranges import build_out_of_range_mask
from rulewood.core.result import PolicyDecision
from rulewood.core.values import format_exact_number
from rulewood.errors import format_list, truncate_repr
from rulewood.expressions.typed_values import Scalar, ScalarType, Value
from rulewood.flows.output_values import OutputFactorizer, format_json_output
from rulewood.flows.scorer import FlowScorer
from rulewood.model import Model
from rulewood.utils.array_types import BoolArray, FeatureBlock, FloatArray, IntArray
from rulewood_service.errors import InvalidRequestError
from rulewood_service.runtime.prediction_service import ScoredBatch
from rulewood_service.transports.inference.tensors import StringDictionary, StringTensor, TensorValues


class OutputSpec(NamedTuple):
    """An output tensor's metadata, and the function that extracts its values from a scored batch."""

    name: str
    datatype: str
    extract_values: Callable[[ScoredBatch], TensorValues]
    row_shape: tuple[int, ...] = ()
    is_default: bool = True
    is_reason: bool = False


class ModelOutputs:
    """The output tensors of one model, by unique name."""

    def __init__(self, model: Model) -> None:
        self.classes_json = (
            json.dumps(model.schema.labels, ensure_ascii=False) if model.schema.labels else None
        )
        """The class labels in the order of `probabilities`, as JSON, because a parameter cannot be a list."""
        self.by_name: dict[str, OutputSpec] = {}
        for output in _iter_output_specs(model):
            name = output.name
            while name in self.by_name:  # A policy's output name can conflict with a built-in one.
                name += "_1"
            self.by_name[name] = output._replace(name=name)

    def select_outputs(self, names: Sequence[str], reasons: bool) -> list[OutputSpec]:
        """Return the outputs in `names`. If it is empty, return the defaults, with reasons if `reasons`.

        Raises:
            InvalidRequestError: If a name is unknown.
        """
        if not names:
            return [
                output
                for output in self.by_name.values()
                if output.is_default or (reasons and output.is_reason)
            ]
        try:
            return [self.by_name[name] for name in dict.fromkeys(names)]
        except KeyError as error:
            choices = format_list(self.by_name)
            raise InvalidRequestError(
                f"There is no output {truncate_repr(error.args[0])}. The choices are {choices}."
            ) from None


def _iter_output_specs(model: Model) -> Iterator[OutputSpec]:
    """Yield every output of `model`, before name conflicts are resolved."""
    # Policy outputs come last, so that a name conflict renames them and not a built-in output.
    policy_columns = [column for column in model.output_columns if column.role is ColumnRole.POLICY_OUTPUT]
    for column in model.output_columns:
        if column not in policy_columns:
            yield _build_output(model, column)
        if column.role is ColumnRole.PREDICTION:
            row_shape = (len(model.schema.labels),)
            yield OutputSpec(
                "probabilities", "FP64", lambda batch: np.asarray(batch.result.probabilities).T, row_shape
            )
    yield OutputSpec("decision_id", "BYTES", _build_decision_ids)
    if not (isinstance(scorer := model.scorer, FlowScorer) and scorer.flow.policy.is_computed):
        yield from (_build_output(model, column) for column in policy_columns)
        return
    factorizer, columns = OutputFactorizer(scorer), scorer.flow.output_columns
    yield from (_build_computed_output(name, value, factorizer) for name, value in columns.items())
    for name, value in columns.items():
        if isinstance(value, Scalar) and value.type is ScalarType.BOOLEAN:
            yield _build_null_mask_output(f"{name}_is_null", value)


def _build_computed_output(name: str, value: Value, factorizer: OutputFactorizer) -> OutputSpec:
    """Build the output of one of `CompiledFlow.output_columns`. A null is NaN, false or empty text."""
    if isinstance(value, Scalar) and value.type in (ScalarType.NUMBER, ScalarType.NULL):
        return OutputSpec(name, "FP64", lambda batch: _get_output_row(batch, value))
    if isinstance(value, Scalar) and value.type is ScalarType.BOOLEAN:
        return OutputSpec(name, "BOOL", lambda batch: _get_output_row(batch, value) == 1)

    def extract_values(batch: ScoredBatch) -> TensorValues:
        """Return each row's text, YYYY-MM-DD date or JSON list."""
        items, indexes = factorizer.factorize_output(value, batch.result)
        texts = (item if isinstance(item, str) else format_json_output(item) or "" for item in items)
        return StringTensor(StringDictionary(texts), indexes)

    return OutputSpec(name, "BYTES", extract_values)


def _build_null_mask_output(name: str, value: Scalar) -> OutputSpec:
    """Build the output that marks where the boolean `value` is null, which BOOL cannot represent."""
    return OutputSpec(name, "BOOL", lambda batch: np.isnan(_get_output_row(batch, value)))


def _get_output_row(batch: ScoredBatch, value: Scalar) -> FloatArray:
    """Return the register of `value` for every row of `batch`."""
    row: FloatArray = np.asarray(batch.result.outputs)[value.register]
    return row


def _build_output(model: Model, column: OutputColumn) -> OutputSpec:
    """Build the tensor output that corresponds to one of `model.output_columns`."""
    name, role, row_index = column
    match role:
        case ColumnRole.PREDICTION:
            return _build_string_output(
                name, model.schema.labels, lambda batch: np.asarray(batch.result.prediction)
            )
        case ColumnRole.PROBABILITY:
            return OutputSpec(
                name,
                "FP64",
                lambda batch: np.asarray(batch.result.probabilities)[row_index],
                is_default=False,
            )
        case ColumnRole.VALUE:
            return OutputSpec(name, "FP64", lambda batch: np.asarray(batch.result.value))
        case ColumnRole.SCORE:
            return OutputSpec(name, "FP64", lambda batch: np.asarray(batch.result.score))
        case ColumnRole.RULE:
            rule_ids = model.require_rule_set(f"The output {name!r}").rule_ids.astype(np.int64)
            return OutputSpec(
                name, "INT64", lambda batch: rule_ids.take(np.asarray(batch.result.fired_rules)[0])
            )
        case ColumnRole.DECISION:
            return _build_string_output(
                name, [decision.decision for decision in model.scorer.policy_decisions], _get_decision_indexes
            )
        case ColumnRole.DECIDED_BY:
            return _build_string_output(
                name,
                [decision.decided_by for decision in model.scorer.policy_decisions],
                _get_decision_indexes,
            )
        case ColumnRole.POLICY_OUTPUT:
            return _build_policy_output(name, model.scorer.policy_decisions)
        case ColumnRole.REASON:
            codes = [reason.code for reason in model.reason_templates]
            output = _build_string_output(
                name, [*codes, ""], lambda batch: np.asarray(batch.result.reason_indexes)[row_index]
            )
            return output._replace(is_default=False, is_reason=True)
        case ColumnRole.UNSEEN:
            features = model.input_features
            codes_by_input = np.array(
                [[feature.unseen_code if feature.can_be_unseen else np.nan] for feature in features]
            )
            return _build_flag_output(name, model, lambda block: block == codes_by_input)
        case ColumnRole.OUT_OF_RANGE:
            range_table = model.range_table
            return _build_flag_output(name, model, lambda block: build_out_of_range_mask(block, range_table))


def _get_decision_indexes(batch: ScoredBatch) -> IntArray:
    """Return each row's index into the scorer's `policy_decisions`."""
    return np.asarray(batch.result.decision_indexes)


def _build_string_output(
    name: str, values: Sequence[str], get_indexes: Callable[[ScoredBatch], IntArray]
) -> OutputSpec:
    """Build a BYTES output whose rows are `values` at the indexes that `get_indexes` returns."""
    dictionary = StringDictionary(values)
    return OutputSpec(name, "BYTES", lambda batch: StringTensor(dictionary, get_indexes(batch)))


def _build_policy_output(name: str, decisions: Sequence[PolicyDecision]) -> OutputSpec:
    """Build the policy output `name`: BYTES if any decision sets it to text, otherwise FP64."""
    values = [dict(decision.outputs).get(name) for decision in decisions]
    if any(isinstance(value, str) for value in values):
        texts = [
            format_exact_number(value) if isinstance(value, float | int) else value or "" for value in values
        ]
        return _build_string_output(name, texts, _get_decision_indexes)
    numbers = np.array(values, np.float64)
    return OutputSpec(name, "FP64", lambda batch: numbers[_get_decision_indexes(batch)])


def _build_flag_output(
    name: str, model: Model, build_mask: Callable[[FeatureBlock], BoolArray]
) -> OutputSpec:
    """Build the output `name`, which lists the features that `build_mask` flags in each row."""
    names = np.array([feature.name for feature in model.input_features], object)

    def extract_values(batch: ScoredBatch) -> TensorValues:
        """Return, for each row of `batch`, the comma-separated names of its flagged features."""
        mask = build_mask(batch.input_matrix)
        if batch.is_read is not None:
            mask &= batch.is_read
        row_indexes, indexes, texts = (
            np.flatnonzero(mask.any(axis=0)),
            np.zeros(mask.shape[1], np.int32),
            [""],
        )
        if len(row_indexes):
            patterns, pattern_indexes = np.unique(mask.T[row_indexes], axis=0, return_inverse=True)
            texts += [", ".join(dict.fromkeys(names[pattern])) for pattern in patterns]
            indexes[row_indexes] = pattern_indexes.ravel() + 1
        return StringTensor(StringDictionary(texts), indexes)

    return OutputSpec(name, "BYTES", extract_values)


def _build_decision_ids(batch: ScoredBatch) -> TensorValues:
    """Return `BATCH_ID.ROW` for each row, or empty strings if the decision log is disabled."""
    row_count = batch.input_matrix.shape[1]
    dictionary = _build_row_number_dictionary(row_count.bit_length())
    if not batch.batch_id:
        return StringTensor(dictionary, np.full(row_count, -1, np.int32))
    return StringTensor(dictionary, np.arange(row_count, dtype=np.int32), f"{batch.batch_id}.".encode())


@cache
def _build_row_number_dictionary(bit_count: int) -> StringDictionary:
    """Return the decimal strings of 0 to `2**bit_count - 1`, followed by the empty string."""
    return StringDictionary([*map(str, range(2**bit_count)), ""])
