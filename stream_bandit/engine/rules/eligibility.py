"""Which ads each request may be shown. Every policy, and the floor, chooses within this."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import group_equal

NO_TIER = -1


class Eligibility(NamedTuple):
    """Ads are given by active index, which is -1 for one that is not active. Kernels take this tuple whole.

    An audience is a set of requests that targeting cannot tell apart. Each request may have only those of its
    audience's ads that are in one tier, and its own lists narrow them further.
    """

    allowed: Array  # [audiences, ads] What targeting allows.
    audience: Array  # [requests]
    tier: Array  # [ads] An ad that is held back is in no request's tier.
    request_tier: Array  # [requests] NO_TIER where no ad is left.
    allowed_count: Array  # [requests] How many ads are allowed in that tier.
    restricted: Array  # [requests] Whether only its candidates are allowed.
    candidate_offsets: Array
    candidates: Array
    exclude_offsets: Array
    exclude: Array


@kernel
def _fingerprint(value: int, salt: int) -> np.uint64:
    return np.uint64(mix(np.uint64(np.int64(value) * 8 + salt + 16)))


@kernel
def group_alike(eligibility: Eligibility, feature_offsets: Array, features: Array, used: int) -> tuple[Array, Array]:
    """Group the requests that have the same eligible ads and the same first `used` features, in any order.

    Returns each request's group, and each group's first request.
    """
    _, audience, _, _, _, restricted, candidate_offsets, candidates, exclude_offsets, exclude = eligibility
    signatures = np.empty(len(audience), np.uint64)
    for row in range(len(audience)):
        signature = _fingerprint(audience[row], 1 if restricted[row] else 0)
        for at in range(candidate_offsets[row], candidate_offsets[row + 1]):
            signature += _fingerprint(candidates[at], 2)
        for at in range(exclude_offsets[row], exclude_offsets[row + 1]):
            signature += _fingerprint(exclude[at], 3)
        for at in range(feature_offsets[row], min(feature_offsets[row] + used, feature_offsets[row + 1])):
            signature += _fingerprint(features[at], 4)
        signatures[row] = signature
    return group_equal(signatures)


@kernel
def shortlists(eligibility: Eligibility, requests: Array, order: Array, shortlist: int) -> tuple[Array, ...]:
    """For each of these requests, return the ads to put to the policy, their count, and how many are eligible.

    The ads are all its eligible candidates or, if it has no list, its first `shortlist` eligible ads in `order`.
    """
    e, tiers, width = eligibility, eligibility.tier, 1
    for row in requests:
        given = e.candidate_offsets[row + 1] - e.candidate_offsets[row]
        width = max(width, min(len(order), given if e.restricted[row] else shortlist))
    ads = np.zeros((len(requests), width), np.int32)
    count, eligible = np.zeros(len(requests), np.int64), np.zeros(len(requests), np.int64)
    used_by = np.full(len(order), -1, np.int32)
    listless = np.full(len(e.allowed), -1, np.int32)  # For each audience, a group with no list of either kind.
    for group in range(len(requests)):
        row = requests[group]
        if not e.restricted[row] and e.exclude_offsets[row] == e.exclude_offsets[row + 1]:
            same = listless[e.audience[row]]
            if same >= 0:
                for entry in range(width):
                    ads[group, entry] = ads[same, entry]
                count[group], eligible[group] = count[same], eligible[same]
                continue
            listless[e.audience[row]] = group
        allowed, tier, total = e.allowed[e.audience[row]], e.request_tier[row], e.allowed_count[row]
        for ad in e.exclude[e.exclude_offsets[row] : e.exclude_offsets[row + 1]]:
            if ad >= 0 and allowed[ad] and e.tier[ad] == tier and used_by[ad] != group:
                used_by[ad] = group
                total -= 1
        taken, listed = 0, ads[group]
        if e.restricted[row]:
            for ad in e.candidates[e.candidate_offsets[row] : e.candidate_offsets[row + 1]]:
                if ad >= 0 and allowed[ad] and e.tier[ad] == tier and used_by[ad] != group:
                    used_by[ad], listed[taken] = group, ad
                    taken += 1
        else:
            most = min(total, shortlist)
            for at in range(len(order)):
                if taken >= most:
                    break
                # Each ad is written in the next place, and keeps it only if it is eligible. A branch would be
                # mispredicted, and unsigned indexes spare Numba the check for ones that count from the end.
                listed[np.uint64(taken)] = own = np.uint32(order[at])
                taken += allowed[own] & (tiers[own] == tier) & (used_by[own] != group)
        count[group], eligible[group] = taken, taken if e.restricted[row] else total
    return ads, count, eligible


@kernel
def is_eligible(eligibility: Eligibility, row: int, ad: int) -> bool:
    e = eligibility
    if ad < 0 or not e.allowed[e.audience[row], ad] or e.tier[ad] != e.request_tier[row]:
        return False
    for at in range(e.exclude_offsets[row], e.exclude_offsets[row + 1]):
        if e.exclude[at] == ad:
            return False
    for at in range(e.candidate_offsets[row], e.candidate_offsets[row + 1]):
        if e.candidates[at] == ad:
            return True
    return not e.restricted[row]
