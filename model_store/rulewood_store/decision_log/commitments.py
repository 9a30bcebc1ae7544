"""Chain hashes that commit to salted digests of an entry's values, so that the values can be removed.

    chain hash     = SHA-256(previous hash, sequence, time, model, version, entry digest)
    entry digest   = SHA-256(subject keys, content digest), or the content digest if there is no subject
    content digest = SHA-256(payload), which includes a random salt

With one subject id for each row, the content digest covers one salted digest for each row instead. Erasure
keeps a digest and drops its salt, so the digest cannot confirm a guess of the values. An entry of release
0.1.0 has no salt, and its chain hash is SHA-256(previous hash, payload).
"""

import os
from collections.abc import Sequence, Set
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np

from rulewood_store.decision_log.entries import (
    UNSALTED_PREFIX,
    EntryBody,
    EntryKind,
    LogEntry,
    LoggedColumns,
    SerializedArray,
    SubjectIds,
    decode_entry,
    encode_entry,
)

_SALT_BYTES = _KEY_BYTES = 16
_DIGEST_BYTES = 32
_SALT_POOL_BYTES = 2**14

_decode_raw_list = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_columns = msgspec.msgpack.Decoder(LoggedColumns).decode
_decode_bytes = msgspec.msgpack.Decoder(bytes).decode

_salt_pool: list[bytes] = []
os.register_at_fork(after_in_child=_salt_pool.clear)


def hash_subject_id(subject_id: str) -> bytes:
    """Return the 16-byte key that represents `subject_id` in the index and in erasure records."""
    return sha256(b"subject:" + subject_id.encode("utf-8", "surrogatepass")).digest()[:_KEY_BYTES]


def encode_chained_entry(
    previous_hash: bytes,
    sequence: int,
    timestamp: int,
    name: str,
    version: int,
    request_id: str,
    kind: EntryKind,
    row_count: int,
    body: EntryBody,
    subject_ids: SubjectIds,
) -> tuple[bytes, bytes]:
    """Encode a `LogEntry` with a new salt, and return its payload and its chain hash."""
    try:
        salt = _salt_pool.pop()
    except IndexError:
        salt = _refill_salt_pool()
    fields = sequence, timestamp, name, version, request_id, kind, row_count, body, salt, subject_ids
    if not isinstance(subject_ids, str):
        payload = encode_entry((*fields, os.urandom(_SALT_BYTES * row_count)))
        return payload, compute_chain_hash(previous_hash, payload)
    digest = sha256(payload := encode_entry(fields)).digest()
    if subject_ids:
        digest = sha256(hash_subject_id(subject_ids) + digest).digest()
    return payload, sha256(previous_hash + encode_entry(fields[:4]) + digest).digest()


def compute_chain_hash(previous_hash: bytes, payload: bytes) -> bytes:
    """Return the chain hash of `payload`. A malformed payload gets a hash that matches no valid entry."""
    if payload[:1] != UNSALTED_PREFIX:
        try:
            entry = decode_entry(payload)
            header = entry.sequence, entry.timestamp_microseconds, entry.model_name, entry.version
            return sha256(previous_hash + encode_entry(header) + _digest_entry(entry, payload)).digest()
        except (msgspec.DecodeError, ValueError, TypeError, IndexError):
            pass
    digest = sha256(previous_hash)
    digest.update(payload)
    return digest.digest()


def list_subject_keys(entry: LogEntry[msgspec.Raw]) -> set[bytes]:
    """Return the keys of the subjects whose values `entry` holds."""
    subject_ids = [entry.subject_ids] if isinstance(entry.subject_ids, str) else entry.subject_ids
    return {hash_subject_id(subject_id) for subject_id in subject_ids if subject_id}


def list_erased_keys(entry: LogEntry[msgspec.Raw]) -> set[bytes]:
    """Return the keys of the subjects whose values were erased from `entry`."""
    if entry.kind == EntryKind.ERASED:
        return set(_split_bytes(_decode_bytes(entry.body)[:-_DIGEST_BYTES], _KEY_BYTES)) or {b""}
    return {commitment[:_KEY_BYTES] for commitment in entry.erased_rows.values()}


def erase_subjects(payload: bytes, subject_keys: Set[bytes]) -> tuple[bytes, list[int]]:
    """Remove the values of `subject_keys` from an entry, without changing its chain hash.

    Returns:
        The new payload, and the batch indexes of the removed rows.
    """
    entry = decode_entry(payload)
    if subject_keys.isdisjoint(list_subject_keys(entry)):
        return payload, []
    subject_ids, batch_indexes = entry.subject_ids, entry.list_batch_indexes()
    if isinstance(subject_ids, str):
        retained = []
    else:
        retained = [row for row, text in enumerate(subject_ids) if hash_subject_id(text) not in subject_keys]
    if not retained:
        return _encode_tombstone(entry, EntryKind.ERASED, _build_commitment(entry, payload)), batch_indexes
    removed = sorted(set(batch_indexes).difference(batch_indexes[row] for row in retained))
    commitments, salts = _commit_rows(entry)[1], _split_bytes(entry.row_salts, _SALT_BYTES)
    body: list[msgspec.Raw] | LoggedColumns
    if entry.kind == EntryKind.COLUMNS:
        body = _decode_columns(entry.body)
        for arrays in (body.fields, body.result, body.outputs or {}):
            arrays.update({name: _select_rows(array, retained) for name, array in arrays.items()})
    else:
        records = _decode_raw_list(entry.body)
        body = [records[row] for row in retained]
    erased_entry = msgspec.structs.replace(
        entry,
        row_count=len(retained),
        body=body,
        subject_ids=[subject_ids[row] for row in retained],
        row_salts=b"".join(salts[row] for row in retained),
        erased_rows=entry.erased_rows | {index: commitments[index] for index in removed},
    )
    return encode_entry(erased_entry), removed


