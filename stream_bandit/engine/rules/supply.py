"""Forecasts the requests that each paced account could win, so that its plan follows them and not all traffic.

An account's supply in a half hour is the traffic, times the part that its schedule covers, times its win share: the
share of requests that it won at that time of recent days, while nothing held it back. So the win share takes in its
audience, its frequency caps and its rivals' bids alike.
"""

from typing import NamedTuple

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.outcomes.accounts import GOAL
from stream_bandit.engine.periods import DAY_MS, WINS, Hour
from stream_bandit.engine.rules.budgets import Budgets
from stream_bandit.engine.rules.headroom import Headroom
from stream_bandit.engine.rules.traffic import SLICES, Traffic, slice_of
from stream_bandit.evidence import Ledger

_OFFERED, _WON = range(2)  # The columns of WINS, whose keys are an account's plus the number of a slice.
_SLICE_MS, _WEEK = DAY_MS // SLICES, 7 * SLICES
_DAY_WEIGHTS = np.array([4, 4, 2, 1]) / 4  # For today and the days before it.
_ENOUGH_WINS = 100  # One day's slice weighs no more than if it had had this many.
_NEAR = 4
_VARIATION = 0.1  # A win share varies by about this part of itself from one day to the next.
# The present hour is planned for at least this part of the usual win share, in case the audience has moved.
_LEAST_PRESENT = 0.2


class Supply(NamedTuple):
    """The forecast as it stood when an hour began. A row serves one account, and the last row all that have none."""

    hour: Hour
    row_of_account: Array
    cumulative: Array  # [rows, 8 * SLICES + 1] From the day's start, in days of traffic. The last 7 days repeat.
    doubtful: Array  # The part of that which rests on no more than a guess at a later slice's win share.
    boost: Array  # [rows] What the present hour's supply is multiplied by when it is given its allotment.
    measured: Array  # The accounts whose wins are counted. They have the first rows.
    is_scheduled: Array  # [measured accounts, SLICES] Whether the whole of each slice of the day is in the schedule.

    def until(self, accounts: Array, times: Array, only_doubtful: bool = False) -> Array:
        """Return these accounts' supply from the day's start to these times. The two broadcast."""
        hour, rows = self.hour, self.row_of_account[accounts]
        cumulative = self.doubtful if only_doubtful else self.cumulative
        today = (np.minimum(times, hour.day_end) - hour.day_start).clip(0) * (SLICES / (hour.day_end - hour.day_start))
        weeks, later = np.divmod(np.clip(times - hour.day_end, 0, 3650 * DAY_MS) / _SLICE_MS, _WEEK)
        whole = np.minimum(today + later, SLICES + _WEEK - 1).astype(np.int64)
        before, after = cumulative[rows, whole], cumulative[rows, whole + 1]
        weekly = cumulative[rows, -1] - cumulative[rows, SLICES]
        supply: Array = before + (after - before) * (today + later - whole) + weeks * weekly
        return supply


