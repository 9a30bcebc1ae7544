"""Monitor a stored version from its logged decisions."""

from dataclasses import dataclass
from datetime import datetime

from rulewood.audit.monitoring import MonitoringReport
from rulewood_store.monitoring import monitor
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class VersionMonitoringResult:
    """The monitoring report of one version."""

    version: Version
    report: MonitoringReport


def monitor_version(
    store: Store,
    model: str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int | None = None,
) -> VersionMonitoringResult:
    """Resolve a reference, and report that version's drift, rule usage and calibration.

    Args:
        store: The model store.
        model: A reference to the version.
        since: The start of the period, inclusive. A naive time is in UTC.
        until: The end of the period, exclusive.
        limit: The maximum number of decisions to read, latest first.

    Returns:
        The version that `model` resolved to, and its report.

    Raises:
        NotFoundError: If `model` names no version.
    """
    version = store.version(model)
    report = monitor(store, str(version), since=since, until=until, most=limit)
    return VersionMonitoringResult(version, report)
