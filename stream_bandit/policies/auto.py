"""The default: show the ad whose estimated rate, plus the value of learning more about it, is highest.

The estimate comes from the shared model of rates, less any evidence that a change has made stale. The value
of learning approximates a Gittins index: it grows with the doubt about an ad, and with how many decisions
are left to profit from the answer. So a large or short-lived catalog is explored only as far as it pays.
"""

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import EXPOSURE, TRIES, Evidence, Feedback, Groups, Ledger
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.bounds import share_by_bounds
from stream_bandit.policies.rates import (
    add_up,
    estimate_rates,
    forget_changed,
    places,
    rates_in_context,
    record_overlap,
)

# The decisions still to come are taken to be this many, plus this share of those so far.
_LEAST_FUTURE, _FUTURE_SHARE = 100_000, 0.6
_LOST_PER_CHANGE = 0.6  # how fast changes of rate shorten the first of those
_PENDING_WEIGHT = 2.5  # Above 1, since an answer that is on its way may make further tries needless.
# The index lies z standard deviations above the mean, where z² = _GROWTH · ln(1 + x / _ONSET), and x is the
# clicks still to be earned over the clicks that the estimate rests on.
_GROWTH, _ONSET = 1.3, 35.0
_SKEW = 0.7  # Rates have a long upper tail, so a relative bonus b is raised to b + _SKEW · b².


class Auto(Policy):
    name = "auto"
    contextual = True
    shortlist = 128

    explore: float = Field(1.0, gt=0, le=100)  # scales the value of learning

    def learn(self, feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
        record_overlap(feedback, ledger, memory)

    def _squared_bonus(self, doubt: Array, future_clicks: Array) -> Array:
        squared: Array = _GROWTH * self.explore**2 * doubt * np.log1p(doubt * future_clicks / _ONSET)
        return squared

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        ever = evidence.ledger.ads.sums
        rates = estimate_rates(evidence, memory)
        retired = max(0, len(ever) - int(np.count_nonzero(rates.tries)))
        rates, changes = forget_changed(rates, evidence.ad_keys, ever[:, EXPOSURE].sum(), memory)
        mean, context = rates.mean, rates.context

        # What is learned lasts for fewer decisions where ads retire or their rates change.
        earned_future = _FUTURE_SHARE * ever[:, TRIES].sum() / (1 + changes + retired / evidence.ads)
        future_clicks = (earned_future + _LEAST_FUTURE / (1 + _LOST_PER_CHANGE * changes) + horizon) * mean
        doubt = 1 / (rates.prior_clicks + rates.clicks + _PENDING_WEIGHT * rates.pending * mean)
        bonus = self._squared_bonus(doubt, future_clicks)
        by_column = np.append(future_clicks[context.ads], future_clicks.mean())
        context_bonus = self._squared_bonus(context.doubt, context.shares[:, None] * by_column)
        upside = np.sqrt(bonus + context_bonus.max(axis=0, initial=0)[context.columns])
        return {
            **context.model(mean),
            "bonus": bonus,
            "context_bonus": context_bonus.astype(np.float32, order="C"),
            "horizon": np.array(horizon),
            "priority": evidence.worth(mean * context.highest_lift() * (1 + upside + _SKEW * upside**2)),
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        rows = places(model["features"], groups.features)
        rate = rates_in_context(model, rows, groups)
        squared = add_up(model["bonus"], model["context_bonus"], model["columns"], rows, groups)
        doubt = rate * squared  # about 1 / the tries that the estimate rests on
        return share_by_bounds(rate, rate * np.sqrt(squared) + _SKEW * doubt, 1 / int(model["horizon"]) / doubt, groups)
