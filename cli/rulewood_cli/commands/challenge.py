"""The challenge command."""

from typing import Annotated

import typer

from rulewood_cli.output.versions import print_challenge_changes
from rulewood_cli.parameters.common import AsJson, ChangeReason, Force, StoreUrl
from rulewood_store import Store
from rulewood_store.operations import challenge_version


def run_command(
    version: Annotated[
        str, typer.Argument(metavar="NAME@VERSION", help="The version. With --stop, only the model name.")
    ],
    share: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Route this fraction of live traffic to the version, such as 0.1."
        ),
    ] = None,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Score live traffic in shadow, and log disagreements.")
    ] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Remove the model's challenger and shadow.")] = False,
    force: Force = False,
    reason: ChangeReason = "",
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    with Store(store_url) as store:
        changes = challenge_version(
            store, version, share=share, shadow=shadow, stop=stop, force=force, reason=reason
        )
    print_challenge_changes(changes, stop, as_json)
