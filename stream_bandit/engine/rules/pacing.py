"""Spreads each daily budget over the day, and each goal and total budget over its flight.

Each hour is allotted its part of what the earlier hours have left, by the supply that is forecast for it and for the
rest of the day or flight. So one hour's error is shared by all that follow. Workers derive the allotments from the
ledger, and agree on them through any restart.
"""

from typing import Final, NamedTuple

import numpy as np

from stream_bandit.columns.hashing import mix, unit_interval
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.outcomes.accounts import DAILY, GOAL
from stream_bandit.engine.rules.budgets import Budgets, Usage, safe_part
from stream_bandit.engine.rules.supply import Supply
from stream_bandit.engine.state import State
from stream_bandit.evidence import Tally

_EVER, _DAY, _HOUR = range(3)  # The places of these periods in a Usage.
# An ad is let in if it is behind where it should be at the first of these leads, and may then spend up to the
# second. The gap keeps it from stopping in every batch.
_LET_IN_MS, _RUN_TO_MS = 10_000, 70_000
_LAST_LEAD_MS = 60_000  # The last hour runs this much further ahead, since what it leaves is never spent.
# What a flight has not delivered by its end is lost. So it counts on only this share of its later supply, and runs its
# last hour this fast.
_RELIED_ON, _LAST_SPEED = 0.97, 1.15
# So much of the doubtful supply is left out, so that a plan runs ahead until its audience is known. Less is left out
# for a flight, since its later days can make up a shortfall.
_DAY_DOUBT, _FLIGHT_DOUBT = 0.3, 0.1
_NEGLIGIBLE = 0.05  # An hour is the last if all later supply is less than this part of its own.
_MOST_BEHIND = 0.03  # A shortfall above this share of an amount is spread over later hours, not made up at once.
_FLIGHT_BEHIND = 0.25  # A flight makes up this share of an hour's allotment, if that is more.
_FEW_CHARGES = 5
_HOUR_START = 0  # A new plan's columns are the start of its hour, its own start, and what had been used by then.


class Pace(NamedTuple):
    """Where each of `Budgets.plans` stands, in impressions for a goal and in nanos for a budget."""

    room: Array  # What all workers may take at once. It is 0 while the account is ahead of its plan.
    used: Array  # In the whole day or flight.
    short_of_half: Array  # What it lacks of half this hour's allotment, or infinity if the hour has none.


class Pacing:
    scope: Final = "per_worker"

    def __init__(self) -> None:
        self._replanned = Tally(3)  # The plans whose hour this worker planned again partway through.
        self._times = np.zeros(3, np.int64)  # The last three different times that were paced at.

    def pace(self, budgets: Budgets, usage: Usage, unseen: Array, supply: Supply, now: int) -> Pace:
        """Return where each plan stands, given the accounts' usage for all time, the day and the hour.

        `unseen` is [accounts, 2]: the impressions and money that other workers are thought to have added to it.
        """
        (account, limit, amount, ends), hour = budgets.plans, supply.hour
        is_goal, is_flight = limit == GOAL, limit != DAILY
        # An account may have several plans, so each gets a key of its own.
        keys = budgets.keys[account] + (DAILY - limit).astype(np.uint64)
        click, charge = budgets.highest_click_price[account] * ~is_goal, budgets.highest_charge[account] * ~is_goal
        settled = np.where(is_goal[:, None], *(part[account] for part in _net_usage(usage)))
        coming = np.where(is_goal[:, None], unseen[account, :1], usage.coming[account] + unseen[account, 1:])
        used, in_all = (settled + coming)[:, _HOUR], np.where(is_flight, *(settled + coming).T[[_EVER, _DAY]])

        starts = np.maximum(budgets.starts[account], hour.start)
        ends = np.where(is_flight, ends, ends.clip(max=hour.day_end))
        first, end, last = supply.until(account, np.stack([starts, ends.clip(max=hour.end), ends]))
        is_last = last - end <= _NEGLIGIBLE * (end - first).clip(0)
        doubtful = supply.until(account, ends, only_doubtful=True) * np.where(is_flight, _FLIGHT_DOUBT, _DAY_DOUBT)
        later = np.where(is_last, 0, (last - end - doubtful) * np.where(is_flight, _RELIED_ON, 1))
        leads = np.vstack([np.zeros(len(account)), self._leads_ms(now) + _LAST_LEAD_MS * is_last])
        reached, boost = supply.until(account, now + leads), supply.boost[supply.row_of_account[account]]

        def plan(start: Array, used_before: Array) -> tuple[Array, Array]:
            """Return the allotment for the hour's supply after `start`, and the share due now and at each lead."""
            own = (end - start) * boost
            allotted = (amount - (in_all - used) - used_before).clip(0) * _part(own, own + later)
            return allotted, _part((reached - start) * np.where(is_last & is_flight, _LAST_SPEED, 1), end - start)

        if (self._replanned.sums[:, _HOUR_START] != hour.start).any():
            self._replanned = Tally(3)
        _, since, used_before = self._replanned.get(keys).T
        allotted, due_share = plan(np.maximum(supply.until(account, since), first), used_before)
        behind = used_before + allotted * due_share[0] - used
        most = np.maximum(_MOST_BEHIND * amount, is_flight * allotted * np.where(is_last, 1, _FLIGHT_BEHIND))
        if (late := (behind > most) | ((in_all == 0) & (behind > 0))).any():
            since[late], used_before[late] = now, used[late]
            rows = self._replanned.rows(keys[late])
            self._replanned.sums[rows] = np.column_stack([np.full(len(rows), hour.start), since[late], used[late]])
            allotted, due_share = plan(np.maximum(supply.until(account, since), first), used_before)

        # Spend comes in whole charges. Small allotments are rounded at random, or all might come to nothing.
        charge, draw = charge.clip(1), unit_interval(mix(keys + np.uint64(hour.start % 2**63)))
        whole = charge * np.floor(allotted / charge + np.where(allotted < _FEW_CHARGES * charge, draw, 0.5))
        allotted = np.where(is_last, allotted, whole)
        # Clicks come late and by chance. So run a little early, and slow down while the hour's last ones come in.
        due = used_before + np.minimum((allotted + np.sqrt(click * allotted)) * due_share[1:], allotted) - used
        careful = safe_part(used_before + allotted - settled[:, _HOUR], click) - coming[:, _HOUR]
        room = np.where(due[0] > 0, np.where(is_last, due[1], np.minimum(due[1], careful)), 0).clip(0)
        return Pace(room, in_all, np.where(allotted > 0, used_before + allotted / 2 - used, np.inf))

    def save(self, changes_only: bool) -> State:
        return {**self._replanned.save(), "times": self._times}

    def load(self, state: State) -> None:
        self._replanned.add_rows(state["keys"], state["sums"])
        self._times = state.get("times", self._times)

    def _leads_ms(self, now: int) -> Array:
        """Return the two leads. Where requests come at long intervals, an ad may take enough to last until the next."""
        if now != self._times[-1]:
            self._times = np.append(self._times[1:], now)
        interval = np.diff(self._times).min() if self._times[0] else 0
        further = max(0, int(interval) - _RUN_TO_MS)
        return np.array([[_LET_IN_MS + further], [_RUN_TO_MS + further]])


def _net_usage(usage: Usage) -> tuple[Array, Array]:
    """Return the impressions and the spend, less those that are expected never to be rendered."""
    return usage.shown - usage.unshown, usage.spent - usage.unrendered


def _part(part: Array, whole: Array) -> Array:
    return np.where(part < whole, part / np.maximum(whole, 1e-12), 1).clip(0, 1)
