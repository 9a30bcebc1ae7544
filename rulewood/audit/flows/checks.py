"""The checks of a flow's own tables, rules and values.

Regions treat the tested values as independent, so an empty region proves that no record is in it. A region
that is not empty is a finding only with a witness, and is otherwise undecided.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import TypeAlias

from rulewood.audit.diff_regions import merge_regions
from rulewood.audit.findings import MAX_FINDINGS, CheckResult, CheckStatus, Finding
from rulewood.audit.flows.condition_groups import ConditionGroup, GroupSpace, list_condition_groups
from rulewood.audit.flows.dependencies import PREDICTOR_NODE, DependencyGraph
from rulewood.audit.flows.probe import FlowProbe, Record
from rulewood.audit.flows.witnesses import WitnessFinder
from rulewood.model import Model
from rulewood.policy.definition import ModelStep
from rulewood.policy.steps import TableHitPolicy, TableStep, ValueStep
from rulewood.rules.analysis.region_search import (
    BudgetExceededError,
    FirstMatchPartition,
    IntersectionIndex,
    SearchBudget,
)
from rulewood.rules.analysis.regions import iter_set_bits
from rulewood.rules.atoms import MISSING_BIT, RegionMasks

_Findings: TypeAlias = Iterator[tuple[CheckStatus, Finding]]
_SEVERITIES = CheckStatus.PASSED, CheckStatus.WARNING, CheckStatus.UNDECIDED, CheckStatus.FAILED
_MAX_NULL_REGIONS, _MAX_MERGED_GAPS = 4, 1000
_NO_WITNESS = "No record was found to confirm it."


def check_flow_structure(model: Model, budget: float, given_records: Sequence[Record]) -> list[CheckResult]:
    """Check the tables, rules and values of a computed policy. `given_records` can serve as witnesses."""
    groups, graph = list_condition_groups(model), DependencyGraph(model)
    probes = (value.probe for group in groups for value in group.values.values())
    finder = WitnessFinder([next(probes, None) or FlowProbe(model)], budget, given_records)
    analyzers = [_GroupAnalyzer(group, finder, graph, budget) for group in groups]
    tables = [analyzer for analyzer in analyzers if analyzer.group.table]
    prefix = "" if model.is_flow else "policy: "
    checks: list[tuple[str, Sequence[_GroupAnalyzer], Callable[[_GroupAnalyzer], _Findings], str]] = [
        ("gaps", tables, _GroupAnalyzer.find_gaps, "decision tables"),
        ("gaps for nulls", tables, _GroupAnalyzer.find_null_gaps, "decision tables"),
        ("overlaps", tables, _GroupAnalyzer.find_overlaps, "decision tables"),
        ("unreachable rows", tables, _GroupAnalyzer.find_unreachable_rows, "decision tables"),
        ("unreachable rules", analyzers[len(tables) :], _GroupAnalyzer.find_unreachable_rows, "rules"),
    ]
    results = [
        _collect_findings(prefix + name, (item for analyzer in subjects for item in search(analyzer)))
        if subjects
        else CheckResult(prefix + name, CheckStatus.NOT_CHECKED, note=f"There are no {noun}.")
        for name, subjects, search, noun in checks
    ]
    unused = _find_unused_names(model, graph)
    return [*results, CheckResult.from_findings(f"{prefix}unused values", unused, CheckStatus.WARNING)]


def _collect_findings(name: str, search: Iterable[tuple[CheckStatus, Finding]]) -> CheckResult:
    """Collect up to `MAX_FINDINGS` findings, most severe first. The status is that of the most severe."""
    items, statuses, note = [], [CheckStatus.PASSED], ""
    try:
        for item in islice(search, MAX_FINDINGS):
            items.append(item)  # noqa: PERF402  Keep partial results if the budget is exceeded.
    except BudgetExceededError:
        statuses, note = [CheckStatus.UNDECIDED], "The search exceeded `budget`."
    if len(items) == MAX_FINDINGS:
        statuses, note = [CheckStatus.UNDECIDED], f"The search stopped at {MAX_FINDINGS}."
    items.sort(key=lambda item: -_SEVERITIES.index(item[0]))
    status = max([*statuses, *(status for status, _ in items)], key=_SEVERITIES.index)
    return CheckResult(name, status, [finding for _, finding in items], note)


def _find_unused_names(model: Model, graph: DependencyGraph) -> Iterator[Finding]:
    """Yield a finding for each step and field on which no rule, output or prediction depends."""
    assert model.policy
    used_names = graph.compute_closure([PREDICTOR_NODE, *graph.find_result_nodes()])
    nouns = {ValueStep: "value", TableStep: "table", ModelStep: "model"}
    names = {field.name: "field" for field in model.policy.fields}
    for name, noun in (names | {step.name: nouns[type(step)] for step in model.policy.steps}).items():
        if name not in used_names:
            yield Finding(f"No rule or output depends on the {noun} {name}.")


class _GroupAnalyzer:
    """The searches over one table, or over the rules."""

    def __init__(
        self, group: ConditionGroup, finder: WitnessFinder, graph: DependencyGraph, budget: float
    ) -> None:
        self.group, self._finder, self._graph, self._budget = group, finder, graph, budget
        self._space = GroupSpace([group])
        self._index = IntersectionIndex(self._space, self._space.boxes)

    @cached_property
    def _partition(self) -> FirstMatchPartition:
        return FirstMatchPartition(self._space, range(len(self._space.boxes)))

    def _iter_gap_regions(self, within: RegionMasks | None) -> Iterator[RegionMasks]:
        """Yield the regions of `within` where no row holds and the table has no default."""
        table = self.group.table
        assert table
        has_default = any(output.default for output in table.outputs)
        if within is not None and not has_default and table.hit_policy is not TableHitPolicy.COLLECT_COUNT:
            regions = self._partition.iter_regions(within, SearchBudget(self._budget))
            yield from (region for region, box_index in regions if box_index < 0)

    def _find_region_witness(self, region: RegionMasks) -> Record | None:
        """Find a record whose tested values are in `region`."""
        conjunctions = self._space.iter_conjunctions(region)
        witnesses = (self._finder.find_example(self._space.values, item) for item in conjunctions)
        return next((witness for witness in witnesses if witness is not None), None)

    def find_gaps(self) -> _Findings:
        """Yield the regions without nulls in which no row holds."""
        space, table = self._space, self.group.table
        status = CheckStatus.FAILED if table and table.hit_policy.is_single_hit else CheckStatus.WARNING
        regions = self._iter_gap_regions(space.exclude_nulls(space.domain))
        for region in chain(merge_regions(space, list(islice(regions, _MAX_MERGED_GAPS))), regions):
            for conditions in space.iter_conjunctions(region):
                claim = f"row of {self.group.title} holds where {space.format_conjunction(conditions)}."
                if (witness := self._finder.find_example(space.values, conditions)) is not None:
                    yield status, Finding(f"No {claim}", (), (witness,))
                else:
                    undecided_status = min(status, CheckStatus.UNDECIDED, key=_SEVERITIES.index)
                    yield undecided_status, Finding(f"Undecided: no {claim} {_NO_WITNESS}")

    def find_null_gaps(self) -> _Findings:
        """Yield a warning for each input whose null can leave the table without a row."""
        space = self._space
        for index, feature in enumerate(space.features):
            within = space.intersect_regions(space.domain, {index: MISSING_BIT})
            gaps = list(islice(self._iter_gap_regions(within), _MAX_NULL_REGIONS))
            if not gaps:
                continue
            claim = f"{self.group.title} can have no row that holds where {feature.name} is null."
            witnesses = (self._find_region_witness(region) for region in gaps)
            if (witness := next((item for item in witnesses if item is not None), None)) is not None:
                yield CheckStatus.WARNING, Finding(f"The {claim}", (), (witness,))
            else:
                yield CheckStatus.WARNING, Finding(f"Undecided: {claim} {_NO_WITNESS}")

    def find_overlaps(self) -> _Findings:
        """Yield the pairs of rows that both hold against a `unique` or `any` hit policy."""
        space, table, rows = self._space, self.group.table, self.group.box_rows
        if not table or table.hit_policy not in (TableHitPolicy.UNIQUE, TableHitPolicy.ANY):
            return
        keys = [table.rows[row].outputs if table.hit_policy is TableHitPolicy.ANY else row for row in rows]
        regions_by_pair: dict[tuple[int, int], list[RegionMasks]] = {}
        budget = SearchBudget(self._budget)
        for later, box in enumerate(space.boxes):
            if (region := space.intersect_regions(space.domain, box)) is None:
                continue
            for earlier in iter_set_bits(self._index(region) & (1 << later) - 1):
                budget.consume_steps()
                overlap = space.intersect_regions(region, space.boxes[earlier])
                if keys[earlier] != keys[later] and overlap is not None:
                    first, second = sorted((rows[earlier] + 1, rows[later] + 1))
                    regions_by_pair.setdefault((first, second), []).append(overlap)
        for pair, regions in regions_by_pair.items():
            claim = f"{pair[0]} and {pair[1]} of {self.group.title} both hold"
            witnesses = map(self._find_region_witness, regions)
            if (witness := next((item for item in witnesses if item is not None), None)) is not None:
                yield (
                    CheckStatus.FAILED,
                    Finding(f"Rows {claim} here, so its result is null.", pair, (witness,)),
                )
            else:
                yield CheckStatus.UNDECIDED, Finding(f"Undecided: rows {claim}. {_NO_WITNESS}", pair)

    def find_unreachable_rows(self) -> _Findings:
        """Yield the rows or rules that hold for no record, or only where one that precedes them holds."""
        group, space, budget = self.group, self._space, SearchBudget(self._budget)
        is_ordered = not group.table or group.table.hit_policy in (
            TableHitPolicy.FIRST,
            TableHitPolicy.PRIORITY,
        )
        boxes_by_row: dict[int, list[int]] = {}
        for box_index, row in enumerate(group.box_rows):
            boxes_by_row.setdefault(row, []).append(box_index)
        for row, box_indexes in sorted(boxes_by_row.items()):
            if not group.table and row == len(group.boxes) - 1 and not group.boxes[row]:
                continue  # A policy needs its ELSE, even if the other rules cover every record.
            subject = f"row {row + 1} of {group.title}" if group.table else f"rule {row + 1}"
            earlier_boxes = (1 << box_indexes[0]) - 1 if is_ordered else 0
            if points := self._list_firing_points(box_indexes, earlier_boxes, space.domain, budget):
                if not any(self._has_firing_witness(*item, earlier_boxes) for item in points):
                    message = f"Undecided: no record was found that reaches {subject}."
                    yield CheckStatus.WARNING, Finding(message, (row + 1,))
                continue
            is_satisfiable = self._list_firing_points(box_indexes, 0, space.domain, budget)
            cause = (
                "earlier ones take every record that it holds for"
                if is_satisfiable
                else "no record passes it"
            )
            finding = Finding(f"{subject[0].upper()}{subject[1:]} is never reached: {cause}.", (row + 1,))
            if self._list_firing_points(box_indexes, earlier_boxes, self._model_free_domain, budget):
                message = f"{finding.message[:-1]}, given the results that its models can produce."
                yield CheckStatus.WARNING, replace(finding, message=message)
            else:
                yield CheckStatus.FAILED, finding

    @cached_property
    def _model_free_domain(self) -> RegionMasks:
        """The space's `domain`, without the restrictions on numbers that depend on a model."""
        space, steps = self._space, self._graph.steps
        model_nodes = {PREDICTOR_NODE, *(name for name in steps if isinstance(steps[name], ModelStep))}
        return space.domain | {
            index: space.full_region[index]
            for index, feature in enumerate(space.features)
            if feature.is_numeric and model_nodes & self.group.values[feature.name].nodes
        }

    def _list_firing_points(
        self, box_indexes: Sequence[int], earlier_boxes: int, domain: RegionMasks, budget: SearchBudget
    ) -> list[tuple[int, RegionMasks]]:
        """List each of `box_indexes` with a region of it that the bitset `earlier_boxes` omits, if any."""
        points = []
        for box_index in box_indexes:
            region = self._space.intersect_regions(domain, self._space.boxes[box_index])
            point = (
                None if region is None else self._index.find_uncovered_point(region, earlier_boxes, budget)
            )
            if point is not None and region is not None:
                points.append((box_index, self._index.expand_point(point, region, earlier_boxes)))
        return points

    def _has_firing_witness(self, box_index: int, uncovered_region: RegionMasks, earlier_boxes: int) -> bool:
        """Return whether a record is found in the box at `box_index` and in none of `earlier_boxes`."""
        space, boxes = self._space, self.group.boxes
        excluded = [
            boxes[index] for index in iter_set_bits(self._index(space.boxes[box_index]) & earlier_boxes)
        ]
        if all(value.nodes == {name} for name, value in self.group.values.items()) and not (
            self.group.values.keys() & self._graph.steps.keys()
        ):
            return True  # The values are distinct fields, so every point of the domain is a record.
        return (
            self._finder.find_witness(space.values, boxes[box_index], excluded) is not None
            or self._find_region_witness(uncovered_region) is not None
        )
