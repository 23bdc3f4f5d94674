"""Notices when the click tracker is evidently broken, and pauses learning so that the ads are not blamed."""

from collections import deque
from dataclasses import asdict, dataclass
from typing import ClassVar, Final

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.event_time import BEFORE_TIME, EventTime
from stream_bandit.engine.join.events import OutcomeKind, Outcomes
from stream_bandit.engine.join.impressions import CLICKED, LEVELS, STEPS
from stream_bandit.engine.join.join import Join
from stream_bandit.engine.state import State
from stream_bandit.evidence import CLICKS, EXPOSURE, Ledger

# Chance alone misses this many clicks in a row once in 10^13 tries, and still rarely if the rate has just fallen.
_MISSING_CLICKS = 30
_LEAST_SILENCE_MS, _ENOUGH_SILENCE_MS = 5_000, 60_000
_CHECK_EVERY_MS = 1000
_RECENT_CLICKS = 200  # The recent click rate is an average over about this many clicks.
_IMPRESSIONS_PER_FIRST_CLICK = 1000  # This is assumed while there has been no click at all.
# An ad was rarely shown if it and all ads shown no more often had less than this share of an outage's impressions.
_RARE_SHARE = 0.05
# An impression is called mature at this level of the delay curve, by when _SHARE_DUE of its clicks have come.
_MATURE_LEVEL = -3
_SHARE_DUE = float((LEVELS - STEPS / 2)[_MATURE_LEVEL])


@dataclass
class _Counts:
    checked_at: int = BEFORE_TIME
    new_impressions: int = 0  # Since the last check.
    new_clicks: int = 0
    last_decided_at: int = BEFORE_TIME
    silent_since: int | None = None  # The watermark at the last credited click.
    mature: int = 0  # Impressions since then that have become mature.
    recent_clicks: float = 0
    recent_impressions: float = 0
    rate_when_paused: float = 1


