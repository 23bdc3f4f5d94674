"""Writes to Kafka, and reports every kind of failed write as a `Refusal`."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import last_rows
from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.broker import Acknowledge, BrokerUnavailable, Headers, Refusal, TopicMissing, WritesStuck
from stream_bandit.kafka.config import producer_config
from stream_bandit.settings import Role, Settings

_STALLED_S = 5.0
_PARTITION_WAIT_S = 15.0
_WAIT_AFTER_STOP_S = 10.0
_WAIT_FOR_ROOM_S = 20.0
_REPLY_TIMEOUT_MS = 30_000
_LAST_REPLIES_S = 1.0
# A delivery report costs as much as sending does, so only one message in this many bytes asks for one.
# That is enough to get Kafka's reason when it refuses a large message or a large batch.
_REPORT_EVERY_BYTES = 16_384
_SIZE_MEMORY_S = 600  # After this long a refused size is tried again, as the topic's limit may have been raised.
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


def _purge(producer: Producer) -> None:
    """Drop the producer's unacknowledged messages, and run their delivery reports."""
    producer.purge()
    producer.flush(0)


class KafkaWriter:
    """The writing half of the broker protocol. Acknowledgements are called from `poll` and `flush`."""

    def __init__(self, settings: Settings, stop: threading.Event, batch_bytes: int | None = None) -> None:
        self._settings, self._stop = settings, stop
        self._config = producer_config(settings, batch_bytes)
        self._batch_bytes = int(self._config["batch.size"])
        self._producer = self._new_producer()
        # Replies have a queue of their own, so that trouble with their topic cannot hold up decisions.
        self._reply_config = self._config | {"message.timeout.ms": _REPLY_TIMEOUT_MS}
        self._reply_producers = [Producer(self._reply_config)] if settings.replies else []  # The last is in use.
        self._reply_expired = False
        self._write_numbers = count()
        self._waiting: dict[int, tuple[str, float]] = {}  # The topic and time of each reported write, oldest first.
        self._batches_are_too_large = False
        self._refused_size, self._refused_at = 0, -float(_SIZE_MEMORY_S)

    def send(
        self,
        role: Role,
        keys: Sequence[bytes],
        values: Sequence[bytes],
        partitions: Array,
        on_last: Mapping[int, Acknowledge],
    ) -> None:
        topic, produce, numbers = self._settings.topic(role), self._producer.produce, partitions.tolist()
        lasts = last_rows(partitions)
        refusals: dict[int, Refusal] = {}

        def send_with_report(row: int) -> None:
            number = numbers[row]

            def on_done(result: int | Refusal) -> None:
                if isinstance(result, Refusal):
                    refusals.setdefault(number, result)
                if row == lasts[number] and number in on_last:
                    on_last[number](refusals.get(number, result))

            self._produce(topic, keys[row], values[row], on_done, partition=number)

        spans = np.fromiter(map(len, values), np.int64, len(values)).cumsum() // _REPORT_EVERY_BYTES
        start = 0
        for reported in sorted({*lasts.values(), *np.flatnonzero(np.diff(spans, prepend=0)).tolist()}):
            for row in range(start, reported):
                try:
                    produce(topic, values[row], keys[row], numbers[row])
                except (BufferError, KafkaException):
                    send_with_report(row)
            send_with_report(reported)
            start = reported + 1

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
        options = {"headers": list(headers), "partition": partition, "timestamp": timestamp}
        given = {name: option for name, option in options.items() if option is not None}
        self._produce(self._settings.topic(role), key, value, on_done, **given)

    def send_replies(
        self, keys: Sequence[bytes], values: Sequence[bytes], partitions: Array, on_each: Acknowledge
    ) -> None:
        if self._reply_expired:  # The producer may be stuck. It is kept until its own replies are settled.
            self._reply_producers = [*filter(len, self._reply_producers), Producer(self._reply_config)]
            self._reply_expired = False
        topic, producer = self._settings.topic("replies"), self._reply_producers[-1]

        def on_delivery(error: KafkaError | None, message: Message) -> None:
            if error and error.code() == KafkaError._MSG_TIMED_OUT and producer is self._reply_producers[-1]:
                self._reply_expired = True
            on_each(Refusal(error.str()) if error else message.offset() or 0)

        for key, value, number in zip(keys, values, partitions.tolist(), strict=True):
            try:
                producer.produce(topic, value, key, number, on_delivery)
            except BufferError:
                on_each(Refusal("Too many replies are waiting to be sent"))
            except KafkaException as error:
                on_each(Refusal(error.args[0].str()))

    def refused_size(self) -> int | None:
        return self._refused_size if time.monotonic() - self._refused_at < _SIZE_MEMORY_S else None

    def stalled_topic(self) -> str | None:
        for topic, sent_at in self._waiting.values():
            return topic if time.monotonic() - sent_at > _STALLED_S else None
        return None

    def poll(self, timeout_s: float) -> None:
        self._producer.poll(timeout_s)
        for producer in self._reply_producers:
            producer.poll(0)

    def discard_writes(self) -> None:
        _purge(self._producer)
        self._waiting.clear()
        self._producer = self._new_producer()

    def flush(self, timeout_s: float) -> bool:
        if self._producer.flush(timeout_s):
            return False
        # A refused batch leads to a rebuild, which flushes first. Only now can the producer be replaced safely.
        if self._batches_are_too_large:
            self._batches_are_too_large, self._batch_bytes = False, max(1, self._batch_bytes // 4)
            self._producer = self._new_producer()
        return True

    def close(self) -> None:
        _purge(self._producer)
        for producer in self._reply_producers:
            producer.flush(_LAST_REPLIES_S)
            _purge(producer)

    def _new_producer(self) -> Producer:
        return Producer(self._config | {"batch.size": self._batch_bytes})

    def _produce(
        self, topic: str, key: bytes | None, value: bytes | None, on_done: Acknowledge, **options: Any
    ) -> None:
        """Queue a message whose result is reported, waiting for room in the queue if need be."""
        write_number, began, size = next(self._write_numbers), time.monotonic(), len(key or b"") + len(value or b"")
        self._waiting[write_number] = topic, began

        def report(error: KafkaError | None, message: Message | None) -> None:
            self._waiting.pop(write_number, None)
            if error is None:
                assert message is not None
                on_done(message.offset() or 0)
            elif error.code() != KafkaError._PURGE_QUEUE and error.code() != KafkaError._PURGE_INFLIGHT:
                if error.code() in _TOO_LARGE and topic == self._settings.topic("decisions"):
                    self._note_too_large(size)
                on_done(Refusal(error.str()))

        while True:
            try:
                self._producer.produce(topic, value, key, on_delivery=report, **options)
                return
            except BufferError:
                if time.monotonic() - began > _WAIT_FOR_ROOM_S:
                    raise WritesStuck(f"Kafka has not acknowledged writes to {self.stalled_topic()}") from None
            except KafkaException as error:
                if error.args[0].code() == KafkaError._FATAL:
                    raise StreamBanditError(f"Cannot write to {topic}: {error.args[0].str()}") from None
                if error.args[0].code() != KafkaError._UNKNOWN_PARTITION:
                    report(error.args[0], None)
                    return
                if time.monotonic() - began > _PARTITION_WAIT_S:
                    raise TopicMissing(f"The topic {topic} has no partition {options.get('partition')}.") from None
                with suppress(KafkaException):  # The partition may be newer than the producer's metadata.
                    self._producer.list_topics(topic, _STALLED_S)
            self._producer.poll(0.05)
            if self._stop.is_set() and time.monotonic() - began > _WAIT_AFTER_STOP_S:
                raise BrokerUnavailable("Stopped while Kafka was not taking decisions. The next start recovers.")

    def _note_too_large(self, size: int) -> None:
        # Kafka's limit applies to a batch. A message that is larger than our batches was alone in its own.
        if size >= self._batch_bytes:
            self._refused_size, self._refused_at = min(size, self.refused_size() or size), time.monotonic()
        else:
            self._batches_are_too_large = True
