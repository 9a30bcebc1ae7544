"""The schema operations that migrations share.

MySQL commits each CREATE implicitly, so each is idempotent and can be rerun after an interruption.
"""

from typing import Any

from alembic import op
from sqlalchemy import Column, Double
from sqlalchemy.schema import SchemaItem

from rulewood_store.database.column_types import CONTENT_TABLE_OPTIONS, TABLE_OPTIONS, build_content_columns


def create_table(name: str, *schema_items: SchemaItem, **options: Any) -> None:
    """Create the table `rulewood_{name}` if it does not exist."""
    op.create_table(f"rulewood_{name}", *schema_items, if_not_exists=True, **TABLE_OPTIONS | options)


def create_content_table(name: str, keys: list[str], *value_columns: Column[Any]) -> None:
    """Create a table whose primary key is `version_id` and the integer columns `keys`."""
    create_table(name, *build_content_columns(keys, *value_columns), **CONTENT_TABLE_OPTIONS)


def create_view(definition: str) -> None:
    """Create or replace a view. `definition` is the statement without its leading CREATE."""
    op.execute(("CREATE" if op.get_bind().dialect.name == "sqlite" else "CREATE OR REPLACE") + definition)


def build_required_column(name: str, column_type: Any) -> Column[Any]:
    """Return a NOT NULL column."""
    return Column(name, column_type, nullable=False)


def build_float_columns(*names: str) -> list[Column[Any]]:
    """Return a nullable double-precision column for each name."""
    return [Column(name, Double) for name in names]
