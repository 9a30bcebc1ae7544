"""Each model's retention period, and the removal of expired entries from the middle of a hash chain."""

from collections.abc import Mapping

from sqlalchemy import ColumnElement, Connection, case, literal, select

from rulewood_store.database.tables import models_table
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.commitments import expire_entry
from rulewood_store.decision_log.entries import EntryKind, LogEntry
from rulewood_store.decision_log.pagination import force_index_scans, iter_pages
from rulewood_store.decision_log.rewriting import has_table, lock_entries, replace_payload
from rulewood_store.decision_log.tables import entries_table, outcomes_table, retention_table, subjects_table

_ENTRY_BATCH_SIZE = 1000


def read_retention_days(database: Database) -> dict[str, int]:
    """Return the retention period of each model that has one, in days."""
    columns = retention_table.c
    query = select(columns.name, columns.days).where(columns.days.is_not(None)).order_by(columns.name)
    with database.begin_snapshot() as connection:
        return (
            {row.name: row.days for row in connection.execute(query)}
            if has_table(connection, retention_table)
            else {}
        )


def write_retention_days(connection: Connection, name: str, days: int | None) -> None:
    """Store the retention period of the model `name`. None removes it."""
    _lock_retention_row(connection, name)
    connection.execute(retention_table.update().filter_by(name=name).values(days=days))


def read_expiry_time(connection: Connection, name: str) -> int:
    """Return the time before which a prune has expired the model's entries, in epoch microseconds, or 0."""
    query = select(retention_table.c.expired_before).filter_by(name=name)
    return (has_table(connection, retention_table) and connection.scalar(query)) or 0


def build_expiry_filter(default_cutoff: int, cutoffs: Mapping[str, int]) -> ColumnElement[bool]:
    """Build the WHERE condition for entries older than their model's cutoff, in epoch microseconds."""
    columns = entries_table.c
    cutoff = (
        case(dict(cutoffs), value=columns.name, else_=default_cutoff) if cutoffs else literal(default_cutoff)
    )
    return columns.microseconds < cutoff


def expire_entries(database: Database, writer: str, *filters: ColumnElement[bool]) -> int:
    """Replace the writer's entries that satisfy `filters` with tombstones, and return their count."""
    expired_count = 0
    for page in iter_pages(database, entries_table.c.writer == writer, *filters, order_by=["sequence"]):
        database.create_schema(needs_latest=True)
        for start in range(0, len(page), _ENTRY_BATCH_SIZE):
            sequences = [row.sequence for row in page[start : start + _ENTRY_BATCH_SIZE]]
            with database.begin_write() as connection:
                expired_count += _write_tombstones(connection, writer, sequences)
    return expired_count


def _write_tombstones(connection: Connection, writer: str, sequences: list[int]) -> int:
    """Expire entries with their outcomes and index rows, and record the time that `verify` accepts."""
    force_index_scans(connection)
    rows, expiry_times = lock_entries(connection, writer, sequences), dict[str, int]()
    for row in rows:
        header = LogEntry(
            row.sequence, row.microseconds, row.name, row.version, "", EntryKind.EXPIRED, 0, None
        )
        replace_payload(connection, row, expire_entry(row.payload, header))
        expiry_times[row.name] = max(expiry_times.get(row.name, 0), row.microseconds + 1)
    for table in (outcomes_table, subjects_table):
        connection.execute(table.delete().where(table.c.writer == writer, table.c.sequence.in_(sequences)))
    for name, time in sorted(expiry_times.items()):
        _lock_retention_row(connection, name)
        connection.execute(
            retention_table.update()
            .where(retention_table.c.name == name, retention_table.c.expired_before < time)
            .values(expired_before=time)
        )
    return len(rows)


def _lock_retention_row(connection: Connection, name: str) -> None:
    """Lock the model's row of `models_table`, and create its row of `retention_table` if it has none."""
    connection.execute(select(models_table.c.name).filter_by(name=name).with_for_update())
    if not connection.scalar(select(retention_table.c.name).filter_by(name=name)):
        connection.execute(retention_table.insert().values(name=name, days=None, expired_before=0))
