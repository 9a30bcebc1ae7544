"""Index entries by subject, and erase a subject's values from stored and arriving entries."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec
from sqlalchemy import Connection, column, func, select, table

from rulewood.utils.bulk_insert import insert_rows
from rulewood_store.database.migrations import REVISION_TABLE
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.commitments import erase_subjects, hash_subject_id, list_subject_keys
from rulewood_store.decision_log.entries import EntryKind, LogEntry
from rulewood_store.decision_log.pagination import EPOCH, force_index_scans, to_epoch_microseconds
from rulewood_store.decision_log.rewriting import has_table, lock_entries, replace_payload
from rulewood_store.decision_log.tables import erasures_table, outcomes_table, subjects_table
from rulewood_store.errors import TamperedError
from rulewood_store.registry.authorship import get_current_user

_ADVISORY_LOCK_KEY = int.from_bytes(b"erasures")
_KEY_BATCH_SIZE = 2000
_ENTRY_BATCH_SIZE = 100


@dataclass(frozen=True)
class Erasure:
    """The record of one erasure. It does not contain the subject id."""

    subject_hash: str
    time: datetime
    """The time in UTC. The erasure covers the decisions up to it, whenever they are shipped."""
    user: str
    decision_count: int
    """The number of decisions erased, including those that were shipped later."""


def erase_subject(database: Database, subject_id: str) -> Erasure:
    """Record an erasure, and apply it to the stored entries. Running it again completes an interrupted one.

    Raises:
        TamperedError: If an entry of the subject cannot be decoded.
    """
    subject_key, columns = hash_subject_id(subject_id), erasures_table.c
    with database.begin_write() as connection:
        _lock_erasures(connection, is_shared=False)
        time = to_epoch_microseconds(datetime.now(UTC))
        connection.execute(
            erasures_table.insert().values(
                subject_key=subject_key.hex(), microseconds=time, erased_by=get_current_user(), row_count=0
            )
        )
    malformed_ids = []
    for writer, sequences in find_subject_entries(database, subject_id).items():
        for start in range(0, len(sequences), _ENTRY_BATCH_SIZE):
            with database.begin_write() as connection:
                malformed_ids += _erase_entries(
                    connection, writer, sequences[start : start + _ENTRY_BATCH_SIZE], subject_key, time
                )
    if malformed_ids:
        raise TamperedError(
            f"Entry {malformed_ids[0]} cannot be read, so it was not erased. Run `rulewood decisions verify`."
        )
    with database.begin_snapshot() as connection:
        query = select(erasures_table).where(
            columns.subject_key == subject_key.hex(), columns.microseconds == time
        )
        return _build_erasure(*connection.execute(query).one())


def list_erasures(database: Database, subject_id: str | None) -> list[Erasure]:
    """Return the erasures of `subject_id`, or of all subjects if it is None, oldest first."""
    query = select(erasures_table).order_by(erasures_table.c.microseconds)
    if subject_id is not None:
        query = query.where(erasures_table.c.subject_key == hash_subject_id(subject_id).hex())
    with database.begin_snapshot() as connection:
        rows = connection.execute(query) if has_table(connection, erasures_table) else ()
        return [_build_erasure(*row) for row in rows]


def find_subject_entries(database: Database, subject_id: str) -> dict[str, list[int]]:
    """Return the sequence numbers of the entries that hold values of `subject_id`, by writer."""
    columns, sequences = subjects_table.c, defaultdict(list)
    query = select(columns.writer, columns.sequence).where(
        columns.subject_key == hash_subject_id(subject_id).hex()
    )
    with database.begin_snapshot() as connection:
        for writer, sequence in connection.execute(query) if has_table(connection, subjects_table) else ():
            sequences[writer].append(sequence)
    return {writer: sorted(numbers) for writer, numbers in sorted(sequences.items())}


def find_unindexed_entries(
    database: Database, writer: str, keys_by_sequence: Mapping[int, set[bytes]]
) -> list[int]:
    """Return the sequence numbers of the entries that the index lacks for one of their subject keys."""
    if not keys_by_sequence:
        return []
    columns = subjects_table.c
    query = select(columns.sequence, columns.subject_key).where(
        columns.writer == writer, columns.sequence.between(min(keys_by_sequence), max(keys_by_sequence))
    )
    with database.begin_snapshot() as connection:
        indexed = (
            set(map(tuple, connection.execute(query))) if has_table(connection, subjects_table) else set()
        )
    return [
        sequence
        for sequence, keys in keys_by_sequence.items()
        if any((sequence, key.hex()) not in indexed for key in keys)
    ]


def read_erasure_times(connection: Connection, subject_keys: Collection[bytes]) -> dict[bytes, int]:
    """Return the time of the latest erasure of each key that has one, in epoch microseconds."""
    columns, hex_keys, times = erasures_table.c, [key.hex() for key in subject_keys], dict[bytes, int]()
    query = select(columns.subject_key, columns.microseconds).order_by(columns.microseconds)
    for start in range(0, len(hex_keys), _KEY_BATCH_SIZE):
        key_filter = columns.subject_key.in_(hex_keys[start : start + _KEY_BATCH_SIZE])
        times |= {bytes.fromhex(key): time for key, time in connection.execute(query.where(key_filter))}
    return times


def index_arriving_entries(
    connection: Connection, writer: str, entries: Sequence[tuple[LogEntry[msgspec.Raw], bytes]]
) -> dict[int, bytes]:
    """Index new entries, each given with its payload, and erase the values that an erasure covers.

    Returns:
        The new payloads of the entries that were erased, by sequence number.
    """
    if not entries:
        return {}
    _lock_erasures(connection, is_shared=True)
    force_index_scans(connection)
    key_sets = [list_subject_keys(entry) for entry, _ in entries]
    times = read_erasure_times(connection, set[bytes]().union(*key_sets))
    payloads, index_rows = dict[int, bytes](), list[tuple[str, int, str]]()
    for (entry, payload), keys in zip(entries, key_sets, strict=True):
        for key in keys:
            if times.get(key, -1) < entry.timestamp_microseconds:
                index_rows.append((writer, entry.sequence, key.hex()))
                continue
            payloads[entry.sequence], batch_indexes = erase_subjects(
                payloads.get(entry.sequence, payload), {key}
            )
            if entry.kind != EntryKind.DISAGREEMENT:
                _add_erased_count(connection, key, times[key], len(batch_indexes))
    insert_rows(connection, subjects_table, subjects_table.columns.keys(), index_rows)
    return payloads


def _erase_entries(
    connection: Connection, writer: str, sequences: Iterable[int], subject_key: bytes, time: int
) -> list[str]:
    """Erase a subject from those of a writer's entries up to `time`. Return the ids of malformed ones."""
    force_index_scans(connection)
    malformed_ids, erased_count = [], 0
    for row in lock_entries(connection, writer, sequences):
        if row.microseconds > time:
            continue
        try:
            payload, batch_indexes = erase_subjects(row.payload, {subject_key})
        except (msgspec.DecodeError, ValueError, TypeError, IndexError):
            malformed_ids.append(row.id)
            continue
        replace_payload(connection, row, payload)
        outcome_filter = outcomes_table.delete().filter_by(writer=writer, sequence=row.sequence)
        if len(batch_indexes) == row.row_count:
            connection.execute(outcome_filter)
        else:
            for start in range(0, len(batch_indexes), _KEY_BATCH_SIZE):
                indexes = batch_indexes[start : start + _KEY_BATCH_SIZE]
                connection.execute(outcome_filter.where(outcomes_table.c.place.in_(indexes)))
        connection.execute(
            subjects_table.delete().filter_by(
                writer=writer, sequence=row.sequence, subject_key=subject_key.hex()
            )
        )
        erased_count += 0 if row.kind == EntryKind.DISAGREEMENT else len(batch_indexes)
    _add_erased_count(connection, subject_key, time, erased_count)
    return malformed_ids


def _add_erased_count(connection: Connection, subject_key: bytes, time: int, count: int) -> None:
    """Add `count` decisions to the record of the erasure of `subject_key` at `time`."""
    connection.execute(
        erasures_table.update()
        .filter_by(subject_key=subject_key.hex(), microseconds=time)
        .values(row_count=erasures_table.c.row_count + count)
    )


def _lock_erasures(connection: Connection, is_shared: bool) -> None:
    """Order an erasure against shipments, so that each sees the other's rows or is seen by it.

    A shipment takes the shared lock. SQLite has one writer at a time, and needs no lock.
    """
    if connection.dialect.name == "postgresql":
        lock = func.pg_advisory_xact_lock_shared if is_shared else func.pg_advisory_xact_lock
        connection.execute(select(lock(_ADVISORY_LOCK_KEY)))
    elif connection.dialect.name == "mysql":
        connection.execute(
            table(REVISION_TABLE, column("version_num")).select().with_for_update(read=is_shared)
        )


def _build_erasure(subject_key: str, microseconds: int, user: str, row_count: int) -> Erasure:
    """Convert a row of `erasures_table`."""
    return Erasure(subject_key, EPOCH + timedelta(microseconds=microseconds), user, row_count)
