"""Schema migrations. Importing this package does not import Alembic."""

REVISION = "0003"
SUPPORTED_REVISIONS = ("0001", "0002", REVISION)
"""A store at any of these opens unchanged. It is upgraded when the later tables are first needed."""
REVISION_TABLE = "rulewood_revision"
"""Differs from the default `alembic_version`, which another application in the database may use."""
