"""How far a shard has got in each topic, and what to do when Kafka no longer has those offsets."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stream_bandit.columns.bundle import nest, pack, section, unpack
from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.broker import TopicOffsets
from stream_bandit.logs import log
from stream_bandit.settings import Role, Settings

_REPLACED = "but the topic was deleted and created again, or cut short, or another deployment has this --prefix"


class OffsetsLost(StreamBanditError):
    """Kafka no longer has offsets that a checkpoint needs."""


@dataclass
class EventOffsets:
    """How far a shard has got in a topic of clicks or renders. The lists are by partition."""

    read: list[int] = field(default_factory=list)
    # Pending events are not stored. A new owner reads them again, from here.
    resume: list[int] = field(default_factory=list)
    # The receipts of the events from `resume` on that this shard has counted already.
    counted: Array = field(default_factory=lambda: np.empty(0, np.int64))


@dataclass
class Position:
    """A shard's next offsets to read, as stored in its checkpoint. A missing offset means the start of the topic."""

    topic_ids: dict[str, str] = field(default_factory=dict)
    requests: int | None = None
    decisions: int | None = None
    answered: Arrays = field(default_factory=dict)
    # For each route of forwarded requests, the original offset and timestamp of the last copy that was taken.
    forwards: Arrays = field(default_factory=dict)
    events: dict[str, EventOffsets] = field(default_factory=lambda: defaultdict(EventOffsets))  # By topic role.

    def to_bytes(self) -> bytes:
        notes: dict[str, Any] = {"topic_ids": self.topic_ids, "requests": self.requests, "decisions": self.decisions}
        arrays = nest(answered=self.answered, forwards=self.forwards)
        for role, offsets in self.events.items():
            notes |= {f"{role}_read": offsets.read, f"{role}_resume": offsets.resume}
            arrays[_counted_path(role)] = offsets.counted
        return pack(arrays, notes)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Position":
        arrays, notes = unpack(data)
        tables = section(arrays, "answered"), section(arrays, "forwards")
        position = cls(notes["topic_ids"], notes["requests"], notes["decisions"], *tables)
        for role in (name.removesuffix("_read") for name in notes if name.endswith("_read")):
            counted = arrays.get(_counted_path(role), np.empty(0, np.int64))
            position.events[role] = EventOffsets(notes[f"{role}_read"], notes[f"{role}_resume"], counted)
        return position


def _counted_path(role: str) -> str:
    """Return the name under which a topic's counted receipts are stored."""
    return "claimed" if role == "clicks" else f"claimed_{role}"


class OffsetChecker:
    """Checks saved offsets against the topics as they are now. It skips lost ones only with --skip-lost-offsets."""

    def __init__(self, settings: Settings, topics: dict[Role, TopicOffsets]) -> None:
        self.topics = topics
        self.skipped = False
        self._settings = settings

    def is_replaced(self, role: Role, partition: int, saved: int | None, topic_id: str | None) -> bool:
        """Return whether the saved offset is from another topic of this name, or from a part that was truncated."""
        topic = self.topics[role]
        if partition >= len(topic.ends) or topic.was_recreated_since(topic_id):
            return True
        return saved is not None and saved > topic.ends[partition]

    def offset(self, role: Role, partition: int, saved: int | None, topic_id: str | None, known: int = 0) -> int:
        """Return the offset at which to resume, or raise OffsetsLost.

        `known` is how many of the messages that retention removed were handled already, and so are not lost.
        """
        topic = self.topics[role]
        start = topic.starts[partition]
        if saved is None:
            return start
        if self.is_replaced(role, partition, saved, topic_id):
            self._skip(role, partition, saved, None, _REPLACED)
            return start
        if (lost := start - saved - known) > 0:
            self._skip(role, partition, saved, lost, f"but Kafka now starts at {start}, so {lost} offsets are lost")
        return max(saved, start)

    def _skip(self, role: Role, partition: int, saved: int, lost: int | None, cause: str) -> None:
        topic = self._settings.topic(role)
        if not self._settings.skip_lost_offsets:
            raise OffsetsLost(
                f"Cannot resume {topic}[{partition}]: the checkpoint needs offset {saved}, {cause}. "
                "Pass --skip-lost-offsets to go on without the missing events."
            )
        log.warning("offsets_skipped", topic=topic, partition=partition, needed=saved, lost=lost, cause=cause)
        self.skipped = True


def _identities(shard: Array, offset: Array, key: Array) -> Array:
    # The request's key is part of it, because a topic that was created again uses the same offsets.
    identities: Array = key ^ mix((offset.astype(np.uint64) << np.uint64(16)) | shard.astype(np.uint64))
    return identities


class AnsweredRequests:
    """Requests that already have a decision in Kafka, but that the worker has not read past yet."""

    def __init__(self) -> None:
        self._reset({"shard": np.empty(0, np.int16), "offset": np.empty(0, np.int64), "key": np.empty(0, np.uint64)})

    def _reset(self, rows: Arrays) -> None:
        self._batches = [rows]
        self._index = KeyIndex(_identities(**rows))

    def __len__(self) -> int:
        return len(self._index)

    def add(self, shard: Array, offset: Array, key: Array) -> Array:
        """Note these answers, and return the rows that are the first for their request."""
        identities = _identities(shard, offset, key)
        first = group_equal(identities)[1]
        first = first[self._index.find(identities[first]) < 0]
        self._index.add(identities[first])
        self._batches.append(take({"shard": shard, "offset": offset, "key": key}, first))
        return first

    def has(self, shard: Array, offset: Array, key: Array) -> Array:
        found: Array = self._index.find(_identities(shard, offset, key)) >= 0
        return found

    def by_shard(self, next_offsets: dict[int, int]) -> dict[int, Arrays]:
        """Return, by shard, the requests at or after these offsets, and forget all the others."""
        rows = concatenate(self._batches)
        ahead = {
            shard: take(rows, (rows["shard"] == shard) & (rows["offset"] >= offset))
            for shard, offset in next_offsets.items()
        }
        if len(self):
            self._reset(concatenate([take(rows, slice(0)), *ahead.values()]))
        return ahead
