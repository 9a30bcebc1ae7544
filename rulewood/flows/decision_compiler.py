"""Compilation of a policy's rules, bands and fallback to the index of each row's decision."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from rulewood.core.result import PolicyDecision
from rulewood.core.schema import Feature
from rulewood.errors import ModelError
from rulewood.expressions.compiler import compile_literal
from rulewood.expressions.instructions import MatchTable, Opcode, RangeCheck, RangeChecks, Register
from rulewood.expressions.syntax import Expression, NodeKind
from rulewood.expressions.typed_values import Scalar, Value, emit_is_null, is_null_type, merge_values
from rulewood.flows.context import FlowContext
from rulewood.flows.conversions import emit_tested_value
from rulewood.flows.scope import FlowScope
from rulewood.policy.decisions import build_band_field, list_policy_decisions
from rulewood.policy.definition import Policy, PolicyClause
from rulewood.policy.fallback import (
    MISSING_VALUE,
    FallbackCheck,
    create_fallback_decision,
    list_fallback_checks,
)
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.utils.array_types import BoolArray


class ImplicitModel(NamedTuple):
    """The predictor to which a policy belongs. A standalone flow's has no inputs and no columns."""

    inputs: Sequence[Feature]
    labels: tuple[str, ...]
    columns: dict[str, Register]
    """The result columns. The prediction is a class index."""
    source_mask: int


def emit_input_checks(
    context: FlowContext,
    scope: FlowScope | None,
    checks: Sequence[FallbackCheck],
    selector: Register,
    exemptions: BoolArray,
) -> Register:
    """Emit the index in `context.doubts` of the first of `checks` that matches, or null.

    The checks read their inputs from `scope`, or directly from the input block if it is None.
    """
    if not checks:
        return context.builder.null
    range_checks = [
        RangeCheck(
            position if scope else check.input_index,
            context.add_doubt(check.feature.name, check.trigger.name),
            any(condition.matches_missing for condition in check.conditions),
            *check.trigger.get_allowed_range(check.feature),
            check.feature.special_codes,
        )
        for position, check in enumerate(checks, start=1)
    ]
    operands = [scope.load_input(check.feature) for check in checks] if scope else []
    argument = RangeChecks(range_checks, exemptions, scope is None)
    return context.builder.emit(Opcode.FIND_VIOLATION, selector, *operands, argument=argument)


