"""Forgets an ad's past to the extent that its rate seems to have changed.

`memory` keeps a history of each ad's totals at a few sample times, which lie closer together toward the present.
The counts in the intervals between those times give a posterior of the ad's rate now. Whatever the totals hold
beyond that posterior is subtracted from them. Time is measured as the total exposure of all ads.

The posterior averages over hypotheses about change, which are weighed on all ads together:

- Each rate jumps at random times, to a fresh draw from the prior.
- Each rate wanders, and reverts toward the prior mean.
- Most rates jump at once, at a changepoint.

The prior strongly favours no change, because a false alarm sets off a new round of exploration.
"""

from dataclasses import replace

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.policies.lookup import find_positions, top_positions
from stream_bandit.policies.rates.estimate import Rates
from stream_bandit.policies.rates.prior import log_marginal, overall_rate, posterior, shrinkage_weight

# The expected number of jumps of an ad's rate over the whole history, and the prior probability of each number.
_JUMPS = np.array([0.003, 0.1, 0.3, 1, 3, 9])
_JUMP_PRIOR = [0.96, 0.018, 0.01, 0.006, 0.004, 0.002]
# The same for speeds of wandering, each given as the number of jumps that would make the past equally stale.
_WANDER_SPEEDS = np.array([0.3, 0.9, 2.7, 8])
_WANDER_PRIOR = [0.013, 0.008, 0.005, 0.003]
_JUMPS_AT_CHANGEPOINT = 2.0  # expected for each ad
_CHANGEPOINT_PRIOR, _MOST_CHANGEPOINTS = 0.015, 4
_TOO_RECENT = 0.007  # the share of the history that is too recent for a change in it to have shown

_EXPOSURE_ERROR = 0.2  # the standard error of exposure, as a share of the exposure that is pending
_MOST_ADS = 64  # Only the most exposed ads are tracked. The others have little to forget.
_MOST_SAMPLE_TIMES = 14
# An interval lasts this share of the history, but no fewer and no more than so many expected clicks.
_INTERVAL_SHARE, _LEAST_INTERVAL_CLICKS, _MOST_INTERVAL_CLICKS = 1 / 40, 30, 2000
_EMPTY_HISTORY: Arrays = {
    "ads": np.empty(0, np.uint64),  # [tracked ads] keys
    "times": np.zeros(1),  # [sample times]
    "totals": np.zeros((2, 1, 0)),  # [clicks or exposure, sample times, tracked ads]
    "forgotten": np.zeros((2, 0)),  # [clicks or exposure, tracked ads] what to subtract from the totals
    "changes": np.array(0.0),  # the expected number of changes of an ad's rate so far
}


def forget_changed(rates: Rates, ad_keys: Array, now: float, memory: Arrays) -> tuple[Rates, float]:
    """Return the rates without their stale evidence, and the expected number of changes of an ad's rate so far.

    `ad_keys` is [ads], and `now` is the total exposure of all ads that were ever shown.
    """
    history = _without_rolled_back(section(memory, "drift") or _EMPTY_HISTORY, ad_keys, rates, now)
    rate = overall_rate(rates.clicks, rates.exposure)
    interval = min(max(now * _INTERVAL_SHARE, _LEAST_INTERVAL_CLICKS / rate), _MOST_INTERVAL_CLICKS / rate)
    # In an interval shorter than the usual delay, clicks that are merely early or late would look like a change.
    if now - history["times"][-1] >= max(interval, rates.pending.sum()):
        history = _with_new_sample(history, ad_keys, rates, now)
    memory.update(nest(drift=history))
    tracked = find_positions(history["ads"], ad_keys)
    ads = np.flatnonzero(tracked >= 0)
    forgotten, clicks, exposure = history["forgotten"][:, tracked[ads]], rates.clicks.copy(), rates.exposure.copy()
    # A change can leave the posterior wider than the prior, but it keeps at least a quarter of the prior's weight.
    least = -0.75 * rates.prior_clicks[ads]
    clicks[ads] = np.maximum(clicks[ads] - forgotten[0], least)
    exposure[ads] = np.maximum(exposure[ads] - forgotten[1], least / rates.prior[ads])
    return replace(rates, clicks=clicks, exposure=exposure), float(history["changes"])


