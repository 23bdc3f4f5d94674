"""What a worker needs from Kafka. Topics go by their roles, such as "requests".

`client.py` implements this protocol on a real cluster, and the tests implement it in memory.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from stream_bandit.columns.kernel import Array
from stream_bandit.errors import StreamBanditError
from stream_bandit.settings import Role

_OFFSET_BITS = 48
_NO_TOPIC_ID = "A" * 22  # Kafka's zero id in base64, which brokers give for every topic until they support ids.


@dataclass(frozen=True)
class Refusal:
    """Kafka will not take a message, and sending it again as it is would not help."""

    reason: str


Acknowledge = Callable[[int | Refusal], None]  # It is given the offset written, or the refusal.
Headers = Sequence[tuple[str, bytes | None]]


class BrokerUnavailable(StreamBanditError):
    """Kafka does not answer just now. A running worker tries again."""


class WritesStuck(StreamBanditError):
    """Writes have waited so long that the producer may be at fault. The worker discards them, and rebuilds."""


class TopicMissing(StreamBanditError):
    """A topic or partition that the deployment needs does not exist."""


@dataclass(frozen=True)
class TopicOffsets:
    """The offsets that a topic holds, by partition.

    `ends` stop at the first open transaction, except in the topics of clicks and renders.
    """

    topic_id: str
    starts: list[int]
    ends: list[int]
    # These always pass open transactions. Only the topics that workers take input from have them.
    high_watermarks: list[int] = field(default_factory=list)

    def was_recreated_since(self, topic_id: str | None) -> bool:
        """Return whether the topic has had another id before. An id that only now appears proves nothing."""
        return topic_id not in (None, _NO_TOPIC_ID, self.topic_id) and self.topic_id != _NO_TOPIC_ID


class Unreadable(NamedTuple):
    """A message, or a whole compressed batch, that is rejected before it is decoded."""

    reason: str
    value: bytes | None = None  # As much of it as was kept.
    size: int | None = None  # The size of the whole value, if that is known.
    last_offset: int | None = None  # The last offset of an unreadable batch. The row has its first.


@dataclass(frozen=True)
class Messages:
    """A batch that was read from one topic, as columns. The callables fetch what is seldom needed."""

    values: list[bytes | None]
    partitions: Array
    offsets: Array
    timestamps: Callable[[], Array]  # A timestamp is negative where a message has none.
    key: Callable[[int], bytes | None]
    # The next offset of each partition that moved. Transaction markers put it past the last message.
    reached: dict[int, int] = field(default_factory=dict)
    out_of_range: bool = False  # Kafka no longer has an offset that was asked for.
    headers: Callable[[int], Headers] = lambda row: ()
    all_headers: Callable[[], Sequence[Headers | None]] = lambda: ()  # Quicker than asking row by row.
    # By row. These rows have empty values, so that every decoder rejects and counts them like other bad messages.
    unreadable: Mapping[int, Unreadable] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> "Messages":
        return Messages(
            [self.values[row] for row in rows.tolist()],
            self.partitions[rows],
            self.offsets[rows],
            lambda: self.timestamps()[rows],
            lambda row: self.key(rows[row]),
            headers=lambda row: self.headers(rows[row]),
            all_headers=lambda: [self.headers(row) for row in rows.tolist()],
            unreadable={at: self.unreadable[row] for at, row in enumerate(rows.tolist()) if row in self.unreadable},
        )


def receipts_of(partitions: Array, offsets: Array) -> Array:
    """Return a receipt for each message: one number that holds its partition and offset, and sorts by them."""
    receipts: Array = (partitions << _OFFSET_BITS) | offsets
    return receipts


def places_of(receipts: Array) -> tuple[Array, Array]:
    """Return the partitions and offsets of these receipts."""
    return receipts >> _OFFSET_BITS, receipts & ((1 << _OFFSET_BITS) - 1)


class Reader(Protocol):
    """Reads one topic at offsets that the caller gives."""

    def assign(self, offsets: Mapping[int, int]) -> None:
        """Read these partitions from these offsets, beside any others."""

    def unassign(self, partitions: Collection[int]) -> None: ...

    def read(self, most: int, timeout_s: float) -> Messages:
        """Return up to `most` messages, as soon as there are any."""

    def close(self) -> None: ...


class Member(Protocol):
    """The callbacks through which the consumer group moves shards."""

    def assigned(self, shards: set[int]) -> None: ...

    def revoked(self, shards: set[int]) -> None:
        """Give these shards up. Their next owner waits until this returns."""

    def lost(self) -> None: ...


class Broker(Protocol):
    def reader(self, role: Role) -> Reader: ...

    def fetch_offsets(self) -> dict[Role, TopicOffsets]:
        """Return the offsets of every topic in use but the dead letters. Any thread may call this."""

    def join(self, member: Member) -> None:
        """Join the group that shares out the request partitions, leaving it first if need be."""

    def poll(self, timeout_s: float) -> None:
        """Run the member's callbacks and the acknowledgements that are due."""

    def commit(self, offsets: Mapping[int, int]) -> None:
        """Commit the request offsets of a stored checkpoint. No worker resumes from them."""

    def committed(self, shards: Collection[int]) -> dict[int, int]:
        """Return the offsets last committed for these shards, or none if Kafka does not answer promptly."""

    def send(
        self,
        role: Role,
        keys: Sequence[bytes],
        values: Sequence[bytes],
        partitions: Array,
        on_last: Mapping[int, Acknowledge],
    ) -> None:
        """Queue messages, waiting for room. If none comes, this raises WritesStuck.

        For each partition, `on_last` is given the last message's offset, or a refusal of it or of an earlier one.
        Not every earlier refusal is reported, but each makes the last offset lower than it should be.
        """

    def send_one(
        self,
        role: Role,
        key: bytes | None,
        value: bytes | None,
        on_done: Acknowledge,
        headers: Headers = (),
        partition: int | None = None,
        timestamp: int | None = None,
    ) -> None:
        """Queue one message, waiting for room. By default its key chooses the partition, and it is dated now."""

    def send_replies(
        self, keys: Sequence[bytes], values: Sequence[bytes], partitions: Array, on_each: Acknowledge
    ) -> None:
        """Queue replies without ever waiting. One that cannot be delivered soon is refused."""

    def refused_size(self) -> int | None:
        """Return the size in bytes of the smallest decision that Kafka lately refused as too large, if any."""

    def stalled_topic(self) -> str | None:
        """Return a topic that has left a write unacknowledged for several seconds, if there is one."""

    def discard_writes(self) -> None:
        """Give up on all unacknowledged writes, as a crash would, and go on with a new producer."""

    def flush(self, timeout_s: float) -> bool:
        """Wait for everything sent to be acknowledged, and return whether it was."""

    def close(self) -> None: ...
