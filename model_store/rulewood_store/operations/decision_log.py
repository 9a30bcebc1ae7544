"""Search, export, verify, erase and prune the decision log. Only the export imports Polars."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from rulewood.errors import OptionError
from rulewood_store.decision_log.erasure import Erasure
from rulewood_store.decision_log.hash_chains import ChainHead, VerificationResult
from rulewood_store.decision_log.search import Decision
from rulewood_store.references import Reference
from rulewood_store.store import Store

DEFAULT_DECISION_LIMIT = 100


@dataclass(frozen=True)
class DecisionSearchResult:
    """The decisions that match an id, oldest first."""

    decisions: list[Decision]
    is_truncated: bool
    """Whether more than `limit` decisions match."""


@dataclass(frozen=True)
class DecisionExportResult:
    """The outcome of exporting logged decisions."""

    name: str
    version_number: int | None
    """None if the decisions of all versions were exported."""
    row_count: int
    output: str
    """A description of the destination, without any password."""


@dataclass(frozen=True)
class DecisionPruningResult:
    """The number of log entries that were removed, and the time that they all precede."""

    entry_count: int
    before: datetime | None
    """None if only stored retention periods applied."""


@dataclass(frozen=True)
class SubjectErasureResult:
    """The outcome of erasing a subject."""

    erasure: Erasure
    is_vacuum_blocked: bool
    """Whether the SQLite file could not be rebuilt, so that it may still hold the erased bytes."""


def find_decisions(
    store: Store,
    identifier: str,
    *,
    limit: int = DEFAULT_DECISION_LIMIT,
    is_subject: bool = False,
    model_filter: Callable[[str], bool] = bool,
) -> DecisionSearchResult:
    """Find logged decisions by decision id, batch id, request id or subject id.

    Args:
        store: The model store.
        identifier: The id to search for.
        limit: The maximum number of decisions to return.
        is_subject: Whether to match `identifier` only as a subject id.
        model_filter: Takes a model name, and returns whether to include its decisions.

    Returns:
        The matching decisions, which may be none, and whether there are more.
    """
    find = store.decisions.find_by_subject if is_subject else store.decisions.find
    decisions = find(identifier, limit + 1, model_filter)
    return DecisionSearchResult(decisions[:limit], len(decisions) > limit)


def export_decisions(
    store: Store,
    model: str,
    *,
    output: str | os.PathLike[str],
    output_table: str | None = None,
    replace_table: bool = False,
    since: datetime | None = None,
    until: datetime | None = None,
    retries: bool = False,
) -> DecisionExportResult:
    """Write a model's logged decisions as a table, in time order.

    Args:
        store: The model store.
        model: A model name for all of its versions, or a reference to one version.
        output: A CSV, TSV, Parquet or xlsx file, or a SQL URL.
        output_table: The table to create, if `output` is a SQL URL.
        replace_table: Whether to replace that table if it exists.
        since: The start of the period, inclusive. A naive time is in UTC.
        until: The end of the period, exclusive.
        retries: Whether to include duplicates: retries with the same request id, record and answer.

    Returns:
        The number of rows and the destination.

    Raises:
        NotFoundError: If `model` names no model or version.
        DataError: If `output` cannot be written.
    """
    from rulewood.data.output import Output  # Polars is slow to import.

    destination = Output(output, output_table, replace_table, is_private=True)
    name, version_number = resolve_log_reference(store, model)
    frames = store.decisions.frames(name, version=version_number, since=since, until=until, retries=retries)
    return DecisionExportResult(name, version_number, destination.write(frames), str(destination))


def verify_decisions(store: Store, *, against: str | os.PathLike[str] | None = None) -> VerificationResult:
    """Verify every hash chain of the decision log, optionally against saved chain heads.

    Args:
        store: The model store.
        against: A JSON file of the chain heads from an earlier verification.

    Returns:
        The entry counts, the current chain heads and any integrity errors.

    Raises:
        OptionError: If `against` is unreadable or does not hold chain heads.
    """
    return store.decisions.verify(_read_chain_heads(Path(against)) if against else None)


def erase_subject(store: Store, *, subject: str, vacuum: bool = True) -> SubjectErasureResult:
    """Permanently remove a subject's values from the decision log, and record the erasure.

    Args:
        store: The model store.
        subject: A caller's subject id, or a lookup's key.
        vacuum: Whether to rebuild a SQLite file afterwards, which removes the old bytes from it.

    Returns:
        The record of the erasure, and whether rebuilding the file failed.

    Raises:
        OptionError: If `subject` is empty.
        NotFoundError: If the store is empty.
        TamperedError: If an entry of the subject cannot be decoded.
    """
    erasure = store.decisions.erase(subject)
    return SubjectErasureResult(erasure, vacuum and not store.decisions.vacuum())


def prune_decisions(
    store: Store, *, older_than: int | None = None, model: str | None = None, force: bool = False
) -> DecisionPruningResult:
    """Permanently remove expired decisions, so that every hash chain still verifies.

    Args:
        store: The model store.
        older_than: The retention period in days, for `model` or else for each model without a stored one.
        model: The name of the only model to prune, or None for all models.
        force: Whether to remove entries that fail verification too.

    Returns:
        The number of entries removed, and the time that they all precede.

    Raises:
        OptionError: If `older_than` is negative, or if it is None and no stored period applies.
        TamperedError: If an entry to remove fails verification and `force` is not set.
    """
    if older_than is not None and older_than < 0:
        raise OptionError(f"`older_than` must be at least 0 days, got {older_than}.")
    before = None if older_than is None else datetime.now(UTC) - timedelta(days=older_than)
    return DecisionPruningResult(store.decisions.prune(before, name=model, force=force), before)


def resolve_log_reference(store: Store, reference: str) -> tuple[str, int | None]:
    """Return the model name and version number of a reference. A bare name selects all versions: None."""
    name = Reference.parse(reference).name
    return name, store.version(reference).number if "@" in reference else None


def _read_chain_heads(path: Path) -> dict[str, ChainHead]:
    """Read a JSON object that maps each writer to its chain head."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, ChainHead])
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    except msgspec.DecodeError as error:
        raise OptionError(
            f"`against` must be a JSON file of chain heads, but {path} is not: {error}."
        ) from None
