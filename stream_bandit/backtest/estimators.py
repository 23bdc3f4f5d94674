"""Off-policy estimates of a measure, from sums that do not grow with the log. No weight is clipped."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stream_bandit.backtest.measures import Measure, Worth
from stream_bandit.columns.kernel import Array

Z = NormalDist().inv_cdf(0.975)


class WeightedRows(NamedTuple):
    """A policy's part in one step, with a value for each row."""

    weight: Array  # its chance of the logged ad, over the logged propensity
    clicks: Array
    robust: dict[Measure, Array]  # the doubly robust term
    ad: Array  # the slot of an ad drawn from its block, or -1


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def _reach(variance: float, slope: float, bend: float, z: float) -> float:
    """The distance d at which d² = z² (variance + slope d − bend d²)."""
    square, linear = 1 + z * z * bend, z * z * slope
    return (linear + sqrt(linear * linear + 4 * square * z * z * max(variance, 0))) / (2 * square)


def score_interval(value: float, variance: float, next_click: float, seen_click: float, most: float) -> Estimate:
    """Each end is judged by the variance that the estimate would have if that end were true.

    The sample variance alone is too small just when the heavy rows happened to get no click. So going up
    adds clicks that each move the estimate by `next_click`, and going down takes away clicks that each moved
    it by `seen_click`. For a rate, whose `most` is 1, and equal weights, this is Wilson's interval.
    """
    tilt = 1 - 2 * min(max(value / most, 0), 1)
    low = value - _reach(variance, -tilt * seen_click, seen_click / most, Z)
    high = value + _reach(variance, tilt * next_click, next_click / most, Z)
    return Estimate(value, min(value, max(0.0, low)), max(value, min(float(most), high)))


class Replay:
    """Rejection sampling: keeps each row with probability weight / largest weight, so kept rows count alike."""

    def __init__(self, rng: Generator) -> None:
        self._rng = rng
        self.largest = 0.0
        self._kept = np.zeros(2, np.int64)  # misses and clicks

    def add(self, play: WeightedRows) -> None:
        if (largest := float(play.weight.max())) > self.largest:
            # Thinning what was kept gives what knowing this weight from the start would have given.
            self._kept, self.largest = self._rng.binomial(self._kept, self.largest / largest), largest
        kept = play.clicks[self._rng.random(len(play.weight)) * self.largest < play.weight]
        clicks = np.count_nonzero(kept)
        self._kept += (len(kept) - clicks, clicks)

    def estimate(self) -> Estimate | None:
        if not (rows := int(self._kept.sum())):
            return None
        rate = int(self._kept[1]) / rows
        return score_interval(rate, rate * (1 - rate) / rows, 1 / rows, 1 / rows, 1)


class _Sums:
    """The sums of several terms over the same rows, and of their cross products."""

    def __init__(self, terms: int) -> None:
        self.of = np.zeros(terms)
        self.products = np.zeros((terms, terms))

    def add(self, columns: list[Array]) -> None:
        terms = np.array(columns)
        self.of += terms.sum(axis=1)
        self.products += np.einsum("ik,jk->ij", terms, terms)

    def typical(self, term: int, other: int) -> float:
        """The mean of the other term, with each row counted as much as this one is large."""
        return float(self.products[term, other] / self.of[term]) if self.of[term] else 0.0


class Moments:
    """One measure's sums for several policies on the same rows, so that they can be compared in pairs."""

    def __init__(self, measure: Measure, policies: int) -> None:
        self.measure, self.rows = measure, 0
        # Each policy has three terms: its weight, its weighted reward and its doubly robust term.
        self._terms = _Sums(3 * policies)
        # What a click on each row would add to a policy's weighted reward, and what the real clicks did add.
        self._stakes, self._wins = _Sums(policies), _Sums(policies)

    def add(self, plays: Sequence[WeightedRows], worth: Worth) -> None:
        self.rows += len(worth.per_click)
        self._terms.add([t for p in plays for t in (p.weight, p.weight * worth.at(p.clicks), p.robust[self.measure])])
        stakes = [play.weight * worth.per_click for play in plays]
        self._stakes.add(stakes)
        self._wins.add([stake * play.clicks for stake, play in zip(stakes, plays, strict=True)])

    def _weights(self, policy: int) -> float:
        return float(self._terms.of[3 * policy])

    def ess(self, policy: int) -> float:
        return self._weights(policy) / (self._terms.typical(3 * policy, 3 * policy) or 1)

    def _mean(self, term: int) -> tuple[float, float]:
        """A term's mean, and the variance of that mean."""
        mean = float(self._terms.of[term] / self.rows)
        return mean, max(0.0, float(self._terms.products[term, term] / self.rows - mean * mean) / self.rows)

    def mean_weight(self, policy: int) -> Estimate:
        """About 1, unless the policy chooses ads that the log could not have shown."""
        mean, variance = self._mean(3 * policy)
        return Estimate(mean, mean - 2 * Z * sqrt(variance), mean + 2 * Z * sqrt(variance))

    def _interval(self, policy: int, value: float, variance: float, divisor: float) -> Estimate:
        next_click = self._stakes.typical(policy, policy)
        seen_click = self._wins.typical(policy, policy) or next_click
        return score_interval(value, variance, next_click / divisor, seen_click / divisor, self.measure.most)

    def ips(self, policy: int) -> Estimate:
        return self._interval(policy, *self._mean(3 * policy + 1), self.rows)

    def dr(self, policy: int) -> Estimate:
        return self._interval(policy, *self._mean(3 * policy + 2), self.rows)

    def _ratio(self, policy: int) -> tuple[float, Array]:
        """The self-normalised estimate, and how much it moves with each term's sum."""
        weights, rewards = self._terms.of[3 * policy : 3 * policy + 2]
        gradient = np.zeros(len(self._terms.of))
        gradient[3 * policy : 3 * policy + 2] = -rewards / weights**2, 1 / weights
        return float(rewards / weights), gradient

    def snips(self, policy: int) -> Estimate:
        value, gradient = self._ratio(policy)
        return self._interval(policy, value, float(gradient @ self._terms.products @ gradient), self._weights(policy))

    def difference(self, policy: int, other: int, z: float = Z) -> Estimate:
        """Between two self-normalised estimates. What they share, being from the same rows, cancels."""
        (value, gradient), (other_value, other_gradient) = self._ratio(policy), self._ratio(other)
        paired, most = gradient - other_gradient, float(self.measure.most)
        variance, value = float(paired @ self._terms.products @ paired), value - other_value
        low = value - _reach(variance, self._own_click(other, policy), 0, z)
        high = value + _reach(variance, self._own_click(policy, other), 0, z)
        return Estimate(value, max(-most, low), min(most, high))

    def _own_click(self, policy: int, other: int) -> float:
        """How far a further click moves one policy's estimate beyond the other's."""
        own, shared = (self._stakes.typical(policy, at) / self._weights(at) for at in (policy, other))
        return max(0.0, own - shared)
