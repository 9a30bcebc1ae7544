"""The update command."""

from typing import Any

from rulewood.data.table import ReadOptions
from rulewood_cli.output.incremental import print_update, serialize_update
from rulewood_cli.output.terminal import print_json, print_warnings
from rulewood_cli.parameters.common import (
    AsJson,
    ChangeReason,
    DataSource,
    Force,
    ModelReference,
    Promote,
    StoreUrl,
)
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_store import Store
from rulewood_store.operations import update_version


@add_option_flags([ReadOptions])
def run_command(
    model: ModelReference,
    data: DataSource,
    promote: Promote = False,
    force: Force = False,
    reason: ChangeReason = "",
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    with Store(store_url) as store:
        result = update_version(store, model, data, promote=promote, force=force, reason=reason, **options)
    print_warnings(result.policy_warnings)
    if as_json:
        print_json(serialize_update(result))
    else:
        print_update(result)
