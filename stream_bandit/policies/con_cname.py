"""Con-CNAME: explore as Syn-CNAME does; otherwise blend each ad's recent clicks with its rate in this context.

A reconstruction from a prose description. Each ad has a chosen-probability P, which a click moves toward the
clicked ad, P ← P + α(onehot − P), and which only clicks change. The ad with the highest β·P + (1 − β)·prior
is shown, where the prior is its share of the eligible ads' worth in the request's context.

P reinforces itself, since the ad shown most is clicked most. Unchecked, it would outweigh the prior, and every
context would get the same ad. So P is capped at the highest prior, and can only settle close contests.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.evidence import Evidence, Groups, Impressions
from stream_bandit.policies.base import Contribution, Model, recently_clicked_ads
from stream_bandit.policies.lookup import find_positions
from stream_bandit.policies.rates import estimate_rates, overlap_statistics, rates_in_context
from stream_bandit.policies.syn_cname import SynCname

_CHOSEN_PROBABILITY = "chosen"  # the stored key of P, [ads]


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
    """Split `share` of each group's probability among the entries with the highest blend, [groups, width]."""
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

    alpha: float = Field(0.01, ge=1e-4, le=1)  # how far one click moves P
    beta: float = Field(0.05, ge=0, le=1)  # the weight of P in the blend

    def statistics(self, column: int, impressions: Impressions, memory: Mapping[str, Array]) -> Iterable[Contribution]:
        return overlap_statistics(column, impressions, memory)

    @property
    def recent_clicks_kept(self) -> int:
        # All older clicks together have a weight in P below exp(-20).
        return int(20 / self.alpha)

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        rates = estimate_rates(evidence, memory)
        mean = rates.mean
        clicked = find_positions(evidence.ad_keys, recently_clicked_ads(memory))
        weight = self.alpha * (1 - self.alpha) ** np.arange(len(clicked))[::-1]
        return {
            **rates.context.model(mean),
            _CHOSEN_PROBABILITY: np.bincount(clicked + 1, weight, evidence.ads + 1)[1:].astype(float),
            "explore": self.chance_to_explore(mean, rates.clicks, rates.exposure),
            "priority": evidence.worth(mean * rates.context.highest_lift()),
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        rates = rates_in_context(model, find_positions(model["features"], groups.features), groups)
        share, prices = 1 - float(model["explore"]), (groups.per_click, groups.per_impression)
        return _best_blend(rates, model[_CHOSEN_PROBABILITY], self.beta, share, groups.ads, groups.count, *prices)
