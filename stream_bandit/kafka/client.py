"""The broker protocol on confluent-kafka: group membership and the topics' offsets, on top of the writer."""

import threading
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any
from uuid import uuid4

from confluent_kafka import (
    OFFSET_END,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.broker import BrokerUnavailable, Member, TopicMissing, TopicOffsets
from stream_bandit.kafka.config import admin_config, consumer_config
from stream_bandit.kafka.reader import KafkaReader
from stream_bandit.kafka.topics import largest_batch_bytes
from stream_bandit.kafka.writer import KafkaWriter
from stream_bandit.settings import Role, Settings

_TIMEOUT_S = 2.0  # A request to a dead broker holds up a recovery for this long.
_GROUP_REFUSALS = (
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
)


class KafkaBroker(KafkaWriter):
    """One consumer holds the group membership and reads nothing, so a rebalance never lands inside a batch."""

    def __init__(self, settings: Settings, stop: threading.Event) -> None:
        super().__init__(settings, stop, largest_batch_bytes(settings))
        self._consumer_config = consumer_config(settings)
        self._admin = AdminClient(admin_config(settings))
        self._group: Consumer | None = None
        self._member: Member | None = None
        self._generates_instance_id = "group.instance.id" not in self._consumer_config
        # A session can time out while Kafka replaces a dead coordinator. With a fixed instance id, the member then
        # rejoins at once. With a new one, the group would first wait a whole session timeout for the old member.
        self._instance_id = f"stream-bandit-{uuid4().hex}"

    def reader(self, role: Role) -> KafkaReader:
        return KafkaReader(self._consumer_config, self._settings.topic(role))

    def fetch_offsets(self) -> dict[Role, TopicOffsets]:
        try:
            return self._fetch_offsets(self._admin)
        except BrokerUnavailable:
            # An admin client goes on waiting for a dead controller or leader. A new one asks who they are now.
            self._admin = AdminClient(admin_config(self._settings))
            raise

    def _fetch_offsets(self, admin: AdminClient) -> dict[Role, TopicOffsets]:
        topics = {role: self._settings.topic(role) for role in self._settings.roles() if role != "dead-letters"}
        admin.poll(0)
        futures: Any = admin.describe_topics(TopicCollection(list(topics.values())), request_timeout=_TIMEOUT_S)
        described = {topic: self._result(topic, future) for topic, future in futures.items()}
        partitions = {
            topic: [TopicPartition(topic, number) for number in range(len(description.partitions))]
            for topic, description in described.items()
        }

        def ask(spec: Any, isolation: Any, asked: Iterable[str]) -> Any:
            wanted = {partition: spec for topic in asked for partition in partitions[topic]}
            return admin.list_offsets(wanted, isolation_level=isolation, request_timeout=_TIMEOUT_S)

        earliest, latest = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
        # Clicks that wait behind an open transaction are lag, and must not look like a quiet topic.
        events = {topics[role] for role in topics if role in ("clicks", "renders")}
        inputs = events | {topics["requests"], topics["catalog"]}
        starts = ask(earliest, IsolationLevel.READ_COMMITTED, partitions)
        stable = ask(latest, IsolationLevel.READ_COMMITTED, partitions.keys() - events)
        written = ask(latest, IsolationLevel.READ_UNCOMMITTED, inputs)

        def offsets(topic: str, answers: Any) -> list[int]:
            found = [self._result(topic, answers[partition]).offset for partition in partitions[topic]]
            # When a leader has just died, librdkafka reports a negative offset and no error.
            if min(found) < 0:
                raise BrokerUnavailable(f"Kafka does not answer for {topic}: a partition's leader gave no offset")
            return found

        return {
            role: TopicOffsets(
                str(described[topic].topic_id),
                offsets(topic, starts),
                offsets(topic, written if topic in events else stable),
                offsets(topic, written) if topic in inputs else [],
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
            if self._member is not None:
                member.assigned({p.partition for p in partitions})

        def on_revoke(_: Consumer, partitions: list[TopicPartition]) -> None:
            if self._member is not None:
                member.revoked({p.partition for p in partitions})

        def on_lost(*_: object) -> None:
            if self._member is not None:
                member.lost()

        self._leave()
        self._group = Consumer({"group.instance.id": self._instance_id} | self._consumer_config)
        self._member = member
        self._group.subscribe([self._settings.topic("requests")], on_assign, on_revoke, on_lost)

    def _leave(self) -> None:
        group, self._group, self._member = self._group, None, None
        if group is None:
            return
        # If it were only closed, a member with an instance id would keep its shards until its session timed out.
        if self._generates_instance_id:
            deadline = time.monotonic() + _TIMEOUT_S
            with suppress(KafkaException):
                group.unsubscribe()
                while group.memberid() and time.monotonic() < deadline:
                    group.poll(0.01)
        group.close()

    def poll(self, timeout_s: float) -> None:
        super().poll(0)
        event = self._group.poll(timeout_s) if self._group is not None else None
        if event is None or not (error := event.error()):
            return
        is_fatal = error.fatal() or error.code() == KafkaError._FATAL
        if is_fatal and self._generates_instance_id and "fenced" in error.str().lower() and (member := self._member):
            # Nobody else has this instance id, so a late request from before a rejoin has fenced its own sender.
            member.lost()
            self.join(member)
        elif is_fatal or error.code() in _GROUP_REFUSALS:
            raise StreamBanditError(f"Cannot join the consumer group {self._settings.group}: {error.str()}")

    def commit(self, offsets: Mapping[int, int]) -> None:
        topic = self._settings.topic("requests")
        if self._group is not None and offsets:
            with suppress(KafkaException):
                self._group.commit(offsets=[TopicPartition(topic, *item) for item in offsets.items()])

    def committed(self, shards: Collection[int]) -> dict[int, int]:
        asked = [TopicPartition(self._settings.topic("requests"), shard) for shard in shards]
        if self._group is not None:
            with suppress(KafkaException):
                return {p.partition: p.offset for p in self._group.committed(asked, 0.5) if p.offset >= 0}
        return {}

    def close(self) -> None:
        super().close()
        self._leave()
