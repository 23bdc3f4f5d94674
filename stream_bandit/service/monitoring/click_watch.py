"""Notices when clicks are evidently broken, and pauses learning so that it does not find every ad bad."""

from collections import deque

import numpy as np

from stream_bandit.engine.bandit import Bandit
from stream_bandit.engine.delay import LEVELS, STEPS
from stream_bandit.evidence import CLICKS, EXPOSURE
from stream_bandit.service.logs import log

# Chance alone misses this many clicks in a row once in 10^13 tries, and still rarely if the rate has just fallen.
_MISSING_CLICKS = 30
_LEAST_SILENCE_MS, _ENOUGH_SILENCE_MS = 5_000, 60_000
_RECENT_CLICKS = 200
_IMPRESSIONS_PER_FIRST_CLICK = 1000  # assumed while there has been no click at all
# An impression is mature at this level of the delay curve, by when this share of its clicks has come.
_LEVEL = -3
_SHARE_DUE = float((LEVELS - STEPS / 2)[_LEVEL])


class ClickWatch:
    """It counts the clicks that shown ads should have earned, not seconds, so a quiet spell is no outage."""

    def __init__(self, bandit: Bandit) -> None:
        self._bandit = bandit
        self._silence_ms = np.clip(bandit.join.window.ms, _LEAST_SILENCE_MS, _ENOUGH_SILENCE_MS)
        self._silent_since: int | None = None
        self._young: deque[tuple[int, int]] = deque()  # when, and how many impressions
        self._mature = 0  # of those shown since the last click
        self._recent_clicks = self._recent_shown = 0.0
        self._was_paused = False

    @property
    def is_paused(self) -> bool:
        return self._bandit.join.is_paused

    def step(self, shown: int, credited: int) -> None:
        """Take in the impressions and the credited clicks since the last call."""
        join = self._bandit.join
        now = join.clicks_through  # It stands still while the click topic is unread, which is lag and not silence.
        if self.is_paused or now < 0:
            self._silent_since = None
        else:
            self._count(shown, credited, now)
            if self._silent_since is not None and self._is_broken(now - self._silent_since):
                join.pause_learning(self._silent_since)
        if self.is_paused != self._was_paused:
            self._was_paused = self.is_paused
            log.warning("learning_paused" if self.is_paused else "learning_resumed")

    def _count(self, shown: int, credited: int, now: int) -> None:
        if shown:
            self._young.append((self._bandit.clock.now, shown))
        if credited or self._silent_since is None or now < self._silent_since:
            fading = _RECENT_CLICKS / (_RECENT_CLICKS + credited)
            self._recent_clicks = self._recent_clicks * fading + credited
            self._recent_shown = self._recent_shown * fading + self._mature
            self._silent_since, self._mature = now, 0
        mature_by = now - self._bandit.join.delays.ages[_LEVEL]
        while self._young and self._young[0][0] <= max(mature_by, self._silent_since):
            at, count = self._young.popleft()
            if at > self._silent_since:
                self._mature += count
            else:
                self._recent_shown += count

    def _is_broken(self, silence_ms: int) -> bool:
        if silence_ms < self._silence_ms:
            return False
        learned = self._bandit.ledger.ads.sums.sum(axis=0)
        before_silence = max(0.0, learned[EXPOSURE] - self._mature)
        rate = (learned[CLICKS] + 1) / (before_silence + _IMPRESSIONS_PER_FIRST_CLICK)
        if self._recent_clicks:
            rate = min(rate, self._recent_clicks / max(1.0, self._recent_shown))
        return bool(self._mature * _SHARE_DUE * rate >= _MISSING_CLICKS)
