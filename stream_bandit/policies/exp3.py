"""Exp3: exponential weights on importance-weighted gains, which assumes nothing about how clicks arise.

Gains are measured from the average ad's. That leaves the expected weights as they were, and lets an ad
that joins late start level with the field.
"""

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Evidence, Feedback, Groups, Ledger
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.ranking import softmax
from stream_bandit.policies.rates import smoothed_rates


class Exp3(Policy):
    name = "exp3"

    gamma: float = Field(0.05, gt=0, le=1)  # the share of decisions made at random
    eta: float = Field(1.0, gt=0, le=1e6)  # scales the learning rate

    def learn(self, feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
        # The shared evidence counts each impression once, so only the rest of its weight is kept here.
        extra = feedback.amount if feedback.column == TRIES else feedback.amount * (1 / feedback.propensity - 1)
        ledger.tally("exp3", 3).add(feedback.ad_key, feedback.column, extra)

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        tries, clicks, exposure = evidence.counts()
        extra, rate = evidence.ledger.tally("exp3", 3).get(evidence.ad_keys), smoothed_rates(clicks, exposure)
        # Tries made under another policy have no weights. They count as if spread evenly, at the ad's estimate.
        inherited = np.maximum(tries - extra[:, TRIES], 0)
        unweighted = (inherited.sum() - inherited) * (inherited > 0)
        weight = exposure + extra[:, EXPOSURE] + unweighted
        earned = (clicks + extra[:, CLICKS] + unweighted * rate) * evidence.per_click + weight * evidence.per_impression
        average = max(float(evidence.worth(rate) @ (tries + 1) / (tries + 1).sum()), 1e-100)
        gain = earned - average * weight
        # The usual sqrt(ln K / (K G)), where G, the total gain, is far below the number of decisions.
        pace = self.eta * np.sqrt(np.log(evidence.ads + 1) / (evidence.ads * (clicks.sum() + 1)))
        return {"priority": pace * gain}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        return (1 - self.gamma) * softmax(np.where(groups.eligible, model["priority"][groups.ads], -np.inf))
