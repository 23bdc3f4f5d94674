"""Impression limits and budgets: how much room each account has left."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import MISSING, keys_of, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.ad import Ad
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.rules.accounts import (
    AT_STAKE,
    CLICK_COST,
    EXPOSED,
    SHOWN,
    SHOWN_COST,
    day_keys,
    limits_tally,
)
from stream_bandit.engine.rules.targeting import flights_of
from stream_bandit.engine.rules.terms import NANOS
from stream_bandit.evidence import Ledger
from stream_bandit.evidence.ledger import IMPRESSIONS

METERS = ("max_impressions", "total_budget_micros", "daily_budget_micros")
DAILY = 2
_UNITS = np.array([1, NANOS, NANOS])


class Outlook(NamedTuple):
    """What to assume about clicks that have not arrived."""

    usual_rate: float  # for an ad with no record of its own
    maturity: float  # the part of the exposure that can be relied on


class Standing(NamedTuple):
    """Where the accounts stand on one day. The last axis is METERS."""

    used: Array  # [accounts, 3] with the expected cost of clicks still to come
    room: Array  # [accounts, 3] what may still be decided
    cost: Array  # [limited ads, 3] what one more impression is expected to take
    unaffordable: Array  # [limited ads, 3] whether less than the price of one click is left


class Budgets:
    """The limited accounts of one version of the catalog. The lowest limit that any ad states binds its campaign."""

    def __init__(self, catalog: Catalog, ads: Sequence[Ad], positions: Array) -> None:
        """`ads` are the active ones with rules, at these positions."""
        # Paused ads count: pausing the one that states a budget must not free the rest of its campaign.
        stating = [ad for ad in catalog.ruled.values() if any(getattr(ad, meter) is not None for meter in METERS)]
        index = KeyIndex()
        rows = index.add(_accounts_and_terms(catalog, stating)[0])
        stated = np.array([[getattr(ad, meter) for meter in METERS] for ad in stating], float).reshape(-1, 3)
        self.keys = index.keys
        self.limits = np.full((len(index), 3), np.inf)
        np.fmin.at(self.limits, rows, stated * _UNITS)

        accounts, terms = _accounts_and_terms(catalog, ads)
        limited = np.flatnonzero(index.find(accounts) >= 0)
        self.positions, self.account = positions[limited], index.find(accounts[limited])
        self._click_price = catalog.terms.click_price[terms[limited]].astype(float)
        self._impression_price = catalog.terms.impression_price[terms[limited]].astype(float)
        self._dearest_click = self.highest(self._click_price)
        starts, ends = flights_of([ads[row] for row in limited.tolist()])
        self.starts, self.ends = -self.highest(-starts, -np.inf), self.highest(ends)

    def highest(self, by_ad: Array, least: float = 0.0) -> Array:
        """For each account, the highest value among its active ads."""
        highest = np.full((len(self.keys), *by_ad.shape[1:]), least)
        np.maximum.at(highest, self.account, by_ad.astype(float))
        return highest

    def has_limits_of(self, other: "Budgets") -> bool:
        return self is other or (np.array_equal(self.keys, other.keys) and np.array_equal(self.limits, other.limits))

    def meter_keys(self, day: int) -> Array:
        return np.stack([self.keys, mix(self.keys), day_keys(self.keys, day)], axis=1)

    def standing(self, ledger: Ledger, day: int, outlook: Outlook) -> Standing:
        tally = limits_tally(ledger)
        sums = tally.get(np.stack([self.keys, day_keys(self.keys, day)], axis=1))
        shown = sums[:, :1, SHOWN] + ledger.books.get(self.keys)[:, IMPRESSIONS, None]
        sums[..., EXPOSED] *= outlook.maturity
        spent = sums[..., SHOWN_COST] + sums[..., CLICK_COST]

        # The click rate errs high while it is uncertain: money held back can be spent later, unlike the reverse.
        click = self._dearest_click[:, None]
        clicks, exposure = (np.maximum(sums[:, :1, column], 0) / click.clip(1) for column in (CLICK_COST, EXPOSED))
        rate = np.minimum((clicks + np.sqrt(clicks) + 1) / (exposure + 1 / outlook.usual_rate), 1)
        coming = np.maximum(sums[..., AT_STAKE] - sums[..., EXPOSED], 0) * rate

        # Clicks to come are a matter of chance too, so two standard deviations of them must also fit.
        left = self.limits[:, 1:] - spent
        safe = np.maximum((np.sqrt(click + left.clip(0)) - np.sqrt(click)) ** 2, np.minimum(left, click))
        room = np.hstack([self.limits[:, :1] - shown, np.where(click > 0, safe, left) - coming])

        price = self._impression_price + self._click_price * rate[self.account, 0]
        unaffordable = np.zeros((len(price), 3), bool)
        unaffordable[:, 1:] = left[self.account].clip(0) < self._click_price[:, None]
        cost = np.stack([np.ones(len(price)), price, price], axis=1)
        return Standing(np.hstack([shown, spent + coming]), room.clip(0), cost, unaffordable)


def _accounts_and_terms(catalog: Catalog, ads: Sequence[Ad]) -> tuple[Array, Array]:
    keys = keys_of([ad.ad_id for ad in ads])
    terms = catalog.terms_of[catalog.index.find(keys)]
    campaigns = catalog.terms.campaign[terms]
    return np.where(campaigns == MISSING, keys, campaigns), terms
