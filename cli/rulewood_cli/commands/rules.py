"""The rules command."""

from rulewood_cli.output.flows import print_flow
from rulewood_cli.output.rules import print_rules, serialize_rule_list
from rulewood_cli.output.terminal import print_json
from rulewood_cli.parameters.common import AsJson, ModelReference, StoreUrl
from rulewood_store import Store
from rulewood_store.operations import list_version_rules


def run_command(model: ModelReference, store_url: StoreUrl = None, as_json: AsJson = False) -> None:
    with Store(store_url) as store:
        result = list_version_rules(store, model)
    if as_json:
        print_json(serialize_rule_list(result))
    elif result.flow:
        print_flow(result.flow)
    else:
        print_rules(result.rules)
