"""Boltzmann exploration: an ad's chance grows exponentially with its estimate."""

import numpy as np
from pydantic import Field

from stream_bandit.columns.kernel import Array
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model
from stream_bandit.policies.greedy import Greedy
from stream_bandit.policies.ranking import softmax


class Softmax(Greedy):
    name = "softmax"

    # The temperature is a share of the best estimate, so that one value suits any click rate.
    temperature: float = Field(0.1, ge=1e-6)

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        worth = groups.worth(model["rate"][groups.ads])
        return softmax(worth / np.maximum(worth.max(axis=1, keepdims=True), 1e-100) / self.temperature)
