"""Which ads come first. A request is served from the first tier that has an ad for it, and the policy chooses there.

Tiers go by priority. Within one priority, ads with an impression goal come first, then paid ads, then unpriced ones.
"""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel, resized
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.rules.eligibility import NO_TIER, Eligibility, is_eligible
from stream_bandit.engine.rules.targeting import Targeted

_FEW_TIERS = 4  # So few are counted one at a time, which the processor does for many ads at once.
_CLOSED = -2  # This stands in for the tier of an ad that is held back from every request.


@kernel
def _update_counts(counts: Array, targeted: Targeted, old_tier: Array, new_tier: Array) -> None:
    """Bring up to date how many open ads each kind of request has in each tier."""
    table, _, unchanged, known = targeted
    for ad in range(len(new_tier)):
        if old_tier[ad] != new_tier[ad]:
            tier, change = max(old_tier[ad], new_tier[ad]), -1 if new_tier[ad] == _CLOSED else 1
            for kind in range(unchanged):
                counts[kind, tier] += change * table[kind, ad]
    for kind in range(unchanged, known):
        counts[kind] = 0
        if counts.shape[1] <= _FEW_TIERS:
            for tier in range(counts.shape[1]):
                count = np.int32(0)
                for ad in range(len(new_tier)):
                    count += np.int32(table[kind, ad] & (new_tier[ad] == tier))
                counts[kind, tier] = count
        else:
            for ad in range(len(new_tier)):
                if table[kind, ad] and new_tier[ad] != _CLOSED:
                    counts[kind, new_tier[ad]] += 1


@kernel
def _choose_tiers(eligibility: Eligibility, counts: Array) -> None:
    """Fill in each request's tier, and how many ads the rules allow it there."""
    e = eligibility
    excluded_for, excluded = np.full(len(e.tier), -1, np.int32), np.zeros(counts.shape[1], np.int32)
    for row, kind in enumerate(e.audience):
        for at in range(e.exclude_offsets[row], e.exclude_offsets[row + 1]):
            ad = e.exclude[at]
            if ad >= 0 and e.allowed[kind, ad] and e.tier[ad] != _CLOSED and excluded_for[ad] != row:
                excluded_for[ad] = row
                excluded[e.tier[ad]] += 1
        best = 0
        if e.restricted[row]:
            best = len(excluded)
            for at in range(e.candidate_offsets[row], e.candidate_offsets[row + 1]):
                ad = e.candidates[at]
                if ad >= 0 and e.allowed[kind, ad] and e.tier[ad] != _CLOSED and excluded_for[ad] != row:
                    best = min(best, e.tier[ad])
        while best < len(excluded) and counts[kind, best] == excluded[best]:
            best += 1
        e.request_tier[row], e.allowed_count[row] = (best, counts[kind, best]) if best < len(excluded) else (NO_TIER, 0)
        if e.exclude_offsets[row] < e.exclude_offsets[row + 1]:
            excluded[:] = 0


@kernel
def _only_overdue(eligibility: Eligibility, overdue: Ragged) -> tuple[Array, Array, Array]:
    """Return new candidate lists, in which a request that has any eligible overdue ad has only those.

    `overdue` has a row for each request, or one row for all.
    """
    e = eligibility
    restricted, offsets, candidates = e.restricted.copy(), np.zeros_like(e.candidate_offsets), [np.int32(0)][:0]
    for row in range(len(restricted)):
        own = min(row, len(overdue.offsets) - 2)
        for at in range(overdue.offsets[own], overdue.offsets[own + 1]):
            if is_eligible(e, row, overdue.values[at]):
                candidates.append(overdue.values[at])
        if len(candidates) > offsets[row]:
            restricted[row] = True
        else:
            for at in range(e.candidate_offsets[row], e.candidate_offsets[row + 1]):
                candidates.append(e.candidates[at])
        offsets[row + 1] = len(candidates)
    return restricted, offsets, np.array(candidates, np.int32)


class Tiers:
    """Counts each tier's open ads for every kind of request, and keeps the counts as ads are held back or freed."""

    def __init__(self, priority: Array, has_goal: Array, is_paid: Array) -> None:
        """The arguments are by active index."""
        self._priority, self._has_goal = priority, has_goal
        rank = -3 * priority.astype(np.int64) + np.where(has_goal, 0, np.where(is_paid, 1, 2))
        ranks, tier = np.unique(rank, return_inverse=True)
        self._tier = self._open_tier = tier.astype(np.int32)
        self._counts = np.zeros((1, len(ranks)), np.int32)  # [kinds of request, tiers]

    def narrow(self, eligibility: Eligibility, targeted: Targeted, closed: Array, overdue: Ragged) -> Eligibility:
        """Allow each request only its first tier, leaving out the ads that are `closed`.

        Within a tier of goals, the ads that are `overdue` come first. Otherwise an ad that needs most of a narrow
        audience would lose it to one that bids more and could be served anywhere.
        """
        if len(self._counts) < len(targeted.table):
            self._counts = resized(self._counts, len(targeted.table))
        before, self._open_tier = self._open_tier, np.where(closed, np.int32(_CLOSED), self._tier)
        _update_counts(self._counts, targeted, before, self._open_tier)
        request_tier, count = np.empty((2, len(targeted.kinds)), np.int32)
        narrowed = Eligibility(targeted.table, targeted.kinds, self._open_tier, request_tier, count, *eligibility[5:])
        _choose_tiers(narrowed, self._counts)
        if len(overdue.values):
            restricted, offsets, candidates = _only_overdue(narrowed, overdue)
            return narrowed._replace(restricted=restricted, candidate_offsets=offsets, candidates=candidates)
        return narrowed

    def outranked_by(self, winner: int) -> list[str]:
        """Return for each active ad why it would give way to an ad that is eligible, given by active index."""
        causes = [self._priority < self._priority[winner], self._has_goal, self._has_goal[winner]]
        reasons: list[str] = np.select(
            causes, ["priority", "overdue_goals_first", "goals_first"], "paid_ads_first"
        ).tolist()
        return reasons
