"""Read a version's latest decisions as Python values, at bounded cost and without Polars, for a server."""

from collections.abc import Iterator

from sqlalchemy import select

from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.entries import LoggedRecord
from rulewood_store.decision_log.pagination import (
    IS_ANSWER,
    find_latest_rows_start,
    iter_pages,
)
from rulewood_store.decision_log.retries import ModelLoader, RetryResolver, select_batch_indexes
from rulewood_store.decision_log.tables import entries_table
from rulewood_store.decision_log.unpacking import unpack_entry

_MAX_SEARCHED_ENTRIES = 50_000


def iter_latest_records(
    database: Database, load_model: ModelLoader, name: str, version: int, since: int, max_records: int
) -> Iterator[LoggedRecord]:
    """Yield a version's latest `max_records` decisions from `since`, in epoch microseconds, oldest first.

    Only the model's newest `_MAX_SEARCHED_ENTRIES` entries are searched, which bounds the cost for an idle
    version of a busy model. Duplicates are removed from the sample, and are not replaced.
    """
    columns = entries_table.c
    with database.begin_snapshot() as connection:
        time_query = select(columns.microseconds).where(columns.name == name, columns.microseconds >= since)
        time_query = time_query.order_by(columns.microseconds.desc()).limit(1)
        if (last_time := connection.scalar(time_query)) is None:
            return
        first_time = connection.scalar(time_query.offset(_MAX_SEARCHED_ENTRIES)) or since
        filters = [
            columns.name == name,
            columns.version == version,
            columns.microseconds <= last_time,
            IS_ANSWER,
        ]
        start_filters, skip_count = find_latest_rows_start(
            connection, max_records, *filters, columns.microseconds >= first_time
        )
    resolver, model = None, load_model(name, version)
    for page in iter_pages(database, *filters, *(start_filters or [columns.microseconds >= first_time])):
        resolver = resolver or RetryResolver(database, load_model, name, page[0].microseconds)
        for row, statuses in resolver.iter_statuses([page]):
            first_index = row.batch_indexes[min(skip_count, row.row_count - 1)]
            batch_indexes = [index for index in select_batch_indexes(row, statuses) if index >= first_index]
            yield from (decision.logged_record for decision in unpack_entry(model, row, batch_indexes))
            skip_count = 0
