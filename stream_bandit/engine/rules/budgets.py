"""Impression limits and budgets: how much room each account has left."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.rules.accounts import (
    AT_STAKE,
    AWAITED_COST,
    CLICK_COST,
    DECIDED_COST,
    EXPOSED,
    SHOWN,
    SHOWN_COST,
)
from stream_bandit.engine.rules.stated import ALWAYS, METERS

DAILY = 2  # among the METERS
_LEAST_RENDERED = 0.25  # A lower share of decisions is more likely a render topic that lags.


class Outlook(NamedTuple):
    """What to assume about clicks that have not arrived."""

    usual_rate: float  # for an ad with no record of its own
    maturity: float  # the part of the exposure that can be relied on


class Standing(NamedTuple):
    """Where the accounts stand. Periods are those of the sums: all time comes first."""

    shown: Array  # [accounts]
    spent: Array  # [accounts, periods]
    coming: Array  # [accounts, periods] the expected cost of clicks that have not arrived
    unlikely: Array  # [accounts, periods] the part of `spent` that is expected never to be rendered
    rate: Array  # [accounts] of clicks
    price: Array  # [limited ads] what one more impression is expected to cost


def meters_for(days: int) -> list[int]:
    """The meter of each column, in a table that has one for every day."""
    return [*range(DAILY), *[DAILY] * days]


def safe_part(left: Array, click: Array) -> Array:
    """The most expected cost of clicks that fits in `left` along with two standard deviations of it."""
    safe: Array = np.where(click > 0, (np.sqrt(click + left.clip(0)) - np.sqrt(click)) ** 2, left)
    return safe


def _unlikely(sums: Array) -> Array:
    billed, decided = sums[..., SHOWN_COST] - sums[..., AWAITED_COST], sums[..., DECIDED_COST]
    rendered = np.maximum((billed[:, :1] + 1) / (decided[:, :1] + 1), _LEAST_RENDERED)
    unlikely: Array = np.minimum((sums[..., SHOWN_COST] - rendered * decided).clip(0), sums[..., AWAITED_COST])
    return unlikely


class Budgets:
    """The limited accounts of one version of the catalog. The lowest limit that any ad states binds its campaign."""

    def __init__(self, catalog: Catalog, slots: Array) -> None:
        """`slots` are those of the active ads."""
        stated, terms = catalog.stated, catalog.terms
        campaigns = terms.campaign[catalog.terms_of[: len(catalog.index)]]
        accounts = np.where(campaigns == MISSING, catalog.index.keys, campaigns)
        # Paused ads count: pausing the one that states a budget must not free the rest of its campaign.
        stating = np.flatnonzero(np.minimum.reduce([*stated.limits.T]) < np.inf)
        index = KeyIndex()
        rows = index.add(accounts[stating])
        self.keys, self.limits = index.keys, np.full((len(index), len(METERS)), np.inf)
        for meter in range(len(METERS)):
            np.minimum.at(self.limits[:, meter], rows, stated.limits[stating, meter])
        self.paced = np.flatnonzero(self.limits[:, DAILY] < np.inf)

        # The limited ads are the active ones of those accounts.
        found = index.find(accounts[slots])
        self.positions = np.flatnonzero(found >= 0)
        self.account, limited = found[self.positions], slots[self.positions]
        numbers = np.arange(len(limited), dtype=np.int32)
        self.members = Ragged.grouped(self.account.astype(np.int32), len(index), numbers)
        self.limited_at = np.full(len(slots), -1)  # by position
        self.limited_at[self.positions] = numbers
        self.click_price = terms.click_price[catalog.terms_of[limited]].astype(float)
        self._impression_price = terms.impression_price[catalog.terms_of[limited]].astype(float)
        self.dearest_click = self.highest(self.click_price)
        self.dearest_charge = np.maximum(self.dearest_click, self.highest(self._impression_price))
        self.starts = -self.highest(-stated.flights[limited, 0], -ALWAYS)
        self.ends = self.highest(stated.flights[limited, 1])

    def highest(self, by_ad: Array, least: float = 0.0) -> Array:
        """For each account, the highest value among its active ads."""
        highest = np.full(len(self.keys), float(least))
        np.maximum.at(highest, self.account, by_ad.astype(float))
        return highest

    def has_limits_of(self, other: "Budgets") -> bool:
        return self is other or (np.array_equal(self.keys, other.keys) and np.array_equal(self.limits, other.limits))

    def standing(self, sums: Array, outlook: Outlook) -> Standing:
        """From what `sums_of` gives for `keys`."""
        exposed = sums[..., EXPOSED] * outlook.maturity
        # The click rate errs high while it is uncertain: money held back can be spent later, unlike the reverse.
        click = self.dearest_click.clip(1)
        clicks, exposure = sums[:, 0, CLICK_COST].clip(0) / click, exposed[:, 0].clip(0) / click
        rate = np.minimum((clicks + np.sqrt(clicks) + 1) / (exposure + 1 / outlook.usual_rate), 1)
        coming = (sums[..., AT_STAKE] - exposed).clip(0) * rate[:, None]
        price = self._impression_price + self.click_price * rate[self.account]
        return Standing(
            sums[:, 0, SHOWN], sums[..., SHOWN_COST] + sums[..., CLICK_COST], coming, _unlikely(sums), rate, price
        )

    def cost(self, price: Array, days: int) -> Array:
        """[accounts, meters_for(days)] the most that one impression is expected to take."""
        return np.column_stack([np.ones(len(self.keys)), *[self.highest(price)] * (1 + days)])

    def left(self, standing: Standing, days: int) -> Array:
        """[accounts, meters_for(days)] what has not been charged."""
        used = np.column_stack([standing.shown, standing.spent[:, : 1 + days]])
        left: Array = self.limits[:, meters_for(days)] - used
        return left

    def room(self, standing: Standing, days: int) -> Array:
        """[accounts, meters_for(days)] what may still be decided."""
        room, click = self.left(standing, days), self.dearest_click[:, None]
        money = room[:, 1:]
        money[:] = np.maximum(safe_part(money, click), np.minimum(money, click)) - standing.coming[:, : 1 + days]
        return room.clip(0)
