"""The predict command."""

from typing import Annotated, Any

import typer

from rulewood.cluster.connection import ClusterOptions
from rulewood.data.table import ReadOptions
from rulewood_cli.output.scoring import serialize_batch_prediction
from rulewood_cli.output.terminal import print_json, print_message, print_warnings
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
from rulewood_store.operations import predict_batch


@add_option_flags([ReadOptions, ClusterOptions])
def run_command(
    model: ModelReference,
    data: DataSource,
    output: Annotated[
        str, typer.Option(metavar="FILE", help=f"A {OUTPUT_FORMATS_HELP} With --scheduler, a directory.")
    ],
    output_table: OutputTable = None,
    replace_table: ReplaceTable = False,
    reasons: Annotated[
        bool | None,
        typer.Option(help="Add reason codes. The default is on under a policy, if they are fast to compute."),
    ] = None,
    in_database: Annotated[
        bool, typer.Option("--in-database", help="Run a rule set as SQL, without transferring any rows.")
    ] = False,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    with Store(store_url) as store:
        result = predict_batch(
            store,
            model,
            data,
            output=output,
            output_table=output_table,
            replace_table=replace_table,
            reasons=reasons,
            in_database=in_database,
            **options,
        )
    print_warnings(result.warnings)
    if as_json:
        print_json(serialize_batch_prediction(result))
    else:
        print_message(f"Scored {result.row_count:,} rows with {result.version} into {result.output}.")
