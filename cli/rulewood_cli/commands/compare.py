"""The compare command."""

from typing import Annotated, Any

import typer

from rulewood.training.comparison import COMPARE_OPTIONS, compare
from rulewood_cli.output.evaluation import print_comparison
from rulewood_cli.output.messages import format_message_fields
from rulewood_cli.output.terminal import print_json, print_warning
from rulewood_cli.parameters.common import AsJson, DataSource, TargetColumn
from rulewood_cli.parameters.generated import add_option_flags


@add_option_flags(COMPARE_OPTIONS, include_learners=True)
def run_command(
    data: DataSource,
    target: TargetColumn,
    algorithms: Annotated[
        list[str] | None,
        typer.Option(
            "--algorithm", "--algorithms", metavar="A,B", help=r"The algorithms to compare. \[default: all]"
        ),
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    comparison = compare(data, target, algorithms or (), **options)
    for algorithm, reason in comparison["skipped"].items():
        print_warning(f"Skipped {algorithm}. {reason}")
    if as_json:
        print_json(format_message_fields(comparison))
    else:
        print_comparison(comparison)
