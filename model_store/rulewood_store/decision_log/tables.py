"""The decision log's tables."""

from sqlalchemy import BigInteger, Column, Index, Integer, SmallInteger, Table

from rulewood_store.database.column_types import (
    BYTES_TYPE,
    CONTENT_TABLE_OPTIONS,
    HASH_TYPE,
    NAME_TYPE,
    TABLE_OPTIONS,
    TEXT_TYPE,
)
from rulewood_store.database.tables import metadata

writers_table = Table(
    "rulewood_writers",
    metadata,
    Column("writer", HASH_TYPE, primary_key=True),
    Column("head_sequence", BigInteger, nullable=False),
    Column("head_link", HASH_TYPE, nullable=False),
    Column("pruned_sequence", BigInteger, nullable=False),
    Column("pruned_link", HASH_TYPE, nullable=False),
    **TABLE_OPTIONS,
)

entries_table = Table(
    "rulewood_decisions",
    metadata,
    Column("writer", HASH_TYPE, primary_key=True),
    Column("sequence", BigInteger, primary_key=True, autoincrement=False),
    Column("microseconds", BigInteger, nullable=False),
    Column("name", NAME_TYPE, nullable=False),
    Column("version", Integer, nullable=False),
    Column("request_key", HASH_TYPE),
    Column("kind", SmallInteger, nullable=False),
    Column("row_count", Integer, nullable=False),
    Column("link", HASH_TYPE, nullable=False),
    Column("payload", BYTES_TYPE, nullable=False),
    # The last three columns make this a covering index for counting decisions and listing their versions.
    Index(
        "rulewood_decisions_by_time",
        "name",
        "microseconds",
        "writer",
        "sequence",
        "kind",
        "version",
        "row_count",
    ),
    **TABLE_OPTIONS,
)
# Descending time finds a later attempt immediately, however often a caller has reused a request id.
Index(
    "rulewood_decisions_by_request",
    entries_table.c.request_key,
    entries_table.c.name,
    entries_table.c.microseconds.desc(),
)

overflow_table = Table(
    "rulewood_decision_overflow",
    metadata,
    Column("writer", HASH_TYPE, primary_key=True),
    Column("sequence", BigInteger, primary_key=True, autoincrement=False),
    Column("part", Integer, primary_key=True, autoincrement=False),
    Column("payload", BYTES_TYPE, nullable=False),
    **TABLE_OPTIONS,
)

outcomes_table = Table(
    "rulewood_outcomes",
    metadata,
    Column("writer", HASH_TYPE, primary_key=True),
    Column("sequence", BigInteger, primary_key=True, autoincrement=False),
    Column("place", Integer, primary_key=True, autoincrement=False),  # The index in a batch, or -1.
    Column("name", NAME_TYPE, nullable=False),
    Column("version", Integer, nullable=False),
    Column("microseconds", BigInteger, nullable=False),  # The time of the decision.
    Column("outcome", TEXT_TYPE, nullable=False),
    Index("rulewood_outcomes_by_time", "name", "version", "microseconds"),
    **TABLE_OPTIONS,
)

subjects_table = Table(
    "rulewood_decision_subjects",
    metadata,
    Column("writer", HASH_TYPE, primary_key=True),
    Column("sequence", BigInteger, primary_key=True, autoincrement=False),
    Column("subject_key", HASH_TYPE, primary_key=True),
    Index("rulewood_decision_subjects_by_key", "subject_key"),
    **CONTENT_TABLE_OPTIONS,
)

erasures_table = Table(
    "rulewood_erasures",
    metadata,
    Column("subject_key", HASH_TYPE, primary_key=True),
    Column("microseconds", BigInteger, primary_key=True, autoincrement=False),
    Column("erased_by", TEXT_TYPE, nullable=False),
    Column("row_count", BigInteger, nullable=False),
    **TABLE_OPTIONS,
)

retention_table = Table(
    "rulewood_retention",
    metadata,
    Column("name", NAME_TYPE, primary_key=True),
    Column("days", Integer),
    Column("expired_before", BigInteger, nullable=False),  # Every tombstone of a prune precedes this time.
    **TABLE_OPTIONS,
)

PAYLOAD_CHUNK_BYTES = 2**20
"""A longer payload continues in `overflow_table`, because databases limit the size of a statement."""
