"""Each request's chance of each ad. Draws and propensities come from the same numbers, so they agree."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.engine.eligibility import Eligibility, is_eligible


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
def draw(odds: Odds, eligibility: Eligibility, floor: float, luck: Array) -> tuple[Array, Array, Array]:
    """An ad (-1 if none is eligible), its propensity, and whether the floor chose it, from random uint64s."""
    running = np.empty(odds.chance.shape)
    for group in range(len(running)):
        total = 0.0
        for entry in range(odds.contenders[group]):
            total += odds.chance[group, entry]
            running[group, entry] = total
    chosen = np.full(len(luck), -1, np.int32)
    propensity, by_floor = np.zeros(len(luck)), np.zeros(len(luck), np.bool_)
    for at, row in enumerate(odds.requests):
        group, word = odds.group[at], mix(luck[at])
        count = odds.contenders[group]
        if not count:
            continue
        branch, place = unit_interval(luck[at]), unit_interval(word)
        by_floor[at] = branch < floor
        if branch >= odds.even[group]:
            target, entry, last = place * running[group, count - 1], 0, count - 1
            while entry < last:
                middle = (entry + last) // 2
                entry, last = (middle + 1, last) if running[group, middle] <= target else (entry, middle)
        elif count == odds.eligible[group]:
            entry = int(place * count)
        else:
            # Eligible ads outnumber the shortlist, so there are many, and trying at random soon finds one.
            while not is_eligible(eligibility, row, chosen[at]):
                word += np.uint64(0x9E3779B97F4A7C15)
                chosen[at] = int(unit_interval(mix(word)) * eligibility.allowed.shape[1])
            propensity[at] = _chance_of(odds, group, chosen[at])
            continue
        chosen[at] = odds.ads[group, entry]
        propensity[at] = min(1.0, odds.chance[group, entry] + odds.even[group] / odds.eligible[group])
    return chosen, propensity, by_floor
