"""The models command."""

from typing import Annotated

import typer

from rulewood_cli.output.terminal import print_json, print_message, print_notice
from rulewood_cli.output.versions import print_alias_history, print_version_table, serialize_version_list
from rulewood_cli.parameters.common import AsJson, StoreUrl
from rulewood_store import Store


def run_command(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="List only this model, with its alias history.")
    ] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    with Store(store_url) as store:
        versions = store.versions(name)
        history = store.history(name) if name else None
    if as_json:
        print_json(serialize_version_list(versions, history))
    elif not versions:
        print_notice(f"There are no models in {store.location}. Create one with `rulewood train`.")
    else:
        print_version_table(versions)
        if history:
            print_message()
            print_alias_history(history)