def _without_rolled_back(history: Arrays, ad_keys: Array, rates: Rates, now: float) -> Arrays:
    """Drop the samples that hold more than the present totals, since their evidence was rolled or taken back."""
    active = find_positions(ad_keys, history["ads"])
    clicks = np.where(active >= 0, rates.clicks[active], np.inf)
    valid = (history["times"] <= now) & (history["totals"][0] <= clicks).all(axis=1)
    if valid.all():
        return history
    valid &= history["times"] < now
    if not valid.any():
        return _EMPTY_HISTORY
    earlier = {**history, "times": history["times"][valid], "totals": history["totals"][:, valid]}
    return _with_new_sample(earlier, ad_keys, rates, now)


def _with_new_sample(history: Arrays, ad_keys: Array, rates: Rates, now: float) -> Arrays:
    """Return the history with the present totals added, and with what to forget worked out again."""
    ads = top_positions(rates.exposure, _MOST_ADS)
    present = np.stack([rates.clicks[ads], rates.exposure[ads]])
    # An ad that was not being tracked is taken to have earned all its totals in the last interval.
    earlier = np.pad(history["totals"], ((0, 0), (0, 0), (0, 1)))[..., find_positions(history["ads"], ad_keys[ads])]
    # Ads that lately left the catalog keep their history. Otherwise a paused ad would return with its stale rate.
    paused = np.flatnonzero(find_positions(ad_keys, history["ads"]) < 0)[:_MOST_ADS]
    of_paused = np.pad(history["totals"][..., paused], ((0, 0), (0, 1), (0, 0)), "edge")
    totals = np.concatenate([np.concatenate([earlier, present[:, None]], axis=1), of_paused], axis=2)
    times = np.append(history["times"], now)
    if len(times) > _MOST_SAMPLE_TIMES:
        # Drop the sample whose neighbours are closest together for their age.
        crowded = 1 + np.argmin((times[2:] - times[:-2]) / (now - times[:-2]) ** 0.7)
        totals, times = np.delete(totals, crowded, axis=1), np.delete(times, crowded)
    prior, prior_clicks = rates.prior[ads], rates.prior_clicks[ads]
    clicks, exposure = np.maximum(np.diff(totals[..., : len(ads)], axis=1), 0)
    expected = exposure * prior
    # Early and late clicks blur the totals, so an interval counts for less if it is short beside what is pending.
    timing_variance = (_EXPOSURE_ERROR * rates.pending.sum() / np.diff(times)[:, None]) ** 2
    weight = shrinkage_weight(np.maximum(clicks, expected), timing_variance)
    shape, inverse_scale, changes = _present_posterior(times, clicks * weight, expected * weight, prior_clicks)
    kept = np.stack([shape - prior_clicks, (inverse_scale - prior_clicks) / prior])
    return {
        "ads": np.append(ad_keys[ads], history["ads"][paused]),
        "times": times,
        "totals": totals,
        "forgotten": np.hstack([present - kept, history["forgotten"][:, paused]]),
        "changes": np.array(changes),
    }


