"""The local journal: files of hash-chained entries that have not been shipped to the store yet.

The writer holds a lock on an open file, so a file that can be locked is either complete or belongs to a
writer that has exited.
"""

import fcntl
import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rulewood_service.decision_log.directories import fsync_path
from rulewood_service.decision_log.journal_file import FRAME_HEADER, MAGIC, TEMPORARY_SUFFIX, JournalName
from rulewood_store.database.identity import StoreIdentity
from rulewood_store.decision_log.commitments import encode_chained_entry
from rulewood_store.decision_log.entries import (
    INITIAL_CHAIN_HASH,
    EntryBody,
    EntryKind,
    SubjectIds,
    format_decision_id,
)

_MAX_FILE_BYTES = 2**26


class ClosedJournalError(Exception):
    """An entry was appended after the journal was closed."""


class Journal:
    """A writer of one hash chain to files in `directory`. With `sync`, a flush reaches the disk.

    Each new file names the store that `get_identity` returns, which must not block.
    One thread at a time appends and flushes. Any thread can rotate or close it.
    """

    writer_id: str
    _sequence: int
    _chain_hash: bytes

    def __init__(self, directory: Path, sync: bool, get_identity: Callable[[], StoreIdentity | None]) -> None:
        self._directory, self._sync, self._get_identity = directory, sync, get_identity
        self._lock = threading.Lock()
        self._start_chain()
        self._descriptor: int | None = None
        self._file_size, self._is_closed = 0, False
        self._file_name, self._file_checksum = "", 0
        self._unflushed_frames: list[bytes] = []
        self.bytes_written = 0
        """The total size of all entries flushed so far."""

    def append_entry(
        self,
        name: str,
        version: int,
        request_id: str,
        kind: EntryKind,
        row_count: int,
        body: EntryBody,
        subject_ids: SubjectIds = "",
        timestamp_us: int = 0,
    ) -> str:
        """Buffer an entry, and return its decision ID. No caller may see that ID before `flush` returns."""
        sequence, timestamp_us = self._sequence + 1, timestamp_us or time.time_ns() // 1000
        payload, self._chain_hash = encode_chained_entry(
            self._chain_hash,
            sequence,
            timestamp_us,
            name,
            version,
            request_id,
            kind,
            row_count,
            body,
            subject_ids,
        )
        self._sequence = sequence
        self._unflushed_frames += FRAME_HEADER.pack(len(payload), len(payload), self._chain_hash), payload
        return format_decision_id(self.writer_id, sequence)

    @property
    def unflushed_entry_count(self) -> int:
        return len(self._unflushed_frames) // 2

    def flush(self) -> None:
        """Write the buffered entries with one system call, and with `sync` wait until they are on disk.

        After an error, none of them is kept, and a new chain starts so that their IDs are never reused.

        Raises:
            ClosedJournalError: If the journal is closed.
            OSError: If the write fails.
        """
        first_sequence = self._sequence - self.unflushed_entry_count + 1
        data, self._unflushed_frames = b"".join(self._unflushed_frames), []
        with self._lock:
            if self._is_closed:
                raise ClosedJournalError
            try:
                if self._descriptor is None:
                    self._descriptor = self._create_file(first_sequence, data)
                else:
                    _write_all(self._descriptor, data)
            except OSError:
                if self._descriptor is not None:
                    with suppress(OSError):
                        os.ftruncate(self._descriptor, self._file_size)
                        os.fsync(self._descriptor)
                self._close_file()
                self._start_chain()
                raise
            self._flushed_chain_hash = self._chain_hash
            self._file_checksum = zlib.crc32(data, self._file_checksum)
            self._file_size, self.bytes_written = self._file_size + len(data), self.bytes_written + len(data)
            if self._file_size > _MAX_FILE_BYTES:
                self._close_file()

    def rotate_file(self) -> dict[str, int]:
        """Close the current file, if any, so that it can be shipped. Return its CRC-32 by file name."""
        with self._lock:
            checksums = {} if self._descriptor is None else {self._file_name: self._file_checksum}
            self._close_file()
        return checksums

    def close(self) -> None:
        """Close the current file and reject further entries.

        A call can outlive its server, and must not open a file that would never be closed.
        """
        self._is_closed = True
        self.rotate_file()

    def _start_chain(self) -> None:
        """Start a new hash chain under a new writer ID."""
        self.writer_id = f"{int(time.time()):08x}{secrets.token_hex(6)}"
        self._sequence = 0
        self._chain_hash = self._flushed_chain_hash = INITIAL_CHAIN_HASH

    def _create_file(self, sequence: int, data: bytes) -> int:
        """Create and lock a file of the frames `data`, numbered from `sequence`. Return its descriptor."""
        path = (
            self._directory / JournalName(self.writer_id, sequence, self._get_identity()).create_file_name()
        )
        # Use a temporary name until the file is locked, so that no shipper treats it as an orphan.
        temporary_path = path.with_suffix(TEMPORARY_SUFFIX)
        descriptor = os.open(
            temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DSYNC * self._sync, 0o600
        )
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            header = MAGIC + self._flushed_chain_hash
            _write_all(descriptor, header + data)
            self._file_name, self._file_size, self._file_checksum = path.name, len(header), zlib.crc32(header)
            temporary_path.rename(path)
            if self._sync:
                fsync_path(self._directory)
        except OSError:
            with suppress(OSError):
                os.ftruncate(descriptor, 0)  # A shipper may have opened the file.
            for created_path in temporary_path, path:
                with suppress(OSError):
                    created_path.unlink()
            os.close(descriptor)
            raise
        return descriptor

    def _close_file(self) -> None:
        """Close the current file, if any, which releases its lock."""
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):  # The descriptor is released even on error, and shipping must continue.
                os.close(descriptor)


def _write_all(descriptor: int, data: bytes) -> None:
    """Write `data`, continuing after short writes."""
    written_bytes = os.write(descriptor, data)
    while written_bytes < len(data):
        written_bytes += os.write(descriptor, memoryview(data)[written_bytes:])
