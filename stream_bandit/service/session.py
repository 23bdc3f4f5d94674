"""A session: the shards that a worker owns, and the one engine that serves them.

All of it can be rebuilt from the checkpoints and the decisions topic, so a session that may be wrong is thrown away.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from stream_bandit import limits, wire
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import BEFORE_TIME, EVENT_KINDS, Core, EventKind, Options
from stream_bandit.kafka.broker import Messages, TopicOffsets
from stream_bandit.kafka.feed import Feed
from stream_bandit.policies import with_fallback
from stream_bandit.service.catalog import CatalogFeed
from stream_bandit.service.context import WorkerContext
from stream_bandit.service.events import EventFeed, role_of
from stream_bandit.service.leases import AwaitingLease, LeaseTimer
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import AnsweredRequests, Position
from stream_bandit.service.requests import Responder
from stream_bandit.service.watermark import Watermark
from stream_bandit.settings import Role
from stream_bandit.store import EvidenceDelta, LastSeen, LogEntry

_ACKNOWLEDGEMENT_S = 0.001  # Replies wait for acknowledgements, which are handled only between steps.
_LEASE_WAIT_S = 0.002
_EVENTS_EVERY_MS = 25  # Small batches share a read of the events, as one click costs as much to read as hundreds.
_BUSY_MS = 1000  # For this long after a request, more are expected.
_UNBLOCK_EVERY_MS = 250


class _RegistryWait(NamedTuple):
    cause: wire.RegistryUnavailable
    retry_at: int


class Session:
    """Feeds the engine from the topics: the catalog and events first, then the requests."""

    def __init__(self, context: WorkerContext, owner: str, server: str, seed: int | None) -> None:
        settings, broker, codec, clock = context.settings, context.broker, context.codec, context.clock
        self.context, self._owner = context, owner
        self.server = server  # Leases are stamped with this identity of the database server.
        options = {name: getattr(settings, name) for name in Options.model_fields}
        policy = with_fallback(settings.load_policy(), context.monitor.policy_failed)
        self.core = core = Core(Options(**{**options, "seed": seed}), self._is_first_delivery, policy=policy)
        self.metrics = core.metrics()
        self.counts: Counter[str] = Counter()  # What the engine does not count, such as dead letters.
        self.outbox = Outbox(settings, broker, self.counts, context.monitor)
        self.answered = AnsweredRequests()
        self.leases = LeaseTimer(core, clock)
        self._responder = Responder(context, core, self.outbox, self.answered, self.leases, self.counts)
        self.epochs: dict[int, int] = {}  # The keys are the shards that are being served.
        self.checkpoints: dict[int, str | None] = {}  # The token of each shard's last stored checkpoint.
        self.positions: dict[int, Position] = {}
        self.topics: dict[Role, TopicOffsets] = {}
        self.sole_writer_at = BEFORE_TIME  # When Kafka last showed that no other worker writes these decisions.
        self.blocked: dict[Feed, _RegistryWait] = {}  # These feeds need a schema that cannot be fetched yet.
        self._evidence_seen = LogEntry()
        self.rebuild_cause: str | None = None  # Once this is set, the state must not be checkpointed.
        self._last_batch = 0
        self._answered_at = self._next_events_at = BEFORE_TIME

        size = settings.batch_size
        self.catalog = CatalogFeed(broker.reader("catalog"), core, codec, self.outbox, size)
        kinds = [kind for kind in EVENT_KINDS if role_of(kind) in settings.roles()]
        self.events = [EventFeed(kind, context, core, self.outbox, self.counts) for kind in kinds]
        self.requests = Feed(broker.reader("requests"), self._answer, size)
        self.watermark = Watermark(core, self.requests, self.events, clock)

    @property
    def feeds(self) -> dict[Role, Feed]:
        return {"catalog": self.catalog, **{feed.role: feed for feed in self.events}, "requests": self.requests}

    def step(self, wait_s: float) -> None:
        """Read any new ads and events, then answer one batch of requests. This waits up to `wait_s` for requests."""
        now, size = self.context.clock.elapsed_ms(), self.context.settings.batch_size
        batch_was_small = 0 < self._last_batch < size
        if not batch_was_small or now >= self._next_events_at:
            drained = self._read_events(now, size)
            self._next_events_at, wait_s = (now + _EVENTS_EVERY_MS, wait_s) if drained else (now, 0)
        self._last_batch = 0
        if self.outbox.has_waiting_actions():
            wait_s = min(wait_s, _ACKNOWLEDGEMENT_S)
        if self.leases.holds_requests():
            self.context.broker.poll(_LEASE_WAIT_S)
            return
        with suppress(AwaitingLease):
            # A fit takes longer than a small batch does, so it is made while no request is waiting.
            if now - self._answered_at < _BUSY_MS and self.core.needs_fit():
                if not self._handle_batch(self.requests):
                    self.core.fit()
            else:
                self._handle_batch(self.requests, wait_s)
        if self.requests in self.blocked:
            self.context.broker.poll(wait_s)

    def _handle_batch(self, feed: Feed, wait_s: float = 0) -> int:
        """Handle one batch and return its size. A feed that waits for the registry lags, and holds up no other."""
        clock = self.context.clock
        if feed in self.blocked:
            if clock.elapsed_ms() < self.blocked[feed].retry_at:
                return 0
            del self.blocked[feed]
        try:
            return feed.handle_batch(wait_s)
        except wire.RegistryUnavailable as error:
            self.blocked[feed] = _RegistryWait(error, clock.elapsed_ms() + _UNBLOCK_EVERY_MS)
            return 0

    def _read_events(self, now: int, size: int) -> bool:
        """Handle a batch of ads and of each kind of event, move the watermark, and return whether no events wait."""
        self._handle_batch(self.catalog)
        drained = True
        for feed in self.events:
            # While requests lag, reading more events would push earlier pending events out of memory.
            crowded = self.metrics.pending_events(feed.kind)[1] + size > limits.MAX_PENDING_EVENTS
            paused = crowded and not self.watermark.requests_are_current(now)
            drained &= not paused and self._handle_batch(feed) < size
        self.watermark.advance(now, drained and self.blocked.keys().isdisjoint(self.events))
        return drained

    def note_offsets(self, topics: dict[Role, TopicOffsets], asked_at: int) -> str | None:
        """Take in the topics' latest offsets. If a topic has lost the offsets being read, return the cause."""
        for role, topic in topics.items():
            feed = self.feeds.get(role)
            if topic.was_recreated_since(self.topics[role].topic_id) or (feed is not None and feed.out_of_range):
                return f"{self.context.settings.topic(role)} no longer has the offsets that were being read"
        self.topics = topics
        if any(topics["decisions"].ends[shard] > sent for shard, sent in self.outbox.next_offsets.items()):
            self.outbox.fault = (
                f"{self.context.settings.topic('decisions')} holds records that this worker did not write"
            )
        else:
            self.sole_writer_at = asked_at
        for feed in self.events:
            feed.assign_new_partitions(topics[feed.role])
        now = self.context.clock.elapsed_ms()
        self.watermark.note_offsets(asked_at, topics, now)
        return None

    def add_evidence(self, delta: EvidenceDelta) -> None:
        """Add what other workers have observed."""
        self.core.add_evidence(delta.parts, delta.complete)
        self._evidence_seen = delta.latest
        self.context.model_changes.note(delta.model_changes)

    def last_seen(self) -> LastSeen:
        """Return what the database must still hold for this session to be valid."""
        return LastSeen(self._owner, dict(self.epochs), dict(self.checkpoints), self._evidence_seen, self.server)

    def record_positions(self) -> None:
        """Update each shard's position to what has been handled."""
        answered = self.answered.by_shard(self.requests.next_offsets)
        for feed in self.events:
            feed.record(self.positions)
        for shard, position in self.positions.items():
            position.topic_ids = {role: topic.topic_id for role, topic in self.topics.items()}
            position.requests = self.requests.next_offsets[shard]
            position.decisions = self.outbox.next_offsets[shard]
            position.answered = answered[shard]

    def release(self, shards: Collection[int]) -> None:
        """Stop serving these shards, and forget their state."""
        self.requests.unassign(shards)
        for owned in (self.epochs, self.checkpoints, self.positions, self.outbox.next_offsets):
            for shard in shards:
                owned.pop(shard, None)
        self.answered.by_shard(self.requests.next_offsets)
        self.core.drop_shards(kept=self.epochs.keys())
        if 0 in shards:  # Its owner alone stores the catalog and counts the events that are read.
            self.catalog.unsaved = None
            for feed in self.events:
                feed.stop_counting()

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()

    def _is_first_delivery(self, kind: EventKind, receipts: Array, shards: Array) -> Array:
        """Tell the engine which of these events their shards have not counted before."""
        return next(feed for feed in self.events if feed.kind is kind).counted.add(receipts, shards)

    def _answer(self, messages: Messages) -> None:
        self._handle_batch(self.catalog)  # Ads may have changed during the wait for these requests.
        latest = self._responder.answer(messages, self.epochs, self.positions, self.topics, self.catalog.applied)
        self._last_batch, self._answered_at = len(messages), self.context.clock.elapsed_ms()
        if latest:
            self.watermark.served(latest, self._answered_at)
