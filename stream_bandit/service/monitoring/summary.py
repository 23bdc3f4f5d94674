"""The periodic summary line."""

from typing import Any

import numpy as np

from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine import Metrics
from stream_bandit.service.monitoring.vitals import CLICK_OUTCOMES, REASONS, MetricsSnapshot, latency_within

_LEADING_ADS = 3


def summary_of(last: MetricsSnapshot, now: MetricsSnapshot) -> dict[str, Any]:
    """Counts, rates and shares are those of the period between the two readings."""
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
        "clicks": {outcome: counts[outcome] for outcome in CLICK_OUTCOMES},
        "click_delay_s": {f"p{share * 100:.0f}": delay for share, delay in now.click_delays_s.items()},
        "dead_letters": counts["dead_letters"],
        "active_ads": now.active_ads,
        "open_impressions": now.open_impressions,
        "checkpoint_age_s": round(now.checkpoint_age_s, 1),
        "learning_paused": now.learning_paused,
    }


class Leaders:
    """The ads that all workers have shown most since the last look."""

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
