"""Checkpoints in SQL: Postgres for production, SQLite for the demo."""

from stream_bandit.store.database import StoreUnavailable
from stream_bandit.store.records import Checkpoint, Claim, Fenced, News, ShardCheckpoint, StoredShard
from stream_bandit.store.store import Store

__all__ = ["Checkpoint", "Claim", "Fenced", "News", "ShardCheckpoint", "Store", "StoreUnavailable", "StoredShard"]