class TrackerWatch:
    """It counts the clicks that the ads shown should have earned, not seconds, so a quiet spell is no outage."""

    scope: Final = "snapshot_only"
    kinds: ClassVar[tuple[OutcomeKind, ...]] = (OutcomeKind.DECIDED, OutcomeKind.CLICKED)
    takes_corrections: ClassVar[bool] = False

    def __init__(self, time: EventTime, join: Join, ledger: Ledger) -> None:
        self._time, self._join, self._ledger = time, join, ledger
        self._least_silence_ms = min(max(time.window_ms, _LEAST_SILENCE_MS), _ENOUGH_SILENCE_MS)
        self._counts = _Counts()
        self._young: deque[tuple[int, int]] = deque()  # The time and number of impressions that are not yet mature.

    def apply(self, outcomes: Outcomes) -> None:
        if outcomes.kind is OutcomeKind.DECIDED:
            self._counts.new_impressions += len(outcomes.rows)
            self._counts.last_decided_at = self._time.now
            return
        assert outcomes.event_time is not None
        self._counts.new_clicks += len(outcomes.rows)
        if len(outages := self._join.gaps.outages):
            first_click = int(outcomes.event_time.min())
            if self._join.gaps.in_outage:
                self._lower_rate_if_leaders_are_silent(int(outages[-1]), outcomes.column("ad"))
                self._end_outage(int(outages[-1]), first_click)
            elif outages[-2] < first_click < outages[-1]:
                self._shorten_outage(int(outages[-2]), int(outages[-1]))

    def check(self) -> None:
        """Pause learning if too many clicks are missing. Call this when the watermark may have moved."""
        # The watermark stands still while clicks are unread, so lag is never taken for silence.
        counts, now = self._counts, self._time.watermark
        if abs(now - counts.checked_at) < _CHECK_EVERY_MS:
            return
        counts.checked_at = now
        if self._join.gaps.in_outage or now < 0:
            counts.silent_since = None
        else:
            since = self._count_mature(now)
            if now - since >= self._least_silence_ms and _is_too_many(counts.mature, rate := self._click_rate()):
                counts.rate_when_paused = rate
                self._join.start_outage(since)
        counts.new_impressions = counts.new_clicks = 0

    def save(self, changes_only: bool) -> State:
        return {"counts": asdict(self._counts), "young": list(self._young)}

    def load(self, state: State) -> None:
        self._counts, self._young = _Counts(**state["counts"]), deque(map(tuple, state["young"]))

    def _count_mature(self, now: int) -> int:
        """Bring the counts up to this watermark, and return since when no click has been credited."""
        counts = self._counts
        if counts.new_impressions:
            while self._young and self._young[-1][0] > counts.last_decided_at:
                self._young.pop()  # Time has gone back, so these had a wrong clock and would never mature.
            self._young.append((counts.last_decided_at, counts.new_impressions))
        if counts.new_clicks or counts.silent_since is None or now < counts.silent_since:
            decay = _RECENT_CLICKS / (_RECENT_CLICKS + counts.new_clicks)
            counts.recent_clicks = counts.recent_clicks * decay + counts.new_clicks
            counts.recent_impressions = counts.recent_impressions * decay + counts.mature
            counts.silent_since, counts.mature = now, 0
        mature_until = max(now - self._mature_age_ms(), counts.silent_since)
        while self._young and self._young[0][0] <= mature_until:
            decided_at, impressions = self._young.popleft()
            if decided_at > counts.silent_since:
                counts.mature += impressions
            else:
                counts.recent_impressions += impressions
        return counts.silent_since

    def _click_rate(self) -> float:
        """Return the lower of the long-run and the recent click rate before the silence."""
        counts, learned = self._counts, self._ledger.lifetime_totals()[1]
        rate = (learned[CLICKS] + 1) / (max(0.0, learned[EXPOSURE] - counts.mature) + _IMPRESSIONS_PER_FIRST_CLICK)
        if counts.recent_clicks:
            rate = min(rate, counts.recent_clicks / max(1.0, counts.recent_impressions))
        return float(rate)

    def _lower_rate_if_leaders_are_silent(self, since: int, clicked_ads: Array) -> None:
        """If only rarely shown ads were clicked, lower the click rate that the next silence is judged by.

        The tracker probably works, and the leading ads have stopped earning. Another pause would hide that again.
        """
        impressions = self._join.impressions
        shown = np.bincount(impressions["ad"][impressions["time"] > since], minlength=clicked_ads.max() + 1)
        if shown[shown <= shown[clicked_ads].max()].sum() < _RARE_SHARE * shown.sum():
            self._counts.recent_clicks, self._counts.recent_impressions = 0, float(shown.sum())

    def _shorten_outage(self, since: int, until: int) -> None:
        """Move an outage's end back to its first clicked impression, once half the clicks due since then have come.

        A tracker's backlog may arrive in any order, but a few stray clicks must not undo a real outage.
        """
        impressions = self._join.impressions
        rows = np.flatnonzero((impressions["time"] > since) & (impressions["time"] <= until))
        times = impressions["time"][rows]
        if len(clicked := times[impressions.has(CLICKED, rows)]):
            first = int(clicked.min())
            if len(clicked) >= np.count_nonzero(times >= first) * self._counts.rate_when_paused / 2:
                self._end_outage(since, first - 1)

    def _end_outage(self, since: int, first_click: int) -> None:
        """End the outage at the time of the first click, or cancel it if that click shows that none was missed."""
        times = self._join.impressions["time"]
        unclicked = int(np.count_nonzero((times > since) & (times < first_click - self._mature_age_ms())))
        # Clicks that were only reported late, as in a tracker's backlog, start from about when the silence did.
        was_outage = since < self._time.horizon or _is_too_many(unclicked, self._counts.rate_when_paused)
        self._join.end_outage(first_click if was_outage else since)

    def _mature_age_ms(self) -> int:
        return int(self._join.delays.ages[_MATURE_LEVEL])


def _is_too_many(unclicked: int, rate: float) -> bool:
    return unclicked * _SHARE_DUE * rate >= _MISSING_CLICKS
