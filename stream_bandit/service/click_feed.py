"""Reads all clicks once, for all of the worker's shards."""

import numpy as np

from stream_bandit.engine.bandit import Bandit
from stream_bandit.service.broker import Clock, Extent, Messages, Reader
from stream_bandit.service.feed import Feed
from stream_bandit.service.journal import CheckpointJournal, places_of, receipts_of
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import Position
from stream_bandit.wire import Codec


def _furthest(first: list[int], second: list[int]) -> list[int]:
    """Partition by partition. `first` may lack those that were added later."""
    return [max(pair) for pair in zip(first + [0] * (len(second) - len(first)), second, strict=True)]


class ClickFeed(Feed):
    """Every worker reads the whole topic, so the owner of shard 0 alone counts it and sets bad messages aside."""

    def __init__(
        self,
        reader: Reader,
        bandit: Bandit,
        journal: CheckpointJournal,
        codec: Codec,
        outbox: Outbox,
        clock: Clock,
        batch_size: int,
    ) -> None:
        super().__init__(reader, self._observe, batch_size)
        self._bandit, self._journal, self._codec, self._outbox, self._clock = bandit, journal, codec, outbox, clock
        self._counted: list[int] | None = None

    def start(self, positions: dict[int, Position]) -> None:
        """Read from where the furthest behind of these shards needs. Held clicks are read again."""
        self._bandit.join.held.release(2**63 - 1)
        resume = {shard: position.clicks_resume for shard, position in positions.items()}
        self._journal.expect(resume, {shard: position.claimed for shard, position in positions.items()})
        self._counted = positions[0].clicks_read if 0 in positions else None
        self.assign(dict(enumerate(map(min, zip(*resume.values(), strict=True)))))

    def stop_counting(self) -> None:
        self._counted = None

    def follow(self, extent: Extent) -> None:
        if added := {p: start for p, start in enumerate(extent.starts) if p not in self.next_offsets}:
            self.assign(added)

    def record(self, positions: dict[int, Position]) -> None:
        """Bring these shards' positions up to date."""
        read = [self.next_offsets[partition] for partition in range(len(self.next_offsets))]
        resume = np.array(read)
        np.minimum.at(resume, *places_of(self._bandit.join.held.contents(("receipt",))["receipt"]))
        claims = self._journal.claims_from(resume.tolist())
        for shard, position in positions.items():
            position.clicks_read = _furthest(position.clicks_read, read)
            position.clicks_resume = _furthest(position.clicks_resume, resume.tolist())
            position.claimed = claims["receipt"][claims["shard"] == shard]

    def _observe(self, messages: Messages) -> None:
        decoded, clicks = self._codec.clicks(messages.values, self._clock.now_ms())
        if self._counted is not None:
            counted = np.array([*self._counted, 0])
            new = messages.offsets >= counted[np.minimum(messages.partitions, len(self._counted))]
            rejected = [(row, cause) for row, cause in decoded.rejected if new[row]]
            usable = int(np.count_nonzero(new[decoded.rows]))
            self._bandit.counts["clicks_read"] += usable
            self._bandit.counts["tombstones"] += int(np.count_nonzero(new)) - usable - len(rejected)
            self._outbox.set_aside("clicks", messages, rejected)
        if len(clicks):
            clicks.receipt = receipts_of(messages.partitions, messages.offsets)[decoded.rows]
            self._bandit.observe(clicks, self._clock.elapsed_ms())
