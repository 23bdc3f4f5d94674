"""Turns scores, posterior draws or upper confidence bounds into probabilities. The ad worth most wins."""

from abc import abstractmethod

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model, Policy

ALMOST_UNTRIED = 1e-6  # Stands in for 0 tries, at which a confidence bonus would be infinite.


def share_of_best(scores: Array) -> Array:
    """Split each row's probability evenly among its highest scores. Both arrays are [groups, width]."""
    best = scores == scores.max(axis=1, keepdims=True)
    shares: Array = best / best.sum(axis=1, keepdims=True)
    return shares


def softmax(scores: Array) -> Array:
    """Return probabilities in proportion to exp(score) within each row. Both arrays are [groups, width]."""
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    shares: Array = weights / weights.sum(axis=1, keepdims=True)
    return shares


@kernel
def _count_wins(
    draws: Array, rows: Array, ads: Array, count: Array, per_click: Array, per_impression: Array, lift: Array
) -> Array:
    rounds = draws.shape[1]
    shares = np.zeros(ads.shape)
    best, tied = np.empty(rounds, np.float32), np.empty(rounds, np.float32)
    worth = np.empty((ads.shape[1], rounds), np.float32)
    for group in range(len(ads)):
        for draw in range(rounds):
            best[draw] = -np.inf
        for entry in range(count[group]):
            ad = ads[group, entry]
            row, scale, offset = rows[ad], np.float32(per_click[ad]), np.float32(per_impression[ad] / lift[group])
            for draw in range(rounds):
                value = worth[entry, draw] = draws[row, draw] * scale + offset
                tied[draw] = np.float32(1) if value > best[draw] else tied[draw] + np.float32(value == best[draw])
                best[draw] = max(best[draw], value)
        for entry in range(count[group]):
            for draw in range(rounds):
                if worth[entry, draw] == best[draw]:
                    shares[group, entry] += 1.0 / (rounds * np.float64(tied[draw]))
    return shares


def share_of_wins(draws: Array, rows: Array, scales: Array, groups: Groups) -> Array:
    """Return the share of draws in which each entry is worth the most, [groups, width]. Ties split evenly.

    `draws` is a float32 matrix. An ad's drawn click rates are scales[ad] * draws[rows[ad]].
    """
    per_click = groups.per_click * scales
    return _count_wins(draws, rows, groups.ads, groups.count, per_click, groups.per_impression, groups.lift)


@kernel
def _equalise_bounds(
    rates: Array,
    bonuses: Array,
    relative_tries: Array,
    ads: Array,
    count: Array,
    per_click: Array,
    per_impression: Array,
    lift: Array,
) -> Array:
    """Solve for the level at which the ads' shares, tries * ((bonus / (level - mean))² - 1), sum to 1."""
    shares, width = np.zeros(ads.shape), ads.shape[1]
    # The first `contenders` items of these describe the ads whose bound is still above the level.
    mean, bonus, tries = np.empty(width), np.empty(width), np.empty(width)
    entries = np.empty(width, np.int64)
    for group in range(len(ads)):
        # No ad can take more than the whole horizon, so the level is at least any ad's bound after taking it all.
        level, contenders, scale = -np.inf, 0, 1 / lift[group]
        for entry in range(count[group]):
            ad = np.uint32(ads[group, entry])
            worth = rates[group, entry] * per_click[ad] + per_impression[ad] * scale
            # A tiny bonus keeps the sums finite for an ad whose worth is certain.
            extra = bonuses[group, entry] * per_click[ad] + 1e-6 * worth + 1e-30
            if worth + extra > level:
                tried = min(np.float64(relative_tries[group, entry]), 1e5)
                mean[contenders], bonus[contenders], tries[contenders], entries[contenders] = worth, extra, tried, entry
                level = max(level, worth + extra * np.sqrt(tried / (tried + 1)))
                contenders += 1
        # Newton's method raises the level until the shares sum to nearly 1.
        total = 0.0
        for _ in range(50):
            total, slope, kept = 0.0, 0.0, 0
            for at in range(contenders):
                if mean[at] + bonus[at] > level:
                    mean[kept], bonus[kept], tries[kept], entries[kept] = mean[at], bonus[at], tries[at], entries[at]
                    inverse_gap = 1 / (level - mean[at])
                    tries_after = tries[at] * (bonus[at] * inverse_gap) ** 2
                    total += tries_after - tries[at]
                    slope += 2 * tries_after * inverse_gap
                    kept += 1
            contenders = kept
            if total < 1.1:
                break
            level += (total - 1) / slope
        for at in range(contenders):
            shares[group, entries[at]] = tries[at] * ((bonus[at] / (level - mean[at])) ** 2 - 1) / total
    return shares


def share_by_bounds(rates: Array, bonuses: Array, relative_tries: Array, groups: Groups) -> Array:
    """Share the decisions until the next fit among ads that are ranked by an upper bound, rate + bonus.

    If decisions were made one at a time, each try would lower the leader's bound until another ad led. To match
    that, this finds the level to which the top bounds would fall, and gives each ad the tries that take it there.

    All arrays are [groups, width]. A bonus is in clicks per impression and falls as 1 / sqrt(tries).
    `relative_tries` is the tries that the bonus rests on, divided by the horizon.
    """
    rates, bonuses, tries = (np.asarray(part, np.float32) for part in (rates, bonuses, relative_tries))
    prices = groups.per_click, groups.per_impression
    return _equalise_bounds(rates, bonuses, tries, groups.ads, groups.count, *prices, groups.lift)


class UpperBound(Policy):
    """A policy that gives each ad one upper confidence bound, whatever the request."""

    shortlist = 1024

    @abstractmethod
    def bounds(self, evidence: Evidence, horizon: int) -> tuple[Array, Array, Array]:
        """Return the click rate, its bonus, and the tries (above 0) that the bonus rests on, each [ads]."""

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        rate, bonus, tries = self.bounds(evidence, horizon)
        parts = np.array([rate, bonus, tries / horizon], np.float32)
        return {"parts": parts, "priority": evidence.worth(rate + bonus)}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        rate, bonus, relative_tries = model["parts"].take(groups.ads, axis=1)
        return share_by_bounds(rate, bonus, relative_tries, groups)
