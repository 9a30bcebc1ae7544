"""Arguments and flags that several commands share."""

from datetime import datetime
from typing import Annotated

import typer

OUTPUT_FORMATS_HELP = "CSV, TSV, Parquet or xlsx file, or a SQL URL."
_TIME_FORMATS = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]

StoreUrl = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="The model store's SQL URL. Defaults to RULEWOOD_STORE, or else sqlite:///rulewood.db.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DataSource = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="A CSV, TSV, Parquet, JSON Lines, ARFF, xlsx or xls file, or a SQL URL with --table or --query.",
    ),
]
ModelReference = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model name for its live version, or NAME@VERSION.")
]
TargetColumn = Annotated[str, typer.Option(metavar="COL", help="The column to predict.")]
ModelName = Annotated[
    str, typer.Option("--name", metavar="NAME", help="The model name to store the new version under.")
]
FairnessData = Annotated[
    str | None, typer.Option("--data", metavar="DATA", help="The table on which to measure fairness.")
]
OutputTable = Annotated[
    str | None, typer.Option(metavar="NAME", help="The table to create, if --output is a SQL URL.")
]
ReplaceTable = Annotated[
    bool, typer.Option("--replace-table", help="Replace --output-table, if Rulewood wrote it.")
]
Since = Annotated[
    datetime | None,
    typer.Option(formats=_TIME_FORMATS, metavar="TIME", help="The start date or time, inclusive, in UTC."),
]
Until = Annotated[
    datetime | None,
    typer.Option(formats=_TIME_FORMATS, metavar="TIME", help="The end date or time, exclusive, in UTC."),
]
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")]
AliasName = Annotated[str, typer.Option(metavar="NAME", help="The alias to move.")]
Promote = Annotated[bool, typer.Option("--promote", help="Make the new version live.")]
Force = Annotated[
    bool,
    typer.Option("--force", help="Move traffic despite a breaking change, such as new inputs or labels."),
]
ChangeReason = Annotated[
    str, typer.Option(metavar="TEXT", help="The reason to record in the alias history.", show_default=False)
]
