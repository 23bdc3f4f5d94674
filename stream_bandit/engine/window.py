"""How long an impression can be clicked, and how long it is kept."""

from dataclasses import dataclass

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.clock import BEFORE_TIME

_LEAST_GRACE_MS = 120_000


def _kept_ms(window_ms: int) -> int:
    """The grace past the window tells late clicks from orphans."""
    return window_ms + max(_LEAST_GRACE_MS, window_ms // 4)


@dataclass
class Window:
    """When the setting is shortened, impressions that were already open keep the window they were served under."""

    ms: int
    former_ms: int = 0
    former_until: int = BEFORE_TIME

    def honour(self, former_ms: int, until: int) -> None:
        if former_ms > self.ms:
            self.former_ms, self.former_until = max(self.former_ms, former_ms), max(self.former_until, until)

    def covers(self, shown: Array, happened: Array) -> Array:
        window = np.where(shown <= self.former_until, self.former_ms, self.ms) if self.former_ms else self.ms
        covered: Array = happened - shown <= window
        return covered

    def longest_ms(self, clicks_through: int) -> int:
        """Of any impression that is still kept."""
        has_former = clicks_through <= self.former_until + _kept_ms(self.former_ms)
        return max(self.ms, self.former_ms * has_former)

    def horizon(self, clicks_through: int) -> int:
        return clicks_through - _kept_ms(self.longest_ms(clicks_through))
