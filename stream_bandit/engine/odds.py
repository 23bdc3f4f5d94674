"""Each request's chance of each ad. Draws and propensities come from the same numbers, so they agree."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.engine.batches import Reason
from stream_bandit.engine.eligibility import Eligibility, is_eligible

_POLICY, _FLOOR, _NO_ELIGIBLE_AD = Reason.policy.value, Reason.floor.value, Reason.no_eligible_ad.value
_COUNTED = 128


class Odds(NamedTuple):
    requests: Array  # the rows of the batch that these odds cover
    group: Array  # [requests]
    ads: Array  # [groups, width] the contenders
    contenders: Array  # [groups] how many entries of `ads` are in use
    eligible: Array  # [groups] how many ads are eligible, contenders or not
    chance: Array  # [groups, width] the policy's own part, scaled to leave room for the floor
    even: Array  # [groups] the part spread evenly over all eligible ads, floor included


@kernel
def leave_room(rows: Array, count: Array, floor: float) -> tuple[Array, Array]:
    """A policy's rows as `chance` and `even`. Whatever it returned, padding gets nothing and sums are 1."""
    chance, even = np.zeros(rows.shape), np.ones(len(rows))
    for group in range(len(rows)):
        total = 0.0
        for entry in range(count[group]):
            share = rows[group, entry]
            share = share if (share > 0) & (share < np.inf) else 0.0
            chance[group, entry] = share
            total += share
        scale = (1 - floor) / (total if total > 1 - 1e-6 else 1.0)
        for entry in range(count[group]):
            chance[group, entry] *= scale
        even[group] = floor if total > 1 - 1e-6 else 1 - total * scale
    return chance, even


@kernel
def _chance_of(odds: Odds, group: int, ad: int) -> float:
    chance = odds.even[group] / odds.eligible[group]
    for entry in range(odds.contenders[group]):
        if odds.ads[group, entry] == ad:
            return float(chance + odds.chance[group, entry])
    return float(chance)


@kernel
def chances_of(odds: Odds, eligibility: Eligibility, ads: Array) -> Array:
    """The probability of one given ad for each of `odds.requests`."""
    chances = np.zeros(len(odds.requests))
    for at, row in enumerate(odds.requests):
        if is_eligible(eligibility, row, ads[at]):
            chances[at] = min(1.0, _chance_of(odds, odds.group[at], ads[at]))
    return chances


@kernel
def _any_eligible(eligibility: Eligibility, row: int, word: np.uint64) -> int:
    """For when eligible ads outnumber the shortlist. There are many then, and trying at random soon finds one."""
    while True:
        word += np.uint64(0x9E3779B97F4A7C15)
        ad = int(unit_interval(mix(word)) * eligibility.allowed.shape[1])
        if is_eligible(eligibility, row, ad):
            return ad


@kernel
def draw(odds: Odds, eligibility: Eligibility, floor: float, luck: Array) -> tuple[Array, Array, Array]:
    """An ad (-1 if none is eligible), its propensity, and the reason for it, from random uint64s."""
    requests, groups, ads, contenders, eligible, chance, even = odds
    running = np.empty(chance.shape)
    for group in range(len(running)):
        total = 0.0
        for entry in range(contenders[group]):
            total += chance[group, entry]
            running[group, entry] = total
    chosen, propensity, reason = np.empty(len(luck), np.int32), np.zeros(len(luck)), np.empty(len(luck), np.int8)
    unlisted = 0
    for at in range(len(luck)):
        group, branch, place = groups[at], unit_interval(luck[at]), unit_interval(mix(luck[at]))
        count, chosen[at] = contenders[group], -1
        reason[at] = _NO_ELIGIBLE_AD if not count else _FLOOR if branch < floor else _POLICY
        if not count:
            continue
        if branch >= even[group]:
            # A binary search ends in a plain count, which has no branches for the processor to guess wrong.
            target, entry = place * running[group, count - 1], 0
            while count > _COUNTED:
                half = count >> 1
                entry += half * (running[group, entry + half - 1] <= target)
                count -= half
            start = np.uint64(entry)
            for step in range(np.uint64(count - 1)):
                entry += running[np.uint64(group), start + np.uint64(step)] <= target
        elif count == eligible[group]:
            entry = int(place * count)
        else:
            unlisted += 1
            continue
        chosen[at] = ads[group, entry]
        propensity[at] = min(1.0, chance[group, entry] + even[group] / eligible[group])
    for at in range(len(luck) if unlisted else 0):
        if chosen[at] < 0 and contenders[groups[at]]:
            chosen[at] = _any_eligible(eligibility, requests[at], mix(luck[at]))
            propensity[at] = _chance_of(odds, groups[at], chosen[at])
    return chosen, propensity, reason
