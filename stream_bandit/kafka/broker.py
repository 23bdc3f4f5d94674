"""What a worker needs from Kafka and from time. Topics go by their roles, such as "requests"."""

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


class TopicMissing(StreamBanditError):
    pass


@dataclass(frozen=True)
class TopicOffsets:
    """The offsets that a topic holds, by partition. Only for clicks and renders do `ends` pass open transactions."""

    topic_id: str
    starts: list[int]
    ends: list[int]
    # Past open transactions too. Only the topics that workers take input from have these.
    high_watermarks: list[int] = field(default_factory=list)

    def was_recreated_since(self, topic_id: str | None) -> bool:
        """Whether this is another topic than the one that had that id. An id that first appears proves nothing."""
        return topic_id not in (None, _NO_TOPIC_ID, self.topic_id) and self.topic_id != _NO_TOPIC_ID


class Unreadable(NamedTuple):
    """A message, or a whole compressed batch, that is rejected before it is decoded."""

    reason: str
    value: bytes | None = None  # As much of it as was kept.
    size: int | None = None  # Of the whole value, if that is known.
    last_offset: int | None = None  # Of a batch. The row has its first.


@dataclass(frozen=True)
class Messages:
    values: list[bytes | None]
    partitions: Array
    offsets: Array
    timestamps: Callable[[], Array]  # negative where a message has none
    key: Callable[[int], bytes | None]
    # The next offset of each partition that moved. Transaction markers put it past the last message.
    reached: dict[int, int] = field(default_factory=dict)
    out_of_range: bool = False  # Kafka no longer has an offset that was asked for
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
    def assign(self, offsets: Mapping[int, int]) -> None:
        """Read these partitions from these offsets, beside any others."""

    def unassign(self, partitions: Collection[int]) -> None: ...

    def read(self, most: int, timeout_s: float) -> Messages:
        """Return as soon as there is anything."""

    def close(self) -> None: ...


class Member(Protocol):
    def assigned(self, shards: set[int]) -> None: ...

    def revoked(self, shards: set[int]) -> None:
        """The next owner waits until this returns."""

    def lost(self) -> None: ...


class Broker(Protocol):
    def reader(self, role: Role) -> Reader: ...

    def fetch_offsets(self) -> dict[Role, TopicOffsets]:
        """Every topic in use but the dead letters. Safe to call from another thread."""

    def join(self, member: Member) -> None:
        """Join the group that shares out the request partitions, leaving it first if need be."""

    def poll(self, timeout_s: float) -> None:
        """Run the member's callbacks and the acknowledgements that are due."""

    def commit(self, offsets: Mapping[int, int]) -> None:
        """Commit the request offsets of a stored checkpoint. No worker resumes from them."""

    def committed(self, shards: Collection[int]) -> dict[int, int]:
        """The offsets last committed for these shards, or none if Kafka does not say promptly."""

    def send(
        self,
        role: Role,
        keys: Sequence[bytes],
        values: Sequence[bytes],
        partitions: Array,
        on_last: Mapping[int, Acknowledge],
    ) -> None:
        """Queue messages, waiting for room.

        For each partition, `on_last` hears of the last message's offset, or of a refusal of it or of an earlier one.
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
        """The bytes of the smallest decision that Kafka has lately refused as too large, if there was one."""

    def stalled_topic(self) -> str | None:
        """A topic that has left a write unacknowledged for several seconds, if there is one."""

    def flush(self, timeout_s: float) -> bool:
        """Whether everything sent has been acknowledged."""

    def close(self) -> None: ...
