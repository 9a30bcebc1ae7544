"""The view model of a flow's values, models, decision tables and outputs."""

from typing import NamedTuple

from rulewood.audit.flows.probe import get_step_model
from rulewood.expressions.formatting import format_expression
from rulewood.model import Model
from rulewood.policy.definition import Policy
from rulewood.policy.steps import TableStep, ValueStep
from rulewood.stats.metric_format import TextTable


class ModelStepView(NamedTuple):
    """A MODEL statement."""

    name: str
    reference: str
    digest: str
    condition: str
    description: str


class DecisionTableView(NamedTuple):
    """A TABLE statement. Each row has its number, then `input_count` tests, then its outputs."""

    name: str
    hit_policy: str
    input_count: int
    headers: list[str]
    rows: list[list[str]]


class FlowView(NamedTuple):
    """The statements of a flow or a policy, and the derived features of its model, as text."""

    derived_features: TextTable
    values: TextTable
    models: list[ModelStepView]
    tables: list[DecisionTableView]
    outputs: TextTable


def build_flow_view(model: Model) -> FlowView:
    """Format the statements of `model`. A part that it does not have is empty."""
    policy = model.policy or Policy("")
    derived_steps = model.derivation.steps if model.derivation else ()
    values = [step for step in policy.steps if isinstance(step, ValueStep) and not step.is_implicit]
    derived_table, value_table = (
        TextTable(["Name", "Expression"], [(step.name, format_expression(step.expression)) for step in steps])
        for steps in (derived_steps, values)
    )
    models = [
        ModelStepView(
            step.name,
            step.pinned.reference,
            step.pinned.digest,
            format_expression(step.condition) if step.condition else "always",
            f"{get_step_model(step).provenance.algorithm}, {get_step_model(step).size_description}",
        )
        for step in policy.model_steps
    ]
    return FlowView(
        derived_table,
        value_table,
        models,
        [_build_table_view(step) for step in policy.steps if isinstance(step, TableStep)],
        TextTable(["Name", "Expression"], [(name, format_expression(item)) for name, item in policy.outputs]),
    )


def _build_table_view(step: TableStep) -> DecisionTableView:
    """Format the header and the cells of `step`, with its defaults as a last row."""
    headers = list(map(format_expression, step.inputs))
    for output in step.outputs:
        priorities = ", ".join(map(format_expression, output.priorities))
        headers.append(f"{output.name} {{{priorities}}}" if priorities else output.name)
    rows = [
        [str(number), *map(format_expression, (*row.tests, *row.outputs))]
        for number, row in enumerate(step.rows, 1)
    ]
    if any(output.default for output in step.outputs):
        defaults = (
            format_expression(output.default) if output.default else "null" for output in step.outputs
        )
        rows.append(["ELSE", *[""] * len(step.inputs), *defaults])
    return DecisionTableView(step.name, step.hit_policy, len(step.inputs), ["Row", *headers], rows)
