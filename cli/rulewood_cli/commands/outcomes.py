"""The outcomes command."""

from typing import Any

import typer

from rulewood.data.table import ReadOptions
from rulewood.errors import format_list
from rulewood_cli.output.monitoring import serialize_outcome_counts
from rulewood_cli.output.terminal import print_json, print_message, print_notice, print_warning
from rulewood_cli.parameters.common import AsJson, DataSource, ModelReference, StoreUrl
from rulewood_cli.parameters.generated import add_option_flags
from rulewood_store import Reference, Store
from rulewood_store.monitoring import OutcomeOptions, load_outcomes


@add_option_flags([OutcomeOptions, ReadOptions])
def run_command(
    model: ModelReference,
    data: DataSource,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Load observed outcomes, matched by decision id or request id. Exits with status 1 if no id matches."""
    with Store(store_url) as store:
        counts = load_outcomes(store, model, data, **options)
    if as_json:
        print_json(serialize_outcome_counts(Reference.parse(model).name, counts))
    else:
        print_message(f"Loaded {counts.matched_count:,} outcomes for {model}.")
    if counts.blank_count:
        print_notice(f"Skipped {counts.blank_count:,} rows with no outcome.")
    if counts.unmatched_count:
        print_warning(
            f"{counts.unmatched_count:,} ids name no single logged decision, "
            f"such as {format_list(counts.unmatched_examples)}."
        )
    if counts.ambiguous_count:
        print_warning(
            f"{counts.ambiguous_count:,} of them are ambiguous, such as "
            f"{format_list(counts.ambiguous_examples)}: each names several different records, so its "
            "outcome is not stored. Use the decision id of each record."
        )
    raise typer.Exit(1 if counts.unmatched_count and not counts.matched_count else 0)
