"""Forecasts the requests that each paced account could win, so that its plan follows them and not all traffic.

An account's supply in a half hour is the traffic, times the part that its schedules and flights cover, times its
win share: the share of requests that it won at that time of recent days, while nothing held it back. So the win share
takes in its audience, its frequency caps and its rivals' bids alike.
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
_SLICE_MS, _WEEK_MS, _LONGEST_FLIGHT_MS = DAY_MS // SLICES, 7 * DAY_MS, 3650 * DAY_MS
_DAY_WEIGHTS = np.array([4, 4, 2, 1]) / 4  # For today and the days before it.
_ENOUGH_WINS = 100  # One day's slice weighs no more than if it had had this many.
_NEAR = 4  # A slice's win share is averaged with those of so many slices on either side.
_VARIATION = 0.1  # A win share varies by about this part of itself from one day to the next.
# The present hour is planned for at least this part of the usual win share, in case the audience has moved.
_LEAST_PRESENT = 0.2


class Supply(NamedTuple):
    """The forecast as it stood when an hour began. A row serves one account, and the last row all that have none."""

    hour: Hour
    row_of_account: Array
    edges: Array  # The times that cut today and the next week into periods: slices, and the present hour's minutes.
    # These are [rows, edges + 1], in days of traffic from the day's start. The last column is for a week further on.
    cumulative: Array
    doubtful: Array  # The part of that which rests on no more than a guess at a later slice's win share.
    boost: Array  # [rows] What the present hour's supply is multiplied by when it is given its allotment.
    measured: Array  # The accounts whose wins are counted. They have the first rows.
    is_running: Array  # [measured accounts, periods] Whether the schedules and flights allow all of each period.

    def period_at(self, times: Array | int) -> Array:
        periods: Array = np.searchsorted(self.edges[1:], times, "right")
        return periods

    def until(self, accounts: Array, times: Array, only_doubtful: bool = False) -> Array:
        """Return these accounts' supply from the day's start to these times. The two broadcast."""
        cumulative, rows = self.doubtful if only_doubtful else self.cumulative, self.row_of_account[accounts]
        at = self.period_at(times := times.clip(self.edges[0], self.edges[0] + _LONGEST_FLIGHT_MS))
        start, end = self.edges[at], np.append(self.edges[1:], self.edges[-1] + _WEEK_MS)[at]
        before, after = cumulative[rows, at], cumulative[rows, at + 1]
        supply: Array = before + (after - before) * (times - start) / (end - start)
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
        if len(accounts := supply.measured[supply.is_running[:, supply.period_at(time)] & is_open[supply.measured]]):
            counts = np.column_stack([headroom.offered[accounts], headroom.taken[accounts, 0]])
            WINS.tally(self._ledger, hour.day).add_rows(budgets.keys[accounts] + np.uint64(at), counts)

    def _forecast(self, budgets: Budgets, hour: Hour) -> Supply:
        plans, rules = budgets.plans, self._catalog.rules
        # Goals come first, and then the largest budgets.
        ranked = plans.account[np.lexsort((-plans.amount, plans.limit != GOAL))]
        measured = ranked[np.sort(np.unique(ranked, return_index=True)[1])][: limits.MAX_AUDIENCES]
        starts, ends = rules.flights[budgets.ad_indexes].T
        runs_throughout = starts <= np.maximum(budgets.starts, hour.start)[budgets.account]
        runs_throughout &= (ends >= budgets.ends[budgets.account]) & ~np.isin(budgets.ad_indexes, rules.schedules.ads)
        has_gaps = budgets.highest(runs_throughout) == 0
        accounts = np.append(measured, np.setdiff1d(plans.account[has_gaps[plans.account]], measured))
        row_of_account = np.full(len(budgets.keys), len(accounts))
        row_of_account[accounts] = np.arange(len(accounts))

        today = np.linspace(hour.day_start, hour.day_end, SLICES + 1)
        slice_edges = np.append(today, hour.day_end + _SLICE_MS * np.arange(1, 7 * SLICES + 1))
        edges = np.union1d(slice_edges, np.arange(hour.start, hour.end, 60_000))
        slices, lengths = np.searchsorted(slice_edges[1:], edges[:-1], "right"), np.diff(edges)
        # The share of each period in which an account has an ad to serve, and the same for the weeks after them all.
        running, running_later = np.ones((2, len(accounts) + 1, len(lengths)))
        if len(ads := np.flatnonzero((has_gaps & (row_of_account < len(accounts)))[budgets.account])):
            rows = row_of_account[budgets.account[ads]]
            scheduled = rules.schedules.shares(budgets.ad_indexes[ads], edges)
            running[rows] = running_later[rows] = 0
            in_flight = np.diff(edges.clip(starts[ads, None], ends[ads, None])) / lengths
            np.maximum.at(running, rows, scheduled * in_flight)
            np.maximum.at(running_later, rows, scheduled * (ends[ads, None] > edges[-1]))

        shares, doubt, boost = np.ones((len(running), SLICES)), np.zeros((len(running), SLICES)), np.ones(len(running))
        is_targeted, own = budgets.highest(~np.isin(budgets.ad_indexes, rules.listing_ads)) == 0, slice(len(measured))
        shares[own], doubt[own], boost[own] = self._shares(budgets.keys[measured], is_targeted[measured], hour)
        winnable = (shares * self._traffic.shares(hour))[:, slices % SLICES] * (lengths / np.diff(slice_edges)[slices])

        def summed(supply: Array) -> Array:
            later_week = (supply * running_later)[:, slices >= SLICES].sum(axis=1)
            return np.column_stack([np.zeros(len(supply)), supply * running, later_week]).cumsum(axis=1)

        doubtful = winnable * doubt[:, slices % SLICES] * (edges[:-1] >= hour.end)
        return Supply(
            hour, row_of_account, edges, summed(winnable), summed(doubtful), boost, measured, running[own] == 1
        )

    def _shares(self, keys: Array, is_targeted: Array, hour: Hour) -> tuple[Array, Array, Array]:
        """Return these accounts' win shares by slice over their usual ones, how doubtful each is, and the boosts."""
        slices, present = np.arange(SLICES), slice(slice_of(hour.start, hour), slice_of(hour.end - 1, hour) + 1)
        cells = keys[:, None] + slices.astype(np.uint64)
        counts = np.stack([WINS.get(self._ledger, hour.day - back, cells) for back in range(len(_DAY_WEIGHTS))])
        counts[0, :, present.start :] = 0
        shares, usual, is_known = win_shares(counts[..., _OFFERED], counts[..., _WON])

        # An account that wins every request has all traffic for its audience, unless it has targeting.
        doubt = np.maximum(is_targeted, 1 - usual)[:, None] * ~is_known
        # If the hour just past went much better than the days before it said, this one may too. The shares already
        # hold about half of that difference, so it is doubled.
        past = slice(max(present.start - 2, 0), present.start)
        offered, won = counts[0, :, past].sum(axis=1).T
        gain = 2 * (won / offered.clip(1) / usual - shares[:, past].sum(axis=1) / max(1, past.stop - past.start))
        boost = np.maximum(np.maximum(gain, _LEAST_PRESENT) / shares[:, present].mean(axis=1), 1)
        return shares, doubt, boost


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
    # A slice with many requests and no win is sure to be low, so chance is judged by its own wins where they are fewer.
    expected = offered * usual[:, None]
    chance = (1 - usual[:, None]).clip(0) * np.minimum(expected, won + 2) / expected**2
    noise = is_known * (chance + (_VARIATION * (1 + differences)) ** 2)
    spread = ((differences**2 - noise).sum(axis=1) / known).clip(1e-9)[:, None]
    # Each slice is first averaged with those near it that chance could have made equal to it.
    total, weight = np.zeros((2, *differences.shape))
    for shift in range(-_NEAR, _NEAR + 1):
        other, its_noise, is_other_known = (np.roll(part, shift, axis=1) for part in (differences, noise, is_known))
        alike = is_known * is_other_known * np.exp(-((differences - other) ** 2) / (2 * (noise + its_noise) + 1e-9))
        total, weight = total + alike * other, weight + alike
    shares = 1 + total / weight.clip(1) * spread / (spread + noise)
    return shares.clip(1e-6), usual, is_known
