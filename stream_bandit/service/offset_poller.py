"""Fetches the topics' first and last offsets once a second, off the serving thread, and reports Kafka's health."""

from concurrent.futures import Executor

from stream_bandit.kafka.broker import BrokerUnavailable, TopicMissing, TopicOffsets
from stream_bandit.service.context import WorkerContext
from stream_bandit.settings import Role
from stream_bandit.timing import BackgroundCall

_EVERY_MS = 1000
_MISSES_TO_BELIEVE = 5  # A broker that is starting up may not know a topic yet.


class OffsetPoller:
    def __init__(self, context: WorkerContext, executor: Executor) -> None:
        self._context = context
        self._call: BackgroundCall[dict[Role, TopicOffsets]] = BackgroundCall(executor)
        self._asked_at = -_EVERY_MS
        self._misses = 0

    def step(self) -> tuple[dict[Role, TopicOffsets], int] | None:
        """Return the offsets if they have just arrived, with the time at which they were asked for."""
        now = self._context.clock.elapsed_ms()
        if self._call.is_idle and now - self._asked_at >= _EVERY_MS:
            self._call.start(self._context.broker.fetch_offsets)
            self._asked_at = now
        topics = self._collect() if self._call.is_done else None
        return None if topics is None else (topics, self._asked_at)

    def fetch_now(self) -> dict[Role, TopicOffsets] | None:
        """Fetch the offsets and wait for them. A fetch that is under way is dropped, since it would be older."""
        self._call.start(self._context.broker.fetch_offsets)
        self._asked_at = -_EVERY_MS
        return self._collect()

    def _collect(self) -> dict[Role, TopicOffsets] | None:
        try:
            topics = self._call.collect()
        except (BrokerUnavailable, TopicMissing) as error:
            self._misses += isinstance(error, TopicMissing)
            if self._misses >= _MISSES_TO_BELIEVE:
                raise
            self._context.monitor.failing("kafka", error)
            return None
        self._misses = 0
        if topic := self._context.broker.stalled_topic():
            cause = f"Kafka does not acknowledge writes to {topic}. It may have too few in-sync replicas."
            self._context.monitor.failing("kafka", cause)
        else:
            self._context.monitor.working("kafka")
        return topics
