"""Fetches the topics' first and last offsets once a second, off the serving thread, and reports Kafka's health."""

from concurrent.futures import Executor

from stream_bandit.kafka.broker import BrokerUnavailable, TopicMissing, TopicOffsets, WritesStuck
from stream_bandit.service.context import WorkerContext
from stream_bandit.settings import Role
from stream_bandit.timing import BackgroundCall

_EVERY_MS = 1000
_MISSES_TO_BELIEVE = 5  # A broker that is starting up may not know a topic yet.
# After a change of leader, librdkafka can go on sending a partition to the wrong broker for ever. So a producer is
# taken to be stuck if its writes stall for this long while Kafka answers everything else.
_STUCK_MS = 5000


class OffsetPoller:
    def __init__(self, context: WorkerContext, executor: Executor) -> None:
        self._context = context
        self._call: BackgroundCall[dict[Role, TopicOffsets]] = BackgroundCall(executor)
        self._asked_at = -_EVERY_MS
        self._misses = 0
        self._stalled_since: int | None = None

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
            self._stalled_since = None
            return None
        self._misses = 0
        self._check_writes()
        return topics

    def _check_writes(self) -> None:
        monitor, now = self._context.monitor, self._context.clock.elapsed_ms()
        if (topic := self._context.broker.stalled_topic()) is None:
            self._stalled_since = None
            monitor.working("kafka")
            return
        monitor.failing("kafka", f"Kafka does not acknowledge writes to {topic}. It may have too few in-sync replicas.")
        if self._stalled_since is None:
            self._stalled_since = now
        elif now - self._stalled_since >= _STUCK_MS:
            self._stalled_since = None
            raise WritesStuck(f"Kafka has not acknowledged writes to {topic}")
