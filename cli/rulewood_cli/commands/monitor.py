"""The monitor command."""

from typing import Annotated

import typer

from rulewood_cli.output.monitoring import print_monitoring, serialize_monitoring
from rulewood_cli.output.terminal import print_json, print_message
from rulewood_cli.parameters.common import AsJson, ModelReference, Since, StoreUrl, Until
from rulewood_store import Store
from rulewood_store.operations import monitor_version


def run_command(
    model: ModelReference,
    since: Since = None,
    until: Until = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The maximum number of decisions to read, latest first."),
    ] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Compare a version's logged decisions with its training distribution and with observed outcomes."""
    with Store(store_url) as store:
        result = monitor_version(store, model, since=since, until=until, limit=limit)
    if as_json:
        print_json(serialize_monitoring(result.version, result.report))
    elif result.report.decision_count:
        print_monitoring(result.version, result.report)
    else:
        print_message(
            f"{result.version} has no logged decisions{' in that period' if since or until else ''}."
        )
