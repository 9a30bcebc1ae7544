"""Reads of version digests, for caches. After a restore, a name and number can identify another model."""

from collections.abc import Callable, Collection
from functools import lru_cache
from time import monotonic
from typing import NamedTuple, TypeAlias

from sqlalchemy import Connection, and_, select, tuple_

from rulewood.model import Model
from rulewood_store.database.tables import aliases_table, versions_table
from rulewood_store.database.transactions import Database
from rulewood_store.references import CHALLENGER, Reference

VersionKey: TypeAlias = tuple[str, int]
"""A model name and a version number."""

_MAX_DIGEST_AGE_SECONDS = 0.1


class AliasSnapshot(NamedTuple):
    """The state of the store that a server polls."""

    aliases: dict[tuple[str, str], int]
    """The version number for each (model name, alias) pair."""
    traffic_fractions: dict[str, float]
    digests: dict[VersionKey, str]


def read_alias_snapshot(connection: Connection, cached_keys: Collection[VersionKey]) -> AliasSnapshot:
    """Read the aliases, with the digests of their versions and of those of `cached_keys` that exist."""
    snapshot, aliases, versions = AliasSnapshot({}, {}, {}), aliases_table.c, versions_table.c
    query = select(aliases.name, aliases.alias, aliases.number, aliases.share, versions.digest).outerjoin(
        versions_table, and_(versions.name == aliases.name, versions.number == aliases.number)
    )
    for name, alias, number, fraction, digest in connection.execute(query):
        snapshot.aliases[name, alias], snapshot.digests[name, number] = number, digest or ""
        if alias == CHALLENGER and fraction:
            snapshot.traffic_fractions[name] = fraction
    if unaliased_keys := [key for key in cached_keys if key not in snapshot.digests]:
        snapshot.digests.update(_read_digests(connection, unaliased_keys))
    return snapshot


def _read_digests(connection: Connection, keys: Collection[VersionKey]) -> dict[VersionKey, str]:
    """Return the digest of each of `keys` that exists."""
    versions = versions_table.c
    query = select(versions.name, versions.number, versions.digest).where(
        tuple_(versions.name, versions.number).in_(keys)
    )
    return {(name, number): digest for name, number, digest in connection.execute(query)}


class ModelCache:
    """An LRU cache of `max_size` models by digest, which is called with a model name and a version number.

    The digests are read again after any other transaction, so once for each page of log entries.
    """

    def __init__(self, database: Database, load_model: Callable[[Reference], Model], max_size: int) -> None:
        self._database = database
        self._load_model = lru_cache(max_size)(lambda name, number, _: load_model(Reference(name, number)))
        self._digests: dict[VersionKey, str] = {}
        self._transaction_count, self._expires_at = -1, 0.0

    def __call__(self, name: str, number: int) -> Model:
        digests, key = self._digests, (name, number)
        is_stale = self._transaction_count != self._database.transaction_count
        if (is_stale or key not in digests or monotonic() > self._expires_at) and self._database.exists():
            with self._database.begin_snapshot() as connection:
                digests = self._digests = _read_digests(connection, [*{*digests, key}])
            self._transaction_count = self._database.transaction_count
            self._expires_at = monotonic() + _MAX_DIGEST_AGE_SECONDS
        return self._load_model(name, number, digests.get(key))
