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
_LOG_BELIEF = -0.5 * (np.log(_SPREADS / 0.65) / 0.5) ** 2
# Too narrow a prior hides a good ad for ever, and too wide a one only wastes some tries. So the variance is
# raised by this many of its own standard deviations.
_CAUTION = 0.75
_HOPE_FOR_LEVEL, _HOPE_FOR_TRAITS = 0.7, 0.2  # in standard deviations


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
    belief = posterior(likelihood + _LOG_BELIEF)
    mean = belief @ _SPREADS**2
    return float(mean + _CAUTION * np.sqrt(belief @ (_SPREADS**2 - mean) ** 2))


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
    lifts, doubts = np.ones(len(traits)), np.zeros(len(traits))
    if len(traits):
        has, names = has_traits(ad_features, traits), by_name(traits).T > 0
        for _ in range(2):
            for name in names:
                exposed = exposure * np.exp(has @ np.log(lifts))
                expected = exposed * _level(clicks, exposed, variance)
                weight = say(expected, variance)
                got, due = (weight * clicks) @ has[:, name], (weight * expected) @ has[:, name] / lifts[name]
                likelihood = log_evidence(got, due, VARIANCES[:, None]).sum(axis=1)
                between = feature_variance(likelihood, len(names))
                lifts[name], doubts[name] = shrunk_lift(got, due, between), between * say(got, between)
            variance = _variance(clicks, exposure * np.exp(has @ np.log(lifts)))
    return {"traits": traits, "trait_lifts": lifts, "trait_doubts": doubts, "ad_variance": np.array(variance)}


def prior_rates(review: Arrays, ad_features: Array, clicks: Array, exposure: Array) -> tuple[Array, Array]:
    """Each ad's expected rate, and how many clicks that belief is worth.

    While the level is itself in doubt it is taken high, or the first ad to be clicked would outshine all untried ones.
    """
    lift, doubt, variance = np.ones(len(clicks)), np.zeros(len(clicks)), review["ad_variance"]
    if len(review["traits"]):
        for column in places(review["traits"], ad_features).T:
            lift *= np.append(review["trait_lifts"], 1)[column]
            doubt += np.append(review["trait_doubts"], 0)[column]
    level = _level(clicks, exposure * lift, variance)
    level_clicks = 1 + say(level * exposure * lift, variance) @ clicks
    hope = 1 + _HOPE_FOR_LEVEL / np.sqrt(level_clicks) + _HOPE_FOR_TRAITS * np.sqrt(doubt)
    return level * lift * hope, 1 / (variance + doubt)
