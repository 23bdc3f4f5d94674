"""Asks Kafka about the topics once a second, off the serving thread."""

from concurrent.futures import Executor, Future

from stream_bandit.kafka.broker import BrokerUnavailable, TopicMissing, TopicOffsets
from stream_bandit.service.context import WorkerContext
from stream_bandit.settings import Role

_EVERY_MS = 1000
_MISSES_TO_BELIEVE = 5  # A broker that is starting up may not know a topic yet.


class OffsetPoller:
    def __init__(self, context: WorkerContext, executor: Executor) -> None:
        self._context, self._executor = context, executor
        self._job: Future[dict[Role, TopicOffsets]] | None = None
        self._asked_at = -_EVERY_MS
        self._misses = 0

    def step(self) -> tuple[dict[Role, TopicOffsets], int] | None:
        """A survey that has just come back, and when it was asked for."""
        now = self._context.clock.elapsed_ms()
        if self._job is None and now - self._asked_at >= _EVERY_MS:
            self._job, self._asked_at = self._executor.submit(self._context.broker.fetch_offsets), now
        if self._job is None or not self._job.done():
            return None
        topics = self._collect()
        return None if topics is None else (topics, self._asked_at)

    def survey_now(self) -> dict[Role, TopicOffsets] | None:
        """Any survey still under way is dropped, since it would be older than this one."""
        self._job, self._asked_at = self._executor.submit(self._context.broker.fetch_offsets), -_EVERY_MS
        return self._collect()

    def _collect(self) -> dict[Role, TopicOffsets] | None:
        assert self._job is not None
        job, self._job = self._job, None
        try:
            topics = job.result()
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
