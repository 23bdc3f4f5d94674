"""Reads a topic of clicks or renders once, for all of the worker's shards."""

from abc import ABC, abstractmethod

import numpy as np

from stream_bandit.engine.bandit import Bandit
from stream_bandit.engine.batches import Clicks
from stream_bandit.engine.held import HeldEvents
from stream_bandit.service.broker import Clock, Extent, Messages, Reader
from stream_bandit.service.feed import Feed
from stream_bandit.service.journal import CheckpointJournal, places_of, receipts_of
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import Position
from stream_bandit.settings import Role
from stream_bandit.wire import Codec


def _furthest(first: list[int], second: list[int]) -> list[int]:
    """Partition by partition. `first` may lack those that were added later."""
    return [max(pair) for pair in zip(first + [0] * (len(second) - len(first)), second, strict=True)]


class EventFeed(Feed, ABC):
    """Every worker reads the whole topic, so the owner of shard 0 alone counts it and sets bad messages aside."""

    role: Role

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

    @property
    @abstractmethod
    def held(self) -> HeldEvents: ...

    @abstractmethod
    def _apply(self, events: Clicks, stamp: int) -> None: ...

    def start(self, positions: dict[int, Position]) -> None:
        """Read from where the furthest behind of these shards needs. Held events are read again."""
        self.held.release(2**63 - 1)
        resume = [position.offsets(self.role)[1] for position in positions.values()]
        self._counted = list(positions[0].offsets(self.role)[0]) if 0 in positions else None
        self.assign(dict(enumerate(map(min, zip(*resume, strict=True)))))

    def stop_counting(self) -> None:
        self._counted = None

    def follow(self, extent: Extent) -> None:
        if added := {p: start for p, start in enumerate(extent.starts) if p not in self.next_offsets}:
            self.assign(added)

    def record(self, positions: dict[int, Position]) -> list[int]:
        """Bring these shards' positions up to date. Returns the offsets before which no event is held."""
        read = [self.next_offsets[partition] for partition in range(len(self.next_offsets))]
        resume = np.array(read)
        np.minimum.at(resume, *places_of(self.held.contents(("receipt",))["receipt"]))
        for position in positions.values():
            for saved, reached in zip(position.offsets(self.role), (read, resume.tolist()), strict=True):
                saved[:] = _furthest(saved, reached)
        return list(resume.tolist())

    def _observe(self, messages: Messages) -> None:
        decoded, clicks = self._codec.clicks(messages.values, self._clock.now_ms(), self.role.removesuffix("s"))
        if self._counted is not None:
            counted = np.array([*self._counted, 0])
            new = messages.offsets >= counted[np.minimum(messages.partitions, len(self._counted))]
            rejected = [(row, cause) for row, cause in decoded.rejected if new[row]]
            usable = int(np.count_nonzero(new[decoded.rows]))
            self._bandit.counts[f"{self.role}_read"] += usable
            self._bandit.counts["tombstones"] += int(np.count_nonzero(new)) - usable - len(rejected)
            self._outbox.set_aside(self.role, messages, rejected)
        if len(clicks):
            clicks.receipt = receipts_of(messages.partitions, messages.offsets)[decoded.rows]
            self._apply(clicks, self._clock.elapsed_ms())
