"""Online bootstrap: several contextual models an ad, each of which sees every impression a Poisson(1) number of times.

A decision draws one model for each ad, and shows the ad whose model predicts the highest worth. The models disagree
where the evidence is thin, and that disagreement does the exploring. After Tang, Jiang, Li, Zeng and Li (SIGIR 2015).
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.random import Generator
from pydantic import Field

from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, Evidence, Groups, Impressions, Ledger, cell_keys
from stream_bandit.policies.base import Contribution, Model, Policy
from stream_bandit.policies.lookup import find_positions, sum_terms
from stream_bandit.policies.ranking import share_of_best
from stream_bandit.policies.rates import ANY_REQUEST, estimate_rates, overlap_statistics

_POISSON_CDF = np.cumsum(np.exp(-1) / np.cumprod([1, *range(1, 10)]))


class Bootstrap(Policy):
    """Only clicks are reweighted. Impressions without a click are so many that their weights would average out."""

    name = "bootstrap"
    contextual = True
    shortlist = 128

    models: int = Field(16, ge=1, le=256)

    @property
    def _tally(self) -> str:
        """The tally that holds, by cell, the number of clicks and then each model's sum of their weights."""
        return f"bootstrap-{self.models}"

    def statistics(self, column: int, impressions: Impressions, memory: Mapping[str, Array]) -> Iterable[Contribution]:
        yield from overlap_statistics(column, impressions, memory)
        if column == CLICKS:
            # The weights are hashed from the impression's key, so a click is taken back with the weights it came with.
            seeds = mix((impressions.key[:, None] + np.arange(self.models, dtype=np.uint64)).ravel())
            weights = np.searchsorted(_POISSON_CDF, unit_interval(seeds)).reshape(-1, self.models)
            values = np.column_stack([np.ones(len(weights)), weights])
            # A click counts for its ad as a whole, and for each of its cells.
            rows = np.append(np.arange(len(values)), impressions.features.row_of_value)
            features = np.append(ANY_REQUEST.repeat(len(values)), impressions.features.values)
            yield Contribution(self._tally, cell_keys(impressions.ad_key[rows], features), values[rows], rows)

    def _log_ratios(self, ledger: Ledger, keys: Array, clicks: Array, prior_clicks: Array, rng: Generator) -> Array:
        """Return the log of each model's clicks over the real clicks, [models, *keys.shape], counting the prior's."""
        sums = np.moveaxis(np.maximum(ledger.tally(self._tally, 1 + self.models).get(keys), 0), -1, 0)
        counted, weighted = sums[0], sums[1:]
        # The prior's pseudo-clicks, and clicks from before this policy, get fresh weights at every fit. With fixed
        # weights, all models of an ad that began unluckily would agree never to try it again.
        unweighted = prior_clicks + np.maximum(clicks - counted, 0)
        resampled = weighted + rng.standard_gamma(unweighted, weighted.shape)
        ratios: Array = np.log(np.maximum(resampled, 1e-9) / (unweighted + counted))
        return ratios

    def fit(self, evidence: Evidence, memory: Arrays, horizon: int, rng: Generator) -> Model:
        rates, ledger = estimate_rates(evidence, memory), evidence.ledger
        context, keys = rates.context, evidence.ad_keys
        of_ad = self._log_ratios(ledger, cell_keys(keys, ANY_REQUEST), rates.clicks, rates.prior_clicks, rng)
        features, prior_clicks = context.features[:, None], 1 / context.own_variance[:, None]
        clicks = evidence.in_context(context.ads, features)[..., CLICKS]
        of_cell = self._log_ratios(ledger, cell_keys(keys[context.ads], features), clicks, prior_clicks, rng)
        # A cell's clicks are also the ad's, and must not move the rate twice.
        of_cell -= clicks / (clicks + prior_clicks) * of_ad[:, None, context.ads]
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
        # Different ads' models are independent, so taking the nth model of every ad is a fair draw of one for each.
        rows, wins = find_positions(model["features"], groups.features), np.zeros(groups.ads.shape)
        for log_rate, log_lifts in zip(model["log_rates"], model["log_lifts"], strict=True):
            wins += share_of_best(groups.worth(np.exp(sum_terms(log_rate, log_lifts, model["columns"], rows, groups))))
        return wins / self.models
