"""Replace the payloads of stored entries, for erasure and retention."""

from collections.abc import Iterable

from sqlalchemy import Connection, Table, inspect, select

from rulewood.utils.bulk_insert import insert_rows
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.entries import decode_entry
from rulewood_store.decision_log.pagination import EntryRow, load_large_payloads
from rulewood_store.decision_log.tables import (
    PAYLOAD_CHUNK_BYTES,
    entries_table,
    overflow_table,
    writers_table,
)


def has_table(connection: Connection, table: Table) -> bool:
    """Return whether `table` exists. A store of an earlier release lacks the later tables."""
    return inspect(connection).has_table(table.name)


def lock_entries(connection: Connection, writer: str, sequences: Iterable[int]) -> list[EntryRow]:
    """Lock a writer's chain until the transaction ends, and read its entries that have `sequences`."""
    connection.execute(select(writers_table.c.writer).filter_by(writer=writer).with_for_update())
    query = select(entries_table).filter_by(writer=writer).where(entries_table.c.sequence.in_(sequences))
    rows = [
        EntryRow._make((*columns, payload if len(payload) < PAYLOAD_CHUNK_BYTES else None))
        for *columns, payload in connection.execute(query)
    ]
    return load_large_payloads(connection, rows)


def replace_payload(connection: Connection, row: EntryRow, payload: bytes) -> None:
    """Store `payload` and its search columns in `row`. The chain hash is unchanged."""
    key = {"writer": row.writer, "sequence": row.sequence}
    *_, request_key, kind, row_count = decode_entry(payload).to_index_columns()
    connection.execute(
        entries_table.update()
        .filter_by(**key)
        .values(
            request_key=request_key, kind=kind, row_count=row_count, payload=payload[:PAYLOAD_CHUNK_BYTES]
        )
    )
    if len(row.payload) > PAYLOAD_CHUNK_BYTES:
        connection.execute(overflow_table.delete().filter_by(**key))
    if len(payload) > PAYLOAD_CHUNK_BYTES:
        chunks = split_overflow(row.writer, row.sequence, payload)
        insert_rows(connection, overflow_table, overflow_table.columns.keys(), chunks)


def split_overflow(writer: str, sequence: int, payload: bytes) -> list[tuple[str, int, int, bytes]]:
    """Return the rows of `overflow_table` that hold `payload` after its first chunk."""
    offsets = range(PAYLOAD_CHUNK_BYTES, len(payload), PAYLOAD_CHUNK_BYTES)
    return [
        (writer, sequence, chunk_index, payload[offset : offset + PAYLOAD_CHUNK_BYTES])
        for chunk_index, offset in enumerate(offsets, start=1)
    ]


def vacuum_sqlite_file(database: Database) -> bool:
    """Rebuild a SQLite file and truncate its WAL. Return False if another connection prevents that.

    `secure_delete` is not enough, because rebalancing a B-tree leaves copies of rows in unused page space.
    """
    if database.engine.dialect.name != "sqlite":
        return True
    connection = database.engine.raw_connection()
    try:
        cursor = connection.cursor()
        cursor.execute("PRAGMA cache_spill = ON")  # Otherwise VACUUM holds the whole file in memory.
        cursor.execute("VACUUM")
        cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        is_busy = cursor.fetchall()[0][0]
        cursor.execute("PRAGMA cache_spill = OFF")
    except database.engine.dialect.loaded_dbapi.OperationalError:
        return False
    finally:
        connection.close()
    return not is_busy
