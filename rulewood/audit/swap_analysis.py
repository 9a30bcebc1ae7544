"""Swap-set analysis: the rows on which two models of any kind give different outcomes."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from rulewood.audit.decision_list import format_decision
from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.result import Answer, OutputValue
from rulewood.core.values import format_exact_number
from rulewood.data.output import Output
from rulewood.data.table import FrameTable, Table
from rulewood.errors import ModelError, RulewoodError
from rulewood.model import Model
from rulewood.scoring import TableScorer, resolve_name_conflicts
from rulewood.utils.array_types import IntArray

_MAX_TRANSITIONS = 50


class DecisionOutcome(NamedTuple):
    """A decision or prediction as text, and whether it approves (None if the adverse class is unknown)."""

    text: str
    is_approval: bool | None
    decision: str = ""
    """The policy's decision without its outputs. Empty if there is none."""
    computed_outputs: Mapping[str, OutputValue] | None = None
    """The outputs of a flow or a computed policy, and otherwise None."""

    @classmethod
    def from_answer(cls, answer: Answer, model: Model) -> "DecisionOutcome":
        """Return the policy decision of `answer` if it has one, otherwise its prediction or value."""
        if (decision := answer.policy_decision) or (answer.computed_outputs is not None and model.is_flow):
            name, outputs = answer.decision or "", answer.outputs
            return cls(
                format_decision(name, outputs.items()),
                not decision.is_adverse if decision else None,
                name,
                None if answer.computed_outputs is None else outputs,
            )
        if answer.prediction is None:
            return cls(format_exact_number(answer.value or 0), None)
        adverse = infer_adverse_class(model.schema)
        return cls(answer.prediction, None if adverse is None else answer.prediction != adverse)


@dataclass(frozen=True)
class DecisionTransition:
    """The number of rows whose outcome changed from `before` to `after`."""

    before: str
    after: str
    row_count: int


@dataclass(frozen=True)
class SwapReport:
    """The changes in outcome between two models on the same rows."""

    row_count: int
    changed_count: int
    swap_in_count: int | None
    """The number of rows that only the new model approves. None if the adverse class is unknown."""
    swap_out_count: int | None
    """The number of rows that only the old model approves. None if the adverse class is unknown."""
    transitions: list[DecisionTransition]
    """The most frequent changes, by descending row count."""
    all_null_fields: list[str]
    """The model inputs that are null in every row."""
    output_change_count: int = 0
    """The number of changed rows in which only computed outputs differ."""


class SwapAccumulator:
    """Counts changed outcomes, swap-ins and swap-outs."""

    def __init__(self) -> None:
        self._row_count, self._swap_in_count, self._swap_out_count = 0, 0, 0
        self._has_approvals = False
        self._transition_counts: Counter[tuple[str, str]] = Counter()
        self._changed_count = self._output_change_count = 0

    def add(self, before: DecisionOutcome, after: DecisionOutcome, row_count: int = 1) -> None:
        """Count `row_count` rows whose outcome is `before` under the old model and `after` under the new."""
        self._row_count += row_count
        if before.is_approval is not None and after.is_approval is not None:
            self._has_approvals = True
            self._swap_in_count += row_count * (after.is_approval > before.is_approval)
            self._swap_out_count += row_count * (after.is_approval < before.is_approval)
        if before.text != after.text:
            self._changed_count += row_count
            transition = before.text, after.text
            if before.computed_outputs is not None or after.computed_outputs is not None:
                transition = _summarize_transition(before, after)
                self._output_change_count += row_count * (before.decision == after.decision)
            # Bound the counter: with a numeric target, every row can be a distinct transition.
            if len(self._transition_counts) < 100 * _MAX_TRANSITIONS or transition in self._transition_counts:
                self._transition_counts[transition] += row_count

    def build_report(self, all_null_fields: Iterable[str] = ()) -> SwapReport:
        """Return the report for the rows counted so far."""
        transitions = [
            DecisionTransition(*change, row_count)
            for change, row_count in self._transition_counts.most_common(_MAX_TRANSITIONS)
        ]
        swapped_in, swapped_out = (
            (self._swap_in_count, self._swap_out_count) if self._has_approvals else (None, None)
        )
        return SwapReport(
            self._row_count,
            self._changed_count,
            swapped_in,
            swapped_out,
            transitions,
            sorted(all_null_fields),
            self._output_change_count,
        )


def _summarize_transition(before: DecisionOutcome, after: DecisionOutcome) -> tuple[str, str]:
    """Describe a change without the values of computed outputs, which can differ for every row."""
    if before.decision != after.decision:
        return before.decision or "(no decision)", after.decision or "(no decision)"
    label, old, new = before.decision or "outputs", before.computed_outputs, after.computed_outputs
    if old is None or new is None:
        return label, f"{label}, with other outputs"
    names = [name for name in {**old, **new} if name not in old or name not in new or old[name] != new[name]]
    return label, f"{label}, with a change in {', '.join(sorted(names))}"


