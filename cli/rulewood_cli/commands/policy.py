"""The policy command."""

from typing import Annotated, Any

import typer

from rulewood.training.inheritance import PolicyOptions
from rulewood_cli.output.policy import print_policy, serialize_policy
from rulewood_cli.output.terminal import print_json, print_message, print_notice, print_warnings
from rulewood_cli.output.versions import print_new_version, serialize_version
from rulewood_cli.parameters.common import AsJson, ChangeReason, Force, ModelReference, Promote, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_store import Store
from rulewood_store.operations import revise_policy


@add_option_flags([PolicyOptions])
def run_command(
    model: ModelReference,
    protected: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="An additional column to protect.")
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The adverse class, if it was not set at training.")
    ] = None,
    text: Annotated[
        bool, typer.Option("--text", help="Print only the policy's source, for editing.")
    ] = False,
    promote: Promote = False,
    force: Force = False,
    reason: ChangeReason = "",
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show a version's policy or, given any change, store the revised policy as a new version."""
    with Store(store_url) as store:
        result = revise_policy(
            store,
            model,
            protected=protected,
            positive=positive,
            promote=promote,
            force=force,
            reason=reason,
            **options,
        )
    policy = result.model.policy
    print_warnings(result.pin_warnings)
    if as_json:
        print_json(serialize_version(result.version) | serialize_policy(result.model))
    elif text:
        print_message(policy.source.rstrip() if policy else "")
    else:
        if not policy:
            print_notice(
                f"{result.version} has no policy. Set --policy, --costs, --approval-rate or --cutoff."
            )
        print_policy(result.model)
        if result.is_new_version:
            print_new_version(result.version)
