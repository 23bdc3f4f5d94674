"""Spreads each daily budget over the day's traffic.

Each hour is allotted its part of what the earlier hours have left, by the traffic that is forecast for it and for the
rest of the day or flight. So one hour's error is shared by all that follow. Workers derive the allotments from the
ledger, and agree on them through any restart.
"""

import numpy as np

from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.rules.budgets import DAILY, Budgets, Standing, safe_part
from stream_bandit.engine.rules.days import Hour
from stream_bandit.engine.rules.traffic import Traffic
from stream_bandit.evidence import Tally

_DAY, _HOUR = 1, 2  # among the periods of a standing
# An ad is let in if it is behind where it should be at the first of these leads, and may then spend up to the
# second. The gap keeps it from stopping in every batch.
_LEADS_MS = np.array([[10_000], [70_000]])
_LAST_LEAD_MS = 60_000  # more in the last hour, since what that leaves is never spent
_MOST_BEHIND = 0.03  # of a budget. A larger shortfall is spread over the rest of the day, not made up at once.
_FEW_CHARGES = 5
_OF_HOUR, _SINCE, _USED = range(3)


class Pacing:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self.restarts = Tally(3)  # the accounts whose hour was planned anew partway through, on this worker

    def room(self, budgets: Budgets, standing: Standing, unseen: Array, hour: Hour, now: int) -> Array:
        """What all workers may spend at once on each paced account: nothing while it is ahead of its plan.

        The standing is for the day and the hour. `unseen` is what other workers are thought to have added to it.
        """
        paced, curve = budgets.paced, self._traffic.curve(hour)
        keys, budget, click = budgets.keys[paced], budgets.limits[paced, DAILY], budgets.dearest_click[paced]
        spent, coming = (standing.spent - standing.unlikely)[paced], standing.coming[paced] + unseen[paced, None]
        today, used = (spent + coming)[:, _DAY], (spent + coming)[:, _HOUR]
        starts, last = np.maximum(budgets.starts[paced], hour.start), np.interp(budgets.ends[paced], *curve)
        end = np.minimum(np.interp(hour.end, *curve), last)
        leads = _LEADS_MS + _LAST_LEAD_MS * (end >= last)

        def plan(since: Array, used_before: Array) -> tuple[Array, Array, Array]:
            """What the hour is allotted after `since`, and how far through that it should be now and at each lead."""
            start = np.interp(np.maximum(since, starts), *curve)
            allotted = (budget - (today - used) - used_before).clip(0) * _part(end - start, last - start)
            present = _part(np.interp(now, *curve) - start, end - start)
            return allotted, present, _part(np.interp(now + leads, *curve) - start, end - start)

        if (self.restarts.sums[:, _OF_HOUR] != hour.start).any():
            self.restarts = Tally(3)
        _, since, used_before = self.restarts.get(keys).T
        allotted, present, ahead = plan(since, used_before)
        behind = used_before + allotted * present - used
        if (late := (behind > _MOST_BEHIND * budget) | ((today == 0) & (behind > 0))).any():
            since[late], used_before[late] = now, used[late]
            rows = self.restarts.rows(keys[late])
            self.restarts.sums[rows] = np.column_stack([np.full(len(rows), hour.start), since[late], used[late]])
            allotted, _, ahead = plan(since, used_before)

        # Spend comes in whole charges. Small allotments are rounded by lot, or all might come to nothing.
        charge = budgets.dearest_charge[paced].clip(1)
        lot = unit_interval(mix(keys + np.uint64(hour.start % 2**63)))
        whole = charge * np.floor(allotted / charge + np.where(allotted < _FEW_CHARGES * charge, lot, 0.5))
        allotted = np.where(end < last, whole, allotted)
        # Clicks come late and by chance. So run a little early, and slow down while the hour's last ones come in.
        due = used_before + np.minimum((allotted + np.sqrt(click * allotted)) * ahead, allotted) - used
        careful = safe_part(used_before + allotted - spent[:, _HOUR], click) - coming[:, _HOUR]
        return np.where(due[0] > 0, np.where(end < last, np.minimum(due[1], careful), due[1]), 0).clip(0)


def _part(part: Array, whole: Array) -> Array:
    return np.where(part < whole, part / np.maximum(whole, 1e-12), 1).clip(0, 1)
