"""The scorer that runs a flow, or applies a policy to its model's results."""

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from typing import Self

import numpy as np

from rulewood.core.output_columns import list_predictor_columns
from rulewood.core.predictor import Scorer
from rulewood.core.result import Answer, FiredRule, PolicyDecision, Reason, ScoringResult
from rulewood.core.text_pool import TextPool
from rulewood.expressions.decoding import Decoder, create_decoder
from rulewood.expressions.instructions import Opcode
from rulewood.expressions.typed_values import ScalarType, iter_scalars, map_registers
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.predictor_call import create_answer_getter, create_column_getter
from rulewood.utils.array_types import FeatureBlock, FloatArray, IntArray

_EMPTY_ANSWER, _new_tuple = Answer(), tuple.__new__


class FlowScorer(Scorer):
    """Scores with the model's predictor, and then runs the flow's program on the results.

    A block has the rows of `flow.input_features`. Decision indexes refer to `policy_decisions`.
    """

    def __init__(self, flow: CompiledFlow, reasons: bool | None = False) -> None:
        """Link the program of `flow`. `reasons` is as in `Model.predict_one`."""
        model = flow.model
        self.flow, self._predictor_scorer = flow, model.predictor_scorer
        super().__init__(self._predictor_scorer.labels)
        self.program = flow.link_scoring_program(reasons)
        self.policy_decisions = flow.decisions
        self.row_cost_ns = self._predictor_scorer.row_cost_ns + self.program.row_cost_ns
        self._predictor_input_count, self._is_computed = flow.predictor_input_count, flow.policy.is_computed
        self._has_reasons, self._has_predictor = reasons is not False, model.body.has_prediction
        self._reason_templates = [reason[:3] for reason in flow.reason_templates] if self._has_reasons else []
        self._texts: TextPool | None = None
        self._result_rows = np.array(self.program.result_rows, np.intp)
        self._decision_row = self.program.result_rows[0]
        columns = {column.name: column for column in list_predictor_columns(model.schema, model.body)}
        parameters = [columns[name] for name in self.program.parameter_names]
        self._column_getters = list(map(create_column_getter, parameters))
        self._answer_getters = [create_answer_getter(column, self._predictor_scorer) for column in parameters]
        self.text_output_rows = list(
            dict.fromkeys(
                scalar.register
                for value in flow.outputs.values()
                for scalar in iter_scalars(value)
                if scalar.type is ScalarType.TEXT and scalar.possible_texts is None
            )
        )
        """The rows of `ScoringResult.outputs` whose text is in `ScoringResult.output_texts` instead."""
        decisions: Sequence[PolicyDecision | None] = flow.decisions or (None,)
        self._outcomes = list(zip(decisions, _list_output_decoders(flow), strict=False))
        self._hit_positions, self._reason_start = flow.layout.step_hits, flow.layout.reasons.start

    @cached_property
    def rules(self) -> Sequence[FiredRule]:
        return self._predictor_scorer.rules

    def bind_texts(self, texts: TextPool) -> Self:
        scorer = object.__new__(type(self))  # Three times as fast as `copy`.
        scorer.__dict__ = {**self.__dict__, "_texts": texts}
        return scorer

    def warm_up(self) -> None:
        for instruction in self.program.instructions:
            if instruction.opcode is Opcode.HOST_CALL and (warm_up := instruction.argument.warm_up):
                warm_up()

    def score(self, block: FeatureBlock) -> ScoringResult:
        result, values, texts = self._run_program(block)
        decision_indexes = values[0].astype(np.int32) if self.policy_decisions else None
        if not self._is_computed:
            return result._replace(decision_indexes=decision_indexes)
        layout = self.flow.layout
        outputs = values[layout.outputs]
        output_texts = np.empty((len(self.text_output_rows), block.shape[1]), object)
        for destination, row in zip(output_texts, self.text_output_rows, strict=True):
            codes, indexes = np.unique(outputs[row], return_inverse=True)
            destination[:] = np.array(list(map(texts.get_text, codes.tolist())), object)[indexes]
            outputs[row] = np.nan
        return result._replace(
            decision_indexes=decision_indexes,
            reason_indexes=_to_indexes(values[layout.reasons][::2]) if self._has_reasons else None,
            outputs=outputs,
            output_texts=output_texts if self.text_output_rows else None,
            step_hits=_to_indexes(values[layout.step_hits]),
        )

    def predict_answer(self, block: FeatureBlock) -> Answer:
        answer, parameters = _EMPTY_ANSWER, []
        if self._has_predictor:
            answer = self._predictor_scorer.predict_answer(block[: self._predictor_input_count])
            for get_value in self._answer_getters:
                parameters.append(get_value(answer))  # noqa: PERF401
        registers, texts = self.program.run_row(block, parameters, self._texts)
        if self._is_computed:
            return self._complete_answer(answer, registers.ravel()[self._result_rows].tolist(), texts)
        return answer.with_policy_decision(self.policy_decisions[int(registers.item(self._decision_row))])

    def predict_answers(self, block: FeatureBlock) -> list[Answer]:
        answers = self._predictor_scorer.predict_answers(block[: self._predictor_input_count])
        parameters = [
            np.array(list(map(get_value, answers)), np.float64) for get_value in self._answer_getters
        ]
        values, texts = self.program.run(block, parameters, self._texts)
        return list(map(self._complete_answer, answers, values.T.tolist(), repeat(texts)))

    def build_answer(self, result: ScoringResult, row: int) -> Answer:
        texts = TextPool(self.program.texts)
        decision_index = np.nan if result.decision_indexes is None else result.decision_indexes.item(row)
        values = [decision_index, *([] if result.outputs is None else result.outputs[:, row].tolist())]
        for position, output_row in enumerate(self.text_output_rows):
            assert result.output_texts is not None
            text = result.output_texts[position, row]
            values[1 + output_row] = np.nan if text is None else texts.add_text(text)
        values += [] if result.step_hits is None else result.step_hits[:, row].tolist()
        answer = self._predictor_scorer.build_answer(result._replace(decision_indexes=None), row)
        return self._complete_answer(answer, values, texts)

    def _run_program(self, block: FeatureBlock) -> tuple[ScoringResult, FloatArray, TextPool]:
        """Return the predictor's result, the program's results, and the pool of their text."""
        result = self._predictor_scorer.score(block[: self._predictor_input_count])
        parameters = [get_column(result) for get_column in self._column_getters]
        return result, *self.program.run(block, parameters, self._texts)

    def _complete_answer(self, answer: Answer, values: list[float], texts: TextPool) -> Answer:
        """Add the program's results for one row, as in `flow.layout`, to the predictor's `answer`."""
        decision_index = int(values[0]) if self.policy_decisions else 0
        if not self._is_computed:
            return answer.with_policy_decision(self.policy_decisions[decision_index])
        decision, decoders = self._outcomes[decision_index]
        # Loops and `tuple.__new__` take half the time of comprehensions and constructors on so few items.
        reasons: tuple[Reason, ...] = ()
        position = self._reason_start
        while position < len(values) and (reason_index := values[position]) >= 0:
            template = self._reason_templates[int(reason_index)]
            reasons += (_new_tuple(Reason, (*template, values[position + 1])),)
            position += 2
        outputs, hits = [], []
        for name, decode in decoders:
            outputs.append((name, decode(values, texts)))
        for hit in values[self._hit_positions]:
            hits.append(int(hit) if hit >= 0 else -1)  # noqa: PERF401
        return _new_tuple(Answer, answer[:5] + (decision, reasons, tuple(outputs), tuple(hits), (), (), ()))  # noqa: RUF005


def _list_output_decoders(flow: CompiledFlow) -> list[list[tuple[str, Decoder]]]:
    """List the name and decoder of each output of each decision, or of the one result if there are none."""
    offset = flow.layout.outputs.start
    decoders = {
        name: create_decoder(map_registers(value, offset.__add__)) for name, value in flow.outputs.items()
    }
    return [[(name, decoders[name]) for name in names] for names in list_output_names(flow)]


def list_output_names(flow: CompiledFlow) -> list[list[str]]:
    """List the names of the computed outputs of each decision, or of the one result if there are none."""
    policy = flow.policy
    clause_names = [clause.output_names for clause in (*policy.rules, *policy.bands)]
    clause_names += [[]] * max(len(flow.decisions) - len(clause_names), 1)
    common_names = [name for name, _ in policy.outputs]
    return [[name for name in [*names, *common_names] if name in flow.outputs] for names in clause_names]


def _to_indexes(values: FloatArray) -> IntArray:
    """Convert float indexes to int32, with -1 for null."""
    return np.fmax(values, -1).astype(np.int32)
