"""Thompson sampling: show each ad with the probability that it is the best.

Reference: Chapelle and Li, An Empirical Evaluation of Thompson Sampling (2011).
"""

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.ranking import share_of_wins

_MOST_DRAWS_IN_ALL = 400_000


class Thompson(Policy):
    name = "thompson"

    alpha: PositiveFloat = 1.0
    beta: PositiveFloat = 1.0
    draws: int = Field(256, ge=1, le=65_536)

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        # Exposure, not tries: an ad shown a second ago has had no time to be clicked.
        _, clicks, exposure = evidence.counts()
        shape = (evidence.ads, min(self.draws, max(4, _MOST_DRAWS_IN_ALL // evidence.ads)))
        rates = rng.beta((self.alpha + clicks)[:, None], (self.beta + exposure - clicks)[:, None], shape)
        return {"rates": rates.astype(np.float32), "priority": evidence.worth(rates.max(axis=1))}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        return share_of_wins(model["rates"], groups)
