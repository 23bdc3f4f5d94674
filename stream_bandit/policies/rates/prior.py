"""Gamma-Poisson arithmetic, and the prior of an ad's click rate that is fitted with it across the catalog.

An ad's prior mean is the catalog's mean rate times a lift for each of its traits. A trait is a feature of an ad,
such as its category, that several ads share.
"""

import math

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.policies.lookup import find_positions, name_indicators, top_positions

# The variances that the lifts of one feature name may have. The first stands for a name that does not matter.
LIFT_VARIANCES = np.array([0.003, 0.05, 0.1, 0.2, 0.3, 0.45, 0.65, 1.0]) ** 2

_INITIAL_RATE = 0.02  # assumed until the first clicks
_MOST_ADS = 8192  # A sample of this many ads is enough to fit the prior.
_MOST_TRAITS = 128
# A grid over the coefficient of variation of ads' rates, and a log-normal prior on that grid.
_SPREADS = np.geomspace(0.08, 1.6, 12)
_SPREAD_LOG_PRIOR = -0.5 * (np.log(_SPREADS / 0.65) / 0.5) ** 2
# Too narrow a prior hides a good ad for ever, and too wide a prior only wastes some tries. So the variance between
# ads is raised by this many of its own posterior standard deviations.
_VARIANCE_MARGIN = 0.75
# The prior mean is raised by this many standard deviations of the catalog's mean rate, and of the traits' lifts.
_MEAN_OPTIMISM, _TRAIT_OPTIMISM = 0.7, 0.2
_TRAIT_VARIANCES = "trait_doubts"  # the stored key of the posterior variance of each trait's lift


def overall_rate(clicks: Array, exposure: Array) -> float:
    """Return the pooled click rate of all the ads, smoothed by one click at the initial rate."""
    return float((clicks.sum() + 1) / (exposure.sum() + 1 / _INITIAL_RATE))


def smoothed_rates(clicks: Array, exposure: Array) -> Array:
    """Return each ad's click rate, [ads], smoothed by one click at the overall rate."""
    rates: Array = (clicks + 1) / (exposure + 1 / overall_rate(clicks, exposure))
    return rates


def shrunk_lift(clicks: Array, expected: Array, variance: Array | float) -> Array:
    """Return the posterior mean of a lift whose prior has mean 1 and this variance. Arguments broadcast.

    `expected` is the number of clicks to expect at a lift of 1, here and in the two functions below.
    """
    lift: Array = (1 + variance * clicks) / (1 + variance * expected)
    return lift


def shrinkage_weight(expected: Array, variance: Array | float) -> Array:
    """Return the weight, from 0 to 1, that the prior keeps in `shrunk_lift`. Arguments broadcast.

    It is also the weight of a click in an estimate pooled over units, such as ads, that each have a lift of their
    own: the more clicks a unit has, the more they are explained by its own lift.
    """
    weight: Array = 1 / (1 + variance * expected)
    return weight


@kernel
def _log_rising_factorial(starts: Array, steps: Array) -> Array:
    result = np.zeros(len(starts))
    for at in range(len(starts)):
        if steps[at]:
            result[at] = math.lgamma(starts[at] + steps[at]) - math.lgamma(starts[at])
    return result


def log_marginal(clicks: Array, expected: Array, variance: Array | float) -> Array:
    """Return the log likelihood of the clicks with the lift integrated out. Arguments broadcast.

    That is the negative binomial's, less the term log(expected ** clicks / clicks!), which is free of the variance.
    """
    shape, clicks, expected = np.broadcast_arrays(1 / variance, clicks, expected)
    rising = _log_rising_factorial(shape.flatten(), clicks.flatten()).reshape(shape.shape)
    result: Array = rising - clicks * np.log(shape) - (shape + clicks) * np.log1p(expected / shape)
    return result


def posterior(log_weights: Array) -> Array:
    """Normalise log weights into probabilities along the first axis."""
    weights = np.exp(log_weights - log_weights.max(axis=0))
    shares: Array = weights / weights.sum(axis=0)
    return shares


def lift_variance(log_likelihood: Array, names: int) -> Array:
    """Return the posterior mean variance, given a log likelihood whose first axis runs over LIFT_VARIANCES.

    The prior expects only one or two of the `names` feature names to matter.
    """
    matters = min(0.5, 1.5 / names)
    prior = np.append(1 - matters, np.full(len(LIFT_VARIANCES) - 1, matters / (len(LIFT_VARIANCES) - 1)))
    variance: Array = LIFT_VARIANCES @ posterior((log_likelihood.T + np.log(prior)).T)
    return variance


