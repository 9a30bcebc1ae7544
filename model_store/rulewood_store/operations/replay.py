"""Rescore logged decisions: with the versions that made them, to reproduce them, or with a candidate."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import cast

import polars as pl

from rulewood.audit.swap_analysis import DecisionOutcome, SwapAccumulator, SwapReport
from rulewood.core.result import Answer, PolicyDecision, PolicyOutputs
from rulewood.data.output import Output
from rulewood.errors import FieldError, ModelError
from rulewood.model import Model
from rulewood_store.decision_log.entries import LoggedAnswer, LoggedRecord
from rulewood_store.decision_log.unpacking import UnpackedDecision
from rulewood_store.operations.decision_log import resolve_log_reference
from rulewood_store.store import Store

_MAX_EXAMPLES = 20
_BATCH_SIZE = 250  # The objects of a larger batch live long enough to trigger full garbage collections.
_CHANGE_SCHEMA = pl.Schema(dict.fromkeys(("decision_id", "request_id", "before", "after"), pl.String()))


@dataclass(frozen=True)
class ReplaySummary:
    """The counts of a replay."""

    decision_count: int
    reproduced_count: int | None
    """The number of decisions with identical values, rules and reasons. None with a candidate version."""
    unscored_count: int
    """The number of decisions whose record lacks a required field or holds an invalid value."""
    compared_by_prediction_count: int
    """The number of decisions compared by prediction, because only one of the two versions has a policy."""
    swaps: SwapReport
    examples: dict[str, str]
    """A description of the change by decision id, for the first few decisions that differ."""


@dataclass(frozen=True)
class ReplayResult:
    """The outcome of replaying a model's logged decisions."""

    name: str
    version_number: int | None
    """None if the decisions of all versions were replayed."""
    summary: ReplaySummary
    warnings: list[str]


def replay_decisions(
    store: Store,
    model: str,
    *,
    with_: str | None = None,
    output: str | os.PathLike[str] | None = None,
    output_table: str | None = None,
    replace_table: bool = False,
    since: datetime | None = None,
    until: datetime | None = None,
) -> ReplayResult:
    """Rescore a model's logged decisions, and count those that differ from the log.

    Args:
        store: The model store.
        model: A model name for all of its versions, or a reference to one version.
        with_: A reference to a candidate version. By default, each decision's original version scores it.
        output: A file or SQL URL for the decisions that differ.
        output_table: The table to create, if `output` is a SQL URL.
        replace_table: Whether to replace that table if it exists.
        since: The start of the period, inclusive. A naive time is in UTC.
        until: The end of the period, exclusive.

    Returns:
        The counts, the swap analysis and examples of the differences.

    Raises:
        NotFoundError: If `model` or `with_` names no model or version.
        ModelError: If one of two compared versions is a flow and the other has no policy.
    """
    name, version_number = resolve_log_reference(store, model)
    replay = DecisionReplay(store, model, with_, since, until)
    if output:
        Output(output, output_table, replace_table, is_private=True).write(replay.iter_changes())
    summary = replay.build_summary() if output else replay.run()
    warnings = []
    if count := summary.compared_by_prediction_count:
        warnings.append(f"Only one version has a policy, so {count:,} decisions are compared by prediction.")
    return ReplayResult(name, version_number, summary, warnings)


