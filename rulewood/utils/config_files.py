"""The files that this process reads its configuration from, which no output may overwrite."""

import os
from contextlib import suppress
from pathlib import Path

from rulewood.errors import OptionError

STORE_FILE_VARIABLE = "RULEWOOD_STORE_FILE"

_FILE_VARIABLES = (
    STORE_FILE_VARIABLE,
    "PGPASSFILE",
    "PGSERVICEFILE",
    "PGSSLCERT",
    "PGSSLCRL",
    "PGSSLKEY",
    "PGSSLROOTCERT",
)
_LIBPQ_DEFAULT_PATHS = (
    "~/.pgpass",
    "~/.pg_service.conf",
    "~/.postgresql/postgresql.crt",
    "~/.postgresql/postgresql.key",
    "~/.postgresql/root.crl",
    "~/.postgresql/root.crt",
)
_origins_by_path = dict.fromkeys(_LIBPQ_DEFAULT_PATHS, "the PostgreSQL client")


def register_config_file(path: str, origin: str) -> None:
    """Protect `path` from this process's outputs. `origin` names what uses it, for the error message."""
    _origins_by_path[path] = origin


def validate_not_config_file(path: Path) -> None:
    """Raise OptionError if `path` is a registered file, or one that an environment variable configures."""
    variables_by_path = {os.environ[name]: name for name in _FILE_VARIABLES if name in os.environ}
    for config_path, origin in (_origins_by_path | variables_by_path).items():
        with suppress(OSError, RuntimeError):  # A file is absent, or there is no home directory.
            if Path(os.path.realpath(path)).samefile(Path(config_path).expanduser()):
                raise OptionError(
                    f"{path} is a configuration file, used by {origin}. Choose a different path."
                )
