"""The check command."""

from typing import Any

import typer

from rulewood.audit.checks import CheckOptions
from rulewood.data.table import ReadOptions
from rulewood_cli.output.checks import print_audit, serialize_audit
from rulewood_cli.output.terminal import print_json
from rulewood_cli.parameters.common import AsJson, FairnessData, ModelReference, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_store import Store
from rulewood_store.operations import check_version


@add_option_flags([CheckOptions, ReadOptions])
def run_command(
    model: ModelReference,
    data: FairnessData = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Verify a model's rules, and measure its fairness. Exits with status 1 unless the checks pass."""
    with Store(store_url) as store:
        result = check_version(store, model, data=data, **options)
    if as_json:
        print_json(serialize_audit(result.version, result.audit))
    else:
        print_audit(result.audit)
    raise typer.Exit(0 if result.audit.passed else 1)
