"""Keyset pagination of log entries. Each page is a short transaction, so writers are never blocked long."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeVar

import msgspec
from sqlalchemy import ColumnElement, Connection, case, func, select, tuple_

from rulewood.utils.gc import raise_gc_threshold
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.entries import (
    MAX_REQUEST_ID_LENGTH,
    PARTLY_ERASED_PREFIX,
    EntryKind,
    LogEntry,
    format_decision_id,
    truncate_request_id,
)
from rulewood_store.decision_log.tables import PAYLOAD_CHUNK_BYTES, entries_table, overflow_table
from rulewood_store.errors import TamperedError

_Decoded = TypeVar("_Decoded")

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
TIME_ORDER_COLUMNS = ("microseconds", "writer", "sequence")
IS_ANSWER = entries_table.c.kind < int(EntryKind.DISAGREEMENT)
RAW_ENTRY_DECODER = msgspec.msgpack.Decoder(LogEntry[msgspec.Raw])

_MAX_PAGE_ENTRIES, _MAX_PAGE_ROWS, _MAX_PAGE_BYTES = 10_000, 100_000, 2**24
_MAX_INLINE_PAYLOAD_BYTES = 2048
_KEY_BATCH_SIZE = 2000


class EntryMetadata(NamedTuple):
    """The columns of `entries_table` that identify an entry's decisions. Instances sort in time order."""

    microseconds: int
    writer: str
    sequence: int
    version: int
    kind: int
    row_count: int
    request_key: str | None


METADATA_QUERY = select(entries_table.c.name, *(entries_table.c[name] for name in EntryMetadata._fields))
"""Selects the model name, then `EntryMetadata`. With a filter on the name, the planner could scan a model."""


class EntryRow(NamedTuple):
    """A row of `entries_table`, with its overflow chunks appended to `payload`."""

    writer: str
    sequence: int
    microseconds: int
    name: str
    version: int
    request_key: str | None
    kind: int
    row_count: int
    link: str
    payload: bytes

    @property
    def id(self) -> str:
        """The entry's id, `WRITER-SEQUENCE`."""
        return format_decision_id(self.writer, self.sequence)

    @property
    def batch_indexes(self) -> Sequence[int]:
        """The batch index of each of the entry's `row_count` decisions. An erased row leaves a gap."""
        if self.payload[:1] == PARTLY_ERASED_PREFIX:
            return self.decode_payload(RAW_ENTRY_DECODER).list_batch_indexes()
        return range(self.row_count)

    def decode_payload(
        self, decoder: "msgspec.msgpack.Decoder[_Decoded]", part: msgspec.Raw | None = None
    ) -> _Decoded:
        """Decode the payload, or an undecoded `part` of it. Raise TamperedError if it is malformed."""
        try:
            decoded = decoder.decode(self.payload if part is None else part)
        except (msgspec.DecodeError, TypeError):
            raise TamperedError(f"Entry {self.id} cannot be read. Run `rulewood decisions verify`.") from None
        if isinstance(decoded, LogEntry) and len(decoded.request_id) > MAX_REQUEST_ID_LENGTH:
            decoded.request_id = truncate_request_id(decoded.request_id)  # Release 0.1.0 has no limit.
        return decoded


def to_epoch_microseconds(time: datetime) -> int:
    """Convert `time` to microseconds since the Unix epoch. A naive time is in UTC."""
    return (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)


def build_entry_filters(
    name: str, version: int | None, since: datetime | None, until: datetime | None
) -> list[ColumnElement[bool]]:
    """Build the WHERE conditions for a model's decisions in the period [`since`, `until`)."""
    columns = entries_table.c
    filters = [columns.name == name, IS_ANSWER]
    filters += [] if version is None else [columns.version == version]
    filters += [] if since is None else [columns.microseconds >= to_epoch_microseconds(since)]
    return filters + ([] if until is None else [columns.microseconds < to_epoch_microseconds(until)])


def build_start_filters(microseconds: int, writer: str, sequence: int) -> list[ColumnElement[bool]]:
    """Build the WHERE conditions for the given entry and those that follow it in time order."""
    keys = [entries_table.c[name] for name in TIME_ORDER_COLUMNS]
    return [keys[0] >= microseconds, tuple_(*keys) >= (microseconds, writer, sequence)]


def force_index_scans(connection: Connection) -> None:
    """Prevent PostgreSQL from choosing a full scan or JIT for a long IN list, in this transaction."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")


def read_request_entries(
    database: Database, name: str, request_keys: Sequence[str], since: int
) -> dict[str, list[EntryMetadata]]:
    """Return the model's entries from `since`, in epoch microseconds, by request key and in time order."""
    entries: defaultdict[str, list[EntryMetadata]] = defaultdict(list)
    for start in range(0, len(request_keys), _KEY_BATCH_SIZE):
        query = METADATA_QUERY.where(
            entries_table.c.request_key.in_(request_keys[start : start + _KEY_BATCH_SIZE]),
            entries_table.c.microseconds >= since,
            IS_ANSWER,
        )
        with raise_gc_threshold(), database.begin_snapshot() as connection:
            force_index_scans(connection)
            for row in connection.execute(query):
                if row[0] == name:
                    entries[row[-1]].append(EntryMetadata(*row[1:]))
    return {key: sorted(key_entries) for key, key_entries in entries.items()}


