"""The Alembic environment script, which runs migrations on the connection that `upgrade_schema` passes."""

from alembic import context

from rulewood_store.database.migrations import REVISION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=REVISION_TABLE)
with context.begin_transaction():
    context.run_migrations()
