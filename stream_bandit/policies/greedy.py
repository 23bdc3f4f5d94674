"""Always the ad with the highest estimate. Only the floor explores."""

from numpy.random import Generator

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.ranking import share_of_best
from stream_bandit.policies.rates import smoothed_rates


class Greedy(Policy):
    name = "greedy"
    shortlist = 1024

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        rate = smoothed_rates(*evidence.counts()[1:])
        return {"rate": rate, "priority": evidence.worth(rate)}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        return share_of_best(groups.worth(model["rate"][groups.ads]))
