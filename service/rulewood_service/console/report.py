"""Render a version's audit report."""

from datetime import UTC, datetime

from rulewood.data.sources import DataSource
from rulewood.reports.model_view import ModelView
from rulewood_service.console.rendering import render_console_template
from rulewood_store import Store
from rulewood_store.operations import check_version


def audit_report(store: Store, reference: str, data: DataSource | None = None, **options: object) -> str:
    """Render a version's audit report as one self-contained HTML page.

    Args:
        store: The model store.
        reference: A model name for its live version, or `NAME@VERSION`.
        data: The rows on which to measure fairness.
        **options: The options of `rulewood.check`.

    Returns:
        The HTML text.

    Raises:
        NotFoundError: If `reference` names no version.
    """
    result = check_version(store, reference, data=data, **options)
    return render_console_template(
        "report.html",
        version=result.version,
        model_view=ModelView(result.model),
        audit=result.audit,
        history=store.history(result.version.name),
        now=datetime.now(UTC),
    )
