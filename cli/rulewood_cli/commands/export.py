"""The export command."""

from pathlib import Path
from typing import Annotated

import typer

from rulewood_cli.output.terminal import print_json, print_message, print_warnings
from rulewood_cli.output.versions import serialize_version_id
from rulewood_cli.parameters.common import AsJson, ModelReference, StoreUrl
from rulewood_store import Store
from rulewood_store.operations import ExportFormat, export_version


def run_command(
    model: ModelReference,
    export_format: Annotated[
        ExportFormat,
        typer.Option(
            "--format",
            help="Editable rule text, model JSON, decision tables (csv, xlsx), SQL, PMML, DMN or flow text.",
        ),
    ],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
    dialect: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=r"For SQL: sqlite, postgresql, mysql or duckdb. \[default: sqlite]"
        ),
    ] = None,
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help=r"For SQL: the table to score. \[default: data]")
    ] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    with Store(store_url) as store:
        result = export_version(
            store, model, format=export_format, output=output, dialect=dialect, table=table
        )
    print_warnings(result.warnings)
    if as_json:
        print_json({**serialize_version_id(result.version), "format": result.format, "output": str(output)})
    else:
        print_message(f"Exported {result.version} to {output}.")
