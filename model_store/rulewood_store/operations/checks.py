"""Run the audit checks on a stored version."""

from dataclasses import dataclass, replace

from rulewood.audit.checks import AuditReport, check
from rulewood.audit.safeguards import SAFEGUARDS_CHECK_NAME
from rulewood.data.sources import DataSource
from rulewood.model import Model
from rulewood_store.operations.versions import load_version
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class VersionCheckResult:
    """The audit of one version."""

    version: Version
    model: Model
    audit: AuditReport


def check_version(
    store: Store, model: str, *, data: DataSource | None = None, **options: object
) -> VersionCheckResult:
    """Verify the structural properties of a stored version's rules, and measure its fairness.

    Args:
        store: The model store.
        model: A reference to the version.
        data: The rows on which to measure fairness.
        **options: The options of `rulewood.check`.

    Returns:
        The version, its model and the audit.

    Raises:
        NotFoundError: If `model` names no version.
        OptionError: If an option is unknown or invalid.
    """
    version, loaded_model = load_version(store, model)
    audit = check(loaded_model, data, **options)
    checks = [
        replace(result, note=f"Renew {version}.") if result.name == SAFEGUARDS_CHECK_NAME else result
        for result in audit.checks
    ]
    return VersionCheckResult(version, loaded_model, replace(audit, checks=checks))
