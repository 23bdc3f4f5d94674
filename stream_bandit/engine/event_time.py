"""Event time: how far requests have got, how far clicks are known, and so what may be forgotten."""

from typing import Final, NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.state import State

BEFORE_TIME = -(2**62)
AFTER_TIME = 2**62
PENDING_MS = 60_000  # How long a click or render waits for its request.
_LEAST_GRACE_MS = 120_000
# The clock follows the median of a few recent timestamps. One batch never supplies a majority of them.
_SAMPLES, _SAMPLES_PER_BATCH = 5, 2


class Watermarks(NamedTuple):
    """What a caller knows about the progress of its input."""

    events: int  # Every click and render up to this event time has been observed.
    confirmed: int = AFTER_TIME  # Event time is certain up to here. Nothing that was open then is forgotten.
    # Unmatched events with an earlier arrival stamp stop waiting. By default, those from before the window do.
    arrivals: int | None = None


def _kept_ms(window_ms: int) -> int:
    """An impression is kept for a grace period past its window, so that late clicks can be told from orphans."""
    return window_ms + max(_LEAST_GRACE_MS, window_ms // 4)


def _median(times: Array) -> int:
    middle, partitioned = (len(times) - 1) // 2, times.copy()
    partitioned.partition(middle)
    return int(partitioned.item(middle))


class EventTime:
    """Only this class moves event time. All times are epoch milliseconds."""

    scope: Final = "per_worker"

    def __init__(self, window_ms: int, follows_requests: bool) -> None:
        self.window_ms = window_ms
        self.now = BEFORE_TIME  # The time of recent requests. One wild timestamp does not move it.
        self.watermark = BEFORE_TIME  # Clicks are known up to here, so impressions age up to here.
        # A leap of time may be a wrong clock, or a batch whose clicks are still to come. Exposure can be taken back
        # but forgetting cannot, so whatever was open at this time is kept.
        self.confirmed = AFTER_TIME
        self.follows_requests = follows_requests  # Until `advance` is called, clicks are as current as requests.
        self._samples: list[int] = []
        # When the window is shortened, the impressions up to `_former_until` keep the window they were served under.
        self._former_window_ms, self._former_until = 0, BEFORE_TIME
        self._replays_former_window = False  # Whether the decisions now being replayed were served under it.

    @property
    def longest_window_ms(self) -> int:
        """The longest window of any impression that is still kept."""
        has_former = self.watermark <= self._former_until + _kept_ms(self._former_window_ms)
        return max(self.window_ms, self._former_window_ms * has_former)

    @property
    def grace_start(self) -> int:
        """Impressions before this time are past both their window and their grace period."""
        return self.watermark - _kept_ms(self.longest_window_ms)

    @property
    def horizon(self) -> int:
        """Impressions before this time are forgotten."""
        longest = self.longest_window_ms
        return min(self.watermark - _kept_ms(longest), self.confirmed - longest)

    @property
    def certain(self) -> int:
        """A time that a burst of wrong clocks does not move. Old spend and frequency caps are forgotten by it."""
        return min(self.now, self._reached_twice(), self.confirmed)

    def is_timely(self, shown: Array, happened: Array) -> Array:
        """Return which events fall inside their impression's window."""
        window: Array | int = self.window_ms
        if self._former_window_ms:
            window = np.where(shown <= self._former_until, self._former_window_ms, self.window_ms)
        timely: Array = happened - shown <= window
        return timely

    def arrival_stamps(self, times: Array) -> Array:
        """Return when events with these times arrived, for a caller that has no clock of its own to say so."""
        if self.now == BEFORE_TIME:
            return times.clip(max=_median(times) + self.window_ms)
        return times.clip(self.now, self.now + self.window_ms)

    def observe_requests(self, times: Array) -> None:
        if len(times) > _SAMPLES_PER_BATCH:
            median = _median(times)
            self._samples = (self._samples + [median] * _SAMPLES_PER_BATCH)[-_SAMPLES:]
        else:
            self._samples = (self._samples + times.tolist())[-_SAMPLES:]
            median = sorted(self._samples)[(len(self._samples) - 1) // 2]
        # Going back by more than a window means that the clock had been misled.
        goes_back = median < self.now - self.window_ms
        if median > self.now or goes_back:
            self.now = median
        if self.follows_requests:
            self.confirmed = self._reached_twice()
            if self.now > self.watermark or goes_back:
                self.watermark = self.now

    def observe_clicks(self, times: Array) -> None:
        """Credited clicks show that time has passed, even if no request has come since."""
        if self.follows_requests and len(times) and (median := _median(times)) <= self.now + self.window_ms:
            self.watermark = max(self.watermark, median)

    def observe_replayed(self, times: Array) -> None:
        if self._replays_former_window:
            self._former_until = max(self._former_until, int(times.max()))

    def advance(self, watermarks: Watermarks) -> None:
        self.follows_requests = self._replays_former_window = False
        self.watermark, self.confirmed = watermarks.events, watermarks.confirmed

    def handover(self, newest_impression: int) -> State:
        """Return what the next owner of this worker's impressions needs in order to keep them open."""
        windows = [(self.window_ms, newest_impression), (self._former_window_ms, self._former_until)]
        return {"watermark": self.watermark, "horizon": self.horizon, "windows": windows}

    def take_over(self, handover: State) -> None:
        """Go back far enough that another worker's impressions stay open until their clicks have been read."""
        for window_ms, until in handover["windows"]:
            if window_ms > self.window_ms:
                self._former_window_ms = max(self._former_window_ms, window_ms)
                self._former_until = max(self._former_until, until)
        self._replays_former_window |= handover["windows"][0][0] > self.window_ms
        self.watermark = min(self.watermark, handover["watermark"])
        self.confirmed = min(self.confirmed, handover["horizon"] + self.longest_window_ms)

    def save(self, changes_only: bool) -> State:
        times = {"now": self.now, "samples": self._samples, "watermark": self.watermark}
        return {**times, "follows_requests": self.follows_requests}

    def load(self, state: State) -> None:
        self.now, self._samples, self.watermark = state["now"], state["samples"], state["watermark"]
        self.follows_requests = state["follows_requests"]
        if self.follows_requests:
            self.confirmed = self._reached_twice()

    def _reached_twice(self) -> int:
        """Return a time that more than one batch of requests has reached."""
        return sorted(self._samples)[_SAMPLES // 2] if len(self._samples) == _SAMPLES else BEFORE_TIME
