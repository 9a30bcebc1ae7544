"""Verify the decision log's hash chains, and prune their oldest entries."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from sqlalchemy import ColumnElement, and_, func, or_, select

from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.commitments import (
    compute_chain_hash,
    is_unlinked_tombstone,
    list_erased_keys,
    list_subject_keys,
)
from rulewood_store.decision_log.entries import (
    INITIAL_CHAIN_HASH,
    UNSALTED_PREFIX,
    EntryKind,
    LogEntry,
    decode_entry,
    format_decision_id,
)
from rulewood_store.decision_log.erasure import find_unindexed_entries, read_erasure_times
from rulewood_store.decision_log.pagination import EntryRow, iter_pages
from rulewood_store.decision_log.retention import build_expiry_filter, expire_entries, read_expiry_time
from rulewood_store.decision_log.rewriting import has_table
from rulewood_store.decision_log.tables import (
    PAYLOAD_CHUNK_BYTES,
    entries_table,
    erasures_table,
    outcomes_table,
    overflow_table,
    subjects_table,
    writers_table,
)
from rulewood_store.errors import TamperedError

_MAX_ERRORS = 1000
_PRUNE_BATCH_SIZE = 5000
_IS_EXPIRY_TOMBSTONE = entries_table.c.kind == int(EntryKind.EXPIRED)


@dataclass(frozen=True)
class ChainHead:
    """The sequence number and hexadecimal chain hash of the last entry in a writer's chain."""

    sequence: int
    link: str


@dataclass(frozen=True)
class ChainError:
    """An integrity error in a writer's entries from `first_sequence` to `last_sequence`, inclusive."""

    writer: str
    first_sequence: int
    last_sequence: int
    message: str

    def __str__(self) -> str:
        range_suffix = "" if self.first_sequence == self.last_sequence else f" to {self.last_sequence}"
        return f"{format_decision_id(self.writer, self.first_sequence)}{range_suffix}: {self.message}"


@dataclass(frozen=True)
class VerificationResult:
    """The result of verifying the decision log."""

    entry_count: int
    """The number of entries between each chain's checkpoint and its head, summed over all chains."""
    pruned_count: int
    """The number of entries that have been pruned."""
    heads: dict[str, ChainHead]
    """The head of each writer's chain. Pass these to a later verification to detect a rewritten chain."""
    errors: list[ChainError]
    """The first 1,000 integrity errors. Empty if the log is intact."""


class _Chain(NamedTuple):
    """A range of a writer's entries, from after `checkpoint` up to and including `head`."""

    writer: str
    checkpoint: ChainHead
    head: ChainHead


def verify_chains(database: Database, saved_heads: Mapping[str, ChainHead]) -> VerificationResult:
    """Recompute every chain's hashes, and compare them with the stored hashes and with `saved_heads`."""
    chains = _read_chains(database)
    heads = {chain.writer: chain.head for chain in chains}

    def iter_errors() -> Iterator[ChainError]:
        """Yield the errors for removed writers, then for orphaned rows, then for each chain."""
        for writer in sorted(saved_heads.keys() - heads.keys()):
            yield ChainError(writer, 1, saved_heads[writer].sequence, "removed with their writer")
        yield from _find_orphaned_rows(database)
        for chain in chains:
            yield from _iter_chain_errors(database, chain, saved_heads.get(chain.writer))
            yield from _iter_index_errors(database, chain.writer)

    with database.begin_snapshot() as connection:
        tombstone_count = connection.execute(select(func.count()).where(_IS_EXPIRY_TOMBSTONE)).scalar_one()
    pruned_count = sum(chain.checkpoint.sequence for chain in chains) + tombstone_count
    errors = [error for _, error in zip(range(_MAX_ERRORS), iter_errors(), strict=False)]
    return VerificationResult(
        sum(head.sequence for head in heads.values()) - pruned_count, pruned_count, heads, errors
    )


