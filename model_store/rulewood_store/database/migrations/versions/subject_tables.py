"""Revision 0003: the subject index, erasure records and retention periods. No existing table changes."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, inspect

from rulewood_store.database.column_types import CONTENT_TABLE_OPTIONS, HASH_TYPE, NAME_TYPE, TEXT_TYPE
from rulewood_store.database.migrations.operations import build_required_column, create_table

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    """Create every table and index that does not exist yet."""
    create_table(
        "decision_subjects",
        Column("writer", HASH_TYPE, primary_key=True),
        Column("sequence", BigInteger, primary_key=True, autoincrement=False),
        Column("subject_key", HASH_TYPE, primary_key=True),
        **CONTENT_TABLE_OPTIONS,
    )
    if not inspect(op.get_bind()).has_index(
        "rulewood_decision_subjects", "rulewood_decision_subjects_by_key"
    ):
        op.create_index("rulewood_decision_subjects_by_key", "rulewood_decision_subjects", ["subject_key"])
    create_table(
        "erasures",
        Column("subject_key", HASH_TYPE, primary_key=True),
        Column("microseconds", BigInteger, primary_key=True, autoincrement=False),
        build_required_column("erased_by", TEXT_TYPE),
        build_required_column("row_count", BigInteger),
    )
    create_table(
        "retention",
        Column("name", NAME_TYPE, primary_key=True),
        Column("days", Integer),
        build_required_column("expired_before", BigInteger),
    )
