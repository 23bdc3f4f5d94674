"""The broker protocol on confluent-kafka."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from confluent_kafka import (
    OFFSET_END,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from stream_bandit import limits
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import last_rows
from stream_bandit.errors import StreamBanditError
from stream_bandit.service.broker import Acknowledge, BrokerUnavailable, Extent, Member, TopicMissing
from stream_bandit.service.clients import admin_config, consumer_config, producer_config
from stream_bandit.service.kafka_reader import KafkaReader
from stream_bandit.settings import Role, Settings

_TIMEOUT_S = 5.0
_PATIENCE_AFTER_STOP_S = 10.0


class KafkaBroker:
    """One consumer holds the group membership and reads nothing, so a rebalance never lands inside a batch."""

    def __init__(self, settings: Settings, stop: threading.Event) -> None:
        self._settings, self._stop = settings, stop
        # librdkafka would take five minutes to notice an added partition.
        self._consumer_config = {"topic.metadata.refresh.interval.ms": 5000, **consumer_config(settings)}
        self._admin = AdminClient(admin_config(settings))
        self._producer = Producer(producer_config(settings))
        self._group: Consumer | None = None
        self._leaving = False

    def reader(self, role: Role) -> KafkaReader:
        return KafkaReader(self._consumer_config, self._settings.topic(role))

    def survey(self) -> dict[Role, Extent]:
        topics = {role: self._settings.topic(role) for role in self._settings.roles() if role != "dead-letters"}
        self._admin.poll(0)
        futures: Any = self._admin.describe_topics(TopicCollection(list(topics.values())), request_timeout=_TIMEOUT_S)
        described = {topic: self._result(topic, future) for topic, future in futures.items()}
        partitions = {
            topic: [TopicPartition(topic, number) for number in range(len(description.partitions))]
            for topic, description in described.items()
        }

        def ask(spec: Any, isolation: Any, asked: Iterable[str]) -> Any:
            wanted = {partition: spec for topic in asked for partition in partitions[topic]}
            return self._admin.list_offsets(wanted, isolation_level=isolation, request_timeout=_TIMEOUT_S)

        earliest, latest = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
        events = {topics[role] for role in topics if role in ("clicks", "renders")}
        starts = ask(earliest, IsolationLevel.READ_COMMITTED, partitions)
        ends = {
            **ask(latest, IsolationLevel.READ_COMMITTED, partitions.keys() - events),
            # Clicks that wait behind an open transaction are lag, and must not look like a quiet topic.
            **ask(latest, IsolationLevel.READ_UNCOMMITTED, events),
        }
        return {
            role: Extent(
                str(described[topic].topic_id),
                [self._result(topic, starts[partition]).offset for partition in partitions[topic]],
                [self._result(topic, ends[partition]).offset for partition in partitions[topic]],
            )
            for role, topic in topics.items()
        }

    @staticmethod
    def _result(topic: str, future: Any) -> Any:
        try:
            return future.result()
        except KafkaException as error:
            if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise TopicMissing(f"The topic {topic} does not exist. Run `stream-bandit init`.") from None
            raise BrokerUnavailable(f"Kafka does not answer for {topic}: {error.args[0].str()}") from None

    def join(self, member: Member) -> None:
        def on_assign(consumer: Consumer, partitions: list[TopicPartition]) -> None:
            consumer.incremental_assign([TopicPartition(p.topic, p.partition, OFFSET_END) for p in partitions])
            consumer.pause(partitions)
            member.assigned({p.partition for p in partitions})

        def on_revoke(_: Consumer, partitions: list[TopicPartition]) -> None:
            if not self._leaving:
                member.revoked({p.partition for p in partitions})

        self._leave()
        self._group = Consumer(self._consumer_config)
        self._group.subscribe([self._settings.topic("requests")], on_assign, on_revoke, lambda *_: member.lost())

    def _leave(self) -> None:
        if self._group is not None:
            self._leaving = True
            self._group.close()
            self._group, self._leaving = None, False

    def poll(self, timeout_s: float) -> None:
        self._producer.poll(0)
        event = self._group.poll(timeout_s) if self._group is not None else None
        error = event.error() if event is not None else None
        if error and (error.fatal() or error.code() in _GROUP_REFUSALS):
            raise StreamBanditError(f"Cannot join the consumer group {self._settings.group}: {error.str()}")

    def commit(self, offsets: Mapping[int, int]) -> None:
        topic = self._settings.topic("requests")
        if self._group is not None and offsets:
            with suppress(KafkaException):
                self._group.commit(offsets=[TopicPartition(topic, *item) for item in offsets.items()])

    def send(
        self,
        role: Role,
        keys: Sequence[bytes],
        values: Sequence[bytes],
        partitions: Array,
        on_last: Mapping[int, Acknowledge],
    ) -> None:
        topic, produce, numbers = self._settings.topic(role), self._producer.produce, partitions.tolist()
        start = 0
        for last in sorted(last_rows(partitions).values()):
            for key, value, number in zip(keys[start:last], values[start:last], numbers[start:last], strict=True):
                try:
                    produce(topic, value, key, number)
                except (BufferError, KafkaException):
                    self._produce(topic, value, key, None, partition=number)
            self._produce(topic, values[last], keys[last], on_last.get(numbers[last]), partition=numbers[last])
            start = last + 1

    def send_dead_letter(
        self, key: bytes | None, value: bytes | None, headers: dict[str, str], on_done: Acknowledge
    ) -> None:
        # A message near the broker's limit would no longer fit once it has headers.
        if len(key or b"") + len(value or b"") > limits.MAX_DEAD_LETTER_BYTES:
            headers = {**headers, "truncated_from": str(len(value or b""))}
            key, value = key and key[: limits.MAX_ID_BYTES], value and value[: limits.MAX_MESSAGE_BYTES]
        self._produce(self._settings.topic("dead-letters"), value, key, on_done, headers=headers)

    def _produce(
        self, topic: str, value: bytes | None, key: bytes | None, on_done: Acknowledge | None, **options: Any
    ) -> None:
        if on_done is not None:
            options["on_delivery"] = lambda error, message: on_done(None if error else message.offset())
        waited_since = time.monotonic()
        while True:
            try:
                self._producer.produce(topic, value, key, **options)
                return
            except BufferError:
                self._producer.poll(0.05)
            except KafkaException as error:
                if error.args[0].code() != KafkaError._UNKNOWN_PARTITION:
                    raise StreamBanditError(f"Cannot write to {topic}: {error.args[0].str()}") from None
                if time.monotonic() - waited_since > 3 * _TIMEOUT_S:
                    raise TopicMissing(f"The topic {topic} has no partition {options.get('partition')}.") from None
                with suppress(KafkaException):  # The partition may be newer than the producer's metadata.
                    self._producer.list_topics(topic, _TIMEOUT_S)
                self._producer.poll(0.05)
            if self._stop.is_set() and time.monotonic() - waited_since > _PATIENCE_AFTER_STOP_S:
                raise BrokerUnavailable("Stopped while Kafka was not taking decisions. The next start recovers.")

    def flush(self, timeout_s: float) -> bool:
        return self._producer.flush(timeout_s) == 0

    def close(self) -> None:
        self._producer.purge()
        self._producer.flush(0)
        self._leave()


_GROUP_REFUSALS = (
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
)
