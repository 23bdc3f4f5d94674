"""Stores checkpoints in SQL: Postgres for production, and SQLite for the demo. Start reading at `store.py`."""

from stream_bandit.store.database import Fenced, Rewound, StoreUnavailable
from stream_bandit.store.evidence_log import EvidenceDelta, LogEntry
from stream_bandit.store.store import Checkpoint, ClaimedShards, LastSeen, ShardCheckpoint, Store, StoredShard

__all__ = [
    "Checkpoint",
    "ClaimedShards",
    "EvidenceDelta",
    "Fenced",
    "LastSeen",
    "LogEntry",
    "Rewound",
    "ShardCheckpoint",
    "Store",
    "StoreUnavailable",
    "StoredShard",
]
