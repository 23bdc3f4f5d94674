"""Which ads each request may be shown. Every policy, and the floor, chooses within this."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, kernel


class Eligibility(NamedTuple):
    """Ads are positions among the active ones, -1 for an id that is not. Kernels take this tuple whole."""

    allowed: Array  # [audiences, ads] what the rules allow
    allowed_count: Array  # [audiences]
    audience: Array  # [requests]
    restricted: Array  # [requests] whether only its candidates are allowed
    candidate_offsets: Array
    candidates: Array
    exclude_offsets: Array
    exclude: Array


@kernel
def _add_fingerprints(totals: Array, offsets: Array, values: Array, most: int, salt: int) -> None:
    for row in range(len(totals)):
        for at in range(offsets[row], min(offsets[row] + most, offsets[row + 1])):
            totals[row] += mix(np.uint64(np.int64(values[at]) * 8 + salt + 16))


@kernel
def signatures(eligibility: Eligibility, feature_offsets: Array, features: Array, used: int) -> Array:
    """Equal for requests with the same eligible ads and the same first `used` features, in any order."""
    e = eligibility
    result = np.empty(len(e.audience), np.uint64)
    for row in range(len(result)):
        result[row] = mix(np.uint64(e.audience[row] * 8 + e.restricted[row] + 16))
    _add_fingerprints(result, e.candidate_offsets, e.candidates, len(e.candidates), 2)
    _add_fingerprints(result, e.exclude_offsets, e.exclude, len(e.exclude), 3)
    _add_fingerprints(result, feature_offsets, features, used, 4)
    return result


@kernel
def contenders(eligibility: Eligibility, requests: Array, order: Array, shortlist: int) -> tuple[Array, ...]:
    """For each of these requests: the ads to put to the policy, their count, and how many are eligible.

    Those are all its eligible candidates or, if it has no list, its first `shortlist` eligible ads in `order`.
    """
    e = eligibility
    width = 1
    for row in requests:
        listed = e.candidate_offsets[row + 1] - e.candidate_offsets[row]
        width = max(width, min(len(order), listed if e.restricted[row] else shortlist))
    ads = np.zeros((len(requests), width), np.int32)
    count, eligible = np.zeros(len(requests), np.int64), np.zeros(len(requests), np.int64)
    used_by = np.full(len(order), -1, np.int32)
    for group, row in enumerate(requests):
        allowed = e.allowed[e.audience[row]]
        total = e.allowed_count[e.audience[row]]
        for ad in e.exclude[e.exclude_offsets[row] : e.exclude_offsets[row + 1]]:
            if ad >= 0 and allowed[ad] and used_by[ad] != group:
                used_by[ad] = group
                total -= 1
        pool, most = order, min(total, shortlist)
        if e.restricted[row]:
            pool, most = e.candidates[e.candidate_offsets[row] : e.candidate_offsets[row + 1]], total
        taken = 0
        for ad in pool:
            if taken == most:
                break
            if ad >= 0 and allowed[ad] and used_by[ad] != group:
                used_by[ad] = group
                ads[group, taken] = ad
                taken += 1
        count[group], eligible[group] = taken, taken if e.restricted[row] else total
    return ads, count, eligible


@kernel
def is_eligible(eligibility: Eligibility, row: int, ad: int) -> bool:
    e = eligibility
    if ad < 0 or not e.allowed[e.audience[row], ad]:
        return False
    for at in range(e.exclude_offsets[row], e.exclude_offsets[row + 1]):
        if e.exclude[at] == ad:
            return False
    for at in range(e.candidate_offsets[row], e.candidate_offsets[row + 1]):
        if e.candidates[at] == ad:
            return True
    return not e.restricted[row]
