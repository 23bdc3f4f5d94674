"""What a worker and the store hand each other."""

from dataclasses import dataclass
from typing import Any

from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine.rules.lease import LeaseClaim
from stream_bandit.errors import StreamBanditError


class Fenced(StreamBanditError):
    """Another worker has claimed one of this worker's shards."""


@dataclass(frozen=True)
class ShardCheckpoint:
    shard: int
    epoch: int
    position: bytes
    requests_offset: int
    lag: int


@dataclass(frozen=True)
class Checkpoint:
    """All that changed on one worker since its last checkpoint. It is stored whole or not at all."""

    token: str  # unique, so that writing it again after a lost reply changes nothing
    time: int
    shards: list[ShardCheckpoint]
    state: bytes
    segments: list[tuple[int, int, bytes]]  # shard, time of its newest impression, data
    horizon: int  # segments older than this can go
    evidence: Arrays
    ad_ids: dict[int, str]  # by key, for the ads in `evidence`
    counts: dict[str, int]
    catalog: dict[str, dict[str, Any] | None]  # None removes the ad
    catalog_position: tuple[str, int] | None  # topic id and next offset, from the owner of shard 0 only
    lease_claim: LeaseClaim | None = None


@dataclass(frozen=True)
class News:
    """Evidence that the reader has not seen, up to and including change number `seq`."""

    seq: int
    parts: list[Arrays]
    complete: bool  # the parts sum to all the evidence there is, the reader's own included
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
