"""Checkpoints, evidence, the catalog and the rows that people query."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _create(name: str, key: dict[str, type], **columns: type) -> None:
    optional = {"ad_id", "checkpoint", "position", "requests_offset", "checkpointed_at", "catalog_topic_id"}
    op.create_table(
        f"bandit_{name}",
        sa.Column("deployment", sa.Text, primary_key=True),
        *(sa.Column(column, kind, primary_key=True) for column, kind in key.items()),
        *(sa.Column(column, kind, nullable=column in optional) for column, kind in columns.items()),
    )


def upgrade() -> None:
    long, text, blob = sa.BigInteger, sa.Text, sa.LargeBinary
    _create("deployments", {}, evidence_seq=long, catalog_offset=long, catalog_topic_id=text)
    _create(
        "shards",
        {"shard": sa.Integer},
        epoch=long,
        owner=text,
        checkpoint=text,
        position=blob,
        requests_offset=long,
        lag=long,
        checkpointed_at=long,
    )
    _create("checkpoints", {"token": text}, state=blob)
    _create("segments", {"shard": sa.Integer, "newest": long, "token": text}, data=blob)
    _create("evidence", {"is_base": sa.Boolean, "seq": long}, token=text, created_at=long, data=blob)
    _create("ads", {"ad_id": text}, record=text)
    _create("totals", {"name": text}, value=long)
    _create(
        "arms",
        {"ad_key": long},
        ad_id=text,
        impressions=long,
        clicks=long,
        learned_clicks=sa.Double,
        exposure=sa.Double,
    )
    op.execute(
        """
        CREATE VIEW bandit_posteriors AS
        SELECT deployment, ad_id, impressions, clicks, exposure, 1 + learned_clicks AS alpha,
               1 + CASE WHEN exposure > learned_clicks THEN exposure - learned_clicks ELSE 0 END AS beta
        FROM bandit_arms WHERE ad_id IS NOT NULL
        """
    )
    if op.get_bind().dialect.name == "postgresql":
        # Segments are mostly hashes: trying to compress them costs time and saves little.
        op.execute("ALTER TABLE bandit_segments ALTER COLUMN data SET STORAGE EXTERNAL")
