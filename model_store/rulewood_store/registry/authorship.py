"""The user and the timestamp that are recorded with each change to the store."""

import getpass
import os
from datetime import UTC, datetime

from rulewood_store.serialization.text import escape_text


def get_current_user() -> str:
    """Return `RULEWOOD_USER`, or else the operating system's user name or id, escaped for storage."""
    try:
        return escape_text(os.environ.get("RULEWOOD_USER") or getpass.getuser())
    except (KeyError, OSError):  # A container may run under a uid that has no user name.
        return f"uid {os.getuid()}"


def get_utc_now() -> datetime:
    """Return the current UTC time as a naive datetime, so that no database converts its time zone."""
    return datetime.now(UTC).replace(tzinfo=None)
