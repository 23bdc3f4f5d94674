"""Exp3: exponential weights on importance-weighted gains, which assumes nothing about how clicks arise.

Gains are measured from the average ad's. That leaves the expected weights as they were, and lets an ad
that joins late start level with the others.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Evidence, Groups, Impressions
from stream_bandit.policies.base import Contribution, Model, Policy
from stream_bandit.policies.ranking import softmax
from stream_bandit.policies.rates import smoothed_rates

_WEIGHTS_TALLY = "exp3"  # by ad: the TRIES made under this policy, and the extra weight of their CLICKS and EXPOSURE


class Exp3(Policy):
    name = "exp3"
    shortlist = 1024

    gamma: float = Field(0.05, gt=0, le=1)  # the share of decisions made at random
    eta: float = Field(1.0, gt=0, le=1e6)  # scales the learning rate

    def statistics(self, column: int, impressions: Impressions, memory: Mapping[str, Array]) -> Iterable[Contribution]:
        # An impression's weight is 1 / propensity. The shared evidence counts it once, so only the rest is kept here.
        values = np.zeros((len(impressions.key), 3))
        values[:, column] = 1 if column == TRIES else 1 / impressions.propensity - 1
        yield Contribution(_WEIGHTS_TALLY, impressions.ad_key, values, np.arange(len(values)))

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        tries, clicks, exposure = evidence.counts()
        extra = np.maximum(evidence.ledger.tally(_WEIGHTS_TALLY, 3).get(evidence.ad_keys), 0)
        rate = smoothed_rates(clicks, exposure)
        # Tries made under another policy have no weights. They count as if spread evenly, at the ad's estimate.
        inherited = np.maximum(tries - extra[:, TRIES], 0)
        unweighted = (inherited.sum() - inherited) * (inherited > 0)
        weight = exposure + extra[:, EXPOSURE] + unweighted
        earned = (clicks + extra[:, CLICKS] + unweighted * rate) * evidence.per_click + weight * evidence.per_impression
        average = max(float(evidence.worth(rate) @ (tries + 1) / (tries + 1).sum()), 1e-100)
        gain = earned - average * weight
        # This is the usual sqrt(ln K / (K G)) for K ads. The total gain G is the clicks, not the number of decisions.
        learning_rate = self.eta * np.sqrt(np.log(evidence.ads + 1) / (evidence.ads * (clicks.sum() + 1)))
        return {"priority": learning_rate * gain}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        return (1 - self.gamma) * softmax(np.where(groups.eligible, model["priority"][groups.ads], -np.inf))
