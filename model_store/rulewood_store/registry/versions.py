"""Write, look up and verify stored versions."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from typing import Any, Self, TypeAlias

from sqlalchemy import ColumnElement, Connection, Table, select

from rulewood.errors import format_suggestion
from rulewood.model import Model, Provenance
from rulewood_store.database.tables import aliases_table, models_table, versions_table
from rulewood_store.errors import NoModelError, NotFoundError, StoreError, TamperedError
from rulewood_store.references import PINNED_MODELS_NAME, Reference
from rulewood_store.registry import authorship
from rulewood_store.registry.signature import ModelSignature, StoredSignature
from rulewood_store.serialization import flows as flow_mapping
from rulewood_store.serialization import policy as policy_mapping
from rulewood_store.serialization import schema as schema_mapping
from rulewood_store.serialization import version_rows
from rulewood_store.serialization.predictors import get_predictor_mapping
from rulewood_store.serialization.provenance import StoredProvenance
from rulewood_store.serialization.text import escape_text, from_json, to_json, unescape_text
from rulewood_store.serialization.version_rows import DIGEST_FORMATS, ValuesByColumn

VersionRow: TypeAlias = Mapping[Any, Any]
"""A row of `rulewood_versions`."""

# These columns differ between copies of a model, so the digest excludes them. The seal hashes the
# entire row except `id` and itself.
_COPY_SPECIFIC_COLUMNS = ("id", "name", "number", "created_at", "created_by", "digest", "seal")
_MAX_VERSION_NUMBER = 2**31 - 1
_IS_NAMED = versions_table.c.name != PINNED_MODELS_NAME


@dataclass(frozen=True)
class Version:
    """The metadata of an immutable stored version. `str(version)` is its reference, such as "credit@3"."""

    name: str
    """The model name."""
    number: int
    """The version number, starting at 1 for each model."""
    algorithm: str
    """The algorithm that produced the model."""
    size: str
    """A short description of the model's size, such as its number of rules."""
    digest: str
    """The SHA-256 digest of the model's content, which is the same under any name and in any database."""
    created_at: datetime
    """The time of publication, in UTC."""
    created_by: str
    """The value of `RULEWOOD_USER`, or else the operating system's user name, at publication."""
    aliases: tuple[str, ...]
    """The aliases that pointed to this version when it was read, in sorted order."""
    provenance: Provenance
    """The training options, the description of the data and the evaluation."""
    parent: str | None = None
    """The reference of the version that this one was derived from, or None if it is not in this store."""

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    def set_as_parent_of(self, model: Model) -> Model:
        """Record this version as the parent of a derived model.

        Args:
            model: The derived model, which is not modified.

        Returns:
            A copy of `model` whose provenance has this version's reference and digest.
        """
        parent = {**model.provenance.data.get("parent", {}), "version": str(self), "digest": self.digest}
        return replace(
            model, provenance=replace(model.provenance, data={**model.provenance.data, "parent": parent})
        )


@dataclass(frozen=True)
class SerializedVersion:
    """A model converted to rows. It is built before the write transaction, to keep lock times short."""

    version_row: VersionRow
    tables: Mapping[Table, ValuesByColumn]
    pinned_models: Mapping[str, "SerializedVersion"] = field(default_factory=dict)
    """The models that its own MODEL steps run, by digest. Only `from_model` sets them."""

    @property
    def digest(self) -> str:
        """The digest that `version_row` records."""
        return str(self.version_row["digest"])

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Convert a model and those that it pins to rows, and compute their digests."""
        pinned_models = {}

        @cache
        def serialize_pinned_model(pinned_model: Model) -> str:
            serialized = cls.from_model(pinned_model)
            pinned_models[serialized.digest] = serialized
            return serialized.digest

        flow_rows = flow_mapping.to_rows(model, serialize_pinned_model)
        schema_settings, schema_rows = schema_mapping.to_rows(model.schema, model.body.feature_names)
        predictor_settings, predictor_rows = get_predictor_mapping(model.body.kind).to_rows(
            model.body, model.schema
        )
        text_columns = {
            "kind": model.body.kind,
            "algorithm": model.provenance.algorithm,
            "size": model.size_description,
            "interface": to_json(StoredSignature.from_signature(ModelSignature.from_model(model))),
            "schema_settings": schema_settings,
            "body_settings": predictor_settings,
            "provenance": to_json(StoredProvenance.from_provenance(model.provenance)),
        }
        tables = version_rows.to_columns(
            schema_rows | predictor_rows | policy_mapping.to_rows(model) | flow_rows
        )
        version_row = {column: escape_text(text) for column, text in text_columns.items()} | {
            "digest_form": version_rows.select_digest_format(tables)
        }
        return cls(
            version_row | {"digest": compute_version_digest(version_row, tables)}, tables, pinned_models
        )

    def write(self, connection: Connection, name: str, number: int) -> VersionRow:
        """Insert the rows as the version `name@number`, and return its row of `rulewood_versions`."""
        version_row = {
            "name": name,
            "number": number,
            "created_at": authorship.get_utc_now(),
            "created_by": authorship.get_current_user(),
        }
        version_row |= self.version_row
        version_row["seal"] = _compute_seal(version_row)
        connection.execute(versions_table.insert(), version_row)
        inserted_row = find_version_row(connection, Reference(name, number))
        version_rows.write_content(connection, inserted_row["id"], self.tables)
        return inserted_row


def allocate_version_number(connection: Connection, name: str) -> int:
    """Increment and return the model's last version number, locking its row until the transaction ends."""
    from sqlalchemy.dialects import mysql, postgresql, sqlite  # Deferred, because a server never publishes.

    insert_values, update_values = (
        {"name": name, "last_number": 1},
        {"last_number": models_table.c.last_number + 1},
    )
    if connection.dialect.name == "mysql":
        connection.execute(
            mysql.insert(models_table).values(insert_values).on_duplicate_key_update(update_values)
        )
    else:
        insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
        connection.execute(
            insert(models_table)
            .values(insert_values)
            .on_conflict_do_update(index_elements=["name"], set_=update_values)
        )
    return require_model(connection, name)


