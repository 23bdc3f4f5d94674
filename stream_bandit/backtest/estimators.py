"""Off-policy estimates of a measure, from sums that do not grow with the log. No weight is clipped."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stream_bandit.backtest.measures import Measure, Payoff
from stream_bandit.columns.kernel import Array

Z = NormalDist().inv_cdf(0.975)


class WeightedRows(NamedTuple):
    """One step of the log as a policy would have seen it. Each array has a value for each row."""

    weight: Array  # The policy's probability of the logged ad, divided by the logged propensity.
    clicks: Array
    robust: dict[Measure, Array]  # The doubly robust term.
    ad: Array  # The index of an ad that the policy drew, or -1 if it had none.


class Estimate(NamedTuple):
    """A value and its confidence interval."""

    value: float
    low: float
    high: float


def _margin(variance: float, slope: float, bend: float, z: float) -> float:
    """Return the distance d from an estimate to its interval's end, where d² = z² (variance + slope d − bend d²)."""
    square, linear = 1 + z * z * bend, z * z * slope
    return (linear + sqrt(linear * linear + 4 * square * z * z * max(variance, 0))) / (2 * square)


def score_interval(value: float, variance: float, next_click: float, seen_click: float, most: float) -> Estimate:
    """Return a 95% score interval: each end uses the variance that the estimate would have if that end were true.

    The sample variance alone is too small whenever the heavily weighted rows happened to get no click. So the upper
    end adds clicks that each move the estimate by `next_click`, and the lower end removes clicks that each moved it
    by `seen_click`. For a rate, whose `most` is 1, and equal weights, this is Wilson's interval.
    """
    tilt = 1 - 2 * min(max(value / most, 0), 1)
    low = value - _margin(variance, -tilt * seen_click, seen_click / most, Z)
    high = value + _margin(variance, tilt * next_click, next_click / most, Z)
    return Estimate(value, min(value, max(0.0, low)), max(value, min(float(most), high)))


class ReplayEstimator:
    """The replay estimator. It keeps each row with probability weight / largest weight, so kept rows count alike."""

    def __init__(self, rng: Generator) -> None:
        self._rng = rng
        self.largest = 0.0
        self._kept = np.zeros(2, np.int64)  # The kept rows without a click, and with one.

    def add(self, rows: WeightedRows) -> None:
        if (largest := float(rows.weight.max())) > self.largest:
            # Thinning the kept rows has the same effect as having known this weight from the start.
            self._kept, self.largest = self._rng.binomial(self._kept, self.largest / largest), largest
        kept = rows.clicks[self._rng.random(len(rows.weight)) * self.largest < rows.weight]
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

    def weighted_mean(self, term: int, other: int) -> float:
        """Return the mean of the `other` term, weighted by `term`."""
        return float(self.products[term, other] / self.of[term]) if self.of[term] else 0.0


class Moments:
    """One measure's sums for several policies on the same rows, so that they can be compared in pairs."""

    def __init__(self, measure: Measure, policies: int) -> None:
        self.measure, self.rows = measure, 0
        # Each policy has three terms: its weight, its weighted reward and its doubly robust term.
        self._terms = _Sums(3 * policies)
        # These are what a click on each row would add to a policy's weighted reward, and what real clicks added.
        self._possible_clicks, self._real_clicks = _Sums(policies), _Sums(policies)

    def add(self, weighted: Sequence[WeightedRows], payoff: Payoff) -> None:
        self.rows += len(payoff.per_click)
        self._terms.add(
            [
                term
                for rows in weighted
                for term in (rows.weight, rows.weight * payoff.at(rows.clicks), rows.robust[self.measure])
            ]
        )
        click_values = [rows.weight * payoff.per_click for rows in weighted]
        self._possible_clicks.add(click_values)
        self._real_clicks.add([value * rows.clicks for value, rows in zip(click_values, weighted, strict=True)])

    def _weights(self, policy: int) -> float:
        return float(self._terms.of[3 * policy])

    def ess(self, policy: int) -> float:
        """Return the effective sample size: the squared sum of the weights over the sum of their squares."""
        return self._weights(policy) / (self._terms.weighted_mean(3 * policy, 3 * policy) or 1)

    def _mean(self, term: int) -> tuple[float, float]:
        """Return a term's mean, and the variance of that mean."""
        mean = float(self._terms.of[term] / self.rows)
        return mean, max(0.0, float(self._terms.products[term, term] / self.rows - mean * mean) / self.rows)

    def mean_weight(self, policy: int) -> Estimate:
        """Return the mean weight. It is about 1, unless the policy chooses ads that the log could not have shown."""
        mean, variance = self._mean(3 * policy)
        return Estimate(mean, mean - 2 * Z * sqrt(variance), mean + 2 * Z * sqrt(variance))

    def _interval(self, policy: int, value: float, variance: float, divisor: float) -> Estimate:
        next_click = self._possible_clicks.weighted_mean(policy, policy)
        seen_click = self._real_clicks.weighted_mean(policy, policy) or next_click
        return score_interval(value, variance, next_click / divisor, seen_click / divisor, self.measure.most)

    def ips(self, policy: int) -> Estimate:
        """Return the inverse propensity estimate: the mean of weight times reward."""
        return self._interval(policy, *self._mean(3 * policy + 1), self.rows)

    def dr(self, policy: int) -> Estimate:
        """Return the doubly robust estimate: a model's prediction, corrected by the weighted residuals."""
        return self._interval(policy, *self._mean(3 * policy + 2), self.rows)

    def _ratio(self, policy: int) -> tuple[float, Array]:
        """Return the self-normalised estimate, and its gradient with respect to each term's sum."""
        weights, rewards = self._terms.of[3 * policy : 3 * policy + 2]
        gradient = np.zeros(len(self._terms.of))
        gradient[3 * policy : 3 * policy + 2] = -rewards / weights**2, 1 / weights
        return float(rewards / weights), gradient

    def snips(self, policy: int) -> Estimate:
        """Return the self-normalised estimate: the sum of weighted rewards over the sum of weights."""
        value, gradient = self._ratio(policy)
        return self._interval(policy, value, float(gradient @ self._terms.products @ gradient), self._weights(policy))

    def difference(self, policy: int, other: int, z: float = Z) -> Estimate:
        """Return one policy's self-normalised estimate less another's. They share rows, so shared noise cancels."""
        (value, gradient), (other_value, other_gradient) = self._ratio(policy), self._ratio(other)
        paired, most = gradient - other_gradient, float(self.measure.most)
        variance, value = float(paired @ self._terms.products @ paired), value - other_value
        low = value - _margin(variance, self._click_advantage(other, policy), 0, z)
        high = value + _margin(variance, self._click_advantage(policy, other), 0, z)
        return Estimate(value, max(-most, low), min(most, high))

    def _click_advantage(self, policy: int, other: int) -> float:
        """Return how much further one more click would move this policy's estimate than the other's."""
        own, shared = (self._possible_clicks.weighted_mean(policy, at) / self._weights(at) for at in (policy, other))
        return max(0.0, own - shared)
