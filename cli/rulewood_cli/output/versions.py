"""Format stored versions and alias changes."""

from collections.abc import Sequence

from rulewood.explain.decision_metrics import OVERRIDES_KEY, PROBABILITY_GROUPS_KEY
from rulewood_cli.output.messages import format_message_fields
from rulewood_cli.output.terminal import JsonObject, format_number, print_json, print_message, print_table
from rulewood_store import LIVE, Move, Version

_TIME_FORMAT = "%Y-%m-%d %H:%M"


def serialize_version_id(version: Version) -> JsonObject:
    """Return the keys that begin the JSON of every command about one version."""
    return {"name": version.name, "version": version.number}


def serialize_version(version: Version) -> JsonObject:
    """Return the JSON of a version, for the commands that store or list versions."""
    return {
        **serialize_version_id(version),
        "aliases": version.aliases,
        "parent": version.parent,
        "algorithm": version.algorithm,
        "size": version.size,
        "digest": version.digest,
        "created_at": version.created_at,
        "created_by": version.created_by,
        "evaluation": {
            key: value
            for key, value in format_message_fields(version.provenance.evaluation).items()
            if key not in (OVERRIDES_KEY, PROBABILITY_GROUPS_KEY)
        },
    }


def serialize_alias_change(change: Move) -> JsonObject:
    """Return the JSON of one entry of the alias history."""
    return {
        "name": change.name,
        "alias": change.alias,
        "action": change.action,
        "previous": change.previous,
        "version": change.number,
        "moved_at": change.moved_at,
        "moved_by": change.moved_by,
        "reason": change.reason,
        "forced": change.forced,
        "share": change.share,
    }


def serialize_version_list(versions: Sequence[Version], history: Sequence[Move] | None) -> JsonObject:
    """Return the JSON of `models`. The key "history" is omitted if `history` is None."""
    document: JsonObject = {"versions": list(map(serialize_version, versions))}
    if history is not None:
        document["history"] = list(map(serialize_alias_change, history))
    return document


def print_new_version(version: Version) -> None:
    """Print that a version was stored, and whether it is live."""
    status = "It is live." if LIVE in version.aliases else f"To make it live: rulewood promote {version}"
    print_message(f"Stored {version} ({version.algorithm}, {version.size}). {status}", "bold")


def print_alias_change(change: Move, as_json: bool) -> None:
    """Print the result of a promotion or a rollback."""
    if as_json:
        print_json(serialize_alias_change(change))
    else:
        previous = f" (it was {change.previous})" if change.previous not in (None, change.number) else ""
        print_message(f"{change.name}@{change.alias} is version {change.number}{previous}.")


def print_challenge_changes(changes: Sequence[Move], is_stopped: bool, as_json: bool) -> None:
    """Print the result of starting or stopping a canary or shadow deployment."""
    if as_json:
        print_json({"moves": list(map(serialize_alias_change, changes))})
        return
    for change in changes:
        if is_stopped:
            status = f"is no longer the {change.alias}"
        elif change.share is None:
            status = "scores in shadow"
        else:
            status = f"answers {100 * change.share:g}% of live traffic"
        print_message(f"{change.name}@{change.number} {status}.")


def print_version_table(versions: Sequence[Version]) -> None:
    """Print one row for each version."""
    print_table(
        ["Version", "Aliases", "Algorithm", "Size", "Held-out AUC", "Held-out R²", "Created (UTC)", "By"],
        [
            (
                str(version),
                ", ".join(version.aliases),
                version.algorithm,
                version.size,
                format_number(version.provenance.evaluation.get("auc"), ".3f"),
                format_number(version.provenance.evaluation.get("r2"), ".3f"),
                format(version.created_at, _TIME_FORMAT),
                version.created_by,
            )
            for version in versions
        ],
    )


def print_alias_history(history: Sequence[Move]) -> None:
    """Print one row for each alias change."""
    print_table(
        ["Moved (UTC)", "Action", "Alias", "From", "To", "By", "Reason"],
        [
            (
                format(change.moved_at, _TIME_FORMAT),
                change.action,
                change.alias,
                format_number(change.previous, "d"),
                str(change.number),
                change.moved_by,
                change.reason,
            )
            for change in history
        ],
    )
