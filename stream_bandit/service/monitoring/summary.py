"""The periodic summary line."""

from typing import Any

import numpy as np

from stream_bandit.columns.kernel import Array, resized
from stream_bandit.engine.bandit import Bandit
from stream_bandit.engine.report import rate_and_interval
from stream_bandit.evidence import CLICKS, EXPOSURE
from stream_bandit.evidence.ledger import IMPRESSIONS
from stream_bandit.service.monitoring.vitals import CLICK_OUTCOMES, REASONS, Vitals, latency_within

_LEADING_ADS = 3


def summary_of(last: Vitals, now: Vitals) -> dict[str, Any]:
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

    def __init__(self, bandit: Bandit) -> None:
        self._bandit = bandit
        self._before: Array = self._impressions()

    def take(self) -> list[dict[str, Any]]:
        ledger, catalog = self._bandit.ledger, self._bandit.catalog
        before, self._before = self._before, self._impressions()
        recent = self._before - resized(before, len(self._before))
        rows = np.flatnonzero(recent > 0)
        rows = rows[np.argsort(-recent[rows], kind="stable")[:_LEADING_ADS]]
        keys = ledger.books.keys[rows]
        learned = ledger.ads.get(keys)
        rates = rate_and_interval(learned[:, CLICKS], learned[:, EXPOSURE])[0].round(5)
        shares = (recent[rows] / recent.sum()).round(3)
        columns = (catalog.ids[catalog.index.find(keys)].tolist(), shares.tolist(), rates.tolist())
        return [{"ad_id": ad_id, "share": share, "rate": rate} for ad_id, share, rate in zip(*columns, strict=True)]

    def _impressions(self) -> Array:
        impressions: Array = self._bandit.ledger.books.sums[:, IMPRESSIONS].copy()
        return impressions
