"""Off-policy estimates of a measure, from sums that do not grow with the log. No weight is clipped."""

from collections.abc import Sequence
from math import inf, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stream_bandit.backtest.measures import Measure, Payoff
from stream_bandit.backtest.sums import CrossProducts, add_rows
from stream_bandit.columns.kernel import Array

Z = NormalDist().inv_cdf(0.975)
BASELINE = 0  # The baseline's number among the policies. The candidates follow it.
_WEIGHT, _REWARD, _ROBUST = _TERMS = range(3)  # Each policy's terms, in order.


class WeightedRows(NamedTuple):
    """One step of the log as a policy would have seen it. Each array has a value for each row."""

    # The policy's probability of the logged ad, divided by the logged propensity, times any sampling weight.
    weight: Array
    clicks: Array
    robust: dict[Measure, Array]  # The doubly robust term, times any sampling weight.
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


class Totals:
    """One measure's sums for several policies on the same rows, kept apart for each of some groups of rows.

    Users are hashed into `buckets`, each with sums of its own. Buckets are independent if users are, so they give
    a variance that is clustered by user, in memory that does not grow with the number of users.
    """

    def __init__(self, measure: Measure, policies: int, groups: int, buckets: int) -> None:
        self.measure, self.rows = measure, np.zeros(groups, np.int64)
        self.terms = CrossProducts(groups, len(_TERMS) * policies)
        # These are what a click on each row would add to a policy's weighted reward, and what real clicks added.
        self.possible_clicks, self.real_clicks = CrossProducts(groups, policies), CrossProducts(groups, policies)
        self.by_user = np.zeros((groups, buckets, len(_TERMS) * policies))

    def add(self, weighted: Sequence[WeightedRows], payoff: Payoff, group: Array | None, user: Array | None) -> None:
        """Add rows. `user` has a hash of each row's user, and with no `group` all rows belong to group 0."""
        count = len(payoff.per_click)
        self.rows += count if group is None else np.bincount(group, minlength=len(self.rows))
        terms = np.array(
            [
                term
                for rows in weighted
                for term in (rows.weight, rows.weight * payoff.at(rows.clicks), rows.robust[self.measure])
            ]
        )
        self.terms.add(terms, group)
        click_values = terms[_WEIGHT :: len(_TERMS)] * payoff.per_click
        self.possible_clicks.add(click_values, group)
        self.real_clicks.add(click_values * np.array([rows.clicks for rows in weighted]), group)
        if user is not None:
            buckets = self.by_user.shape[1]
            bucket = user % buckets + (0 if group is None else group * buckets)
            add_rows(self.by_user.reshape(-1, len(terms)), bucket, terms.T.copy(), np.arange(count), np.ones(count))


class _Ratio(NamedTuple):
    """The ratio of two terms' sums, and how the rows and the users move it."""

    value: float
    gradient: Array  # With respect to each term's sum.
    influence: Array  # How much it would fall without each bucket of users.

    def less(self, other: "_Ratio", scale: float) -> "_Ratio":
        return _Ratio(
            self.value - scale * other.value,
            self.gradient - scale * other.gradient,
            self.influence - scale * other.influence,
        )


def _students_t(z: float, freedom: float) -> float:
    """Return the quantile of Student's t that matches the normal quantile `z`, by the Cornish-Fisher expansion."""
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def _weighted_mean(table: CrossProducts, group: int, term: int, other: int) -> float:
    """Return the mean of the `other` term, weighted by `term`."""
    total = table.sums[group, term]
    return float(table.products[group, term, other] / total) if total else 0.0


