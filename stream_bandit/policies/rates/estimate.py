"""Estimates click rates from the prior and the context lifts, and decides when to refit their hyperparameters."""

from dataclasses import dataclass

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Evidence, cell_keys
from stream_bandit.policies.lookup import commonest_features, find_positions, top_positions
from stream_bandit.policies.rates.context import ANY_REQUEST, MOST_FEATURES, CellCounts, ContextLifts, lift_from_others
from stream_bandit.policies.rates.prior import fit_prior, prior_rates

_HYPERPARAMETERS = "review"  # their stored section of `memory`
# Hyperparameters are refitted when tries or clicks have changed by this share. They are also refitted after this
# many fits, so that new features are noticed however much is already known.
_REFIT_CHANGE, _REFIT_AFTER_FITS = 0.2, 64
_MOST_REMEMBERED_ADS = 512  # whose features are kept, so that they still inform the prior after they retire


@dataclass(frozen=True)
class Rates:
    """The gamma posterior of each ad's own rate, and the lifts that contexts give it. The arrays are [ads]."""

    tries: Array
    clicks: Array
    exposure: Array  # weighted by the lift of the contexts in which the ad was shown
    pending: Array  # the exposure still to come from tries already made
    prior: Array  # the prior's mean rate
    prior_clicks: Array  # the prior's shape, which is its weight in clicks
    context: ContextLifts

    @property
    def mean(self) -> Array:
        """[ads] The posterior mean click rate."""
        mean: Array = (self.prior_clicks + self.clicks) / (self.prior_clicks / self.prior + self.exposure)
        return mean


def estimate_rates(evidence: Evidence, memory: Arrays) -> Rates:
    """Estimate every active ad's click rate and lifts, and keep in `memory` what the next estimate needs.

    A policy that calls this from `fit` must include `overlap_statistics` in its `statistics`.
    """
    tries, clicks, exposure = evidence.counts()
    lift = _mean_lift(evidence, evidence.ad_keys, tries)
    exposure, pending = exposure * lift, np.maximum(tries - exposure, 0) * lift

    hyperparameters, totals = section(memory, _HYPERPARAMETERS), np.array([tries.sum(), clicks.sum()])
    if refit := _needs_refit(hyperparameters, totals):
        hyperparameters = fit_prior(*_with_retired_ads(evidence, memory, clicks, exposure))
        hyperparameters["features"], hyperparameters["shares"] = commonest_features(evidence, MOST_FEATURES)
        hyperparameters.update(totals=totals, fits=np.array(0))
    prior, prior_clicks = prior_rates(hyperparameters, evidence.ad_features, clicks, exposure)
    cells = CellCounts(evidence, hyperparameters, tries, clicks, exposure, prior)
    if refit:
        hyperparameters.update(cells.fit_hyperparameters(hyperparameters["traits"]))
    context = cells.lifts(hyperparameters)

    hyperparameters["fits"] = np.array(hyperparameters["fits"] + 1)
    memory.update(nest(**{_HYPERPARAMETERS: hyperparameters}))
    context.remember(memory, evidence.ad_keys)
    return Rates(tries, clicks, exposure, pending, prior, prior_clicks, context)


def _needs_refit(hyperparameters: Arrays, totals: Array) -> bool:
    if not hyperparameters or hyperparameters["fits"] >= _REFIT_AFTER_FITS:
        return True
    return bool((abs(totals - hyperparameters["totals"]) > _REFIT_CHANGE * hyperparameters["totals"]).any())


def _mean_lift(evidence: Evidence, ad_keys: Array, tries: Array) -> Array:
    """Return the mean lift of the contexts in which each of these ads was shown."""
    return lift_from_others(evidence.ledger, cell_keys(ad_keys, ANY_REQUEST), tries)


def _with_retired_ads(evidence: Evidence, memory: Arrays, clicks: Array, exposure: Array) -> tuple[Array, Array, Array]:
    """Return the features, clicks and exposure of the active ads, followed by those of lately retired ads.

    Retired ads still show what to expect of new ads. The catalog forgets their features, so `memory` keeps them.
    """
    active = evidence.ad_features
    keys, features = memory.get("seen/ads", evidence.ad_keys[:0]), memory.get("seen/features", active[:0])
    width = max(active.shape[1], features.shape[1])
    active, features = (np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in (active, features))
    retired = ~np.isin(np.arange(len(keys)), find_positions(keys, evidence.ad_keys))
    keys, features = keys[retired], features[retired]
    most_exposed = top_positions(exposure, _MOST_REMEMBERED_ADS // 2)
    memory["seen/ads"] = np.append(keys, evidence.ad_keys[most_exposed])[-_MOST_REMEMBERED_ADS:]
    memory["seen/features"] = np.vstack([features, active[most_exposed]])[-_MOST_REMEMBERED_ADS:]
    sums = np.maximum(evidence.ledger.ads.get(keys), 0)
    retired_exposure = sums[:, EXPOSURE] * _mean_lift(evidence, keys, sums[:, TRIES])
    return np.vstack([active, features]), np.append(clicks, sums[:, CLICKS]), np.append(exposure, retired_exposure)
