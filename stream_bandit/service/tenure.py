"""A worker's shards and the one engine that serves them.

All of it can be rebuilt from the checkpoints and the decisions topic, so on any doubt it is thrown away.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stream_bandit import limits, wire
from stream_bandit.engine.bandit import Bandit, Options
from stream_bandit.engine.clock import BEFORE_TIME
from stream_bandit.evidence import rollbacks
from stream_bandit.service.answered import Answered
from stream_bandit.service.broker import Extent, Messages
from stream_bandit.service.catalog_feed import CatalogFeed
from stream_bandit.service.click_feed import ClickFeed
from stream_bandit.service.event_feed import EventFeed
from stream_bandit.service.feed import Feed
from stream_bandit.service.journal import CheckpointJournal
from stream_bandit.service.leasing import AwaitingLease, Leasing
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import Position
from stream_bandit.service.render_feed import RenderFeed
from stream_bandit.service.responder import Responder
from stream_bandit.service.surroundings import Surroundings
from stream_bandit.service.watermark import Watermark
from stream_bandit.settings import Role
from stream_bandit.store import Change, LastSeen, News

_ACKNOWLEDGEMENT_S = 0.001  # Replies wait for acknowledgements, which are heard only between steps.
_LEASE_WAIT_S = 0.002
_EVENTS_EVERY_MS = 25  # between small batches of requests: a read of one click costs about as much as of hundreds
_BUSY_MS = 1000  # For this long after a request, more are expected.
_UNBLOCK_EVERY_MS = 250


class _Blockage(NamedTuple):
    cause: wire.RegistryUnavailable
    retry_at: int


class Tenure:
    def __init__(self, around: Surroundings, owner: str, server: str, seed: int | None) -> None:
        settings, broker, codec, clock = around.settings, around.broker, around.codec, around.clock
        self.around, self._owner = around, owner
        self.server = server  # the identity of the database server, with which leases are stamped
        options = {name: getattr(settings, name) for name in Options.model_fields}
        self.bandit = bandit = Bandit(Options(**{**options, "seed": seed}))
        bandit.advance(BEFORE_TIME)
        self.journal = bandit.join.journal = CheckpointJournal()
        self.outbox = Outbox(settings, broker, bandit.counts, around.monitor)
        self.answered = Answered()
        self.leasing = Leasing(bandit, clock)
        self._responder = Responder(around, bandit, self.outbox, self.answered, self.leasing)
        self.epochs: dict[int, int] = {}
        self.checkpoints: dict[int, str | None] = {}  # the token of each shard's last stored checkpoint
        self.positions: dict[int, Position] = {}
        self.extents: dict[Role, Extent] = {}
        self.sole_writer_at = BEFORE_TIME  # when Kafka last showed that no other worker writes these shards' decisions
        self.blocked: dict[Feed, _Blockage] = {}  # feeds whose next batch needs a schema that cannot be fetched
        self._evidence_seen = Change()
        self.saved_counts: Counter[str] = Counter()
        self.doubt: str | None = None  # why this state must not be checkpointed
        self._last_batch = 0
        self._answered_at = self._next_events_at = BEFORE_TIME

        size = settings.batch_size
        self.catalog = CatalogFeed(broker.reader("catalog"), bandit.catalog, codec, self.outbox, size)
        self.clicks = ClickFeed(broker.reader("clicks"), bandit, self.journal, codec, self.outbox, clock, size)
        self.events: list[EventFeed] = [self.clicks]
        if settings.renders:
            self.events += [RenderFeed(broker.reader("renders"), bandit, self.journal, codec, self.outbox, clock, size)]
        self.requests = Feed(broker.reader("requests"), self._answer, size)
        self.watermark = Watermark(bandit, self.requests, self.events, clock)

    @property
    def feeds(self) -> dict[Role, Feed]:
        return {"catalog": self.catalog, **{feed.role: feed for feed in self.events}, "requests": self.requests}

    def step(self, wait_s: float) -> None:
        """Answer one batch of requests, waiting up to so long for it."""
        now, size = self.around.clock.elapsed_ms(), self.around.settings.batch_size
        if not 0 < self._last_batch < size or now >= self._next_events_at:
            drained = self._read_events(now, size)
            self._next_events_at, wait_s = (now + _EVENTS_EVERY_MS, wait_s) if drained else (now, 0)
        self._last_batch = 0
        if self.outbox.followers:
            wait_s = min(wait_s, _ACKNOWLEDGEMENT_S)
        if self.leasing.holds_requests():
            self.around.broker.poll(_LEASE_WAIT_S)
            return
        with suppress(AwaitingLease):
            # A fit takes longer than a small batch does, so it is made while no request is waiting.
            if now - self._answered_at < _BUSY_MS and self.bandit.needs_fit(1):
                if not self._pump(self.requests):
                    self.bandit.fit(1)
            else:
                self._pump(self.requests, wait_s)
        if self.requests in self.blocked:
            self.around.broker.poll(wait_s)

    def _pump(self, feed: Feed, wait_s: float = 0) -> int:
        """Handle one batch and return its size. A feed that waits for the registry lags, and holds up no other."""
        clock = self.around.clock
        if feed in self.blocked:
            if clock.elapsed_ms() < self.blocked[feed].retry_at:
                return 0
            del self.blocked[feed]
        try:
            return feed.pump(wait_s)
        except wire.RegistryUnavailable as error:
            self.blocked[feed] = _Blockage(error, clock.elapsed_ms() + _UNBLOCK_EVERY_MS)
            return 0

    def _read_events(self, now: int, size: int) -> bool:
        """Take in a batch of each topic but the requests, and say whether that was all there was."""
        self._pump(self.catalog)
        drained = True
        for feed in self.events:
            # Events that are held because their requests are behind must not push each other out.
            crowded = len(feed.held) + size > limits.MAX_HELD_EVENTS
            paused = crowded and not self.watermark.requests_are_current(now)
            drained &= not paused and self._pump(feed) < size
        self.watermark.advance(now, drained and self.blocked.keys().isdisjoint(self.events))
        return drained

    def follow(self, extents: dict[Role, Extent], asked_at: int) -> str | None:
        """Take in a survey of the topics. If one has lost this worker's place, say which."""
        for role, extent in extents.items():
            feed = self.feeds.get(role)
            if extent.was_recreated_since(self.extents[role].topic_id) or (feed is not None and feed.out_of_range):
                return f"{self.around.settings.topic(role)} no longer has the offsets that were being read"
        self.extents = extents
        if any(extents["decisions"].ends[shard] > sent for shard, sent in self.outbox.next_offsets.items()):
            self.outbox.fault = (
                f"{self.around.settings.topic('decisions')} holds records that this worker did not write"
            )
        else:
            self.sole_writer_at = asked_at
        for feed in self.events:
            feed.follow(extents[feed.role])
        now = self.around.clock.elapsed_ms()
        self.watermark.surveyed(asked_at, extents, now)
        return None

    def learn(self, news: News) -> None:
        """Add what other workers have observed."""
        if news.complete:
            self.bandit.ledger.forget_shared()
        for part in news.parts:
            self.bandit.ledger.merge(part)
        if news.parts:
            self.bandit.schedule.evidence_changed()
            self.bandit.join.teacher.rolled_back = rollbacks.spans(self.bandit.ledger)
        if len(spans := self.bandit.join.teacher.rolled_back):
            self.bandit.join.delays.forget(spans)
        self._evidence_seen = news.latest
        self.around.model_changes.note(news.model_changes)

    def last_seen(self) -> LastSeen:
        return LastSeen(self._owner, dict(self.epochs), dict(self.checkpoints), self._evidence_seen, self.server)

    def release(self, shards: Collection[int]) -> None:
        self.requests.unassign(shards)
        for owned in (self.epochs, self.checkpoints, self.positions, self.outbox.next_offsets):
            for shard in shards:
                owned.pop(shard, None)
        self.answered.by_shard(self.requests.next_offsets)
        self.bandit.join.keep_shards(list(self.epochs))
        for table in (self.bandit.gate.sightings, self.bandit.unserved):
            table.keep(np.isin(table.contents()["shard"], list(self.epochs)))
        if 0 in shards:
            self.catalog.unsaved = None
            for feed in self.events:
                feed.stop_counting()

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()

    def _answer(self, messages: Messages) -> None:
        self._pump(self.catalog)  # Ads may have changed during the wait for these requests.
        latest = self._responder.answer(messages, self.epochs, self.positions, self.extents, self.catalog.applied)
        self._last_batch, self._answered_at = len(messages), self.around.clock.elapsed_ms()
        if latest:
            self.watermark.served(latest, self._answered_at)
