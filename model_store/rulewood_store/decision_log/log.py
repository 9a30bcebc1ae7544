"""The decision log's public API, available as `Store.decisions`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import TYPE_CHECKING

from sqlalchemy import ColumnElement, exists, func, select

from rulewood.errors import OptionError
from rulewood.model import Model
from rulewood_store.database.identity import StoreIdentity, read_identity
from rulewood_store.database.tables import versions_table
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log import erasure, hash_chains, ingestion, outcomes, retention, sampling
from rulewood_store.decision_log.entries import ChainedEntry, LoggedRecord, decode_entry
from rulewood_store.decision_log.erasure import Erasure
from rulewood_store.decision_log.hash_chains import ChainHead, VerificationResult
from rulewood_store.decision_log.outcomes import UnmatchedId
from rulewood_store.decision_log.pagination import (
    IS_ANSWER,
    build_entry_filters,
    iter_pages,
    to_epoch_microseconds,
)
from rulewood_store.decision_log.retries import RetryResolver, select_batch_indexes
from rulewood_store.decision_log.rewriting import has_table, vacuum_sqlite_file
from rulewood_store.decision_log.search import Decision, DecisionFinder
from rulewood_store.decision_log.tables import entries_table, subjects_table, writers_table
from rulewood_store.decision_log.unpacking import UnpackedDecision, unpack_entry
from rulewood_store.errors import NotFoundError
from rulewood_store.references import LIVE, Reference, check_name
from rulewood_store.registry import versions
from rulewood_store.registry.digests import ModelCache

if TYPE_CHECKING:
    from rulewood_store.decision_log.frames import DecisionFrameIterator

MAX_RETENTION_DAYS = 365_000
_MODEL_CACHE_SIZE = 8
_OUTCOME_BATCH_SIZE = 2000


class DecisionStore:
    """Searches, exports, verifies and prunes a store's decision log. Use it through `Store.decisions`.

    A naive `datetime` argument is interpreted as UTC.
    """

    def __init__(self, database: Database, load_model: Callable[[Reference], Model]) -> None:
        self._database = database
        self.model = ModelCache(database, load_model, _MODEL_CACHE_SIZE)
        """Load a version by model name and version number, through an LRU cache of eight models."""
        self._has_subject_tables = False
        self._finder = DecisionFinder(database, self.model)
        self.identity: StoreIdentity | None = None
        """The identity that journals name, as of the last `Store.load` or `refresh_identity`."""

    def refresh_identity(self) -> None:
        """Read `identity` from the database."""
        if self._database.exists():
            with self._database.begin_snapshot() as connection:
                self.identity = read_identity(connection)

    def has_writer(self, writer: str) -> bool:
        """Return whether the log has a hash chain.

        Args:
            writer: The id of the chain's writer.

        Returns:
            True if the chain exists, even if it is fully pruned.
        """
        return self._has_row(writers_table.c.writer == writer)

    def has_logged_version(self, entry: ChainedEntry) -> bool:
        """Return whether the store has a version with the model name and number of an entry.

        Args:
            entry: An entry of a journal.

        Returns:
            True if the version exists.
        """
        decoded = decode_entry(entry.payload)
        return self._has_row(
            versions_table.c.name == decoded.model_name, versions_table.c.number == decoded.version
        )

    def _has_row(self, *conditions: ColumnElement[bool]) -> bool:
        """Return whether the store exists and has a row that satisfies `conditions`."""
        if not self._database.exists():
            return False
        with self._database.begin_snapshot() as connection:
            return bool(connection.scalar(select(exists().where(*conditions))))

    def record_loss(self, writer: str, last_sequence: int) -> None:
        """Record that a chain has entries that cannot be appended, so that `verify` reports them.

        Args:
            writer: The id of the chain's writer.
            last_sequence: The highest sequence number that the chain is known to have reached.
        """
        with self._database.begin_write() as connection:
            ingestion.record_loss(connection, writer, last_sequence)

    def append_entries(self, writer: str, entries: Sequence[ChainedEntry]) -> None:
        """Append entries to a writer's hash chain in one transaction, skipping those that are already stored.

        Args:
            writer: The id of the process that wrote the entries.
            entries: The encoded entries and their chain hashes, in sequence order.
        """
        if not self._has_subject_tables:  # This avoids decoding each entry twice.
            with self._database.begin_snapshot() as connection:
                self._has_subject_tables = has_table(connection, subjects_table)
        if not self._has_subject_tables and any(decode_entry(payload).subject_ids for payload, _ in entries):
            self._database.create_schema(needs_latest=True)
            self._has_subject_tables = True
        if entries:
            with self._database.begin_write() as connection:
                ingestion.append_entries(connection, writer, entries)

    def find(
        self, id_or_request_id: str, limit: int = 100_000, model_filter: Callable[[str], bool] = bool
    ) -> list[Decision]:
        """Find decisions by decision id, batch id, request id or subject id.

        Args:
            id_or_request_id: A batch id matches all of its rows, and a request id matches every attempt.
            limit: The maximum number of decisions to return.
            model_filter: Takes a model name, and returns whether to include its decisions.

        Returns:
            The matching decisions, oldest first, or an empty list.

        Raises:
            TamperedError: If a matching entry cannot be decoded.
        """
        return (
            self._finder.find_decisions(id_or_request_id, limit, model_filter)
            if self._database.exists()
            else []
        )

    def find_by_subject(
        self, subject_id: str, limit: int = 100_000, model_filter: Callable[[str], bool] = bool
    ) -> list[Decision]:
        """Find the decisions of one subject.

        Args:
            subject_id: A caller's subject id, or a lookup's key.
            limit: The maximum number of decisions to return.
            model_filter: Takes a model name, and returns whether to include its decisions.

        Returns:
            The subject's decisions, oldest first, or an empty list.
        """
        if not self._database.exists():
            return []
        return self._finder.find_subject_decisions(subject_id, limit, model_filter)

    def erase(self, subject_id: str) -> Erasure:
        """Permanently remove a subject's values from its decisions so far, including unshipped ones.

        Args:
            subject_id: A caller's subject id, or a lookup's key.

        Returns:
            The stored record of the erasure. Call `vacuum` to remove the old bytes from a SQLite file.

        Raises:
            OptionError: If `subject_id` is empty.
            NotFoundError: If the store is empty.
            TamperedError: If an entry of the subject cannot be decoded. The others are erased.
        """
        if not subject_id:
            raise OptionError("`subject` must be a subject id of at least 1 character, got ''.")
        self._require_store()
        self._database.create_schema(needs_latest=True)
        return erasure.erase_subject(self._database, subject_id)

    def vacuum(self) -> bool:
        """Rebuild a SQLite store's file and truncate its WAL. Do nothing on another database.

        Returns:
            False if another connection or a full disk prevented it, so that deleted bytes may remain.
        """
        return not self._database.exists() or vacuum_sqlite_file(self._database)

    def list_erasures(self, subject_id: str | None = None) -> list[Erasure]:
        """List the records of erasures.

        Args:
            subject_id: A subject id, or None for all subjects.

        Returns:
            The records, oldest first.
        """
        return erasure.list_erasures(self._database, subject_id) if self._database.exists() else []

    def get_retention(self) -> dict[str, int]:
        """Read the stored retention periods.

        Returns:
            The number of days, by model name. A model without a period is omitted.
        """
        return retention.read_retention_days(self._database) if self._database.exists() else {}

    def set_retention(self, name: str, days: int | None) -> None:
        """Store a model's retention period, which `prune` applies.

        Args:
            name: The model name.
            days: The number of days for which decisions are kept, or None to remove the period.

        Raises:
            OptionError: If `days` is out of range.
            NotFoundError: If the model does not exist.
        """
        if days is not None and not 0 <= days <= MAX_RETENTION_DAYS:
            raise OptionError(f"`days` must be from 0 to {MAX_RETENTION_DAYS:,}, got {days}.")
        self._require_model(name)
        self._database.create_schema(needs_latest=True)
        with self._database.begin_write() as connection:
            retention.write_retention_days(connection, name, days)

    def recent(self, name: str, limit: int = 20) -> list[Decision]:
        """List a model's latest decisions, without retries that repeat a record and its answer.

        Args:
            name: The model name.
            limit: The maximum number of decisions to return.

        Returns:
            The decisions, newest first.

        Raises:
            StoreError: If `name` is not a valid model name.
        """
        check_name(name)
        return self._finder.list_recent(name, limit) if self._database.exists() else []

    def iter_latest_records(
        self, model: Model, name: str, version: int, since: datetime, max_records: int
    ) -> Iterator[LoggedRecord]:
        """Iterate over a version's latest decisions without importing Polars.

        Only the model's newest 50,000 entries are searched.

        Args:
            model: The loaded version.
            name: The model name.
            version: The version number.
            since: The start of the period, inclusive.
            max_records: The maximum number of decisions.

        Returns:
            An iterator over the fields and answer of each decision, oldest first.
        """

        def load_model(model_name: str, number: int) -> Model:
            """Return the loaded version, or load another one."""
            return model if number == version else self.model(model_name, number)

        return sampling.iter_latest_records(
            self._database, load_model, name, version, to_epoch_microseconds(since), max_records
        )

    def count(self, name: str) -> int:
        """Count a model's logged decisions. Retries are included, so that the query reads only an index.

        Args:
            name: The model name.

        Returns:
            The number of decisions over all versions. Each row of a batch counts as one.

        Raises:
            StoreError: If `name` is not a valid model name.
        """
        check_name(name)
        if not self._database.exists():
            return 0
        query = select(func.sum(entries_table.c.row_count)).where(entries_table.c.name == name, IS_ANSWER)
        with self._database.begin_snapshot() as connection:
            return int(connection.scalar(query) or 0)

    def frames(
        self,
        name: str,
        *,
        version: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        retries: bool = False,
        most: int | None = None,
    ) -> "DecisionFrameIterator":
        """Stream a model's decisions as Polars data frames, in time order.

        Args:
            name: The model name.
            version: A version number, or None for all versions.
            since: The start of the period, inclusive.
            until: The end of the period, exclusive.
            retries: Whether to include duplicates: retries with the same request id, record and answer.
            most: The maximum number of decisions. The latest are selected.

        Returns:
            An iterator that yields at least one frame. All frames have the same schema.

        Raises:
            OptionError: If `most` is less than 1.
            NotFoundError: If the model or version does not exist.
        """
        # Deferred, because a server must not import Polars.
        from rulewood_store.decision_log.frames import DecisionFrameIterator

        check_name(name)
        if most is not None and most < 1:
            raise OptionError(f"`most` must be at least 1, got {most}.")
        self._require_store()
        with self._database.begin_snapshot() as connection:
            default_version = versions.find_version_row(
                connection, Reference(name, LIVE if version is None else version)
            )["number"]
        return DecisionFrameIterator(
            self._database, self.model, name, version, since, until, retries, most, default_version
        )

    def iter_decisions(
        self,
        name: str,
        *,
        version: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[UnpackedDecision]:
        """Iterate over a model's decisions in time order, without duplicate retries.

        Args:
            name: The model name.
            version: A version number, or None for all versions.
            since: The start of the period, inclusive.
            until: The end of the period, exclusive. The default is the current time.

        Returns:
            An iterator over the decisions, each with its record as the caller sent it.

        Raises:
            NotFoundError: If the model does not exist.
        """
        self._require_model(name)
        pages = iter_pages(
            self._database,
            *build_entry_filters(name, version, since, until or datetime.now(UTC)),
        )
        rows = RetryResolver(self._database, self.model, name).iter_statuses(pages)
        return chain.from_iterable(
            unpack_entry(self.model(name, row.version), row, select_batch_indexes(row, statuses))
            for row, statuses in rows
        )

    def record_outcomes(self, name: str, pairs: Sequence[tuple[str, str]]) -> list[UnmatchedId]:
        """Store the observed outcomes of decisions, replacing any that were stored earlier.

        Args:
            name: The model name.
            pairs: Pairs of a decision id or request id, and an outcome.

        Returns:
            The ids that do not identify exactly one record of the model, and whether each is ambiguous.

        Raises:
            NotFoundError: If the store is empty.
        """
        check_name(name)
        self._require_store()
        unmatched, resolver = [], RetryResolver(self._database, self.model, name)
        # Short transactions avoid blocking the servers that ship log entries.
        for start in range(0, len(pairs), _OUTCOME_BATCH_SIZE):
            unmatched += outcomes.record_outcomes(
                self._database, resolver, name, pairs[start : start + _OUTCOME_BATCH_SIZE]
            )
        return unmatched

    def get_outcomes(self, name: str, version: int, first: datetime, last: datetime) -> dict[str, str]:
        """Read the observed outcomes of a version's decisions in a period.

        Args:
            name: The model name.
            version: The version number.
            first: The earliest decision time, inclusive.
            last: The latest decision time, inclusive.

        Returns:
            The outcomes by decision id. Decisions without an outcome are omitted.
        """
        with self._database.begin_snapshot() as connection:
            return outcomes.read_outcomes_between(
                connection, name, version, to_epoch_microseconds(first), to_epoch_microseconds(last)
            )

    def verify(self, heads: Mapping[str, ChainHead] | None = None) -> VerificationResult:
        """Verify every hash chain, to detect entries that were altered, inserted or removed.

        Args:
            heads: The `heads` of an earlier result. Without them, a fully rewritten chain passes.

        Returns:
            The entry counts, the current chain heads and any integrity errors.

        Raises:
            NotFoundError: If the store is empty.
        """
        self._require_store()
        return hash_chains.verify_chains(self._database, heads or {})

    def prune(self, before: datetime | None = None, *, name: str | None = None, force: bool = False) -> int:
        """Permanently remove expired entries and their outcomes, so that every chain still verifies.

        Args:
            before: Entries older than this time expire. A model's stored retention period takes precedence,
                unless `name` is set. If None, only the stored periods apply.
            name: The only model to prune, or None for all models.
            force: Whether to remove entries that fail verification too.

        Returns:
            The number of entries removed. A batch is one entry.

        Raises:
            OptionError: If `before` is None and no stored retention period applies.
            NotFoundError: If the store is empty, or the model does not exist.
            TamperedError: If an entry to remove fails verification and `force` is not set.
        """
        self._require_store()
        now, default_cutoff = datetime.now(UTC), to_epoch_microseconds(before) if before else 0
        cutoffs = {
            model_name: to_epoch_microseconds(now - timedelta(days))
            for model_name, days in self.get_retention().items()
            if name in (None, model_name)
        }
        if name is not None:
            self._require_model(name)
            cutoffs, default_cutoff = {name: default_cutoff} if before else cutoffs, 0
        if not (before or cutoffs):
            raise OptionError(
                "No stored retention period applies. Set `older_than`, or run `rulewood decisions retention`."
            )
        return hash_chains.prune_chains(self._database, default_cutoff, cutoffs, force)

    def _require_model(self, name: str) -> None:
        """Raise NotFoundError if the store has no model `name`."""
        check_name(name)
        self._require_store()
        with self._database.begin_snapshot() as connection:
            versions.require_model(connection, name)

    def _require_store(self) -> None:
        """Raise NotFoundError if the store's schema has not been created."""
        if not self._database.exists():
            raise NotFoundError(f"There is no decision log. The store at {self._database.location} is empty.")
