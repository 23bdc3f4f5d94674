"""What a worker and the store hand each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine import Changes
from stream_bandit.errors import StreamBanditError


class Fenced(StreamBanditError):
    """Another worker has claimed one of this worker's shards."""


class Rewound(StreamBanditError):
    """The database lacks commits that it once had, as after a failover or a restore from backup."""

    def __init__(self, missing: str) -> None:
        super().__init__(f"The database has gone back in time: it no longer has {missing}.")


class Change(NamedTuple):
    """An entry in the evidence log. A rewound database uses numbers again, so the other fields identify it too."""

    seq: int = 0
    token: str = ""
    time: int = 0


@dataclass(frozen=True)
class LastSeen:
    """What a worker last wrote to the database and read from it. The store checks that all of it is still there."""

    owner: str
    epochs: dict[int, int]  # by shard
    checkpoints: dict[int, str | None]  # the token of each shard's last checkpoint
    evidence: Change
    server: str  # the identity of the database server, from `Claim` or `EvidenceDelta`


@dataclass(frozen=True)
class ShardCheckpoint:
    shard: int
    position: bytes
    requests_offset: int
    lag: int


@dataclass(frozen=True)
class Checkpoint:
    """All that changed on one worker since its last checkpoint. It is stored whole or not at all."""

    token: str  # unique, so that writing it again after a lost reply changes nothing
    time: int
    shards: list[ShardCheckpoint]
    changes: Changes
    counts: dict[str, int]  # The worker's own, such as dead letters. The engine's are in `changes`.
    catalog: dict[str, dict[str, Any] | None]  # None removes the ad
    catalog_position: tuple[str, int] | None  # topic id and next offset, from the owner of shard 0 only
    shard_count: int = 0  # of the whole deployment, since a rewound database may lack some shards' rows


@dataclass(frozen=True)
class EvidenceDelta:
    """Evidence that the reader has not seen, up to and including the change `latest`."""

    latest: Change
    parts: list[Arrays]
    complete: bool  # the parts sum to all the evidence there is, the reader's own included
    model_changes: Sequence[Change] = ()  # the rollbacks and warm starts among them
    server: str = ""
    lease: Arrays | None = None  # granted to the checkpoint that was saved


@dataclass(frozen=True)
class StoredShard:
    shard: int
    epoch: int
    checkpoint: str | None
    position: bytes | None  # before its first checkpoint: shard 0's, from when this shard appeared


@dataclass(frozen=True)
class Claim:
    shards: list[StoredShard]
    states: dict[str, bytes]  # by checkpoint token
    catalog_topic_id: str | None
    server: str
