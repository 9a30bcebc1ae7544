"""Look up individual logged decisions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from heapq import merge
from itertools import chain
from typing import Any

from rulewood.core.result import Answer, FiredRule, OutputValue, Reason
from rulewood.flows.trace import FlowTrace
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.entries import (
    COLUMNS_ENTRY_DECODER,
    DISAGREEMENT_ENTRY_DECODER,
    EntryKind,
    LoggedAnswer,
    hash_request_id,
)
from rulewood_store.decision_log.erasure import find_subject_entries
from rulewood_store.decision_log.pagination import (
    EPOCH,
    IS_ANSWER,
    EntryRow,
    iter_pages,
)
from rulewood_store.decision_log.retries import ModelLoader, RetryResolver, RetryStatus, select_batch_indexes
from rulewood_store.decision_log.tables import entries_table
from rulewood_store.decision_log.unpacking import list_body_indexes, list_subject_ids, unpack_entry

DECISION_ID_PATTERN = re.compile(r"([0-9a-f]{20})-([0-9]{1,18})(?:\.([0-9]{1,9}))?")
_ID_BATCH_SIZE = 500


@dataclass(frozen=True)
class DecisionAnswer:
    """A version's answer to one record. A field that does not apply to the model is None or empty."""

    prediction: str | None
    probabilities: dict[str, float]
    value: float | None
    score: float | None
    decision: str | None
    decided_by: str | None
    outputs: dict[str, OutputValue]


@dataclass(frozen=True)
class ShadowAnswer:
    """The answer of a shadow version that disagreed with the served decision."""

    version: int
    outcome: DecisionAnswer
    rules: tuple[FiredRule, ...]


@dataclass(frozen=True)
class DecisionOffer:
    """The position of a decision among the offers that a lookup returned for one customer."""

    rank: int | None
    """The 1-based position, in descending order of propensity. None if the policy excluded the offer."""
    offer_count: int
    propensity: float | None


@dataclass(frozen=True)
class Decision:
    """One logged decision: the request record, the answer that was served, and its explanation."""

    id: str
    """`WRITER-SEQUENCE`, with the suffix `.INDEX` for a row of a batch."""
    time: datetime
    """The time of the decision, in UTC."""
    request_id: str
    """The caller's request id, or an empty string."""
    name: str
    """The model name."""
    version: int
    """The number of the version that answered."""
    record: dict[str, Any]
    """The fields known to this version, a challenger or a shadow, as the caller sent them.

    A member of a nested record is under its dotted name."""
    outcome: DecisionAnswer
    """The answer that was served."""
    rules: tuple[FiredRule, ...]
    """The rules that fired."""
    reasons: tuple[Reason, ...]
    """The reason codes."""
    disagreements: tuple[ShadowAnswer, ...] = ()
    """The answers of shadow versions that differed."""
    warnings: tuple[str, ...] = ()
    """The warnings about the record's values."""
    suggested_change: dict[str, float | str] | None = None
    """The new field values that were suggested, or None if the response had no suggestion."""
    offer: DecisionOffer | None = None
    """The rank and propensity, for a decision of a lookup."""
    retry_status: RetryStatus | None = None
    """Set if another attempt has the same answer and represents this one, or has another answer."""
    trace: FlowTrace | None = None
    """Every value, table row and rule, recomputed from `record`. None if the version computes no values."""
    subject_id: str = ""
    """The caller's subject id or a lookup's key, or an empty string."""


