"""Puts the prior and the context lifts together, and decides when their slow parts are reviewed."""

from dataclasses import dataclass

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Evidence, cell_keys
from stream_bandit.policies.rates.context import MOST_FEATURES, Cells, ContextLifts
from stream_bandit.policies.rates.lookup import highest, known_features, places
from stream_bandit.policies.rates.overlap import ANY_REQUEST, lift_from_others, remember_lifts
from stream_bandit.policies.rates.prior import prior_rates, review_prior

_MOST_SEEN = 512
_GROWTH = 0.2  # in tries or clicks, between reviews
_MOST_FITS = 64  # between reviews, so that new features are noticed however much is already known


@dataclass(frozen=True)
class Rates:
    """Each ad's own rate has a gamma posterior. Exposure is weighted by the lift of the contexts it came in."""

    tries: Array
    clicks: Array
    exposure: Array
    pending: Array  # exposure still to come from tries already made
    prior: Array
    prior_clicks: Array  # how many clicks the prior is worth
    context: ContextLifts

    @property
    def mean(self) -> Array:
        mean: Array = (self.prior_clicks + self.clicks) / (self.prior_clicks / self.prior + self.exposure)
        return mean


def _review_is_due(review: Arrays, totals: Array) -> bool:
    if "trait_doubts" not in review:  # There is none, or it was stored without them.
        return True
    return bool(review["fits"] >= _MOST_FITS or (abs(totals - review["totals"]) > _GROWTH * review["totals"]).any())


def _mean_lift(evidence: Evidence, ad_keys: Array, tries: Array) -> Array:
    return lift_from_others(evidence.ledger, cell_keys(ad_keys, ANY_REQUEST), tries)


def _with_retired(evidence: Evidence, memory: Arrays, clicks: Array, exposure: Array) -> tuple[Array, Array, Array]:
    """Features, clicks and exposure, with those of ads lately retired, which still say what to expect of new ones."""
    active = evidence.ad_features
    keys, features = memory.get("seen/ads", evidence.ad_keys[:0]), memory.get("seen/features", active[:0])
    width = max(active.shape[1], features.shape[1])
    active, features = (np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in (active, features))
    retired = ~np.isin(np.arange(len(keys)), places(keys, evidence.ad_keys))
    keys, features, notable = keys[retired], features[retired], highest(exposure, _MOST_SEEN // 2)
    memory["seen/ads"] = np.append(keys, evidence.ad_keys[notable])[-_MOST_SEEN:]
    memory["seen/features"] = np.vstack([features, active[notable]])[-_MOST_SEEN:]
    sums = np.maximum(evidence.ledger.ads.get(keys), 0)
    earlier = sums[:, EXPOSURE] * _mean_lift(evidence, keys, sums[:, TRIES])
    return np.vstack([active, features]), np.append(clicks, sums[:, CLICKS]), np.append(exposure, earlier)


def estimate_rates(evidence: Evidence, memory: Arrays) -> Rates:
    """A policy that calls this in `fit` calls `record_overlap` in `learn`."""
    tries, clicks, exposure = evidence.counts()
    lift = _mean_lift(evidence, evidence.ad_keys, tries)
    exposure, pending = exposure * lift, np.maximum(tries - exposure, 0) * lift

    review, totals = section(memory, "review"), np.array([tries.sum(), clicks.sum()])
    if due := _review_is_due(review, totals):
        review = review_prior(*_with_retired(evidence, memory, clicks, exposure))
        review["features"], review["shares"] = known_features(evidence, MOST_FEATURES)
        review.update(totals=totals, fits=np.array(0))
    prior, prior_clicks = prior_rates(review, evidence.ad_features, clicks, exposure)
    cells = Cells(evidence, review, tries, clicks, exposure, prior)
    if due:
        review.update(cells.review())
    context = cells.lifts()
    memory.update(nest(review={**review, "fits": np.array(review["fits"] + 1)}))
    remember_lifts(memory, evidence.ad_keys[context.ads], context.features, context.log_lifts)
    return Rates(tries, clicks, exposure, pending, prior, prior_clicks, context)
