"""Create SQLite files that only their owner can read."""

import os
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL

from rulewood.utils.database import get_backend_name


def create_private_sqlite_file(url: URL) -> None:
    """Create an empty file with mode 0600, if connecting to `url` would create a SQLite file.

    SQLite gives the same mode to the file's rollback journal, WAL and shared-memory files.
    """
    path = url.database or ""
    if get_backend_name(url) != "sqlite" or url.query.get("mode", "rwc") != "rwc" or "vfs" in url.query:
        return
    if "uri" in url.query and path.startswith("file:"):
        path = unquote(urlsplit(path).path)
    if path not in ("", ":memory:"):
        with suppress(OSError):  # Either the file exists, or connecting will report the error.
            os.close(os.open(os.path.realpath(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