def find_version_row(connection: Connection, reference: Reference) -> VersionRow:
    """Resolve a reference to its row. Raise NotFoundError if the model, version or alias does not exist."""
    name, selector = reference.name, reference.selector
    number: int | ColumnElement[int]
    if isinstance(selector, int):
        number = min(selector, _MAX_VERSION_NUMBER)
    else:
        alias_query = select(aliases_table.c.number).where(
            aliases_table.c.name == name, aliases_table.c.alias == selector
        )
        number = alias_query.scalar_subquery()
    query = select(versions_table).where(versions_table.c.name == name, versions_table.c.number == number)
    if version_row := connection.execute(query).mappings().first():
        return version_row
    last_number = require_model(connection, name)
    if isinstance(selector, int):
        raise NotFoundError(f"There is no version {reference}. The latest is {name}@{last_number}.")
    alias_names = connection.scalars(select(aliases_table.c.alias).where(aliases_table.c.name == name))
    raise NotFoundError(
        f"The model {name!r} has no alias {selector!r}. {format_suggestion(selector, alias_names)}"
    )


def require_model(connection: Connection, name: str) -> int:
    """Return the model's latest version number. Raise NoModelError if the model does not exist."""
    last_number: int | None = connection.scalar(
        select(models_table.c.last_number).where(models_table.c.name == name)
    )
    if last_number is None:
        raise NoModelError(
            name, sorted(set(connection.scalars(select(models_table.c.name))) - {PINNED_MODELS_NAME})
        )
    return last_number


def list_versions(connection: Connection, *filters: ColumnElement[bool]) -> list[Version]:
    """List the versions that satisfy `filters`, sorted by name and number."""
    aliases_by_id = defaultdict(list)
    alias_query = (
        select(versions_table.c.id, aliases_table.c.alias)
        .join_from(versions_table, aliases_table)
        .where(*filters)
    )
    for version_id, alias in connection.execute(alias_query):
        aliases_by_id[version_id].append(alias)
    rows = connection.execute(select(versions_table).where(_IS_NAMED, *filters)).mappings()
    versions = [convert_version_row(row, aliases_by_id[row["id"]]) for row in rows]
    return sorted(_resolve_parents(connection, versions), key=lambda version: (version.name, version.number))


def _resolve_parents(connection: Connection, versions: list[Version]) -> Iterator[Version]:
    """Yield `versions` with `parent` set by digest, because a recorded reference may be another store's."""
    references_by_digest = defaultdict(list)
    if any("parent" in version.provenance.data for version in versions):
        query = select(versions_table.c.digest, versions_table.c.name, versions_table.c.number)
        for row in connection.execute(query.where(_IS_NAMED).order_by(versions_table.c.id)).mappings():
            references_by_digest[row["digest"]].append(format_reference(row))
    for version in versions:
        recorded = version.provenance.data.get("parent", {})
        copies = references_by_digest[recorded.get("digest")]
        preferred = (
            *(reference for reference in copies if reference == recorded.get("version")),
            *(reference for reference in copies if reference.startswith(f"{version.name}@")),
            *copies,
        )
        yield replace(version, parent=preferred[0]) if preferred else version


