"""Checkpoints in SQL: Postgres for production, SQLite for the demo."""

from stream_bandit.store.database import StoreUnavailable
from stream_bandit.store.records import (
    Change,
    Checkpoint,
    Claim,
    Fenced,
    LastSeen,
    News,
    Rewound,
    ShardCheckpoint,
    StoredShard,
)
from stream_bandit.store.store import Store

__all__ = [
    "Change",
    "Checkpoint",
    "Claim",
    "Fenced",
    "LastSeen",
    "News",
    "Rewound",
    "ShardCheckpoint",
    "Store",
    "StoreUnavailable",
    "StoredShard",
]
