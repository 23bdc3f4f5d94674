"""The counts and spend of long-removed ads and campaigns, which workers no longer keep in memory."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "bandit_archive",
        sa.Column("deployment", sa.Text, primary_key=True),
        sa.Column("key", sa.BigInteger, primary_key=True),
        sa.Column("tally", sa.Text, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("sums", sa.Text, nullable=False),
    )
