"""Writes for commands, which must say whether Kafka took the messages and must not wait for ever."""

import time
from typing import Any

from confluent_kafka import KafkaError, Message, Producer

from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.config import producer_config
from stream_bandit.settings import Role, Settings

_PATIENCE_S = 30


class Publisher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._failures: list[str] = []
        ours = {"delivery.report.only.error": True, "on_delivery": self._failed}
        self._producer = Producer(producer_config(settings) | ours)

    def send(self, role: Role, value: bytes | None, key: str | bytes | None = None, **placing: Any) -> None:
        """`placing` may give a partition and headers."""
        try:
            self._producer.produce(self._settings.topic(role), value, key, **placing)
        except BufferError:
            self.flush()
            self.send(role, value, key, **placing)

    def check(self) -> None:
        """Raise if Kafka has refused a message so far."""
        self._producer.poll(0)
        if self._failures:
            raise StreamBanditError(f"Kafka refused {len(self._failures)} messages: {self._failures[0]}")

    def flush(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while (waiting := self._producer.flush(0.1)) and time.monotonic() < deadline:
            pass  # In short waits, so that Ctrl-C is heard.
        self.check()
        if waiting:
            self._producer.purge()
            raise StreamBanditError(f"Kafka did not acknowledge {waiting} messages within {_PATIENCE_S} s.")

    def _failed(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self._failures.append(f"{message.topic()}: {error.str()}")
