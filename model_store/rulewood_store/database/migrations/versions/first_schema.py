"""Revision 0001: the initial schema."""

from collections.abc import Sequence
from typing import Any

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Integer,
    SmallInteger,
    UniqueConstraint,
    desc,
    inspect,
)

from rulewood_store.database.column_types import (
    BYTES_TYPE,
    HASH_TYPE,
    NAME_TYPE,
    TEXT_TYPE,
    UTC_TIME_TYPE,
)
from rulewood_store.database.migrations.operations import (
    build_float_columns,
    build_required_column,
    create_content_table,
    create_table,
    create_view,
)

revision = "0001"
down_revision = None

_RULE_LISTING_VIEW = """
VIEW rulewood_rule_listing AS
SELECT v.name AS model, v.number AS version, a.alias IS NOT NULL AS is_live,
       r.rule, r.rule_id, r.text, r.prediction, r.value, r.points,
       r.training_rows, r.support, r.confidence, r.lift
FROM rulewood_rules r
JOIN rulewood_versions v ON v.id = r.version_id
LEFT JOIN rulewood_aliases a ON a.name = v.name AND a.number = v.number AND a.alias = 'live'
"""


def upgrade() -> None:
    """Create every table, index and view that does not exist yet."""
    _create_catalog_tables()
    _create_feature_tables()
    _create_rule_tables()
    _create_bayes_tables()
    create_content_table(
        "mbr_references",
        ["reference"],
        *build_float_columns("target", "weight"),
        build_required_column("cells", TEXT_TYPE),
    )
    create_content_table("network_inputs", ["feature"], *build_float_columns("centre", "spread"))
    create_content_table("network_weights", ["layer", "unit"], build_required_column("weights", TEXT_TYPE))
    create_content_table(
        "policies",
        ["policy"],
        build_required_column("text", TEXT_TYPE),
        build_required_column("settings", TEXT_TYPE),
    )
    text_columns = (build_required_column(name, TEXT_TYPE) for name in ("decision", "conditions", "outputs"))
    create_content_table(
        "policy_clauses", ["clause"], build_required_column("kind", NAME_TYPE), *text_columns
    )
    create_content_table("backgrounds", ["background"], build_required_column("marginals", TEXT_TYPE))
    _create_decision_log_tables()
    create_view(_RULE_LISTING_VIEW)


def _create_decision_log_tables() -> None:
    """Create the tables and indexes for writers, log entries, payload overflow and outcomes."""

    def build_key_columns() -> tuple[Column[Any], ...]:
        """Return new `Column` objects for the primary key of a log entry."""
        return Column("writer", HASH_TYPE, primary_key=True), Column(
            "sequence", BigInteger, primary_key=True, autoincrement=False
        )

    create_table(
        "writers",
        Column("writer", HASH_TYPE, primary_key=True),
        build_required_column("head_sequence", BigInteger),
        build_required_column("head_link", HASH_TYPE),
        build_required_column("pruned_sequence", BigInteger),
        build_required_column("pruned_link", HASH_TYPE),
    )
    create_table(
        "decisions",
        *build_key_columns(),
        build_required_column("microseconds", BigInteger),
        build_required_column("name", NAME_TYPE),
        build_required_column("version", Integer),
        Column("request_key", HASH_TYPE),
        build_required_column("kind", SmallInteger),
        build_required_column("row_count", Integer),
        build_required_column("link", HASH_TYPE),
        build_required_column("payload", BYTES_TYPE),
    )
    time_index_columns = ["name", "microseconds", "writer", "sequence", "kind", "version", "row_count"]
    _create_index("rulewood_decisions_by_time", "rulewood_decisions", time_index_columns)
    _create_index(
        "rulewood_decisions_by_request", "rulewood_decisions", ["request_key", "name", desc("microseconds")]
    )
    create_table(
        "decision_overflow",
        *build_key_columns(),
        Column("part", Integer, primary_key=True, autoincrement=False),
        build_required_column("payload", BYTES_TYPE),
    )
    create_table(
        "outcomes",
        *build_key_columns(),
        Column("place", Integer, primary_key=True, autoincrement=False),
        build_required_column("name", NAME_TYPE),
        build_required_column("version", Integer),
        build_required_column("microseconds", BigInteger),
        build_required_column("outcome", TEXT_TYPE),
    )
    _create_index("rulewood_outcomes_by_time", "rulewood_outcomes", ["name", "version", "microseconds"])