def prune_chains(database: Database, default_cutoff: int, cutoffs: Mapping[str, int], force: bool) -> int:
    """Remove the entries older than their model's cutoff, in epoch microseconds, and return their count.

    An expired prefix of a chain is deleted. An expired entry that follows a retained one becomes a tombstone.

    Raises:
        TamperedError: If an entry to delete fails verification and `force` is false.
    """
    is_expired = and_(build_expiry_filter(default_cutoff, cutoffs), ~_IS_EXPIRY_TOMBSTONE)
    expired_chains = [
        (chain, expired_range)
        for chain in _read_chains(database)
        if (expired_range := _truncate_chain(database, chain, is_expired))
    ]
    for _, expired_range in () if force else expired_chains:
        for error in _iter_chain_errors(database, expired_range, None):
            raise TamperedError(
                f"Nothing was pruned, because an entry to remove fails verification. {error}. "
                "Set `force=True` to prune it anyway."
            )
    removed_count = 0
    for chain, expired_range in expired_chains:
        if prefix := _find_expired_prefix(database, chain, or_(is_expired, _IS_EXPIRY_TOMBSTONE)):
            removed_count += _delete_entries(database, prefix)
        is_verified = entries_table.c.sequence <= expired_range.head.sequence
        removed_count += expire_entries(database, chain.writer, is_verified, is_expired)
    return removed_count


def _read_chains(database: Database) -> list[_Chain]:
    """Read the checkpoint and head of every writer, in writer order."""
    with database.begin_snapshot() as connection:
        return [
            _Chain(
                row.writer,
                ChainHead(row.pruned_sequence, row.pruned_link),
                ChainHead(row.head_sequence, row.head_link),
            )
            for row in connection.execute(select(writers_table).order_by(writers_table.c.writer))
        ]


def _find_orphaned_rows(database: Database) -> list[ChainError]:
    """Report the entries outside every chain, and the overflow chunks that continue no entry."""
    entry, overflow = entries_table.c, overflow_table.c
    is_outside_chain = or_(
        writers_table.c.writer.is_(None),
        entry.sequence > writers_table.c.head_sequence,
        entry.sequence <= writers_table.c.pruned_sequence,
    )
    orphaned_entries = (
        select(entry.writer, func.min(entry.sequence), func.max(entry.sequence))
        .outerjoin_from(entries_table, writers_table, entry.writer == writers_table.c.writer)
        .where(is_outside_chain)
        .group_by(entry.writer)
    )
    orphaned_chunks = (
        select(overflow.writer, overflow.sequence, overflow.sequence)
        .outerjoin_from(
            overflow_table,
            entries_table,
            and_(entry.writer == overflow.writer, entry.sequence == overflow.sequence),
        )
        .where(or_(entry.writer.is_(None), func.length(entry.payload) != PAYLOAD_CHUNK_BYTES))
        .distinct()
    )
    messages = {
        orphaned_entries: "outside every chain: inserted, or the writer's row was changed or removed",
        orphaned_chunks: "has an overflow part that belongs to no entry",
    }
    with database.begin_snapshot() as connection:
        return [
            ChainError(writer, first, last, message)
            for query, message in messages.items()
            for writer, first, last in connection.execute(query.limit(_MAX_ERRORS))
        ]


