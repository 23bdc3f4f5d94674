"""Spreads each daily budget over the day's traffic.

Each hour is allotted its part of what the earlier hours have left, by the traffic that is forecast for it and for the
rest of the day or flight. So one hour's error is shared by all that follow. Workers derive the allotments from the
ledger, and agree on them through any restart.
"""

from typing import Final

import numpy as np

from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.periods import Hour
from stream_bandit.engine.rules.budgets import DAILY, Budgets, Usage, safe_part
from stream_bandit.engine.rules.traffic import Traffic
from stream_bandit.engine.state import State
from stream_bandit.evidence import Tally

_DAY, _HOUR = 1, 2  # The places of these periods in a Usage.
# An ad is let in if it is behind where it should be at the first of these leads, and may then spend up to the
# second. The gap keeps it from stopping in every batch.
_LEADS_MS = np.array([[10_000], [70_000]])
_LAST_LEAD_MS = 60_000  # The last hour runs this much further ahead, since what it leaves is never spent.
_MOST_BEHIND = 0.03  # A shortfall above this share of a budget is spread over the day, not made up at once.
_FEW_CHARGES = 5
_OF_HOUR, _SINCE, _USED = range(3)


class Pacing:
    scope: Final = "per_worker"

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._replanned = Tally(3)  # The accounts whose hour this worker planned again partway through.

    def room(self, budgets: Budgets, usage: Usage, unseen: Array, hour: Hour, now: int) -> Array:
        """Return what all workers may spend at once on each paced account, which is 0 while it is ahead of its plan.

        The usage is for the day and the hour. `unseen` is what other workers are thought to have added to it.
        """
        paced, curve = budgets.paced, self._traffic.curve(hour)
        keys, budget, click = budgets.keys[paced], budgets.limits[paced, DAILY], budgets.highest_click_price[paced]
        spent, coming = (usage.spent - usage.unrendered)[paced], usage.coming[paced] + unseen[paced, None]
        today, used = (spent + coming)[:, _DAY], (spent + coming)[:, _HOUR]
        starts, last = np.maximum(budgets.starts[paced], hour.start), np.interp(budgets.ends[paced], *curve)
        end = np.minimum(np.interp(hour.end, *curve), last)
        leads = _LEADS_MS + _LAST_LEAD_MS * (end >= last)

        def plan(since: Array, used_before: Array) -> tuple[Array, Array, Array]:
            """Return the hour's allotment after `since`, and the share of it due now and at each lead."""
            start = np.interp(np.maximum(since, starts), *curve)
            allotted = (budget - (today - used) - used_before).clip(0) * _part(end - start, last - start)
            present = _part(np.interp(now, *curve) - start, end - start)
            return allotted, present, _part(np.interp(now + leads, *curve) - start, end - start)

        if (self._replanned.sums[:, _OF_HOUR] != hour.start).any():
            self._replanned = Tally(3)
        _, since, used_before = self._replanned.get(keys).T
        allotted, present, ahead = plan(since, used_before)
        behind = used_before + allotted * present - used
        if (late := (behind > _MOST_BEHIND * budget) | ((today == 0) & (behind > 0))).any():
            since[late], used_before[late] = now, used[late]
            rows = self._replanned.rows(keys[late])
            self._replanned.sums[rows] = np.column_stack([np.full(len(rows), hour.start), since[late], used[late]])
            allotted, _, ahead = plan(since, used_before)

        # Spend comes in whole charges. Small allotments are rounded at random, or all might come to nothing.
        charge = budgets.highest_charge[paced].clip(1)
        draw = unit_interval(mix(keys + np.uint64(hour.start % 2**63)))
        whole = charge * np.floor(allotted / charge + np.where(allotted < _FEW_CHARGES * charge, draw, 0.5))
        allotted = np.where(end < last, whole, allotted)
        # Clicks come late and by chance. So run a little early, and slow down while the hour's last ones come in.
        due = used_before + np.minimum((allotted + np.sqrt(click * allotted)) * ahead, allotted) - used
        careful = safe_part(used_before + allotted - spent[:, _HOUR], click) - coming[:, _HOUR]
        return np.where(due[0] > 0, np.where(end < last, np.minimum(due[1], careful), due[1]), 0).clip(0)

    def save(self, changes_only: bool) -> State:
        return {"keys": self._replanned.keys, "sums": self._replanned.sums}

    def load(self, state: State) -> None:
        self._replanned.add_rows(state["keys"], state["sums"])


def _part(part: Array, whole: Array) -> Array:
    return np.where(part < whole, part / np.maximum(whole, 1e-12), 1).clip(0, 1)
