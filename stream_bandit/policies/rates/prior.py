"""What to expect of an ad before its own clicks: fitted across the catalog, and helped by the ad's features."""

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.policies.rates.lookup import by_name, highest, places
from stream_bandit.policies.rates.shrinkage import (
    VARIANCES,
    feature_variance,
    log_evidence,
    overall_rate,
    posterior,
    say,
    shrunk_lift,
)

_MOST_ADS = 8192  # enough to fit a prior
_MOST_TRAITS = 128
# How far ads differ, as a share of their mean rate, and the belief in each value before any clicks.
_SPREADS = np.geomspace(0.08, 1.6, 12)
_LOG_BELIEF = -0.5 * (np.log(_SPREADS / 0.45) / 0.5) ** 2


def _level(clicks: Array, exposure: Array, variance: Array | float) -> Array:
    """The mean rate of ads, along the last axis. The pooled rate is higher, since good ads are shown more."""
    start = overall_rate(clicks, exposure)
    level = np.array([start])
    for _ in range(3):
        weight = say(level * exposure, variance)
        level = ((weight @ clicks + 1) / (weight @ exposure + 1 / start))[..., None]
    return level


def _variance(clicks: Array, exposure: Array) -> float:
    variances = _SPREADS[:, None] ** 2
    level = _level(clicks, exposure, variances)
    expected = level * exposure
    likelihood = (log_evidence(clicks, expected, variances) + clicks * np.log(level)).sum(axis=1)
    # The level was fitted to the same clicks, which flatters small variances.
    likelihood -= 0.5 * np.log1p((expected * say(expected, variances)).sum(axis=1))
    return float(posterior(likelihood + _LOG_BELIEF) @ _SPREADS**2)


def has_traits(ad_features: Array, traits: Array) -> Array:
    """[ads, traits] 1 where the ad has that feature."""
    has = np.zeros((len(ad_features), len(traits) + 1))
    has[np.arange(len(has))[:, None], places(traits, ad_features)] = 1
    return has[:, :-1]


def review_prior(ad_features: Array, clicks: Array, exposure: Array) -> Arrays:
    """The lift of each trait (a feature that several ads share), and the variance between ads that is left."""
    tried = np.flatnonzero(exposure)
    tried = tried[:: 1 + len(tried) // _MOST_ADS]
    ad_features, clicks, exposure = ad_features[tried], clicks[tried], exposure[tried]
    variance = _variance(clicks, exposure)
    traits, holders = np.unique(ad_features[ad_features != 0], return_counts=True)
    shared = (holders > 1) & (holders < len(tried))
    traits = traits[shared][highest(holders[shared], _MOST_TRAITS)]
    lifts = np.ones(len(traits))
    if len(traits):
        has, names = has_traits(ad_features, traits), by_name(traits).T > 0
        for _ in range(2):
            for name in names:
                exposed = exposure * np.exp(has @ np.log(lifts))
                expected = exposed * _level(clicks, exposed, variance)
                weight = say(expected, variance)
                got, due = (weight * clicks) @ has[:, name], (weight * expected) @ has[:, name] / lifts[name]
                likelihood = log_evidence(got, due, VARIANCES[:, None]).sum(axis=1)
                lifts[name] = shrunk_lift(got, due, feature_variance(likelihood, len(names)))
            variance = _variance(clicks, exposure * np.exp(has @ np.log(lifts)))
    return {"traits": traits, "trait_lifts": lifts, "ad_variance": np.array(variance)}


def prior_rates(review: Arrays, ad_features: Array, clicks: Array, exposure: Array) -> Array:
    lift = np.ones(len(clicks))
    if len(review["traits"]):
        for column in places(review["traits"], ad_features).T:
            lift *= np.append(review["trait_lifts"], 1)[column]
    rates: Array = lift * _level(clicks, exposure * lift, review["ad_variance"])
    return rates