class Estimator:
    """The estimates from one group's totals. Policies share rows, so they can be compared in pairs."""

    def __init__(self, totals: Totals, group: int = 0) -> None:
        self.measure, self.rows = totals.measure, int(totals.rows[group])
        self._totals, self._group = totals, group
        self._sums, self._products = totals.terms.sums[group], totals.terms.products[group]
        self._by_user = totals.by_user[group]

    def _weights(self, policy: int) -> float:
        return float(self._sums[len(_TERMS) * policy])

    def ess(self, policy: int) -> float:
        """Return the effective sample size: the squared sum of the weights over the sum of their squares."""
        term = len(_TERMS) * policy
        return self._weights(policy) / (_weighted_mean(self._totals.terms, self._group, term, term) or 1)

    def users(self, policy: int) -> float:
        """Return the effective number of users, in the same way. It is infinite if the log names no users."""
        weights = self._by_user[:, len(_TERMS) * policy]
        return float(1 / ((weights / weights.sum()) ** 2).sum()) if weights.any() else inf

    def _ratio(self, policy: int, term: int, divisor: int) -> _Ratio:
        """Return the sum of one of a policy's terms over the sum of the weights of the policy numbered `divisor`."""
        above, below = len(_TERMS) * policy + term, len(_TERMS) * divisor
        total = self._sums[below]
        value, gradient = float(self._sums[above] / total), np.zeros(len(self._sums))
        gradient[above] += 1 / total
        gradient[below] -= value / total
        # This is the jackknife. Unlike the plain residuals, it does not shrink those of the heaviest users.
        remaining = np.maximum(total - self._by_user[:, below], 1e-3 * total)
        return _Ratio(value, gradient, (self._by_user[:, above] - value * self._by_user[:, below]) / remaining)

    def _variance(self, ratio: _Ratio, policy: int, z: float = Z) -> float:
        """Return the variance between rows or between users, whichever is larger. Few users enlarge the second."""
        between_rows = float(ratio.gradient @ self._products @ ratio.gradient)
        allowance = (_students_t(z, max(1, self.users(policy) - 1)) / z) ** 2
        return max(between_rows, allowance * float((ratio.influence**2).sum()))

    def mean_weight(self, policy: int) -> Estimate:
        """Return the mean weight. It is about 1, unless the policy chooses ads that the log could not have shown."""
        mean = self._ratio(policy, _WEIGHT, BASELINE)
        margin = 2 * Z * sqrt(self._variance(mean, policy))
        return Estimate(mean.value, mean.value - margin, mean.value + margin)

    def _interval(self, policy: int, term: int, divisor: int) -> Estimate:
        ratio, total = self._ratio(policy, term, divisor), self._weights(divisor)
        next_click = _weighted_mean(self._totals.possible_clicks, self._group, policy, policy)
        seen_click = _weighted_mean(self._totals.real_clicks, self._group, policy, policy) or next_click
        variance = self._variance(ratio, policy)
        found = score_interval(ratio.value, variance, next_click / total, seen_click / total, self.measure.most)
        return Estimate(*(max(0.0, number) for number in found))  # The doubly robust mean alone can be negative.

    def ips(self, policy: int) -> Estimate:
        """Return the inverse propensity estimate: the mean of weight times reward."""
        return self._interval(policy, _REWARD, BASELINE)

    def dr(self, policy: int) -> Estimate:
        """Return the doubly robust estimate: a model's prediction, corrected by the weighted residuals."""
        return self._interval(policy, _ROBUST, BASELINE)

    def snips(self, policy: int) -> Estimate:
        """Return the self-normalised estimate: the sum of weighted rewards over the sum of weights."""
        return self._interval(policy, _REWARD, policy)

    def difference(self, policy: int, other: int, z: float = Z, scale: float = 1) -> Estimate:
        """Return one policy's self-normalised estimate less `scale` times another's. Their shared noise cancels."""
        gap = self._ratio(policy, _REWARD, policy).less(self._ratio(other, _REWARD, other), scale)
        least_variance, most = self._null_variance(policy, other) * min(1, scale), self.measure.most
        variance = max(self._variance(gap, policy, z), least_variance)
        low = gap.value - _margin(variance, self._click_advantage(other, policy), 0, z)
        high = gap.value + _margin(variance, self._click_advantage(policy, other), 0, z)
        return Estimate(gap.value, max(-most * scale, low), min(most, high))

    def lift(self, policy: int, z: float) -> Estimate:
        """Return a policy's gain as a share of what the baseline earned, which must be above 0.

        This is Fieller's interval, which allows for the baseline's own noise: each end is the lift at which that end
        of the paired difference is 0. So it excludes 0 exactly when the difference's interval does.
        """
        earned = self._ratio(BASELINE, _REWARD, BASELINE).value
        value, *first_ends = (gain / earned for gain in self.difference(policy, BASELINE, z))
        ends = []
        for side, first in enumerate(first_ends, 1):
            end = first
            for _ in range(5):
                end += self.difference(policy, BASELINE, z, max(0, 1 + end))[side] / earned
            # With a handful of clicks the search need not converge.
            ends.append(max(-1.0, end if end * first > 0 else first))
        return Estimate(value, min(value, ends[0]), max(value, ends[1]))

    def _null_variance(self, policy: int, other: int) -> float:
        """Return the variance of a difference if every row had the same chance of a click.

        The sample variance is far smaller when two policies differ on a few rows, and none of those was clicked.
        """
        possible, real = (
            table.products[self._group] for table in (self._totals.possible_clicks, self._totals.real_clicks)
        )
        rate = real[BASELINE, BASELINE] / (possible[BASELINE, BASELINE] or 1)
        gradient = np.zeros(len(possible))
        gradient[policy] += 1 / self._weights(policy)
        gradient[other] -= 1 / self._weights(other)
        return float(rate * (1 - rate) * (gradient @ possible @ gradient))

    def _click_advantage(self, policy: int, other: int) -> float:
        """Return how much further one more click would move this policy's estimate than the other's."""
        own, shared = (
            _weighted_mean(self._totals.possible_clicks, self._group, policy, at) / self._weights(at)
            for at in (policy, other)
        )
        return max(0.0, own - shared)