def _mean_rate(clicks: Array, exposure: Array, variance: Array | float) -> Array:
    """Estimate the mean rate of ads along the last axis. The pooled rate is higher, since good ads are shown more."""
    pooled = overall_rate(clicks, exposure)
    mean = np.array([pooled])
    for _ in range(3):
        weight = shrinkage_weight(mean * exposure, variance)
        mean = ((weight @ clicks + 1) / (weight @ exposure + 1 / pooled))[..., None]
    return mean


def _variance_between_ads(clicks: Array, exposure: Array) -> float:
    """Estimate the variance of an ad's rate over the mean rate, erring on the high side."""
    variances = _SPREADS[:, None] ** 2
    mean_rate = _mean_rate(clicks, exposure, variances)
    expected = mean_rate * exposure
    likelihood = (log_marginal(clicks, expected, variances) + clicks * np.log(mean_rate)).sum(axis=1)
    # The mean was fitted to the same clicks, which favours small variances. This term corrects for that.
    likelihood -= 0.5 * np.log1p((expected * shrinkage_weight(expected, variances)).sum(axis=1))
    weights = posterior(likelihood + _SPREAD_LOG_PRIOR)
    estimate = weights @ _SPREADS**2
    return float(estimate + _VARIANCE_MARGIN * np.sqrt(weights @ (_SPREADS**2 - estimate) ** 2))


def trait_indicators(ad_features: Array, traits: Array) -> Array:
    """Return a matrix [ads, traits] that is 1 where the ad has that trait."""
    has = np.zeros((len(ad_features), len(traits) + 1))
    has[np.arange(len(has))[:, None], find_positions(traits, ad_features)] = 1
    return has[:, :-1]


def fit_prior(ad_features: Array, clicks: Array, exposure: Array) -> Arrays:
    """Fit the prior's hyperparameters: each trait's lift, and the variance between ads that the traits leave.

    `ad_features` is [ads, most features], and the counts are [ads]. Pass the result to `prior_rates`.
    """
    tried = np.flatnonzero(exposure)
    tried = tried[:: 1 + len(tried) // _MOST_ADS]
    ad_features, clicks, exposure = ad_features[tried], clicks[tried], exposure[tried]
    ad_variance = _variance_between_ads(clicks, exposure)
    traits, holders = np.unique(ad_features[ad_features != 0], return_counts=True)
    shared = (holders > 1) & (holders < len(tried))
    traits = traits[shared][top_positions(holders[shared], _MOST_TRAITS)]
    lifts, variances = np.ones(len(traits)), np.zeros(len(traits))
    if len(traits):
        has, names = trait_indicators(ad_features, traits), name_indicators(traits).T > 0
        # Backfitting: the lifts of each name are fitted in turn, with those of the other names held fixed.
        for _ in range(2):
            for name in names:
                lifted_exposure = exposure * np.exp(has @ np.log(lifts))
                expected = lifted_exposure * _mean_rate(clicks, lifted_exposure, ad_variance)
                weight = shrinkage_weight(expected, ad_variance)
                trait_clicks = (weight * clicks) @ has[:, name]
                trait_expected = (weight * expected) @ has[:, name] / lifts[name]
                likelihood = log_marginal(trait_clicks, trait_expected, LIFT_VARIANCES[:, None]).sum(axis=1)
                name_variance = lift_variance(likelihood, len(names))
                lifts[name] = shrunk_lift(trait_clicks, trait_expected, name_variance)
                variances[name] = name_variance * shrinkage_weight(trait_clicks, name_variance)
            ad_variance = _variance_between_ads(clicks, exposure * np.exp(has @ np.log(lifts)))
    return {"traits": traits, "trait_lifts": lifts, _TRAIT_VARIANCES: variances, "ad_variance": np.array(ad_variance)}


def prior_rates(hyperparameters: Arrays, ad_features: Array, clicks: Array, exposure: Array) -> tuple[Array, Array]:
    """Return the mean of each ad's gamma prior, and its shape, which is its weight in clicks. Both are [ads].

    The mean is raised while it is uncertain. Otherwise the first ad to be clicked would outrank all untried ads.
    """
    lift, trait_variance, ad_variance = np.ones(len(clicks)), np.zeros(len(clicks)), hyperparameters["ad_variance"]
    if len(hyperparameters["traits"]):
        for trait in find_positions(hyperparameters["traits"], ad_features).T:
            lift *= np.append(hyperparameters["trait_lifts"], 1)[trait]
            trait_variance += np.append(hyperparameters[_TRAIT_VARIANCES], 0)[trait]
    mean_rate = _mean_rate(clicks, exposure * lift, ad_variance)
    effective_clicks = 1 + shrinkage_weight(mean_rate * exposure * lift, ad_variance) @ clicks
    optimism = 1 + _MEAN_OPTIMISM / np.sqrt(effective_clicks) + _TRAIT_OPTIMISM * np.sqrt(trait_variance)
    return mean_rate * lift * optimism, 1 / (ad_variance + trait_variance)