def _iter_chain_errors(
    database: Database, chain: _Chain, saved_head: ChainHead | None
) -> Iterator[ChainError]:
    """Yield an error for each altered or missing entry of `chain`, and each mismatch with `saved_head`."""
    writer, checkpoint, head = chain
    if saved_head and saved_head.sequence > head.sequence:
        yield ChainError(writer, head.sequence + 1, saved_head.sequence, "removed, as the saved head shows")
    if saved_head and saved_head.sequence == checkpoint.sequence and saved_head.link != checkpoint.link:
        yield ChainError(
            writer, saved_head.sequence, saved_head.sequence, "the checkpoint differs from the saved head"
        )
    # The next entry may extend either the stored or the recomputed hash, so one change yields one error.
    last_sequence, previous_hashes = (
        checkpoint.sequence,
        {checkpoint.link if checkpoint.sequence else INITIAL_CHAIN_HASH.hex()},
    )
    range_filters = (
        entries_table.c.writer == writer,
        entries_table.c.sequence > last_sequence,
        entries_table.c.sequence <= head.sequence,
    )
    has_salted_entry = has_unlinked_tombstone = False
    expiry_times: dict[str, int] = {}
    for row in (row for page in iter_pages(database, *range_filters, order_by=["sequence"]) for row in page):
        sequence, computed_hashes = row.sequence, _compute_next_hashes(previous_hashes, row)
        entry, is_unlinked = _decode_row(row)
        if is_unlinked:
            computed_hashes, has_unlinked_tombstone = {row.link}, True
        elif entry and row.payload[:1] != UNSALTED_PREFIX:
            has_salted_entry = True
        if has_salted_entry and has_unlinked_tombstone:  # One writer uses one format.
            yield ChainError(writer, sequence, sequence, "is or follows an entry without its digest")
            has_unlinked_tombstone = False
        elif sequence > last_sequence + 1:
            yield from _iter_gap_errors(database, writer, last_sequence + 1, sequence - 1)
        elif row.link not in computed_hashes:
            yield ChainError(writer, sequence, sequence, "altered")
        elif not entry or entry.to_index_columns() != row[1:-2]:
            yield ChainError(writer, sequence, sequence, "its columns differ from its payload")
        elif (entry.kind >= EntryKind.ERASED or entry.erased_rows) and not _is_removal_recorded(
            database, entry, expiry_times
        ):
            yield ChainError(writer, sequence, sequence, "blanked, but no erasure or prune accounts for it")
        if saved_head and saved_head.sequence == sequence and saved_head.link != row.link:
            yield ChainError(
                writer, sequence, sequence, "differs from the saved head: the chain was rewritten"
            )
        last_sequence, previous_hashes = (
            sequence,
            {row.link} if row.link in computed_hashes else {row.link, *sorted(computed_hashes)[:2]},
        )
    if last_sequence < head.sequence:
        yield from _iter_gap_errors(database, writer, last_sequence + 1, head.sequence)
    elif head.link not in previous_hashes:
        yield ChainError(writer, last_sequence, last_sequence, "differs from its writer's head")


def _iter_index_errors(database: Database, writer: str) -> Iterator[ChainError]:
    """Yield an error for each entry that an erasure would miss, because the subject index lacks it."""
    is_writer = entries_table.c.writer == writer
    for page in iter_pages(database, is_writer, order_by=["sequence"]):
        keys = {
            row.sequence: list_subject_keys(entry)
            for row in page
            if (entry := _decode_row(row)[0]) and entry.subject_ids
        }
        for sequence in find_unindexed_entries(database, writer, keys):
            # A concurrent erasure or prune changes the entry and its index rows together.
            for (row,) in iter_pages(database, is_writer, entries_table.c.sequence == sequence):
                if row in page:
                    yield ChainError(writer, sequence, sequence, "missing from the subject index")


def _compute_next_hashes(previous_hashes: set[str], row: EntryRow) -> set[str]:
    """Return the hexadecimal chain hash of `row` for each candidate in `previous_hashes`."""
    next_hashes = set()
    for previous_hash in previous_hashes:
        with suppress(ValueError, TypeError):  # A tampered row can hold any value.
            next_hashes.add(compute_chain_hash(bytes.fromhex(previous_hash), row.payload).hex())
    return next_hashes


def _iter_gap_errors(database: Database, writer: str, first: int, last: int) -> Iterator[ChainError]:
    """Yield an error for the missing sequence numbers `first` to `last`, unless they have been pruned."""
    with database.begin_snapshot() as connection:  # A concurrent prune may have moved the checkpoint.
        pruned_sequence = connection.scalar(
            select(writers_table.c.pruned_sequence).where(writers_table.c.writer == writer)
        )
    if last > (pruned_sequence or 0):
        yield ChainError(writer, first, last, "removed or lost in a damaged journal file")


