"""Impression limits and budgets: how much room each account has left."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.catalog.rule_columns import ALWAYS, LIMIT_FIELDS
from stream_bandit.engine.outcomes.billing import (
    AT_STAKE,
    AWAITED_COST,
    CLICK_COST,
    DECIDED_COST,
    EXPOSED,
    RESERVED,
    RESERVED_COST,
)

DAILY = 2  # The daily budget's place in LIMIT_FIELDS.
_LEAST_RENDERED = 0.25  # If a lower share of decisions has been rendered, the render topic is more likely lagging.


class ClickForecast(NamedTuple):
    """What to assume about clicks that have not arrived."""

    usual_rate: float  # The click rate of an ad that has no record of its own.
    maturity: float  # The share of exposure that can be relied on.


class Usage(NamedTuple):
    """What the accounts have used. Periods are those of `account_sums`, where all time comes first."""

    shown: Array  # [accounts]
    spent: Array  # [accounts, periods]
    coming: Array  # [accounts, periods] The expected cost of clicks that have not arrived.
    unrendered: Array  # [accounts, periods] The part of `spent` that is expected never to be rendered.
    click_rate: Array  # [accounts]
    expected_cost: Array  # [limited ads] What one more impression is expected to cost.


def limit_columns(days: int) -> list[int]:
    """Return which of LIMIT_FIELDS each column holds, in a table that has a daily budget for each of `days`."""
    return [*range(DAILY), *[DAILY] * days]


def safe_part(left: Array, click: Array) -> Array:
    """Return the highest expected cost of clicks that fits in `left` even if it turns out two deviations higher."""
    safe: Array = np.where(click > 0, (np.sqrt(click + left.clip(0)) - np.sqrt(click)) ** 2, left)
    return safe


def _unrendered(sums: Array) -> Array:
    billed, decided = sums[..., RESERVED_COST] - sums[..., AWAITED_COST], sums[..., DECIDED_COST]
    rendered = np.maximum((billed[:, :1] + 1) / (decided[:, :1] + 1), _LEAST_RENDERED)
    unrendered: Array = np.minimum((sums[..., RESERVED_COST] - rendered * decided).clip(0), sums[..., AWAITED_COST])
    return unrendered


class Budgets:
    """The limited accounts of one version of the catalog. The lowest limit that any ad states binds its campaign."""

    def __init__(self, catalog: Catalog, indexes: Array) -> None:
        """`indexes` are the ad indexes of the active ads."""
        rules, prices = catalog.rules, catalog.prices
        campaigns = prices.campaign[catalog.price[: len(catalog.index)]]
        accounts = np.where(campaigns == MISSING, catalog.index.keys, campaigns)
        # Paused ads count: pausing the one that states a budget must not free the rest of its campaign.
        with_limit = np.flatnonzero(np.minimum.reduce([*rules.limits.T]) < np.inf)
        index = KeyIndex()
        rows = index.add(accounts[with_limit])
        self.keys, self.limits = index.keys, np.full((len(index), len(LIMIT_FIELDS)), np.inf)
        for limit in range(len(LIMIT_FIELDS)):
            np.minimum.at(self.limits[:, limit], rows, rules.limits[with_limit, limit])
        self.paced = np.flatnonzero(self.limits[:, DAILY] < np.inf)  # The accounts that have a daily budget.

        # The limited ads are the active ads of those accounts, and have a numbering of their own.
        found = index.find(accounts[indexes])
        self.active_indexes = np.flatnonzero(found >= 0)
        self.account, limited = found[self.active_indexes], indexes[self.active_indexes]
        numbers = np.arange(len(limited), dtype=np.int32)
        self.members = Ragged.grouped(self.account.astype(np.int32), len(index), numbers)
        self.limited_index = np.full(len(indexes), -1)  # By active index.
        self.limited_index[self.active_indexes] = numbers
        self.has_goal = rules.goal[indexes] > 0  # By active index.
        self.click_price = prices.per_click[catalog.price[limited]].astype(float)
        self._impression_price = prices.per_impression[catalog.price[limited]].astype(float)
        self.highest_click_price = self.highest(self.click_price)
        self.highest_charge = np.maximum(self.highest_click_price, self.highest(self._impression_price))
        self.starts = -self.highest(-rules.flights[limited, 0], -ALWAYS)
        self.ends = self.highest(rules.flights[limited, 1])

    def highest(self, by_ad: Array, least: float = 0.0) -> Array:
        """Return for each account the highest value among its active ads."""
        highest = np.full(len(self.keys), float(least))
        np.maximum.at(highest, self.account, by_ad.astype(float))
        return highest

    def has_limits_of(self, other: "Budgets") -> bool:
        return self is other or (np.array_equal(self.keys, other.keys) and np.array_equal(self.limits, other.limits))

    def usage(self, sums: Array, forecast: ClickForecast) -> Usage:
        """Work out the usage from what `account_sums` gives for `keys`."""
        exposed = sums[..., EXPOSED] * forecast.maturity
        # An uncertain click rate errs high, since money held back can be spent later but overspending is final.
        click = self.highest_click_price.clip(1)
        clicks, exposure = sums[:, 0, CLICK_COST].clip(0) / click, exposed[:, 0].clip(0) / click
        rate = np.minimum((clicks + np.sqrt(clicks) + 1) / (exposure + 1 / forecast.usual_rate), 1)
        coming = (sums[..., AT_STAKE] - exposed).clip(0) * rate[:, None]
        price = self._impression_price + self.click_price * rate[self.account]
        return Usage(
            sums[:, 0, RESERVED],
            sums[..., RESERVED_COST] + sums[..., CLICK_COST],
            coming,
            _unrendered(sums),
            rate,
            price,
        )

    def cost(self, expected_cost: Array, days: int) -> Array:
        """Return [accounts, limit_columns(days)]: the most that one impression is expected to take."""
        return np.column_stack([np.ones(len(self.keys)), *[self.highest(expected_cost)] * (1 + days)])

    def left(self, usage: Usage, days: int) -> Array:
        """Return [accounts, limit_columns(days)]: what has not been charged."""
        used = np.column_stack([usage.shown, usage.spent[:, : 1 + days]])
        left: Array = self.limits[:, limit_columns(days)] - used
        return left

    def room(self, usage: Usage, days: int) -> Array:
        """Return [accounts, limit_columns(days)]: what may still be decided."""
        room, click = self.left(usage, days), self.highest_click_price[:, None]
        money = room[:, 1:]
        money[:] = np.maximum(safe_part(money, click), np.minimum(money, click)) - usage.coming[:, : 1 + days]
        return room.clip(0)
