"""Online bootstrap: several contextual models an ad, each of which sees every impression a Poisson(1) number of times.

A decision draws one model for each ad, and shows the ad whose model promises most. Models disagree where the
evidence is thin, and that is what explores. After Tang, Jiang, Li, Zeng and Li (SIGIR 2015).
"""

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, Evidence, Feedback, Groups, Ledger, cell_keys
from stream_bandit.policies.base import Model, Policy
from stream_bandit.policies.ranking import share_of_best
from stream_bandit.policies.rates import ANY_REQUEST, add_up, estimate_rates, places, record_overlap

_POISSON = np.cumsum(np.exp(-1) / np.cumprod([1, *range(1, 10)]))


class Bootstrap(Policy):
    """Only clicks are reweighted. Misses are so many that their weights would average out."""

    name = "bootstrap"
    contextual = True
    shortlist = 128

    models: int = Field(16, ge=1, le=256)

    def learn(self, feedback: Feedback, ledger: Ledger, memory: Arrays) -> None:
        record_overlap(feedback, ledger, memory)
        if feedback.column == CLICKS:
            seeds = mix((feedback.impression_key[:, None] + np.arange(self.models, dtype=np.uint64)).ravel())
            weights = np.searchsorted(_POISSON, unit_interval(seeds)).reshape(-1, self.models)
            sums = np.column_stack([feedback.amount, weights])
            tally = ledger.tally(f"bootstrap-{self.models}", 1 + self.models)
            rows = tally.rows(np.append(cell_keys(feedback.ad_key, ANY_REQUEST), feedback.cells()[0]))
            np.add.at(tally.sums, rows, np.vstack([sums, sums[feedback.features.row_of_value]]))

    def _resampled(self, ledger: Ledger, keys: Array, clicks: Array, prior_clicks: Array, rng: Generator) -> Array:
        """[models, *keys] the logarithm of each model's clicks over the real ones, pseudo-clicks included."""
        sums = np.moveaxis(ledger.tally(f"bootstrap-{self.models}", 1 + self.models).get(keys), -1, 0)
        # The pseudo-clicks, and any from before this policy, get fresh weights at every fit. With fixed ones,
        # all models of an ad that began unlucky would agree never to try it again.
        unweighted = prior_clicks + np.maximum(clicks - sums[0], 0)
        drawn = sums[1:] + rng.standard_gamma(unweighted, sums[1:].shape)
        ratio: Array = np.log(np.maximum(drawn, 1e-9) / (unweighted + sums[0]))
        return ratio

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        rates, ledger = estimate_rates(evidence, memory), evidence.ledger
        context, keys = rates.context, evidence.ad_keys
        of_ad = self._resampled(ledger, cell_keys(keys, ANY_REQUEST), rates.clicks, rates.prior_clicks, rng)
        features, pseudo = context.features[:, None], 1 / context.variance[:, None]
        clicks = evidence.in_context(context.ads, features)[..., CLICKS]
        of_cell = self._resampled(ledger, cell_keys(keys[context.ads], features), clicks, pseudo, rng)
        # A cell's clicks are also the ad's, and must not move the rate twice.
        of_cell -= clicks / (clicks + pseudo) * of_ad[:, None, context.ads]
        log_lifts = context.log_lifts + np.pad(of_cell, ((0, 0), (0, 0), (0, 1)))
        log_rates = np.log(rates.mean) + of_ad
        return {
            "features": context.features,
            "columns": context.columns,
            "log_rates": np.ascontiguousarray(log_rates),
            "log_lifts": log_lifts.astype(np.float32, order="C"),
            "priority": evidence.worth(np.exp(log_rates[0]) * context.highest_lift()),
        }

    def probabilities(self, model: Model, evidence: Evidence, groups: Groups) -> Array:
        # Ads' models are independent, so taking the nth of every ad is a fair draw of one for each.
        rows, wins = places(model["features"], groups.features), np.zeros(groups.ads.shape)
        for log_rate, log_lifts in zip(model["log_rates"], model["log_lifts"], strict=True):
            wins += share_of_best(groups.worth(np.exp(add_up(log_rate, log_lifts, model["columns"], rows, groups))))
        return wins / self.models
