"""CNAME: explores as often as Syn-CNAME does, but always with the least-chosen ad. For small catalogs."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Evidence, Groups
from stream_bandit.policies.base import Model
from stream_bandit.policies.lookup import top_positions
from stream_bandit.policies.ranking import ALMOST_UNTRIED, share_by_bounds
from stream_bandit.policies.syn_cname import SynCname

_RELATIVE_TRIES = "runs"  # the stored key of each ad's tries over the exploring decisions until the next fit


class Cname(SynCname):
    name = "cname"

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        model = super().fit(evidence, memory, horizon, rng)
        tries = np.maximum(evidence.counts()[0], ALMOST_UNTRIED)
        # Half the shortlist goes to the least-chosen ads, so that exploring can reach them.
        model["priority"][top_positions(-tries, self.shortlist // 2)] = np.inf
        return {**model, _RELATIVE_TRIES: tries / max(1, horizon * float(model["explore"]))}

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        # The least-chosen ad is the one with the highest 1 / sqrt(tries), whatever it bids.
        unpriced = replace(groups, per_click=np.ones(evidence.ads), per_impression=np.zeros(evidence.ads))
        tries = model[_RELATIVE_TRIES][groups.ads]
        least_chosen = share_by_bounds(np.zeros(tries.shape), tries**-0.5, tries, unpriced)
        rows: Array = super().probabilities(model, evidence, groups) + model["explore"] * least_chosen
        return rows