class DecisionCompiler:
    """Emits the instructions that decide each row.

    Attributes:
        tested_registers: The register of each of `policy.rule_features` that a rule tests.
        decisions: Every possible decision.
        decision_index: An index into `decisions`.
        doubt: An index into `context.doubts` where the fallback decided, and otherwise null.
    """

    def __init__(
        self,
        context: FlowContext,
        scope: FlowScope,
        policy: Policy,
        implicit_model: ImplicitModel,
        source_indexes: Sequence[int],
        forwarded_fields: set[str],
        reads_input_block: bool,
    ) -> None:
        """Compile `policy`, whose steps are already in `scope`.

        Args:
            context: The program being built.
            scope: The policy's values.
            policy: A policy that has rules or bands.
            implicit_model: The policy's predictor.
            source_indexes: The indexes in `context.sources` of the results of the policy's MODEL steps.
            forwarded_fields: The names of the fields that those models read.
            reads_input_block: Whether the input block starts with the predictor's inputs and the fields.
        """
        self._context, self._scope, self.policy, self.implicit_model = context, scope, policy, implicit_model
        self._builder = builder = context.builder
        self.clauses = (*policy.rules, *policy.bands)
        self.tested_registers = {
            name: self._emit_tested_value(policy.rule_features[name])
            for name in dict.fromkeys(
                condition.feature for rule in policy.rules for condition in rule.conditions
            )
        }
        self._clause_outputs = list(map(self._compile_clause_outputs, self.clauses))
        self._rule_index = self.emit_matches([rule.conditions for rule in policy.rules])
        self._clause_index = builder.emit_coalesce([self._rule_index, self._emit_band_index()])
        self._forwarded_fields, doubts = forwarded_fields, []
        if policy.fallback_decision is not None:
            doubts.append(self._emit_input_doubt(reads_input_block))
            if policy.is_computed:
                doubts += map(self._emit_source_doubt, source_indexes)
                doubts += self._emit_null_test_doubt(), self._emit_null_output_doubt()
        self.doubt = builder.emit_coalesce(doubts)
        self.decisions = list_policy_decisions(
            policy, (*implicit_model.inputs, *policy.fields), implicit_model.labels
        )
        self.decision_index = builder.emit_coalesce([self._emit_fallback_index(), self._clause_index])

    def emit_matches(self, rules: Sequence[Sequence[Condition]], are_separate: bool = False) -> Register:
        """Emit the index of the first of `rules` that holds, or one register per rule if `are_separate`."""
        if not rules:
            return self._builder.null
        names = dict.fromkeys(condition.feature for conditions in rules for condition in conditions)
        groups = [[index] for index in range(len(rules))] if are_separate else [list(range(len(rules)))]
        argument = MatchTable([self.policy.rule_features[name] for name in names], rules, groups)
        operands = map(self.tested_registers.__getitem__, names)
        return self._builder.emit(Opcode.MATCH, *operands, argument=argument, result_count=len(groups))

    def compile_output(self, name: str, clause_index: Register) -> Value:
        """Return the output `name` of the clause at `clause_index`, or null if it does not set it."""
        builder, null = self._builder, compile_literal(self._builder, None)
        expressions = [dict(clause.computed_outputs).get(name) for clause in self.clauses]
        default_node = next(filter(None, expressions), Expression(NodeKind.LITERAL))
        values = [outputs.get(name, null) for outputs in self._clause_outputs]
        nodes = [expression or default_node for expression in expressions]
        return merge_values(
            builder, values, nodes, lambda registers: builder.emit_pick(clause_index, registers)
        )

    def get_rule_mask(self, conditions: Sequence[Condition]) -> int:
        """Return the dependency mask of the values that `conditions` test."""
        return self._builder.get_dependency_mask(
            self.tested_registers[condition.feature] for condition in conditions
        )

    def _compile_clause_outputs(self, clause: PolicyClause) -> dict[str, Value]:
        """Compile the constant and computed outputs of `clause`."""
        outputs: dict[str, Value] = {
            name: compile_literal(self._builder, value) for name, value in clause.outputs
        }
        return outputs | {
            name: self._scope.compiler.compile_expression(node) for name, node in clause.computed_outputs
        }

    def _emit_tested_value(self, feature: Feature) -> Register:
        """Return the register that conditions on `feature` read."""
        name, scope = feature.name, self._scope
        if scope.fields.get(name) is feature:
            return scope.load_input(feature)
        value = scope.load_field(name) if name in scope.fields else scope.find_computed_value(name)
        if not isinstance(value, Scalar):
            raise ModelError(f"A rule tests {name!r}, which is not a value of its policy.")
        return emit_tested_value(self._builder, value, feature)

    def _emit_band_index(self) -> Register:
        """Emit the index in `clauses` of the band that holds, or null if there are no bands."""
        builder, bands = self._builder, self.policy.bands
        if not bands:
            return builder.null
        feature = build_band_field(self.policy, self.implicit_model.labels)
        # Empty entries for the rules make the matcher return indexes into `clauses`.
        rules = [*[()] * len(self.policy.rules), *(band.conditions for band in bands)]
        argument = MatchTable([feature], rules, [range(len(self.policy.rules), len(rules))])
        return builder.emit(Opcode.MATCH, self.implicit_model.columns[feature.name], argument=argument)

    def _is_conclusive(self, rule: PolicyClause, untrusted_mask: int) -> bool:
        """Return whether `rule` tests values, and none depends on a source in `untrusted_mask`."""
        return bool(rule.conditions) and not self.get_rule_mask(rule.conditions) & untrusted_mask

    def list_input_checks(self) -> tuple[list[FallbackCheck], BoolArray]:
        """List the checks of the predictor's inputs and the policy's fields, and each rule's exemptions.

        A null in a field that only steps read, or in any field of a standalone flow, propagates instead.
        """
        policy, model = self.policy, self.implicit_model
        propagated_names = (self._scope.read_fields | self._forwarded_fields) - self.tested_registers.keys()
        checks = [
            check
            for check in list_fallback_checks(policy, (*model.inputs, *policy.fields))
            if check.trigger is not MISSING_VALUE
            or check.input_index < len(model.inputs)
            or (model.columns and check.feature.name not in propagated_names)
        ]
        exemptions = np.array([check.rule_exemptions for check in checks], np.bool_)
        exemptions = exemptions.reshape(len(checks), len(policy.rules)).T
        if policy.is_computed:
            exemptions[[not self._is_conclusive(rule, model.source_mask) for rule in policy.rules]] = False
        return checks, exemptions

    def list_knock_outs(self, untrusted_mask: int) -> list[bool]:
        """List whether each rule gives a known non-approval, and does not depend on `untrusted_mask`."""
        return [
            self.policy.is_known_non_approval(rule) and self._is_conclusive(rule, untrusted_mask)
            for rule in self.policy.rules
        ]

    def _emit_input_doubt(self, reads_input_block: bool) -> Register:
        """Emit the doubt of the first of `list_input_checks` that matches."""
        checks, exemptions = self.list_input_checks()
        scope = None if reads_input_block else self._scope
        return emit_input_checks(self._context, scope, checks, self._rule_index, exemptions)

    def _mask_knocked_out_rows(self, doubt: Register, untrusted_mask: int) -> Register:
        """Clear `doubt` where a rule that does not depend on `untrusted_mask` gives a known non-approval."""
        builder = self._builder
        applies = [not is_knock_out for is_knock_out in self.list_knock_outs(untrusted_mask)]
        return builder.emit_mask(builder.emit_lookup(self._clause_index, applies, True), doubt)

    def _emit_source_doubt(self, source_index: int) -> Register:
        """Emit the doubt of a model that ran."""
        return self._mask_knocked_out_rows(self._context.sources[source_index].doubt, 1 << source_index)

    def _emit_null_test_doubt(self) -> Register:
        """Find a null that makes the deciding rule, or an earlier one, neither true nor false.

        Such a rule is the first that holds if every null passes the conditions that do not test for null.
        """
        rules, builder = self.policy.rules, self._builder
        lenient_rules = [
            [item if is_null_test(item) else replace(item, matches_missing=True) for item in rule.conditions]
            for rule in rules
        ]
        sensitive_names = [
            {condition.feature for condition in rule.conditions if not is_null_test(condition)}
            for rule in rules
        ]
        selector = builder.emit_coalesce(
            [self.emit_matches(lenient_rules), builder.emit_constant(len(rules))]
        )
        doubt = self._emit_null_checks(self.tested_registers, selector, [*sensitive_names, set()])
        return self._mask_knocked_out_rows(doubt, 0)

    def _emit_null_output_doubt(self) -> Register:
        """Find a computed output of an approval that is null, unless it is the literal `null`."""
        builder = self._builder
        required_names = [
            {name for name, _ in clause.computed_outputs if not is_null_type(outputs[name])}
            if clause.decision in self.policy.approvals
            else set()
            for clause, outputs in zip(self.clauses, self._clause_outputs, strict=True)
        ]
        registers = {}
        for name in filter(set().union(*required_names).__contains__, self.policy.clause_output_names):
            is_null = emit_is_null(builder, self.compile_output(name, self._clause_index))
            registers[name] = builder.emit(Opcode.SELECT, is_null, builder.null, is_null)
        return self._emit_null_checks(registers, self._clause_index, required_names)

    def _emit_null_checks(
        self, registers: dict[str, Register], selector: Register, checked_names: Sequence[set[str]]
    ) -> Register:
        """Emit the doubt for the first null in `registers` whose name is in `checked_names[selector]`."""
        builder, positions = self._builder, {name: position for position, name in enumerate(registers)}
        zero, doubts = builder.emit_constant(0), []
        # Each iteration checks one name of the selected rule, so the size is linear in the number of rules.
        for names in zip_longest(*(sorted(names, key=positions.__getitem__) for names in checked_names)):
            value = builder.emit_pick(selector, [zero if name is None else registers[name] for name in names])
            indexes = [
                np.nan if name is None else self._context.add_doubt(name, MISSING_VALUE.name)
                for name in names
            ]
            doubts.append(
                builder.emit_mask(builder.emit_is_null(value), builder.emit_lookup(selector, indexes))
            )
        return builder.emit_coalesce(doubts)

    def _emit_fallback_index(self) -> Register:
        """Convert `doubt` to an index into `decisions`, appending the decisions that are not there."""
        if self.doubt == self._builder.null:
            return self.doubt
        indexes: dict[PolicyDecision, int] = {}
        for index, decision in enumerate(self.decisions):
            indexes.setdefault(decision, index)
        items = []
        for name, trigger_name in self._context.doubts:
            if (decision := create_fallback_decision(self.policy, name, trigger_name)) not in indexes:
                indexes[decision] = len(self.decisions)
                self.decisions.append(decision)
            items.append(indexes[decision])
        return self._builder.emit_lookup(self.doubt, items)


def is_null_test(condition: Condition) -> bool:
    """Return whether `condition` matches null, or is `is not missing`."""
    name = condition.feature
    return condition.matches_missing or condition in (Interval(name), CategorySet(name, (), negated=True))