def check_seal(version_row: VersionRow) -> None:
    """Raise TamperedError if `version_row` does not match its seal."""
    if _compute_seal(version_row) != version_row["seal"]:
        raise _create_tampered_error(version_row)


def verify_version(version_row: VersionRow, tables: Mapping[Table, ValuesByColumn]) -> None:
    """Verify a version's seal and content digest.

    Raises:
        TamperedError: If either does not match.
        StoreError: If the digest format is unknown to this release.
    """
    check_seal(version_row)
    if version_row["digest_form"] not in DIGEST_FORMATS:
        raise StoreError(
            f"{format_reference(version_row)} was published by a later release of Rulewood. "
            "Upgrade to use it."
        )
    if compute_version_digest(version_row, tables) != version_row["digest"]:
        raise _create_tampered_error(version_row)


def assemble_model(
    version_row: VersionRow, tables: Mapping[Table, ValuesByColumn], pinned_models: Mapping[str, Model]
) -> Model:
    """Deserialize a version's rows without verifying them. `pinned_models` has its models, by digest."""
    rows = version_rows.to_rows(tables)
    schema = schema_mapping.from_rows(unescape_text(version_row["schema_settings"]), rows)
    predictor = get_predictor_mapping(version_row["kind"]).from_rows(
        unescape_text(version_row["body_settings"]), rows, schema
    )
    provenance = _read_provenance(version_row)
    policy = policy_mapping.decode_policy(rows)
    return Model(
        schema,
        predictor,
        provenance,
        policy and flow_mapping.complete_policy(policy, rows, pinned_models.__getitem__),
        policy_mapping.decode_background(rows),
        flow_mapping.decode_derivation(rows),
    )


def has_inheritable_settings(version_row: VersionRow) -> bool:
    """Return whether a version has a policy, derived features or protected columns, from its row alone."""
    return bool(
        read_signature(version_row).decisions
        or version_row["digest_form"] == version_rows.FLOW_DIGEST_FORMAT
        or json.loads(unescape_text(version_row["schema_settings"])).get("protected")
    )


def read_signature(version_row: VersionRow) -> ModelSignature:
    """Verify the seal of `version_row`, and parse its signature."""
    check_seal(version_row)
    return from_json(unescape_text(version_row["interface"]), StoredSignature).to_signature()


def format_reference(version_row: VersionRow) -> str:
    """Return the reference `NAME@NUMBER` of a version."""
    return f"{version_row['name']}@{version_row['number']}"


def _read_provenance(version_row: VersionRow) -> Provenance:
    """Parse the provenance column, without verifying the seal."""
    return from_json(unescape_text(version_row["provenance"]), StoredProvenance).to_provenance()


def convert_version_row(version_row: VersionRow, alias_names: list[str]) -> Version:
    """Convert a row of `rulewood_versions` to a `Version`."""
    # A tampered version must not prevent listing the others, so its JSON is not parsed.
    is_intact = _compute_seal(version_row) == version_row["seal"]
    return Version(
        name=version_row["name"],
        number=version_row["number"],
        algorithm=unescape_text(str(version_row["algorithm"])),
        size=unescape_text(version_row["size"]) if is_intact else "changed after publishing",
        digest=version_row["digest"],
        created_at=version_row["created_at"].replace(tzinfo=UTC),
        created_by=unescape_text(str(version_row["created_by"])),
        aliases=tuple(sorted(alias_names)),
        provenance=_read_provenance(version_row) if is_intact else Provenance("unknown"),
    )


def compute_version_digest(version_row: VersionRow, tables: Mapping[Table, ValuesByColumn]) -> str:
    """Compute the digest of a version's content tables and of its row without `_COPY_SPECIFIC_COLUMNS`."""
    return version_rows.compute_digest(
        {**tables, versions_table: _convert_to_columns(version_row, excluded_columns=_COPY_SPECIFIC_COLUMNS)}
    )


def _compute_seal(version_row: VersionRow) -> str:
    """Compute the hash that binds a version's digest to its name, number, author and creation time."""
    columns = _convert_to_columns(version_row, excluded_columns=("id", "seal")) | {
        "created_at": [str(version_row["created_at"])]
    }
    return version_rows.compute_digest({versions_table: columns})


def _convert_to_columns(version_row: VersionRow, excluded_columns: tuple[str, ...]) -> ValuesByColumn:
    """Convert a row to single-value columns, omitting `excluded_columns`."""
    return {column: [value] for column, value in version_row.items() if column not in excluded_columns}


def _create_tampered_error(version_row: VersionRow) -> TamperedError:
    """Create the error for a version that fails verification."""
    return TamperedError(
        f"{format_reference(version_row)} failed verification: its rows were changed after it was published. "
        "Restore them from a backup, or use another version."
    )
