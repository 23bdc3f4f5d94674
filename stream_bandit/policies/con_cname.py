"""Con-CNAME: explore less as the worst ad becomes certain; otherwise blend recent clicks with context."""

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.evidence import CLICKS, EXPOSURE, Evidence, Feedback, Groups, Ledger
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.ranking import share_of_best

_SHRINK_CLICKS = 10


class ConCname(Policy):
    name = "con-cname"
    contextual = True

    w: PositiveFloat | None = None
    alpha: float = Field(0.01, gt=0, le=1)
    beta: float = Field(0.1, ge=0, le=1)

    def learn(self, feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
        if feedback.column == CLICKS:
            clicked = np.concatenate([memory.get("clicked", feedback.ad_key[:0]), feedback.ad_key])
            memory["clicked"] = clicked[-int(20 / self.alpha) :]

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        _, clicks, exposure = evidence.counts()
        overall = (clicks.sum() + 1) / (exposure.sum() + 2)
        rate = (clicks + 1) / (exposure + 1 / overall)
        w = self.w or 200 / overall**2
        ads = KeyIndex(evidence.ad_keys).find(memory.get("clicked", evidence.ad_keys[:0]))
        weight = self.alpha * (1 - self.alpha) ** np.arange(len(ads))[::-1]
        return {
            "rate": rate,
            "chosen": np.bincount(ads + 1, weight, evidence.ads + 1)[1:],
            "explore": np.array(w / (w + exposure[rate.argmin()] ** 2)),
            "priority": evidence.worth(rate),
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        base = model["rate"][groups.ads]
        rate = base.copy()
        for feature in groups.features.T:
            sums = evidence.in_context(groups.ads, feature[:, None])
            rate *= (sums[..., CLICKS] + _SHRINK_CLICKS) / (sums[..., EXPOSURE] * base + _SHRINK_CLICKS)
        worth = np.maximum(groups.worth(rate), 0)
        prior = worth / np.maximum(worth.sum(axis=1, keepdims=True), 1e-300)
        chosen = np.minimum(model["chosen"][groups.ads], prior.max(axis=1, keepdims=True))
        score = np.where(groups.eligible, self.beta * chosen + (1 - self.beta) * prior, -np.inf)
        rows: Array = (1 - model["explore"]) * share_of_best(score)
        return rows
