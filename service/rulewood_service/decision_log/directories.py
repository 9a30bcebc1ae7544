"""The location, creation and durability of journal directories."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from rulewood.errors import OptionError
from rulewood_store import Store

_URL_HASH_LENGTH = 16
_PROBE_BYTES = 2**14


def resolve_journal_directory(store: Store, journal: str | None) -> Path:
    """Return `journal`, or else `RULEWOOD_JOURNAL`, or else the default directory of `store`."""
    if directory := journal or os.environ.get("RULEWOOD_JOURNAL") or get_sqlite_journal_directory(store):
        return Path(directory).absolute()
    if not (state_directory := _get_state_directory()):
        raise OptionError(
            "The user has no home directory for the journal. Set `journal` to a writable directory."
        )
    return state_directory / hashlib.sha256(store.location.encode()).hexdigest()[:_URL_HASH_LENGTH]


def get_sqlite_journal_directory(store: Store) -> Path | None:
    """Return the default directory beside a SQLite store's file, or None for any other store."""
    return store.path and store.path.with_name(f"{store.path.name}-decisions")


def list_other_directories(store: Store, directory: Path) -> list[Path]:
    """If `directory` is a default, list the defaults that other URLs of `store` may have used."""
    if directory.parent == _get_state_directory():
        candidates = sorted(directory.parent.glob("[0-9a-f]" * _URL_HASH_LENGTH))
    elif store.path and directory == get_sqlite_journal_directory(store):
        target = store.path.resolve()
        candidates = [target.with_name(f"{target.name}-decisions")] if store.path.is_symlink() else []
    else:
        candidates = []
    return [candidate for candidate in candidates if candidate != directory]


def _get_state_directory() -> Path | None:
    """Return Rulewood's XDG state directory, or None if the user has no home directory."""
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "rulewood").absolute()
    except RuntimeError:
        return None


def create_directory(directory: Path) -> None:
    """Create `directory` and its parents if they are missing, and flush their directory entries to disk."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    # Flush existing parents too, because their creator may not have.
    for parent in directory.resolve().parents:
        if os.access(parent, os.R_OK | os.W_OK):
            fsync_path(parent)


def probe_directory(directory: Path, sync: bool) -> None:
    """Write a temporary file in `directory`, and with `sync` flush it. Raise OSError on failure."""
    with TemporaryFile(dir=directory) as file:
        file.write(bytes(_PROBE_BYTES))
        file.flush()
        if sync:
            os.fsync(file.fileno())


@contextmanager
def lock_directory(directory: Path, operation: int) -> Iterator[None]:
    """Hold the `flock` lock `operation` on `directory`. A running server holds a shared lock on its own."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def is_directory_in_use(directory: Path) -> bool:
    """Return whether a running server writes its journal to `directory`."""
    try:
        with lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except OSError:
        return True


def fsync_path(path: Path) -> None:
    """Flush the file or directory at `path` to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
