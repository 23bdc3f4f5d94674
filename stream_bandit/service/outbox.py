"""Sends decisions and dead letters, and knows when the log holds exactly what was sent."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.service.broker import Acknowledge, Broker, Messages
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.settings import Role, Settings


class Outbox:
    """Only the last decision of a batch is acknowledged. Its offset proves that all before it arrived, and
    that nobody else wrote in between."""

    def __init__(self, settings: Settings, broker: Broker, counts: Counter[str], monitor: Monitor) -> None:
        self._settings, self._broker, self._counts, self._monitor = settings, broker, counts, monitor
        self.next_offsets: dict[int, int] = {}  # in the decisions topic, once all that was sent has arrived
        self.fault: str | None = None  # why the log differs from what this worker believes
        self._tickets = count()
        self._unacknowledged: dict[int, None] = {}  # in order
        self.followers: deque[tuple[int, Callable[[], None]]] = deque()

    def send_decisions(self, keys: Sequence[bytes], values: Sequence[bytes], shards: Array) -> None:
        on_last = {}
        for shard, sent in enumerate(np.bincount(shards).tolist()):
            if sent:
                self.next_offsets[shard] += sent
                on_last[shard] = self._expect(self._settings.topic("decisions"), self.next_offsets[shard] - 1)
        self._broker.send("decisions", keys, values, shards, on_last)

    def set_aside(self, role: Role, messages: Messages, rejected: Sequence[tuple[int, str]]) -> None:
        topic = self._settings.topic(role)
        for row, reason in rejected:
            place = {"partition": str(messages.partitions[row]), "offset": str(messages.offsets[row])}
            headers = {"topic": topic, **place, "reason": reason}
            on_done = self._expect(self._settings.topic("dead-letters"), None)
            self._broker.send_dead_letter(messages.key(row), messages.values[row], headers, on_done)
            self._monitor.dead_letter(headers)
        self._counts["dead_letters"] += len(rejected)

    def ticket(self) -> int:
        """Stands for everything sent so far."""
        return next(self._tickets)

    def has_delivered(self, ticket: int) -> bool:
        return self.fault is None and next(iter(self._unacknowledged), ticket) >= ticket

    def after_delivery(self, action: Callable[[], None]) -> None:
        """Run this once everything sent so far is in the log as expected, or never."""
        if self.fault is None:
            self.followers.append((self.ticket(), action))
            self._run_followers()

    def _run_followers(self) -> None:
        if self.fault is not None:
            self.followers.clear()
        while self.followers and self.has_delivered(self.followers[0][0]):
            self.followers.popleft()[1]()

    def _expect(self, topic: str, expected: int | None) -> Acknowledge:
        ticket = self.ticket()
        self._unacknowledged[ticket] = None

        def acknowledge(offset: int | None) -> None:
            del self._unacknowledged[ticket]
            if offset is None:
                self.fault = f"Kafka refused a message for {topic}"
            elif expected not in (None, offset):
                self.fault = f"{topic} holds records that this worker did not write, or lacks some that it did"
            self._run_followers()

        return acknowledge
