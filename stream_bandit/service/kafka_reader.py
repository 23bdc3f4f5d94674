"""Reads one topic at offsets that the caller keeps."""

from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any, cast

import numpy as np
import structlog
from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from stream_bandit.columns.key_index import last_rows
from stream_bandit.errors import StreamBanditError
from stream_bandit.service.broker import Messages

log = structlog.get_logger()

_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)


class KafkaReader:
    def __init__(self, config: dict[str, Any], topic: str) -> None:
        # End-of-partition events are how a reader learns that only markers or aborted messages were left.
        self._consumer = Consumer({**config, "enable.partition.eof": True})
        self._topic = topic
        self._assigned: set[int] = set()

    def assign(self, offsets: Mapping[int, int]) -> None:
        self.unassign(offsets)
        self._consumer.incremental_assign([TopicPartition(self._topic, *item) for item in offsets.items()])
        self._assigned.update(offsets)

    def unassign(self, partitions: Collection[int]) -> None:
        if assigned := self._assigned.intersection(partitions):
            self._consumer.incremental_unassign([TopicPartition(self._topic, partition) for partition in assigned])
            self._assigned -= assigned

    def read(self, most: int, timeout_s: float) -> Messages:
        # `consume` would wait out the timeout to fill its batch, so wait for one message, then take the rest.
        first = self._consumer.poll(timeout_s)
        messages = [] if first is None else [first, *self._consumer.consume(most - 1, 0)]
        reached: dict[int, int] = {}
        out_of_range = False
        if any(errors := list(map(Message.error, messages))):
            events = [(messages[at], error) for at, error in enumerate(errors) if error]
            messages = [message for message, error in zip(messages, errors, strict=True) if not error]
            for event, error in events:
                if error.code() == KafkaError._PARTITION_EOF:
                    reached[event.partition() or 0] = event.offset() or 0
                elif error.code() in _OUT_OF_RANGE:
                    out_of_range = True
                elif error.fatal() or error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    raise StreamBanditError(f"Cannot read {self._topic}: {error.str()}")
                else:
                    log.warning("read_failed", topic=self._topic, cause=error.str())
        count = len(messages)
        partitions = np.fromiter(map(Message.partition, messages), np.int64, count)
        offsets = np.fromiter(map(Message.offset, messages), np.int64, count)
        for partition, row in last_rows(partitions).items() if count else ():
            reached[partition] = max(reached.get(partition, 0), int(offsets[row]) + 1)
        return Messages(
            list(map(Message.value, messages)),
            partitions,
            offsets,
            lambda: np.fromiter(map(itemgetter(1), map(Message.timestamp, messages)), np.int64, count),
            lambda row: messages[row].key(),
            reached,
            out_of_range,
            lambda row: cast(Any, messages[row].headers()) or (),
            lambda: cast(Any, list(map(Message.headers, messages))),
        )

    def close(self) -> None:
        self._consumer.close()
