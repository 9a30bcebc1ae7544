"""The observed outcomes of decisions. They arrive later and can change, so they are not hash-chained."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from rulewood.utils.bulk_insert import insert_rows
from rulewood.utils.gc import raise_gc_threshold
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.entries import EntryKind, format_decision_id, hash_request_id
from rulewood_store.decision_log.pagination import (
    IS_ANSWER,
    METADATA_QUERY,
    EntryMetadata,
    force_index_scans,
    read_partly_erased_indexes,
)
from rulewood_store.decision_log.retries import Attempt, RetryResolver
from rulewood_store.decision_log.search import DECISION_ID_PATTERN
from rulewood_store.decision_log.tables import entries_table, outcomes_table

_NO_BATCH_INDEX = -1


class UnmatchedId(NamedTuple):
    """An id whose outcome was not stored."""

    id: str
    is_ambiguous: bool
    """Whether the id names several different records, and not none."""


@raise_gc_threshold()
def record_outcomes(
    database: Database, resolver: RetryResolver, name: str, pairs: Sequence[tuple[str, str]]
) -> list[UnmatchedId]:
    """Upsert (id, outcome) pairs, and return the ids that do not identify exactly one record.

    A decision id selects that decision, and a request id selects the latest attempt. The outcome replaces
    those of the record's other attempts, so that it is counted once.
    """
    id_matches = {
        identifier: match for identifier, _ in pairs if (match := DECISION_ID_PATTERN.fullmatch(identifier))
    }
    with database.begin_snapshot() as connection:
        force_index_scans(connection)
        entries_by_id = _read_entries_by_id(
            connection, name, [(match[1], int(match[2])) for match in id_matches.values()]
        )
    request_keys = {identifier: hash_request_id(identifier) for identifier, _ in pairs}
    entry_keys = (entry.request_key for entry in entries_by_id.values())
    requests = resolver.resolve_requests({key for key in (*request_keys.values(), *entry_keys) if key})
    latest_entries = (request.entries[-1] for request in requests.values())
    remaining_indexes = read_partly_erased_indexes(database, [*entries_by_id.values(), *latest_entries])
    rows, replaced_keys, unmatched = {}, set[tuple[str, int, int]](), []
    for identifier, outcome in pairs:
        match, attempt, record_count = id_matches.get(identifier), None, 0
        if match and (entry := entries_by_id.get((match[1], int(match[2])))):
            attempt = Attempt(entry, int(match[3] or 0))
            record_count = int(attempt.batch_index < entry.row_count) if match[3] else entry.row_count
        elif request := requests.get(request_keys[identifier] or ""):
            attempt, record_count = Attempt(request.entries[-1], 0), request.record_count
        if attempt and (indexes := remaining_indexes.get((attempt.entry.writer, attempt.entry.sequence))):
            # Only a row's own id is unambiguous, because any other id also named an erased row.
            is_row_id = bool(match and match[3] and (match[1], int(match[2])) in entries_by_id)
            record_count = int(attempt.batch_index in indexes) if is_row_id else len(indexes) + 1
        if not attempt or record_count != 1:
            unmatched.append(UnmatchedId(identifier, record_count > 1))
            continue
        request = requests.get(attempt.entry.request_key or "")
        group = (request.groups.get(attempt) if request else None) or [attempt]
        replaced_keys.update(map(_get_outcome_key, group))
        rows[group[0]] = (
            *_get_outcome_key(attempt),
            name,
            attempt.entry.version,
            attempt.entry.microseconds,
            outcome,
        )
    if rows:
        key_columns = outcomes_table.primary_key.columns
        delete_statement = outcomes_table.delete().where(
            *(column == bindparam(column.name) for column in key_columns)
        )
        with database.begin_write() as connection:
            force_index_scans(connection)
            connection.execute(
                delete_statement,
                [dict(zip(key_columns.keys(), key, strict=True)) for key in sorted(replaced_keys)],
            )
            insert_rows(connection, outcomes_table, outcomes_table.columns.keys(), rows.values())
    return unmatched


@raise_gc_threshold()
def read_outcomes_between(
    connection: Connection, name: str, version: int, first: int, last: int
) -> dict[str, str]:
    """Return outcomes by decision id, for decisions from `first` to `last` epoch microseconds, inclusive."""
    columns = outcomes_table.c
    query = select(columns.writer, columns.sequence, columns.place, columns.outcome).where(
        columns.name == name, columns.version == version, columns.microseconds.between(first, last)
    )
    return {
        format_decision_id(writer, sequence)
        + ("" if batch_index == _NO_BATCH_INDEX else f".{batch_index}"): outcome
        for writer, sequence, batch_index, outcome in connection.execute(query).all()
    }


def _get_outcome_key(attempt: Attempt) -> tuple[str, int, int]:
    """Return the primary key of the outcome of `attempt`."""
    entry, batch_index = attempt
    return entry.writer, entry.sequence, _NO_BATCH_INDEX if entry.kind == EntryKind.RECORD else batch_index


def _read_entries_by_id(
    connection: Connection, name: str, keys: Iterable[tuple[str, int]]
) -> dict[tuple[str, int], EntryMetadata]:
    """Read the metadata of the model's entries that have the given (writer, sequence) `keys`."""
    sequences_by_writer: dict[str, set[int]] = {}
    for writer, sequence in keys:
        sequences_by_writer.setdefault(writer, set()).add(sequence)
    entries: dict[tuple[str, int], EntryMetadata] = {}
    for writer, sequences in sequences_by_writer.items():
        query = METADATA_QUERY.where(
            entries_table.c.writer == writer, entries_table.c.sequence.in_(sequences), IS_ANSWER
        )
        entries |= {
            (writer, row.sequence): EntryMetadata(*row[1:])
            for row in connection.execute(query)
            if row[0] == name
        }
    return entries
