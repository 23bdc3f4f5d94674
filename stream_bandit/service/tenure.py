"""A worker's shards and the one engine that serves them.

All of it can be rebuilt from the checkpoints and the decisions topic, so on any doubt it is thrown away.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from stream_bandit import limits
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
from stream_bandit.store import News

_ACKNOWLEDGEMENT_S = 0.001  # Replies wait for acknowledgements, which are heard only between steps.
_LEASE_WAIT_S = 0.002
_EVENTS_EVERY_MS = 25  # between small batches of requests: a read of one click costs about as much as of hundreds
_BUSY_MS = 1000  # For this long after a request, more are expected.


class Tenure:
    def __init__(self, around: Surroundings, seed: int | None) -> None:
        settings, broker, codec, clock = around.settings, around.broker, around.codec, around.clock
        self.around = around
        options = {name: getattr(settings, name) for name in Options.model_fields}
        self.bandit = bandit = Bandit(Options(**{**options, "seed": seed}))
        bandit.advance(BEFORE_TIME)
        self.journal = bandit.join.journal = CheckpointJournal()
        self.outbox = Outbox(settings, broker, bandit.counts, around.monitor)
        self.answered = Answered()
        self.leasing = Leasing(bandit, clock)
        self._responder = Responder(around, bandit, self.outbox, self.answered, self.leasing)
        self.epochs: dict[int, int] = {}
        self.positions: dict[int, Position] = {}
        self.extents: dict[Role, Extent] = {}
        self.evidence_seen = 0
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
                if not self.requests.pump():
                    self.bandit.fit(1)
            else:
                self.requests.pump(wait_s)

    def _read_events(self, now: int, size: int) -> bool:
        """Take in a batch of each topic but the requests, and say whether that was all there was."""
        self.catalog.pump()
        drained = True
        for feed in self.events:
            # Events that are held because their requests are behind must not push each other out.
            crowded = len(feed.held) + size > limits.MAX_HELD_EVENTS
            paused = crowded and not self.watermark.requests_are_current(now)
            drained &= not paused and feed.pump() < size
        self.watermark.advance(now, drained)
        return drained

    def follow(self, extents: dict[Role, Extent], asked_at: int) -> str | None:
        """Take in a survey of the topics. If one has lost this worker's place, say which."""
        for role, extent in extents.items():
            feed = self.feeds.get(role)
            if extent.topic_id != self.extents[role].topic_id or (feed is not None and feed.out_of_range):
                return f"{self.around.settings.topic(role)} no longer has the offsets that were being read"
        self.extents = extents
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
        self.evidence_seen = news.seq

    def release(self, shards: Collection[int]) -> None:
        self.requests.unassign(shards)
        for owned in (self.epochs, self.positions, self.outbox.next_offsets):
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
        self.catalog.pump()  # Ads may have changed during the wait for these requests.
        latest = self._responder.answer(messages, self.epochs, self.extents, self.catalog.applied)
        self._last_batch, self._answered_at = len(messages), self.around.clock.elapsed_ms()
        if latest:
            self.watermark.served(latest, self._answered_at)
