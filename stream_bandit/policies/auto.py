"""The default: show the ad whose estimated rate, plus the value of learning more about it, is highest.

The estimate comes from the shared model of rates, less any evidence that a change has made stale. The value of
learning approximates a Gittins index: it grows with the variance of the estimate, and with how many decisions are
left to profit from what is learned. So a large or short-lived catalog is explored only as far as it pays.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import EXPOSURE, TRIES, Evidence, Groups, Impressions
from stream_bandit.policies.base import Contribution, Model, Policy
from stream_bandit.policies.lookup import find_positions, sum_terms
from stream_bandit.policies.ranking import share_by_bounds
from stream_bandit.policies.rates import estimate_rates, forget_changed, overlap_statistics, rates_in_context

# The decisions still to come are taken to be this many, plus this share of those made so far.
_BASE_FUTURE, _FUTURE_SHARE = 100_000, 0.6
_BASE_DISCOUNT_PER_CHANGE = 0.6  # _BASE_FUTURE is divided by 1 + this × the changes of an ad's rate so far.
_PENDING_WEIGHT = 2.5  # This is above 1 because clicks that are on their way may make further tries needless.
# The index lies z standard deviations above the mean, where z² = _INDEX_SCALE · ln(1 + x / _INDEX_ONSET), and x is
# the clicks still to be earned over the clicks that the estimate rests on.
_INDEX_SCALE, _INDEX_ONSET = 1.3, 35.0
_SKEW = 0.7  # Rates have a long upper tail, so a relative bonus b is raised to b + _SKEW · b².
# The stored keys of the squared relative bonus: each ad's own [ads], and what features add [features, columns].
_SQUARED_BONUS, _SQUARED_CONTEXT_BONUS = "bonus", "context_bonus"


class Auto(Policy):
    name = "auto"
    contextual = True
    shortlist = 128

    explore: float = Field(1.0, gt=0, le=100)  # scales the value of learning

    def statistics(self, column: int, impressions: Impressions, memory: Mapping[str, Array]) -> Iterable[Contribution]:
        return overlap_statistics(column, impressions, memory)

    def _squared_bonus(self, variance: Array, future_clicks: Array) -> Array:
        """Return the square of the bonus as a share of the rate, given the variance of the log rate."""
        squared: Array = _INDEX_SCALE * self.explore**2 * variance * np.log1p(variance * future_clicks / _INDEX_ONSET)
        return squared

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        ads_ever_tried, lifetime = evidence.ledger.lifetime_totals()
        rates = estimate_rates(evidence, memory)
        retired = max(0, ads_ever_tried - int(np.count_nonzero(rates.tries)))
        rates, changes = forget_changed(rates, evidence.ad_keys, lifetime[EXPOSURE], memory)
        mean, context = rates.mean, rates.context

        # What is learned stays useful for fewer decisions where ads retire or their rates change.
        future_from_past = _FUTURE_SHARE * lifetime[TRIES] / (1 + changes + retired / evidence.ads)
        future_clicks = (future_from_past + _BASE_FUTURE / (1 + _BASE_DISCOUNT_PER_CHANGE * changes) + horizon) * mean
        variance = 1 / (rates.prior_clicks + rates.clicks + _PENDING_WEIGHT * rates.pending * mean)
        squared_bonus = self._squared_bonus(variance, future_clicks)
        # What is learned about a feature pays only on the requests that have it.
        future_by_cell = context.shares[:, None] * np.append(future_clicks[context.ads], future_clicks.mean())
        squared_context_bonus = self._squared_bonus(context.added_variance, future_by_cell)
        top_bonus = np.sqrt(squared_bonus + squared_context_bonus.max(axis=0, initial=0)[context.columns])
        return {
            **context.model(mean),
            _SQUARED_BONUS: squared_bonus,
            _SQUARED_CONTEXT_BONUS: squared_context_bonus.astype(np.float32, order="C"),
            "horizon": np.array(horizon),
            "priority": evidence.worth(mean * context.highest_lift() * (1 + top_bonus + _SKEW * top_bonus**2)),
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        rows = find_positions(model["features"], groups.features)
        rate = rates_in_context(model, rows, groups)
        squared_bonus = sum_terms(model[_SQUARED_BONUS], model[_SQUARED_CONTEXT_BONUS], model["columns"], rows, groups)
        inverse_tries = rate * squared_bonus  # roughly 1 / the tries that the estimate rests on
        bonus = rate * np.sqrt(squared_bonus) + _SKEW * inverse_tries
        return share_by_bounds(rate, bonus, 1 / int(model["horizon"]) / inverse_tries, groups)
