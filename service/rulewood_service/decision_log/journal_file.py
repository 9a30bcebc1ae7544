"""The name and layout of a journal file, and a reader that continues after damaged bytes.

A file starts with a magic number and the chain hash that precedes its first entry. Each frame is an entry's
length, the length again, its chain hash and its payload.
"""

import re
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from struct import Struct
from typing import NamedTuple, Self

from rulewood_store.database.identity import StoreIdentity
from rulewood_store.decision_log.commitments import compute_chain_hash
from rulewood_store.decision_log.entries import (
    INITIAL_CHAIN_HASH,
    ChainedEntry,
    decode_entry,
)

JOURNAL_SUFFIX, TEMPORARY_SUFFIX, DAMAGED_SUFFIX = ".journal", ".journal-new", ".damaged"
MAGIC = b"RWJ1"
FRAME_HEADER = Struct("<II32s")

_FILE_HEADER_BYTES = len(MAGIC) + len(INITIAL_CHAIN_HASH)
_SECTOR_BYTES = 512
_MAX_TRAILING_ZERO_BYTES = 8
_MIN_MATCHING_HASH_BYTES = 16
_SHORT_ARRAY_MARKER = 0x9  # The high four bits of a payload's first byte.
# Two equal nonzero lengths, a hash, and the MessagePack marker of a short array.
_FRAME_PATTERN = re.compile(rb"(?!\0{4})(.{4})\1.{32}[\x90-\x9f]", re.DOTALL)
_NAME_PATTERN = re.compile(r"(\w+)\.(\d+)\.\w+(?:\.(\w+(?:-\w+)+))?")


class JournalName(NamedTuple):
    """The fields of `WRITER.SEQUENCE.RANDOM.STORE.journal`, which damage to the contents cannot change."""

    writer: str
    first_sequence: int
    store_identity: StoreIdentity | None
    """None if the name has no STORE part, as in release 0.1.0."""

    @classmethod
    def parse_path(cls, path: Path) -> Self | None:
        """Parse the name of `path`, or return None if it is not a journal file's."""
        if not (match := _NAME_PATTERN.fullmatch(path.stem)):
            return None
        store_id, *database_keys = (match[3] or "").split("-")
        identity = StoreIdentity(store_id, tuple(database_keys)) if store_id else None
        return cls(match[1], int(match[2]), identity)

    def create_file_name(self) -> str:
        """Format a unique file name."""
        identity = self.store_identity
        store_part = f".{'-'.join([identity.store_id, *identity.database_keys])}" if identity else ""
        return f"{self.writer}.{self.first_sequence:016}.{secrets.token_hex(3)}{store_part}{JOURNAL_SUFFIX}"


class JournalReader:
    """Iterates over the entries of `data`, a journal file's contents, whose chain hashes verify.

    A damaged length or hash is repaired from the rest of its frame, and an entry with a damaged payload is
    skipped. A truncated or zero-filled tail is not damage, because its flush never returned.
    If `checksum`, the CRC-32 that the writer computed, matches `data`, the hashes are not recomputed.
    The attributes are final when the iteration ends.
    """

    def __init__(self, data: bytes, first_sequence: int, checksum: int | None = None) -> None:
        self._is_verified = checksum is not None and zlib.crc32(data) == checksum
        self._data, self._first_sequence = data, first_sequence
        self.is_damaged = False
        self.last_sequence = first_sequence - 1
        """The sequence number of the last entry, even if lost. A lower bound if frames are destroyed."""
        self.lost_entry_count = 0

    def __iter__(self) -> Iterator[ChainedEntry]:
        data, offset = self._data, _FILE_HEADER_BYTES
        chain_hash = data[len(MAGIC) : offset]
        if len(data) < offset and MAGIC.startswith(data[: len(MAGIC)]):
            return
        if self._first_sequence == 1 and chain_hash != INITIAL_CHAIN_HASH:
            chain_hash, self.is_damaged = INITIAL_CHAIN_HASH, True
        self.is_damaged |= not data.startswith(MAGIC)
        unpack_header, header_bytes, is_resuming = FRAME_HEADER.unpack_from, FRAME_HEADER.size, False
        while (start := offset + header_bytes) <= len(data):
            size, repeated_size, stored_hash = unpack_header(data, offset)
            payload = data[start : start + size]
            if self._is_verified or (
                size == repeated_size and compute_chain_hash(chain_hash, payload) == stored_hash
            ):
                entry = tuple.__new__(ChainedEntry, (payload, stored_hash))
            elif repaired_entry := self._repair_frame(offset, chain_hash):
                entry, self.is_damaged = repaired_entry, True
            elif self._is_torn_tail(offset):
                break
            else:
                self._add_lost_entries(1)
                offset, chain_hash, is_resuming = self._find_next_frame(offset), stored_hash, True
                continue
            if is_resuming:
                self._add_lost_entries(decode_entry(entry.payload).sequence - self.last_sequence - 1)
                is_resuming = False
            self.last_sequence += 1
            offset, chain_hash = start + len(entry.payload), entry.chain_hash
            yield entry
        if self.last_sequence < self._first_sequence and not data.startswith(MAGIC):
            self._add_lost_entries(1)

    def _add_lost_entries(self, entry_count: int) -> None:
        """Count the next `entry_count` entries as lost."""
        self.is_damaged = True
        self.last_sequence += entry_count
        self.lost_entry_count += entry_count

    def _read_lengths(self, offset: int) -> tuple[int, int]:
        """Return both copies of the payload length in the frame at `offset`."""
        return FRAME_HEADER.unpack_from(self._data, offset)[:2]

    def _repair_frame(self, offset: int, previous_hash: bytes) -> ChainedEntry | None:
        """Return the entry at `offset` if, with either length, its hash matches most of the stored hash."""
        *sizes, stored_hash = FRAME_HEADER.unpack_from(self._data, offset)
        start = offset + FRAME_HEADER.size
        for size in set(sizes):
            chain_hash = compute_chain_hash(previous_hash, payload := self._data[start : start + size])
            if sum(map(int.__eq__, chain_hash, stored_hash)) >= _MIN_MATCHING_HASH_BYTES:
                return ChainedEntry(payload, chain_hash)
        return None

    def _is_torn_tail(self, offset: int) -> bool:
        """Return whether the file ends, or is zero-filled to its end, from within the frame at `offset`."""
        size, repeated_size = self._read_lengths(offset)
        start, written_bytes = offset + FRAME_HEADER.size, len(self._data.rstrip(b"\0"))
        if written_bytes <= start:
            return True
        if size != repeated_size or self._data[start] >> 4 != _SHORT_ARRAY_MARKER:
            return False
        end = start + size
        # A payload can end with a few zero bytes, so they show a torn write only if they start a sector.
        if end == len(self._data) and end - written_bytes <= _MAX_TRAILING_ZERO_BYTES:
            return -written_bytes % _SECTOR_BYTES < end - written_bytes
        return written_bytes < end

    def _find_next_frame(self, offset: int) -> int:
        """Return the offset of the frame after the damaged one at `offset`, or else the file size."""
        size, repeated_size = self._read_lengths(offset)
        if size == repeated_size and 0 < size <= len(self._data) - offset - FRAME_HEADER.size:
            return offset + FRAME_HEADER.size + size
        match = _FRAME_PATTERN.search(self._data, offset + 1)
        return match.start() if match else len(self._data)
