"""Empty a machine's journal directory for an erasure, by shipping its files."""

import time
from pathlib import Path

from rulewood_service.decision_log.directories import resolve_journal_directory
from rulewood_service.decision_log.journal_file import DAMAGED_SUFFIX
from rulewood_service.decision_log.shipper import JournalShipper
from rulewood_store import Store

_LOCK_TIMEOUT_SECONDS, _POLL_INTERVAL_SECONDS = 5, 0.1


def drain_journal(store: Store, journal: str | None, subject_id: str) -> list[Path]:
    """Ship and delete the store's journal files, waiting for those that a running server has open.

    Args:
        store: The model store.
        journal: The journal directory, or None for the one that a server uses by default.
        subject_id: The subject that is being erased.

    Returns:
        The files that remain and contain `subject_id`, because they are damaged or could not be shipped.
    """
    shipper = JournalShipper(store, resolve_journal_directory(store, journal))
    store.decisions.refresh_identity()
    paths, deadline = shipper.list_pending_files(), time.monotonic() + _LOCK_TIMEOUT_SECONDS
    shipper.ship_files()
    while (
        paths := [path for path in paths if _contains_text(path, subject_id)]
    ) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
        shipper.ship_files()
    return paths + [
        path for path in shipper.list_pending_files(DAMAGED_SUFFIX) if _contains_text(path, subject_id)
    ]


def _contains_text(path: Path, text: str) -> bool:
    """Return whether the file at `path` exists and contains `text`. An unreadable file may contain it."""
    try:
        return text.encode(errors="replace") in path.read_bytes()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
