"""Forgets an ad's past to the extent that its rate seems to have changed.

Memory keeps the shared totals as they stood at a few moments, closer together toward the present. At any of
them an ad's rate may have been drawn afresh from the prior. Summing over where that last happened gives the
posterior of the rate now. How often it happens is learned across ads, so steady rates lose almost nothing.
"""

from dataclasses import replace

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.policies.rates.estimate import Rates
from stream_bandit.policies.rates.lookup import highest, places
from stream_bandit.policies.rates.shrinkage import log_evidence, overall_rate, posterior, say

_BLUR = 0.25  # how far exposure may be out, as a share of what is pending
_MOST_ADS = 64  # the most exposed; the rest have little to forget
_MOMENTS = 14
_LEAST_CLICKS, _MOST_CLICKS, _SHARE_OF_CLICKS = 20, 2000, 1 / 40  # between one moment and the next
# How many times each ad's rate changes over the whole history, and the belief in each before any clicks.
_CHANGES = np.array([0.003, 0.1, 0.3, 1, 3, 9])
_LOG_BELIEF = np.log([0.7, 0.1, 0.08, 0.06, 0.04, 0.02])
_UPHEAVAL, _UPHEAVAL_BELIEF, _MOST_UPHEAVALS = 2.0, 0.1, 4  # the first is in changes for each ad


def _last_change(segments: Array, hazards: Array) -> tuple[Array, Array]:
    """The log likelihood of each set of hazards, and under each the chance that the last change was at each moment.

    `segments` [from, to, ads] is the log evidence for one rate between two moments, and `hazards` [sets, moments]
    the chance of a change at each.
    """
    moments, ads = segments.shape[1] - 1, segments.shape[2]
    step = segments[:, 1:] - segments[:, :-1]
    chances, likelihood = np.zeros((len(hazards), moments, ads)), np.zeros(len(hazards))
    for now in range(moments):
        hazard = hazards[:, now, None] if now else np.ones((len(hazards), 1))
        running = chances[:, : now + 1]
        running *= 1 - hazard[:, None]
        running[:, now] = hazard
        running *= np.exp((step[: now + 1, now] - step[: now + 1, now].max(axis=0)).clip(-200))
        total = running.sum(axis=1, keepdims=True)
        running /= total
        likelihood += np.log(total).sum(axis=(1, 2))
    return likelihood, chances


def _weigh_histories(segments: Array, times: Array) -> tuple[Array, float]:
    """[moments, ads] the chance that the last change was then; and the changes that an ad has had in all.

    Rates change one at a time, or most at once in an upheaval. Each upheaval found prompts a search for another.
    """
    spans = np.diff(times, prepend=0) / times[-1]
    spans = (spans[:-1] + spans[1:]) / 2
    steady, found, upheaval_belief = _CHANGES[:, None] * spans, np.zeros(len(spans)), _UPHEAVAL_BELIEF
    for _ in range(_MOST_UPHEAVALS):
        changes = found + np.vstack([steady, steady[1] + _UPHEAVAL * np.eye(len(spans))[1:]])
        likelihood, chances = _last_change(segments, -np.expm1(-changes))
        belief = posterior(likelihood + np.append(_LOG_BELIEF, np.log(upheaval_belief * spans[1:])))
        if belief[len(steady) :].sum() < 0.6:
            break
        found[1 + belief[len(steady) :].argmax()] += _UPHEAVAL
        upheaval_belief = 1
    return np.tensordot(belief, chances, 1), float(belief @ changes.sum(axis=1))


def _present(times: Array, clicks: Array, expected: Array, shape: float) -> tuple[Array, Array, float]:
    """From counts [stretches, ads]: gamma posteriors of rate / prior now, and the changes in all that time."""
    running = np.pad([clicks, expected], ((0, 0), (1, 0), (0, 0))).cumsum(axis=1)
    got, due = np.maximum(running[:, None] - running[:, :, None], 0)
    chance, changes = _weigh_histories(log_evidence(got, due, 1 / shape), times)
    means = (shape + got[:-1, -1]) / (shape + due[:-1, -1])
    mean = (chance * means).sum(axis=0)
    variance = (chance * (means / (shape + due[:-1, -1]) + (means - mean) ** 2)).sum(axis=0)
    return mean**2 / variance, mean / variance, changes


def _add_moment(past: Arrays, ad_keys: Array, rates: Rates, now: float) -> Arrays:
    ads = highest(rates.exposure, _MOST_ADS)
    totals = np.stack([rates.clicks[ads], rates.exposure[ads]])
    # An ad that was not being followed is taken to have earned all its totals just now.
    earlier = np.pad(past["totals"], ((0, 0), (0, 0), (0, 1)))[..., places(past["ads"], ad_keys[ads])]
    history, times = np.concatenate([earlier, totals[:, None]], axis=1), np.append(past["times"], now)
    if len(times) > _MOMENTS:
        crowded = 1 + np.argmin((times[2:] - times[:-2]) / (now - times[:-2]) ** 0.7)
        history, times = np.delete(history, crowded, axis=1), np.delete(times, crowded)
    prior = rates.prior[ads]
    # Totals are blurred by clicks that are early or late, so a short stretch with many pending counts for less.
    got, due = np.diff(history[0], axis=0), np.maximum(np.diff(history[1], axis=0), 0) * prior
    trust = say(np.maximum(got, due), (_BLUR * rates.pending.sum() / np.diff(times)[:, None]) ** 2)
    shape, expected, changes = _present(times, got * trust, due * trust, rates.prior_clicks)
    kept = np.stack([shape - rates.prior_clicks, (expected - rates.prior_clicks) / prior])
    forgotten = totals - kept
    return {
        "ads": ad_keys[ads],
        "times": times,
        "totals": history,
        "forgotten": forgotten,
        "changes": np.array(changes),
    }


def forget_changed(rates: Rates, ad_keys: Array, now: float, memory: Arrays) -> tuple[Rates, float]:
    """The rates without the evidence that is out of date, and how often an ad's rate has changed so far.

    `now` is the exposure of all ads ever, which serves as the clock.
    """
    past = section(memory, "drift")
    if not past or now < past["times"][-1] / 2:
        past = {"ads": ad_keys[:0], "times": np.zeros(1), "totals": np.zeros((2, 1, 0))}
        past.update(forgotten=np.zeros((2, 0)), changes=np.array(0.0))
    rate = overall_rate(rates.clicks, rates.exposure)
    wait = min(max(now * _SHARE_OF_CLICKS, _LEAST_CLICKS / rate), _MOST_CLICKS / rate)
    # Over less than the usual delay, clicks that are merely early or late would pass for a change.
    if now - past["times"][-1] >= max(wait, rates.pending.sum()):
        past = _add_moment(past, ad_keys, rates, now)
        memory.update(nest(drift=past))
    followed = places(past["ads"], ad_keys)
    ads = np.flatnonzero(followed >= 0)
    forgotten, clicks, exposure = past["forgotten"][:, followed[ads]], rates.clicks.copy(), rates.exposure.copy()
    # A change can leave less certainty than the prior has, but never none.
    least = -0.75 * rates.prior_clicks
    clicks[ads] = np.maximum(clicks[ads] - forgotten[0], least)
    exposure[ads] = np.maximum(exposure[ads] - forgotten[1], least / rates.prior[ads])
    return replace(rates, clicks=clicks, exposure=exposure), float(past["changes"])
