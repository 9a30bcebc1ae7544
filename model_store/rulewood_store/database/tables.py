"""The catalog tables: models, versions, aliases, alias history and pinned models."""

from sqlalchemy import (
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Integer,
    MetaData,
    Table,
    UniqueConstraint,
)

from rulewood_store.database.column_types import HASH_TYPE, NAME_TYPE, TABLE_OPTIONS, TEXT_TYPE, UTC_TIME_TYPE

metadata = MetaData()

models_table = Table(
    "rulewood_models",
    metadata,
    Column("name", NAME_TYPE, primary_key=True),
    Column("last_number", Integer, nullable=False),
    **TABLE_OPTIONS,
)

versions_table = Table(
    "rulewood_versions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", NAME_TYPE, ForeignKey(models_table.c.name), nullable=False),
    Column("number", Integer, nullable=False),
    Column("created_at", UTC_TIME_TYPE, nullable=False),
    Column("created_by", TEXT_TYPE, nullable=False),
    Column("kind", NAME_TYPE, nullable=False),
    Column("algorithm", TEXT_TYPE, nullable=False),
    Column("size", TEXT_TYPE, nullable=False),
    Column("interface", TEXT_TYPE, nullable=False),
    Column("schema_settings", TEXT_TYPE, nullable=False),
    Column("body_settings", TEXT_TYPE, nullable=False),
    Column("provenance", TEXT_TYPE, nullable=False),
    Column("digest_form", Integer, nullable=False),
    Column("digest", HASH_TYPE, nullable=False),
    Column("seal", HASH_TYPE, nullable=False),
    UniqueConstraint("name", "number", name="rulewood_versions_number"),
    sqlite_autoincrement=True,
    **TABLE_OPTIONS,
)

aliases_table = Table(
    "rulewood_aliases",
    metadata,
    Column("name", NAME_TYPE, primary_key=True),
    Column("alias", NAME_TYPE, primary_key=True),
    Column("number", Integer, nullable=False),
    Column("share", Double),
    ForeignKeyConstraint(["name", "number"], [versions_table.c.name, versions_table.c.number]),
    **TABLE_OPTIONS,
)

moves_table = Table(
    "rulewood_moves",
    metadata,
    Column("name", NAME_TYPE, ForeignKey(models_table.c.name), primary_key=True),
    Column("step", Integer, primary_key=True, autoincrement=False),
    Column("alias", NAME_TYPE, nullable=False),
    Column("action", NAME_TYPE, nullable=False),
    Column("previous", Integer),
    Column("number", Integer, nullable=False),
    Column("moved_at", UTC_TIME_TYPE, nullable=False),
    Column("moved_by", TEXT_TYPE, nullable=False),
    Column("reason", TEXT_TYPE, nullable=False),
    Column("forced", Boolean, nullable=False),
    Column("share", Double),
    **TABLE_OPTIONS,
)

# The foreign key prevents the deletion of a version that a flow runs.
pinned_models_table = Table(
    "rulewood_pinned_models",
    metadata,
    Column("version_id", Integer, ForeignKey(versions_table.c.id), primary_key=True),
    Column("digest", HASH_TYPE, primary_key=True),
    Column("model_version_id", Integer, ForeignKey(versions_table.c.id), nullable=False),
    **TABLE_OPTIONS,
)
