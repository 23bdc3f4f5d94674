"""Collects what a worker reports, and turns it into the summary, alarms, metrics and health. It logs no request."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from prometheus_client.core import Metric

from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Metrics
from stream_bandit.kafka.broker import TopicOffsets
from stream_bandit.kafka.feed import Feed
from stream_bandit.logs import log
from stream_bandit.service.monitoring.alarms import PARTS, Alarms, FeedProgress, Outages, Verdict
from stream_bandit.service.monitoring.endpoints import prometheus_metrics
from stream_bandit.service.monitoring.peers import CheckIns, OrphanCounter, SettingsAgreement, ShardProgress
from stream_bandit.service.monitoring.snapshot import (
    DELAY_QUANTILES,
    LATENCY_BOUNDS_MS,
    REASONS,
    LeadingAds,
    MetricsSnapshot,
    summary_of,
)
from stream_bandit.settings import Role, Settings
from stream_bandit.store import Store, StoreUnavailable
from stream_bandit.timing import Clock

_SNAPSHOT_MS = 1000
_STALLED_MS = 10_000
_STUCK_MS = 30_000  # A handover can hold the loop up for less than this, while it waits for Kafka and the database.
_DEAD_MS = 300_000
_SLOW_S = 5  # A decision is slow after half the deadline, or after this long if there is none.
_FEEDS: tuple[Role, ...] = ("requests", "clicks", "renders", "catalog")
_CLICK_COUNTS = {
    "credited": "clicks",
    **{name: f"{name}_clicks" for name in ("duplicate", "late", "mismatched", "invalid")},
}


class SessionView(Protocol):
    """What the monitor reads of a session. It changes none of it."""

    metrics: Metrics
    counts: Counter[str]
    epochs: dict[int, int]
    topics: dict[Role, TopicOffsets]

    @property
    def feeds(self) -> dict[Role, Feed]: ...


class _SessionTotals:
    """A session's counts at the last snapshot. They start from zero in each session, unlike the monitor's."""

    def __init__(self, session: SessionView) -> None:
        self.session, self.leading_ads = session, LeadingAds(session.metrics)
        self.counts: Counter[str] = Counter()
        self.learning_paused = False


class Monitor:
    """Watches one worker.

    `collect`, `why_not_alive` and `why_not_ready` are called from another thread, so they read only values that are
    replaced whole.
    """

    def __init__(self, settings: Settings, clock: Clock, store: Store, executor: Executor, name: str) -> None:
        self._settings, self._clock, self._store, self._executor = settings, clock, store, executor
        self._stepped_at = self._checkpointed_at = clock.elapsed_ms()
        self._slow_ms = 1000 * (settings.deadline_s / 2 or _SLOW_S)
        self._counts: Counter[str] = Counter()
        self._latencies = np.zeros(len(LATENCY_BOUNDS_MS), np.int64)
        self._snapshot = self._summarised = MetricsSnapshot(self._stepped_at)
        self._alarms = Alarms(settings)
        self._totals: _SessionTotals | None = None
        self._orphans: OrphanCounter | None = None
        self._logged: set[str] = set()
        self._outages = Outages()
        self._has_its_shards = False
        self._topics: dict[Role, TopicOffsets] = {}
        self._feeds = {role: FeedProgress() for role in _FEEDS}
        self._other_shards = ShardProgress(settings.checkpoint_s)
        self._check_ins = CheckIns(name, settings, clock, store, executor)
        self._agreement = SettingsAgreement(settings.window_s)
        self._check_in_failed = False

    def answered(self, reasons: Array, latency_ms: Array) -> None:
        """Count a batch of decisions by their reasons and latencies."""
        self._counts.update(dict(zip(REASONS, np.bincount(reasons).tolist(), strict=False)))
        self._latencies += np.bincount(np.searchsorted(LATENCY_BOUNDS_MS, latency_ms), minlength=len(self._latencies))
        self._counts["latency_ms"] += int(np.maximum(latency_ms, 0).sum())
        self._counts["slow"] += int(np.count_nonzero(latency_ms > self._slow_ms))

    def dead_letter(self, headers: dict[str, str]) -> None:
        """Count a dead letter, and log it if it is its topic's first since the last summary."""
        self._counts.update(("dead_letters", f"dead_letters/{headers['topic']}"))
        if self._is_first(headers["topic"]):
            log.warning("dead_letter", **headers)

    def cannot_reply(self, requests: int, partitions: int) -> None:
        cause = f"The replies topic has {partitions} partitions." if partitions else "--replies is off."
        self.failing("reply_partition", cause)
        if self._is_first("no reply"):
            log.warning("reply_not_sent", requests=requests, cause=cause)

    def policy_failed(self, error: Exception) -> None:
        """Report an error in the user's own policy, and log its traceback if it is the first since the last summary."""
        self.failing("policy", f"{type(error).__name__}: {error}")
        if self._is_first("policy failed"):
            log.error("policy_failed", exc_info=error)

    def checkpointed(self) -> None:
        self._checkpointed_at = self._clock.elapsed_ms()
        self.working("database")

    def failing(self, part: str, cause: Exception | str) -> None:
        """Report that a part, one of `alarms.PARTS`, is not working. This raises its alarm; repeats are harmless."""
        now = self._clock.elapsed_ms()
        self._counts[f"{part}_failures"] += 1
        self._outages.begin(part, str(cause), now)
        self._alarms.apply(self._outages.verdicts(now), now)

    def working(self, part: str) -> None:
        """Report that a part works. This is cheap enough to call after every success."""
        if part in self._outages.failing:
            now = self._clock.elapsed_ms()
            self._outages.end(part, now)
            self._alarms.apply(self._outages.verdicts(now), now)

    def note_offsets(self, topics: dict[Role, TopicOffsets]) -> None:
        self._topics = topics

    @contextmanager
    def watching_the_loop(self) -> Iterator[None]:
        """Call `check_loop` every second from a thread of its own, because a loop that is stuck cannot."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(1):
                self.check_loop()

        self._stepped_at = self._clock.elapsed_ms()
        threading.Thread(target=watch, name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def check_loop(self) -> None:
        if trouble := self._stalled(_STUCK_MS):
            self._alarms.apply({"loop_stuck": (True, {"detail": trouble})}, self._clock.elapsed_ms())

    def step(self, session: SessionView | None, has_its_shards: bool) -> None:
        """Note that the loop has turned, and take a snapshot or log the summary if one is due."""
        self._stepped_at, self._has_its_shards = self._clock.elapsed_ms(), has_its_shards
        self._alarms.apply({**self._outages.verdicts(self._stepped_at), "loop_stuck": (False, {})}, self._stepped_at)
        if self._stepped_at - self._summarised.at_ms >= self._settings.summary_s * 1000:
            self.summarise(session)
        elif self._stepped_at - self._snapshot.at_ms >= _SNAPSHOT_MS:
            self._take_snapshot(session)

    def summarise(self, session: SessionView | None) -> None:
        """Review the alarms and log the summary line."""
        self._take_snapshot(session)
        self._alarms.review(self._snapshot)
        log.info(
            "summary",
            shards=sorted(session.epochs) if session else [],
            **summary_of(self._summarised, self._snapshot),
            leading_ads=self._totals.leading_ads.take() if self._totals else [],
            alarms=self._alarms.report(),
        )
        self._summarised = self._snapshot
        self._logged.clear()
        if self._orphans is not None:
            self._orphans.ask()

    def stopping(self, session: SessionView | None) -> None:
        self.summarise(session)
        self._check_ins.check_out()

    def collect(self) -> Iterable[Metric]:
        return prometheus_metrics(self._snapshot, self._alarms.raised, self._alarms.times_raised)

    def why_not_alive(self) -> str | None:
        return self._stalled(_DEAD_MS)

    def why_not_ready(self) -> str | None:
        if failing := sorted(part for part in self._outages.failing if PARTS[part].stops_serving):
            return f"unavailable: {', '.join(failing)}"
        return self._stalled(_STALLED_MS) if self._has_its_shards else "joining the group, or recovering shards"

    def _is_first(self, subject: str) -> bool:
        """Return whether this is the subject's first mention since the last summary."""
        is_first = subject not in self._logged
        self._logged.add(subject)
        return is_first

    def _stalled(self, most_ms: int) -> str | None:
        still_ms = self._clock.elapsed_ms() - self._stepped_at
        return f"the loop has not turned for {still_ms // 1000} s" if still_ms > most_ms else None

    def _take_snapshot(self, session: SessionView | None) -> None:
        now = self._clock.elapsed_ms()
        if session is None or self._totals is None or self._totals.session is not session:
            self._totals = _SessionTotals(session) if session else None
            if "database" not in self._outages.failing:
                self._checkpointed_at = now  # There was nothing to store until now.
        self._count_orphans(session, now)
        state = {} if self._totals is None else self._read_session(self._totals)
        age_s = (now - self._checkpointed_at) / 1000
        self._snapshot = MetricsSnapshot(
            now, self._counts.copy(), self._latencies.copy(), checkpoint_age_s=age_s, **state
        )
        self._alarms.apply(self._judge_feeds(session, now) | self._judge_other_workers(session, now), now)

    def _judge_feeds(self, session: SessionView | None, now: int) -> dict[str, Verdict]:
        feeds, verdicts = session.feeds if session else {}, {}
        for role, progress in self._feeds.items():
            offsets = feeds[role].next_offsets if role in feeds else {}
            topic = self._topics.get(role)
            # High watermarks include the messages that wait behind an open transaction.
            ends = (topic.high_watermarks or topic.ends) if topic else []
            verdicts[f"{role}_stalled"] = progress.judge(offsets, ends, now)
        return verdicts

    def _judge_other_workers(self, session: SessionView | None, now: int) -> dict[str, Verdict]:
        try:
            roster = self._check_ins.step(now)
        except StoreUnavailable as error:
            self._other_shards.forget()
            if session is None:  # With shards, the checkpoints report the outage. A standby has only this to go by.
                self._check_in_failed = True
                self._outages.begin("database", str(error), now)
            return {}
        if roster is None:
            return {}
        if self._check_in_failed:
            self._check_in_failed = False
            self.working("database")
        verdicts = {"settings_differ": self._agreement.judge(roster.workers, self._counts["late"], now)}
        if requests := self._topics.get("requests"):
            own = session.epochs if session else {}
            verdicts["shards_unserved"] = self._other_shards.judge(roster.requests_offsets, requests, own, now)
        return verdicts

    def _count_orphans(self, session: SessionView | None, now: int) -> None:
        if session is None or 0 not in session.epochs:
            self._orphans = None
        elif self._orphans is None:
            self._orphans = OrphanCounter(self._store, self._executor, self._settings.checkpoint_s)
            self._orphans.ask()
        else:
            self._counts.update(self._orphans.growth(now))

    def _read_session(self, totals: _SessionTotals) -> dict[str, Any]:
        """Add the session's new counts to the monitor's, and return its fields of the snapshot."""
        session, metrics = totals.session, totals.session.metrics
        counts = Counter(metrics.counts) + session.counts + Counter(renders=metrics.matched_events["render"])
        new, totals.counts = counts - totals.counts, counts
        self._counts.update({name: new[name] for name in ("renders", "clicks_read", "renders_read", "caps_full")})
        self._counts.update({result: new[name] for result, name in _CLICK_COUNTS.items()})
        if metrics.learning_paused != totals.learning_paused:
            totals.learning_paused = metrics.learning_paused
            log.warning("learning_paused" if totals.learning_paused else "learning_resumed")
        delays_s = metrics.click_delays_ms(DELAY_QUANTILES) / 1000
        return {
            "lag": {role: sum(feed.lag(session.topics[role].ends).values()) for role, feed in session.feeds.items()},
            "shards": len(session.epochs),
            "has_shard_0": 0 in session.epochs,
            "active_ads": metrics.active_ads,
            "open_impressions": metrics.open_impressions,
            "click_delays_s": dict(zip(DELAY_QUANTILES, delays_s.tolist(), strict=True)),
            "learning_paused": totals.learning_paused,
            "goals_at_risk": metrics.goals_at_risk(),
        }
