"""The rollback command."""

from typing import Annotated

import typer

from rulewood_cli.output.versions import print_alias_change
from rulewood_cli.parameters.common import AliasName, AsJson, ChangeReason, Force, StoreUrl
from rulewood_store import LIVE, Store


def run_command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The model name, such as credit.")],
    alias: AliasName = LIVE,
    force: Force = False,
    reason: ChangeReason = "",
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    with Store(store_url) as store:
        change = store.rollback(name, alias=alias, force=force, reason=reason)
    print_alias_change(change, as_json)
