"""Sends decisions and dead letters, and knows when Kafka holds exactly what was sent."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.kernel import Array
from stream_bandit.kafka.broker import Acknowledge, Broker, Headers, Messages, Refusal, Unreadable
from stream_bandit.logs import log
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.settings import Role, Settings

_DECISION_OVERHEAD_BYTES = 2048  # More than a decision adds to its request.
_Letter = tuple[bytes | None, bytes | None, dict[str, str]]  # A dead letter's key, value and headers.


class Outbox:
    """Tracks a session's writes, so that checkpoints and replies can wait for them.

    Only the last decision of a batch is acknowledged. Its offset proves that all before it arrived, and that nobody
    else wrote in between.
    """

    def __init__(self, settings: Settings, broker: Broker, counts: Counter[str], monitor: Monitor) -> None:
        self._settings, self._broker, self._counts, self._monitor = settings, broker, counts, monitor
        self.next_offsets: dict[int, int] = {}  # Where each shard's decisions will end once all have arrived.
        self.fault: str | None = None  # This is set, with the cause, once Kafka does not hold what was sent.
        self._marks = count()
        self._unacknowledged: Counter[int] = Counter()  # The number of writes at each mark, oldest first.
        self._replacing: int | None = None  # The mark whose acknowledgement is being handled.
        self._waiting_actions: deque[tuple[int, Callable[[], None]]] = deque()

    def reject_oversized(self, requests: Messages) -> Messages:
        """Mark as unreadable the requests whose decisions Kafka is known to refuse for their size.

        A refused decision causes a rebuild, after which its request is read again and would be refused for ever.
        """
        if (refused := self._broker.refused_size()) is None:
            return requests
        reason = f"its decision would be too large for {self._settings.topic('decisions')}: raise max.message.bytes"
        oversized = {
            row: Unreadable(reason, value, len(value))
            for row, value in enumerate(requests.values)
            if value and len(value) + _DECISION_OVERHEAD_BYTES >= max(refused, 2 * _DECISION_OVERHEAD_BYTES)
        }
        values = [b"" if row in oversized else value for row, value in enumerate(requests.values)]
        return replace(requests, values=values, unreadable={**requests.unreadable, **oversized})

    def send_decisions(self, keys: Sequence[bytes], values: Sequence[bytes], shards: Array) -> None:
        """Send each decision to its shard's partition of the decisions topic."""
        on_last = {}
        for shard, sent in enumerate(np.bincount(shards).tolist()):
            if sent:
                self.next_offsets[shard] += sent
                on_last[shard] = self._expect_decision(self.next_offsets[shard] - 1)
        self._broker.send("decisions", keys, values, shards, on_last)

    def _expect_decision(self, expected: int) -> Acknowledge:
        topic = self._settings.topic("decisions")

        def check(result: int | Refusal) -> None:
            if isinstance(result, Refusal):
                self.fault = f"Kafka refused a decision for {topic}: {result.reason}"
                self._monitor.failing("decisions", self.fault)
            elif self.fault is not None:
                pass
            elif result == expected:
                self._monitor.working("decisions")
            else:
                self.fault = f"{topic} holds records that this worker did not write, or lacks some that it did"

        return self._track(check)

    def send_one(
        self,
        role: Role,
        key: bytes | None,
        value: bytes | None,
        on_done: Acknowledge,
        headers: Headers = (),
        partition: int | None = None,
    ) -> None:
        """Send a message that later checkpoints wait for. They also wait for whatever `on_done` sends in its place."""
        self._broker.send_one(role, key, value, self._track(on_done), headers, partition)

    def send_dead_letters(self, role: Role, messages: Messages, rejected: Sequence[tuple[int, str]]) -> None:
        """Count these rows as dead letters, and write each one with its topic, partition, offset and cause."""
        topic = self._settings.topic(role)
        for row, cause in rejected:
            value = messages.values[row]
            reason, value, size, last = messages.unreadable.get(row) or Unreadable(cause, value, len(value or b""))
            place = {"partition": str(messages.partitions[row]), "offset": str(messages.offsets[row])}
            if last is not None:
                place["last_offset"] = str(last)
            headers = {"topic": topic, **place, "reason": reason}
            self._monitor.dead_letter(headers)
            forms = _letter_and_fallbacks(messages.key(row), value, size, headers)
            self._send_letter(next(forms), forms)
        self._counts["dead_letters"] += len(rejected)

    def _send_letter(self, letter: _Letter, fallbacks: Iterator[_Letter]) -> None:
        key, value, headers = letter

        def on_done(result: int | Refusal) -> None:
            if not isinstance(result, Refusal):
                self._monitor.working("dead-letters")
            elif fallback := next(fallbacks, None):
                self._send_letter(fallback, fallbacks)
            else:
                # The message is already counted, and nothing else depends on its letter, so the worker goes on.
                topic = self._settings.topic("dead-letters")
                place = f"{headers['topic']}[{headers['partition']}] at offset {headers['offset']}"
                cause = f"Kafka refused a dead letter for {topic}: {result.reason}. It was about {place}."
                self._monitor.failing("dead-letters", cause)
                log.warning("dead_letter_refused", **headers, cause=result.reason)

        self.send_one("dead-letters", key, value, on_done, [(name, text.encode()) for name, text in headers.items()])

    def mark(self) -> int:
        """Return a sequence number that is higher than that of every write so far."""
        return next(self._marks)

    def has_delivered(self, mark: int) -> bool:
        """Return whether Kafka holds, as expected, everything that was sent before this mark."""
        return self.fault is None and next(iter(self._unacknowledged), mark) >= mark

    def after_delivery(self, action: Callable[[], None]) -> None:
        """Run the action once everything sent so far is delivered. After a fault it never runs."""
        if self.fault is None:
            self._waiting_actions.append((self.mark(), action))
            self._run_waiting_actions()

    def has_waiting_actions(self) -> bool:
        return bool(self._waiting_actions)

    def _run_waiting_actions(self) -> None:
        if self.fault is not None:
            self._waiting_actions.clear()
        while self._waiting_actions and self.has_delivered(self._waiting_actions[0][0]):
            self._waiting_actions.popleft()[1]()

    def _track(self, on_done: Acknowledge) -> Acknowledge:
        """Count a write as undelivered until it is acknowledged. A write that `on_done` starts gets the same mark."""
        mark = self.mark() if self._replacing is None else self._replacing
        self._unacknowledged[mark] += 1

        def acknowledge(result: int | Refusal) -> None:
            outer, self._replacing = self._replacing, mark
            on_done(result)
            self._replacing = outer
            self._unacknowledged[mark] -= 1
            if not self._unacknowledged[mark]:
                del self._unacknowledged[mark]
            self._run_waiting_actions()

        return acknowledge


def _letter_and_fallbacks(
    key: bytes | None, value: bytes | None, size: int | None, headers: dict[str, str]
) -> Iterator[_Letter]:
    """Yield a dead letter, and then the fallbacks to try if Kafka refuses it."""
    cut = {"truncated_from": "unknown" if size is None else str(size)}
    # A message near the broker's limit would no longer fit once it has headers.
    if size is None or size > len(value or b"") or len(key or b"") + size > limits.MAX_DEAD_LETTER_BYTES:
        key, value = key and key[: limits.MAX_ID_BYTES], value and value[: limits.MAX_MESSAGE_BYTES]
        headers = headers | cut
    yield key, value, headers
    # A compacted topic refuses a record with no key, and with it the rest of its batch.
    if key is None:
        key = "{topic}/{partition}/{offset}".format_map(headers).encode()
        headers = headers | {"key_added": "true"}
    yield key, value, headers
    yield key[: limits.MAX_ID_BYTES], b"", headers | cut
