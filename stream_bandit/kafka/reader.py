"""Reads one topic at offsets that the caller keeps, and gets past batches that are too large or cannot be read.

librdkafka decompresses all that a fetch returns before anything can look at it, and a few kilobytes of zstd can
hold gigabytes. So a reader normally uses a consumer that fetches little and gives up on any large batch. When that
consumer gives up, another one reads a single batch at a time, of any size, until it is past the large ones.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, cast

import numpy as np
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from stream_bandit import limits
from stream_bandit.columns.key_index import last_rows
from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.broker import Messages, Unreadable
from stream_bandit.logs import log
from stream_bandit.timing import Throttle

_SMALL_BATCHES = {
    "max.partition.fetch.bytes": 256 * 1024,
    "fetch.max.bytes": 1024 * 1024,
    "receive.message.max.bytes": limits.MAX_ORDINARY_BATCH_BYTES,  # This also bounds what zstd may expand to.
}
_ONE_BATCH = {"max.partition.fetch.bytes": 1, "auto.offset.reset": "error"}  # A broker sends the first batch whole.
_USERS_SIZES = {"fetch.max.bytes", "receive.message.max.bytes", "message.max.bytes"}
_ORDINARY_READS = 20  # After this many reads in a row with nothing large, the usual consumer takes over again.
_BETWEEN_WARNINGS_S = 10
_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)


@dataclass
class _BadBatch:
    """A search for the end of a batch that cannot be decompressed, since the error gives only its first offset.

    A fetch from any offset inside the batch gives the same error, so the search doubles its stride and then bisects.
    """

    event: Message
    first: int
    inside: int  # The highest offset known to be in the batch.
    outside: int | None = None  # The lowest offset known to be past it.

    def next_probe(self) -> int:
        if self.outside is None:
            return 2 * self.inside - self.first + 1
        return (self.inside + self.outside + 1) // 2

    def narrow(self, answer: Message) -> None:
        """Narrow the search, given the first message or error that a fetch from `next_probe` returned."""
        error = answer.error()
        if error and error.code() == KafkaError._BAD_COMPRESSION and answer.offset() == self.first:
            self.inside = self.next_probe()
        else:
            self.outside = self.next_probe()

    def as_unreadable(self) -> Unreadable:
        return Unreadable(
            "its batch cannot be decompressed: it is damaged, or expands past receive.message.max.bytes",
            last_offset=self.inside,
        )


class KafkaReader:
    def __init__(self, config: dict[str, Any], topic: str) -> None:
        # End-of-partition events are how a reader learns that only markers or aborted messages were left.
        self._config = {**config, "enable.partition.eof": True, "error_cb": self._on_client_error}
        self._topic = topic
        self._offsets: dict[int, int] = {}  # The next to fetch, for each assigned partition.
        self._bad_batches: dict[int, _BadBatch] = {}
        self._ordinary_reads = 0
        self._warning_throttle = Throttle(_BETWEEN_WARNINGS_S)
        self._reads_singly = self._must_read_singly = False
        self._consumer = self._new_consumer()

    def assign(self, offsets: Mapping[int, int]) -> None:
        self.unassign(offsets)
        self._fetch_from(offsets)

    def unassign(self, partitions: Collection[int]) -> None:
        self._stop_fetching(partitions)
        for partition in partitions:
            self._bad_batches.pop(partition, None)

    def read(self, most: int, timeout_s: float) -> Messages:
        self._choose_consumer()
        # `consume` would wait out the timeout to fill its batch, so wait for one message, then take the rest.
        first = self._consumer.poll(timeout_s)
        messages = [] if first is None else [first, *self._consumer.consume(most - 1, 0)]
        self._ordinary_reads += bool(messages)
        reached: dict[int, int] = {}
        skipped: list[_BadBatch] = []
        out_of_range = False
        if self._bad_batches:
            messages, skipped = self._search_bad_batches(messages)
        if any(errors := list(map(Message.error, messages))):
            events = [(messages[at], error) for at, error in enumerate(errors) if error]
            messages = [message for message, error in zip(messages, errors, strict=True) if not error]
            for event, error in events:
                if error.code() == KafkaError._PARTITION_EOF:
                    reached[event.partition() or 0] = event.offset() or 0
                elif error.code() in _OUT_OF_RANGE:
                    out_of_range = True
                else:
                    self._handle_error(event, error)

        unreadable = _cut_oversized(messages)
        for batch in skipped:
            unreadable[len(messages)] = batch.as_unreadable()
            reached[batch.event.partition() or 0] = batch.inside + 1
            messages.append(batch.event)
        values = list(map(Message.value, messages))
        for row in unreadable:
            values[row], self._ordinary_reads = b"", 0
        count = len(messages)
        partitions = np.fromiter(map(Message.partition, messages), np.int64, count)
        offsets = np.fromiter(map(Message.offset, messages), np.int64, count)
        for partition, row in last_rows(partitions).items() if count else ():
            reached[partition] = max(reached.get(partition, 0), int(offsets[row]) + 1)
        self._offsets.update({p: at for p, at in reached.items() if p in self._offsets and p not in self._bad_batches})
        return Messages(
            values,
            partitions,
            offsets,
            lambda: np.fromiter(map(itemgetter(1), map(Message.timestamp, messages)), np.int64, count),
            lambda row: messages[row].key(),
            reached,
            out_of_range,
            lambda row: cast(Any, messages[row].headers()) or (),
            lambda: cast(Any, list(map(Message.headers, messages))),
            unreadable,
        )

    def close(self) -> None:
        self._consumer.close()

    def _new_consumer(self) -> Consumer:
        if self._reads_singly:
            return Consumer(self._config | _ONE_BATCH)
        # librdkafka checks these sizes against each other, so ours cannot be mixed with the user's.
        return Consumer(self._config if self._config.keys() & _USERS_SIZES else _SMALL_BATCHES | self._config)

    def _choose_consumer(self) -> None:
        if self._ordinary_reads >= _ORDINARY_READS and self._reads_singly and not self._bad_batches:
            self._must_read_singly = False
        if self._must_read_singly != self._reads_singly:
            self._consumer.close()
            self._reads_singly, self._ordinary_reads = self._must_read_singly, 0
            self._consumer = self._new_consumer()
            self._fetch_from(dict(self._offsets))

    def _fetch_from(self, offsets: Mapping[int, int]) -> None:
        self._consumer.incremental_assign([TopicPartition(self._topic, *item) for item in offsets.items()])
        self._offsets.update(offsets)

    def _stop_fetching(self, partitions: Collection[int]) -> None:
        if assigned := [partition for partition in partitions if self._offsets.pop(partition, None) is not None]:
            self._consumer.incremental_unassign([TopicPartition(self._topic, partition) for partition in assigned])

    def _move(self, partition: int, offset: int) -> None:
        self._stop_fetching([partition])
        self._fetch_from({partition: offset})

    def _on_client_error(self, error: KafkaError) -> None:
        # A batch that is too large even while compressed ends the connection, with this advice.
        if "receive.message.max.bytes" in error.str():
            self._must_read_singly = True

    def _handle_error(self, event: Message, error: KafkaError) -> None:
        if error.fatal() or error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise StreamBanditError(f"Cannot read {self._topic}: {error.str()}")
        partition, offset = event.partition() or 0, event.offset() or 0
        if error.code() != KafkaError._BAD_COMPRESSION:
            if self._warning_throttle.allows(time.monotonic()):
                log.warning("read_failed", topic=self._topic, cause=error.str())
        elif not self._reads_singly:
            self._must_read_singly = True
        elif partition not in self._bad_batches:
            batch = self._bad_batches[partition] = _BadBatch(event, offset, offset)
            self._move(partition, batch.next_probe())

    def _search_bad_batches(self, messages: list[Message]) -> tuple[list[Message], list[_BadBatch]]:
        """Use the answers to probes, and return the other messages and the batches whose ends are now known."""
        others, skipped = [], []
        answers: dict[int, Message] = {}
        for message in messages:
            partition, error = message.partition() or 0, message.error()
            if partition not in self._bad_batches:
                others.append(message)
            elif not error or error.code() in (KafkaError._BAD_COMPRESSION, KafkaError._PARTITION_EOF, *_OUT_OF_RANGE):
                answers.setdefault(partition, message)
            else:
                self._handle_error(message, error)
        for partition, answer in answers.items():
            batch = self._bad_batches[partition]
            batch.narrow(answer)
            if batch.outside == batch.inside + 1:
                skipped.append(self._bad_batches.pop(partition))
            self._move(partition, batch.next_probe())
        return others, skipped


def _cut_oversized(messages: list[Message]) -> dict[int, Unreadable]:
    """Let go of values that are too long even for a dead letter, and return what is kept of them, by row."""
    if max(map(len, messages), default=0) <= limits.MAX_DEAD_LETTER_BYTES:
        return {}
    unreadable = {}
    for row, message in enumerate(messages):
        if len(value := message.value() or b"") > limits.MAX_DEAD_LETTER_BYTES:
            unreadable[row] = Unreadable(limits.MESSAGE_TOO_LARGE, value[: limits.MAX_MESSAGE_BYTES], len(value))
            message.set_value(b"")
    return unreadable
