"""Find the decisions that repeat a request: those with the same model, request id and record.

A version's answer to a record is deterministic, so two such attempts have the same answer if they have the
same version. Only the payloads of entries that share a request id are read. An entry that may be a lookup
without key digests is never a retry, because equal records may then belong to different customers.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from enum import StrEnum
from itertools import chain, groupby
from typing import NamedTuple, TypeAlias

from sqlalchemy import ColumnElement, exists, or_, select

from rulewood.model import Model
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.entries import EntryKind, LoggedRecord, encode_entry, get_logged_features
from rulewood_store.decision_log.pagination import (
    IS_ANSWER,
    EntryMetadata,
    EntryRow,
    iter_pages,
    read_request_entries,
)
from rulewood_store.decision_log.tables import entries_table, outcomes_table
from rulewood_store.decision_log.unpacking import list_subject_ids, may_be_keyless_lookup, unpack_entry

ModelLoader: TypeAlias = Callable[[str, int], Model]

_QUERY_BATCH_SIZE = 2000
_MIN_CACHED_ENTRIES = 8


class RetryStatus(StrEnum):
    """The relation of a decision to the other attempts with the same model, request id and record."""

    DUPLICATE = "duplicate"
    SUPERSEDED = "superseded"
    REVISED = "revised"

    @property
    def description(self) -> str:
        """A sentence that explains the status."""
        return {
            RetryStatus.DUPLICATE: "Another attempt has the same answer, and represents this one in reports.",
            RetryStatus.SUPERSEDED: "A later retry of this record got a different answer.",
            RetryStatus.REVISED: "An earlier attempt of this record got a different answer.",
        }[self]


class Attempt(NamedTuple):
    """One decision: an entry, and the index of a row in it. Attempts sort in time order."""

    entry: EntryMetadata
    batch_index: int


class RequestAttempts(NamedTuple):
    """The decisions of one model that share a request id, grouped by record."""

    entries: list[EntryMetadata]
    """The entries, in time order."""
    record_count: int
    """The number of distinct records."""
    groups: dict[Attempt, list[Attempt]]
    """For each attempt of a repeated record, all attempts of that record in time order."""
    statuses: dict[tuple[str, int], dict[int, RetryStatus]]
    """The statuses by writer and sequence number, then by batch index. Most decisions have none."""


class _EntryDigests(NamedTuple):
    """The concatenated 16-byte digests of an entry's rows."""

    record_digests: bytes = b""
    identity_digests: bytes = b""
    may_be_keyless_lookup: bool = False
    batch_indexes: Sequence[int] = ()


