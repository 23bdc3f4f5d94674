"""Checkpoints in SQL: Postgres for production, SQLite for the demo."""

from stream_bandit.store.database import StoreUnavailable
from stream_bandit.store.records import (
    Change,
    Checkpoint,
    Claim,
    EvidenceDelta,
    Fenced,
    LastSeen,
    Rewound,
    ShardCheckpoint,
    StoredShard,
)
from stream_bandit.store.store import Store

__all__ = [
    "Change",
    "Checkpoint",
    "Claim",
    "EvidenceDelta",
    "Fenced",
    "LastSeen",
    "Rewound",
    "ShardCheckpoint",
    "Store",
    "StoreUnavailable",
    "StoredShard",
]
