"""A flow's decision tables and rules in one form, and their regions over the values that they test."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rulewood.audit.decision_list import Conjunction, canonicalize_condition, merge_features
from rulewood.audit.flows.dependencies import DependencyGraph
from rulewood.audit.flows.probe import FlowProbe
from rulewood.audit.flows.value_domains import Domain, compute_domains
from rulewood.core.dates import format_day_number
from rulewood.core.schema import Feature, FeatureKind
from rulewood.expressions.instructions import Instruction, Opcode, Register
from rulewood.expressions.syntax import NodeKind
from rulewood.expressions.typed_values import Scalar, ScalarType
from rulewood.flows.scope import iter_step_expressions
from rulewood.flows.table_binding import format_value_name
from rulewood.model import Model
from rulewood.policy.steps import TableStep
from rulewood.rules.analysis.regions import InputSpace
from rulewood.rules.atoms import MISSING_BIT, RegionMasks
from rulewood.rules.conditions import CategorySet, Condition, intersect_conditions
from rulewood.rules.language.formatting import format_condition, quote_name


class TestedValue(NamedTuple):
    """A value that conditions test, and its row in the result of `probe`."""

    feature: Feature
    probe: FlowProbe
    row: int
    domain: Domain
    nodes: frozenset[str]
    """The nodes of the `DependencyGraph` that it depends on."""
    is_date: bool = False


@dataclass(frozen=True)
class ConditionGroup:
    """A decision table, or the rules of a policy."""

    table: TableStep | None
    values: Mapping[str, TestedValue]
    boxes: Sequence[Conjunction]
    """In order of precedence."""
    box_rows: Sequence[int]
    """The index of each box's table row or rule."""

    @property
    def title(self) -> str:
        return f"table {self.table.name}" if self.table else "the rules"


def list_condition_groups(model: Model) -> list[ConditionGroup]:
    """List the tables of the policy of `model`, and then its rules. Those of its MODEL steps are omitted."""
    if not (flow := model.compiled_flow):
        return []
    matches = {
        id(instruction.argument.rules): instruction
        for instruction in flow.context.builder.instructions
        if instruction.opcode is Opcode.MATCH
    }
    complements = _find_complements(flow.context.builder.instructions)
    own_steps = set(map(id, flow.policy.steps))
    tables = [table for table in flow.context.tables if id(table.step) in own_steps]
    rule_registers = flow.root.decider.tested_registers if flow.root.decider else {}
    table_registers = [register for table in tables for register in matches[id(table.boxes)].operands]
    probe = FlowProbe(model, [*table_registers, *rule_registers.values()])
    domains, graph, scope = compute_domains(model), DependencyGraph(model), flow.root.scope

    def create_group(
        table: TableStep | None,
        columns: Iterable[tuple[Feature, Register]],
        boxes: Sequence[Conjunction],
        box_rows: Sequence[int],
    ) -> ConditionGroup:
        """Create a group in which the numbers that share a register are one value, as are opposite cells."""
        values, names, names_by_register = {}, {}, dict[Register, str]()
        expressions = {format_value_name(item): item for item in table.inputs} if table else {}
        negated_names, names_by_cell = set[str](), dict[Register, str]()
        for feature, register in columns:
            name = feature.name
            if table and name not in expressions:
                if (opposite_name := names_by_cell.get(complements.get(register, -1))) is not None:
                    names[name] = opposite_name
                    negated_names.add(name)
                    continue
                names_by_cell[register] = name
            names[name] = names_by_register.setdefault(register, name) if feature.is_numeric else name
            if names[name] != name:
                continue
            if table is None:
                nodes = graph.resolve_names([name])
            elif name in expressions:
                nodes = graph.resolve_expressions([expressions[name]])
            else:  # A cell that does not compare with constants.
                test_kinds = NodeKind.TESTS, NodeKind.NEGATED_TESTS
                cells = (item for item in iter_step_expressions(table) if item.kind in test_kinds)
                nodes = graph.resolve_expressions([*table.inputs, *cells])
            value = scope.find_computed_value(name)
            is_date = (isinstance(value, Scalar) and value.type is ScalarType.DATE) or (
                name in scope.fields and scope.fields[name].kind is FeatureKind.DATE
            )
            closure = frozenset(graph.compute_closure(nodes))
            row = probe.register_rows[register]
            values[name] = TestedValue(feature, probe, row, domains[register], closure, is_date)
        return ConditionGroup(
            table, values, [_rename_features(box, names, negated_names) for box in boxes], box_rows
        )

    groups = []
    for table in tables:
        match = matches[id(table.boxes)]
        order = match.argument.groups[0] if table.step.hit_policy.is_single_hit else range(len(table.boxes))
        boxes, rows = [table.boxes[index] for index in order], [table.box_rows[index] for index in order]
        groups.append(create_group(table.step, zip(table.features, match.operands, strict=True), boxes, rows))
    if rules := flow.policy.rules:
        columns = [(flow.policy.rule_features[name], register) for name, register in rule_registers.items()]
        groups.append(create_group(None, columns, [rule.conditions for rule in rules], range(len(rules))))
    return groups


