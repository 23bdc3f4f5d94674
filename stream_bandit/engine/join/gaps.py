"""Spans of time whose impressions are counted and billed, but not learned from.

Spans are one sorted array of times: since, until, since, until... An odd length leaves the last span open.
"""

from dataclasses import dataclass, field

import numpy as np

from stream_bandit.columns.kernel import Array


def inside(spans: Array, times: Array) -> Array:
    """Return which times lie in a span. A span includes its end, and not its start."""
    within: Array = np.searchsorted(spans, times) % 2 == 1
    return within


@dataclass
class Gaps:
    outages: Array = field(default_factory=lambda: np.empty(0, np.int64))  # Clicks were evidently not arriving.
    rollbacks: Array = field(default_factory=lambda: np.empty(0, np.int64))  # A rollback unlearned these.

    def __bool__(self) -> bool:
        return bool(len(self.outages) or len(self.rollbacks))

    @property
    def in_outage(self) -> bool:
        return len(self.outages) % 2 == 1

    def contain(self, times: Array) -> Array:
        contained: Array = inside(self.outages, times) | inside(self.rollbacks, times)
        return contained

    def forget_outages(self, ended_before: int) -> None:
        if len(self.outages):
            self.outages = self.outages[np.searchsorted(self.outages, ended_before) // 2 * 2 :]