class DecisionFinder:
    """Queries log entries and converts them to `Decision` objects."""

    def __init__(self, database: Database, load_model: ModelLoader) -> None:
        self._database, self._load_model = database, load_model

    def find_decisions(
        self, identifier: str, limit: int, model_filter: Callable[[str], bool]
    ) -> list[Decision]:
        """Match `identifier` as a decision or batch id, or else as a request id and a subject id."""
        decisions: list[Decision] = []
        if match := DECISION_ID_PATTERN.fullmatch(identifier):
            id_filters = entries_table.c.writer == match[1], entries_table.c.sequence == int(match[2])
            for page in iter_pages(self._database, IS_ANSWER, *id_filters):
                batch_indexes = page[0].batch_indexes
                if match[3]:
                    batch_indexes = [int(match[3])] if int(match[3]) in batch_indexes else []
                for row, statuses in self._iter_statuses([page]):
                    decisions += self._build_decisions(row, batch_indexes[:limit], statuses)
            decisions = [
                decision
                for decision in decisions
                if model_filter(decision.name) and (not match[3] or decision.id == identifier)
            ]
        if identifier and not decisions:
            pages = iter_pages(
                self._database, IS_ANSWER, entries_table.c.request_key == hash_request_id(identifier)
            )
            pages = ([row for row in page if model_filter(row.name)] for page in pages)
            for row, statuses in self._iter_statuses(pages):
                decisions += self._build_decisions(row, row.batch_indexes[: limit - len(decisions)], statuses)
                if len(decisions) >= limit:
                    break
            request_matches = {decision.id for decision in decisions}
            decisions += (
                decision
                for decision in self._list_subject_decisions(identifier, limit, model_filter)
                if decision.id not in request_matches
            )
            decisions = sorted(decisions, key=lambda decision: decision.time)[:limit]
        return self._add_disagreements(decisions)

    def find_subject_decisions(
        self, subject_id: str, limit: int, model_filter: Callable[[str], bool]
    ) -> list[Decision]:
        """Return the first `limit` decisions of `subject_id`, oldest first."""
        return self._add_disagreements(self._list_subject_decisions(subject_id, limit, model_filter))

    def _list_subject_decisions(
        self, subject_id: str, limit: int, model_filter: Callable[[str], bool]
    ) -> list[Decision]:
        """Return the first `limit` decisions of `subject_id`, without their shadow disagreements."""

        def iter_rows(writer: str, sequences: list[int]) -> Iterator[EntryRow]:
            columns = entries_table.c
            for start in range(0, len(sequences), _ID_BATCH_SIZE):
                filters = (
                    columns.writer == writer,
                    columns.sequence.in_(sequences[start : start + _ID_BATCH_SIZE]),
                )
                yield from chain.from_iterable(
                    iter_pages(self._database, *filters, IS_ANSWER, order_by=["sequence"])
                )

        entries, decisions = find_subject_entries(self._database, subject_id), list[Decision]()
        rows = merge(*map(iter_rows, entries, entries.values()), key=lambda row: row.microseconds)
        for row, statuses in self._iter_statuses([row] for row in rows if model_filter(row.name)):
            subject_ids = zip(row.batch_indexes, list_subject_ids(row), strict=True)
            batch_indexes = [index for index, text in subject_ids if text == subject_id]
            decisions += self._build_decisions(row, batch_indexes[: limit - len(decisions)], statuses)
            if len(decisions) >= limit:
                break
        return decisions

    def list_recent(self, name: str, limit: int) -> list[Decision]:
        """Return a model's latest `limit` decisions, newest first, without duplicates."""
        decisions: list[Decision] = []
        pages = iter_pages(self._database, entries_table.c.name == name, IS_ANSWER, descending=True)
        for row, statuses in self._iter_statuses(pages):
            batch_indexes = select_batch_indexes(row, statuses)[::-1][: limit - len(decisions)]
            decisions += self._build_decisions(row, batch_indexes, statuses)
            if len(decisions) >= limit:
                break
        return self._add_disagreements(decisions)

    def _iter_statuses(
        self, pages: Iterable[list[EntryRow]]
    ) -> Iterator[tuple[EntryRow, dict[int, RetryStatus]]]:
        """Yield each entry of `pages`, which may be of several models, with its retry statuses."""
        resolvers: dict[str, RetryResolver] = {}
        for page in pages:
            statuses = {}
            for name in {row.name for row in page}:
                resolver = resolvers.setdefault(name, RetryResolver(self._database, self._load_model, name))
                statuses[name] = iter(resolver.get_statuses([row for row in page if row.name == name]))
            yield from ((row, next(statuses[row.name])) for row in page)

    def _build_decisions(
        self, row: EntryRow, batch_indexes: Sequence[int], statuses: dict[int, RetryStatus]
    ) -> list[Decision]:
        """Convert the rows `batch_indexes` of one entry to decisions.

        Warnings, traces and the reason codes of tensor rows are not logged, so they are recomputed.
        """
        model = self._load_model(row.name, row.version)
        unpacked = list(unpack_entry(model, row, batch_indexes))
        reasons_option: bool | None = False
        if is_tensor := row.kind == EntryKind.COLUMNS:
            reasons_option = row.decode_payload(COLUMNS_ENTRY_DECODER).body.are_reasons_requested or None
        results = model.predict_many(
            [decision.logged_record.fields for decision in unpacked], reasons=reasons_option
        )
        time, rule_texts = EPOCH + timedelta(microseconds=row.microseconds), dict(model.scorer.rules)
        has_trace = bool(model.derivation or (model.policy and model.policy.is_computed))
        decisions, subject_ids = [], list_subject_ids(row)
        body_indexes = list_body_indexes(row, [decision.batch_index for decision in unpacked])
        for decision, result, body_index in zip(unpacked, results, body_indexes, strict=True):
            record, answer = decision.logged_record, result if isinstance(result, Answer) else Answer()
            offer = record.offer
            decisions.append(
                Decision(
                    decision.id,
                    time,
                    decision.request_id,
                    row.name,
                    row.version,
                    dict(record.fields),
                    *_convert_answer(record.outcome, rule_texts),
                    answer.reasons if is_tensor else record.outcome.reasons,
                    warnings=tuple(answer.warnings),
                    suggested_change=record.suggested_change,
                    offer=DecisionOffer(offer.rank, offer.offer_count, offer.propensity) if offer else None,
                    retry_status=statuses.get(decision.batch_index),
                    trace=model.trace_record(record.fields) if has_trace and answer is result else None,
                    subject_id=subject_ids[body_index],
                )
            )
        return decisions

    def _add_disagreements(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Return copies of `decisions` with their logged shadow disagreements."""
        shadow_answers: defaultdict[str, list[ShadowAnswer]] = defaultdict(list)
        for start in range(0, len(decisions), _ID_BATCH_SIZE):
            request_keys = [
                hash_request_id(decision.id) for decision in decisions[start : start + _ID_BATCH_SIZE]
            ]
            for page in iter_pages(self._database, ~IS_ANSWER, entries_table.c.request_key.in_(request_keys)):
                for row in page:
                    body = row.decode_payload(DISAGREEMENT_ENTRY_DECODER).body
                    rule_texts = dict(self._load_model(row.name, row.version).scorer.rules)
                    shadow_answers[body.decision_id].append(
                        ShadowAnswer(row.version, *_convert_answer(body.outcome, rule_texts))
                    )
        return [replace(decision, disagreements=tuple(shadow_answers[decision.id])) for decision in decisions]


def _convert_answer(
    outcome: LoggedAnswer, rule_texts: dict[int, str]
) -> tuple[DecisionAnswer, tuple[FiredRule, ...]]:
    """Convert a logged answer to its public form and its fired rules. `rule_texts` is keyed by rule id."""
    answer = DecisionAnswer(
        outcome.prediction,
        dict(outcome.probabilities),
        outcome.value,
        outcome.score,
        outcome.decision,
        outcome.decided_by,
        dict(outcome.outputs),
    )
    return answer, tuple(FiredRule(rule_id, rule_texts.get(rule_id, "")) for rule_id in outcome.rule_ids)
