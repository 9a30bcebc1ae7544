"""Column types and table options that behave identically on every supported database.

The migration uses these too, so any change here is a schema change.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from sqlalchemy import Column, DateTime, Dialect, Double, Integer, LargeBinary, String, Text
from sqlalchemy.dialects import mysql, sqlite
from sqlalchemy.schema import SchemaItem

from rulewood_store.references import MAX_NAME_LENGTH


class _SqliteDateTime(sqlite.DATETIME):
    """A DATETIME that tolerates invalid values, since SQLite does not enforce column types.

    An invalid value is read as `datetime.min`, which then fails the version's seal check.
    """

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], datetime]:
        def parse_datetime(value: Any) -> datetime:
            try:
                return datetime.fromisoformat(value)
            except (TypeError, ValueError):
                return datetime.min

        return parse_datetime


NAME_TYPE = String(MAX_NAME_LENGTH)
BYTES_TYPE = LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")
HASH_TYPE = String(64)
TEXT_TYPE = Text().with_variant(mysql.LONGTEXT(), "mysql")  # MySQL's TEXT holds 64 kB.
UTC_TIME_TYPE = (
    DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql").with_variant(_SqliteDateTime, "sqlite")
)

# MySQL's default collation is case-insensitive, and would treat `Credit` and `credit` as the same name.
TABLE_OPTIONS: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}
CONTENT_TABLE_OPTIONS: dict[str, Any] = {**TABLE_OPTIONS, "sqlite_with_rowid": False}

SPECIAL_NUMBERS_COLUMN = "special_numbers"
"""The JSON column for a row's infinities, NaNs and negative zeros, which some databases cannot store."""


def build_content_columns(keys: list[str], *value_columns: Column[Any]) -> list[SchemaItem]:
    """Build the columns of a content table, whose primary key is `version_id` and the integer `keys`.

    `version_id` is not a foreign key: checking one for each row would cost more than writing the row, and the
    digest already proves that the rows belong to the version.
    """
    key_columns = [
        Column(name, Integer, primary_key=True, autoincrement=False) for name in ["version_id", *keys]
    ]
    has_floats = any(isinstance(column.type, Double) for column in value_columns)
    return [
        *key_columns,
        *value_columns,
        *([Column(SPECIAL_NUMBERS_COLUMN, TEXT_TYPE)] if has_floats else []),
    ]
