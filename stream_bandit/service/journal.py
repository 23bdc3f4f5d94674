"""What changed in the join since the last checkpoint, and which clicks each shard has counted."""

import numpy as np

from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.join import Journal
from stream_bandit.engine.rules.caps import needed_until

_OFFSET_BITS = 48


def receipts_of(partitions: Array, offsets: Array) -> Array:
    receipts: Array = (partitions << _OFFSET_BITS) | offsets
    return receipts


def places_of(receipts: Array) -> tuple[Array, Array]:
    """Partitions and offsets."""
    return receipts >> _OFFSET_BITS, receipts & ((1 << _OFFSET_BITS) - 1)


class CheckpointJournal(Journal):
    """The worker reads clicks once for all its shards, from where the furthest behind needs them.

    So a shard may be offered a click again. It has seen all before its resume offset, and its `claimed`.
    """

    def __init__(self) -> None:
        self.impressions: list[Arrays] = []
        self.marks: list[Arrays] = []
        self.sightings: list[Arrays] = []
        self.unserved: list[Arrays] = []
        self.expect({}, {})

    def opened(self, impressions: Arrays) -> None:
        self.impressions.append(impressions)

    def marked(self, marks: Arrays) -> None:
        self.marks.append(marks)

    def sighted(self, sightings: Arrays) -> None:
        self.sightings.append(sightings)

    def left_unserved(self, requests: Arrays) -> None:
        self.unserved.append(requests)

    def admit(self, receipts: Array, shards: Array) -> Array:
        partitions, offsets = places_of(receipts)
        new: Array = offsets >= self._resume[shards, np.minimum(partitions, self._resume.shape[1] - 1)]
        new &= self._claimed_before.find(self._identities(receipts, shards)) < 0
        self._claims.append({"receipt": receipts[new], "shard": shards[new]})
        return new

    def expect(self, resume: dict[int, list[int]], claimed: dict[int, Array]) -> None:
        """Start from these shards' resume offsets and claims."""
        # The spare column of zeros stands for partitions that are added later.
        partitions = max(map(len, resume.values()), default=0)
        self._resume = np.zeros((max(resume, default=0) + 1, partitions + 1), np.int64)
        for shard, offsets in resume.items():
            self._resume[shard, : len(offsets)] = offsets
        self._claims: list[Arrays] = [{"receipt": np.empty(0, np.int64), "shard": np.empty(0, np.int16)}]
        self._claims += [{"receipt": r, "shard": np.full(len(r), shard, np.int16)} for shard, r in claimed.items()]
        claims = concatenate(self._claims)
        self._claimed_before = KeyIndex(self._identities(claims["receipt"], claims["shard"]))

    def claims_from(self, offsets: list[int]) -> Arrays:
        """The receipts claimed at or after these offsets, with their shards. Earlier ones are forgotten."""
        claims = concatenate(self._claims)
        partitions, claimed_offsets = places_of(claims["receipt"])
        self._claims = [take(claims, claimed_offsets >= np.array(offsets)[partitions])]
        return self._claims[0]

    def forget_before(self, horizon: int) -> None:
        """Keeps the journal within one click window while checkpoints cannot be written."""
        for batches in (self.impressions, self.marks, self.unserved):
            live = next((at for at, batch in enumerate(batches) if batch["time"].max() >= horizon), len(batches))
            del batches[:live]
        self.sightings = [batch for batch in self.sightings if needed_until(batch).max() >= horizon]

    @staticmethod
    def _identities(receipts: Array, shards: Array) -> Array:
        identities: Array = mix(receipts.view(np.uint64)) + shards.astype(np.uint64)
        return identities
