"""The audience command."""

from typing import Annotated, Any

import typer

from rulewood.audience.selection import AUDIENCE_OPTION_GROUPS
from rulewood_cli.output.audience import print_audience, serialize_audience
from rulewood_cli.output.terminal import print_json, print_warnings
from rulewood_cli.parameters.common import (
    OUTPUT_FORMATS_HELP,
    AsJson,
    DataSource,
    ModelReference,
    OutputTable,
    ReplaceTable,
    StoreUrl,
)
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_store import Store
from rulewood_store.operations import select_audience


@add_option_flags(AUDIENCE_OPTION_GROUPS)
def run_command(
    model: ModelReference,
    data: DataSource,
    output: Annotated[
        str, typer.Option(metavar="FILE", help=f"Write the audience to a {OUTPUT_FORMATS_HELP}")
    ],
    output_table: OutputTable = None,
    replace_table: ReplaceTable = False,
    suppress: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Exclude the customers in this file's --key column. Repeatable."),
    ] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    with Store(store_url) as store:
        result = select_audience(
            store,
            model,
            data,
            output=output,
            output_table=output_table,
            replace_table=replace_table,
            suppress=[*(suppress or ())],
            **options,
        )
    print_warnings(result.summary.warnings)
    if as_json:
        print_json(serialize_audience(result))
    else:
        print_audience(result)