class RetryResolver:
    """Groups a model's decisions into attempts. It caches frequent request ids, so use it for one scan."""

    def __init__(self, database: Database, load_model: ModelLoader, name: str, since: int = 0) -> None:
        """Create a resolver that ignores the attempts before `since`, in epoch microseconds."""
        self._database, self._load_model, self._name, self._since = database, load_model, name, since
        self._cache: dict[str, RequestAttempts] = {}

    def iter_statuses(
        self, pages: Iterable[list[EntryRow]]
    ) -> Iterator[tuple[EntryRow, dict[int, RetryStatus]]]:
        """Yield each entry of `pages`, which are sorted by time, with its statuses by batch index."""
        for page in pages:
            yield from zip(page, self.get_statuses(page), strict=True)

    def get_statuses(self, page: Sequence[EntryRow]) -> list[dict[int, RetryStatus]]:
        """Return the statuses by batch index for each entry of `page`, which is sorted by time."""
        requests = self.resolve_requests(self._find_shared_keys(page))
        return [
            request.statuses.get((row.writer, row.sequence), {})
            if (request := requests.get(row.request_key or ""))
            else {}
            for row in page
        ]

    def resolve_requests(self, request_keys: Set[str]) -> dict[str, RequestAttempts]:
        """Return the attempts for each of `request_keys` that the model's log contains."""
        requests = {key: self._cache[key] for key in request_keys if key in self._cache}
        entries_by_key = read_request_entries(
            self._database, self._name, list(request_keys - requests.keys()), self._since
        )
        shared = {key: entries for key, entries in entries_by_key.items() if len(entries) > 1}
        digests = self._read_digests(shared)
        labeled = self._read_labeled_decisions(chain.from_iterable(shared.values()))
        for key, entries in entries_by_key.items():
            if key in shared:
                requests[key] = _group_attempts(entries, digests, labeled)
                if len(entries) >= _MIN_CACHED_ENTRIES:
                    self._cache[key] = requests[key]
            else:
                requests[key] = RequestAttempts(entries, entries[0].row_count, {}, {})
        return requests

    def find_latest_start(
        self, max_rows: int, *conditions: ColumnElement[bool]
    ) -> tuple[EntryRow, int] | None:
        """Find where the latest `max_rows` decisions that satisfy `conditions` begin, excluding duplicates.

        Returns:
            The first entry and the number of its decisions to skip, or None if there are fewer decisions.
        """
        for row, statuses in self.iter_statuses(iter_pages(self._database, *conditions, descending=True)):
            if (max_rows := max_rows - len(select_batch_indexes(row, statuses))) <= 0:
                return row, -max_rows
        return None

    def _find_shared_keys(self, page: Sequence[EntryRow]) -> set[str]:
        """Return the request keys in `page` that more than one entry of the model has."""
        if not (page_keys := {row.request_key for row in page if row.request_key}):
            return set()
        first_time, last_time = sorted((page[0].microseconds, page[-1].microseconds))
        entry, other = entries_table.c, entries_table.alias().c
        query = select(entry.request_key).where(
            entry.name == self._name,
            entry.microseconds.between(first_time, last_time),
            exists().where(
                other.request_key == entry.request_key,
                other.name == entry.name,
                or_(other.sequence != entry.sequence, other.writer != entry.writer),
                other.kind != int(EntryKind.DISAGREEMENT),
            ),
        )
        with self._database.begin_snapshot() as connection:
            return page_keys.intersection(connection.scalars(query))

    def _read_digests(
        self, entries_by_key: dict[str, list[EntryMetadata]]
    ) -> dict[tuple[str, int], _EntryDigests]:
        """Return each entry's concatenated record digests and identity digests, by writer and sequence.

        Versions log different fields, so an identity digest covers only those that all versions of the
        request id log. It is empty if the request id has one version, or if no field is common.
        """
        common_fields: dict[str | None, frozenset[str]] = {}
        fields_by_versions: dict[frozenset[int], frozenset[str]] = {}
        for key, entries in entries_by_key.items():
            if len(versions := frozenset(entry.version for entry in entries)) > 1:
                if versions not in fields_by_versions:
                    models = (self._load_model(self._name, version) for version in versions)
                    fields_by_versions[versions] = frozenset.intersection(
                        *(frozenset(get_logged_features(model)) for model in models)
                    )
                common_fields[key] = fields_by_versions[versions]
        digests, columns = {}, entries_table.c
        for writer, sequences in _iter_sequence_batches(chain.from_iterable(entries_by_key.values())):
            filters = columns.writer == writer, columns.sequence.in_(sequences), IS_ANSWER
            for row in chain.from_iterable(iter_pages(self._database, *filters, order_by=["sequence"])):
                model, field_names = (
                    self._load_model(row.name, row.version),
                    common_fields.get(row.request_key),
                )
                record_digests, identity_digests = [], []
                decisions = unpack_entry(model, row, row.batch_indexes)
                for decision, subject_id in zip(decisions, list_subject_ids(row), strict=True):
                    record = decision.logged_record
                    record_digests.append(_hash_record(record, subject_id, record.fields))
                    if field_names:
                        # The fields of a lookup depend on its models, and its key identifies the customer.
                        identity_digests.append(
                            _hash_record(record, subject_id, () if record.offer else field_names)
                        )
                digests[writer, row.sequence] = _EntryDigests(
                    b"".join(record_digests),
                    b"".join(identity_digests),
                    may_be_keyless_lookup(row),
                    row.batch_indexes,
                )
        return digests

    def _read_labeled_decisions(self, entries: Iterable[EntryMetadata]) -> set[tuple[str, int, int]]:
        """Return the writer, sequence number and batch index of the decisions that have an outcome."""
        columns, labeled = outcomes_table.c, set()
        for writer, sequences in _iter_sequence_batches(entries):
            query = select(columns.sequence, columns.place).where(
                columns.writer == writer, columns.sequence.in_(sequences)
            )
            with self._database.begin_snapshot() as connection:
                labeled |= {
                    (writer, sequence, max(index, 0)) for sequence, index in connection.execute(query)
                }
        return labeled


