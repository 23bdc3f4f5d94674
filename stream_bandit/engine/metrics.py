"""The figures that users and monitors read. Working them out changes nothing in the engine."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Final

import numpy as np

from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.catalog.ad import Ad
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.catalog.prices import NANOS
from stream_bandit.engine.event_time import EventTime, Watermarks
from stream_bandit.engine.join.events import EventKind
from stream_bandit.engine.join.join import Join
from stream_bandit.engine.outcomes.learning import Learner
from stream_bandit.engine.select.schedule import FitSchedule
from stream_bandit.engine.state import State
from stream_bandit.evidence import CLICKS, EXPOSURE, Ledger
from stream_bandit.evidence.ledger import IMPRESSIONS, OVERDELIVERY, SPEND

_Z = 1.959964
_MATCHED_CLICKS = ("clicks", "duplicate_clicks", "late_clicks", "mismatched_clicks", "invalid_clicks")
_COUNTS = ("requests", "retries", "stale", "no_eligible_ad", *_MATCHED_CLICKS)


def totals(counts: Mapping[str, int], waiting: int = 0) -> dict[str, int]:
    """Return the totals. An orphan is a click that was read, matched no impression, and is not `waiting` for one."""
    known = {name: counts.get(name, 0) for name in _COUNTS}
    orphans = counts.get("clicks_read", 0) - waiting - sum(known[name] for name in _MATCHED_CLICKS)
    return {**known, "orphan_clicks": max(0, orphans)}


def rate_and_interval(clicks: Array, exposure: Array) -> tuple[Array, Array, Array]:
    """Return clicks per unit of exposure, and Wilson's 95% interval. With no exposure these are 0, 0 and 1."""
    clicks = np.maximum(clicks, 0)
    exposure = np.maximum(exposure, clicks)
    rate = clicks / np.maximum(exposure, 1e-300)
    centre = (clicks + _Z**2 / 2) / (exposure + _Z**2)
    reach = _Z * np.sqrt(clicks * (1 - rate) + _Z**2 / 4) / (exposure + _Z**2)
    return rate, (centre - reach).clip(0, rate), (centre + reach).clip(rate, 1)


def lift(counts: Mapping[str, int], impressions: int) -> dict[str, float] | None:
    """Return the lift in click rate of all traffic over the floor's, which is even rotation, with a 95% interval.

    Both have the same ages, so clicks still to come do not bias it. Given all the clicks, the floor's are binomial.
    """
    floor = {name: counts.get(name, 0) for name in ("floor_impressions", "floor_clicks")}
    if not floor["floor_clicks"]:
        return None
    shares = rate_and_interval(np.array(floor["floor_clicks"]), np.array(counts["clicks"]))
    value, high, low = (float(floor["floor_impressions"] / impressions / share - 1) for share in shares)
    return {"value": value, "low": low, "high": high, **floor}


def arm_rows(ad_ids: Sequence[str], books: Array, learned_clicks: Array, exposure: Array) -> list[dict[str, Any]]:
    """Return a dict for each ad. `books` has its row of the ledger's books. The rate is from what was learned."""
    impressions, clicks = books[:, :2].round().astype(np.int64).T
    money = (books[:, [SPEND, OVERDELIVERY]] // NANOS).astype(np.int64).T
    columns = (impressions, clicks, *rate_and_interval(learned_clicks, exposure), *money)
    names = ("ad_id", "impressions", "clicks", "rate", "low", "high", "spend_micros", "overdelivery_micros")
    return [dict(zip(names, row, strict=True)) for row in zip(ad_ids, *(c.tolist() for c in columns), strict=True)]


class Counts:
    """Running counts by name, such as "requests" and "late_clicks"."""

    scope: Final = "summed"

    def __init__(self) -> None:
        self.values: Counter[str] = Counter()
        self._saved: Counter[str] = Counter()

    def save(self, changes_only: bool) -> State:
        if not changes_only:
            return dict(sorted(self.values.items()))
        changes, self._saved = self.values - self._saved, self.values.copy()
        return dict(changes)

    def load(self, state: State) -> None:
        self.values.update(state)


class Metrics:
    """A read-only view of an engine, which is always current."""

    def __init__(
        self,
        time: EventTime,
        catalog: Catalog,
        ledger: Ledger,
        join: Join,
        learner: Learner,
        schedule: FitSchedule,
        counts: Counter[str],
        goals_at_risk: Callable[[], list[dict[str, Any]]],
    ) -> None:
        self._time, self._catalog, self._ledger, self._join = time, catalog, ledger, join
        self._learner, self._schedule, self.goals_at_risk = learner, schedule, goals_at_risk
        self.ads: Mapping[str, Ad] = MappingProxyType(catalog.ads)
        self.counts: Mapping[str, int] = MappingProxyType(counts)  # A name that was never counted reads as 0.
        self.matched_events: Mapping[str, int] = MappingProxyType(join.matched)  # By kind, since this engine began.

    @property
    def now(self) -> int:
        """The event time of recent requests."""
        return self._time.now

    @property
    def watermarks(self) -> Watermarks:
        return Watermarks(self._time.watermark, self._time.confirmed)

    @property
    def follows_requests(self) -> bool:
        """Whether clicks are still taken to be as current as requests, because `advance` was never called."""
        return self._time.follows_requests

    @property
    def model_version(self) -> int:
        return self._schedule.version

    @property
    def learning_paused(self) -> bool:
        return self._join.gaps.in_outage

    @property
    def has_learned(self) -> bool:
        return bool(self._ledger.ads.sums.any() or self.open_impressions)

    @property
    def open_impressions(self) -> int:
        return len(self._join.impressions)

    @property
    def active_ads(self) -> int:
        return int(np.count_nonzero(self._catalog.is_active))

    def pending_events(self, kind: EventKind) -> tuple[int, int]:
        """Return how many events are waiting for their request, and how many rows of memory they take."""
        return self._join.pending[kind].waiting, self._join.pending[kind].size

    def pending_receipts(self, kind: EventKind) -> Array:
        return self._join.pending[kind].column("receipt")

    def click_delays_ms(self, shares: Sequence[float]) -> Array:
        return self._join.delays.quantiles(np.array(shares), self._time.watermark)

    def impressions_by_ad(self) -> tuple[Array, Array]:
        """Return ad keys, and all workers' impressions of each."""
        return self._ledger.books.keys.copy(), self._ledger.books.sums[:, IMPRESSIONS].copy()

    def arms(self, ad_keys: Array | None = None) -> list[dict[str, Any]]:
        """Return a dict for each of these ads, or by default for each ad in the catalog."""
        catalog = self._catalog
        keys = keys_of(list(catalog.ads)) if ad_keys is None else ad_keys
        indexes, learned = catalog.index.find(keys), self._ledger.ads.get(keys)
        # Looking must not change later decisions, so the exposure that is due is worked out on the side.
        aging = self._learner.learnable(self._join.aging_due())
        exposure = learned[:, EXPOSURE] + np.bincount(aging.column("ad"), aging.exposure, len(catalog.ids))[indexes]
        return arm_rows(catalog.ids[indexes].tolist(), self._ledger.books.get(keys), learned[:, CLICKS], exposure)