def read_partly_erased_indexes(
    database: Database, entries: Iterable[EntryMetadata]
) -> dict[tuple[str, int], Sequence[int]]:
    """Return the remaining batch indexes of those `entries` that have erased rows, by writer and sequence."""
    columns, sequences_by_writer = entries_table.c, defaultdict(set)
    for entry in entries:
        if entry.kind != EntryKind.RECORD:
            sequences_by_writer[entry.writer].add(entry.sequence)
    has_prefix = func.substr(columns.payload, 1, 1, type_=columns.payload.type) == PARTLY_ERASED_PREFIX
    return {
        (writer, row.sequence): batch_indexes
        for writer, sequences in sequences_by_writer.items()
        for page in iter_pages(
            database,
            columns.writer == writer,
            columns.sequence.in_(sequences),
            has_prefix,
            order_by=["sequence"],
        )
        for row in page
        if (batch_indexes := row.batch_indexes) and row.decode_payload(RAW_ENTRY_DECODER).erased_rows
    }


def find_latest_rows_start(
    connection: Connection, max_rows: int, *conditions: ColumnElement[bool]
) -> tuple[list[ColumnElement[bool]], int]:
    """Find where the latest `max_rows` decisions that satisfy `conditions` begin.

    Returns:
        The conditions that select their entries, and the number of leading rows to skip in the first entry.
        These are `[]` and 0 if there are fewer than `max_rows` decisions.
    """
    keys = [entries_table.c[name] for name in TIME_ORDER_COLUMNS]
    query = (
        select(*keys, entries_table.c.row_count).where(*conditions).order_by(*(key.desc() for key in keys))
    )
    limited_query = query.limit(min(max_rows, 2**62)).execution_options(yield_per=_MAX_PAGE_ENTRIES)
    with connection.execute(limited_query) as result:
        remaining = max_rows
        for *start, row_count in result:
            if (remaining := remaining - row_count) <= 0:
                return build_start_filters(*start), -remaining
    return [], 0


def iter_pages(
    database: Database,
    *conditions: ColumnElement[bool],
    order_by: Sequence[str] = TIME_ORDER_COLUMNS,
    descending: bool = False,
) -> Iterator[list[EntryRow]]:
    """Yield non-empty pages of the entries that satisfy `conditions`, sorted by the unique key `order_by`."""
    keys, payload_size = [entries_table.c[name] for name in order_by], func.length(entries_table.c.payload)
    # Drivers buffer the entire result, so large payloads are fetched only after the page is truncated.
    query = select(
        *list(entries_table.c)[:-1],
        case((payload_size <= _MAX_INLINE_PAYLOAD_BYTES, entries_table.c.payload)),
        payload_size,
    ).order_by(*(key.desc() if descending else key for key in keys))
    page_query, limit = query, 64
    while True:
        with raise_gc_threshold(), database.begin_snapshot() as connection:
            rows = connection.execute(page_query.where(*conditions).limit(limit)).all()
            page = load_large_payloads(connection, _truncate_page(rows))
        if page:
            yield page
        if len(page) == len(rows) < limit:
            return
        last_key = tuple(page[-1][entries_table.c.keys().index(name)] for name in order_by)
        # The redundant bound on the first key lets every database use its index. It precedes the other
        # conditions because SQLite starts its index scan from the first bound in the query.
        if descending:
            page_query = query.where(keys[0] <= last_key[0], tuple_(*keys) < last_key)
        else:
            page_query = query.where(keys[0] >= last_key[0], tuple_(*keys) > last_key)
        limit = min(4 * len(page), _MAX_PAGE_ENTRIES)


def _truncate_page(result_rows: Sequence[Any]) -> list[EntryRow]:
    """Return the leading rows, up to the first that reaches `_MAX_PAGE_ROWS` or `_MAX_PAGE_BYTES`."""
    page, row_count, byte_count = [], 0, 0
    for result_row in result_rows:
        page.append(row := tuple.__new__(EntryRow, result_row[:-1]))
        row_count += row.row_count if isinstance(row.row_count, int) else 0  # SQLite does not enforce types.
        byte_count += result_row[-1] if result_row[-1] < PAYLOAD_CHUNK_BYTES else _MAX_PAGE_BYTES // 2
        if row_count >= _MAX_PAGE_ROWS or byte_count >= _MAX_PAGE_BYTES:
            break
    return page


def load_large_payloads(connection: Connection, page: list[EntryRow]) -> list[EntryRow]:
    """Fetch the payloads and overflow chunks that the page query omitted. Modify and return `page`."""
    indexes_by_writer: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for index, row in enumerate(page):
        if row.payload is None:
            indexes_by_writer[row.writer][row.sequence] = index
    for writer, indexes in indexes_by_writer.items():
        entry_filters = entries_table.c.writer == writer, entries_table.c.sequence.in_(indexes)
        for sequence, payload in connection.execute(
            select(entries_table.c.sequence, entries_table.c.payload).where(*entry_filters)
        ):
            chunks = [payload]
            if len(payload) == PAYLOAD_CHUNK_BYTES:
                chunk_filters = overflow_table.c.writer == writer, overflow_table.c.sequence == sequence
                chunks += connection.scalars(
                    select(overflow_table.c.payload).where(*chunk_filters).order_by(overflow_table.c.part)
                )
            page[indexes[sequence]] = page[indexes[sequence]]._replace(payload=b"".join(chunks))
    return page