def expire_entry(payload: bytes, header: LogEntry[Any]) -> bytes:
    """Return the tombstone of an expired entry. Its body is empty if `payload` has no salted digest."""
    try:
        digest = b"" if payload[:1] == UNSALTED_PREFIX else _digest_entry(decode_entry(payload), payload)
    except (msgspec.DecodeError, ValueError, TypeError, IndexError):
        digest = sha256(payload).digest()
    return _encode_tombstone(header, EntryKind.EXPIRED, digest)


def is_unlinked_tombstone(entry: LogEntry[msgspec.Raw]) -> bool:
    """Return whether `entry` replaces an expired entry of release 0.1.0, whose hash cannot be recomputed."""
    return entry.kind == EntryKind.EXPIRED and not _decode_bytes(entry.body)


def _refill_salt_pool() -> bytes:
    """Refill the pool and return one salt. A system call for each entry would release the GIL."""
    salt, *salts = _split_bytes(os.urandom(_SALT_POOL_BYTES), _SALT_BYTES)
    _salt_pool.extend(salts)
    return salt


def _split_bytes(data: bytes, size: int) -> list[bytes]:
    """Split `data` into chunks of `size` bytes."""
    return [data[start : start + size] for start in range(0, len(data), size)]


def _encode_tombstone(entry: LogEntry[Any], kind: EntryKind, body: bytes) -> bytes:
    """Encode an entry that has only the sequence number, time, model and version of `entry`, and `body`."""
    header = entry.sequence, entry.timestamp_microseconds, entry.model_name, entry.version
    return encode_entry((*header, "", kind, 0, body, b""))


def _digest_entry(entry: LogEntry[msgspec.Raw], payload: bytes) -> bytes:
    """Return the entry digest. Raise ValueError if a tombstone holds anything besides its digests."""
    if entry.kind < EntryKind.ERASED:
        commitment = _build_commitment(entry, payload)
        return sha256(commitment).digest() if entry.subject_ids else commitment
    body = _decode_bytes(entry.body)
    if payload != _encode_tombstone(entry, entry.kind, body):
        raise ValueError("The tombstone has other fields than its digests.")
    return sha256(body).digest() if entry.kind == EntryKind.ERASED else body


def _build_commitment(entry: LogEntry[msgspec.Raw], payload: bytes) -> bytes:
    """Return the subject keys of `entry`, followed by its content digest."""
    if isinstance(entry.subject_ids, str):
        return b"".join(list_subject_keys(entry)) + sha256(payload).digest()
    layout, commitments = _commit_rows(entry)
    content = encode_entry((entry.salt, entry.request_id, entry.kind, layout, commitments))
    return b"".join([commitment[:_KEY_BYTES] for commitment in commitments]) + sha256(content).digest()


def _commit_rows(entry: LogEntry[msgspec.Raw]) -> tuple[object, list[bytes]]:
    """Return the column layout of a batch, and the subject key and salted digest of each original row."""
    layout: object = None
    rows: Sequence[object]
    if entry.kind == EntryKind.COLUMNS:
        body = _decode_columns(entry.body)
        groups = body.fields, body.result, body.outputs or {}
        layout = (
            [[(name, array.dtype, array.shape[:-1]) for name, array in group.items()] for group in groups],
            body.are_reasons_requested,
            body.outputs is None,
        )
        rows = list(zip(*(_list_rows(array) for group in groups for array in group.values()), strict=True))
    else:
        rows = _decode_raw_list(entry.body)
    salts, commitments = _split_bytes(entry.row_salts, _SALT_BYTES), dict(entry.erased_rows)
    for index, salt, subject_id, row in zip(
        entry.list_batch_indexes(), salts, entry.subject_ids, rows, strict=True
    ):
        digest = sha256(encode_entry((salt, subject_id, row))).digest()
        commitments[index] = hash_subject_id(subject_id) + digest
    return layout, [commitments[index] for index in sorted(commitments)]


def _list_rows(array: SerializedArray) -> list[Any]:
    """Return the decoded value of each row of `array`, whose last axis is the rows."""
    elements: list[Any] = array.to_numpy().T.tolist()
    return elements if array.dictionary is None else [array.dictionary[index] for index in elements]


def _select_rows(array: SerializedArray, rows: list[int]) -> SerializedArray:
    """Return the `rows` of `array`, without the dictionary values that only other rows use."""
    elements, dictionary = array.to_numpy()[..., rows], array.dictionary
    if dictionary is not None:
        used_indexes, elements = np.unique(elements, return_inverse=True)
        dictionary = [dictionary[index] for index in used_indexes.tolist()]
    elements = np.ascontiguousarray(elements, array.dtype)
    return SerializedArray(array.dtype, elements.shape, elements.data, dictionary)
