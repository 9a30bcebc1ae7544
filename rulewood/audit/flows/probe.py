"""Evaluation of a flow's intermediate values on records. Servers import this module, so it avoids Polars."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rulewood.core.output_columns import list_predictor_columns
from rulewood.errors import FieldError
from rulewood.expressions.instructions import Opcode, Register
from rulewood.flows.predictor_call import create_column_getter
from rulewood.model import Model
from rulewood.policy.definition import ModelStep
from rulewood.utils.array_types import BoolArray, FloatArray

Record: TypeAlias = Mapping[str, Any]


def is_computed(model: Model) -> bool:
    """Return whether `model` is a flow or has a computed policy."""
    return model.policy is not None and model.policy.is_computed


def get_step_model(step: ModelStep) -> Model:
    """Return the model that `step` runs."""
    assert isinstance(step.pinned.model, Model)
    return step.pinned.model


def list_nested_models(model: Model) -> list[Model]:
    """List `model`, and then every model that it runs, at any depth."""
    steps = model.policy.model_steps if model.policy else []
    return [model, *(nested for step in steps for nested in list_nested_models(get_step_model(step)))]


class PredictorCall(NamedTuple):
    """The registers of a MODEL step's predictor."""

    step_name: str
    reference: str
    model: Model
    gate: Register
    """True where the predictor runs."""
    inputs: Sequence[Register]
    columns: dict[str, Register]


def list_predictor_calls(model: Model) -> list[PredictorCall]:
    """List the predictors that the MODEL steps of `model` run, at any depth."""
    if not (flow := model.compiled_flow):
        return []
    steps = {name: step for name, step, _ in flow.context.step_values if isinstance(step, ModelStep)}
    names = [hit.step_name for hit in flow.step_hits if not hit.is_table]
    instructions = [
        instruction
        for instruction in flow.context.builder.instructions
        if instruction.opcode is Opcode.HOST_CALL and instruction.argument.name == "predict"
    ]
    calls = []
    predictor_names = [name for name in names if not get_step_model(steps[name]).is_flow]
    for name, instruction in zip(predictor_names, instructions, strict=True):
        step_model, (gate, *inputs) = get_step_model(steps[name]), instruction.operands
        columns = list_predictor_columns(step_model.schema, step_model.body)
        registers = {column.name: instruction.result + index for index, column in enumerate(columns)}
        calls.append(PredictorCall(name, steps[name].pinned.reference, step_model, gate, inputs, registers))
    return calls


class FlowProbe:
    """Runs the engine on records, and returns the encoded inputs followed by the chosen `registers`.

    Attributes:
        register_rows: The row of each register in the result of `evaluate_records`.
    """

    def __init__(self, model: Model, registers: Iterable[Register] = ()) -> None:
        self.model, self._input_count = model, len(model.input_features)
        results = list(dict.fromkeys(registers))
        self.register_rows = {register: row for row, register in enumerate(results, self._input_count)}
        self._program = model.compiled_flow.link_program(results) if model.compiled_flow and results else None
        self._predictor_input_count = len(model.body.get_input_features(model.schema))
        columns = {column.name: column for column in list_predictor_columns(model.schema, model.body)}
        parameter_names = self._program.parameter_names if self._program else []
        self._column_getters = [create_column_getter(columns[name]) for name in parameter_names]

    def evaluate_records(self, records: Sequence[Record]) -> tuple[FloatArray, BoolArray]:
        """Return the values, shaped (inputs and registers, records), and whether each record is valid."""
        texts, encode = self.model.create_text_pool(), self.model.record_encoder.encode
        rows, is_valid = np.full((len(records), self._input_count), np.nan), np.ones(len(records), np.bool_)
        for index, record in enumerate(records):
            try:
                rows[index] = encode(record, texts)[0]
            except FieldError:
                is_valid[index] = False
        block = np.ascontiguousarray(rows.T)
        if not self._program:
            return block, is_valid
        parameters = []
        if self._column_getters:
            result = self.model.predictor_scorer.score(block[: self._predictor_input_count])
            parameters = [get_column(result) for get_column in self._column_getters]
        return np.vstack([block, self._program.run(block, parameters, texts)[0]]), is_valid
