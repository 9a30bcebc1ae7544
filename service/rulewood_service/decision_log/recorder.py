"""Records each decision in the journal before the response is sent, and ships the journal to the store."""

import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from time import monotonic, time
from typing import Any, Protocol, TypeAlias

import numpy as np

from rulewood.core.result import Answer, Change, ScoringResult
from rulewood.errors import OptionError
from rulewood.expressions.typed_values import Scalar, ScalarType
from rulewood.flows.output_values import OutputFactorizer
from rulewood.flows.scorer import FlowScorer
from rulewood.model import Model
from rulewood.utils.array_types import ColumnArray, IntArray
from rulewood_service.decision_log.directories import (
    create_directory,
    lock_directory,
    probe_directory,
    resolve_journal_directory,
)
from rulewood_service.decision_log.journal import ClosedJournalError, Journal
from rulewood_service.decision_log.journal_file import DAMAGED_SUFFIX
from rulewood_service.decision_log.journal_pool import JournalPool
from rulewood_service.decision_log.settings import LogSettings
from rulewood_service.decision_log.shipper import SHIP_BATCH_BYTES, JournalShipper
from rulewood_service.errors import UnavailableError
from rulewood_service.observability.metrics import (
    JOURNAL_AGE,
    JOURNAL_BYTES,
    JOURNAL_DAMAGED_FILES,
    JOURNAL_FAILURES,
    JOURNAL_LOST_ENTRIES,
    SHIPPING_FAILURES,
    MetricSample,
)
from rulewood_service.periodic_task import PeriodicTask
from rulewood_store import Store
from rulewood_store.decision_log.entries import (
    EntryBody,
    EntryKind,
    LoggedAnswer,
    LoggedColumns,
    LoggedOffer,
    LoggedRecord,
    SerializedArray,
    ShadowDisagreement,
    SubjectIds,
    get_result_columns,
)

SHIP_INTERVAL_SECONDS = 0.5
_PROBE_INTERVAL_SECONDS = 0.5

_ENCODABLE_TYPES = frozenset({float, str, bool, type(None)})

_log = logging.getLogger(__name__)

_InputColumn: TypeAlias = ColumnArray | tuple[list[Any], IntArray]
"""A numeric array, or a dictionary-encoded column as its distinct values and each row's index."""


class LoggedVersion(Protocol):
    """The attributes of a served model version that the decision log reads."""

    name: str
    version: int
    model: Model
    logged_fields: frozenset[str]


