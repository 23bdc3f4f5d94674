"""Shares a run of decisions among ads that are ranked by an upper bound.

One decision at a time, each try would lower the leader's bound until another ad led. Giving the whole run
to the leader would be far from that. So find the level to which the bounds would sink during the run, and
give each ad the tries that take it there.
"""

from abc import abstractmethod

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model, Policy

ALMOST_UNTRIED = 1e-6  # stands for no tries, where a bonus would be infinite


@kernel
def _sink(
    rates: Array,
    bonuses: Array,
    runs: Array,
    ads: Array,
    count: Array,
    per_click: Array,
    per_impression: Array,
    lift: Array,
) -> Array:
    shares, width = np.zeros(ads.shape), ads.shape[1]
    mean, bonus, known = np.empty(width), np.empty(width), np.empty(width)
    entries = np.empty(width, np.int64)
    for group in range(len(ads)):
        level, rivals, scale = -np.inf, 0, 1 / lift[group]
        for entry in range(count[group]):
            ad = np.uint32(ads[group, entry])
            worth = rates[group, entry] * per_click[ad] + per_impression[ad] * scale
            # A sliver of bonus keeps the sums finite for an ad whose worth is certain.
            extra = bonuses[group, entry] * per_click[ad] + 1e-6 * worth + 1e-30
            if worth + extra > level:
                behind = min(np.float64(runs[group, entry]), 1e5)
                mean[rivals], bonus[rivals], known[rivals], entries[rivals] = worth, extra, behind, entry
                level = max(level, worth + extra * np.sqrt(behind / (behind + 1)))
                rivals += 1
        # No ad can take more than the whole run, so the level starts low. Newton's method raises it.
        total = 0.0
        for _ in range(50):
            total, slope, left = 0.0, 0.0, 0
            for at in range(rivals):
                if mean[at] + bonus[at] > level:
                    mean[left], bonus[left], known[left], entries[left] = mean[at], bonus[at], known[at], entries[at]
                    nearness = 1 / (level - mean[at])
                    after = known[at] * (bonus[at] * nearness) ** 2
                    total += after - known[at]
                    slope += 2 * after * nearness
                    left += 1
            rivals = left
            if total < 1.1:
                break
            level += (total - 1) / slope
        for at in range(rivals):
            shares[group, entries[at]] = known[at] * ((bonus[at] / (level - mean[at])) ** 2 - 1) / total
    return shares


def share_by_bounds(rates: Array, bonuses: Array, runs: Array, groups: Groups) -> Array:
    """All are [groups, width]. A bonus falls as 1 / sqrt(tries), and `runs` is those tries over the run's length."""
    rates, bonuses, runs = (np.asarray(part, np.float32) for part in (rates, bonuses, runs))
    return _sink(rates, bonuses, runs, groups.ads, groups.count, groups.per_click, groups.per_impression, groups.lift)


class UpperBound(Policy):
    """A policy that gives each ad one bound, whatever the request."""

    @abstractmethod
    def bounds(self, evidence: Evidence, horizon: int) -> tuple[Array, Array, Array]:
        """For each ad: its rate, its bonus, and the tries (above 0) that the bonus rests on."""

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        rate, bonus, tries = self.bounds(evidence, horizon)
        parts = np.array([rate, bonus, tries / horizon], np.float32)
        return {"parts": parts, "priority": evidence.worth(rate + bonus)}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        rate, bonus, runs = model["parts"].take(groups.ads, axis=1)
        return share_by_bounds(rate, bonus, runs, groups)
