"""The statements that differ between two flows or models, as text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from difflib import SequenceMatcher
from itertools import zip_longest

import numpy as np

from rulewood.audit.decision_list import format_clause_outputs, list_clause_decisions
from rulewood.audit.diff_regions import FlowChange
from rulewood.audit.flows.dependencies import PREDICTOR_NODE
from rulewood.core.dates import format_day_number
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.values import format_exact_number
from rulewood.errors import format_list
from rulewood.expressions.formatting import format_expression
from rulewood.model import Model
from rulewood.policy.definition import ModelStep, Policy, Step
from rulewood.policy.steps import TableRow, TableStep, ValueStep


def list_changes(old: Model, new: Model) -> list[FlowChange]:
    """List the differences between the fields, steps, predictors, rules and outputs of two models."""
    old_items, new_items = _index_statements(old), _index_statements(new)
    changes = []
    for kind, name in old_items | new_items:
        old_text, old_value = old_items.get((kind, name), (None, None))
        new_text, new_value = new_items.get((kind, name), (None, None))
        if None in (old_text, new_text) or not _are_equal(old_value, new_value):
            suffix = " (with other settings or parameters)" if old_text == new_text else ""
            changes.append(FlowChange(kind, name, old_text, new_text and new_text + suffix))
    old_tables, new_tables = (
        {step.name: step for step in _list_steps(model) if isinstance(step, TableStep)}
        for model in (old, new)
    )
    for name in filter(new_tables.__contains__, old_tables):
        row_texts = (
            [format_table_row(row) for row in tables[name].rows] for tables in (old_tables, new_tables)
        )
        changes += _iter_sequence_changes("table row", f"{name} row ", *row_texts)
    return [*changes, *_iter_sequence_changes("rule", "", _format_clauses(old), _format_clauses(new))]


def format_table_row(row: TableRow) -> str:
    """Format `row` as in a flow's source."""
    tests, outputs = (" | ".join(map(format_expression, cells)) for cells in (row.tests, row.outputs))
    return f"| {tests} || {outputs} |"


def format_bounds(feature: Feature) -> str:
    """Format the declared minimum and maximum of `feature`, or return "" if it has neither."""
    format_bound = format_day_number if feature.kind is FeatureKind.DATE else format_exact_number
    bounds = zip(("min", "max"), feature.bounds or (), strict=False)
    return ", ".join(f"{name} = {format_bound(bound)}" for name, bound in bounds if bound is not None)


def _list_steps(model: Model) -> list[Step]:
    """List the derived features of `model`, and the steps of its policy."""
    return [
        *(model.active_derivation.steps if model.active_derivation else ()),
        *(model.policy.steps if model.policy else ()),
    ]


def _index_statements(model: Model) -> dict[tuple[str, str], tuple[str, object]]:
    """Return the text and the compared value of each statement but rows and rules, by kind and name."""
    policy, items = model.policy or Policy(""), dict[tuple[str, str], tuple[str, object]]()
    declared_names = {feature.name for feature in policy.fields}
    for feature in model.inputs:
        is_closed = feature.kind is FeatureKind.ORDERED or not feature.open_ended
        categories = feature.categories if is_closed and feature.name in declared_names else ()
        text = " ".join(filter(None, [feature.kind, format_list(categories), format_bounds(feature)]))
        settings = feature.keep_case, feature.missing_markers, feature.special_codes, categories
        checks = (feature.training_range, feature.had_missing) if feature.name in declared_names else ()
        items["field", feature.name] = text, (text, settings, checks or (None, False), feature.domain)
    if not model.is_flow:
        text = f"{model.provenance.algorithm}, {model.size_description}"
        predictor = model.body, model.body.get_input_features(model.schema), model.schema.target
        items["model", PREDICTOR_NODE] = text, predictor
    for step in _list_steps(model):
        if isinstance(step, ModelStep):
            condition = f" WHEN {format_expression(step.condition)}" if step.condition else ""
            text = step.pinned.reference + condition
            items["model", step.name] = text, (text, step.pinned.digest or step.pinned.model)
        elif isinstance(step, TableStep):
            outputs = (
                output.name
                + (
                    f" {{{', '.join(map(format_expression, output.priorities))}}}"
                    if output.priorities
                    else ""
                )
                + (f" ELSE {format_expression(output.default)}" if output.default else "")
                for output in step.outputs
            )
            inputs = " | ".join(map(format_expression, step.inputs))
            text = f"{step.hit_policy} | {inputs} || {' | '.join(outputs)} |"
            items["table", step.name] = text, text
        elif isinstance(step, ValueStep) and not step.is_implicit:
            items["value", step.name] = (format_expression(step.expression),) * 2
    items |= {("output", name): (format_expression(expression),) * 2 for name, expression in policy.outputs}
    items |= {
        ("setting", f"reason of {name}"): (item.text, item) for name, item in policy.reason_texts.items()
    }
    if policy.conditional_reason_texts:
        text = "; ".join(reason.text for _, reason in policy.conditional_reason_texts)
        items["setting", "conditional reasons"] = text, policy.conditional_reason_texts
    if policy.has_decisions and model.policy:
        items["setting", "approvals"] = (", ".join(policy.approvals),) * 2
        items["setting", "fallback"] = (policy.fallback_decision or "none",) * 2
    if policy.has_dmn_nulls:
        items["setting", "nulls"] = "dmn", True
    return items


def _format_clauses(model: Model) -> list[str]:
    """Format each rule and band of `model`, without its number."""
    policy, texts = model.policy or Policy(""), []
    for index, (clause, decision) in enumerate(
        zip((*policy.rules, *policy.bands), list_clause_decisions(model), strict=True)
    ):
        keyword, outputs = "IF" if index < len(policy.rules) else "BAND", format_clause_outputs(clause)
        head = f"{keyword} {decision.decided_by.partition(': ')[2]} THEN" if clause.conditions else "ELSE"
        reason = f' REASON {clause.reason.code or ""} "{clause.reason.text}"' if clause.reason else ""
        texts.append(f"{head} {clause.decision}{f' WITH {outputs}' * bool(outputs)}{reason}")
    return texts


def _iter_sequence_changes(
    kind: str, prefix: str, old: Sequence[str], new: Sequence[str]
) -> Iterator[FlowChange]:
    """Yield the edits from `old` to `new`, each named by `prefix` and its number, in `new` if it is there."""
    for tag, old_start, old_stop, new_start, new_stop in SequenceMatcher(None, old, new, False).get_opcodes():
        pairs = zip_longest(range(old_start, old_stop), range(new_start, new_stop)) if tag != "equal" else ()
        for old_index, new_index in pairs:
            yield FlowChange(
                kind,
                f"{prefix}{(old_index if new_index is None else new_index) + 1}",
                None if old_index is None else old[old_index],
                None if new_index is None else new[new_index],
            )


def _are_equal(first: object, second: object) -> bool:
    """Compare two values deeply, including dataclasses that hold arrays."""
    if first is second:
        return True
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
    if is_dataclass(first) and type(first) is type(second):
        return all(
            _are_equal(getattr(first, item.name), getattr(second, item.name)) for item in fields(first)
        )
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return not isinstance(first, np.ndarray) and not isinstance(second, np.ndarray) and first == second
