"""What a worker needs from Kafka and from time. Topics go by their roles, such as "requests"."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from stream_bandit.columns.kernel import Array
from stream_bandit.errors import StreamBanditError
from stream_bandit.settings import Role

Acknowledge = Callable[[int | None], None]  # with the offset written, or None if the broker refused for good


class BrokerUnavailable(StreamBanditError):
    """Kafka does not answer just now. A running worker tries again."""


class TopicMissing(StreamBanditError):
    pass


class Clock(Protocol):
    def now_ms(self) -> int:
        """Wall time, to compare with timestamps."""

    def elapsed_ms(self) -> int:
        """Time that never jumps, to measure intervals."""


class SystemClock:
    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def elapsed_ms(self) -> int:
        return time.monotonic_ns() // 1_000_000


@dataclass(frozen=True)
class Extent:
    """The offsets that a topic holds, by partition. Only for clicks and renders do `ends` pass open transactions."""

    topic_id: str
    starts: list[int]
    ends: list[int]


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
    headers: Callable[[int], Sequence[tuple[str, bytes | None]]] = lambda row: ()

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
        )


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

    def survey(self) -> dict[Role, Extent]:
        """Every topic in use but the dead letters. Safe to call from another thread."""

    def join(self, member: Member) -> None:
        """Join the group that shares out the request partitions, leaving it first if need be."""

    def poll(self, timeout_s: float) -> None:
        """Run the member's callbacks and the acknowledgements that are due."""

    def commit(self, offsets: Mapping[int, int]) -> None:
        """For lag dashboards only: nothing reads these back."""

    def send(
        self,
        role: Role,
        keys: Sequence[bytes],
        values: Sequence[bytes],
        partitions: Array,
        on_last: Mapping[int, Acknowledge],
    ) -> None:
        """Queue messages, waiting for room. `on_last` hears of the last one for each partition."""

    def send_dead_letter(
        self, key: bytes | None, value: bytes | None, headers: dict[str, str], on_done: Acknowledge
    ) -> None: ...

    def flush(self, timeout_s: float) -> bool:
        """Whether everything sent has been acknowledged."""

    def close(self) -> None: ...
