"""The train command."""

from typing import Annotated, Any

import typer

from rulewood.core.learner import ALGORITHMS
from rulewood.training.pipeline import COMMON_OPTION_GROUPS
from rulewood_cli.config import ConfigFile
from rulewood_cli.output.terminal import print_json, print_notice
from rulewood_cli.output.training import print_training, serialize_training
from rulewood_cli.parameters.common import (
    AsJson,
    ChangeReason,
    DataSource,
    Force,
    ModelName,
    Promote,
    StoreUrl,
    TargetColumn,
)
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_store import Store
from rulewood_store.operations import train_version


@add_option_flags(COMMON_OPTION_GROUPS, include_learners=True)
def run_command(
    data: DataSource,
    target: TargetColumn,
    name: ModelName,
    algorithm: Annotated[str, typer.Option(metavar="A", help=f"One of {', '.join(ALGORITHMS)}.")] = "tree",
    promote: Promote = False,
    trace: Annotated[
        bool, typer.Option("--trace", help="Show the candidate splits of id3, c45, cart or prism.")
    ] = False,
    no_inherit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPTION", help="An option not to inherit from the live version, such as ignore."
        ),
    ] = None,
    force: Force = False,
    reason: ChangeReason = "",
    config: ConfigFile = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    with Store(store_url) as store:
        result = train_version(
            store,
            data,
            target=target,
            name=name,
            algorithm=algorithm,
            trace=trace,
            promote=promote,
            force=force,
            reason=reason,
            no_inherit=no_inherit or (),
            **options,
        )
    for notice in result.notices:
        print_notice(notice)
    if as_json:
        print_json(serialize_training(result, trace))
    else:
        print_training(result)
