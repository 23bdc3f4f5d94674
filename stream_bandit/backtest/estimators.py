"""Off-policy estimates of a click rate, from sums that do not grow with the log. No weight is clipped."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stream_bandit.backtest.candidate import Play
from stream_bandit.columns.kernel import Array

Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def _reach(variance: float, slope: float, bend: float, z: float) -> float:
    """The distance d at which d² = z² (variance + slope d − bend d²)."""
    square, linear = 1 + z * z * bend, z * z * slope
    return (linear + sqrt(linear * linear + 4 * square * z * z * max(variance, 0))) / (2 * square)


def rate_interval(value: float, variance: float, next_click: float, seen_click: float) -> Estimate:
    """A score interval: each end is judged by the variance that the estimate would have if that end were true.

    The sample variance alone is too small just when the heavy rows happened to get no click. So going up
    adds clicks that each move the estimate by `next_click`, and going down takes away clicks that each moved
    it by `seen_click`. With equal weights this is Wilson's interval.
    """
    tilt = 1 - 2 * min(max(value, 0), 1)
    low = value - _reach(variance, -tilt * seen_click, seen_click, Z)
    high = value + _reach(variance, tilt * next_click, next_click, Z)
    return Estimate(value, min(value, max(0.0, low)), max(value, min(1.0, high)))


class Replay:
    """Rejection sampling: keeps each row with probability weight / largest weight, so kept rows count alike."""

    def __init__(self, rng: Generator) -> None:
        self._rng = rng
        self.largest = 0.0
        self._kept = np.zeros(2, np.int64)  # misses and clicks

    def add(self, play: Play) -> None:
        if (largest := float(play.weight.max())) > self.largest:
            # Thinning what was kept gives what knowing this weight from the start would have given.
            self._kept, self.largest = self._rng.binomial(self._kept, self.largest / largest), largest
        rewards = play.reward[self._rng.random(len(play.weight)) * self.largest < play.weight]
        clicks = np.count_nonzero(rewards)
        self._kept += (len(rewards) - clicks, clicks)

    def estimate(self) -> Estimate | None:
        if not (rows := int(self._kept.sum())):
            return None
        rate = int(self._kept[1]) / rows
        return rate_interval(rate, rate * (1 - rate) / rows, 1 / rows, 1 / rows)


class Moments:
    """Sums for several policies on the same rows, with their cross products for paired comparisons."""

    def __init__(self, policies: int) -> None:
        self.rows = 0
        # Each policy has three terms: its weight, its weighted reward and its doubly robust term.
        self._sums = np.zeros(3 * policies)
        self._products = np.zeros((3 * policies, 3 * policies))

    def add(self, plays: Sequence[Play]) -> None:
        terms = np.array([term for play in plays for term in (play.weight, play.weight * play.reward, play.robust)])
        self.rows += terms.shape[1]
        self._sums += terms.sum(axis=1)
        self._products += np.einsum("ik,jk->ij", terms, terms)

    def ess(self, policy: int) -> float:
        squares = self._products[3 * policy, 3 * policy]
        return float(self._sums[3 * policy] ** 2 / squares) if squares else 0.0

    def _mean(self, term: int) -> tuple[float, float]:
        """A term's mean, and the variance of that mean."""
        mean = float(self._sums[term] / self.rows)
        return mean, max(0.0, float(self._products[term, term] / self.rows - mean * mean) / self.rows)

    def mean_weight(self, policy: int) -> Estimate:
        """About 1, unless the policy chooses ads that the log could not have shown."""
        mean, variance = self._mean(3 * policy)
        return Estimate(mean, mean - 2 * Z * sqrt(variance), mean + 2 * Z * sqrt(variance))

    def _interval(self, policy: int, value: float, variance: float, divisor: float) -> Estimate:
        weight, clicked = 3 * policy, 3 * policy + 1
        next_click = self._products[weight, weight] / self._sums[weight]
        seen_click = self._products[clicked, clicked] / self._sums[clicked] if self._sums[clicked] else next_click
        return rate_interval(value, variance, float(next_click / divisor), float(seen_click / divisor))

    def ips(self, policy: int) -> Estimate:
        return self._interval(policy, *self._mean(3 * policy + 1), self.rows)

    def dr(self, policy: int) -> Estimate:
        return self._interval(policy, *self._mean(3 * policy + 2), self.rows)

    def _ratio(self, policy: int) -> tuple[float, Array]:
        """The self-normalised estimate, and how much it moves with each term's sum."""
        weights, clicks = self._sums[3 * policy : 3 * policy + 2]
        gradient = np.zeros(len(self._sums))
        gradient[3 * policy : 3 * policy + 2] = -clicks / weights**2, 1 / weights
        return float(clicks / weights), gradient

    def snips(self, policy: int) -> Estimate:
        value, gradient = self._ratio(policy)
        return self._interval(policy, value, float(gradient @ self._products @ gradient), self._sums[3 * policy])

    def difference(self, policy: int, other: int, z: float = Z) -> Estimate:
        """Between two self-normalised estimates. What they share, being from the same rows, cancels."""
        (value, gradient), (other_value, other_gradient) = self._ratio(policy), self._ratio(other)
        paired = gradient - other_gradient
        variance, value = float(paired @ self._products @ paired), value - other_value
        low = value - _reach(variance, self._own_click(other, policy), 0, z)
        high = value + _reach(variance, self._own_click(policy, other), 0, z)
        return Estimate(value, max(-1.0, low), min(1.0, high))

    def _own_click(self, policy: int, other: int) -> float:
        """How far a further click moves one policy's estimate beyond the other's."""
        first, second = 3 * policy, 3 * other
        shared = self._products[first, second] / (self._sums[first] * self._sums[second])
        return max(0.0, 1 / self.ess(policy) - float(shared))
