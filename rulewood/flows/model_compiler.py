"""Compilation of one model and its policy. A MODEL step compiles its model inline, recursively."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from rulewood.core.output_columns import (
    DECIDED_BY_COLUMN,
    DECISION_COLUMN,
    OUT_OF_RANGE_COLUMN,
    REASON_COLUMNS,
    UNSEEN_COLUMN,
    list_predictor_columns,
)
from rulewood.core.schema import Feature
from rulewood.errors import ModelError
from rulewood.expressions.builder import ProgramSizeError
from rulewood.expressions.instructions import Opcode, Register
from rulewood.expressions.syntax import Expression
from rulewood.expressions.typed_values import (
    Scalar,
    ScalarType,
    Structure,
    Value,
    describe_type,
    map_registers,
)
from rulewood.flows.attribution import list_favorable_results
from rulewood.flows.context import (
    MAX_MODEL_COUNT,
    MAX_MODEL_DEPTH,
    FlowContext,
    RankedReasons,
    ResultSource,
    StepHit,
    StepValue,
)
from rulewood.flows.conversions import emit_feature_encoding
from rulewood.flows.decision_compiler import DecisionCompiler, ImplicitModel, emit_input_checks
from rulewood.flows.flag_columns import emit_flagged_names
from rulewood.flows.predictor_call import convert_result_column, emit_prediction_reasons, emit_predictor_call
from rulewood.flows.reason_compiler import (
    DecisionReasonCompiler,
    create_source_candidate,
    emit_ranked_reasons,
)
from rulewood.flows.scope import DerivationScope, FlowScope, sort_steps
from rulewood.flows.table_binding import bind_table
from rulewood.flows.table_compiler import TableCompiler
from rulewood.policy.definition import FlowModel, ModelStep, Policy, Step, list_range_checked_sources
from rulewood.policy.fallback import OUT_OF_RANGE, UNSEEN_CATEGORY, list_predictor_checks
from rulewood.policy.steps import Derivation, TableStep, ValueStep

_NO_POLICY = Policy("")
_MAX_FAVORABLE_DECISIONS = 4


class ModelCompiler:
    """Emits the instructions of one model: its predictor, and then its policy's steps and decisions.

    Attributes:
        scope: The policy's named values.
        decider: The compiled decisions, or None if there are no rules or bands.
        decision_index: An index into `decider.decisions`, or null where the model does not run.
        outputs: The values that the policy adds to an answer.
    """

    def __init__(
        self,
        context: FlowContext,
        model: FlowModel,
        fields: Mapping[str, Feature],
        load_input: Callable[[Feature, int | None], Register],
        add_category: Callable[[str, Expression], object] | None = None,
    ) -> None:
        """Prepare to compile the outermost model.

        Args:
            context: The program being built.
            model: The model. Only its predictor and derivation are read here.
            fields: The fields that the policy can read.
            load_input: Takes a feature and its `InputSlot.gate_index`, and returns its register.
            add_category: See `FlowScope`.
        """
        self._context, self._builder, self._model = context, context.builder, model
        self._load_outer_input = load_input
        self._gate: Register | None = None
        self._gate_index: int | None = None
        self._path: tuple[str, ...] = ()
        self._outer_policy = self._policy = _NO_POLICY
        self._derivation_scope: FlowScope | None = None
        self._first_source_index = len(context.sources)
        self._forwarded_fields: set[str] = set()
        self._children: list[ModelCompiler] = []
        self._implicit_model = ImplicitModel((), (), {}, 0)
        self.scope = FlowScope(context.builder, fields, _cache_by_identity(self._load_input), add_category)
        self.decider: DecisionCompiler | None = None
        self.decision_index = context.builder.null
        self.outputs: dict[str, Value] = {}

    def compile_predictor(self, inputs: Sequence[Feature], policy: Policy) -> None:
        """Add the result columns to `scope`. The caller of the program scores the outermost predictor."""
        context, builder, model = self._context, self._builder, self._model
        self._policy = policy
        if not (columns := list_predictor_columns(model.schema, model.body)):
            return
        gate = builder.emit_constant(1) if self._gate is None else self._gate
        input_registers, doubt = list(map(self.scope.load_input, inputs)), builder.null
        if self._path:
            registers = emit_predictor_call(builder, model, gate, input_registers)
            checks = list_predictor_checks(inputs, model.derivation)
            doubt = emit_input_checks(
                context, self.scope, checks, builder.null, np.empty((0, len(checks)), np.bool_)
            )
        else:
            registers = [builder.emit(Opcode.PARAMETER, argument=column.name) for column in columns]
        explain = partial(self._emit_prediction_reasons, gate, input_registers)
        source = ResultSource(
            builder.emit_mask(self._gate, doubt), explain, list_favorable_results(model, registers)
        )
        source_mask = self._add_source(source)
        for register in registers:
            builder.dependency_masks[register] |= source_mask
        self._implicit_model = ImplicitModel(
            inputs,
            model.schema.labels,
            {column.name: register for column, register in zip(columns, registers, strict=True)},
            source_mask,
        )
        self.scope.result_columns = {
            column.name: convert_result_column(builder, column, register, model.schema, model.body)
            for column, register in zip(columns, registers, strict=True)
        }

    def compile_steps(self, steps: Sequence[Step]) -> None:
        """Add the values of `steps` to `scope`. Raise RuleTextError if one is invalid."""
        for step in sort_steps(steps):
            step_name = ".".join([*self._path, step.name])
            try:
                if isinstance(step, ValueStep):
                    value = self.scope.compiler.compile_expression(step.expression)
                elif isinstance(step, TableStep):
                    value = self._compile_table(step, step_name)
                else:
                    value = self._compile_model_step(step, step_name)
                self._context.step_values.append(StepValue(step_name, step, self._mask_value(value)))
            except ProgramSizeError as error:
                raise step.create_error(str(error)) from None
            self.scope.values[step.name] = value

    def compile_policy(self, policy: Policy, predictor_inputs: Sequence[Feature]) -> None:
        """Compile the predictor and all of `policy`."""
        self.compile_predictor(predictor_inputs, policy)
        first_step_source = len(self._context.sources)
        self.compile_steps(policy.steps)
        extra_outputs = {name: self.scope.compiler.compile_expression(node) for name, node in policy.outputs}
        if policy.has_decisions:
            self.decider = decider = DecisionCompiler(
                self._context,
                self.scope,
                policy,
                self._implicit_model,
                range(first_step_source, len(self._context.sources)),
                self._forwarded_fields,
                reads_input_block=not self._path,
            )
            self.decision_index = self._builder.emit_mask(self._gate, decider.decision_index)
            if self._path:
                self._add_decision_source(decider)
            self.outputs = {
                name: decider.compile_output(name, self.decision_index) for name in policy.clause_output_names
            }
        self.outputs |= {name: self._mask_value(value) for name, value in extra_outputs.items()}

    def emit_reasons(self, explain_all: bool) -> RankedReasons:
        """Emit the reasons for adverse decisions, and those of the models for other rows if `explain_all`."""
        source_mask, true = self._get_source_mask() * explain_all, self._builder.emit_constant(1)
        if self.decider:
            return self._emit_decision_reasons(source_mask, true)
        candidate = create_source_candidate(self._builder, true, source_mask)
        return emit_ranked_reasons(self._context, [candidate], self._builder.null)

    def _add_decision_source(self, decider: DecisionCompiler) -> None:
        """Make `decision_index` a source of its own, which hides those that it depends on."""
        builder, sources = self._builder, self._context.sources
        explain = partial(self._emit_decision_reasons, self._get_source_mask())
        self.decision_index = builder.set_dependency_mask(self.decision_index, 1 << len(sources))
        approvals = [
            {self.decision_index: float(index)}
            for index, clause in enumerate(decider.clauses)
            if clause.decision in decider.policy.approvals
        ]
        doubt = builder.emit_mask(self._gate, decider.doubt)
        sources.append(ResultSource(doubt, explain, approvals[-_MAX_FAVORABLE_DECISIONS:]))

    def _emit_decision_reasons(self, approval_source_mask: int, is_needed: Register) -> RankedReasons:
        """Emit the reasons for this model's decisions, where `is_needed` is true."""
        assert self.decider
        decision_index = self._builder.emit_mask(is_needed, self.decision_index)
        return DecisionReasonCompiler(self._context, self.decider, decision_index).emit_reasons(
            approval_source_mask
        )

    def _emit_prediction_reasons(
        self, gate: Register, inputs: Sequence[Register], is_needed: Register
    ) -> RankedReasons:
        """Emit the reasons for this model's predictions, where `is_needed` is true."""
        return emit_prediction_reasons(
            self._context, self._model, self._outer_policy, gate, inputs, is_needed
        )

    def _add_source(self, source: ResultSource) -> int:
        """Register `source`, and return its dependency mask."""
        self._context.sources.append(source)
        return 1 << len(self._context.sources) - 1

    def _get_source_mask(self) -> int:
        """Return the dependency mask of this model's sources so far, and those of the models inside it."""
        return (1 << len(self._context.sources)) - (1 << self._first_source_index)

    def _mask_value(self, value: Value) -> Value:
        """Make `value` null where this model does not run."""
        if self._gate is None:
            return value
        return _set_default_presence(
            map_registers(value, partial(self._builder.emit_mask, self._gate)), self._gate
        )

    def _compile_table(self, step: TableStep, step_name: str) -> Value:
        """Compile a TABLE step, and record its hits."""
        builder, compiler = self._builder, self.scope.compiler
        table, operands = bind_table(builder, compiler, step, step_name)
        compiled = TableCompiler(builder, compiler, table, operands, self._policy.has_dmn_nulls)
        self._context.tables.append(table)
        self._context.step_hits += (
            StepHit(step_name, True, builder.emit_mask(self._gate, hit)) for hit in compiled.hits
        )
        return compiled.value

    def _compile_model_step(self, step: ModelStep, step_name: str) -> Structure:
        """Compile a MODEL step inline, and return its columns."""
        context, builder, model = self._context, self._builder, step.pinned.model
        context.model_count += 1
        if context.model_count > MAX_MODEL_COUNT or len(self._path) >= MAX_MODEL_DEPTH:
            raise step.create_error(
                f"a flow can run at most {MAX_MODEL_COUNT} models, nested at most {MAX_MODEL_DEPTH} deep"
            )
        policy = model.policy or _NO_POLICY
        fields = {feature.name: feature for feature in policy.fields}
        child = ModelCompiler(context, model, fields, partial(self._load_model_input, step))
        child._path, child._gate, child._gate_index = (*self._path, step.name), self._gate, self._gate_index
        child._outer_policy = self._policy.add_reason_texts(self._outer_policy)
        if step.condition:
            condition = self.scope.compiler.compile_scalar(step.condition, ScalarType.BOOLEAN)
            child._gate = condition if self._gate is None else builder.emit(Opcode.AND, self._gate, condition)
            child._gate_index = len(context.step_hits)
        context.step_hits.append(
            StepHit(step_name, False, builder.emit_mask(child._gate, builder.emit_constant(0)))
        )
        if model.active_derivation:
            child._compile_derivation(model.active_derivation)
        child.compile_policy(policy, model.body.get_input_features(model.schema))
        columns = {**child.scope.result_columns}
        for column in (DECISION_COLUMN, DECIDED_BY_COLUMN) if child.decider else ():
            texts = (
                [getattr(decision, column.name) for decision in child.decider.decisions]
                if child.decider
                else []
            )
            text = builder.emit_lookup(child.decision_index, list(map(builder.texts.add_text, texts)))
            columns[column.name] = Scalar(ScalarType.TEXT, text, frozenset(texts))
        self._children.append(child)
        return Structure(columns | child.outputs, child._gate, child._list_diagnostic_columns())

    def _list_diagnostic_columns(self) -> dict[str, Callable[[], Value]]:
        """List the functions that emit the reason codes and the flagged fields, which few flows read."""
        builder, emit_reasons = self._builder, cache(partial(self.emit_reasons, self.decider is None))

        def emit_reason_code(rank: int) -> Scalar:
            reason_index = emit_reasons()[rank][0]
            codes = [builder.texts.add_text(reason.code) for reason in self._context.reasons]
            return Scalar(ScalarType.TEXT, builder.emit_lookup(reason_index, codes))

        return {
            **{column.name: cache(partial(emit_reason_code, column.row_index)) for column in REASON_COLUMNS},
            UNSEEN_COLUMN.name: lambda: emit_flagged_names(builder, UNSEEN_CATEGORY, [*self._iter_inputs()]),
            OUT_OF_RANGE_COLUMN.name: lambda: emit_flagged_names(
                builder, OUT_OF_RANGE, [*self._iter_inputs()]
            ),
        }

    def _iter_inputs(self) -> Iterator[tuple[Feature, Register]]:
        """Yield the inputs of this model and of those inside it, each null where its model does not run."""
        inputs = self._implicit_model.inputs
        sources = list_range_checked_sources(self._model.derivation, {feature.name for feature in inputs})
        for feature in (*inputs, *self._policy.fields, *sources):
            yield feature, self._builder.emit_mask(self._gate, self.scope.load_input(feature))
        for child in self._children:
            yield from child._iter_inputs()

    def _compile_derivation(self, derivation: Derivation) -> None:
        """Compute the derived features of a model inside a flow. The outermost model's are in the block."""
        fields = {feature.name: feature for feature in derivation.fields}
        scope = DerivationScope(self._builder, fields, self.scope.load_input)
        for step in sort_steps(derivation.steps):
            assert isinstance(step, ValueStep)
            scope.values[step.name] = scope.compiler.compile_expression(step.expression)
            self._context.step_values.append(
                StepValue(".".join([*self._path, step.name]), step, self._mask_value(scope.values[step.name]))
            )
        self._derivation_scope = scope

    def _load_input(self, feature: Feature) -> Register:
        """Return the register of one of this model's own inputs."""
        return self._load_gated_input(feature, self._gate_index)

    def _load_gated_input(self, feature: Feature, gate_index: int | None) -> Register:
        """Return the register of a derived feature, or else of an input from outside this model."""
        if not (self._derivation_scope and (value := self._derivation_scope.values.get(feature.name))):
            return self._load_outer_input(feature, gate_index)
        if (register := emit_feature_encoding(self._builder, value, feature)) is None:
            raise ModelError(
                f"The derived feature {feature.name!r} is {describe_type(value)}, not a {feature.kind}."
            )
        return register

    def _load_model_input(self, step: ModelStep, feature: Feature, gate_index: int | None) -> Register:
        """Bind an input of the model of `step` to the value of that name, or else to a field."""
        if (value := self.scope.find_computed_value(feature.name)) is None:
            self._forwarded_fields.add(feature.name)
            return self._load_gated_input(feature, gate_index)
        if (register := emit_feature_encoding(self._builder, value, feature)) is None:
            raise step.create_error(
                f"{step.pinned.reference} reads {feature.name!r} as a {feature.kind}, "
                f"but it is {describe_type(value)}"
            )
        return register


def _set_default_presence(value: Value, presence: Register) -> Value:
    """Give `presence` to `value` and its members, where they are structures or lists that are never null."""
    if isinstance(value, Structure):
        members = {name: _set_default_presence(member, presence) for name, member in value.members.items()}
        value = replace(value, members=members)
    return (
        value
        if isinstance(value, Scalar) or value.presence is not None
        else replace(value, presence=presence)
    )


def _cache_by_identity(load: Callable[[Feature], Register]) -> Callable[[Feature], Register]:
    """Cache `load` for each feature object. A feature is not hashable."""
    registers: dict[int, tuple[Feature, Register]] = {}

    def load_once(feature: Feature) -> Register:
        if id(feature) not in registers:
            registers[id(feature)] = feature, load(feature)
        return registers[id(feature)][1]

    return load_once
