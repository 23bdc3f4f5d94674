"""Syn-CNAME: explore at random with probability w / (w + m²), m being the exposure of the ad that looks worst.

The more that ad has been tried, the less there is left to find. Exploring does not have to visit every ad, so ads
may outnumber requests. Only a prose description of the CNAME family is published: the formulas here and in the
other three CNAME policies are a reconstruction from it.
"""

import numpy as np
from numpy.random import Generator
from pydantic import PositiveFloat

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model
from stream_bandit.policies.greedy import Greedy
from stream_bandit.policies.rates import overall_rate, smoothed_rates

# By default, exploring has fallen to half when the worst ad's exposure would have earned an average ad this
# many clicks; or, in a large catalog, when about this many clicks have been spent on all ads.
_CLICKS_PER_AD, _CLICKS_IN_ALL = 5, 200


class SynCname(Greedy):
    name = "syn-cname"

    w: PositiveFloat | None = None  # scaled to the click rate and the catalog unless given

    def chance_to_explore(self, rate: Array, clicks: Array, exposure: Array) -> Array:
        """Return w / (w + m²) as an array of no dimensions. The arguments are [ads]."""
        w = self.w or (min(_CLICKS_PER_AD, _CLICKS_IN_ALL / len(rate)) / overall_rate(clicks, exposure)) ** 2
        return np.array(w / (w + exposure[rate.argmin()] ** 2))

    def clicks_and_exposure(self, evidence: Evidence, memory: Arrays) -> tuple[Array, Array]:
        """Return the clicks and exposure that the estimates rest on, each [ads]."""
        return evidence.counts()[1:]

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        clicks, exposure = self.clicks_and_exposure(evidence, memory)
        rate = smoothed_rates(clicks, exposure)
        return {
            "rate": rate,
            "explore": self.chance_to_explore(rate, clicks, exposure),
            "priority": evidence.worth(rate),
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        rows: Array = (1 - model["explore"]) * super().probabilities(model, evidence, groups)
        return rows