class DecisionLog:
    """The server's decision log. As a context manager, it ships the journal in the background.

    A `record_*` method only buffers its entry. The same thread must call `flush` before it responds.
    """

    def __init__(self, store: Store, settings: LogSettings) -> None:
        self._journal_directory = directory = resolve_journal_directory(store, settings.journal)
        self._journals = JournalPool(
            lambda: Journal(directory, settings.journal_sync, lambda: store.decisions.identity)
        )
        self._shipper = JournalShipper(store, self._journal_directory)
        self._shipping_task = PeriodicTask(self._ship_journal, SHIP_INTERVAL_SECONDS)
        self._exit_stack, self._failure_count = ExitStack(), 0
        self.is_writable = True
        """False from a failed flush or probe of the journal until the next successful probe."""
        self._last_shipment = monotonic(), 0

    def __enter__(self) -> None:
        try:
            create_directory(self._journal_directory)
            if not os.access(self._journal_directory, os.W_OK):
                raise PermissionError(0, "it is read-only")
            self._exit_stack.enter_context(lock_directory(self._journal_directory, fcntl.LOCK_SH))
        except OSError as error:
            raise OptionError(
                f"Cannot write the journal to {self._journal_directory}: {error.strerror}. "
                "Set `journal` to a writable directory, or set `no_log=True`."
            ) from None
        self._probe_journal()
        # The probe has its own thread, because shipping can wait for the store.
        self._exit_stack.enter_context(PeriodicTask(self._probe_journal, _PROBE_INTERVAL_SECONDS))
        self._shipping_task.__enter__()

    def __exit__(self, *_: object) -> None:
        self._shipping_task.__exit__()
        self._journals.close()
        self._shipper.flush_on_shutdown({journal.writer_id for journal in self._journals.journals})
        self._exit_stack.close()

    def record_decision(
        self,
        served_model: LoggedVersion,
        record: Mapping[str, Any],
        answer: Answer,
        request_id: str,
        change: Change | None = None,
        offer: LoggedOffer | None = None,
        subject_id: str = "",
    ) -> str:
        """Log one record, its answer and any suggested change or lookup offer, and return the decision ID."""
        body = _build_logged_record(served_model, record, answer)
        if change or offer:
            body.suggested_change, body.offer = change.values if change else None, offer
        return self._append_entry(served_model, request_id, EntryKind.RECORD, 1, body, subject_id)

    def record_batch(
        self,
        served_model: LoggedVersion,
        records: Sequence[Mapping[str, Any]],
        answers: Sequence[Answer],
        request_id: str,
        offers: Sequence[LoggedOffer] = (),
        subject_ids: SubjectIds = "",
    ) -> list[str]:
        """Log a batch as one entry, and return the decision ID of each record."""
        body = [
            _build_logged_record(served_model, record, answer)
            for record, answer in zip(records, answers, strict=True)
        ]
        for logged_record, offer in zip(body, offers, strict=False):
            logged_record.offer = offer
        batch_id = (
            self._append_entry(served_model, request_id, EntryKind.RECORDS, len(body), body, subject_ids)
            if body
            else ""
        )
        return [f"{batch_id}.{row}" for row in range(len(body))]

    def record_columns(
        self,
        served_model: LoggedVersion,
        fields: Mapping[str, _InputColumn],
        row_count: int,
        result: ScoringResult,
        request_id: str,
        are_reasons_requested: bool,
        subject_ids: SubjectIds = "",
    ) -> str:
        """Log a columnar batch as one entry, and return the batch ID."""
        logged_inputs = {
            name: _serialize_array(column)
            for name, column in fields.items()
            if name in served_model.logged_fields
        }
        outcomes = {
            name: _serialize_array(column)
            for name, column in get_result_columns(result).items()
            if column is not None
        }
        outputs = None if result.outputs is None else _serialize_outputs(served_model.model, result)
        return self._append_entry(
            served_model,
            request_id,
            EntryKind.COLUMNS,
            row_count,
            LoggedColumns(logged_inputs, outcomes, are_reasons_requested, outputs),
            subject_ids,
        )

    def record_disagreement(
        self,
        decision_id: str,
        shadow: LoggedVersion,
        answer: Answer,
        subject_id: str,
        timestamp_us: int,
    ) -> None:
        """Log that the `shadow` version's `answer` differs from the decision `decision_id`.

        The entry has the decision's subject and time, so that an erasure of the decision also covers it.
        """
        # Store `decision_id` as the request ID, so that the request ID index finds this entry.
        self._append_entry(
            shadow,
            decision_id,
            EntryKind.DISAGREEMENT,
            1,
            ShadowDisagreement(decision_id, LoggedAnswer.from_answer(answer)),
            subject_id,
            timestamp_us,
        )

    def collect_metrics(self) -> Iterator[MetricSample]:
        """Yield the size and age of the unshipped files, and the counts of failures and damage."""
        total_bytes, oldest_mtime = 0, time()
        for path in self._shipper.list_pending_files():
            with suppress(OSError):
                file_stat = path.stat()
                total_bytes, oldest_mtime = (
                    total_bytes + file_stat.st_size,
                    min(oldest_mtime, file_stat.st_mtime),
                )
        yield MetricSample(JOURNAL_BYTES, (), total_bytes)
        yield MetricSample(JOURNAL_AGE, (), time() - oldest_mtime)
        yield MetricSample(JOURNAL_FAILURES, (), self._failure_count)
        yield MetricSample(JOURNAL_DAMAGED_FILES, (), len(self._shipper.list_pending_files(DAMAGED_SUFFIX)))
        yield MetricSample(JOURNAL_LOST_ENTRIES, (), self._shipper.lost_entry_count)
        yield MetricSample(SHIPPING_FAILURES, (), self._shipper.failure_count)

    def _append_entry(
        self,
        served_model: LoggedVersion,
        request_id: str,
        kind: EntryKind,
        row_count: int,
        body: EntryBody,
        subject_ids: SubjectIds,
        timestamp_us: int = 0,
    ) -> str:
        """Buffer an entry in the calling thread's journal, and return its ID."""
        journal = self._journals.thread.journal or self._journals.borrow_journal()
        return journal.append_entry(
            served_model.name,
            served_model.version,
            request_id,
            kind,
            row_count,
            body,
            subject_ids,
            timestamp_us,
        )

    def count_unflushed_entries(self) -> int:
        """Count the entries that the calling thread has recorded since its last flush."""
        journal = self._journals.thread.journal
        return journal.unflushed_entry_count if journal else 0

    def call_after_flush(self, callback: Callable[[], object]) -> None:
        """Call `callback` if and when the calling thread's entries are flushed, or now if it has none."""
        if (thread := self._journals.thread).journal:
            thread.flush_callbacks.append(callback)
        else:
            callback()

    def flush(self) -> None:
        """Write the calling thread's entries to disk. Raise UnavailableError if they could not be written."""
        entry_count, thread = self.count_unflushed_entries(), self._journals.thread
        callbacks, thread.flush_callbacks = thread.flush_callbacks, []
        try:
            self._journals.flush()
        except ClosedJournalError:
            raise UnavailableError(
                "The server is stopping, so the decision cannot be logged or returned."
            ) from None
        except OSError as error:
            self._failure_count += entry_count
            self._mark_unwritable(error)
            raise UnavailableError("The decision cannot be logged, so it is not returned.") from None
        for callback in callbacks:
            try:
                callback()
            except Exception as error:  # The decisions are logged, so their responses must be sent.
                _log.error("Counting or shadow scoring of decisions failed (%s).", type(error).__name__)

    def _probe_journal(self) -> None:
        """Set `is_writable` from a trial write. After a failure, also recreate the directory and sync."""
        try:
            if not self.is_writable:
                create_directory(self._journal_directory)
            probe_directory(self._journal_directory, sync=not self.is_writable)
        except OSError as error:
            self._mark_unwritable(error)
        else:
            self.is_writable = True

    def _mark_unwritable(self, error: OSError) -> None:
        """Clear `is_writable`, and log `error` if it was set."""
        if self.is_writable:
            _log.error(
                "Calls are failing because the journal in %s cannot be written: %s",
                self._journal_directory,
                error.strerror,
            )
        self.is_writable = False

    def _ship_journal(self) -> float:
        """Rotate and ship the journal, and return the delay before the next shipment, in seconds.

        Under heavy load, the delay is the estimated time until `SHIP_BATCH_BYTES` have accumulated.
        """
        (previous_time, previous_bytes), (now, total_bytes) = (
            self._last_shipment,
            (monotonic(), sum(journal.bytes_written for journal in self._journals.journals)),
        )
        self._last_shipment = now, total_bytes
        checksums: dict[str, int] = {}
        # Do not rotate during a store outage, so that the file count stays small.
        for journal in self._journals.journals:
            if journal.writer_id not in self._shipper.failed_writers:
                checksums |= journal.rotate_file()
        self._shipper.ship_files((), checksums)
        if (
            self._shipper.failed_writers
            or total_bytes - previous_bytes < SHIP_BATCH_BYTES * (now - previous_time) / SHIP_INTERVAL_SECONDS
        ):
            return SHIP_INTERVAL_SECONDS
        return max(
            now + (now - previous_time) * SHIP_BATCH_BYTES / (total_bytes - previous_bytes) - monotonic(), 0
        )


