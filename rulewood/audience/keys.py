"""Normalization, validation and duplicate detection for customer keys, which are compared as text."""

from collections.abc import Iterable
from contextlib import ExitStack
from tempfile import TemporaryFile

import numpy as np
import polars as pl

from rulewood.audience.key_hash import MAX_KEY_LENGTH
from rulewood.data.spool import cast_to_text
from rulewood.errors import DataError, truncate_repr

_WHITESPACE = " \t\n\r\u00a0\u3000"
_BUCKET_COUNT = 32


def normalize_keys(series: pl.Series) -> pl.Series:
    """Convert keys to text and strip whitespace. Null becomes '' and the float 7.0 becomes '7'."""
    if series.dtype.is_float():
        texts = cast_to_text(series.fill_nan(None)).str.strip_suffix(".0")
    else:
        texts = cast_to_text(series).str.strip_chars(_WHITESPACE)
    return texts.fill_null("").alias("key")


def read_validated_keys(series: pl.Series, row_offset: int) -> pl.Series:
    """Return the normalized keys of a batch that starts at `row_offset` in its table.

    Raises:
        DataError: A key is missing or longer than `MAX_KEY_LENGTH`.
    """
    keys = normalize_keys(series)
    if len(invalid_rows := (~keys.str.len_chars().is_between(1, MAX_KEY_LENGTH)).arg_true()):
        problem = f"is longer than {MAX_KEY_LENGTH} characters" if keys[invalid_rows[0]] else "is missing"
        raise DataError(f"The key {series.name!r} {problem} in row {row_offset + invalid_rows[0] + 1:,}.")
    return keys


class DuplicateKeyDetector:
    """Detects duplicate keys, and tracks the maximum key length and the key bounds.

    Hashes are spilled to temporary bucket files, so that only one bucket is in memory at a time.
    """

    def __init__(self, stack: ExitStack) -> None:
        self._buckets = [stack.enter_context(TemporaryFile()) for _ in range(_BUCKET_COUNT)]  # noqa: SIM115
        self.max_key_length = 0
        self.key_bounds = pl.Series("key", dtype=pl.String)
        """The minimum and maximum key."""

    def add(self, keys: pl.Series) -> None:
        """Record a batch of normalized keys."""
        hashes = np.sort(keys.hash().to_numpy())
        edges = np.searchsorted(
            hashes, np.arange(1, _BUCKET_COUNT, dtype=np.uint64) * (2**64 // _BUCKET_COUNT)
        )
        for bucket, bucket_hashes in zip(self._buckets, np.split(hashes, edges), strict=True):
            bucket.write(bucket_hashes.tobytes())
        self.max_key_length = max(self.max_key_length, int(keys.str.len_chars().to_numpy().max(initial=0)))
        candidates = pl.concat([self.key_bounds, keys])
        self.key_bounds = pl.Series("key", [candidates.min(), candidates.max()], pl.String)

    def validate_unique_keys(self, column_name: str, key_batches: Iterable[pl.Series]) -> None:
        """Raise DataError if a key occurs more than once.

        `key_batches` is a second pass over the key column. It is consumed only if two hashes are equal.
        """
        colliding_hashes: list[int] = []
        for bucket in self._buckets:
            bucket.seek(0)
            hashes = np.sort(np.frombuffer(bucket.read(), np.uint64))
            colliding_hashes += hashes[1:][hashes[1:] == hashes[:-1]][:1].tolist()
        if not colliding_hashes:
            return
        hash_filter = pl.Series(colliding_hashes, dtype=pl.UInt64).implode()
        keys = pl.concat(
            batch.filter(batch.hash().is_in(hash_filter)) for batch in map(normalize_keys, key_batches)
        )
        if len(duplicates := keys.filter(keys.is_duplicated())):
            raise DataError(
                f"The key {column_name!r} is {truncate_repr(duplicates[0])} in more than one row. "
                "Keep one row for each customer."
            )