def select_batch_indexes(row: EntryRow, statuses: dict[int, RetryStatus]) -> Sequence[int]:
    """Return the batch indexes of the decisions in `row` that are not duplicates."""
    indexes = row.batch_indexes
    if not statuses:
        return indexes
    return [index for index in indexes if statuses.get(index) is not RetryStatus.DUPLICATE]


def _iter_sequence_batches(entries: Iterable[EntryMetadata]) -> Iterator[tuple[str, list[int]]]:
    """Yield each writer with batches of the sequence numbers of its `entries`."""
    for writer, keys in groupby(
        sorted((entry.writer, entry.sequence) for entry in entries), lambda key: key[0]
    ):
        sequences = [sequence for _, sequence in keys]
        for start in range(0, len(sequences), _QUERY_BATCH_SIZE):
            yield writer, sequences[start : start + _QUERY_BATCH_SIZE]


def _hash_record(record: LoggedRecord, subject_id: str, field_names: Collection[str]) -> bytes:
    """Return a 16-byte digest of the subject id, the lookup key and the fields in `field_names`.

    It does not depend on the transport: field order, integer or float type, and the form of a missing value.
    """
    fields = sorted(
        (name, float(value) if type(value) is int and abs(value) <= 2**53 else value)
        for name, value in record.fields.items()
        if name in field_names and value not in (None, "") and value == value  # NaN is unequal to itself.
    )
    key_digest = record.offer.key_digest if record.offer else None
    return hashlib.blake2b(encode_entry((subject_id, key_digest, fields)), digest_size=16).digest()


def _iter_row_keys(digests: bytes) -> Iterator[bytes]:
    """Yield each row's digest and occurrence number, because equal rows of one batch are not retries."""
    counts: Counter[bytes] = Counter()
    for start in range(0, len(digests), 16):
        counts[digest := digests[start : start + 16]] += 1
        yield digest + counts[digest].to_bytes(4)


def _group_attempts(
    entries: list[EntryMetadata],
    digests: dict[tuple[str, int], _EntryDigests],
    labeled: Set[tuple[str, int, int]],
) -> RequestAttempts:
    """Group the decisions of one request id by record, and assign their statuses."""
    # An answer is the list of attempts that have the same version and record.
    answers_by_version: defaultdict[int, dict[bytes, list[Attempt]]] = defaultdict(dict)
    answers_by_identity: defaultdict[bytes, list[list[Attempt]]] = defaultdict(list)
    answers_by_record: list[list[list[Attempt]]] = []
    for entry in entries:
        record_digests, identity_digests, _, batch_indexes = digests.get(
            (entry.writer, entry.sequence), _EntryDigests()
        )
        identity_keys = _iter_row_keys(identity_digests)
        for batch_index, record_key in zip(batch_indexes, _iter_row_keys(record_digests), strict=True):
            identity_key = next(identity_keys, None)
            if not (answer := answers_by_version[entry.version].setdefault(record_key, [])):
                if identity_key:
                    answers_by_identity[identity_key].append(answer)
                else:
                    answers_by_record.append([answer])
            answer.append(Attempt(entry, batch_index))
    for answers in answers_by_identity.values():
        # Two answers of one version are different records, so the identity does not determine a record.
        is_unique = len({answer[0].entry.version for answer in answers}) == len(answers)
        answers_by_record += [answers] if is_unique else [[answer] for answer in answers]

    request = RequestAttempts(entries, len(answers_by_record), {}, {})
    for candidates in answers_by_record:
        answers = [
            attempts
            for answer in candidates
            if (
                attempts := [
                    attempt
                    for attempt in answer
                    if not digests[attempt.entry.writer, attempt.entry.sequence].may_be_keyless_lookup
                ]
            )
        ]
        if len(group := sorted(chain.from_iterable(answers))) <= 1:
            continue
        request.groups.update(dict.fromkeys(group, group))
        for answer in answers:
            # The attempt that has the outcome represents the answer, or else the latest attempt does.
            representative = max(
                reversed(answer),
                key=lambda attempt: (
                    (attempt.entry.writer, attempt.entry.sequence, attempt.batch_index) in labeled
                ),
            )
            for attempt in answer:
                if attempt is not representative:
                    status = RetryStatus.DUPLICATE
                elif len(answers) > 1:
                    status = RetryStatus.REVISED if answer[-1] is group[-1] else RetryStatus.SUPERSEDED
                else:
                    continue
                entry_key = attempt.entry.writer, attempt.entry.sequence
                request.statuses.setdefault(entry_key, {})[attempt.batch_index] = status
    return request
