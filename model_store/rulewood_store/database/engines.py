"""The library's database engine functions, configured to raise `StoreError`."""

from functools import partial

from rulewood.utils import database
from rulewood.utils.database import OPERATION_TIMEOUT_SECONDS, get_sqlite_path, redact_url
from rulewood_store.errors import StoreError

__all__ = ["OPERATION_TIMEOUT_SECONDS", "get_sqlite_path", "open_engine", "parse_url", "redact_url"]

_STORE_ROLE = database.DatabaseRole("store", StoreError)

parse_url = partial(database.parse_url, role=_STORE_ROLE)
open_engine = partial(database.open_engine, role=_STORE_ROLE)