class SupplyForecaster:
    def __init__(self, catalog: Catalog, ledger: Ledger, traffic: Traffic) -> None:
        self._catalog, self._ledger, self._traffic = catalog, ledger, traffic
        self._last: tuple[Budgets, Supply] | None = None

    def supply(self, budgets: Budgets, hour: Hour) -> Supply:
        """Return the forecast for this hour. It reads only earlier hours' counts, so all workers agree on it."""
        if not (self._last and self._last[0] is budgets and self._last[1].hour == hour):
            self._last = budgets, self._forecast(budgets, hour)
        return self._last[1]

    def count_wins(self, headroom: Headroom, hour: Hour) -> None:
        """Note how many requests each account was open for under this headroom, and how many of them it won."""
        budgets, time = headroom.budgets, min(max(headroom.made_at, hour.start), hour.end - 1)
        supply, at = self.supply(budgets, hour), slice_of(time, hour)
        is_open = (headroom.offered > 0) & (budgets.starts <= time) & (time < budgets.ends)
        if len(accounts := supply.measured[supply.is_scheduled[:, at] & is_open[supply.measured]]):
            counts = np.column_stack([headroom.offered[accounts], headroom.taken[accounts, 0]])
            WINS.tally(self._ledger, hour.day).add_rows(budgets.keys[accounts] + np.uint64(at), counts)

    def _forecast(self, budgets: Budgets, hour: Hour) -> Supply:
        plans, rules = budgets.plans, self._catalog.rules
        # Goals come first, and then the largest budgets.
        ranked = plans.account[np.lexsort((-plans.amount, plans.limit != GOAL))]
        measured = ranked[np.sort(np.unique(ranked, return_index=True)[1])][: limits.MAX_AUDIENCES]
        is_restricted = budgets.highest(~np.isin(budgets.ad_indexes, rules.schedules.ads)) == 0
        accounts = np.append(measured, np.setdiff1d(plans.account[is_restricted[plans.account]], measured))
        row_of_account = np.full(len(budgets.keys), len(accounts))
        row_of_account[accounts] = np.arange(len(accounts))

        schedule = np.ones((len(accounts) + 1, SLICES + _WEEK))
        if len(ads := np.flatnonzero((is_restricted & (row_of_account < len(accounts)))[budgets.account])):
            today = np.linspace(hour.day_start, hour.day_end, SLICES + 1)
            edges = np.append(today, hour.day_end + _SLICE_MS * np.arange(1, _WEEK + 1))
            schedule[rows := row_of_account[budgets.account[ads]]] = 0
            np.maximum.at(schedule, rows, rules.schedules.shares(budgets.ad_indexes[ads], edges))

        shares, doubt, boost = np.ones(schedule.shape), np.zeros(schedule.shape), np.ones(len(schedule))
        is_targeted = budgets.highest(~np.isin(budgets.ad_indexes, rules.listing_ads))[measured] == 0
        own = slice(len(measured))
        shares[own], doubt[own], boost[own] = self._shares(budgets.keys[measured], is_targeted, hour)
        supply = schedule * shares * np.tile(self._traffic.shares(hour), 8)
        cumulative, doubtful = (np.pad(part.cumsum(axis=1), ((0, 0), (1, 0))) for part in (supply, supply * doubt))
        return Supply(hour, row_of_account, cumulative, doubtful, boost, measured, schedule[own, :SLICES] == 1)

    def _shares(self, keys: Array, is_targeted: Array, hour: Hour) -> tuple[Array, Array, Array]:
        """Return these accounts' win shares for 8 days over their usual ones, how doubtful each is, and the boosts."""
        slices, present = np.arange(SLICES), slice(slice_of(hour.start, hour), slice_of(hour.end - 1, hour) + 1)
        cells = keys[:, None] + slices.astype(np.uint64)
        counts = np.stack([WINS.get(self._ledger, hour.day - back, cells) for back in range(len(_DAY_WEIGHTS))])
        counts[0, :, present.start :] = 0
        shares, usual, is_known = win_shares(counts[..., _OFFERED], counts[..., _WON])

        # An account that wins every request has all traffic for its audience, unless it names one.
        doubt = np.tile(np.maximum(is_targeted, 1 - usual)[:, None] * ~is_known, 8)
        doubt[:, : present.stop] = 0
        # If the hour just past went much better than the days before it said, this one may too.
        past = slice(max(present.start - 2, 0), present.start)
        offered, won = counts[0, :, past].sum(axis=1).T
        gain = 2 * (won / offered.clip(1) / usual - shares[:, past].sum(axis=1) / max(1, past.stop - past.start))
        boost = np.maximum(np.maximum(gain, _LEAST_PRESENT) / shares[:, present].mean(axis=1), 1)
        return np.tile(shares, 8), doubt, boost


def win_shares(offered: Array, won: Array) -> tuple[Array, Array, Array]:
    """Estimate win shares from counts that are [days, accounts, slices], latest day first.

    Returns each slice's share over the account's usual one, that usual share, and which slices have any counts.
    A slice differs from the rest only as far as chance cannot explain.
    """
    is_known = offered.any(axis=0)
    known = is_known.sum(axis=1).clip(1)
    usual = (won.sum(axis=0) / offered.sum(axis=0).clip(1)).sum(axis=1) / known
    weights = _DAY_WEIGHTS[:, None, None] / np.maximum(offered * usual[:, None] / _ENOUGH_WINS, 1)
    offered, won = (weights * offered).sum(axis=0).clip(1e-9), (weights * won).sum(axis=0)
    usual = (won / offered).sum(axis=1) / known
    is_known &= usual[:, None] > 0  # With no win at all, nothing says when one might come.
    usual = np.where(usual > 0, usual, 1)
    differences = is_known * (won / offered / usual[:, None] - 1)
    noise = is_known * ((1 / usual[:, None] - 1).clip(0) / offered + _VARIATION**2)
    spread = ((differences**2 - noise).sum(axis=1) / known).clip(1e-9)[:, None]
    # Each slice is first averaged with those near it that chance could have made equal to it.
    total, weight = np.zeros((2, *differences.shape))
    for shift in range(-_NEAR, _NEAR + 1):
        other, its_noise, is_other_known = (np.roll(part, shift, axis=1) for part in (differences, noise, is_known))
        alike = is_known * is_other_known * np.exp(-((differences - other) ** 2) / (2 * (noise + its_noise) + 1e-9))
        total, weight = total + alike * other, weight + alike
    return 1 + total / weight.clip(1) * spread / (spread + noise), usual, is_known
