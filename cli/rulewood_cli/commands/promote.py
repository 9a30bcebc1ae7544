"""The promote command."""

from typing import Annotated

import typer

from rulewood_cli.output.versions import print_alias_change
from rulewood_cli.parameters.common import AliasName, AsJson, ChangeReason, Force, StoreUrl
from rulewood_store import LIVE, Store
from rulewood_store.operations import promote_version


def run_command(
    version: Annotated[str, typer.Argument(metavar="NAME@VERSION", help="The version, such as credit@3.")],
    alias: AliasName = LIVE,
    force: Force = False,
    reason: ChangeReason = "",
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    with Store(store_url) as store:
        change = promote_version(store, version, alias=alias, force=force, reason=reason)
    print_alias_change(change, as_json)
