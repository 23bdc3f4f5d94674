"""A snapshot of a worker's metrics, and the periodic summary line that compares two snapshots."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine import Metrics, Reason

REASONS = tuple(reason.name for reason in Reason)
SHOWN = (Reason.policy.name, Reason.floor.name)
CLICK_RESULTS = ("credited", "duplicate", "late", "mismatched", "invalid", "orphan")
DELAY_QUANTILES = (0.5, 0.9, 0.99)
LATENCY_BOUNDS_MS = np.array([1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 6e4, np.inf])
_LEADING_ADS = 3


@dataclass(frozen=True)
class MetricsSnapshot:
    """A worker's condition at one moment. Counts run from the worker's start, and never fall."""

    at_ms: int
    counts: Counter[str] = field(default_factory=Counter)  # By reason, by click result, and the monitor's own.
    latencies: Array = field(default_factory=lambda: np.zeros(len(LATENCY_BOUNDS_MS), np.int64))
    lag: dict[str, int] = field(default_factory=dict)
    shards: int = 0
    has_shard_0: bool = False
    active_ads: int = 0
    open_impressions: int = 0
    checkpoint_age_s: float = 0
    click_delays_s: dict[float, float] = field(default_factory=dict)
    learning_paused: bool = False
    goals_at_risk: list[dict[str, Any]] = field(default_factory=list)

    def total(self, *names: str) -> int:
        return sum(self.counts[name] for name in names)


def latency_within(share: float, latencies: Array) -> float | None:
    """Return the bucket bound, in ms, that this share of decisions stayed within. The highest bound means more."""
    if not latencies.any():
        return None
    bucket = np.searchsorted(latencies.cumsum(), share * latencies.sum())
    return float(LATENCY_BOUNDS_MS[min(bucket, len(LATENCY_BOUNDS_MS) - 2)])


def summary_of(last: MetricsSnapshot, now: MetricsSnapshot) -> dict[str, Any]:
    """Return the summary line's fields. Counts, rates and shares cover the period between the two snapshots."""
    counts, seconds = now.counts - last.counts, max(1, now.at_ms - last.at_ms) / 1000
    decisions, latencies = sum(counts[reason] for reason in REASONS), now.latencies - last.latencies
    return {
        "requests_per_s": round(decisions / seconds, 1),
        "clicks_per_s": round(counts["credited"] / seconds, 1),
        "decisions": {reason: counts[reason] for reason in REASONS},
        "no_ad_share": round(counts["no_eligible_ad"] / max(1, decisions), 4),
        "stale_share": round(counts["stale"] / max(1, decisions), 4),
        "latency_ms": {f"p{percent}": latency_within(percent / 100, latencies) for percent in (50, 95, 99)},
        "lag": now.lag,
        "clicks": {result: counts[result] for result in CLICK_RESULTS},
        "click_delay_s": {f"p{share * 100:.0f}": delay for share, delay in now.click_delays_s.items()},
        "dead_letters": counts["dead_letters"],
        "active_ads": now.active_ads,
        "open_impressions": now.open_impressions,
        "checkpoint_age_s": round(now.checkpoint_age_s, 1),
        "learning_paused": now.learning_paused,
    }


class LeadingAds:
    """Finds the ads that all workers have shown most since the last summary."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._before = metrics, metrics.impressions_by_ad()

    def take(self) -> list[dict[str, Any]]:
        (old_keys, before), (keys, impressions) = self._before, self._metrics.impressions_by_ad()
        self._before = keys, impressions
        recent = impressions - np.append(before, 0)[KeyIndex(old_keys).find(keys)]
        rows = np.flatnonzero(recent > 0)
        rows = rows[np.argsort(-recent[rows], kind="stable")[:_LEADING_ADS]]
        shares = (recent[rows] / recent.sum()).round(3).tolist()
        arms = zip(self._metrics.arms(keys[rows]), shares, strict=True)
        return [{"ad_id": arm["ad_id"], "share": share, "rate": round(arm["rate"], 5)} for arm, share in arms]
