"""Builds the messages that describe a version's fields, outputs and rules."""

from collections.abc import Iterator

from google.protobuf.struct_pb2 import Value

from rulewood.core.dates import format_day_number
from rulewood.core.schema import LEARNABLE_KINDS, Feature, Schema
from rulewood.expressions import typed_values
from rulewood.expressions.formatting import format_expression, format_literal
from rulewood.expressions.typed_values import Scalar, Structure
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.model import Model
from rulewood.policy.steps import TableStep
from rulewood.rules.rule_statistics import list_rules
from rulewood.rules.ruleset import RuleSet
from rulewood_service.v1 import models_pb2


def build_field_message(feature: Feature, is_optional: bool = False) -> models_pb2.Field:
    """Convert `feature` to a `Field` message."""
    minimum, maximum = (
        None
        if bound is None
        else Value(number_value=bound)
        if feature.is_numeric
        else Value(string_value=format_day_number(bound))
        for bound in feature.bounds or (None, None)
    )
    return models_pb2.Field(
        name=feature.name,
        kind=feature.kind.value,
        categories=feature.categories if feature.kind in LEARNABLE_KINDS else (),
        min=minimum,
        max=maximum,
        optional=is_optional,
    )


def iter_output_messages(model: Model) -> Iterator[models_pb2.Output]:
    """Yield the name and type of each output that the policy of `model` can set."""
    if not (flow := model.compiled_flow):
        return
    if flow.policy.is_computed:
        yield from (_build_output_message(name, value) for name, value in flow.outputs.items())
        return
    text_names = {
        name for decision in flow.decisions for name, value in decision.outputs if isinstance(value, str)
    }
    for name in flow.policy.output_names:
        yield models_pb2.Output(name=name, kind="text" if name in text_names else "number")


def _build_output_message(name: str, value: typed_values.Value) -> models_pb2.Output:
    """Describe the type of `value`, recursively for a structure."""
    if isinstance(value, Structure):
        members = [_build_output_message(*member) for member in value.members.items()]
        return models_pb2.Output(name=name, kind="object", members=members)
    return models_pb2.Output(name=name, kind=value.type.value if isinstance(value, Scalar) else "list")


def iter_rule_messages(rule_set: RuleSet, schema: Schema) -> Iterator[models_pb2.Rule]:
    """Yield a `Rule` with the training statistics of each rule of `rule_set`."""
    for rule in list_rules(rule_set, schema):
        yield models_pb2.Rule(
            id=rule.id,
            text=rule.text,
            prediction=rule.prediction,
            probabilities=rule.probabilities,
            value=rule.value,
            points=rule.points,
            rows=rule.row_count,
            counts=rule.counts,
            support=rule.support,
            confidence=rule.confidence,
            lift=rule.lift,
        )


def iter_flow_rule_messages(flow: CompiledFlow) -> Iterator[models_pb2.Rule]:
    """Yield a `Rule` for each row of the tables of `flow`, and then for each IF and ELSE statement."""
    for step in flow.policy.steps:
        if isinstance(step, TableStep):
            for number, text in enumerate(_iter_row_texts(step), start=1):
                yield models_pb2.Rule(id=number, text=text, table=step.name)
    for number, (rule, decision) in enumerate(zip(flow.policy.rules, flow.decisions, strict=False), start=1):
        outputs = [f"{name} = {format_literal(value)}" for name, value in rule.outputs]
        outputs += (f"{name} = {format_expression(node)}" for name, node in rule.computed_outputs)
        test = f"IF {decision.decided_by.partition(': ')[2]} THEN" if rule.conditions else "ELSE"
        text = f"{test} {rule.decision}" + (f" WITH {', '.join(outputs)}" if outputs else "")
        yield models_pb2.Rule(id=number, text=text, decision=rule.decision)


def _iter_row_texts(table: TableStep) -> Iterator[str]:
    """Yield each row of `table` as its input tests and its output assignments."""
    input_texts = list(map(format_expression, table.inputs))
    for row in table.rows:
        tests = (
            f"{text} in ({format_expression(test)})"
            for text, test in zip(input_texts, row.tests, strict=True)
            if test.operands
        )
        outputs = (
            f"{output.name} = {format_expression(node)}"
            for output, node in zip(table.outputs, row.outputs, strict=True)
        )
        yield f"IF {' AND '.join(tests) or 'always'} THEN {', '.join(outputs)}"
