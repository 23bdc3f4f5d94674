"""What each ad was charged past a budget, and so was not billed."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("bandit_arms", sa.Column("overdelivery_nanos", sa.Double, nullable=False, server_default="0"))
