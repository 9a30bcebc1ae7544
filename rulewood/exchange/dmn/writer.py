"""Export of a flow or a rule set as DMN 1.5. A MODEL step writes its model inline, recursively."""

from collections.abc import Callable, Iterable, Sequence

from rulewood.core.output_columns import DECIDED_BY_COLUMN, DECISION_COLUMN, list_predictor_columns
from rulewood.errors import ModelError
from rulewood.exchange.dmn.document import DmnDocument, TypedExpression
from rulewood.exchange.dmn.feature_writer import mask_expression
from rulewood.exchange.dmn.policy_writer import PolicyWriter, iter_check_rows
from rulewood.exchange.dmn.rule_set_writer import write_rule_set
from rulewood.exchange.dmn.scope_writer import Binding, Record, ScopeWriter
from rulewood.exchange.dmn.vocabulary import create_name
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import Opcode
from rulewood.expressions.syntax import Expression
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.scope import FlowScope, iter_step_expressions, sort_steps
from rulewood.model import Model
from rulewood.policy.definition import FlowModel, ModelStep, Policy, Step
from rulewood.policy.fallback import list_predictor_checks
from rulewood.policy.steps import Derivation, TableHitPolicy, TableStep, ValueStep
from rulewood.rules.ruleset import get_rule_set

_NO_POLICY = Policy("")


def to_dmn(model: Model, name: str = "model") -> str:
    """Export a flow, or a rule set with or without a policy, as DMN 1.5.

    Args:
        model: A flow whose models are all rule sets or such flows, or a rule set.
        name: The name of the DMN definitions.

    Returns:
        The XML document. It has a decision for each column of `predict`, except reasons and flags.

    Raises:
        ModelError: If `model` is, or runs, a model that is not a rule set.
    """
    policy = model.policy or _NO_POLICY
    output_names = [column.name for column in list_predictor_columns(model.schema, model.body)]
    output_names += [DECISION_COLUMN.name, DECIDED_BY_COLUMN.name] * policy.has_decisions
    document = DmnDocument(model.inputs, [*output_names, *policy.output_names])
    writer = _ModelWriter(document, model, "", "the model", document.inputs.__getitem__)
    for output_name, node in writer.columns.items():
        if output_name not in writer.written_outputs:
            document.add_decision(output_name, node, is_output=True)
    return document.format_document(name)


class _ModelWriter:
    """Writes one model: its derived features, its predictor, and then its policy's steps and decisions.

    Attributes:
        columns: The FEEL of each result column and output.
        doubts: The `decided_by` text or null for each of the model's `FlowContext.sources`, in that order.
        written_outputs: The outputs that are the decision of a step.
    """

    def __init__(
        self,
        document: DmnDocument,
        model: FlowModel,
        prefix: str,
        description: str,
        read_source: Callable[[str], TypedExpression],
    ) -> None:
        """Write `model`, which an error calls `description`. `prefix` is empty for the outermost model."""
        self._document, self._prefix, policy = document, prefix, model.policy or _NO_POLICY
        rule_set = get_rule_set(model.body)
        if model.body.has_prediction and rule_set is None:
            raise ModelError(
                f"DMN export requires a rule set or a flow, but {description} is a {model.body.kind} model."
            )
        if model.active_derivation:
            read_source = self._write_derivation(model.active_derivation, read_source)
        flow = CompiledFlow(model, policy)
        sources = [*_list_expressions(policy.steps), *(node for _, node in policy.outputs)]
        sources += (node for clause in (*policy.rules, *policy.bands) for _, node in clause.computed_outputs)
        self._values = values = ScopeWriter(
            document, prefix, flow.root.scope, flow.context.builder, read_source, sources
        )
        self.doubts: list[Expression] = []
        if rule_set:
            inputs = rule_set.get_input_features(model.schema)
            features = {feature.name: values.read_feature(feature) for feature in inputs}
            values.result_columns = write_rule_set(document, prefix, rule_set, model.schema, features)
            checks = list_predictor_checks(inputs, model.derivation)
            rows = [row for check in checks for row in iter_check_rows(check, values.read_feature, {})]
            self.doubts += document.add_sparse_table(
                f"{prefix}input doubt", TableHitPolicy.FIRST, ["doubt"], rows
            )
        first_step_source = len(self.doubts)
        value_names = {step.name for step in policy.steps if isinstance(step, ValueStep)}
        self.written_outputs = {
            name
            for name, node in policy.outputs
            if not prefix and name in value_names and node == create_name(name)
        }
        for step in sort_steps(policy.steps):
            values.bindings[step.name] = self._write_step(step)
        self.columns = dict(values.result_columns)
        if decider := flow.root.decider:
            source_doubts = dict(enumerate(self.doubts[first_step_source:], first_step_source))
            decisions = PolicyWriter(document, prefix, decider, values, source_doubts)
            self.columns |= decisions.columns
            self.doubts.append(decisions.doubt)
        self.columns |= {name: values.write_expression(node) for name, node in policy.outputs}

    def _write_derivation(
        self, derivation: Derivation, read_source: Callable[[str], TypedExpression]
    ) -> Callable[[str], TypedExpression]:
        """Write the derived features, and return a function like `read_source` that also reads them."""
        builder, fields = ProgramBuilder(), {feature.name: feature for feature in derivation.fields}
        scope = FlowScope(
            builder, fields, lambda feature: builder.emit(Opcode.PARAMETER, argument=feature.name)
        )
        values = ScopeWriter(
            self._document, self._prefix, scope, builder, read_source, _list_expressions(derivation.steps)
        )
        for step in sort_steps(derivation.steps):
            assert isinstance(step, ValueStep)
            scope.values[step.name] = scope.compiler.compile_expression(step.expression)
            values.bindings[step.name] = self._document.add_decision(
                self._prefix + step.name, values.write_expression(step.expression)
            )
        return lambda name: values.read_value(name) or read_source(name)

    def _write_step(self, step: Step) -> Binding:
        """Write a LET, TABLE or MODEL step."""
        if isinstance(step, TableStep):
            return self._values.write_table(step)
        if isinstance(step, ModelStep):
            return self._write_model_step(step)
        node = self._values.write_expression(step.expression)
        return self._document.add_decision(self._prefix + step.name, node, step.name in self.written_outputs)

    def _write_model_step(self, step: ModelStep) -> Record:
        """Write the model of `step`, whose columns and doubts are null unless its WHEN condition is true."""
        document, values, prefix = self._document, self._values, f"{self._prefix}{step.name} "
        child = _ModelWriter(
            document,
            step.pinned.model,
            prefix,
            f"MODEL {step.name} = {step.pinned.reference}",
            lambda name: values.read_value(name) or values.read_source(name),
        )
        gate = step.condition and document.bind_expression(
            f"{prefix}runs", values.write_expression(step.condition)
        )
        self.doubts += (
            document.bind_expression(f"{prefix}doubt", mask_expression(gate, doubt)) for doubt in child.doubts
        )
        members = {
            name: document.bind_expression(prefix + name, mask_expression(gate, node))
            for name, node in child.columns.items()
        }
        return Record(members, lambda: mask_expression(gate, document.create_structure(members)))


def _list_expressions(steps: Iterable[Step]) -> Sequence[Expression]:
    """List every expression and table cell of `steps`."""
    return [node for step in steps for node in iter_step_expressions(step)]