class DecisionReplay:
    """A single pass over logged decisions. The arguments are those of `replay_decisions`."""

    def __init__(
        self,
        store: Store,
        model: str,
        candidate_reference: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> None:
        name, version_number = resolve_log_reference(store, model)
        self._decisions = store.decisions.iter_decisions(
            name, version=version_number, since=since, until=until
        )
        candidate = store.version(candidate_reference) if candidate_reference else None
        self._candidate = store.decisions.model(candidate.name, candidate.number) if candidate else None
        self._swap_counter, self._examples = SwapAccumulator(), dict[str, str]()
        self._decision_count = self._reproduced_count = self._unscored_count = self._by_prediction_count = 0

    def run(self) -> ReplaySummary:
        """Replay all remaining decisions, and return the summary."""
        for _ in self.iter_changes():
            pass
        return self.build_summary()

    def iter_changes(self) -> Iterator[pl.DataFrame]:
        """Yield an empty frame with the output columns, then each batch's decisions that differ."""
        yield _CHANGE_SCHEMA.to_frame()
        while batch := list(islice(self._decisions, _BATCH_SIZE)):
            models = {decision.model for decision in batch}
            answers = {model: self._score_decisions(model, batch) for model in models}
            rows = (self._compare_decision(decision, next(answers[decision.model])) for decision in batch)
            if changed_rows := [row for row in rows if row]:
                yield pl.DataFrame(changed_rows, _CHANGE_SCHEMA, orient="row")

    def build_summary(self) -> ReplaySummary:
        """Return the counts for the decisions that have been replayed so far."""
        reproduced_count = None if self._candidate else self._reproduced_count
        counts = self._decision_count, reproduced_count, self._unscored_count, self._by_prediction_count
        return ReplaySummary(*counts, self._swap_counter.build_report(), self._examples)

    def _score_decisions(
        self, original: Model, batch: list[UnpackedDecision]
    ) -> Iterator[Answer | FieldError]:
        """Rescore the decisions in `batch` that the model `original` made, in order."""
        entries = [decision.logged_record for decision in batch if decision.model is original]
        reasons = None if not self._candidate and any(entry.outcome.reasons for entry in entries) else False
        records = [entry.fields for entry in entries]
        return iter((self._candidate or original).predict_many(records, reasons=reasons))

    def _compare_decision(
        self, decision: UnpackedDecision, answer: Answer | FieldError
    ) -> tuple[str, str, str, str] | None:
        """Count one decision. Return its row of `_CHANGE_SCHEMA` if `answer` differs from the log."""
        original = decision.model
        model = self._candidate or original
        use_policy = bool(original.policy and model.policy)
        if not use_policy and (original.is_flow or model.is_flow):
            raise ModelError(
                f"Decision {decision.id} cannot be compared: one version is a flow, which has no prediction, "
                "and the other has no policy."
            )
        self._decision_count += 1
        self._by_prediction_count += bool(original.policy) != bool(model.policy)
        before = _convert_logged_outcome(decision.logged_record.outcome, original, use_policy)
        if isinstance(answer, FieldError):
            self._unscored_count += 1
            after_text = f"error: {answer}"
        else:
            after = DecisionOutcome.from_answer(
                answer if use_policy else answer._replace(policy_decision=None, computed_outputs=None), model
            )
            self._swap_counter.add(before, after)
            after_text = after.text
            if (
                after_text == before.text
                if self._candidate
                else _is_reproduced(decision.logged_record, answer, model)
            ):
                self._reproduced_count += 1
                return None
        if len(self._examples) < _MAX_EXAMPLES:
            self._examples[decision.id] = f"{before.text} → {after_text}"
        return decision.id, decision.request_id, before.text, after_text


def _convert_logged_outcome(outcome: LoggedAnswer, model: Model, use_policy: bool) -> DecisionOutcome:
    """Convert a logged outcome for swap analysis: its decision if `use_policy`, or else its prediction."""
    answer, policy = Answer(outcome.prediction, (), outcome.value), model.policy
    if use_policy and policy:
        if policy.is_computed:
            answer = answer._replace(computed_outputs=outcome.outputs)
        if (decision := outcome.decision) is not None:
            constants = () if policy.is_computed else cast(PolicyOutputs, outcome.outputs)
            is_adverse = decision not in policy.approvals
            answer = answer._replace(policy_decision=PolicyDecision(decision, "", constants, is_adverse, ()))
    return DecisionOutcome.from_answer(answer, model)


def _is_reproduced(logged: LoggedRecord, answer: Answer, model: Model) -> bool:
    """Return whether `answer` equals the logged outcome, with reason codes only if the log has them."""
    # The original request may have disabled reason codes, or enabled them where they are off by default.
    if logged.outcome.reasons and logged.outcome.reasons != answer.reasons:
        answer = model.predict_one(logged.fields, reasons=True)
    elif answer.reasons and not logged.outcome.reasons:
        answer = answer._replace(reasons=())
    return LoggedAnswer.from_answer(answer) == logged.outcome
