"""Unpack a log entry into individual decisions, without Polars."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from rulewood.core.result import Answer
from rulewood.flows.scorer import list_output_names
from rulewood.model import Model
from rulewood_store.decision_log.entries import (
    COLUMNS_ENTRY_DECODER,
    RECORD_ENTRY_DECODER,
    EntryKind,
    LogEntry,
    LoggedAnswer,
    LoggedColumns,
    LoggedRecord,
)
from rulewood_store.decision_log.pagination import RAW_ENTRY_DECODER, EntryRow

_RAW_RECORDS_ENTRY_DECODER = msgspec.msgpack.Decoder(LogEntry[list[msgspec.Raw]])
_RECORD_DECODER = msgspec.msgpack.Decoder(LoggedRecord)
_RAW_ARRAY_DECODER = msgspec.msgpack.Decoder(list[msgspec.Raw])
_OFFER_FIELD_INDEX = LoggedRecord.__struct_fields__.index("offer")
_TENSOR_BATCH_SIZE = 1000


class UnpackedDecision(NamedTuple):
    """One decision of a log entry, with the model that made it."""

    model: Model
    entry_row: EntryRow
    batch_index: int
    request_id: str
    logged_record: LoggedRecord
    """The fields and the answer. A row of a tensor request has no reason codes."""

    @property
    def id(self) -> str:
        """The decision id: the entry's id, with the suffix `.INDEX` for a row of a batch."""
        return (
            self.entry_row.id
            if self.entry_row.kind == EntryKind.RECORD
            else f"{self.entry_row.id}.{self.batch_index}"
        )


def unpack_entry(model: Model, row: EntryRow, batch_indexes: Sequence[int]) -> Iterator[UnpackedDecision]:
    """Yield the decisions at `batch_indexes` of an entry that `model` answered."""
    records: Iterable[LoggedRecord]
    body_indexes = list_body_indexes(row, batch_indexes)
    if row.kind == EntryKind.RECORD:
        record_entry = row.decode_payload(RECORD_ENTRY_DECODER)
        request_id, records = record_entry.request_id, [record_entry.body]
    elif row.kind == EntryKind.RECORDS:
        batch_entry = row.decode_payload(_RAW_RECORDS_ENTRY_DECODER)
        request_id, records = (
            batch_entry.request_id,
            (
                row.decode_payload(_RECORD_DECODER, batch_entry.body[body_index])
                for body_index in body_indexes
            ),
        )
    else:
        tensor_entry = row.decode_payload(COLUMNS_ENTRY_DECODER)
        request_id, records = (
            tensor_entry.request_id,
            _iter_tensor_records(model, tensor_entry.body, body_indexes),
        )
    for batch_index, record in zip(batch_indexes, records, strict=False):
        yield UnpackedDecision(model, row, batch_index, request_id, record)


def list_body_indexes(row: EntryRow, batch_indexes: Sequence[int]) -> Sequence[int]:
    """Convert `batch_indexes` to indexes into the entry's body, which omits erased rows."""
    if isinstance(remaining_indexes := row.batch_indexes, range):
        return batch_indexes
    return [bisect_left(remaining_indexes, batch_index) for batch_index in batch_indexes]


def list_subject_ids(row: EntryRow) -> list[str]:
    """Return the subject id of each decision of `row`."""
    subject_ids = row.decode_payload(RAW_ENTRY_DECODER).subject_ids
    return [subject_ids] * row.row_count if isinstance(subject_ids, str) else subject_ids


def may_be_keyless_lookup(row: EntryRow) -> bool:
    """Return whether an answer entry has the record format without `offer`, which lookups also used."""
    if row.kind == EntryKind.COLUMNS:
        return False
    elements = row.decode_payload(_RAW_RECORDS_ENTRY_DECODER).body
    if row.kind == EntryKind.RECORDS:
        elements = row.decode_payload(_RAW_ARRAY_DECODER, elements[0])
    return len(elements) <= _OFFER_FIELD_INDEX


def _iter_tensor_records(
    model: Model, body: LoggedColumns, batch_indexes: Sequence[int]
) -> Iterator[LoggedRecord]:
    """Yield the rows `batch_indexes` of a tensor request as records."""
    for start in range(0, len(batch_indexes), _TENSOR_BATCH_SIZE):
        indexes = list(batch_indexes[start : start + _TENSOR_BATCH_SIZE])
        for answer, *values in zip(
            _iter_tensor_answers(model, body, indexes),
            *(array.get_values(indexes) for array in body.fields.values()),
            strict=True,
        ):
            yield LoggedRecord(dict(zip(body.fields, values, strict=True)), LoggedAnswer.from_answer(answer))


def _iter_tensor_answers(model: Model, body: LoggedColumns, batch_indexes: list[int]) -> Iterator[Answer]:
    """Yield the logged answers of the rows `batch_indexes` of a tensor request."""
    result, flow = body.to_result(), model.compiled_flow
    if body.outputs is None or flow is None:
        yield from (model.scorer.build_answer(result, batch_index) for batch_index in batch_indexes)
        return
    columns = {
        name: [value if value == value else None for value in array.get_values(batch_indexes)]
        for name, array in body.outputs.items()
    }
    predictor_result, output_names = result._replace(decision_indexes=None), list_output_names(flow)
    for position, batch_index in enumerate(batch_indexes):
        decision_index = 0 if result.decision_indexes is None else result.decision_indexes.item(batch_index)
        yield model.predictor_scorer.build_answer(predictor_result, batch_index)._replace(
            policy_decision=flow.decisions[decision_index] if flow.decisions else None,
            computed_outputs=tuple((name, columns[name][position]) for name in output_names[decision_index]),
        )
