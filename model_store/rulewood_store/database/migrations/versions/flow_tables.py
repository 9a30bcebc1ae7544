"""Revision 0002: the tables of flows, computed policies and derived features. No existing table changes."""

from sqlalchemy import Column, ForeignKey, Integer

from rulewood_store.database.column_types import HASH_TYPE, NAME_TYPE, TEXT_TYPE
from rulewood_store.database.migrations.operations import (
    build_float_columns,
    build_required_column,
    create_content_table,
    create_table,
    create_view,
)

revision = "0002"
down_revision = "0001"

_TABLE_LISTING_VIEW = """
VIEW rulewood_table_listing AS
SELECT v.name AS model, v.number AS version, a.alias IS NOT NULL AS is_live,
       s.name AS table_name, s.hit_policy, c.row_index, c.column_index, h.kind, h.header, c.text
FROM rulewood_flow_table_cells c
JOIN rulewood_flow_table_columns h
  ON h.version_id = c.version_id AND h.step = c.step AND h.column_index = c.column_index
JOIN rulewood_flow_steps s ON s.version_id = c.version_id AND s.step = c.step
JOIN rulewood_versions v ON v.id = c.version_id
LEFT JOIN rulewood_aliases a ON a.name = v.name AND a.number = v.number AND a.alias = 'live'
"""


def upgrade() -> None:
    """Create every table and view that does not exist yet."""
    create_content_table(
        "flow_fields",
        ["field"],
        build_required_column("scope", NAME_TYPE),
        build_required_column("name", TEXT_TYPE),
        build_required_column("kind", NAME_TYPE),
        *build_float_columns("minimum", "maximum"),
        build_required_column("settings", TEXT_TYPE),
    )
    create_content_table(
        "flow_steps",
        ["step"],
        build_required_column("name", TEXT_TYPE),
        build_required_column("kind", NAME_TYPE),
        build_required_column("line", Integer),
        Column("expression", TEXT_TYPE),
        Column("hit_policy", NAME_TYPE),
        Column("model_reference", TEXT_TYPE),
        Column("model_digest", HASH_TYPE),
    )
    create_content_table(
        "flow_table_columns",
        ["step", "column_index"],
        build_required_column("kind", NAME_TYPE),
        build_required_column("header", TEXT_TYPE),
        Column("priorities", TEXT_TYPE),
        Column("default_value", TEXT_TYPE),
    )
    create_content_table("flow_table_rows", ["step", "row_index"], build_required_column("line", Integer))
    create_content_table(
        "flow_table_cells", ["step", "row_index", "column_index"], build_required_column("text", TEXT_TYPE)
    )
    create_content_table(
        "flow_rules",
        ["clause"],
        *(Column(name, TEXT_TYPE) for name in ("text", "reason_code", "reason_text")),
    )
    create_content_table(
        "flow_outputs",
        ["output"],
        Column("clause", Integer),
        build_required_column("name", TEXT_TYPE),
        build_required_column("expression", TEXT_TYPE),
    )
    create_table(
        "pinned_models",
        Column("version_id", Integer, ForeignKey("rulewood_versions.id"), primary_key=True),
        Column("digest", HASH_TYPE, primary_key=True),
        Column("model_version_id", Integer, ForeignKey("rulewood_versions.id"), nullable=False),
    )
    create_view(_TABLE_LISTING_VIEW)