def _create_catalog_tables() -> None:
    """Create the tables for models, versions, aliases and alias history."""
    create_table(
        "models", Column("name", NAME_TYPE, primary_key=True), build_required_column("last_number", Integer)
    )
    create_table(
        "versions",
        Column("id", Integer, primary_key=True),
        Column("name", NAME_TYPE, ForeignKey("rulewood_models.name"), nullable=False),
        build_required_column("number", Integer),
        build_required_column("created_at", UTC_TIME_TYPE),
        build_required_column("created_by", TEXT_TYPE),
        build_required_column("kind", NAME_TYPE),
        build_required_column("algorithm", TEXT_TYPE),
        build_required_column("size", TEXT_TYPE),
        build_required_column("interface", TEXT_TYPE),
        build_required_column("schema_settings", TEXT_TYPE),
        build_required_column("body_settings", TEXT_TYPE),
        build_required_column("provenance", TEXT_TYPE),
        build_required_column("digest_form", Integer),
        build_required_column("digest", HASH_TYPE),
        build_required_column("seal", HASH_TYPE),
        UniqueConstraint("name", "number", name="rulewood_versions_number"),
        sqlite_autoincrement=True,
    )
    create_table(
        "aliases",
        Column("name", NAME_TYPE, primary_key=True),
        Column("alias", NAME_TYPE, primary_key=True),
        build_required_column("number", Integer),
        Column("share", Double),
        ForeignKeyConstraint(["name", "number"], ["rulewood_versions.name", "rulewood_versions.number"]),
    )
    create_table(
        "moves",
        Column("name", NAME_TYPE, ForeignKey("rulewood_models.name"), primary_key=True),
        Column("step", Integer, primary_key=True, autoincrement=False),
        build_required_column("alias", NAME_TYPE),
        build_required_column("action", NAME_TYPE),
        Column("previous", Integer),
        build_required_column("number", Integer),
        build_required_column("moved_at", UTC_TIME_TYPE),
        build_required_column("moved_by", TEXT_TYPE),
        build_required_column("reason", TEXT_TYPE),
        build_required_column("forced", Boolean),
        Column("share", Double),
    )


def _create_feature_tables() -> None:
    """Create the content tables for features and their categories."""
    create_content_table(
        "features",
        ["feature"],
        build_required_column("name", TEXT_TYPE),
        build_required_column("kind", NAME_TYPE),
        build_required_column("used", Boolean),
        build_required_column("settings", TEXT_TYPE),
    )
    create_content_table("categories", ["feature", "code"], build_required_column("category", TEXT_TYPE))


def _create_rule_tables() -> None:
    """Create the content tables for rules and their conditions."""
    create_content_table(
        "rules",
        ["rule"],
        build_required_column("rule_id", BigInteger),
        Column("value", Double),
        Column("points", BigInteger),
        build_required_column("text", TEXT_TYPE),
        Column("prediction", TEXT_TYPE),
        *build_float_columns("training_rows", "support", "confidence", "lift"),
    )
    create_content_table(
        "rule_classes", ["rule", "class_code"], *build_float_columns("probability", "training_rows")
    )
    create_content_table("rule_conditions", ["rule", "place"], build_required_column("condition_id", Integer))
    create_content_table(
        "conditions",
        ["condition_id"],
        build_required_column("feature_name", TEXT_TYPE),
        build_required_column("test", NAME_TYPE),
        build_required_column("missing_passes", Boolean),
        *build_float_columns("low", "high"),
        Column("low_closed", Boolean),
        Column("high_closed", Boolean),
    )
    create_content_table(
        "condition_values",
        ["condition_id", "place"],
        Column("category", TEXT_TYPE),
        *build_float_columns("special_code"),
    )


def _create_bayes_tables() -> None:
    """Create the content tables for naive Bayes models."""
    create_content_table("bayes_classes", ["class_code"], *build_float_columns("training_rows"))
    create_content_table("bayes_tables", ["feature"], build_required_column("cells", Integer))
    create_content_table("bayes_moments", ["feature", "class_code"], *build_float_columns("mean", "variance"))
    create_content_table("bayes_cuts", ["feature", "place"], *build_float_columns("cut"))
    create_content_table(
        "bayes_counts", ["feature", "cell", "class_code"], *build_float_columns("training_rows")
    )


def _create_index(name: str, table_name: str, columns: Sequence[Any]) -> None:
    """Create an index if it does not exist. MySQL has no CREATE INDEX IF NOT EXISTS."""
    if not inspect(op.get_bind()).has_index(table_name, name):
        op.create_index(name, table_name, columns)