def _decode_row(row: EntryRow) -> tuple[LogEntry[msgspec.Raw] | None, bool]:
    """Return the entry of `row`, or None if it is malformed, and whether it is a tombstone with no digest."""
    try:
        entry = decode_entry(row.payload)
        return entry, is_unlinked_tombstone(entry)
    except (msgspec.DecodeError, TypeError):
        return None, False


def _is_removal_recorded(
    database: Database, entry: LogEntry[msgspec.Raw], expiry_times: dict[str, int]
) -> bool:
    """Return whether a later prune or erasure covers all that `entry` lacks. `expiry_times` is a cache."""
    name, time = entry.model_name, entry.timestamp_microseconds
    if entry.kind == EntryKind.EXPIRED:
        if time >= expiry_times.get(name, 0):
            with database.begin_snapshot() as connection:
                expiry_times[name] = read_expiry_time(connection, name)
        return time < expiry_times[name]
    subject_keys = list_erased_keys(entry)
    with database.begin_snapshot() as connection:
        times = read_erasure_times(connection, subject_keys) if has_table(connection, erasures_table) else {}
    return all(times.get(key, -1) >= time for key in subject_keys)


def _find_expired_prefix(database: Database, chain: _Chain, is_expired: ColumnElement[bool]) -> _Chain | None:
    """Return the longest prefix of `chain` whose entries all satisfy `is_expired`, or None if it is empty."""
    columns = entries_table.c
    chain_filters = columns.writer == chain.writer, columns.sequence > chain.checkpoint.sequence
    with database.begin_snapshot() as connection:
        newer_query = select(columns.sequence).where(*chain_filters, ~is_expired).order_by(columns.sequence)
        end_sequence = connection.scalar(newer_query.limit(1)) or chain.head.sequence + 1
    return _truncate_chain(database, chain, columns.sequence < end_sequence)


def _truncate_chain(database: Database, chain: _Chain, condition: ColumnElement[bool]) -> _Chain | None:
    """Return `chain` up to its last entry that satisfies `condition`, or None if there is no such entry."""
    columns = entries_table.c
    query = (
        select(columns.sequence, columns.link)
        .where(columns.writer == chain.writer, condition)
        .where(columns.sequence.between(chain.checkpoint.sequence + 1, chain.head.sequence))
        .order_by(columns.sequence.desc())
    )
    with database.begin_snapshot() as connection:
        last_row = connection.execute(query.limit(1)).first()
    return chain._replace(head=ChainHead(*last_row)) if last_row else None


def _delete_entries(database: Database, chain: _Chain) -> int:
    """Delete the entries of `chain` in short transactions that advance the checkpoint. Return the count."""
    writer_filter, deleted_count = writers_table.c.writer == chain.writer, 0
    while True:
        with database.begin_write() as connection:
            start = connection.scalar(
                select(writers_table.c.pruned_sequence).where(writer_filter).with_for_update()
            )
            query = (
                select(entries_table.c.sequence, entries_table.c.link, entries_table.c.kind)
                .where(entries_table.c.writer == chain.writer, entries_table.c.sequence > start)
                .where(entries_table.c.sequence <= chain.head.sequence)
                .order_by(entries_table.c.sequence)
            )
            if not (batch := connection.execute(query.limit(_PRUNE_BATCH_SIZE)).all()):
                return deleted_count
            last_sequence, last_hash, _ = batch[-1]
            index_tables = [subjects_table] if has_table(connection, subjects_table) else []
            for table in (*index_tables, outcomes_table, overflow_table, entries_table):
                range_filters = table.c.sequence > start, table.c.sequence <= last_sequence
                connection.execute(table.delete().where(table.c.writer == chain.writer, *range_filters))
            connection.execute(
                writers_table.update()
                .where(writer_filter)
                .values(pruned_sequence=last_sequence, pruned_link=last_hash)
            )
            deleted_count += sum(kind != EntryKind.EXPIRED for *_, kind in batch)
