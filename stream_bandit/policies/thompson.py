"""Thompson sampling: show each ad with the probability that it is the best.

Reference: Chapelle and Li, An Empirical Evaluation of Thompson Sampling (2011).
"""

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.lookup import table_columns, top_positions
from stream_bandit.policies.ranking import share_of_wins


class Thompson(Policy):
    name = "thompson"
    shortlist = 256

    alpha: PositiveFloat = 1.0
    beta: PositiveFloat = 1.0
    draws: int = Field(64, ge=1, le=4096)

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        # Misses are counted from exposure, not tries, because an ad shown a second ago has had no time to be clicked.
        _, clicks, exposure = evidence.counts()
        hits, misses = self.alpha + clicks, self.beta + exposure - clicks
        # In a large catalog every ad gets one draw, and only the best of those get the full number of draws.
        single_draw = rng.beta(hits, misses)
        priority = evidence.worth(single_draw)
        finalists = top_positions(priority, self.shortlist)
        draws = np.ones((len(finalists) + 1, self.draws), np.float32)
        draws[:-1] = rng.beta(hits[finalists, None], misses[finalists, None], draws[:-1].shape)
        # The other ads share the last row, which is all ones, and each scales it by its single draw.
        rows, scales = table_columns(finalists, evidence.ads), single_draw
        scales[finalists] = 1
        return {"draws": draws, "rows": rows, "scales": scales, "priority": priority}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        return share_of_wins(model["draws"], model["rows"], model["scales"], groups)
