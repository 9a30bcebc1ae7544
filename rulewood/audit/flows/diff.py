"""`diff` for flows, computed policies and derived features."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from rulewood.audit.decision_list import format_clause_outputs
from rulewood.audit.diff_regions import DiffRegion, FlowChange, ModelDiff, merge_regions
from rulewood.audit.flows.changes import list_changes
from rulewood.audit.flows.condition_groups import (
    ConditionGroup,
    GroupSpace,
    TestedValue,
    list_condition_groups,
)
from rulewood.audit.flows.dependencies import DependencyGraph
from rulewood.audit.flows.probe import FlowProbe, Record
from rulewood.audit.flows.value_domains import get_field_domain
from rulewood.audit.flows.witnesses import WitnessFinder
from rulewood.audit.swap_analysis import DecisionOutcome
from rulewood.errors import ModelError, format_list
from rulewood.expressions.formatting import format_expression
from rulewood.model import Model
from rulewood.policy.steps import TableHitPolicy
from rulewood.rules.analysis.region_search import (
    BudgetExceededError,
    FirstMatchPartition,
    IntersectionIndex,
    SearchBudget,
)
from rulewood.rules.analysis.regions import iter_set_bits
from rulewood.rules.atoms import MISSING_BIT, RegionMasks

_NULL_NOTE = "The regions of the rules omit records that the fallback decides, such as those with a null."


def diff_flows(old: Model, new: Model, limit: int | None, budget: float) -> ModelDiff:
    """List the changed statements of two models, and the regions where a table or the rules differ."""
    if not (changes := list_changes(old, new)):
        return ModelDiff("answer", True, 0, [], ())
    old_groups, new_groups = (
        {item.title: item for item in list_condition_groups(model)} for model in (old, new)
    )
    probes = [
        next((value.probe for group in groups.values() for value in group.values.values()), FlowProbe(model))
        for model, groups in ((old, old_groups), (new, new_groups))
    ]
    finder = WitnessFinder(probes, budget)
    changed_nodes = {
        change.name.rpartition(" row ")[0] if change.kind == "table row" else change.name
        for change in changes
        if (change.before and change.after and change.kind in ("value", "model", "table", "field"))
        or change.kind == "table row"
    } | (DependencyGraph(old).steps.keys() ^ DependencyGraph(new).steps.keys()) & {
        feature.name for feature in (*old.inputs, *new.inputs)
    }
    regions, notes, compared_titles = list[DiffRegion](), list[str](), set[str]()
    for title in dict.fromkeys(filter(None, map(_get_group_title, changes))):
        if title not in old_groups or title not in new_groups:
            continue
        groups = old_groups[title], new_groups[title]
        if changed_nodes & {
            node for group in groups for value in group.values.values() for node in value.nodes
        }:
            notes.append(f"There are no exact regions for {title}, because a tested value changed too.")
            continue
        try:
            regions += _iter_group_regions((old, new), groups, finder, SearchBudget(budget))
        except BudgetExceededError:
            notes.append(f"The search of {title} exceeded `budget`.")
        except ModelError as error:
            notes.append(str(error))
        else:
            compared_titles.add(title)
    if "the rules" in compared_titles:
        notes.append(_NULL_NOTE)
    uncovered = [change for change in changes if _get_group_title(change) not in compared_titles]
    if uncovered:
        names = format_list(list(dict.fromkeys(f"{change.kind} {change.name}" for change in uncovered)))
        notes.append(f"No exact region describes the change of {names}. Measure it with `data` or `logged`.")
    regions.sort(key=lambda region: (not region.is_confirmed, len(region.conditions)))
    is_proved = (
        all(region.is_confirmed for region in regions) if regions else "the rules" not in compared_titles
    )
    example = (
        None if any(region.is_confirmed for region in regions) else _find_example(old, new, finder.records)
    )
    is_complete = is_proved and not uncovered and not example
    return ModelDiff(
        "answer", is_complete, len(regions), regions[:limit], tuple(changes), tuple(notes), example
    )


def confirm_derived_regions(models: Sequence[Model], model_diff: ModelDiff, budget: float) -> ModelDiff:
    """Replace each region's example, which has derived features, with a record of the fields of `models`."""
    probes, values = list(map(FlowProbe, models)), defaultdict[str, list[TestedValue]](list)
    for probe in probes:
        graph = DependencyGraph(probe.model)
        for row, feature in enumerate(probe.model.input_features):
            nodes = frozenset(graph.compute_closure([feature.name]))
            values[feature.name].append(TestedValue(feature, probe, row, get_field_domain(feature), nodes))
    finder, regions = WitnessFinder(probes, budget), []
    for region in model_diff.regions:
        witness = finder.find_example(values, region.conditions)
        regions.append(replace(region, example=witness or {}, is_confirmed=witness is not None))
    return replace(model_diff, regions=regions)


def _get_group_title(change: FlowChange) -> str | None:
    """Return the title of the `ConditionGroup` that `change` edits, if any."""
    if change.kind in ("table", "table row"):
        return f"table {change.name if change.kind == 'table' else change.name.rpartition(' row ')[0]}"
    return "the rules" if change.kind == "rule" else None


