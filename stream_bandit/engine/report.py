"""The figures users read, worked out the same way for the Python API and for `status`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.rules.terms import NANOS
from stream_bandit.evidence.ledger import SPEND

_Z = 1.959964
_CLAIMS = ("clicks", "duplicate_clicks", "late_clicks", "mismatched_clicks")
_COUNTS = ("requests", "retries", "stale", "no_eligible_ad", *_CLAIMS)


def totals(counts: Mapping[str, int], waiting: int = 0) -> dict[str, int]:
    """A click that was read, is not `waiting` for its request, and that no impression claimed is an orphan."""
    known = {name: counts.get(name, 0) for name in _COUNTS}
    orphans = counts.get("clicks_read", 0) - waiting - sum(known[name] for name in _CLAIMS)
    return {**known, "orphan_clicks": max(0, orphans)}


def rate_and_interval(clicks: Array, exposure: Array) -> tuple[Array, Array, Array]:
    """Clicks per unit of exposure, with Wilson's 95% interval: 0, from 0 to 1, where there is none yet."""
    clicks = np.maximum(clicks, 0)
    exposure = np.maximum(exposure, clicks)
    rate = clicks / np.maximum(exposure, 1e-300)
    centre = (clicks + _Z**2 / 2) / (exposure + _Z**2)
    reach = _Z * np.sqrt(clicks * (1 - rate) + _Z**2 / 4) / (exposure + _Z**2)
    return rate, (centre - reach).clip(0, rate), (centre + reach).clip(rate, 1)


def lift(counts: Mapping[str, int], impressions: int) -> dict[str, float] | None:
    """How many more clicks all traffic earns than the floor's, which is even rotation, with a 95% interval.

    Both have the same ages, so clicks still to come do not bias it. Given all the clicks, the floor's are binomial.
    """
    floor = {name: counts.get(name, 0) for name in ("floor_impressions", "floor_clicks")}
    if not floor["floor_clicks"]:
        return None
    shares = rate_and_interval(np.array(floor["floor_clicks"]), np.array(counts["clicks"]))
    value, high, low = (float(floor["floor_impressions"] / impressions / share - 1) for share in shares)
    return {"value": value, "low": low, "high": high, **floor}


def arms(ad_ids: Sequence[str], books: Array, learned_clicks: Array, exposure: Array) -> list[dict[str, Any]]:
    """A dict an ad. `books` has its impressions, clicks and spend; the rate is from what was learned."""
    impressions, clicks = books[:, :2].round().astype(np.int64).T
    spend = (books[:, SPEND] // NANOS).astype(np.int64)
    columns = (impressions, clicks, *rate_and_interval(learned_clicks, exposure), spend)
    names = ("ad_id", "impressions", "clicks", "rate", "low", "high", "spend_micros")
    return [dict(zip(names, row, strict=True)) for row in zip(ad_ids, *(c.tolist() for c in columns), strict=True)]
