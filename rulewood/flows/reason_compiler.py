"""Compilation of a flow's reasons: those of the knock-out rules that hold, and of the models that decided."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple, TypeAlias

from rulewood.core.output_columns import MAX_REASONS
from rulewood.core.result import PolicyDecision, Reason
from rulewood.expressions.builder import ProgramBuilder
from rulewood.expressions.instructions import Opcode, Register
from rulewood.flows.attribution import SourceAttribution
from rulewood.flows.context import FlowContext, RankedReasons
from rulewood.flows.decision_compiler import DecisionCompiler
from rulewood.policy.decisions import POLICY_REASON, POLICY_RULE_PHRASE
from rulewood.policy.definition import PolicyClause, ReasonText
from rulewood.policy.fallback import FALLBACK_TRIGGERS, MISSING_VALUE
from rulewood.rules.analysis.regions import iter_set_bits
from rulewood.rules.conditions import CategorySet, Interval

_MODEL_TEST_WEIGHT = 0.99

_GuardedTest: TypeAlias = tuple[Register, str, Mapping[int, Register]]
"""The register that is true where a test is a reason, the tested name, and `ReasonCandidate.causes`."""


class ReasonCandidate(NamedTuple):
    """Where `guard` is true: the reasons of the sources in `causes`, or `reason` if they give none."""

    guard: Register
    causes: Mapping[int, Register]
    """By index in `FlowContext.sources`, a register that is true where that source is to be explained."""
    reason: Register
    """An index into `FlowContext.reasons`, or null."""
    is_primary: bool = False
    """Whether its first reason stands for a whole rule, and so is kept if there are too many reasons."""


def create_source_candidate(builder: ProgramBuilder, guard: Register, source_mask: int) -> ReasonCandidate:
    """Create the candidate that explains every source in `source_mask` where `guard` is true."""
    return ReasonCandidate(guard, dict.fromkeys(iter_set_bits(source_mask), guard), builder.null)


def emit_ranked_reasons(
    context: FlowContext, candidates: Sequence[ReasonCandidate], default_reason: Register
) -> RankedReasons:
    """Emit up to `MAX_REASONS` distinct reasons of `candidates` in order, or else `default_reason`."""
    builder = context.builder
    source_guards = [
        {index: builder.emit(Opcode.AND, candidate.guard, cause) for index, cause in candidate.causes.items()}
        for candidate in candidates
    ]
    guards_by_source = defaultdict(list)
    for source_index, guard in (item for guards in source_guards for item in guards.items()):
        guards_by_source[source_index].append(guard)
    source_reasons = {
        source_index: context.sources[source_index].explain(builder.emit_reduction(Opcode.OR, guards))
        for source_index, guards in guards_by_source.items()
    }
    entries, zero = list[tuple[Register, Register, bool]](), builder.emit_constant(0)
    for (guard, _, reason, is_primary), guards in zip(candidates, source_guards, strict=True):
        first_reasons = []
        for source_index, source_guard in guards.items():
            for rank, (index, contribution) in enumerate(source_reasons[source_index]):
                entries.append(
                    (builder.emit_mask(source_guard, index), contribution, is_primary and not rank)
                )
                first_reasons += [] if rank else [entries[-1][0]]
        if reason != builder.null:
            if first_reasons:
                reason = builder.emit_mask(builder.emit_is_null(builder.emit_coalesce(first_reasons)), reason)
            entries.append((builder.emit_mask(guard, reason), zero, is_primary))
    indexes, contributions = [entry[0] for entry in entries], [entry[1] for entry in entries]
    ranking = [
        (builder.emit_pick(position, indexes), builder.emit_pick(position, contributions))
        for position in _emit_selected_positions(builder, indexes, [entry[2] for entry in entries])
    ]
    first_index, first_contribution = ranking[0]
    ranking[0] = (
        builder.emit_coalesce([first_index, default_reason]),
        builder.emit_coalesce([first_contribution, zero]),
    )
    return ranking


def _emit_selected_positions(
    builder: ProgramBuilder, indexes: Sequence[Register], are_primary: Sequence[bool]
) -> list[Register]:
    """Select `MAX_REASONS` distinct `indexes`, primary ones first, and emit their positions in order."""
    order = sorted(range(len(indexes)), key=lambda position: not are_primary[position])
    first = builder.emit(Opcode.FIND_DISTINCT, *map(indexes.__getitem__, order), result_count=MAX_REASONS)
    positions = list(range(first, first + MAX_REASONS))
    if order == sorted(order):
        return positions
    past_end = builder.emit_constant(len(order))  # It sorts last, and picks null.
    positions = [builder.emit_coalesce([builder.emit_lookup(item, order), past_end]) for item in positions]
    for low, high in combinations(range(MAX_REASONS), 2):  # A sorting network.
        pair = positions[low], positions[high]
        positions[low], positions[high] = builder.emit(Opcode.MIN, *pair), builder.emit(Opcode.MAX, *pair)
    return positions


class DecisionReasonCompiler:
    """Emits the reasons for the decisions of one policy, in the rows where `decision_index` is not null."""

    def __init__(self, context: FlowContext, decider: DecisionCompiler, decision_index: Register) -> None:
        self._context, self._decider, self._decision_index = context, decider, decision_index
        self._builder, self._policy = context.builder, decider.policy
        conditions = [condition for rule in self._policy.rules for condition in rule.conditions]
        self._causes = SourceAttribution(context, decider, conditions).causes
        self._field_names = context.input_names | {field.name for field in self._policy.fields}

    def emit_reasons(self, approval_source_mask: int) -> RankedReasons:
        """Emit the reasons for adverse decisions, and for others those of `approval_source_mask`."""
        builder, decisions = self._builder, self._decider.decisions
        fallback_reasons = [
            self._context.add_reason(self._build_fallback_reason(decision))
            if decision.fallback_trigger and decision.is_adverse
            else float("nan")
            for decision in decisions
        ]
        is_adverse = self._emit_decision_test(lambda _, decision: decision.is_adverse)
        candidates = [
            ReasonCandidate(
                is_adverse, {}, builder.emit_lookup(self._decision_index, fallback_reasons), True
            ),
            *self._iter_knock_out_candidates(),
            *self._iter_residual_candidates(),
            create_source_candidate(builder, builder.emit(Opcode.NOT, is_adverse), approval_source_mask),
        ]
        default_reason = builder.emit_mask(is_adverse, self._emit_reason(POLICY_REASON))
        return emit_ranked_reasons(self._context, candidates, default_reason)

    def _emit_decision_test(self, test: Callable[[int, PolicyDecision], bool]) -> Register:
        """Emit whether the decision, and its index, satisfy `test`."""
        results = [test(index, decision) for index, decision in enumerate(self._decider.decisions)]
        return self._builder.emit_lookup(self._decision_index, results)

    def _emit_reason(self, reason: Reason) -> Register:
        """Emit the index of `reason`."""
        return self._builder.emit_constant(self._context.add_reason(reason))

    def _iter_knock_out_candidates(self) -> Iterator[ReasonCandidate]:
        """Yield the reasons of each adverse rule that holds, where an adverse rule decided.

        A rule without its own REASON counts only toward its own decision.
        """
        builder, policy = self._builder, self._policy
        rules = [rule for rule in policy.rules if rule.conditions and rule.decision not in policy.approvals]
        first_match = self._decider.emit_matches([rule.conditions for rule in rules], are_separate=True)
        applies_by_decision = {
            name: self._emit_decision_test(
                lambda index, decision, name=name: (  # type: ignore[misc]
                    index < len(policy.rules) and decision.is_adverse and name in (None, decision.decision)
                )
            )
            for name in dict.fromkeys(None if rule.reason else rule.decision for rule in rules)
        }
        for match, rule in enumerate(rules, start=first_match):
            applies = applies_by_decision[None if rule.reason else rule.decision]
            guard = builder.emit(Opcode.AND, applies, builder.emit_is_present(match))
            tests = [(guard, item.feature, self._causes.get(item, {})) for item in rule.conditions]
            yield from self._iter_clause_candidates(rule, guard, tests)

    def _iter_residual_candidates(self) -> Iterator[ReasonCandidate]:
        """Yield the reasons of each adverse band and ELSE. ELSE names the tests that barred approval."""
        builder, policy, decider = self._builder, self._policy, self._decider
        else_index = next((index for index, rule in enumerate(policy.rules) if not rule.conditions), None)
        for index, clause in enumerate(decider.clauses):
            if clause.decision in policy.approvals or (index != else_index and index < len(policy.rules)):
                continue
            guard = builder.emit(Opcode.EQUAL, self._decision_index, builder.emit_constant(index))
            if index == else_index:
                rules = [rule for rule in policy.rules[:index] if rule.decision in policy.approvals]
                yield from self._iter_clause_candidates(clause, guard, self._list_failed_tests(rules, guard))
            else:
                yield from self._iter_clause_candidates(clause, guard, [])
                yield create_source_candidate(builder, guard, decider.implicit_model.source_mask)

    def _list_failed_tests(self, rules: Sequence[PolicyClause], guard: Register) -> list[_GuardedTest]:
        """List the failed tests of those `rules` that fail the fewest, where `guard` is true.

        So a rule for another segment gives no reason. A test that a model decides counts as a little less,
        which prefers the model's reasons to those of an override.
        """
        if not rules:
            return []
        builder, emit, null = self._builder, self._builder.emit, self._builder.null
        conditions = list(dict.fromkeys(condition for rule in rules for condition in rule.conditions))
        first_match = self._decider.emit_matches([[item] for item in conditions], are_separate=True)
        failures = {item: builder.emit_is_null(match) for match, item in enumerate(conditions, first_match)}
        weights = dict(failures)
        for condition in filter(self._causes.get, conditions):
            has_cause = builder.emit_reduction(Opcode.OR, self._causes[condition].values())
            weight = builder.emit_lookup(has_cause, [1, _MODEL_TEST_WEIGHT])
            weights[condition] = emit(Opcode.MULTIPLY, failures[condition], weight)
        distances = [
            builder.emit_reduction(Opcode.ADD, map(weights.__getitem__, rule.conditions)) for rule in rules
        ]
        min_distance = builder.emit_mask(guard, builder.emit_reduction(Opcode.MIN, distances))
        guards: dict[str, Register] = {}
        causes: defaultdict[str, dict[int, Register]] = defaultdict(dict)
        for rule, distance in zip(rules, distances, strict=True):
            for condition in rule.conditions:
                name = condition.feature
                is_cited = emit(Opcode.AND, emit(Opcode.EQUAL, distance, min_distance), failures[condition])
                guards[name] = emit(Opcode.OR, guards.get(name, null), is_cited)
                for source_index, cause in self._causes.get(condition, {}).items():
                    previous = causes[name].get(source_index, null)
                    causes[name][source_index] = emit(Opcode.OR, previous, emit(Opcode.AND, is_cited, cause))
        return [(test_guard, name, causes[name]) for name, test_guard in guards.items()]

    def _iter_clause_candidates(
        self, clause: PolicyClause, guard: Register, tests: Sequence[_GuardedTest]
    ) -> Iterator[ReasonCandidate]:
        """Yield the REASON of `clause`, then those of the models that it tests, then its other values."""
        if clause.reason:
            reason = _build_reason(clause.reason, tests[0][1] if tests else "")
            yield ReasonCandidate(guard, {}, self._emit_reason(reason), True)
        for position, (test_guard, name, causes) in enumerate(sorted(tests, key=lambda test: not test[2])):
            value_reason = self._builder.null if clause.reason else self._emit_value_reason(name)
            # ELSE has one rule to explain, but each failed test is a separate cause of its decision.
            is_primary = not (clause.reason or (position and clause.conditions))
            yield ReasonCandidate(test_guard, causes, value_reason, is_primary)

    def _emit_value_reason(self, name: str) -> Register:
        """Emit the reason that names a tested value, by the policy's REASON statements."""
        builder, policy = self._builder, self._policy
        feature = policy.rule_features[name]
        cases = [
            (
                replace(condition, values=tuple(sorted({*condition.values} & {*feature.categories})))
                if isinstance(condition, CategorySet)
                else condition,
                self._context.add_reason(_build_reason(text, name)),
            )
            for condition, text in policy.conditional_reason_texts
            if condition.feature == name and isinstance(condition, Interval) == feature.is_numeric
        ]
        general_text = policy.reason_texts.get(name, ReasonText(f"{name} {POLICY_RULE_PHRASE}"))
        general_reason = builder.emit(
            Opcode.SELECT,
            builder.emit_is_null(self._decider.tested_registers[name]),
            self._emit_reason(self._build_trigger_reason(name, MISSING_VALUE.name)),
            self._emit_reason(_build_reason(general_text, name)),
        )
        if not cases:
            return general_reason
        match = self._decider.emit_matches([[condition] for condition, _ in cases])
        return builder.emit_coalesce(
            [builder.emit_lookup(match, [index for _, index in cases]), general_reason]
        )

    def _build_fallback_reason(self, decision: PolicyDecision) -> Reason:
        """Build the reason for a fallback decision."""
        return self._build_trigger_reason(decision.field_names[0], str(decision.fallback_trigger))

    def _build_trigger_reason(self, name: str, trigger_name: str) -> Reason:
        """Build the reason that the value `name` is missing, unseen or out of range."""
        policy, phrase = self._policy, FALLBACK_TRIGGERS[trigger_name].reason_text
        if trigger_name == MISSING_VALUE.name and name not in self._field_names:
            phrase = "could not be determined"
        code = f"{name}:{trigger_name.replace(' ', '_')}" if name in policy.reason_texts else name
        return Reason(code, f"{name} {phrase}", name, 0.0)


def _build_reason(text: ReasonText, name: str) -> Reason:
    """Build the reason with `text` for the value `name`, which is also its default code."""
    return Reason(text.code or name or POLICY_REASON.code, text.text, name, 0.0)
