"""Learns how long clicks take to arrive, and from that how much each impression counts so far."""

from typing import ClassVar, Final

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.join.events import OutcomeKind, Outcomes
from stream_bandit.engine.join.gaps import inside
from stream_bandit.engine.join.impressions import LEVELS, STEPS
from stream_bandit.engine.state import State
from stream_bandit.evidence import Evidence

_SKEW_SPREAD = 0.5  # The prior standard deviation of an ad's delay skew.
_SAMPLE = 4096
_MEMORY_WINDOWS = 4  # A click's weight in the sample falls by a factor of e over so many click windows.


@kernel
def _ranks(keys: Array, shown: Array, window_ms: int) -> Array:
    """Rank clicks for a weighted random sample. A rank ignores the delay, or the sample would favour quick clicks."""
    ranks = np.empty(len(keys), np.int64)
    for at in range(len(keys)):
        ranks[at] = shown[at] + int(-np.log(-np.log(unit_interval(mix(keys[at])))) * _MEMORY_WINDOWS * window_ms)
    return ranks


class DelayCurve:
    """The distribution of click delays, from a sample of credited clicks that leans toward recent impressions."""

    scope: Final = "per_worker"
    kinds: ClassVar[tuple[OutcomeKind, ...]] = (OutcomeKind.CLICKED,)
    takes_corrections: ClassVar[bool] = False

    def __init__(self, window_ms: int, catalog: Catalog) -> None:
        self._window_ms, self._catalog = window_ms, catalog
        self._sample: Arrays = {name: np.empty(0, np.int64) for name in ("shown", "delay", "rank", "ad_key")}
        self._skew: Arrays = {"ad_keys": np.empty(0, np.uint64), "values": np.zeros(1)}
        self._fresh: list[Arrays] = []
        self._fresh_clicks = 0
        self.ages = np.full(len(LEVELS), window_ms, np.int64)  # The age at which each level of exposure is reached.

    def apply(self, outcomes: Outcomes) -> None:
        assert outcomes.event_time is not None
        shown, ad_keys = outcomes.column("time"), self._catalog.index.keys[outcomes.column("ad")]
        # Clocks differ, so a click may seem to precede its request.
        delay = np.maximum(outcomes.event_time - shown, 0)
        rank = _ranks(outcomes.column("key"), shown, self._window_ms)
        self._fresh.append({"shown": shown, "delay": delay, "rank": rank, "ad_key": ad_keys.view(np.int64)})
        self._fresh_clicks += len(shown)

    def forget(self, spans: Array) -> None:
        """Drop the clicks on impressions shown in these spans. The next update learns from the rest."""
        clicks = concatenate([self._sample, *self._fresh])
        if (dropped := inside(spans, clicks["shown"])).any():
            self._sample, self._fresh = take(clicks, slice(0)), [take(clicks, ~dropped)]
            self._fresh_clicks = int(np.count_nonzero(~dropped))

    def update(self, watermark: int) -> None:
        """Estimate the curve again, if enough new clicks have come."""
        if self._fresh_clicks <= len(self._sample["shown"]) // 16:
            return
        sample = concatenate([self._sample, *self._fresh])
        self._sample = take(sample, np.argsort(sample["rank"], kind="stable")[-_SAMPLE:])
        self._fresh, self._fresh_clicks = [], 0
        clicks = len(self._sample["shown"])
        # After n clicks, the next one is slower than all of them 1 time in n + 1.
        self.ages = self.quantiles((LEVELS - STEPS / 2) * (clicks + 1) / clicks, watermark)
        self._skew = self._fit_skew(watermark)

    def _fit_skew(self, watermark: int) -> Arrays:
        """Return each ad's delay skew: h such that its clicks follow u + h·u·(1 − u), where all clicks follow u.

        With h = 0, a click lands evenly along the part of the curve that its impression has lived through.
        """
        sample = self._sample
        landed, lived = (
            np.interp(age, self.ages, LEVELS - STEPS / 2, right=1)
            for age in (sample["delay"], np.maximum(watermark - sample["shown"], sample["delay"]))
        )
        ad, first = group_equal(sample["ad_key"].view(np.uint64))
        earliness, information = np.bincount(ad, lived - 2 * landed), np.bincount(ad, lived**2 / 3)
        # The curve is coarse, so all ads may seem early together. Only their differences count.
        earliness -= information * earliness.sum() / information.sum()
        skew = (earliness / (information + 1 / _SKEW_SPREAD**2)).clip(-1, 1)
        return {"ad_keys": sample["ad_key"][first].view(np.uint64), "values": np.append(skew, 0)}

    def exposure_scale(self, evidence: Evidence) -> Array:
        """Return a factor that corrects each ad's exposure for clicks that come sooner or later than other ads' do."""
        tries, _, exposure = evidence.counts()
        skew = self._skew["values"][KeyIndex(self._skew["ad_keys"]).find(evidence.ad_keys)]
        # In steady traffic the sum of u·(1 − u) is about half of the exposure still pending.
        scale: Array = 1 + skew / 2 * ((tries - exposure) / np.maximum(exposure, 1)).clip(0, 1)
        return scale

    @property
    def is_known(self) -> bool:
        return bool(len(self._sample["shown"]))

    def maturity(self, watermark: int) -> float:
        """Return the share of the window that the oldest clicked impression has lived. Longer delays are unknown."""
        if not len(shown := self._sample["shown"]):
            return 1.0  # Exposure then waits out the whole window.
        return float(np.clip((watermark - shown.min()) / self._window_ms, 1e-3, 1))

    def quantiles(self, shares: Array, watermark: int) -> Array:
        """Return the delay in milliseconds within which each share of clicks arrives, or the window if unknown.

        A young impression has shown only its short delays. Lynden-Bell's estimator allows for that: each
        delay is compared only with clicks whose impressions were old enough to have shown it.
        """
        delays = np.sort(self._sample["delay"])
        ages = np.sort(np.maximum(watermark - self._sample["shown"], self._sample["delay"]))
        at_risk = np.arange(1, len(delays) + 1) - np.searchsorted(ages, delays)
        # A risk set of one would declare every shorter delay impossible.
        below = 1 - 1 / np.maximum(at_risk, np.sqrt(np.arange(1, len(delays) + 1)))
        curve = np.append(np.cumprod(below[:0:-1])[::-1], 1.0)[: len(delays)]
        # Steady traffic never needs more correction than this. Without a bound, one slow start, in which all
        # the oldest impressions were clicked late, would leave every younger impression with no exposure.
        curve = np.maximum(curve, np.linspace(0, 0.5, len(delays) + 1)[1:])
        found: Array = np.append(delays, self._window_ms)[np.searchsorted(curve, shares)]
        return np.minimum(found, self._window_ms)

    def save(self, changes_only: bool) -> State:
        fresh = np.array(self._fresh_clicks)
        return {
            **concatenate([self._sample, *self._fresh]),
            "fresh": fresh,
            "ages": self.ages,
            **nest(skew=self._skew),
        }

    def load(self, state: State) -> None:
        clicks = {name: state[name] for name in self._sample}
        self._fresh_clicks = int(state["fresh"])
        settled = len(clicks["shown"]) - self._fresh_clicks
        self._sample, self._fresh = take(clicks, slice(settled)), [take(clicks, slice(settled, None))]
        self._skew = section(state, "skew")
        self.ages = np.minimum(state["ages"], self._window_ms)
