"""Insert a writer's entries into the database, each exactly once."""

from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from rulewood.utils.bulk_insert import insert_row_groups, insert_rows
from rulewood_store.decision_log.entries import INITIAL_CHAIN_HASH, ChainedEntry, decode_entry
from rulewood_store.decision_log.erasure import index_arriving_entries
from rulewood_store.decision_log.rewriting import split_overflow
from rulewood_store.decision_log.tables import (
    PAYLOAD_CHUNK_BYTES,
    entries_table,
    overflow_table,
    writers_table,
)


def append_entries(connection: Connection, writer: str, entries: Sequence[ChainedEntry]) -> None:
    """Insert the `entries` that are neither stored nor pruned, and advance the writer's head.

    The writer's row is locked until the transaction ends. `entries` must be non-empty and in sequence order.
    """
    head_sequence, pruned_sequence = _lock_writer(connection, writer)
    first, last = (decode_entry(entries[index].payload).sequence for index in (0, -1))
    existing_sequences: set[int] = set()
    if first <= head_sequence:  # Usually duplicates, but a delayed journal file can fill a gap.
        range_filters = entries_table.c.writer == writer, entries_table.c.sequence.between(first, last)
        existing_sequences.update(connection.scalars(select(entries_table.c.sequence).where(*range_filters)))
    new_entries = [
        (entry, payload, chain_hash)
        for payload, chain_hash in entries
        if (entry := decode_entry(payload)).sequence > pruned_sequence
        and entry.sequence not in existing_sequences
    ]
    erased_payloads = index_arriving_entries(
        connection, writer, [item[:2] for item in new_entries if item[0].subject_ids]
    )
    rows, overflow_rows = [], []
    for entry, payload, chain_hash in new_entries:
        if erased_payloads and entry.sequence in erased_payloads:
            entry = decode_entry(payload := erased_payloads[entry.sequence])
        # The SQLite driver binds a bytearray directly, but searches for an adapter for bytes.
        first_chunk = bytearray(payload[:PAYLOAD_CHUNK_BYTES])
        rows.append((writer, *entry.to_index_columns(), chain_hash.hex(), first_chunk))
        if len(payload) > PAYLOAD_CHUNK_BYTES:
            overflow_rows += split_overflow(writer, entry.sequence, payload)
    if rows:
        insert_row_groups(connection, entries_table, entries_table.columns.keys(), rows)
    if overflow_rows:
        insert_rows(connection, overflow_table, overflow_table.columns.keys(), overflow_rows)
    if last >= head_sequence:  # If they are equal, this may replace the placeholder of `record_loss`.
        _set_head(connection, writer, last, entries[-1].chain_hash)


def record_loss(connection: Connection, writer: str, last_sequence: int) -> None:
    """Advance the writer's head to `last_sequence`, so that verification reports the missing entries."""
    if last_sequence > _lock_writer(connection, writer)[0]:
        _set_head(connection, writer, last_sequence, INITIAL_CHAIN_HASH)


def _lock_writer(connection: Connection, writer: str) -> tuple[int, int]:
    """Lock or insert the writer's row, and return its head and pruned sequence numbers.

    On PostgreSQL, this also makes the commit wait for the disk, because the journal file is deleted next.
    """
    if connection.dialect.name == "postgresql":
        is_asynchronous = func.current_setting("synchronous_commit") == "off"
        connection.execute(select(func.set_config("synchronous_commit", "on", True)).where(is_asynchronous))
    writer_query = (
        select(writers_table.c.head_sequence, writers_table.c.pruned_sequence)
        .where(writers_table.c.writer == writer)
        .with_for_update()
    )
    if writer_row := connection.execute(writer_query).first():
        return writer_row.head_sequence, writer_row.pruned_sequence
    initial_hash = INITIAL_CHAIN_HASH.hex()
    connection.execute(
        writers_table.insert().values(
            writer=writer,
            head_sequence=0,
            head_link=initial_hash,
            pruned_sequence=0,
            pruned_link=initial_hash,
        )
    )
    return 0, 0


def _set_head(connection: Connection, writer: str, sequence: int, chain_hash: bytes) -> None:
    """Store `sequence` and `chain_hash` as the head of the writer's chain."""
    connection.execute(
        writers_table.update()
        .where(writers_table.c.writer == writer)
        .values(head_sequence=sequence, head_link=chain_hash.hex())
    )
