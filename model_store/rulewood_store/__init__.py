"""A SQL model registry with immutable versions, aliases, alias history and a decision log."""

from rulewood_store.errors import (
    IncompatibleError,
    NoModelError,
    NotFoundError,
    StoreError,
    StoreUnavailableError,
    TamperedError,
)
from rulewood_store.references import CHALLENGER, LIVE, SHADOW, Reference, check_name
from rulewood_store.registry.aliases import Move
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store

__all__ = [
    "CHALLENGER",
    "LIVE",
    "SHADOW",
    "IncompatibleError",
    "Move",
    "NoModelError",
    "NotFoundError",
    "Reference",
    "Store",
    "StoreError",
    "StoreUnavailableError",
    "TamperedError",
    "Version",
    "check_name",
]
