"""Run by `stream-bandit init`, which passes in its connection."""

from alembic import context

from stream_bandit.store.tables import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"], target_metadata=metadata, version_table=VERSION_TABLE
)
with context.begin_transaction():
    context.run_migrations()