def _build_logged_record(
    served_model: LoggedVersion, record: Mapping[str, Any], answer: Answer
) -> LoggedRecord:
    """Pair `answer` with the fields of `record` that are in `served_model.logged_fields`."""
    logged_fields = served_model.logged_fields
    fields = (
        record
        if logged_fields.issuperset(record)
        else {name: record[name] for name in record if name in logged_fields}
    )
    if not _ENCODABLE_TYPES.issuperset(map(type, fields.values())):
        fields = {name: _to_loggable_scalar(value) for name, value in fields.items()}
    return LoggedRecord(fields, LoggedAnswer.from_answer(answer))


def _to_loggable_scalar(value: object) -> object:
    """Convert `value` to a scalar that the log can encode.

    A list or dict is replaced by a description, because it could contain any field at any depth.
    """
    if type(value) in _ENCODABLE_TYPES:
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 64 else str(value)
    return "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else str(value)


def _serialize_outputs(model: Model, result: ScoringResult) -> dict[str, SerializedArray]:
    """Convert computed outputs to `LoggedColumns.outputs`, which does not depend on the compiled program."""
    scorer = model.scorer
    assert isinstance(scorer, FlowScorer)
    assert result.outputs is not None
    factorizer = OutputFactorizer(scorer)
    return {
        name: _serialize_array(
            result.outputs[value.register]
            if isinstance(value, Scalar) and value.type is ScalarType.NUMBER
            else factorizer.factorize_output(value, result)
        )
        for name, value in scorer.flow.outputs.items()
    }


def _serialize_array(column: _InputColumn) -> SerializedArray:
    """Wrap a numeric or dictionary-encoded column for the log, without copying a contiguous array."""
    dictionary, array = column if isinstance(column, tuple) else (None, column)
    return SerializedArray(array.dtype.str, array.shape, np.ascontiguousarray(array).data, dictionary)
