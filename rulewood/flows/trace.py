"""The trace of one decision: every value, table row and rule."""

from dataclasses import dataclass

from rulewood.core.output_columns import list_predictor_columns
from rulewood.core.result import OutputValue
from rulewood.core.text_pool import TextPool
from rulewood.expressions.decoding import create_decoder
from rulewood.expressions.formatting import format_expression
from rulewood.expressions.instructions import Register
from rulewood.expressions.typed_values import map_registers
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.predictor_call import create_column_getter
from rulewood.policy.definition import ModelStep, Step
from rulewood.policy.steps import TableStep
from rulewood.utils.array_types import FeatureBlock


@dataclass(frozen=True)
class TracedStep:
    """The result of one LET, MODEL or TABLE statement."""

    name: str
    """The step's name, after the names of the models that contain it."""
    kind: str
    """The statement: "value", "model" or "table"."""
    definition: str
    """The expression, the model's version and condition, or the table's hit policy."""
    value: OutputValue
    table_rows: tuple[int, ...] = ()
    """The one-based numbers of the rows that gave a table's result."""


@dataclass(frozen=True)
class TracedRule:
    """Whether one rule holds, and whether it made the decision."""

    text: str
    decision: str
    holds: bool
    decided: bool


@dataclass(frozen=True)
class FlowTrace:
    """How a flow or a policy reached its answer for one record."""

    steps: tuple[TracedStep, ...]
    """In the order of evaluation."""
    rules: tuple[TracedRule, ...]


class FlowTracer:
    """Recomputes the intermediate results of a flow."""

    def __init__(self, flow: CompiledFlow) -> None:
        self._flow, rows = flow, dict[Register, int]()

        def add_result(register: Register) -> int:
            return rows.setdefault(register, len(rows))

        self._decision_row = add_result(flow.root.decision_index)
        self._rule_rows = list(map(add_result, flow.rule_matches))
        self._hit_rows = [(hit.step_name, add_result(hit.register)) for hit in flow.step_hits if hit.is_table]
        self._decoders = [
            create_decoder(map_registers(step.value, add_result)) for step in flow.context.step_values
        ]
        self._program = flow.link_program(list(rows))

    def trace_row(self, block: FeatureBlock, texts: TextPool | None) -> FlowTrace:
        """Trace the one row of `block`, whose text is in `texts`."""
        flow, model = self._flow, self._flow.model
        result = model.predictor_scorer.score(block[: flow.predictor_input_count])
        columns = {column.name: column for column in list_predictor_columns(model.schema, model.body)}
        parameters = [create_column_getter(columns[name])(result) for name in self._program.parameter_names]
        results, texts = self._program.run(block, parameters, texts)
        row = results[:, 0].tolist()
        table_rows: dict[str, tuple[int, ...]] = {}
        for name, index in self._hit_rows:
            if row[index] == row[index]:
                table_rows[name] = (*table_rows.get(name, ()), int(row[index]) + 1)
        steps = tuple(
            TracedStep(name, *_describe_step(step), decode(row, texts), table_rows.get(name, ()))
            for (name, step, _), decode in zip(flow.context.step_values, self._decoders, strict=True)
        )
        rules = tuple(
            TracedRule(
                decision.decided_by, decision.decision, row[index] >= 0, row[self._decision_row] == number
            )
            for number, (decision, index) in enumerate(zip(flow.decisions, self._rule_rows, strict=False))
        )
        return FlowTrace(steps, rules)


def _describe_step(step: Step) -> tuple[str, str]:
    """Return the `kind` and `definition` of `step`."""
    if isinstance(step, TableStep):
        return "table", step.hit_policy.value
    if isinstance(step, ModelStep):
        condition = f" WHEN {format_expression(step.condition)}" if step.condition else ""
        return "model", step.pinned.reference + condition
    return "value", format_expression(step.expression)
