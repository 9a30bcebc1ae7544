"""The profile command."""

from typing import Annotated, Any

import typer

from rulewood.training.profiling import PROFILE_OPTIONS, profile
from rulewood_cli.output.profile import print_profile, serialize_profile
from rulewood_cli.output.terminal import print_json
from rulewood_cli.parameters.common import AsJson, DataSource
from rulewood_cli.parameters.generated import add_option_flags


@add_option_flags(PROFILE_OPTIONS)
def run_command(
    data: DataSource,
    target: Annotated[
        str | None, typer.Option(metavar="COL", help="Rank the columns by their relevance to this column.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    table_profile = profile(data, target, **options)
    if as_json:
        print_json(serialize_profile(table_profile))
    else:
        print_profile(table_profile)
