"""Reads a topic of clicks or renders once for all of a worker's shards, so that each shard counts an event once."""

from collections import Counter
from typing import cast

import numpy as np

from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine import Core, EventKind
from stream_bandit.kafka.broker import Messages, TopicOffsets, places_of, receipts_of
from stream_bandit.kafka.feed import Feed
from stream_bandit.service.context import WorkerContext
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import EventOffsets, Position
from stream_bandit.settings import Role


def role_of(kind: EventKind) -> Role:
    """Return the role of the topic that carries this kind of event."""
    return cast(Role, f"{kind.name}s")


class CountedEvents:
    """Remembers which events each shard has counted.

    A worker reads from where its furthest-behind shard needs, so the other shards see some events again. A shard has
    counted all the events before its resume offsets, and the later ones whose receipts are kept here.
    """

    def __init__(self, shards: dict[int, EventOffsets]) -> None:
        # The spare column of zeros stands for partitions that are added later.
        partitions = max((len(offsets.resume) for offsets in shards.values()), default=0)
        self._resume = np.zeros((max(shards, default=0) + 1, partitions + 1), np.int64)
        self._added: list[Arrays] = [{"receipt": np.empty(0, np.int64), "shard": np.empty(0, np.int16)}]
        for shard, offsets in shards.items():
            self._resume[shard, : len(offsets.resume)] = offsets.resume
            self._added.append({"receipt": offsets.counted, "shard": np.full(len(offsets.counted), shard, np.int16)})
        self._counted_before = KeyIndex(_identities(**concatenate(self._added)))

    def add(self, receipts: Array, shards: Array) -> Array:
        """Note these events as counted by their impressions' shards, and return a mask of those that are new."""
        partitions, offsets = places_of(receipts)
        is_new: Array = offsets >= self._resume[shards, np.minimum(partitions, self._resume.shape[1] - 1)]
        is_new &= self._counted_before.find(_identities(receipts, shards)) < 0
        self._added.append({"receipt": receipts[is_new], "shard": shards[is_new]})
        return is_new

    def since(self, offsets: Array) -> Arrays:
        """Return the "receipt" and "shard" of each event counted at or after these offsets, and forget the rest."""
        counted = concatenate(self._added)
        partitions, counted_offsets = places_of(counted["receipt"])
        self._added = [take(counted, counted_offsets >= offsets[partitions])]
        return self._added[0]


class EventFeed(Feed):
    """Passes one topic's events to the engine.

    Every worker reads the whole topic, so only the owner of shard 0 counts its messages and sends its dead letters.
    """

    def __init__(
        self, kind: EventKind, context: WorkerContext, core: Core, outbox: Outbox, counts: Counter[str]
    ) -> None:
        self.kind, self.role, self.counted = kind, role_of(kind), CountedEvents({})
        super().__init__(context.broker.reader(self.role), self._observe, context.settings.batch_size)
        self._context, self._core, self._outbox, self._counts = context, core, outbox, counts
        self._reported: list[int] | None = None  # The owner of shard 0 has counted the messages before these offsets.

    def start(self, positions: dict[int, Position]) -> None:
        """Start reading at the lowest offsets that any of these shards needs."""
        shards = {shard: position.events[self.role] for shard, position in positions.items()}
        self.counted = CountedEvents(shards)
        self._reported = list(shards[0].read) if 0 in shards else None
        self.assign(dict(enumerate(map(min, zip(*(offsets.resume for offsets in shards.values()), strict=True)))))

    def stop_counting(self) -> None:
        self._reported = None

    def assign_new_partitions(self, topic: TopicOffsets) -> None:
        """Start reading any partitions that have been added."""
        if added := {p: start for p, start in enumerate(topic.starts) if p not in self.next_offsets}:
            self.assign(added)

    def record(self, positions: dict[int, Position]) -> None:
        """Write the feed's progress into these shards' positions."""
        read = [self.next_offsets[partition] for partition in range(len(self.next_offsets))]
        resume = np.array(read)
        np.minimum.at(resume, *places_of(self._core.metrics().pending_receipts(self.kind)))
        counted = self.counted.since(resume)
        for shard, position in positions.items():
            saved, receipts = position.events[self.role], counted["receipt"][counted["shard"] == shard]
            furthest = _furthest(saved.read, read), _furthest(saved.resume, resume.tolist())
            position.events[self.role] = EventOffsets(*furthest, receipts)

    def _observe(self, messages: Messages) -> None:
        clock = self._context.clock
        decoded, events = self._context.codec.events(self.kind.name, messages.values, clock.now_ms())
        if self._reported is not None:
            reported = np.array([*self._reported, 0])
            is_new = messages.offsets >= reported[np.minimum(messages.partitions, len(self._reported))]
            rejected = [(row, cause) for row, cause in decoded.rejected if is_new[row]]
            usable = int(np.count_nonzero(is_new[decoded.rows]))
            self._counts[f"{self.role}_read"] += usable
            self._counts["tombstones"] += int(np.count_nonzero(is_new)) - usable - len(rejected)
            self._outbox.send_dead_letters(self.role, messages, rejected)
        if len(events):
            events.receipt = receipts_of(messages.partitions, messages.offsets)[decoded.rows]
            self._core.observe(self.kind, events, arrived=clock.elapsed_ms())


def _identities(receipt: Array, shard: Array) -> Array:
    identities: Array = mix(receipt.view(np.uint64)) + shard.astype(np.uint64)
    return identities


def _furthest(first: list[int], second: list[int]) -> list[int]:
    """Return the higher offset for each partition. `first` may lack partitions that were added later."""
    return [max(pair) for pair in zip(first + [0] * (len(second) - len(first)), second, strict=True)]
