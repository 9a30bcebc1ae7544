"""The diff command."""

from typing import Annotated, Any

import typer

from rulewood.data.table import ReadOptions
from rulewood.rules.analysis.region_search import DEFAULT_SEARCH_BUDGET
from rulewood_cli.output.terminal import print_json, print_warnings
from rulewood_cli.output.version_diff import print_version_diff, serialize_version_diff
from rulewood_cli.parameters.common import OUTPUT_FORMATS_HELP, AsJson, OutputTable, ReplaceTable, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_store import Store
from rulewood_store.operations.version_diff import DEFAULT_REGION_LIMIT, diff_versions


@add_option_flags([ReadOptions])
def run_command(
    old: Annotated[
        str, typer.Argument(metavar="MODEL", help="The baseline, such as credit for its live version.")
    ],
    new: Annotated[str, typer.Argument(metavar="MODEL", help="The version to compare, such as credit@3.")],
    data: Annotated[
        str | None, typer.Option(metavar="DATA", help="Count swap-ins and swap-outs in this table.")
    ] = None,
    logged: Annotated[
        bool, typer.Option("--logged", help="Count swap-ins and swap-outs in the decision log.")
    ] = False,
    output: Annotated[
        str | None,
        typer.Option(metavar="FILE", help=f"Write the rows that change to a {OUTPUT_FORMATS_HELP}"),
    ] = None,
    output_table: OutputTable = None,
    replace_table: ReplaceTable = False,
    limit: Annotated[
        int, typer.Option(min=1, metavar="N", help="The maximum number of regions to show.")
    ] = DEFAULT_REGION_LIMIT,
    budget: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="The number of search steps after which the result is undecided."
        ),
    ] = DEFAULT_SEARCH_BUDGET,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show where two models decide differently: as exact regions for rule sets, and on rows for any model."""
    with Store(store_url) as store:
        result = diff_versions(
            store,
            old,
            new,
            data=data or None,
            logged=logged,
            output=output,
            output_table=output_table,
            replace_table=replace_table,
            limit=limit,
            budget=budget,
            **options,
        )
    print_warnings(result.warnings)
    if as_json:
        print_json(serialize_version_diff(result))
    else:
        print_version_diff(result)
