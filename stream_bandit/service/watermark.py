"""Works out the watermark: the event time up to which all clicks and renders have been read.

It goes by offsets, so that a feed which lags is never mistaken for one with no clicks.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from stream_bandit.engine import BEFORE_TIME, PENDING_MS, Core, Watermarks
from stream_bandit.kafka.broker import TopicOffsets
from stream_bandit.kafka.feed import Feed
from stream_bandit.service.events import EventFeed
from stream_bandit.settings import Role
from stream_bandit.timing import Clock

_CURRENT_MS = 3_000
_MOST_SAMPLES = 4096
_CONFIRM_S = 20  # However event time leaps, an open impression is kept this long by the wall clock.


@dataclass(frozen=True)
class _Sample:
    """A topic's end offsets, with the elapsed time and the event time at which they were asked for."""

    asked_at: int
    event_time: int
    ends: list[int]


class _FeedTracker:
    """Tracks the last sample that a feed has passed. The feed has handled all that was produced before then."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.waiting: deque[_Sample] = deque()
        self.passed: _Sample | None = None

    def add(self, sample: _Sample) -> None:
        if len(self.waiting) == _MOST_SAMPLES:
            self.waiting = deque(list(self.waiting)[::2])
        self.waiting.append(sample)

    def is_current(self, now: int) -> bool:
        while self.waiting and self._feed.has_reached(self.waiting[0].ends):
            self.passed = self.waiting.popleft()
        return self.passed is not None and now - self.passed.asked_at <= _CURRENT_MS


class _ConfirmedTime:
    """Tracks how far event time can be trusted. Impressions are evicted by this time, which cannot be undone."""

    def __init__(self, start: int, window_ms: float, clock: Clock) -> None:
        self._window_ms, self._clock = window_ms, clock
        self._each_second = deque([start], _CONFIRM_S + 1)
        self._noted_at = self._period_began = clock.elapsed_ms()
        # The least that event time has been ahead of the wall clock, in the last whole window and in this one.
        self._leads = [start - clock.now_ms()] * 2
        self.time = start

    def note(self, event_time: int, now: int) -> None:
        if now - self._noted_at < 1000:
            return
        self._noted_at, wall_time = now, self._clock.now_ms()
        self._each_second.append(event_time)
        self._leads[1] = min(self._leads[1], event_time - wall_time)
        if now - self._period_began >= self._window_ms:
            self._period_began, self._leads = now, [self._leads[1], event_time - wall_time]
        # A backlog may race up to the present. A leap past it is a wrong clock, until it has lasted a window.
        self.time = min(*self._each_second, wall_time + max(0, min(self._leads)))


class Watermark:
    """Advances the engine's watermarks. It is replaced whenever the worker gains shards, as the feeds then go back."""

    def __init__(self, core: Core, requests: Feed, events: Sequence[EventFeed], clock: Clock) -> None:
        self._core, self._metrics, self._request_feed = core, core.metrics(), requests
        self._requests, self._events = _FeedTracker(requests), {feed: _FeedTracker(feed) for feed in events}
        self._latest_by_shard: dict[int, int] = {}
        self._served_at = clock.elapsed_ms()
        events_through, confirmed, _ = self._metrics.watermarks
        self._confirmed = _ConfirmedTime(min(events_through, confirmed), core.options().window_s * 1000, clock)

    def served(self, latest_by_shard: dict[int, int], now: int) -> None:
        """Note the time of each shard's latest answered request."""
        self._latest_by_shard.update(latest_by_shard)
        self._served_at = now

    def note_offsets(self, asked_at: int, topics: dict[Role, TopicOffsets], now: int) -> None:
        event_time = self._event_time(now) - (now - asked_at)
        self._requests.add(_Sample(asked_at, event_time, topics["requests"].ends))
        for feed, tracker in self._events.items():
            tracker.add(_Sample(asked_at, event_time, topics[feed.role].ends))

    def requests_are_current(self, now: int) -> bool:
        return self._requests.is_current(now)

    def advance(self, now: int, events_drained: bool) -> None:
        """Tell the engine how far its input has got.

        `events_drained` says that the last reads left no events behind.
        """
        event_time = self._event_time(now)
        for tracker in self._events.values():
            if not (tracker.is_current(now) and events_drained):
                proven = tracker.passed.event_time if tracker.passed else BEFORE_TIME
                event_time = max(self._metrics.watermarks.events, min(event_time, proven))
        # Without this, a jump caused by a wrong clock would never be undone while a feed lags.
        event_time = min(event_time, self._running_time(now))
        self._confirmed.note(event_time, now)
        # An event stops waiting once all requests from up to a minute after its arrival have been answered.
        passed = self._requests.passed
        arrivals = passed.asked_at - PENDING_MS if passed else BEFORE_TIME
        self._core.advance(Watermarks(event_time, self._confirmed.time, arrivals))

    def _running_time(self, now: int) -> int:
        return self._metrics.now + now - self._served_at

    def _event_time(self, now: int) -> int:
        """Return the requests' own time, which runs on while they are quiet and waits for a shard that is behind."""
        event_time = self._metrics.now
        if self._requests.is_current(now):
            return self._running_time(now)
        unchanged = self._metrics.watermarks.events
        if not self._requests.waiting:
            passed = self._requests.passed  # No newer offsets have arrived, so only these are known.
            return max(unchanged, event_time - (now - passed.asked_at)) if passed else unchanged
        lag = self._request_feed.lag(self._requests.waiting[0].ends)
        behind = (self._latest_by_shard.get(shard, unchanged) for shard, count in lag.items() if count)
        return max(unchanged, min(event_time, *behind))
