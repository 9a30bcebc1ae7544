"""Fast population of a store's decision log with entries in the format that a server writes."""

import secrets
from datetime import UTC, datetime, timedelta

import msgspec

from rulewood_store.decision_log.commitments import compute_chain_hash
from rulewood_store.decision_log.entries import (
    INITIAL_CHAIN_HASH,
    ChainedEntry,
    EntryKind,
    LogEntry,
    LoggedAnswer,
    LoggedRecord,
    encode_entry,
    get_logged_features,
)
from rulewood_store.decision_log.pagination import to_epoch_microseconds

_BATCH_SIZE = 20_000


def log_decisions(
    store, reference, table, decision_count=None, *, start=None, step=timedelta(seconds=1), requests="r"
):
    """Log `decision_count` single decisions, cycling through the rows of `table`, and return the writer id.

    Decision `n` (1-based) has the id `WRITER-n` and the request id `requests` + `n`, or none if `requests` is
    empty. Timestamps are `step` apart, and end at the current time unless `start` is set.
    """
    version, model = store.version(reference), store.load(reference)
    decision_count = table.height if decision_count is None else decision_count
    records = (
        table.head(decision_count)
        .select(name for name in get_logged_features(model) if name in table)
        .to_dicts()
    )
    encoded_records = [
        msgspec.Raw(encode_entry(LoggedRecord(record, LoggedAnswer.from_answer(answer))))
        for record, answer in zip(records, model.predict_many(records), strict=True)
    ]
    start_microseconds = to_epoch_microseconds(start or datetime.now(UTC) - decision_count * step)
    writer, chain_hash, step_microseconds = (
        secrets.token_hex(10),
        INITIAL_CHAIN_HASH,
        step // timedelta(microseconds=1),
    )
    for batch_start in range(0, decision_count, _BATCH_SIZE):
        chain = []
        for index in range(batch_start, min(batch_start + _BATCH_SIZE, decision_count)):
            header_fields = (
                index + 1,
                start_microseconds + index * step_microseconds,
                version.name,
                version.number,
                requests and f"{requests}{index + 1}",
            )
            payload = encode_entry(
                LogEntry(*header_fields, EntryKind.RECORD, 1, encoded_records[index % len(encoded_records)])
            )
            chain.append(ChainedEntry(payload, chain_hash := compute_chain_hash(chain_hash, payload)))
        store.decisions.append_entries(writer, chain)
    return writer
