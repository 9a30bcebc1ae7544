"""Decision log settings."""

from dataclasses import dataclass

from rulewood.options import option


@dataclass(frozen=True)
class LogSettings:
    """Decision log."""

    journal: str | None = option(None, "The directory for journal files not yet shipped to the store.")
    journal_sync: bool = option(True, "Flush each decision to disk before its response (the default).")
    no_log: bool = option(False, "Disable the decision log.")