def _iter_group_regions(
    models: Sequence[Model], groups: Sequence[ConditionGroup], finder: WitnessFinder, budget: SearchBudget
) -> Iterator[DiffRegion]:
    """Yield the regions where two versions of a table or of the rules have different results.

    Raises:
        ModelError: If the results are not those of one row or rule.
    """
    space, offset = GroupSpace(groups), len(groups[0].boxes)
    old_outcomes, new_outcomes = map(_list_outcomes, models, groups, (0, offset), (space, space))
    if table := groups[0].table:
        within: RegionMasks | None = space.domain
    else:
        null_tested = {index for box in space.boxes for index, mask in box.items() if mask & MISSING_BIT}
        within = space.exclude_nulls(space.domain.keys() - null_tested)
    if within is None:
        return
    old_partition = FirstMatchPartition(space, range(offset))
    new_partition = FirstMatchPartition(space, range(offset, len(space.boxes)))
    regions_by_change: defaultdict[tuple[str, str], list[RegionMasks]] = defaultdict(list)
    for region, old_box in old_partition.iter_regions(within, budget):
        for subregion, new_box in new_partition.iter_regions(region, budget):
            if (before := old_outcomes[old_box]) != (after := new_outcomes[new_box]):
                regions_by_change[before, after].append(subregion)
    is_different = partial(_has_different_results, models, table.name if table else None)
    for (before, after), boxes in regions_by_change.items():
        for conditions in (
            item for box in merge_regions(space, boxes) for item in space.iter_conjunctions(box)
        ):
            witness = finder.find_example(space.values, conditions, is_acceptable=is_different)
            prefix = f"TABLE {table.name}: " if table else ""
            text = f"{prefix}IF {space.format_conjunction(conditions)} THEN {before} → {after}"
            yield DiffRegion(text, before, after, witness or {}, conditions, witness is not None)


def _list_outcomes(model: Model, group: ConditionGroup, offset: int, space: GroupSpace) -> dict[int, str]:
    """Return the result of each box of `group`, by its index in `space`, and that of no box at -1."""
    assert model.policy
    if not (table := group.table):
        if model.policy.bands:
            raise ModelError("There are no exact regions for the rules of a computed policy that has bands.")
        outputs = map(format_clause_outputs, model.policy.rules)
        texts = [
            f"{rule.decision} WITH {text}".removesuffix(" WITH ")
            for rule, text in zip(model.policy.rules, outputs, strict=True)
        ]
        return {-1: "(no rule)", **dict(enumerate(texts, offset))}
    texts = [
        ", ".join(
            f"{output.name} = {format_expression(cell)}"
            for output, cell in zip(table.outputs, row.outputs, strict=True)
        )
        for row in table.rows
    ]
    if not table.hit_policy.is_single_hit:
        raise ModelError(
            f"There are no exact regions for {group.title}, whose hit policy is {table.hit_policy}."
        )
    if table.hit_policy in (TableHitPolicy.UNIQUE, TableHitPolicy.ANY):
        keys = [texts[row] if table.hit_policy is TableHitPolicy.ANY else row for row in group.box_rows]
        if _has_conflict(space, offset, keys):
            raise ModelError(f"There are no exact regions for {group.title}, whose rows can overlap.")
    defaults = [f"{item.name} = {format_expression(item.default)}" for item in table.outputs if item.default]
    return {-1: ", ".join(defaults) or "(no row)"} | {
        index: texts[row] for index, row in enumerate(group.box_rows, offset)
    }


def _has_conflict(space: GroupSpace, offset: int, keys: Sequence[object]) -> bool:
    """Return whether two of the boxes from `offset` intersect and have different `keys`."""
    boxes = space.boxes[offset : offset + len(keys)]
    find_intersecting = IntersectionIndex(space, boxes)
    return any(
        keys[other] != key
        for box, key in zip(boxes, keys, strict=True)
        if (region := space.intersect_regions(space.domain, box)) is not None
        for other in iter_set_bits(find_intersecting(region))
    )


def _has_different_results(models: Sequence[Model], table_name: str | None, record: Record) -> bool:
    """Return whether the engine's results for a table, or those of the rules if it is None, differ."""
    if table_name:
        before, after = (
            next(step.value for step in model.trace_record(record).steps if step.name == table_name)
            for model in models
        )
        return before != after
    old, new = (model.predict_one(record, reasons=False) for model in models)
    is_fallback = any(item.policy_decision and item.policy_decision.fallback_trigger for item in (old, new))
    return not is_fallback and (old.decision, old.outputs) != (new.decision, new.outputs)


def _find_example(old: Model, new: Model, records: Sequence[Record]) -> DiffRegion | None:
    """Find one of `records` with different answers, preferring one whose decision differs."""
    if bool(old.policy) != bool(new.policy):
        return None
    outcomes = (
        [
            None if isinstance(item, Exception) else DecisionOutcome.from_answer(item, model)
            for item in answers
        ]
        for model in (old, new)
        for answers in [model.predict_many(records, reasons=False)]
    )
    examples = (
        (
            before.decision == after.decision,
            DiffRegion(f"{before.text} → {after.text}", before.text, after.text, record, ()),
        )
        for record, before, after in zip(records, *outcomes, strict=True)
        if before and after and before.text != after.text
    )
    return min(examples, key=lambda example: example[0], default=(True, None))[1]
