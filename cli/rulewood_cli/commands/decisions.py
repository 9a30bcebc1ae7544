"""The decisions command and its subcommands."""

from pathlib import Path
from typing import Annotated

import typer

from rulewood.errors import OptionError, truncate_repr
from rulewood_cli.output.decision_log import (
    print_decision,
    print_erasures,
    print_verification,
    serialize_chain_heads,
    serialize_decision,
    serialize_decision_export,
    serialize_erasure,
    serialize_pruning,
    serialize_verification,
)
from rulewood_cli.output.terminal import (
    print_error,
    print_json,
    print_message,
    print_notice,
    print_table,
    print_warnings,
)
from rulewood_cli.parameters.common import (
    OUTPUT_FORMATS_HELP,
    AsJson,
    OutputTable,
    ReplaceTable,
    Since,
    StoreUrl,
    Until,
)
from rulewood_store import NotFoundError, Store
from rulewood_store.operations.decision_log import (
    DEFAULT_DECISION_LIMIT,
    erase_subject,
    export_decisions,
    find_decisions,
    prune_decisions,
    verify_decisions,
)

run_command = typer.Typer(no_args_is_help=True)

LogReference = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model name for all of its versions, or NAME@VERSION.")
]


@run_command.command("show")
def run_show(
    identifier: Annotated[
        str | None, typer.Argument(metavar="ID", help="A decision id, a request id or a subject id.")
    ] = None,
    subject: Annotated[str | None, typer.Option(metavar="ID", help="Search by this subject id only.")] = None,
    limit: Annotated[
        int, typer.Option(min=1, metavar="N", help="The maximum number of decisions to show.")
    ] = DEFAULT_DECISION_LIMIT,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show a logged decision's inputs, outputs, rules and reason codes."""
    if (identifier is None) == (subject is None):
        raise OptionError("Give either ID or --subject.")
    identifier = identifier or subject or ""
    with Store(store_url) as store:
        result = find_decisions(store, identifier, limit=limit, is_subject=subject is not None)
        if not result.decisions:
            id_kinds = "id, request id or subject id" if subject is None else "subject id"
            erasures = store.decisions.list_erasures(identifier)
            note = f" That subject was erased on {erasures[-1].time:%Y-%m-%d} UTC." if erasures else ""
            raise NotFoundError(f"No decision has the {id_kinds} {truncate_repr(identifier)}.{note}")
    if as_json:
        print_json(list(map(serialize_decision, result.decisions)))
    else:
        for decision in result.decisions:
            print_decision(decision)
    if result.is_truncated:
        print_notice(f"These are the first {limit:,}. Increase --limit to show more.")


@run_command.command("export")
def run_export(
    model: LogReference,
    output: Annotated[str, typer.Option(metavar="FILE", help=f"A {OUTPUT_FORMATS_HELP}")],
    output_table: OutputTable = None,
    replace_table: ReplaceTable = False,
    since: Since = None,
    until: Until = None,
    retries: Annotated[bool, typer.Option("--retries", help="Include every attempt of a request.")] = False,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Export a model's decisions as a table, in time order."""
    with Store(store_url) as store:
        result = export_decisions(
            store,
            model,
            output=output,
            output_table=output_table,
            replace_table=replace_table,
            since=since,
            until=until,
            retries=retries,
        )
    if as_json:
        print_json(serialize_decision_export(result))
    else:
        print_message(f"Wrote {result.row_count:,} decisions of {model} into {result.output}.")


@run_command.command("replay")
def run_replay(
    model: LogReference,
    candidate: Annotated[
        str | None, typer.Option("--with", metavar="MODEL", help="A candidate version to score with.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(metavar="FILE", help=f"Write the decisions that differ to a {OUTPUT_FORMATS_HELP}"),
    ] = None,
    output_table: OutputTable = None,
    replace_table: ReplaceTable = False,
    since: Since = None,
    until: Until = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Reproduce logged decisions, exiting with status 1 if any differs, or rescore them with --with."""
    from rulewood_cli.output.replay import print_replay, serialize_replay  # These import Polars.
    from rulewood_store.operations import replay_decisions

    with Store(store_url) as store:
        result = replay_decisions(
            store,
            model,
            with_=candidate,
            output=output,
            output_table=output_table,
            replace_table=replace_table,
            since=since,
            until=until,
        )
    print_warnings(result.warnings)
    if as_json:
        print_json(serialize_replay(result))
    else:
        print_replay(result, candidate)
    raise typer.Exit(int(not candidate and result.summary.reproduced_count != result.summary.decision_count))


@run_command.command("verify")
def run_verify(
    heads: Annotated[
        bool, typer.Option("--heads", help="Print the hash chain heads, to save outside the store.")
    ] = False,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also verify against the saved output of --heads.")
    ] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Verify every hash chain. Exits with status 1 if an entry was altered, removed or inserted."""
    with Store(store_url) as store:
        verification = verify_decisions(store, against=against)
    if heads:
        if not verification.errors:  # The heads of a corrupted chain would make it pass later checks.
            print_json(serialize_chain_heads(verification.heads))
    elif as_json:
        print_json(serialize_verification(verification))
    elif not verification.errors:
        print_verification(verification)
    for error in verification.errors:
        print_error(str(error))
    if verification.errors:
        raise typer.Exit(1)


@run_command.command("erase")
def run_erase(
    subject: Annotated[str, typer.Option(metavar="ID", help="The subject id, or a Lookup's key.")],
    journal: Annotated[
        str | None, typer.Option(metavar="DIRECTORY", help="The journal directory, as given to serve.")
    ] = None,
    no_vacuum: Annotated[
        bool, typer.Option("--no-vacuum", help="Do not rebuild a SQLite file. Erased bytes may remain in it.")
    ] = False,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Permanently remove a person's values from the log. Exits with status 1 if a local copy may remain."""
    from rulewood_service.decision_log.local_erasure import drain_journal  # The service is slow to import.

    with Store(store_url) as store:
        remaining_paths = drain_journal(store, journal, subject) if subject else []
        result = erase_subject(store, subject=subject, vacuum=not no_vacuum)
    if as_json:
        print_json(serialize_erasure(result.erasure))
    else:
        print_message(f"Erased {(count := result.erasure.decision_count):,} decision{'s' * (count != 1)}.")
    for path in remaining_paths:
        print_error(f"{path} may still hold the subject's values. Ship it, or delete it if it is damaged.")
    if result.is_vacuum_blocked:
        print_error("The SQLite file is busy or its disk is full, so erased bytes may remain. Erase again.")
    if remaining_paths or result.is_vacuum_blocked:
        raise typer.Exit(1)


@run_command.command("erasures")
def run_erasures(
    subject: Annotated[str | None, typer.Option(metavar="ID", help="List only this subject's.")] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """List the erasures: when, by whom, and how many decisions."""
    with Store(store_url) as store:
        erasures = store.decisions.list_erasures(subject)
    if as_json:
        print_json(list(map(serialize_erasure, erasures)))
    elif erasures:
        print_erasures(erasures)
    else:
        print_message("No erasure is recorded.")


@run_command.command("retention")
def run_retention(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="A model name. Default: all.")] = None,
    days: Annotated[int | None, typer.Option(metavar="N", help="Keep its decisions for N days.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove its retention period.")] = False,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show or set the retention periods that prune applies."""
    with Store(store_url) as store:
        if clear or days is not None:
            if name is None or (clear and days is not None):
                raise OptionError("Give NAME, and either --days or --clear.")
            store.decisions.set_retention(name, days)
        periods = {
            model: count for model, count in store.decisions.get_retention().items() if name in (None, model)
        }
    if as_json:
        print_json(periods)
    elif periods:
        print_table(["Model", "Days"], [[model, f"{count:,}"] for model, count in periods.items()])
    else:
        print_message("No retention period is set.")


@run_command.command("prune")
def run_prune(
    older_than: Annotated[
        int | None,
        typer.Option(
            metavar="DAYS",
            min=0,
            max=365_000,
            help="The period for --model, or for each model without a stored one.",
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Prune only this model.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also remove entries that fail verification.")
    ] = False,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Permanently remove the decisions that are past their model's retention period."""
    with Store(store_url) as store:
        result = prune_decisions(store, older_than=older_than, model=model, force=force)
    if as_json:
        print_json(serialize_pruning(result))
    else:
        print_message(f"Removed {result.entry_count:,} expired entries.")
