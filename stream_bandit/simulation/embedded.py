"""A whole deployment inside one process: librdkafka's mock cluster, SQLite, and the real worker."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from stream_bandit.kafka.broker import BrokerUnavailable, TopicOffsets
from stream_bandit.kafka.client import KafkaBroker
from stream_bandit.kafka.config import consumer_config
from stream_bandit.kafka.topics import TIMEOUT_S
from stream_bandit.logs import LibrdkafkaLog
from stream_bandit.service.worker import Worker
from stream_bandit.settings import Role, Settings
from stream_bandit.store import Store

PARTITIONS = 4  # The mock cluster gives every topic this many. Only the catalog's first is used.


class _MockBroker(KafkaBroker):
    """The mock cluster has no controller to describe topics, so a consumer asks for their offsets."""

    def __init__(self, settings: Settings, stop: threading.Event) -> None:
        super().__init__(settings, stop)
        self._offset_reader = Consumer(consumer_config(settings))

    def fetch_offsets(self) -> dict[Role, TopicOffsets]:
        return {role: self._extent(self._settings.topic(role)) for role in self._settings.roles()}

    def _extent(self, topic: str) -> TopicOffsets:
        try:
            spans = [
                self._offset_reader.get_watermark_offsets(TopicPartition(topic, p), TIMEOUT_S)
                for p in range(PARTITIONS)
            ]
        except KafkaException as error:
            raise BrokerUnavailable(f"The embedded broker does not answer: {error.args[0].str()}") from None
        return TopicOffsets(topic, [start for start, _ in spans], [end for _, end in spans])


@contextmanager
def embedded_services(**options: object) -> Iterator[Settings]:
    """Yield settings for a new broker on loopback and a new database. Both are removed afterwards."""
    cluster = Producer({"test.mock.num.brokers": 1, "logger": LibrdkafkaLog()})
    [broker] = cluster.list_topics(timeout=TIMEOUT_S).brokers.values()
    with tempfile.TemporaryDirectory(prefix="stream-bandit-") as folder:
        places = {"brokers": f"{broker.host}:{broker.port}", "database": f"sqlite:///{folder}/demo.db"}
        settings = Settings.model_validate(options | places)
        for role in settings.roles():
            cluster.list_topics(settings.topic(role), TIMEOUT_S)  # Asking for a topic creates it.
        with closing(Store(settings.database, settings.prefix)) as store:
            store.migrate()
        yield settings


@contextmanager
def running_worker(settings: Settings) -> Iterator[Callable[[], bool]]:
    """Run a worker in a thread, and yield a function that says whether it has died.

    On leaving, the worker checkpoints and stops, and any error that it had is raised.
    """
    stop = threading.Event()

    def work() -> None:
        with closing(Store(settings.database, settings.prefix)) as store:
            Worker(settings, _MockBroker(settings, stop), store).run(stop)

    with ThreadPoolExecutor(1, "worker") as pool:
        outcome = pool.submit(work)
        try:
            yield outcome.done
        finally:
            stop.set()
            outcome.result()
