"""The identity of a store, which does not depend on its URL and needs no table of its own."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from rulewood_store.database.tables import versions_table

_ID_LENGTH, _DATABASE_KEY_LENGTH = 16, 8


class StoreIdentity(NamedTuple):
    """A store's id, and the keys that distinguish it from its copies."""

    store_id: str
    """A prefix of the first version's seal, which covers the time of publication. A copy has the same id."""
    database_keys: tuple[str, ...]
    """Hashes of the database name, or of a SQLite file's path and inode. One database keeps at least one."""


def read_identity(connection: Connection) -> StoreIdentity | None:
    """Read the identity of the connected store, or return None if it has no version."""
    seal = connection.scalar(select(versions_table.c.seal).order_by(versions_table.c.id).limit(1))
    if seal is None:
        return None
    if connection.dialect.name == "sqlite":
        path = connection.exec_driver_sql("PRAGMA database_list").all()[0].file
        names = [path, Path(path).stat().st_ino] if path else [path]
    else:
        is_postgresql = connection.dialect.name == "postgresql"
        names = [connection.scalar(select(func.current_database() if is_postgresql else func.database()))]
    return StoreIdentity(
        "".join(filter(str.isalnum, str(seal)))[:_ID_LENGTH],  # The id is used in file names.
        tuple(hashlib.sha256(repr(name).encode()).hexdigest()[:_DATABASE_KEY_LENGTH] for name in names),
    )
