"""Format the fields, steps, rules and outputs of a flow or a computed policy."""

from collections.abc import Iterator, Sequence

from rulewood.core.dates import format_day_number
from rulewood.core.schema import Feature
from rulewood.expressions.formatting import format_expression, format_literal, quote_expression_name
from rulewood.expressions.syntax import Expression
from rulewood.expressions.typed_values import describe_type
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.table_binding import format_value_name
from rulewood.model import Model
from rulewood.policy.definition import ModelStep, Policy, PolicyClause, Step
from rulewood.policy.steps import TableStep, ValueStep
from rulewood_cli.output.terminal import JsonObject, print_message, print_table


def serialize_flow(model: Model) -> JsonObject:
    """Return the JSON of the computed policy of `model`. Expressions and table cells are text."""
    flow = _get_compiled_flow(model)
    return {
        "fields": [
            {
                "name": feature.name,
                "type": feature.kind.value,
                "optional": feature.name in flow.optional_fields,
                **dict(zip(("min", "max"), _convert_bounds(feature), strict=True)),
            }
            for feature in model.inputs
        ],
        "steps": list(map(_serialize_step, _list_written_steps(flow.policy))),
        "clauses": [
            {
                "decided_by": decided_by,
                "decision": clause.decision,
                "outputs": dict(clause.outputs),
                "computed_outputs": {name: format_expression(node) for name, node in clause.computed_outputs},
                "reason": {"code": clause.reason.code, "text": clause.reason.text} if clause.reason else None,
            }
            for decided_by, clause in _iter_clauses(flow)
        ],
        "outputs": {name: format_expression(node) for name, node in flow.policy.outputs},
    }


def print_flow(model: Model) -> None:
    """Print each part of the computed policy of `model` as a table, followed by a blank line."""
    flow = _get_compiled_flow(model)
    policy = flow.policy
    if model.is_flow:
        field_rows = [
            (
                feature.name,
                feature.kind.value,
                *(
                    "" if bound is None else format_literal(bound).strip('"')
                    for bound in _convert_bounds(feature)
                ),
                "if its model runs" * (feature.name in flow.optional_fields),
            )
            for feature in model.inputs
        ]
        _print_section(["Field", "Type", "Min", "Max", "Required only"], field_rows)
    steps = _list_written_steps(policy)
    _print_section(["Step", "Kind", "Definition"], [(step.name, *_describe_step(step)) for step in steps])
    for step in steps:
        if isinstance(step, TableStep):
            _print_decision_table(step)
    clause_rows = [
        (decided_by, clause.decision, _format_reason(clause), _format_outputs(clause))
        for decided_by, clause in _iter_clauses(flow)
    ]
    if clause_rows and policy.fallback_decision:
        source = "doubt: an unseen or out-of-range value, or an unexpected null"
        clause_rows.append((source, policy.fallback_decision, "", ""))
    _print_section(["Where", "Decision", "Reason", "Outputs"], clause_rows)
    output_rows = [
        (
            name,
            describe_type(flow.outputs[name]).removeprefix("a "),
            "" if format_value_name(node) == name else format_expression(node),
        )
        for name, node in policy.outputs
    ]
    _print_section(["Output", "Type", "Expression"], output_rows)


def _get_compiled_flow(model: Model) -> CompiledFlow:
    """Return the compiled policy of `model`, which must have one."""
    assert model.compiled_flow
    return model.compiled_flow


def _list_written_steps(policy: Policy) -> list[Step]:
    """List the LET, MODEL and TABLE statements. An implicit step is shown in its rule."""
    return [step for step in policy.steps if not (isinstance(step, ValueStep) and step.is_implicit)]


def _iter_clauses(flow: CompiledFlow) -> Iterator[tuple[str, PolicyClause]]:
    """Yield each rule and band, with the `decided_by` text that its answers have."""
    clauses = (*flow.policy.rules, *flow.policy.bands)
    return zip((decision.decided_by for decision in flow.decisions), clauses, strict=False)


def _convert_bounds(feature: Feature) -> list[float | str | None]:
    """Return the minimum and the maximum of `feature`, with a date as ISO text."""
    return [
        bound if bound is None or feature.is_numeric else format_day_number(bound)
        for bound in feature.bounds or (None, None)
    ]


def _format_optional(expression: Expression | None) -> str | None:
    """Format `expression`, or return None if there is none."""
    return None if expression is None else format_expression(expression)


def _serialize_step(step: Step) -> JsonObject:
    """Return the JSON of a LET, MODEL or TABLE statement."""
    if isinstance(step, ValueStep):
        return {"name": step.name, "kind": "let", "expression": format_expression(step.expression)}
    if isinstance(step, ModelStep):
        return {
            "name": step.name,
            "kind": "model",
            "model": step.pinned.reference,
            "digest": step.pinned.digest,
            "when": _format_optional(step.condition),
        }
    return {
        "name": step.name,
        "kind": "table",
        "hit_policy": step.hit_policy.value,
        "inputs": list(map(format_expression, step.inputs)),
        "outputs": [
            {
                "name": output.name,
                "priorities": list(map(format_expression, output.priorities)),
                "default": _format_optional(output.default),
            }
            for output in step.outputs
        ],
        "rows": [
            {
                "tests": list(map(format_expression, row.tests)),
                "outputs": list(map(format_expression, row.outputs)),
            }
            for row in step.rows
        ],
    }


def _describe_step(step: Step) -> tuple[str, str]:
    """Return the keyword of `step`, and its definition on one line."""
    if isinstance(step, ValueStep):
        return "LET", format_expression(step.expression)
    if isinstance(step, ModelStep):
        condition = f" WHEN {format_expression(step.condition)}" if step.condition else ""
        return "MODEL", step.pinned.reference + condition
    return "TABLE", f"{step.hit_policy}, {len(step.rows):,} row{'s' * (len(step.rows) != 1)}"


def _print_decision_table(step: TableStep) -> None:
    """Print the title of a decision table, and its numbered rows."""
    output_headers = [
        quote_expression_name(output.name)
        + f" {{{', '.join(map(format_expression, output.priorities))}}}" * bool(output.priorities)
        for output in step.outputs
    ]
    rows: list[tuple[str, ...]] = [
        (str(number), *map(format_expression, row.tests), "||", *map(format_expression, row.outputs))
        for number, row in enumerate(step.rows, 1)
    ]
    if any(output.default for output in step.outputs):
        defaults = (_format_optional(output.default) or "null" for output in step.outputs)
        rows.append(("ELSE", *[""] * len(step.inputs), "||", *defaults))
    print_message(f"TABLE {quote_expression_name(step.name)} {step.hit_policy}", "bold")
    _print_section(["Row", *map(format_expression, step.inputs), "||", *output_headers], rows)


def _format_reason(clause: PolicyClause) -> str:
    """Format the code and the text of a clause's REASON, or return an empty string if it has none."""
    return " ".join(filter(None, (clause.reason.code, clause.reason.text))) if clause.reason else ""


def _format_outputs(clause: PolicyClause) -> str:
    """Format a clause's constant and computed outputs as comma-separated assignments."""
    constants = (f"{name} = {format_literal(value)}" for name, value in clause.outputs)
    return ", ".join(
        [*constants, *(f"{name} = {format_expression(node)}" for name, node in clause.computed_outputs)]
    )


def _print_section(headers: list[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table and a blank line, unless there are no `rows`."""
    if rows:
        print_table(headers, rows)
        print_message()
