"""The tables as the latest migration leaves them. Times are epoch milliseconds; binary columns hold bundles."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, ColumnElement, Double, Integer, LargeBinary, MetaData, Table, Text

VERSION_TABLE = "bandit_migrations"
metadata = MetaData()


def _table(name: str, *columns: Column[Any]) -> Table:
    return Table(f"bandit_{name}", metadata, Column("deployment", Text, primary_key=True), *columns)


def rows_of(deployment: str, table: Table) -> ColumnElement[bool]:
    return table.c.deployment == deployment


# Every write locks this row first, so a deployment's transactions happen one after another.
deployments = _table(
    "deployments",
    Column("evidence_seq", BigInteger, nullable=False),
    Column("catalog_offset", BigInteger, nullable=False),
    Column("catalog_topic_id", Text),
    Column("partitioners", Text),
)
# Each running worker, standbys included, with its settings as JSON. A row is deleted a day after it was last written.
workers = _table(
    "workers",
    Column("name", Text, primary_key=True),
    Column("settings", Text, nullable=False),
    Column("seen_at", BigInteger, nullable=False),
)
shards = _table(
    "shards",
    Column("shard", Integer, primary_key=True),
    Column("epoch", BigInteger, nullable=False),
    Column("owner", Text, nullable=False),
    Column("checkpoint", Text),
    Column("position", LargeBinary),
    Column("requests_offset", BigInteger),
    Column("lag", BigInteger, nullable=False),
    Column("checkpointed_at", BigInteger),
)
# What a worker's shards share. A row lives for as long as a shard points to it.
checkpoints = _table(
    "checkpoints",
    Column("token", Text, primary_key=True),
    Column("state", LargeBinary, nullable=False),
    Column("lease", LargeBinary),  # The most that its worker may use of each limit after this checkpoint.
)
# The impressions and matched events that a shard gained between two checkpoints. A row is deleted when it expires.
segments = _table(
    "segments",
    Column("shard", Integer, primary_key=True),
    Column("newest", BigInteger, primary_key=True),
    Column("token", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
# Numbered changes to the ledger. A base is the sum of all changes up to its number.
evidence = _table(
    "evidence",
    Column("is_base", Boolean, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("token", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
)
# The rows of the ledger that limits depend on, for ads and campaigns that workers have freed. They go back into the
# evidence if the ad or campaign returns.
archive = _table(
    "archive",
    Column("key", BigInteger, primary_key=True),
    Column("tally", Text, primary_key=True),
    Column("seq", BigInteger, primary_key=True),  # The change that freed the row.
    Column("sums", Text, nullable=False),  # A JSON list.
)
ads = _table("ads", Column("ad_id", Text, primary_key=True), Column("record", Text, nullable=False))
totals = _table("totals", Column("name", Text, primary_key=True), Column("value", BigInteger, nullable=False))
arms = _table(
    "arms",
    Column("ad_key", BigInteger, primary_key=True),
    Column("ad_id", Text),
    Column("impressions", BigInteger, nullable=False),
    Column("clicks", BigInteger, nullable=False),
    Column("learned_clicks", Double, nullable=False),
    Column("exposure", Double, nullable=False),
    Column("spend_nanos", Double, nullable=False, server_default="0"),
    Column("overdelivery_nanos", Double, nullable=False, server_default="0"),
)