def _find_complements(instructions: Iterable[Instruction]) -> dict[Register, Register]:
    """Map the register of `a < b` to that of `b <= a`, and the reverse. The two are null in the same rows."""
    opposites = {Opcode.LESS: Opcode.LESS_EQUAL, Opcode.LESS_EQUAL: Opcode.LESS}
    registers = {
        (item.opcode, item.operands): item.result for item in instructions if item.opcode in opposites
    }
    return {
        register: registers[key]
        for (opcode, operands), register in registers.items()
        if (key := (opposites[opcode], operands[::-1])) in registers
    }


def _rename_features(
    conditions: Conjunction, names: Mapping[str, str], negated_names: set[str]
) -> Conjunction:
    """Rename the feature of each condition by `names`, and intersect those that then share one.

    A condition that one of `negated_names` is true becomes one that its new feature is false.
    """
    merged: dict[str, Condition] = {}
    for condition in conditions:
        renamed = replace(condition, feature=(name := names[condition.feature]))
        if condition.feature in negated_names:
            renamed = CategorySet(name, ("false",))
        merged[name] = intersect_conditions(merged[name], renamed) if name in merged else renamed
    return tuple(merged.values())


class GroupSpace(InputSpace):
    """The joint space of the values that `groups` test. `boxes` has the boxes of each group in turn.

    Attributes:
        values: The occurrences of each tested value, by name.
        domain: A region that contains every combination of values that a record can produce.
    """

    def __init__(self, groups: Sequence[ConditionGroup]) -> None:
        """Raise ModelError if two of `groups` encode a value differently."""
        self.values: dict[str, list[TestedValue]] = {}
        for name, value in (item for group in groups for item in group.values.items()):
            self.values.setdefault(name, []).append(value)
        features = merge_features(value.feature for group in groups for value in group.values.values())
        conjunctions = [
            [canonicalize_condition(condition, features[condition.feature]) for condition in box]
            for group in groups
            for box in group.boxes
        ]
        super().__init__(list(features.values()), conjunctions)
        self.domain: RegionMasks = {index: self._compute_domain_mask(index) for index in self.full_region}

    def _compute_domain_mask(self, index: int) -> int:
        """Return the atoms of the value at `index` that can occur."""
        atoms, mask = self.atoms[index], self.full_region[index]
        for value in self.values[atoms.feature.name]:
            if atoms.feature.is_numeric:
                ranges = zip([-math.inf, *atoms.cuts], [*atoms.cuts, math.inf], strict=True)
                are_possible = [value.domain.select_value(*bounds) is not None for bounds in ranges]
            else:
                known = set(value.feature.categories) if value.feature.refuse_unseen else None
                are_possible = [known is None or item in known for item in (*atoms.feature.categories, None)]
            mask &= value.domain.is_nullable + sum(flag << bit for bit, flag in enumerate(are_possible, 1))
        return mask

    def exclude_nulls(self, indexes: Iterable[int]) -> RegionMasks | None:
        """Return the part of `domain` where no value at `indexes` is null, or None if it is empty."""
        return self.intersect_regions(self.domain, dict.fromkeys(indexes, ~MISSING_BIT))

    def iter_conjunctions(self, region: RegionMasks) -> Iterator[Conjunction]:
        """Yield disjoint conjunctions that equal `region` within `domain`, without its impossible gaps."""
        widened = {}
        for index, mask in region.items():
            value_mask, possible = mask & ~MISSING_BIT, self.domain[index] & ~MISSING_BIT
            if value_mask == possible and possible:
                mask |= self.full_region[index] & ~MISSING_BIT
            elif value_mask and self.features[index].is_numeric:
                mask |= (1 << value_mask.bit_length()) - (value_mask & -value_mask) & ~possible
            widened[index] = mask
        yield from self.to_conjunctions(widened)

    def format_conjunction(self, conditions: Conjunction) -> str:
        """Format `conditions`, with dates as YYYY-MM-DD. Tests that a value is not null are omitted."""
        features, terms = {feature.name: feature for feature in self.features}, []
        for condition in conditions:
            name = condition.feature
            text = format_condition(condition, features[name])
            parts = text.split(quote_name(name), 1)
            if self.values[name][0].is_date:
                parts = [re.sub(r"-?[\d.]+", lambda day: format_day_number(float(day[0])), p) for p in parts]
            if not text.endswith(" is not missing"):
                terms.append(name.join(parts))
        return " AND ".join(terms) or "always"
