"""The report command."""

from typing import Annotated, Any

import typer

from rulewood.audit.checks import CheckOptions
from rulewood.data.table import ReadOptions
from rulewood.reports.rendering import open_page_writer
from rulewood_cli.output.terminal import print_json, print_message
from rulewood_cli.output.versions import serialize_version_id
from rulewood_cli.parameters.common import AsJson, FairnessData, ModelReference, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_service.console.report import audit_report
from rulewood_store import Store


@add_option_flags([CheckOptions, ReadOptions])
def run_command(
    model: ModelReference,
    output: Annotated[str, typer.Option(metavar="FILE", help="The .html file to write.")],
    data: FairnessData = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write a version's audit report as one HTML file: its history, checks, policy, evaluation and rules."""
    with open_page_writer(output, [data]) as write_page, Store(store_url) as store:
        assert write_page
        version = store.version(model)
        write_page(audit_report(store, str(version), data, **options))
    if as_json:
        print_json({**serialize_version_id(version), "output": output})
    else:
        print_message(f"Wrote the audit report of {version} to {output}.")