def select_compared_models(old: Model, new: Model) -> tuple[Model, Model]:
    """Remove the policy if only one model has one, unless that model is a flow."""
    if bool(old.policy) == bool(new.policy) or old.is_flow or new.is_flow:
        return old, new
    return old.with_policy(None), new.with_policy(None)


def _reduce_to_approval(outcome: DecisionOutcome) -> DecisionOutcome:
    """Keep only whether `outcome` approves, which is all that a flow and a prediction have in common."""
    if outcome.is_approval is None:
        raise ModelError(
            "A flow and a model without a policy can be compared on rows only if the flow has decisions and "
            "the model has an adverse class."
        )
    return DecisionOutcome("approved" if outcome.is_approval else "not approved", outcome.is_approval)


class _ModelComparer:
    """Compares two models row by row. As in `diff`, policies apply only if both models have one."""

    def __init__(self, old: Model, new: Model) -> None:
        self._models = select_compared_models(old, new)
        self._accumulator = SwapAccumulator()
        self._all_null_fields = {feature.name for model in self._models for feature in model.inputs}

    def iter_changed_rows(self, part: Table | pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Count all rows, and yield batches of the changed ones with `before` and `after` columns added."""
        table = FrameTable(part, {}) if isinstance(part, pl.DataFrame) else part
        scorers = [TableScorer(model, table) for model in self._models]
        names = {"before": "before", "after": "after"} | resolve_name_conflicts(
            ["before", "after"], table.columns
        )
        for batch in table.iter_batches():
            (before, before_indexes), (after, after_indexes) = (
                self._score_outcomes(scorer, batch) for scorer in scorers
            )
            for pair, row_count in zip(
                *np.unique(before_indexes * len(after) + after_indexes, return_counts=True), strict=True
            ):
                self._accumulator.add(before[pair // len(after)], after[pair % len(after)], int(row_count))
            for name in sorted(self._all_null_fields):
                with suppress(RulewoodError):  # The fields of a conditional model can be absent.
                    if batch.get_column(table.resolve_columns([name])[0]).count():
                        self._all_null_fields.remove(name)
            before_texts, after_texts = (
                pl.Series(names[side], [outcome.text for outcome in outcomes], pl.String)[indexes]
                for side, outcomes, indexes in (
                    ("before", before, before_indexes),
                    ("after", after, after_indexes),
                )
            )
            yield batch.hstack([before_texts, after_texts]).filter(before_texts != after_texts)
        if table is part:  # A data frame is one page of logged decisions, not a complete table.
            for scorer in scorers:
                scorer.validate_ranges()

    def build_report(self) -> SwapReport:
        """Return the report for the rows compared so far."""
        return self._accumulator.build_report(self._all_null_fields)

    def _score_outcomes(
        self, scorer: TableScorer, batch: pl.DataFrame
    ) -> tuple[list[DecisionOutcome], IntArray]:
        """Score `batch`, and return the distinct outcomes and each row's index into them."""
        result, model = scorer.encode_and_score(batch)[1], scorer.model
        columns = (result.decision_indexes, result.prediction, result.value, np.zeros(batch.height))
        column = next(output for output in columns if output is not None)
        if result.outputs is not None:
            texts = () if result.output_texts is None else result.output_texts.tolist()
            keys = pl.DataFrame(
                [column, *result.outputs, *(pl.Series(item, dtype=pl.String) for item in texts)], orient="col"
            )
            column = keys.select(pl.struct(pl.all()).rank("dense")).to_series().to_numpy()
        _, first_rows, indexes = np.unique(column, return_index=True, return_inverse=True)
        outcomes = [
            DecisionOutcome.from_answer(model.scorer.build_answer(result, row), model)
            for row in first_rows.tolist()
        ]
        has_both_policies = bool(self._models[0].policy) == bool(self._models[1].policy)
        return outcomes if has_both_policies else list(map(_reduce_to_approval, outcomes)), indexes


def compute_swaps(
    old: Model, new: Model, parts: Iterable[Table | pl.DataFrame], changed_output: Output | None = None
) -> SwapReport:
    """Compare the outcomes of two models on the same rows.

    Args:
        old: The baseline model.
        new: The model to compare with it.
        parts: The rows, as tables or data frames.
        changed_output: A destination for the rows whose outcome differs.

    Returns:
        The counts of changed rows, swap-ins, swap-outs and transitions.
    """
    comparer = _ModelComparer(old, new)
    changes = chain.from_iterable(map(comparer.iter_changed_rows, parts))
    if changed_output:
        changed_output.write(changes)
    else:
        deque(changes, maxlen=0)
    return comparer.build_report()


def format_skipped_versions_warning(versions: Iterable[int]) -> str:
    """Return the warning that logged decisions of `versions` were skipped because they lack a field."""
    return f"Decisions of version {', '.join(map(str, sorted(versions)))} that lack a field are left out."
