"""The model store's public API."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from sqlalchemy import Connection, select

from rulewood.audit.structure import validate_rule_coverage
from rulewood.model import Model
from rulewood.policy.definition import FlowModel
from rulewood.rules.ruleset import get_rule_set
from rulewood.utils.config_files import STORE_FILE_VARIABLE
from rulewood.utils.database import get_sqlite_path
from rulewood.utils.gc import raise_gc_threshold
from rulewood_store.database import tables
from rulewood_store.database.identity import read_identity
from rulewood_store.database.tables import models_table
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.log import DecisionStore
from rulewood_store.errors import IncompatibleError, NoModelError, NotFoundError, StoreError
from rulewood_store.references import CHALLENGER, LIVE, SHADOW, Reference, check_alias, check_name
from rulewood_store.registry import aliases, pinned_models, versions
from rulewood_store.registry.aliases import Move
from rulewood_store.registry.digests import AliasSnapshot, VersionKey, read_alias_snapshot
from rulewood_store.registry.resolver import StoreModelResolver
from rulewood_store.registry.versions import SerializedVersion, Version, VersionRow
from rulewood_store.serialization.version_rows import PLAIN_DIGEST_FORMAT

DEFAULT_URL = "sqlite:///rulewood.db"


class Store:
    """A model registry and decision log in a SQL database.

    Threads can share a `Store`, and processes can share its database. It connects on first use, and the first
    `publish` creates the tables. Use it as a context manager, or call `close`.

    A reference selects a version: `credit@3` by number, `credit@ALIAS` by alias, and `credit` is short for
    `credit@live`. Any method that queries the database raises `StoreUnavailableError` if it is unreachable.

    Args:
        url: A SQLite, PostgreSQL or MySQL URL. The default is the environment variable `RULEWOOD_STORE`, then
            the contents of the file that `RULEWOOD_STORE_FILE` names, then `sqlite:///rulewood.db`.

    Raises:
        StoreError: If the URL is invalid, or the file `RULEWOOD_STORE_FILE` cannot be read.
    """

    def __init__(self, url: str | None = None) -> None:
        self.url = url or os.environ.get("RULEWOOD_STORE") or _read_url_file() or DEFAULT_URL
        """The database URL, including any password. Use `location` for display."""
        self._database = Database(self.url)
        self.decisions = DecisionStore(self._database, self.load)
        """The decision log."""

    @property
    def path(self) -> Path | None:
        """The database file of a SQLite store, or None for any other store."""
        return get_sqlite_path(self._database.engine.url)

    @property
    def location(self) -> str:
        """The database URL with its password redacted."""
        return self._database.location

    def __repr__(self) -> str:
        return f"<Store at {self.location}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the pooled database connections."""
        self._database.engine.dispose()

    @raise_gc_threshold()
    def publish(
        self,
        name: str,
        model: Model,
        *,
        promote: bool = False,
        force: bool = False,
        reason: str = "",
        inherit: bool = True,
    ) -> Version:
        """Store a model as the next version of `name`.

        Args:
            name: The model name.
            model: The model or flow to store. The models that it runs are stored with it, if they are new.
            promote: Whether to make the version live. A model's first version always is.
            force: Whether to promote despite a breaking change to the inputs or outputs.
            reason: The reason for the promotion, for the alias history.
            inherit: Whether to inherit the live version's policy, reason texts and protected columns. A flow
                inherits only the protected columns.

        Returns:
            The new version.

        Raises:
            StoreError: If `name` is invalid, or the model contains a value that cannot be stored.
            ModelError: If the model's rules fail validation, it uses an inherited protected column, or it
                was trained without an option that it must inherit, such as `monotone` or `special`.
            IncompatibleError: If the promotion needs `force`. The version is still stored.
        """
        check_name(name)
        if inherit:
            model = self._inherit_from_live_version(name, model)
        _validate_rule_sets(model)
        serialized = SerializedVersion.from_model(model)
        self._database.create_schema(
            needs_latest=serialized.version_row["digest_form"] != PLAIN_DIGEST_FORMAT
        )
        promotion_error = None
        with self._database.begin_write() as connection:
            version_row = pinned_models.write_version(connection, serialized, name)
            number = version_row["number"]
            if promote or number == 1:
                try:
                    aliases.move_alias(connection, version_row, LIVE, "promote", force, reason)
                except IncompatibleError as error:
                    promotion_error = IncompatibleError(
                        f"{name}@{number} is stored, but not promoted. {error}"
                    )
            (version,) = versions.list_versions(connection, tables.versions_table.c.id == version_row["id"])
        if promotion_error:
            raise promotion_error
        return version

    def _inherit_from_live_version(self, name: str, model: Model) -> Model:
        """Check `model` against the live version's options, and add that version's policy and protections."""
        if not (version_row := self._find_live_row(name)):
            return model
        versions.check_seal(version_row)
        # Deferred, because they import Polars and the rule parser.
        from rulewood.training.inheritance import PolicyOptions, resolve_policy
        from rulewood.training.inherited_options import validate_inherited_options

        validate_inherited_options(model, versions.convert_version_row(version_row, []).provenance.options)
        live_model = self._load_inheritable_model(version_row)
        return resolve_policy(model, live_model, PolicyOptions()) if live_model else model

    def load_predecessor(self, name: str) -> Model | None:
        """Load the live version if a new version would inherit settings from it.

        Args:
            name: The model name.

        Returns:
            The live model, or None if there is none or it has neither a policy nor protected columns.
        """
        version_row = self._find_live_row(name)
        return self._load_inheritable_model(version_row) if version_row else None

    def _find_live_row(self, name: str) -> VersionRow | None:
        """Return the row of the live version of `name`, or None if there is none."""
        try:
            with self._begin_model_read(name) as connection:
                return versions.find_version_row(connection, Reference(name, LIVE))
        except NotFoundError:
            return None

    @raise_gc_threshold()
    def _load_inheritable_model(self, version_row: VersionRow) -> Model | None:
        """Load the model of `version_row`, or return None if it has no policy and no protected columns."""
        if not versions.has_inheritable_settings(version_row):
            return None
        with self._database.begin_snapshot() as connection:
            serialized_versions = pinned_models.read_versions(connection, version_row)
        return pinned_models.assemble_versions(serialized_versions)

    @raise_gc_threshold()
    def load(self, reference: str | Reference) -> Model:
        """Load a version, after verifying its rows against its digest.

        Args:
            reference: A reference to the version.

        Returns:
            The model.

        Raises:
            NotFoundError: If `reference` names no version.
            TamperedError: If any of the version's rows changed after it was published.
        """
        parsed_reference = _parse_reference(reference)
        with self._begin_model_read(parsed_reference.name) as connection:
            version_row = versions.find_version_row(connection, parsed_reference)
            serialized_versions = pinned_models.read_versions(connection, version_row)
            # A server journals the model's decisions under this identity, and cannot query it during a call.
            self.decisions.identity = read_identity(connection)
        return pinned_models.assemble_versions(serialized_versions)

    def load_by_digest(self, digest: str) -> Model | None:
        """Load the model that has a digest, under any name or as a part of a flow.

        Args:
            digest: The model's digest, which is the same in every store.

        Returns:
            The model, or None if the store has no intact copy of it.
        """
        if not self._database.exists():
            return None
        with self._database.begin_snapshot() as connection:
            version_row = pinned_models.find_intact_version(connection, digest)
            serialized_versions = pinned_models.read_versions(connection, version_row) if version_row else []
        return pinned_models.assemble_versions(serialized_versions) if serialized_versions else None

    def create_model_resolver(self, previous: Model | None = None) -> StoreModelResolver:
        """Create the function that pins MODEL statements, for `rulewood.from_flow` or `Model.with_policy`.

        Args:
            previous: The version being revised or replaced. A `NAME@3` that it has pinned keeps its meaning,
                even if this store has another model under that name and number.

        Returns:
            A function that takes `NAME`, `NAME@ALIAS` or `NAME@3`, and returns that version of this store.
        """
        return StoreModelResolver(self, previous)

    def version(self, reference: str | Reference) -> Version:
        """Read a version's metadata without loading its model.

        Args:
            reference: A reference to the version.

        Returns:
            The version's number, digest, aliases and provenance.

        Raises:
            NotFoundError: If `reference` names no version.
            TamperedError: If the metadata changed after the version was published.
        """
        parsed_reference = _parse_reference(reference)
        with self._begin_model_read(parsed_reference.name) as connection:
            version_row = versions.find_version_row(connection, parsed_reference)
            versions.check_seal(version_row)
            return versions.list_versions(connection, tables.versions_table.c.id == version_row["id"])[0]

    def versions(self, name: str | None = None) -> list[Version]:
        """List the stored versions.

        Args:
            name: A model name, or None for all models.

        Returns:
            The versions, sorted by name and number.

        Raises:
            NotFoundError: If there is no model called `name`.
        """
        if name is not None:
            with self._begin_model_read(name) as connection:
                versions.require_model(connection, name)
                return versions.list_versions(connection, tables.versions_table.c.name == name)
        if not self._database.exists():
            return []
        with self._database.begin_snapshot() as connection:
            return versions.list_versions(connection)

    def aliases(self) -> dict[tuple[str, str], int]:
        """Read every alias with a single query, which is cheap enough to poll.

        Returns:
            The version number for each (model name, alias) pair.
        """
        return self.poll_aliases().aliases

    def poll_aliases(self, cached_versions: Collection[VersionKey] = ()) -> AliasSnapshot:
        """Read, in one transaction, all that a server needs to keep its model cache current.

        Args:
            cached_versions: The (model name, version number) pairs whose digests are also needed.

        Returns:
            The aliases, the traffic splits, and the digests of the aliased and the cached versions.
        """
        if not self._database.exists():
            return AliasSnapshot({}, {}, {})
        with self._database.begin_snapshot() as connection:
            return read_alias_snapshot(connection, cached_versions)

    def promote(
        self, reference: str | Reference, *, alias: str = LIVE, force: bool = False, reason: str = ""
    ) -> Move:
        """Point an alias at a version, creating the alias if necessary.

        Args:
            reference: A reference to the version.
            alias: The alias to move.
            force: Whether to move it despite a breaking change to the inputs or outputs.
            reason: The reason, for the alias history.

        Returns:
            The new entry of the alias history.

        Raises:
            NotFoundError: If `reference` names no version.
            StoreError: If `alias` is not a valid alias name.
            TamperedError: If the version's rows changed after it was published.
            IncompatibleError: If the change needs `force`.
        """
        parsed_reference = _parse_reference(reference)
        check_alias(alias)
        with self._lock_model(parsed_reference.name) as connection:
            version_row = versions.find_version_row(connection, parsed_reference)
            pinned_models.read_versions(connection, version_row)
            return aliases.move_alias(connection, version_row, alias, "promote", force, reason)

    def rollback(self, name: str, *, alias: str = LIVE, force: bool = False, reason: str = "") -> Move:
        """Undo an alias's latest promotion. Each further call undoes the promotion before that.

        If the version that is rolled back is also the challenger, its challenge ends.

        Args:
            name: The model name.
            alias: The alias to roll back.
            force: Whether to move it despite a breaking change to the inputs or outputs.
            reason: The reason, for the alias history.

        Returns:
            The new entry of the alias history.

        Raises:
            NotFoundError: If the model or alias does not exist.
            StoreError: If there is no promotion to undo.
            TamperedError: If the earlier version's rows changed after it was published.
            IncompatibleError: If the change needs `force`.
        """
        check_alias(alias)
        with self._lock_model(name) as connection:
            version_row = aliases.find_rollback_target(connection, name, alias)
            pinned_models.read_versions(connection, version_row)
            return aliases.move_alias(connection, version_row, alias, "rollback", force, reason)

    def start_challenge(
        self,
        reference: str | Reference,
        traffic_fraction: float | None,
        *,
        force: bool = False,
        reason: str = "",
    ) -> Move:
        """Deploy a version as the model's challenger (a canary) or as its shadow.

        Args:
            reference: A reference to the version.
            traffic_fraction: The fraction of live traffic that the version answers, in (0, 1]. With None, it
                scores live traffic in shadow, without answering it.
            force: Whether to start despite a breaking change for the live version's callers.
            reason: The reason, for the alias history.

        Returns:
            The new entry of the alias history.

        Raises:
            NotFoundError: If `reference` names no version.
            StoreError: If `traffic_fraction` is out of range.
            TamperedError: If the version's rows changed after it was published.
            IncompatibleError: If the change needs `force`.
        """
        if traffic_fraction is not None and not 0 < traffic_fraction <= 1:
            raise StoreError(
                f"The traffic share must be above 0 and at most 1, such as 0.1, got {traffic_fraction:g}."
            )
        parsed_reference = _parse_reference(reference)
        with self._lock_model(parsed_reference.name) as connection:
            version_row = versions.find_version_row(connection, parsed_reference)
            pinned_models.read_versions(connection, version_row)
            return aliases.move_alias(
                connection,
                version_row,
                SHADOW if traffic_fraction is None else CHALLENGER,
                "challenge",
                force,
                reason,
                traffic_fraction,
            )

    def end_challenges(self, name: str, *, reason: str = "") -> list[Move]:
        """Remove a model's challenger and shadow aliases.

        Args:
            name: The model name.
            reason: The reason, for the alias history.

        Returns:
            One new entry of the alias history for each alias that was removed.

        Raises:
            NotFoundError: If the model has neither a challenger nor a shadow.
        """
        with self._lock_model(name) as connection:
            changes = [
                aliases.remove_alias(connection, name, alias, reason) for alias in (CHALLENGER, SHADOW)
            ]
        if not any(changes):
            raise NotFoundError(f"{name!r} has no challenger and no shadow.")
        return [change for change in changes if change]

    def get_traffic_fractions(self) -> dict[str, float]:
        """Read the traffic split of every model that has a challenger.

        Returns:
            The challenger's fraction of live traffic, by model name.
        """
        return self.poll_aliases().traffic_fractions

    def history(self, name: str) -> list[Move]:
        """Read a model's alias history.

        Args:
            name: The model name.

        Returns:
            Every change to the model's aliases, oldest first.

        Raises:
            NotFoundError: If there is no model called `name`.
        """
        with self._begin_model_read(name) as connection:
            versions.require_model(connection, name)
            return aliases.read_alias_history(connection, name)

    @contextmanager
    def _begin_model_read(self, name: str) -> Iterator[Connection]:
        """Validate `name`, and open a snapshot transaction."""
        self._require_store(name)
        with self._database.begin_snapshot() as connection:
            yield connection

    @contextmanager
    def _lock_model(self, name: str) -> Iterator[Connection]:
        """Open a write transaction that holds the lock on the model's row."""
        self._require_store(name)
        with self._database.begin_write() as connection:
            connection.execute(
                select(models_table).where(models_table.c.name == name).with_for_update()
            ).all()
            yield connection

    def _require_store(self, name: str) -> None:
        """Raise StoreError if `name` is invalid, or NoModelError if the store has no tables yet."""
        check_name(name)
        if not self._database.exists():
            raise NoModelError(name, note=f"The store at {self.location} is empty.")


def _validate_rule_sets(model: FlowModel) -> None:
    """Raise ModelError if the rules of `model`, or of a model that it runs, violate their hit policy."""
    if (rule_set := get_rule_set(model.body)) is not None:
        validate_rule_coverage(rule_set, model.schema)
    for step in model.policy.model_steps if model.policy else ():
        _validate_rule_sets(step.pinned.model)


def _read_url_file() -> str | None:
    """Return the URL in the file that `RULEWOOD_STORE_FILE` names, or None if the variable is not set."""
    if not (path := os.environ.get(STORE_FILE_VARIABLE)):
        return None
    try:
        return Path(path).read_text().strip()
    except OSError as error:
        raise StoreError(
            f"Cannot read {path}, which {STORE_FILE_VARIABLE} names: {error.strerror}."
        ) from None


def _parse_reference(reference: str | Reference) -> Reference:
    """Parse a reference. A `Reference` is parsed from its text too, which validates it."""
    return Reference.parse(str(reference))
