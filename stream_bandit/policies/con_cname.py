"""Con-CNAME: explore as Syn-CNAME does; otherwise blend each ad's recent clicks with its rate in this context.

A reconstruction from a prose description. Each ad has a chosen-probability P, which a click moves toward the
clicked ad, P ← P + α(onehot − P), and which a miss leaves alone. The ad with the highest β·P + (1 − β)·prior
is shown, where the prior is its share of the eligible ads' worth in the request's context.

P feeds on itself: the ad shown most is clicked most. Left alone it would swamp the prior, and every context
would get the same ad. So it is capped at the highest prior, and can only settle close contests.
"""

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.evidence import CLICKS, Evidence, Feedback, Groups, Ledger
from stream_bandit.policies.base import Model
from stream_bandit.policies.rates import estimate_rates, places, rates_in_context, record_overlap
from stream_bandit.policies.syn_cname import SynCname


@kernel
def _best_blend(
    rates: Array,
    chosen: Array,
    beta: float,
    share: float,
    ads: Array,
    count: Array,
    per_click: Array,
    per_impression: Array,
) -> Array:
    shares, scores = np.zeros(ads.shape), np.empty(ads.shape[1])
    for group in range(len(ads)):
        total, top, best, ties = 0.0, 0.0, -1.0, 0
        for entry in range(count[group]):
            ad = np.uint32(ads[group, entry])
            worth = scores[entry] = rates[group, entry] * per_click[ad] + per_impression[ad]
            total, top = total + worth, max(top, worth)
        # Scores are multiplied through by the total, which ranks them the same.
        for entry in range(count[group]):
            score = beta * min(chosen[np.uint32(ads[group, entry])] * total, top) + (1 - beta) * scores[entry]
            scores[entry] = score
            if score >= best:
                best, ties = score, 1 if score > best else ties + 1
        for entry in range(count[group]):
            shares[group, entry] = share / ties if scores[entry] == best else 0.0
    return shares


class ConCname(SynCname):
    name = "con-cname"
    contextual = True
    shortlist = 128

    alpha: float = Field(0.01, ge=1e-4, le=1)
    beta: float = Field(0.05, ge=0, le=1)

    def learn(self, feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
        record_overlap(feedback, ledger, memory)
        if feedback.column == CLICKS:
            # P is a function of the latest clicks: older ones have decayed to nothing.
            clicked = np.concatenate([memory.get("clicked", feedback.ad_key[:0]), feedback.ad_key])
            memory["clicked"] = clicked[-int(20 / self.alpha) :]

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        rates = estimate_rates(evidence, memory)
        mean = rates.mean
        clicked = places(evidence.ad_keys, memory.get("clicked", evidence.ad_keys[:0]))
        weight = self.alpha * (1 - self.alpha) ** np.arange(len(clicked))[::-1]
        return {
            **rates.context.model(mean),
            "chosen": np.bincount(clicked + 1, weight, evidence.ads + 1)[1:].astype(float),
            "explore": self.chance_to_explore(mean, rates.clicks, rates.exposure),
            "priority": evidence.worth(mean * rates.context.highest_lift()),
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        rates = rates_in_context(model, places(model["features"], groups.features), groups)
        share, prices = 1 - float(model["explore"]), (groups.per_click, groups.per_impression)
        return _best_blend(rates, model["chosen"], self.beta, share, groups.ads, groups.count, *prices)
