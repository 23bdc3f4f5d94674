"""One reading of a worker's condition. The summary, the alarms and the metrics are all made from these."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Reason

REASONS = tuple(reason.name for reason in Reason)
SHOWN = (Reason.policy.name, Reason.floor.name)
CLICK_OUTCOMES = ("credited", "duplicate", "late", "mismatched", "orphan")
DELAY_QUANTILES = (0.5, 0.9, 0.99)
LATENCY_BOUNDS_MS = np.array([1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 6e4, np.inf])


@dataclass(frozen=True)
class MetricsSnapshot:
    """Counts run from the worker's start, and never fall."""

    at_ms: int
    counts: Counter[str] = field(default_factory=Counter)  # by reason, by click outcome, and the monitor's own
    latencies: Array = field(default_factory=lambda: np.zeros(len(LATENCY_BOUNDS_MS), np.int64))
    lag: dict[str, int] = field(default_factory=dict)
    shards: int = 0
    has_shard_0: bool = False
    active_ads: int = 0
    open_impressions: int = 0
    checkpoint_age_s: float = 0
    click_delays_s: dict[float, float] = field(default_factory=dict)
    learning_paused: bool = False

    def total(self, *names: str) -> int:
        return sum(self.counts[name] for name in names)


def latency_within(share: float, latencies: Array) -> float | None:
    """The bucket bound, in milliseconds, that this share of decisions stayed within. The last one means more."""
    if not latencies.any():
        return None
    bucket = np.searchsorted(latencies.cumsum(), share * latencies.sum())
    return float(LATENCY_BOUNDS_MS[min(bucket, len(LATENCY_BOUNDS_MS) - 2)])
