"""Ships complete journal files from any process to the store that they name, and then deletes them."""

import fcntl
import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from rulewood_service.decision_log.directories import (
    fsync_path,
    get_sqlite_journal_directory,
    is_directory_in_use,
    list_other_directories,
)
from rulewood_service.decision_log.journal_file import (
    DAMAGED_SUFFIX,
    JOURNAL_SUFFIX,
    TEMPORARY_SUFFIX,
    JournalName,
    JournalReader,
)
from rulewood_store import Store
from rulewood_store.decision_log.entries import ChainedEntry

SHIP_BATCH_BYTES = 2**22
_TEMPORARY_FILE_TTL_SECONDS = _COPY_WARNING_AGE_SECONDS = 60
_SHUTDOWN_STALL_TIMEOUT_SECONDS = 10

_log = logging.getLogger(__name__)


class JournalShipper:
    """Moves the journal files of `store` from `journal_directory` into it, and leaves other stores' files."""

    def __init__(self, store: Store, journal_directory: Path) -> None:
        self._store, self._journal_directory = store, journal_directory
        self.failure_count = self.lost_entry_count = self._shipped_batch_count = 0
        self._has_warned_of_copy = False
        self.failed_writers: set[str] = set()
        """The IDs of the writers whose files failed to ship in the last attempt."""

    def list_pending_files(self, suffix: str = JOURNAL_SUFFIX) -> list[Path]:
        """List the files with `suffix` that name no other store, by writer and sequence number."""
        identity = self._store.decisions.identity
        return [
            path
            for path in sorted(self._journal_directory.glob(f"*{suffix}"))
            if (name := JournalName.parse_path(path))
            and not (identity and name.store_identity and name.store_identity.store_id != identity.store_id)
        ]

    def ship_files(
        self, own_writers: Collection[str] = (), checksums: Mapping[str, int] | None = None
    ) -> None:
        """Ship the store's files. Skip locked ones, except those of `own_writers`.

        `checksums` has the CRC-32 of files that this process wrote, by name, which is a faster verification.
        """
        last_error, failed_writers, is_identity_current = None, set(), False
        for writer, files in groupby(self._list_candidate_files(), lambda file: file[0].writer):
            try:
                if not is_identity_current:
                    self._store.decisions.refresh_identity()
                    is_identity_current = True
                # A writer's files must ship in order, so stop at the first locked one.
                all(
                    self._ship_file(name, path, writer in own_writers, (checksums or {}).get(path.name))
                    for name, path in files
                    if self._belongs_to_store(name, path)
                )
            except Exception as error:
                last_error = error
                failed_writers.add(writer)
                self.failure_count += 1
        if last_error and not self.failed_writers:
            # Log only the type, because a database error message can contain record values.
            _log.warning(
                "Shipping to the store failed (%s). Decisions remain in %s until it succeeds.",
                type(last_error).__name__,
                self._journal_directory,
            )
        elif self.failed_writers and not last_error:
            _log.info("Shipping decisions to the store has resumed.")
        self.failed_writers = failed_writers
        if last_error:
            self._fsync_pending_files()
        # A stale temporary file belongs to a writer that was killed before its first entry.
        for path in self._journal_directory.glob(f"*{TEMPORARY_SUFFIX}"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _TEMPORARY_FILE_TTL_SECONDS:
                    path.unlink()

    def flush_on_shutdown(self, writers: Collection[str]) -> None:
        """Ship the remaining files, waiting for the locks on those of `writers`.

        Give up if no batch ships for `_SHUTDOWN_STALL_TIMEOUT_SECONDS`, so that an unresponsive store cannot
        block shutdown.
        """
        thread = threading.Thread(
            target=self.ship_files, args=(writers,), name="rulewood-last-shipment", daemon=True
        )
        thread.start()
        previous_batch_count = -1
        while thread.is_alive() and previous_batch_count < self._shipped_batch_count:
            previous_batch_count = self._shipped_batch_count
            thread.join(_SHUTDOWN_STALL_TIMEOUT_SECONDS)
        if thread.is_alive():
            self._fsync_pending_files()
            _log.warning(
                "The store is not responding. Decisions remain in %s for the next server.",
                self._journal_directory,
            )

    def _fsync_pending_files(self) -> None:
        """Flush the unshipped files to disk, so that they survive power loss during a long outage."""
        for path in [*self.list_pending_files(), self._journal_directory]:
            with suppress(OSError):
                fsync_path(path)

    def _list_candidate_files(self) -> list[tuple[JournalName, Path]]:
        """List the files of the journal directory and of unused default directories, in shipping order."""
        paths = list(self._journal_directory.glob(f"*{JOURNAL_SUFFIX}"))
        for directory in list_other_directories(self._store, self._journal_directory):
            other_paths = list(directory.glob(f"*{JOURNAL_SUFFIX}"))
            if other_paths and not is_directory_in_use(directory):
                paths += other_paths
        paths.sort(key=lambda path: path.name)
        return [(name, path) for path in paths if (name := JournalName.parse_path(path))]

    def _belongs_to_store(self, name: JournalName, path: Path) -> bool:
        """Return whether the file at `path` holds decisions of this store, and not of another or a copy."""
        decisions = self._store.decisions
        if not name.store_identity:
            return decisions.has_writer(name.writer) or (
                path.parent == self._journal_directory and self._has_logged_version(name, path)
            )
        identity = decisions.identity
        if not identity or identity.store_id != name.store_identity.store_id:
            return False
        # The directory beside a SQLite file is moved, copied and restored with it.
        if path.parent == get_sqlite_journal_directory(self._store) or set(identity.database_keys) & set(
            name.store_identity.database_keys
        ):
            return True
        with suppress(OSError):
            age_seconds = time.time() - path.stat().st_mtime
            if age_seconds > _COPY_WARNING_AGE_SECONDS and not self._has_warned_of_copy:
                self._has_warned_of_copy = True
                _log.warning(
                    "%s was written for another copy of this store, and is not shipped. If this store "
                    "replaces that copy, move its files to %s and remove the store part of their names.",
                    path,
                    self._journal_directory,
                )
        return False

    def _has_logged_version(self, name: JournalName, path: Path) -> bool:
        """Return whether the store has the version of the file's first readable entry, or there is none."""
        try:
            entry = next(iter(JournalReader(path.read_bytes(), name.first_sequence)), None)
        except FileNotFoundError:  # Another worker shipped it.
            return False
        return entry is None or self._store.decisions.has_logged_version(entry)

    def _ship_file(self, name: JournalName, path: Path, wait_for_lock: bool, checksum: int | None) -> bool:
        """Ship and delete one file, or rename it if it is damaged. Return False if it is locked."""
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX if wait_for_lock else fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.stat()  # The previous lock holder may have shipped the file.
                reader = JournalReader(file.read(), name.first_sequence, checksum)
                for batch in _iter_batches(reader):
                    self._store.decisions.append_entries(name.writer, batch)
                    self._shipped_batch_count += 1
                if not reader.is_damaged:
                    path.unlink()
                    return True
                if reader.lost_entry_count:
                    self._store.decisions.record_loss(name.writer, reader.last_sequence)
                path.rename(path.with_suffix(DAMAGED_SUFFIX))
                self.lost_entry_count += reader.lost_entry_count
                _log.error(
                    "%s is damaged and renamed to %s. Its readable entries were shipped, and %d are lost.",
                    path,
                    DAMAGED_SUFFIX,
                    reader.lost_entry_count,
                )
        except BlockingIOError:
            return False
        except FileNotFoundError:  # Another worker shipped it.
            pass
        return True


def _iter_batches(entries: Iterable[ChainedEntry]) -> Iterator[list[ChainedEntry]]:
    """Yield `entries` in batches of about `SHIP_BATCH_BYTES`."""
    batch: list[ChainedEntry] = []
    batch_bytes = 0
    for entry in entries:
        batch.append(entry)
        if (batch_bytes := batch_bytes + len(entry.payload)) >= SHIP_BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    yield batch
