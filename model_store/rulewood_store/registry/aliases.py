"""Update aliases and record their history. The caller must hold the model's lock for any update."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from sqlalchemy import ColumnElement, Connection, func, select

from rulewood_store.database.tables import aliases_table, moves_table
from rulewood_store.errors import IncompatibleError, StoreError, TamperedError
from rulewood_store.references import CHALLENGER, LIVE, Reference
from rulewood_store.registry import authorship, versions
from rulewood_store.registry.signature import ModelSignature
from rulewood_store.registry.versions import VersionRow
from rulewood_store.serialization.policy import clauses_table
from rulewood_store.serialization.text import escape_text, unescape_text

AliasAction = Literal["promote", "rollback", "challenge", "end"]


@dataclass(frozen=True)
class Move:
    """One entry of a model's alias history."""

    name: str
    """The model name."""
    alias: str
    """The alias that changed."""
    action: AliasAction
    """"promote", "rollback", "challenge" (start a challenger or shadow) or "end" (remove one)."""
    previous: int | None
    """The version number before the change, or None if the alias did not exist."""
    number: int
    """The version number after the change. For "end", the version that the alias pointed to."""
    moved_at: datetime
    """The time of the change, in UTC."""
    moved_by: str
    """The value of `RULEWOOD_USER`, or else the operating system's user name."""
    reason: str
    """The reason that the user supplied, or an empty string."""
    forced: bool
    """Whether this was a breaking change that `force` allowed."""
    share: float | None = None
    """For a challenger, its fraction of live traffic."""


def move_alias(
    connection: Connection,
    version_row: VersionRow,
    alias: str,
    action: AliasAction,
    force: bool,
    reason: str,
    traffic_fraction: float | None = None,
) -> Move:
    """Point `alias` at a version, and append the change to the alias history.

    Moving the live alias to or from the challenger's version ends the challenge.

    Raises:
        IncompatibleError: If this is a breaking change for the alias's callers and `force` is false.
    """
    name, number = version_row["name"], version_row["number"]
    previous = _read_alias_target(connection, name, alias)
    # A challenger or a shadow receives the live version's requests, so it is compared with that version.
    baseline_alias = LIVE if action == "challenge" else alias
    baseline_number = _read_alias_target(connection, name, baseline_alias)
    breaking_changes = (
        []
        if baseline_number is None
        else _find_breaking_changes(
            connection, version_row, versions.find_version_row(connection, Reference(name, baseline_number))
        )
    )
    if breaking_changes and not force:
        raise IncompatibleError(
            f"{versions.format_reference(version_row)} could break callers of {name}@{baseline_alias}, "
            f"which is version {baseline_number}: {'; '.join(breaking_changes)}. "
            "Set `force=True` to move the alias anyway."
        )
    # A challenger that is promoted must not keep its traffic after it is replaced or rolled back.
    if alias == LIVE and _read_alias_target(connection, name, CHALLENGER) in {number, previous} - {None}:
        remove_alias(connection, name, CHALLENGER, reason)
    if previous is None:
        connection.execute(
            aliases_table.insert().values(name=name, alias=alias, number=number, share=traffic_fraction)
        )
    else:
        connection.execute(
            aliases_table.update()
            .where(*_build_alias_filters(name, alias))
            .values(number=number, share=traffic_fraction)
        )
    return _append_history(
        connection, name, alias, action, previous, number, reason, bool(breaking_changes), traffic_fraction
    )


def remove_alias(connection: Connection, name: str, alias: str, reason: str) -> Move | None:
    """Delete an alias and record the change. Return None if the alias does not exist."""
    if (number := _read_alias_target(connection, name, alias)) is None:
        return None
    connection.execute(aliases_table.delete().where(*_build_alias_filters(name, alias)))
    return _append_history(connection, name, alias, "end", number, number, reason, False, None)


def _build_alias_filters(name: str, alias: str) -> tuple[ColumnElement[bool], ...]:
    """Build the WHERE conditions for one alias of one model."""
    return aliases_table.c.name == name, aliases_table.c.alias == alias


