"""Impression limits, goals and budgets: how much room each account has left."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.catalog.rule_columns import ALWAYS
from stream_bandit.engine.outcomes.accounts import (
    AWAITED,
    AWAITED_COST,
    CLICK_COST,
    DAILY,
    DECIDED,
    DECIDED_COST,
    EXPOSED_COST,
    GOAL,
    MOST_IMPRESSIONS,
    PREDICTED_COST,
    RESERVED,
    RESERVED_COST,
    TOTAL,
    WRITTEN_OFF,
    accounts_of,
    lowest_limits,
)

# The least share of decisions that is expected to be rendered, before any has lapsed and after. Before the first lapse,
# a low share more likely means that the renders are on their way.
_LEAST_RENDERED = 0.25, 0.02
_MOST_AT_STAKE = 0.8  # Clicks to come are allowed this share of what is left, in case their rate is underestimated.
_MOST_UNSPENT = 0.03  # A remainder above this share of a budget is spent, even if it is less than a click's price.


class Forecast(NamedTuple):
    """What to assume about the clicks and renders that have not arrived."""

    rates: Array  # [limited ads] Each one's click rate over all requests.
    surprise: Array  # [accounts] What predicted click rates are multiplied by.
    maturity: float  # The share of exposure that can be relied on.
    renders_stopped: bool


class Usage(NamedTuple):
    """What the accounts have used. All but the last field are [accounts, periods], as `account_sums` has them."""

    shown: Array  # With the decisions that still wait for a render.
    unshown: Array  # The part of `shown` that is expected never to be rendered.
    spent: Array
    unrendered: Array  # The same part of `spent`.
    coming: Array  # The expected cost of clicks that have not arrived.
    expected_cost: Array  # [limited ads] What one more impression is expected to cost.


class Plans(NamedTuple):
    """The amounts that are spread over time, a row each: goals, total budgets that have an end, and daily budgets."""

    account: Array
    limit: Array  # GOAL, TOTAL or DAILY
    amount: Array
    ends: Array


def limit_columns(days: int) -> list[int]:
    """Return which of LIMIT_FIELDS each column holds, in a table that has a daily budget for each of `days`."""
    return [*range(DAILY), *[DAILY] * days]


def safe_part(left: Array, click: Array) -> Array:
    """Return the highest expected cost of clicks that fits in `left` even if it turns out two deviations higher."""
    safe: Array = np.where(click > 0, (np.sqrt(click + left.clip(0)) - np.sqrt(click)) ** 2, left)
    return safe


def _never_rendered(reserved: Array, awaited: Array, decided: Array) -> Array:
    """Return how much of what is awaited will not be rendered, if the rendered share stays as it has been."""
    least = np.where(decided[:, :1] > reserved[:, :1], _LEAST_RENDERED[1], _LEAST_RENDERED[0])
    share = ((reserved[:, :1] - awaited[:, :1] + 1) / (decided[:, :1] + 1)).clip(least, 1)
    never: Array = np.minimum((reserved - share * decided).clip(0), awaited.clip(0))
    return never


class Budgets:
    """The limited accounts of one version of the catalog. The lowest limit that any ad states binds its campaign."""

    def __init__(self, catalog: Catalog, indexes: Array) -> None:
        """`indexes` are the ad indexes of the active ads."""
        rules, prices, accounts = catalog.rules, catalog.prices, accounts_of(catalog)
        index, stated = lowest_limits(catalog, accounts)
        self.keys, self.goal, self._most_impressions = index.keys, stated[:, GOAL], stated[:, MOST_IMPRESSIONS]
        # A goal is a limit too, so it shares a column with max_impressions. These are [accounts, LIMIT_FIELDS].
        self.limits = np.column_stack([np.minimum(self._most_impressions, self.goal), stated[:, TOTAL:GOAL]])
        self.daily = np.flatnonzero(self.limits[:, DAILY] < np.inf)  # The accounts that have a daily budget.

        # The limited ads are the active ads of those accounts, and have a numbering of their own.
        found = index.find(accounts[indexes])
        self.active_indexes = np.flatnonzero(found >= 0)
        self.account, self.ad_indexes = found[self.active_indexes], (limited := indexes[self.active_indexes])
        numbers = np.arange(len(limited), dtype=np.int32)
        self.members = Ragged.grouped(self.account.astype(np.int32), len(index), numbers)
        self.limited_index = np.full(len(indexes), -1)  # By active index.
        self.limited_index[self.active_indexes] = numbers
        self.has_goal = np.append(self.goal < np.inf, False)[found]  # By active index.
        self.click_price = prices.per_click[catalog.price[limited]].astype(float)
        self.impression_price = prices.per_impression[catalog.price[limited]].astype(float)
        self.has_cpc = bool(self.click_price.any())
        self.highest_click_price = self.highest(self.click_price)
        self.highest_charge = np.maximum(self.highest_click_price, self.highest(self.impression_price))
        self.starts = -self.highest(-rules.flights[limited, 0], -ALWAYS)
        self.ends = self.highest(rules.flights[limited, 1])

        # A goal is due when the last ad that states it ends, though others in its campaign may run on.
        goal_ends, stating = np.zeros(len(index)), np.flatnonzero(rules.goal > 0)
        np.maximum.at(goal_ends, index.find(accounts[stating]), rules.flights[stating, 1].astype(float))
        ends = np.column_stack([self.ends] * GOAL + [np.minimum(goal_ends, self.ends)])
        is_paced = (stated < np.inf) & (self.members.lengths > 0)[:, None]
        is_paced[:, MOST_IMPRESSIONS] = False
        is_paced[:, TOTAL] &= self.ends < ALWAYS
        account, limit = np.nonzero(is_paced)
        self.plans = Plans(account, limit, stated[is_paced], ends[is_paced])

    def highest(self, by_ad: Array, least: float = 0.0) -> Array:
        """Return for each account the highest value among its active ads."""
        highest = np.full(len(self.keys), float(least))
        np.maximum.at(highest, self.account, by_ad.astype(float))
        return highest

    def has_limits_of(self, other: "Budgets") -> bool:
        return self is other or (np.array_equal(self.keys, other.keys) and np.array_equal(self.limits, other.limits))

    def usage(self, sums: Array, forecast: Forecast) -> Usage:
        """Work out the usage from what `account_sums` gives for `keys`."""
        unshown = unrendered = np.zeros(sums.shape[:2])
        if not forecast.renders_stopped and sums[:, 0, [AWAITED, AWAITED_COST]].any():
            unshown = _never_rendered(sums[..., RESERVED], sums[..., AWAITED], sums[..., DECIDED])
            unrendered = _never_rendered(sums[..., RESERVED_COST], sums[..., AWAITED_COST], sums[..., DECIDED_COST])
        spent = sums[..., RESERVED_COST] + sums[..., CLICK_COST] - sums[..., WRITTEN_OFF]
        unexposed = (sums[..., PREDICTED_COST] - sums[..., EXPOSED_COST] * forecast.maturity).clip(0)
        price = self.impression_price + self.click_price * forecast.rates * forecast.surprise[self.account]
        return Usage(sums[..., RESERVED], unshown, spent, unrendered, unexposed * forecast.surprise[:, None], price)

    def cost(self, expected_cost: Array, days: int) -> Array:
        """Return [accounts, limit_columns(days)]: the most that one impression is expected to take."""
        return np.column_stack([np.ones(len(self.keys)), *[self.highest(expected_cost)] * (1 + days)])

    def left(self, usage: Usage, days: int) -> Array:
        """Return [accounts, limit_columns(days)]: what has not been charged.

        A goal counts only the decisions that are expected to be rendered, or it would be missed by those that are not.
        """
        impressions = np.minimum(self._most_impressions, self.goal + np.floor(usage.unshown[:, 0])) - usage.shown[:, 0]
        return np.column_stack([impressions, self.limits[:, limit_columns(days)[1:]] - usage.spent[:, : 1 + days]])

    def is_too_little(self, left: Array, limit: int) -> Array:
        """Return for each limited ad whether what is `left` of this budget is too little to serve it for a click."""
        own, budget = left[self.account, limit].clip(0), self.limits[self.account, limit]
        too_little: Array = (own < self.click_price) & ((own <= _MOST_UNSPENT * budget) | (budget < self.click_price))
        return too_little

    def room(self, usage: Usage, days: int) -> Array:
        """Return [accounts, limit_columns(days)]: what may still be decided."""
        room, click = self.left(usage, days), self.highest_click_price[:, None]
        money = room[:, 1:]
        safe = np.where(click > 0, np.minimum(safe_part(money, click), _MOST_AT_STAKE * money), money)
        money[:] = np.maximum(safe, np.minimum(money, click)) - usage.coming[:, : 1 + days]
        return room.clip(0)
