"""Each request's chance of each ad. Draws and propensities come from the same numbers, so they agree."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Reason
from stream_bandit.engine.rules.eligibility import Eligibility, is_eligible, shortlists

_POLICY, _FLOOR, _NO_ELIGIBLE_AD = Reason.policy.value, Reason.floor.value, Reason.no_eligible_ad.value
_COUNTED = 128  # A search among at most this many ads counts instead of halving.


class Probabilities(NamedTuple):
    """The probabilities for some requests of a batch. Requests that the policy cannot tell apart share a group.

    Ads are given by active index. An eligible ad's probability is its `chance`, if it is listed, plus an equal
    part of `even`.
    """

    requests: Array  # The rows of the batch that these cover.
    group: Array  # [requests]
    ads: Array  # [groups, width] The shortlist that was put to the policy.
    listed: Array  # [groups] How many entries of `ads` are in use.
    eligible: Array  # [groups] How many ads are eligible, listed or not.
    chance: Array  # [groups, width] The policy's own part, scaled to leave room for the floor.
    even: Array  # [groups] The part that is spread evenly over all eligible ads. It includes the floor.


@kernel
def apply_floor(rows: Array, count: Array, floor: float) -> tuple[Array, Array]:
    """Turn a policy's rows into `chance` and `even`. Whatever it returned, padding gets nothing and sums are 1."""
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
def _chance_of(probabilities: Probabilities, group: int, ad: int) -> float:
    chance = probabilities.even[group] / probabilities.eligible[group]
    for entry in range(probabilities.listed[group]):
        if probabilities.ads[group, entry] == ad:
            return float(chance + probabilities.chance[group, entry])
    return float(chance)


@kernel
def _chances_of(probabilities: Probabilities, eligibility: Eligibility, ads: Array) -> Array:
    """Return the probability of one given ad for each of `probabilities.requests`."""
    chances = np.zeros(len(probabilities.requests))
    for at, row in enumerate(probabilities.requests):
        if is_eligible(eligibility, row, ads[at]):
            chances[at] = min(1.0, _chance_of(probabilities, probabilities.group[at], ads[at]))
    return chances


@kernel
def _any_eligible(eligibility: Eligibility, row: int, word: np.uint64) -> int:
    """Pick evenly among eligible ads that outnumber the shortlist. They are many, so random tries soon find one."""
    while True:
        word += np.uint64(0x9E3779B97F4A7C15)
        ad = int(unit_interval(mix(word)) * eligibility.allowed.shape[1])
        if is_eligible(eligibility, row, ad):
            return ad


@kernel
def _draw(
    probabilities: Probabilities, eligibility: Eligibility, floor: float, random_bits: Array
) -> tuple[Array, Array, Array]:
    """Draw for each request an ad (-1 if none is eligible), its propensity and its reason, from a random uint64."""
    requests, groups, ads, listed, eligible, chance, even = probabilities
    running = np.empty(chance.shape)
    for group in range(len(running)):
        total = 0.0
        for entry in range(listed[group]):
            total += chance[group, entry]
            running[group, entry] = total
    chosen, propensity, reason = (
        np.empty(len(random_bits), np.int32),
        np.zeros(len(random_bits)),
        np.empty(len(random_bits), np.int8),
    )
    unlisted = 0
    for at in range(len(random_bits)):
        group, branch, place = groups[at], unit_interval(random_bits[at]), unit_interval(mix(random_bits[at]))
        count, chosen[at] = listed[group], -1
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
    for at in range(len(random_bits) if unlisted else 0):
        if chosen[at] < 0 and listed[groups[at]]:
            chosen[at] = _any_eligible(eligibility, requests[at], mix(random_bits[at]))
            propensity[at] = _chance_of(probabilities, groups[at], chosen[at])
    return chosen, propensity, reason


@kernel
def _are_eligible(eligibility: Eligibility, rows: Array, ads: Array) -> Array:
    allowed = np.empty(len(rows), np.bool_)
    for at, row in enumerate(rows):
        allowed[at] = is_eligible(eligibility, row, ads[at])
    return allowed


class AdColumns(NamedTuple):
    """The active ads, by active index."""

    keys: Array
    click_micros: Array  # What a click costs.
    impression_micros: Array
    find: Callable[[Array], Array]  # Returns the active index for each ad key, or -1.


class ChoiceSet(NamedTuple):
    """What each request of a batch may be shown, and how likely each ad is. Ads are given by active index.

    Serving, `explain` and backtests all read this one result. It holds until the engine is next called.
    """

    ads: AdColumns
    features: Ragged  # Each request's encoded features.
    eligibility: Eligibility
    floor: float
    blocks: Iterator[Probabilities]  # They are worked out as they are read, so that memory stays bounded.

    def draw(self, block: Probabilities, rng: Generator) -> tuple[Array, Array, Array]:
        """Draw an ad (-1 if none is eligible), its propensity and its reason for each of the block's requests."""
        return _draw(block, self.eligibility, self.floor, rng.bit_generator.random_raw(len(block.requests)))

    def chances_of(self, block: Probabilities, ads: Array) -> Array:
        """Return the probability of one given ad for each of the block's requests."""
        return _chances_of(block, self.eligibility, ads)

    def are_eligible(self, requests: Array, ads: Array) -> Array:
        return _are_eligible(self.eligibility, requests, ads)

    def eligible_ads(self) -> Ragged:
        """Return every eligible ad of each request."""
        rows, size = np.arange(len(self.eligibility.audience)), len(self.ads.keys)
        ads, count, _ = shortlists(self.eligibility, rows, np.arange(size, dtype=np.int32), size)
        return Ragged.from_lengths(count, ads[np.arange(ads.shape[1]) < count[:, None]])
