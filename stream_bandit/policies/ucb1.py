"""UCB1: show the ad whose rate plus sqrt(2 ln n / tries) is highest.

Reference: Auer, Cesa-Bianchi and Fischer, Finite-time Analysis of the Multiarmed Bandit Problem (2002).
"""

import numpy as np
from numpy.random import Generator
from pydantic import PositiveFloat

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.ranking import share_of_best


class Ucb1(Policy):
    name = "ucb1"

    c: PositiveFloat = 1.0  # scales the bonus

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        tries, clicks, exposure = evidence.counts()
        rate = clicks / np.maximum(exposure, 1)
        width = self.c * np.sqrt(2 * np.log(tries.sum() + horizon + 1))
        bound = rate + width / np.sqrt(np.maximum(tries, 1e-12))

        # One at a time, each try would lower the leader's bound until another ad led. Find the level that
        # the bounds sink to over the horizon, and give each ad the tries that take it there.
        mean, bonus = evidence.worth(rate), width * evidence.per_click
        low, high = mean.max(), mean.max() + bonus.max()
        for _ in range(30):
            level = (low + high) / 2
            needed = np.maximum((bonus / np.maximum(level - mean, 1e-12)) ** 2 - tries, 0)
            low, high = (level, high) if needed.sum() > horizon else (low, level)
        return {"bound": bound, "needed": needed, "priority": evidence.worth(bound)}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        needed = model["needed"][groups.ads] * groups.eligible
        total = needed.sum(axis=1, keepdims=True)
        leader = share_of_best(groups.worth(model["bound"][groups.ads]))
        return np.where(total > 0, needed / np.maximum(total, 1e-300), leader)
