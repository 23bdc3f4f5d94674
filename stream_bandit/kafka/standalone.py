"""Writes and reads topics outside a worker, for commands and backtests. Neither class waits for ever."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.broker import Messages
from stream_bandit.kafka.config import consumer_config, producer_config
from stream_bandit.kafka.feed import Feed
from stream_bandit.kafka.reader import KafkaReader
from stream_bandit.kafka.topics import TIMEOUT_S
from stream_bandit.settings import Role, Settings

_FLUSH_S = 30
_BATCH = 10_000
_POLL_S = 0.05


class Publisher:
    """Writes messages, and raises if Kafka refuses any or does not acknowledge them in time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._failures: list[str] = []
        ours = {"delivery.report.only.error": True, "on_delivery": self._failed}
        self._producer = Producer(producer_config(settings) | ours)

    def send(self, role: Role, value: bytes | None, key: str | bytes | None = None, **options: Any) -> None:
        """Queue a message. `options` may give its partition, headers and timestamp."""
        try:
            self._producer.produce(self._settings.topic(role), value, key, **options)
        except BufferError:
            self.flush()
            self.send(role, value, key, **options)

    def check(self) -> None:
        """Raise if Kafka has refused a message so far."""
        self._producer.poll(0)
        if self._failures:
            raise StreamBanditError(f"Kafka refused {len(self._failures)} messages: {self._failures[0]}")

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_S
        while (waiting := self._producer.flush(0.1)) and time.monotonic() < deadline:
            pass  # The waits are short, so that Ctrl-C takes effect.
        self.check()
        if waiting:
            self._producer.purge()
            raise StreamBanditError(f"Kafka did not acknowledge {waiting} messages within {_FLUSH_S} s.")

    def _failed(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self._failures.append(f"{message.topic()}: {error.str()}")


class TopicReader(KafkaReader):
    """Reads a topic outside the workers' consumer group."""

    def __init__(self, settings: Settings, role: Role, partitions: int) -> None:
        # Retention may remove an offset between asking for it and reading it.
        super().__init__(consumer_config(settings) | {"auto.offset.reset": "earliest"}, settings.topic(role))
        self._partitions = range(partitions)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def spans(self) -> list[tuple[int, int]]:
        """Return each partition's oldest offset that is still kept, and its next one."""
        asked, deadline = [TopicPartition(self._topic, p) for p in self._partitions], time.monotonic() + 2 * TIMEOUT_S
        while True:
            try:
                return [self._consumer.get_watermark_offsets(at, TIMEOUT_S) for at in asked]
            except KafkaException as error:
                # A partition has no leader for a moment after it is created or moved.
                if time.monotonic() > deadline:
                    raise StreamBanditError(f"Cannot read {self._topic}: {error.args[0].str()}") from None
                time.sleep(_POLL_S)

    def offsets_at(self, time_ms: int) -> dict[int, int]:
        """Return each partition's first offset whose timestamp is at or after this time."""
        ends = [end for _, end in self.spans()]
        asked = [TopicPartition(self._topic, partition, time_ms) for partition in self._partitions]
        found = self._consumer.offsets_for_times(asked, TIMEOUT_S)
        return {at.partition: at.offset if at.offset >= 0 else ends[at.partition] for at in found}

    def skip_to_end(self) -> None:
        self.assign({partition: end for partition, (_, end) in enumerate(self.spans())})

    def poll(self, timeout_s: float = _POLL_S) -> Messages:
        return self.read(_BATCH, timeout_s)

    def to_end(self, offsets: Mapping[int, int]) -> Iterator[Messages]:
        """Yield batches up to where the topic ends now. A partition with no usable offset is read from its start."""
        spans = self.spans()
        ends = [end for _, end in spans]
        batches: list[Messages] = []
        feed = Feed(self, batches.append, _BATCH)
        kept = {p: offset for p, offset in offsets.items() if spans[p][0] <= offset <= ends[p]}
        feed.assign({p: kept.get(p, start) for p, (start, _) in enumerate(spans)})
        for _ in feed.handle_until(ends):
            while batches:
                batch = batches.pop()
                if len(rows := np.flatnonzero(batch.offsets < np.take(ends, batch.partitions))):
                    yield batch.take(rows)
