"""The import command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rulewood.data.table import ReadOptions
from rulewood_cli.output.messages import format_messages
from rulewood_cli.output.terminal import print_json, print_warnings
from rulewood_cli.output.versions import print_new_version, serialize_version
from rulewood_cli.parameters.common import AsJson, ChangeReason, Force, ModelName, Promote, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_store import Store
from rulewood_store.operations import import_version


@add_option_flags([ReadOptions])
def run_command(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A flow, rule text, model JSON, xlsx, PMML or DMN.")
    ],
    name: ModelName,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="DATA", help="For rule text: a labeled table from which to compute rule statistics."
        ),
    ] = None,
    promote: Promote = False,
    force: Force = False,
    reason: ChangeReason = "",
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    with Store(store_url) as store:
        result = import_version(
            store, file, name=name, data=data or None, promote=promote, force=force, reason=reason, **options
        )
    print_warnings(result.warnings)
    if as_json:
        print_json({**serialize_version(result.version), "warnings": format_messages(result.warnings)})
    else:
        print_new_version(result.version)