def _present_posterior(times: Array, clicks: Array, expected: Array, shape: Array) -> tuple[Array, Array, float]:
    """Return the gamma posterior of each ad's present rate over its prior mean, and the expected changes of an ad.

    `clicks` and those `expected` at the prior mean are [intervals, ads], and `shape` [ads] is the prior's. The
    posterior is a shape and an inverse scale, each [ads], matched to the mean and variance of the mixture.
    """
    # For each interval, the share of the history in which a change would first show in that interval.
    spans = np.diff(times, prepend=0) / times[-1]
    spans = (spans[:-1] + spans[1:]) / 2
    cumulative = np.pad([clicks, expected], ((0, 0), (1, 0), (0, 0))).cumsum(axis=1)
    # [first interval, sample time, ads] The counts from the start of an interval up to a sample time.
    clicks_since, expected_since = np.maximum(cumulative[:, None] - cumulative[:, :-1, None], 0)
    log_predictive = np.diff(log_marginal(clicks_since, expected_since, 1 / shape), axis=1)
    wander_likelihood, wander_moments = _filter_wandering(spans, clicks, expected, shape)

    # Each round weighs one more changepoint, at every interval. If one is likely, it is kept and the search repeats.
    steady, found, changepoint_prior = _JUMPS[:, None] * spans, np.zeros(len(spans)), _CHANGEPOINT_PRIOR
    for _ in range(_MOST_CHANGEPOINTS):
        jumps = found + np.vstack([steady, steady[1] + _JUMPS_AT_CHANGEPOINT * np.eye(len(spans))[1:]])
        jump_likelihood, last_jump = _filter_jumps(log_predictive, -np.expm1(-jumps))
        prior = np.concatenate([_WANDER_PRIOR, _JUMP_PRIOR, changepoint_prior * spans[1:]])
        weights = posterior(np.append(wander_likelihood, jump_likelihood) + np.log(prior))
        of_changepoints = weights[len(_WANDER_SPEEDS) + len(_JUMPS) :]
        if of_changepoints.sum() < 0.6:
            break
        found[1 + of_changepoints.argmax()] += _JUMPS_AT_CHANGEPOINT
        changepoint_prior = 1
    changes = float(weights @ np.append(_WANDER_SPEEDS, jumps[:, 1:].sum(axis=1)))

    inverse_scales = shape + expected_since[:, -1]
    means = (shape + clicks_since[:, -1]) / inverse_scales
    jump_moments = np.einsum("hsa,msa->hma", last_jump, np.stack([means, means / inverse_scales + means**2]))
    moments = np.tensordot(weights, np.vstack([wander_moments, jump_moments]), 1)
    # A rate may also have changed too recently to show, in which case it is a fresh draw from the prior.
    unchanged, prior_moments = np.exp(-_TOO_RECENT * changes), np.stack([np.ones(len(shape)), 1 + 1 / shape])
    mean, mean_square = unchanged * moments + (1 - unchanged) * prior_moments
    variance = mean_square - mean**2
    return mean**2 / variance, mean / variance, changes


def _filter_jumps(log_predictive: Array, hazards: Array) -> tuple[Array, Array]:
    """Run Bayesian changepoint detection on every ad, under several hypotheses about when jumps are likely.

    `log_predictive` [first interval, interval, ads] is the log likelihood of an interval's clicks if the rate has
    held since the first interval. `hazards` [hypotheses, intervals] is the chance of a jump as each interval starts.
    Returns the log likelihood [hypotheses], and the posterior of the last jump [hypotheses, intervals, ads].
    """
    last_jump, likelihood = np.zeros((len(hazards), *log_predictive.shape[1:])), np.zeros(len(hazards))
    for interval in range(log_predictive.shape[1]):
        hazard = hazards[:, interval, None] if interval else np.ones((len(hazards), 1))
        so_far, step = last_jump[:, : interval + 1], log_predictive[: interval + 1, interval]
        so_far *= 1 - hazard[:, None]
        so_far[:, interval] = hazard
        top = step.max(axis=0)
        so_far *= np.exp((step - top).clip(-200))
        total = so_far.sum(axis=1, keepdims=True)
        so_far /= total
        likelihood += np.log(total).sum(axis=(1, 2)) + top.sum()
    return likelihood, last_jump


def _filter_wandering(spans: Array, clicks: Array, expected: Array, shape: Array) -> tuple[Array, Array]:
    """Track every ad's rate over its prior mean with a gamma filter, at each of the _WANDER_SPEEDS.

    Returns the log likelihood [speeds], and the mean and mean square of the present value [speeds, 2, ads].
    """
    speeds = len(_WANDER_SPEEDS)
    mean, variance, likelihood = np.ones((speeds, len(shape))), 1 / shape, np.zeros(speeds)
    for span, clicked, at_prior in zip(spans, clicks, expected, strict=True):
        correlation = np.exp(-span * _WANDER_SPEEDS[:, None] / 1.5)
        mean = 1 + correlation * (mean - 1)
        relative_variance = correlation**2 * variance / mean**2 + (1 - correlation**2) / shape
        likelihood += (log_marginal(clicked, at_prior * mean, relative_variance) + clicked * np.log(mean)).sum(axis=1)
        inverse_scale = 1 / (relative_variance * mean) + at_prior
        mean = (1 / relative_variance + clicked) / inverse_scale
        variance = mean / inverse_scale
    return likelihood, np.stack([mean, variance + mean**2], axis=1)
