"""A worker's shards and the one engine that serves them.

All of it can be rebuilt from the checkpoints and the decisions topic, so on any doubt it is thrown away.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stream_bandit import limits, wire
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import last_rows
from stream_bandit.engine.bandit import Bandit, Options
from stream_bandit.engine.batches import REASON_NAMES, Requests
from stream_bandit.engine.clock import BEFORE_TIME
from stream_bandit.evidence import rollbacks
from stream_bandit.service.answered import Answered
from stream_bandit.service.broker import Broker, Clock, Extent, Messages
from stream_bandit.service.catalog_feed import CatalogFeed
from stream_bandit.service.click_feed import ClickFeed
from stream_bandit.service.event_feed import EventFeed
from stream_bandit.service.feed import Feed
from stream_bandit.service.journal import CheckpointJournal
from stream_bandit.service.key_check import KeyCheck
from stream_bandit.service.leasing import AwaitingLease, Leasing
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.service.outbox import Outbox
from stream_bandit.service.position import Position
from stream_bandit.service.render_feed import RenderFeed
from stream_bandit.service.replies import Replies
from stream_bandit.service.watermark import Watermark
from stream_bandit.settings import Role, Settings
from stream_bandit.store import News

_ACKNOWLEDGEMENT_S = 0.001  # Replies wait for acknowledgements, which are heard only between steps.
_LEASE_WAIT_S = 0.002
_EVENTS_EVERY_MS = 25  # between small batches of requests: a read of one click costs about as much as of hundreds
_BUSY_MS = 1000  # For this long after a request, more are expected.


@dataclass(frozen=True)
class Surroundings:
    """What outlives a tenure."""

    settings: Settings
    broker: Broker
    codec: wire.Codec
    clock: Clock
    monitor: Monitor


class Tenure:
    def __init__(self, around: Surroundings, seed: int | None) -> None:
        settings, broker, codec, clock = around.settings, around.broker, around.codec, around.clock
        self.around = around
        options = {name: getattr(settings, name) for name in Options.model_fields}
        self.bandit = bandit = Bandit(Options(**{**options, "seed": seed}))
        bandit.advance(BEFORE_TIME)
        self.journal = bandit.join.journal = CheckpointJournal()
        self.outbox = Outbox(settings, broker, bandit.counts, around.monitor)
        self.replies = Replies(broker, codec, self.outbox, around.monitor)
        self.answered = Answered()
        self.leasing = Leasing(bandit, clock)
        self._key_check = KeyCheck(settings.topic("requests"))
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
        around, bandit = self.around, self.bandit
        self.catalog.pump()  # Ads may have changed during the wait for these requests.
        now = around.clock.now_ms()
        decoded, requests = around.codec.requests(messages.values, now)
        records, rows = decoded.records, decoded.rows
        requests.shard = messages.partitions[rows].astype(np.int16)
        if len(self.answered):
            new = np.flatnonzero(~self.answered.has(requests.shard, messages.offsets[rows], requests.key))
            records, rows, requests = records.take(new), rows[new], requests.take(new)
        if len(rows):
            produced_at = messages.timestamps()[rows]
            self._mark_stale(requests, records, produced_at, now)
            if bandit.catalog.ruled:
                self.leasing.require(requests.time[~requests.stale])
                self._check_keys(messages, rows, requests, records)
            choices = bandit.decide(requests)
            epochs = np.zeros(max(self.epochs) + 1, np.int64)
            epochs[list(self.epochs)] = list(self.epochs.values())
            decisions = wire.decision_records(
                records,
                ad_id=bandit.catalog.ids[choices.ad],
                propensity=choices.propensity,
                reason=REASON_NAMES[choices.reason],
                policy=around.settings.policy,
                model_version=bandit.schedule.version,
                decided_at=now,
                epoch=epochs[requests.shard],
                request_offset=messages.offsets[rows],
                catalog_offset=self.catalog.applied,
                **wire.rule_columns(choices, bandit.catalog.terms),
            )
            keys = records["request_id"].view(pa.binary()).to_pylist()
            self.outbox.send_decisions(keys, around.codec.encode("decision", decisions), requests.shard)
            self.replies.follow(decisions, len(self.extents["replies"].ends) if "replies" in self.extents else 0)
            around.monitor.answered(choices, around.clock.now_ms() - produced_at[produced_at >= 0])
            latest = {shard: int(requests.time[row]) for shard, row in last_rows(requests.shard).items()}
            if not requests.stale.all():
                self.watermark.served(latest, around.clock.elapsed_ms())
        bandit.counts["tombstones"] += len(messages) - len(decoded.rows) - len(decoded.rejected)
        self.outbox.set_aside("requests", messages, decoded.rejected)
        self._last_batch, self._answered_at = len(messages), around.clock.elapsed_ms()

    def _check_keys(self, messages: Messages, rows: Array, requests: Requests, records: pa.RecordBatch) -> None:
        rules, now = self.bandit.current_chooser().rules, self.around.clock.elapsed_ms()
        if rules and rules.capped.any() and len(self.extents["requests"].ends) > 1:
            unkeyed = self._key_check.count_unkeyed(messages, rows, requests.user, records["user_id"], now)
            self.bandit.counts["unkeyed_requests"] += unkeyed

    def _mark_stale(self, requests: Requests, records: pa.RecordBatch, produced_at: Array, now: int) -> None:
        if deadline_ms := self.around.settings.deadline_s * 1000:
            requests.stale |= (produced_at >= 0) & (produced_at < now - deadline_ms)
        if (expiry := records["expires_at"]).null_count < len(expiry):
            requests.stale |= expiry.cast(pa.int64()).fill_null(now).to_numpy() < now
