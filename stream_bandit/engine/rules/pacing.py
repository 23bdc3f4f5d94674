"""Spreads each daily budget over the day, in step with the traffic of the days before."""

import numpy as np

from stream_bandit.columns.hashing import key_of
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.rules.accounts import day_keys
from stream_bandit.engine.rules.budgets import DAILY, Budgets
from stream_bandit.engine.rules.days import Days
from stream_bandit.evidence import Ledger, Tally

_SLICES = 48  # of a day
_DAYS_BACK = 7
_LEAD_MS = 60_000
_MOST_BEHIND = 0.03  # of a budget. A larger shortfall is spread over the rest of the day, not made up at once.
_DAY, _BUDGET, _FROM_SHARE, _FROM_USED = range(4)


def _traffic_keys(days: Array) -> Array:
    return day_keys(np.full(len(days), key_of("\0\0traffic")), days)


class Pacing:
    """A plan runs from what had been used when it was made to the whole budget, at the end of the day or flight."""

    def __init__(self, ledger: Ledger, days: Days) -> None:
        self._ledger, self._days = ledger, days
        self.plans = Tally(4)  # This worker's own. A lost plan is simply made again from the present.

    def count_traffic(self, times: Array) -> None:
        for day, rows in self._days.split(times):
            start, end = self._days.start(day), self._days.start(day + 1)
            slices = (times[rows].clip(start, end - 1) - start) * _SLICES // (end - start)
            counts = np.bincount(slices, minlength=_SLICES)[None]
            self._ledger.tally("traffic", _SLICES).merge(_traffic_keys(np.array([day])), counts, shared=False)

    def room(self, budgets: Budgets, used: Array, day: int, now: int) -> Array:
        """How much each account may spend at once: nothing while it is ahead of its plan."""
        room = np.full(len(used), np.inf)
        paced = np.flatnonzero(np.isfinite(budgets.limits[:, DAILY]))
        budget, used = budgets.limits[paced, DAILY], used[paced]
        moments = np.maximum(now, budgets.starts[paced]) + _LEAD_MS * np.arange(3)[:, None]
        shares = np.interp(np.vstack([moments, budgets.ends[paced]]), *self._curve(day))

        rows = self.plans.rows(day_keys(budgets.keys[paced], day))
        plans = self.plans.sums[rows]
        outdated = (plans[:, _DAY] != day) | (plans[:, _BUDGET] != budget) | (plans[:, _FROM_SHARE] > shares[1])
        outdated |= _planned(plans, shares[0], shares[3]) - used > _MOST_BEHIND * budget
        plans[outdated] = np.stack([np.full(len(paced), day), budget, shares[0], used], axis=1)[outdated]
        self.plans.sums[rows] = plans
        if len(self.plans.index) > 8 * len(paced) + 1024:
            self.plans.prune(4 * len(paced))

        # Reaching a little further than the test that lets it in keeps an ad from stopping in every batch.
        behind = used < _planned(plans, shares[1], shares[3])
        room[paced] = np.where(behind, _planned(plans, shares[2], shares[3]) - used, 0)
        return room

    def _curve(self, day: int) -> tuple[Array, Array]:
        """Times through the day, and the share of its requests expected by each. Even where nothing is known."""
        counts = self._ledger.tally("traffic", _SLICES).get(_traffic_keys(np.arange(day - _DAYS_BACK, day)))
        # Counting began partway through the first slice that has any requests.
        known = ((np.cumsum(counts) > counts.ravel()).reshape(counts.shape)) & counts.any(axis=1, keepdims=True)
        weights, days_known = np.ones(_SLICES), known.sum(axis=0)
        if len(slices := np.flatnonzero(days_known)):
            means = (counts * known).sum(axis=0)[slices] / days_known[slices]
            weights = np.interp(np.arange(_SLICES), slices, means, period=_SLICES)
        shares = np.append(0, np.cumsum(weights + weights.mean() / 100 + 1e-9))
        return np.linspace(self._days.start(day), self._days.start(day + 1), _SLICES + 1), shares / shares[-1]


def _planned(plans: Array, share: Array, last_share: Array) -> Array:
    start, used = plans[:, _FROM_SHARE], plans[:, _FROM_USED]
    progress = np.where(share < last_share, (share - start) / np.maximum(last_share - start, 1e-12), 1).clip(0, 1)
    planned: Array = used + (plans[:, _BUDGET] - used) * progress
    return planned
