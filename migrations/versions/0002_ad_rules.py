"""Each ad's spend, and each worker's lease on the limits."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("bandit_arms", sa.Column("spend_nanos", sa.Double, nullable=False, server_default="0"))
    op.add_column("bandit_checkpoints", sa.Column("lease", sa.LargeBinary))
