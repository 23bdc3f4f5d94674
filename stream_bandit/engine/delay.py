"""Learns how long clicks take to arrive, and from that how much each impression counts so far."""

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.engine import gaps
from stream_bandit.evidence import Evidence

# An impression's exposure rises through these levels as it ages, so it is visited a fixed number of times.
# They are binary fractions: sums of them are exact, and a settled impression counts exactly 1.
LEVELS = np.array([1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64]) / 64
STEPS = np.diff(LEVELS, prepend=0.0)

_HASTE_SPREAD = 0.5  # how far ads are expected to differ
_SAMPLE = 4096
_MEMORY_WINDOWS = 4


@kernel
def _ranks(keys: Array, shown: Array, window_ms: int) -> Array:
    """Rank ignores the delay, or the sample would favour quick clicks."""
    ranks = np.empty(len(keys), np.int64)
    for at in range(len(keys)):
        ranks[at] = shown[at] + int(-np.log(-np.log(unit_interval(mix(keys[at])))) * _MEMORY_WINDOWS * window_ms)
    return ranks


class DelayCurve:
    """Keeps a sample of rewarded clicks that leans toward recent impressions."""

    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        self._sample: Arrays = {name: np.empty(0, np.int64) for name in ("shown", "delay", "rank", "ad_key")}
        self._haste: Arrays = {"ad_keys": np.empty(0, np.uint64), "values": np.zeros(1)}
        self._fresh: list[Arrays] = []
        self._fresh_clicks = 0
        self.ages = np.full(len(LEVELS), window_ms, np.int64)  # at which each level is reached

    def add(self, keys: Array, ad_keys: Array, shown: Array, delay: Array) -> None:
        rank = _ranks(keys, shown, self._window_ms)
        self._fresh.append({"shown": shown, "delay": delay, "rank": rank, "ad_key": ad_keys.view(np.int64)})
        self._fresh_clicks += len(keys)

    def forget(self, spans: Array) -> None:
        """Drop the clicks on impressions shown in these spans. The next update learns from the rest."""
        clicks = concatenate([self._sample, *self._fresh])
        if (dropped := gaps.inside(spans, clicks["shown"])).any():
            self._sample, self._fresh = take(clicks, slice(0)), [take(clicks, ~dropped)]
            self._fresh_clicks = int(np.count_nonzero(~dropped))

    def update(self, clicks_through: int) -> None:
        if self._fresh_clicks <= len(self._sample["shown"]) // 16:
            return
        sample = concatenate([self._sample, *self._fresh])
        self._sample = take(sample, np.argsort(sample["rank"], kind="stable")[-_SAMPLE:])
        self._fresh, self._fresh_clicks = [], 0
        clicks = len(self._sample["shown"])
        # After n clicks, the next one is slower than all of them 1 time in n + 1.
        self.ages = self.quantiles((LEVELS - STEPS / 2) * (clicks + 1) / clicks, clicks_through)
        self._haste = self._fit_haste(clicks_through)

    def _fit_haste(self, clicks_through: int) -> Arrays:
        """For each ad, h such that its clicks follow u + h·u·(1 − u), where all clicks follow u.

        With h = 0, a click lands evenly along the part of the curve that its impression has lived through.
        """
        sample = self._sample
        landed, lived = (
            np.interp(age, self.ages, LEVELS - STEPS / 2, right=1)
            for age in (sample["delay"], np.maximum(clicks_through - sample["shown"], sample["delay"]))
        )
        ad, first = group_equal(sample["ad_key"].view(np.uint64))
        earliness, information = np.bincount(ad, lived - 2 * landed), np.bincount(ad, lived**2 / 3)
        # The curve is coarse, so all ads may seem early together. Only their differences count.
        earliness -= information * earliness.sum() / information.sum()
        haste = (earliness / (information + 1 / _HASTE_SPREAD**2)).clip(-1, 1)
        return {"ad_keys": sample["ad_key"][first].view(np.uint64), "values": np.append(haste, 0)}

    def exposure_scale(self, evidence: Evidence) -> Array:
        """Corrects each ad's exposure for clicks that come sooner or later than other ads' do."""
        tries, _, exposure = evidence.counts()
        haste = self._haste["values"][KeyIndex(self._haste["ad_keys"]).find(evidence.ad_keys)]
        # In steady traffic the sum of u·(1 − u) is about half of the exposure still pending.
        scale: Array = 1 + haste / 2 * ((tries - exposure) / np.maximum(exposure, 1)).clip(0, 1)
        return scale

    def maturity(self, clicks_through: int) -> float:
        """How much of the window the oldest clicked impression has lived through. Longer delays are unknown."""
        if not len(shown := self._sample["shown"]):
            return 1.0  # Exposure then waits out the whole window.
        return float(np.clip((clicks_through - shown.min()) / self._window_ms, 1e-3, 1))

    def quantiles(self, shares: Array, clicks_through: int) -> Array:
        """The delay within which each share of clicks arrives; the window where nothing is known.

        A young impression has shown only its short delays. Lynden-Bell's estimator allows for that: each
        delay is compared only with clicks whose impressions were old enough to have shown it.
        """
        delays = np.sort(self._sample["delay"])
        ages = np.sort(np.maximum(clicks_through - self._sample["shown"], self._sample["delay"]))
        at_risk = np.arange(1, len(delays) + 1) - np.searchsorted(ages, delays)
        # A risk set of one would declare every shorter delay impossible.
        below = 1 - 1 / np.maximum(at_risk, np.sqrt(np.arange(1, len(delays) + 1)))
        curve = np.append(np.cumprod(below[:0:-1])[::-1], 1.0)[: len(delays)]
        # Steady traffic never needs more correction than this. Without a bound, one slow start, in which all
        # the oldest impressions were clicked late, would leave every younger impression with no exposure.
        curve = np.maximum(curve, np.linspace(0, 0.5, len(delays) + 1)[1:])
        found: Array = np.append(delays, self._window_ms)[np.searchsorted(curve, shares)]
        return np.minimum(found, self._window_ms)

    def state(self) -> Arrays:
        fresh = np.array(self._fresh_clicks)
        return {
            **concatenate([self._sample, *self._fresh]),
            "fresh": fresh,
            "ages": self.ages,
            **nest(haste=self._haste),
        }

    def load(self, state: Arrays) -> None:
        # The first format did not say which ad a click was for.
        state = {"ad_key": np.zeros_like(state["shown"]), **nest(haste=self._haste), **state}
        clicks = {name: state[name] for name in self._sample}
        self._fresh_clicks = int(state["fresh"])
        settled = len(clicks["shown"]) - self._fresh_clicks
        self._sample, self._fresh = take(clicks, slice(settled)), [take(clicks, slice(settled, None))]
        self._haste = section(state, "haste")
        self.ages = np.minimum(state["ages"], self._window_ms)