def _read_alias_target(connection: Connection, name: str, alias: str) -> int | None:
    """Return the version number that an alias points to, or None if the alias does not exist."""
    number: int | None = connection.scalar(
        select(aliases_table.c.number).where(*_build_alias_filters(name, alias))
    )
    return number


def _append_history(
    connection: Connection,
    name: str,
    alias: str,
    action: AliasAction,
    previous: int | None,
    number: int,
    reason: str,
    forced: bool,
    traffic_fraction: float | None,
) -> Move:
    """Insert the next entry of the model's alias history, and return it."""
    step = 1 + (
        connection.scalar(select(func.max(moves_table.c.step)).where(moves_table.c.name == name)) or 0
    )
    record = {
        "name": name,
        "step": step,
        "alias": alias,
        "action": action,
        "previous": previous,
        "number": number,
        "moved_at": authorship.get_utc_now(),
        "moved_by": authorship.get_current_user(),
        "reason": escape_text(reason),
        "forced": forced,
        "share": traffic_fraction,
    }
    connection.execute(moves_table.insert(), record)
    return _convert_history_row(record)


def read_alias_history(connection: Connection, name: str) -> list[Move]:
    """Return every change to the model's aliases, oldest first."""
    query = select(moves_table).where(moves_table.c.name == name).order_by(moves_table.c.step)
    return [_convert_history_row(record) for record in connection.execute(query).mappings()]


def find_rollback_target(connection: Connection, name: str, alias: str) -> VersionRow:
    """Return the version that preceded the alias's latest promotion that has not been rolled back.

    Raises:
        StoreError: If there is no promotion to undo.
    """
    current_row = versions.find_version_row(connection, Reference(name, alias))
    undo_stack: list[int] = []
    for move in read_alias_history(connection, name):
        if move.alias != alias:
            continue
        if move.action == "rollback":
            del undo_stack[-1:]
        elif move.previous not in (None, move.number):
            undo_stack.append(move.previous)
    if not undo_stack:
        raise StoreError(
            f"{name}@{alias} is version {current_row['number']}, and has no earlier version to go back to."
        )
    return versions.find_version_row(connection, Reference(name, undo_stack[-1]))


def _find_breaking_changes(connection: Connection, new_row: VersionRow, old_row: VersionRow) -> list[str]:
    """Describe the breaking changes from `old_row` to `new_row`. A tampered `old_row` counts as one."""
    try:
        old_signature = versions.read_signature(old_row)
    except TamperedError:
        return [
            f"{versions.format_reference(old_row)} was changed after it was published, "
            "so the two cannot be compared"
        ]
    new_signature = versions.read_signature(new_row)
    if (old_signature.outputs is None) != (new_signature.outputs is None):
        old_signature = _add_constant_outputs(connection, old_row, old_signature)
        new_signature = _add_constant_outputs(connection, new_row, new_signature)
    return new_signature.find_breaking_changes(old_signature)


def _add_constant_outputs(
    connection: Connection, version_row: VersionRow, signature: ModelSignature
) -> ModelSignature:
    """Add the outputs of a policy that is not computed, which its stored signature does not list."""
    if signature.outputs is not None:
        return signature
    query = select(clauses_table.c.outputs).where(clauses_table.c.version_id == version_row["id"])
    outputs = {
        name: "text" if isinstance(value, str) else "a number"
        for outputs_json in connection.scalars(query)
        for name, value in json.loads(unescape_text(outputs_json)).items()
    }
    return replace(signature, outputs=outputs)


def _convert_history_row(record: VersionRow) -> Move:
    """Convert a row of `rulewood_moves` to a `Move`."""
    return Move(
        name=record["name"],
        alias=record["alias"],
        action=record["action"],
        previous=record["previous"],
        number=record["number"],
        moved_at=record["moved_at"].replace(tzinfo=UTC),
        moved_by=unescape_text(record["moved_by"]),
        reason=unescape_text(record["reason"]),
        forced=record["forced"],
        share=record["share"],
    )
