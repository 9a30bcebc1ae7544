"""SQL for a flow, a computed policy or derived features.

The subqueries compute the outputs once for each distinct row of inputs. A join on those inputs then adds the
outputs to the table, because portable SQL cannot select all of a table's columns except the temporary ones.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rulewood.core.output_columns import (
    DECIDED_BY_COLUMN,
    DECISION_COLUMN,
    OUT_OF_RANGE_COLUMN,
    PREDICTION_COLUMN,
    RULE_COLUMN,
    UNSEEN_COLUMN,
    ColumnRole,
)
from rulewood.core.result import PolicyDecision
from rulewood.core.schema import Feature, FeatureKind
from rulewood.derivation.compiled import compile_steps
from rulewood.errors import ModelError
from rulewood.exchange.respellings import AMBIGUOUS_SOURCE, list_non_approvals
from rulewood.exchange.sql.case_expressions import build_lookup_expression, build_name_list
from rulewood.exchange.sql.dialects import SqlDialect, join_terms
from rulewood.exchange.sql.field_encoding import add_field_column, build_number_check, create_column_builder
from rulewood.exchange.sql.predicates import EncodedPredicateBuilder
from rulewood.exchange.sql.predictor_columns import build_predictor_columns
from rulewood.exchange.sql.program_translator import ProgramTranslator, SqlValue
from rulewood.exchange.sql.staged_query import StagedQuery
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import Instruction, Opcode, Register
from rulewood.expressions.typed_values import Scalar, ScalarType, Structure, Value
from rulewood.flows.compiled_flow import CompiledFlow
from rulewood.flows.context import InputSlot
from rulewood.flows.conversions import emit_feature_encoding
from rulewood.flows.scope import DerivationScope
from rulewood.model import Model
from rulewood.policy.definition import REFER
from rulewood.policy.steps import Derivation
from rulewood.rules.atoms import FeatureAtoms

_MAX_DAY_NUMBER = 3_000_000


class FlowQuery(NamedTuple):
    """The parts of a query whose input table has the alias `t`."""

    with_clause: str
    columns: dict[str, str]
    """The SQL for each column of `predict`, except the reasons."""
    join_clause: str


def build_flow_query(model: Model, dialect: SqlDialect, from_clause: str) -> FlowQuery:
    """Translate `model`, whose input table `from_clause` names.

    Raises:
        ModelError: If SQL cannot express a step, a function or an output.
    """
    return _FlowQueryBuilder(model, dialect).build_query(from_clause)


class _FlowQueryBuilder:
    """Translates the inputs, the derived features, the predictor and the policy, in that order."""

    def __init__(self, model: Model, dialect: SqlDialect) -> None:
        self._model, self._dialect, self._query = model, dialect, StagedQuery(dialect)
        self._fields: list[Feature] = []
        self._values: dict[int, SqlValue] = {}  # By the identity of a feature, which is not hashable.
        self._ambiguous_predicates: dict[int, str] = {}
        self._computed_ambiguous_predicates: list[str] = []
        self._gates: dict[int, str] = {}  # The predicate under which a conditional input is read.
        self._predictor_columns: dict[str, str] = {}

    def build_query(self, from_clause: str) -> FlowQuery:
        """Build the query."""
        model, query, dialect = self._model, self._query, self._dialect
        if model.active_derivation:
            self._translate_derivation(model.active_derivation)
        inputs = list(map(self._load_feature, model.input_features))
        columns = {} if model.is_flow else self._translate_predictor(inputs)
        if flow := model.compiled_flow:
            columns |= self._translate_policy(flow, inputs)
        columns |= self._build_flag_columns(inputs)
        results = {}
        for name, role, _ in model.output_columns:
            if role is not ColumnRole.REASON:
                query.step_name = name
                results[name] = query.add_column(columns[name])
        sources = list(dict.fromkeys(map(self._get_source_column, self._fields)))
        key_sql = dialect.build_row_key(sources) if sources else "0"
        query.step_name = "key"
        key = query.add_column(key_sql, reads_table=True)
        with_clause, last_name = query.build_with_clause(
            from_clause, build_number_check(self._fields, dialect, "t"), [key, *results.values()]
        )
        return FlowQuery(
            with_clause,
            {name: f"r.{column}" for name, column in results.items()},
            f"LEFT JOIN {last_name} AS r ON r.{key} = {key_sql}",
        )

    def _get_source_column(self, feature: Feature) -> str:
        """Return the input table's column for `feature`."""
        return ".".join(map(self._dialect.quote_identifier, ("t", feature.name)))

    def _load_feature(self, feature: Feature) -> SqlValue:
        """Return the encoded value of `feature`, reading it from the input table unless it is derived."""
        if id(feature) not in self._values:
            query, column = self._query, self._get_source_column(feature)
            step_name, query.step_name = query.step_name, feature.name
            value = SqlValue(add_field_column(query, feature, column), feature.kind is FeatureKind.TEXT)
            if feature.kind is FeatureKind.DATE:
                value = value._replace(integer_bound=_MAX_DAY_NUMBER)
            if feature.kind in (FeatureKind.CATEGORY, FeatureKind.ORDERED) and not feature.domain:
                predicate = create_column_builder(feature, self._dialect, column).ambiguous_predicate
                flag = query.add_column(f"CASE WHEN {predicate} THEN 1 END", "ambiguous", reads_table=True)
                self._ambiguous_predicates[id(feature)] = f"{flag} = 1"
            self._fields.append(feature)
            self._values[id(feature)], query.step_name = value, step_name
        return self._values[id(feature)]

    def _load_value(self, instruction: Instruction) -> SqlValue:
        """Translate an INPUT or a PARAMETER instruction."""
        if instruction.opcode is Opcode.PARAMETER:
            return SqlValue(self._predictor_columns[instruction.argument])
        return self._load_feature(instruction.argument.feature)

    def _translate_derivation(self, derivation: Derivation) -> None:
        """Compute the items of `input_features` that are derived."""
        builder = ProgramBuilder()
        scope = DerivationScope(
            builder,
            {field.name: field for field in derivation.fields},
            lambda feature: builder.emit(Opcode.INPUT, argument=InputSlot(feature)),
        )
        compile_steps(scope, derivation.steps)
        registers = {}
        for feature in self._model.input_features:
            if feature.name in scope.values:
                register = emit_feature_encoding(builder, scope.values[feature.name], feature)
                assert register is not None
                registers[id(feature)] = register
        translator = ProgramTranslator(self._query, builder, self._load_value)
        names = {scalar.register: name for name, scalar in _iter_named_scalars("", Structure(scope.values))}
        translator.translate_registers(list(registers.values()), names)
        self._values |= {key: translator.values[register] for key, register in registers.items()}
        self._computed_ambiguous_predicates += translator.ambiguous_predicates

    def _translate_predictor(self, inputs: list[SqlValue]) -> dict[str, str]:
        """Build the result columns of the model's own predictor."""
        model, format_literal = self._model, self._dialect.format_literal
        rule_set = model.require_rule_set("SQL export")
        self._query.step_name = "model"
        self._predictor_columns = build_predictor_columns(self._query, model, [item.sql for item in inputs])
        columns = dict(self._predictor_columns)
        for column, items in (
            (PREDICTION_COLUMN, model.schema.labels),
            (RULE_COLUMN, rule_set.rule_ids.tolist()),
        ):
            if index := columns.get(column.name):
                columns[column.name] = build_lookup_expression(index, list(map(format_literal, items)))
        return columns

    def _translate_policy(self, flow: CompiledFlow, inputs: list[SqlValue]) -> dict[str, str]:
        """Build the decision columns and the outputs."""
        query, policy = self._query, flow.policy
        translator = ProgramTranslator(query, flow.context.builder, self._load_value, inputs)
        outputs = dict(_iter_named_scalars("", Structure(flow.root.outputs), rejects_lists=True))
        names = {flow.root.decision_index: "decision"} | {item.register: key for key, item in outputs.items()}
        for step in reversed(flow.context.step_values):
            names |= {
                scalar.register: name for name, scalar in _iter_named_scalars(step.step_name, step.value)
            }
        gates = self._model.gates_by_input
        hits = {gate: flow.step_hits[gate].register for indexes in gates.values() for gate in indexes}
        translator.translate_registers([flow.root.decision_index, *hits.values()], names)
        for index, indexes in gates.items():
            tests = [f"{translator.values[hits[gate]].sql} IS NOT NULL" for gate in sorted(indexes)]
            self._gates[index] = join_terms("OR", tests)
        common_outputs = Structure({name: flow.root.outputs[name] for name, _ in policy.outputs})
        translator.translate_registers(
            [item.register for _, item in _iter_named_scalars("", common_outputs)], names
        )
        query.step_name = "decision"
        columns = self._build_decision_columns(flow, translator, self._build_ambiguous_predicate(translator))
        translator.translate_registers([scalar.register for scalar in outputs.values()], names)
        for name, scalar in outputs.items():
            query.step_name = name
            columns[name] = self._build_output(translator, scalar.type, scalar.register)
        return columns

    def _build_ambiguous_predicate(self, translator: ProgramTranslator) -> str | None:
        """Build the predicate that a row has read a value that may be a respelled category."""
        predicates = dict(self._ambiguous_predicates)
        for index, gate in self._gates.items():
            key = id(self._model.input_features[index])
            if key in predicates:
                predicates[key] = f"({self._ambiguous_predicates[key]} AND {gate})"
        tests = [*predicates.values(), *self._computed_ambiguous_predicates, *translator.ambiguous_predicates]
        return join_terms("OR", list(dict.fromkeys(tests))) if tests else None

    def _build_decision_columns(
        self, flow: CompiledFlow, translator: ProgramTranslator, is_ambiguous: str | None
    ) -> dict[str, str]:
        """Build `decision` and `decided_by`. Refer an ambiguous approval, or fail if there is no decision."""
        query, register, decisions = self._query, flow.root.decision_index, list(flow.decisions)
        if not decisions:
            if is_ambiguous:
                flag = query.add_column(f"CASE WHEN {is_ambiguous} THEN 'true' END", "ambiguous")
                query.add_check(f"{flag} IS NOT NULL", "A category has an ambiguous spelling: ", flag)
            return {}
        index = translator.values[register].sql
        if is_ambiguous:
            non_approvals = list_non_approvals(flow.policy)
            approvals = [
                str(code) for code, item in enumerate(decisions) if item.decision not in non_approvals
            ]
            index = query.add_number_column(
                f"CASE WHEN {index} IN ({', '.join(approvals)}) AND {is_ambiguous} "
                f"THEN {len(decisions)} ELSE {index} END"
            )
            decisions.append(PolicyDecision(REFER, AMBIGUOUS_SOURCE, (), True, ()))
            translator.values[register] = SqlValue(index)  # The outputs of a clause are then null.
        return {
            name: build_lookup_expression(
                index, [self._dialect.quote_string(getattr(decision, name)) for decision in decisions]
            )
            for name in (DECISION_COLUMN.name, DECIDED_BY_COLUMN.name)
        }

    def _build_output(
        self, translator: ProgramTranslator, scalar_type: ScalarType, register: Register
    ) -> str:
        """Convert a register to the SQL type of its output."""
        value = translator.values[register]
        match scalar_type:
            case ScalarType.TEXT:
                return translator.build_text(value)
            case ScalarType.BOOLEAN:
                return f"({value.sql} = 1)"
            case ScalarType.DATE:
                return self._dialect.convert_to_date(value.sql)
        return value.sql

    def _build_flag_columns(self, inputs: list[SqlValue]) -> dict[str, str]:
        """Build `unseen` and `out_of_range` from the inputs that each row has read."""
        predicates: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for index, (feature, value) in enumerate(zip(self._model.input_features, inputs, strict=True)):
            builder = EncodedPredicateBuilder(FeatureAtoms(feature, ()), self._dialect, value.sql)
            gate = f" AND {self._gates[index]}" if index in self._gates else ""
            if feature.can_be_unseen:
                predicates[UNSEEN_COLUMN.name][feature.name].append(f"({builder.unseen_predicate}{gate})")
            if feature.can_be_out_of_range:
                test = f"({builder.out_of_range_predicate}{gate})"
                predicates[OUT_OF_RANGE_COLUMN.name][feature.name].append(test)
        return {name: build_name_list(tests, self._dialect) for name, tests in predicates.items()}


def _iter_named_scalars(name: str, value: Value, rejects_lists: bool = False) -> Iterator[tuple[str, Scalar]]:
    """Yield the scalars of `value` outside lists, by dotted name. A list is an error if `rejects_lists`."""
    if isinstance(value, Scalar):
        yield name, value
    elif isinstance(value, Structure):
        for member_name, member in value.members.items():
            yield from _iter_named_scalars(
                f"{name}.{member_name}" if name else member_name, member, rejects_lists
            )
    elif rejects_lists:
        raise ModelError(f"SQL cannot return the output {name!r}, which is a list.")
