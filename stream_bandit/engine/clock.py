"""Event time, told from the timestamps that pass through."""

import numpy as np

from stream_bandit.columns.kernel import Array

BEFORE_TIME = -(2**62)
AFTER_TIME = 2**62
_VOTERS = 5
_VOTES_A_BATCH = 2  # never a majority


class EventClock:
    """Follows the median of recent timestamps, so one wild timestamp cannot close every window."""

    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        self.recent: list[int] = []
        self.now = BEFORE_TIME

    @property
    def confirmed(self) -> int:
        """A time that more than one batch has reached."""
        return sorted(self.recent)[_VOTERS // 2] if len(self.recent) == _VOTERS else BEFORE_TIME

    def observe(self, times: Array) -> None:
        if not len(times):
            return
        if len(times) > _VOTES_A_BATCH:
            middle = (len(times) - 1) // 2
            median = int(np.partition(times, middle)[middle])
            self.recent = (self.recent + [median] * _VOTES_A_BATCH)[-_VOTERS:]
        else:
            self.recent = (self.recent + times.tolist())[-_VOTERS:]
            median = sorted(self.recent)[(len(self.recent) - 1) // 2]
        # Going back by more than a window means the clock had been misled.
        if median > self.now or median < self.now - self._window_ms:
            self.now = median
