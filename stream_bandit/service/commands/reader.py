"""Reads a topic outside the workers' group, for commands that look at it once."""

import time
from collections.abc import Iterator, Mapping
from typing import Self

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from stream_bandit.errors import StreamBanditError
from stream_bandit.service.clients import consumer_config
from stream_bandit.service.topics import TIMEOUT_S
from stream_bandit.settings import Role, Settings

_BATCH = 10_000
_POLL_S = 0.05
_PATIENCE_POLLS = 600


class Reader:
    def __init__(self, settings: Settings, role: Role, partitions: int) -> None:
        self.topic = settings.topic(role)
        self._partitions = range(partitions)
        # It commits nothing, and starts at the oldest message kept if an offset is gone.
        ours = {"enable.partition.eof": "true", "auto.offset.reset": "earliest"}
        self._consumer = Consumer(consumer_config(settings) | ours)
        self._unfinished: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close()

    def ends(self) -> dict[int, int]:
        """Each partition's next offset."""
        return {partition: end for partition, (_, end) in self.spans().items()}

    def spans(self) -> dict[int, tuple[int, int]]:
        """Each partition's oldest offset that is still kept, and its next one."""
        asked, deadline = [TopicPartition(self.topic, p) for p in self._partitions], time.monotonic() + 2 * TIMEOUT_S
        while True:
            try:
                return {at.partition: self._consumer.get_watermark_offsets(at, TIMEOUT_S) for at in asked}
            except KafkaException as error:
                # A partition has no leader for a moment after it is created or moved.
                if time.monotonic() > deadline:
                    raise StreamBanditError(f"Cannot read {self.topic}: {error.args[0].str()}") from None
                time.sleep(_POLL_S)

    def offsets_at(self, time_ms: int) -> dict[int, int]:
        """Where to start for the messages that Kafka dates at or after this time."""
        asked = [TopicPartition(self.topic, partition, time_ms) for partition in self._partitions]
        return {at.partition: at.offset for at in self._consumer.offsets_for_times(asked, TIMEOUT_S)}

    def start_at(self, offsets: Mapping[int, int]) -> None:
        """Partitions that are not named start at their beginning."""
        starts = [TopicPartition(self.topic, p, offsets.get(p) or OFFSET_BEGINNING) for p in self._partitions]
        self._consumer.assign(starts)
        self._unfinished = set(self._partitions)

    def poll(self, timeout_s: float = _POLL_S) -> list[Message]:
        messages = []
        for message in self._consumer.consume(_BATCH, timeout_s):
            if (error := message.error()) is None:
                messages.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                self._unfinished.discard(place(message)[0])
            else:
                raise KafkaException(error)
        return messages

    def to_end(self, offsets: Mapping[int, int]) -> Iterator[list[Message]]:
        """Batches from these offsets up to where the topic ends now."""
        ends = self.ends()
        self.start_at(offsets)
        idle = 0
        while self._unfinished:
            messages = self.poll()
            self._unfinished -= {partition for partition, offset in map(place, messages) if offset >= ends[partition]}
            idle = 0 if messages else idle + 1
            if idle > _PATIENCE_POLLS:
                raise StreamBanditError(f"Kafka stopped answering while {self.topic} was being read.")
            if wanted := [message for message in messages if place(message)[1] < ends[place(message)[0]]]:
                yield wanted


def place(message: Message) -> tuple[int, int]:
    """A delivered message's partition and offset."""
    return message.partition() or 0, message.offset() or 0
