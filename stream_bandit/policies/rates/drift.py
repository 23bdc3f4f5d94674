"""Forgets an ad's past to the extent that its rate seems to have changed.

Memory keeps the shared totals as they stood at a few moments, closer together toward the present. The counts
between them say what each rate is now, and what the totals hold beyond that is set aside.
"""

from dataclasses import replace

import numpy as np

from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.policies.rates.changes import present_rates
from stream_bandit.policies.rates.estimate import Rates
from stream_bandit.policies.rates.lookup import highest, places
from stream_bandit.policies.rates.shrinkage import overall_rate, say

_BLUR = 0.2  # how far exposure may be out, as a share of what is pending
_MOST_ADS = 64  # the most exposed; the rest have little to forget
_MOMENTS = 14
_LEAST_CLICKS, _MOST_CLICKS, _SHARE_OF_CLICKS = 30, 2000, 1 / 40  # between one moment and the next
_NO_PAST: Arrays = {
    "ads": np.empty(0, np.uint64),
    "times": np.zeros(1),
    "totals": np.zeros((2, 1, 0)),  # [clicks or exposure, moments, ads]
    "forgotten": np.zeros((2, 0)),
    "changes": np.array(0.0),
}


def _add_moment(past: Arrays, ad_keys: Array, rates: Rates, now: float) -> Arrays:
    ads = highest(rates.exposure, _MOST_ADS)
    totals = np.stack([rates.clicks[ads], rates.exposure[ads]])
    # An ad that was not being followed is taken to have earned all its totals just now.
    earlier = np.pad(past["totals"], ((0, 0), (0, 0), (0, 1)))[..., places(past["ads"], ad_keys[ads])]
    # The ads that left last keep their history, or one that was only paused would return with its stale rate.
    paused = np.flatnonzero(places(ad_keys, past["ads"]) < 0)[:_MOST_ADS]
    resting = np.pad(past["totals"][..., paused], ((0, 0), (0, 1), (0, 0)), "edge")
    history = np.concatenate([np.concatenate([earlier, totals[:, None]], axis=1), resting], axis=2)
    times = np.append(past["times"], now)
    if len(times) > _MOMENTS:
        crowded = 1 + np.argmin((times[2:] - times[:-2]) / (now - times[:-2]) ** 0.7)
        history, times = np.delete(history, crowded, axis=1), np.delete(times, crowded)
    prior, prior_clicks = rates.prior[ads], rates.prior_clicks[ads]
    # Totals are blurred by clicks that are early or late, so a short stretch with many pending counts for less.
    got, exposed = np.maximum(np.diff(history[..., : len(ads)], axis=1), 0)
    due = exposed * prior
    trust = say(np.maximum(got, due), (_BLUR * rates.pending.sum() / np.diff(times)[:, None]) ** 2)
    shape, expected, changes = present_rates(times, got * trust, due * trust, prior_clicks)
    kept = np.stack([shape - prior_clicks, (expected - prior_clicks) / prior])
    return {
        "ads": np.append(ad_keys[ads], past["ads"][paused]),
        "times": times,
        "totals": history,
        "forgotten": np.hstack([totals - kept, past["forgotten"][:, paused]]),
        "changes": np.array(changes),
    }


def _without_rolled_back(past: Arrays, ad_keys: Array, rates: Rates, now: float) -> Arrays:
    """Totals only grow, so a moment that holds more than the present lies in a span that was rolled back."""
    followed = places(ad_keys, past["ads"])
    clicks = np.where(followed >= 0, rates.clicks[followed], np.inf)
    stands = (past["times"] <= now) & (past["totals"][0] <= clicks).all(axis=1)
    if stands.all():
        return past
    stands &= past["times"] < now
    if not stands.any():
        return _NO_PAST
    earlier = {**past, "times": past["times"][stands], "totals": past["totals"][:, stands]}
    return _add_moment(earlier, ad_keys, rates, now)


def forget_changed(rates: Rates, ad_keys: Array, now: float, memory: Arrays) -> tuple[Rates, float]:
    """The rates without the evidence that is out of date, and how often an ad's rate has changed so far.

    `now` is the exposure of all ads ever, which serves as the clock.
    """
    past = _without_rolled_back(section(memory, "drift") or _NO_PAST, ad_keys, rates, now)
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
    least = -0.75 * rates.prior_clicks[ads]
    clicks[ads] = np.maximum(clicks[ads] - forgotten[0], least)
    exposure[ads] = np.maximum(exposure[ads] - forgotten[1], least / rates.prior[ads])
    return replace(rates, clicks=clicks, exposure=exposure), float(past["changes"])
