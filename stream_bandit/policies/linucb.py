"""LinUCB: a ridge regression of clicks on the request's features for each ad, plus its standard error.

Features are one-hot, so the shared evidence already holds all of the regression's sums except how often two
features came together. The ridge pulls each ad toward the rate that its own features predict.
After Li, Chu, Langford and Schapire (2010).
"""

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, TRIES, Evidence, Feedback, Groups, Ledger
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.bounds import share_by_bounds
from stream_bandit.policies.rates import (
    add_up,
    columns_of,
    count_pairs,
    gram_matrices,
    highest,
    known_features,
    places,
    prior_rates,
    review_prior,
)

_MOST_ADS = 128  # with a regression of their own; the others have only an intercept


class LinUcb(Policy):
    name = "linucb"
    contextual = True
    shortlist = 128

    alpha: float = Field(1.0, gt=0, le=100)  # standard errors
    ridge: float = Field(8.0, ge=0.01, le=1e6)  # in clicks, so that one value suits any click rate
    features: int = Field(48, ge=1, le=128)  # how many of the commonest values enter the regression

    def learn(self, feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
        if feedback.column == TRIES and len(known := memory.get("features", np.empty(0))):
            count_pairs(ledger, feedback, known)

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        tries, clicks, exposure = evidence.counts()
        prior, _ = prior_rates(
            review_prior(evidence.ad_features, clicks, exposure), evidence.ad_features, clicks, exposure
        )
        noise, ads = prior.mean(), highest(tries, _MOST_ADS)
        ridge = self.ridge / noise
        features = memory["features"] = known_features(evidence, self.features)[0]
        sums = evidence.in_context(ads[:, None], features)
        gram = gram_matrices(evidence.ledger, evidence.ad_keys[ads], features, tries[ads], sums[..., TRIES])
        identity, exposed = np.eye(len(features) + 1), (exposure / np.maximum(tries, 1))[ads, None, None]
        surprise = np.column_stack([clicks[ads], sums[..., CLICKS]]) - prior[ads, None] * (exposed * gram)[:, 0]
        weights = np.linalg.solve(exposed * gram + ridge * identity, surprise[..., None])[..., 0]
        inverse = np.linalg.inv(gram + ridge * identity)

        rate, leverage = (clicks + ridge * prior) / (exposure + ridge), 1 / (tries + ridge)
        priority = evidence.worth(rate + self.alpha * np.sqrt(noise * leverage))
        rate[ads], leverage[ads] = prior[ads], 0
        return {
            "features": features,
            "columns": columns_of(ads, evidence.ads),
            "rate": rate,
            "leverage": leverage,
            "weights": _as_table(weights),
            "inverse": _as_table((inverse * (2 - identity)).reshape(len(ads), -1)),
            "noise": np.array(noise),
            "horizon": np.array(horizon),
            "priority": priority,
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        # Term 0 is the intercept.
        terms = np.pad(places(np.append(np.uint32(1), model["features"]), groups.features), ((0, 0), (1, 0)))
        first, second = (terms[:, side] for side in np.triu_indices(terms.shape[1]))
        pairs = np.where(np.minimum(first, second) < 0, -1, first * len(model["weights"]) + second)
        rate = add_up(model["rate"], model["weights"], model["columns"], terms, groups)
        leverage = add_up(model["leverage"], model["inverse"], model["columns"], np.ascontiguousarray(pairs), groups)
        leverage = np.maximum(leverage, 1e-12)
        bonus = self.alpha * np.sqrt(float(model["noise"]) * leverage)
        return share_by_bounds(np.maximum(rate, 0), bonus, 1 / (leverage * int(model["horizon"])), groups)


def _as_table(by_ad: Array) -> Array:
    return np.pad(by_ad.T, ((0, 0), (0, 1))).astype(np.float32, order="C")
