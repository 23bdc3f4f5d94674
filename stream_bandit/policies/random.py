"""Even rotation: the baseline that every other policy must beat."""

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model, Policy


class Random(Policy):
    name = "random"
    shortlist = 1024

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        return {"priority": np.zeros(evidence.ads)}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        # The engine spreads whatever a policy leaves evenly over all eligible ads.
        return np.zeros(groups.ads.shape)
