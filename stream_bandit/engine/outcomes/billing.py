"""Enters outcomes in the books, which hold each ad's impressions, clicks and spend, and in the accounts."""

from collections import Counter
from typing import ClassVar

import numpy as np

from stream_bandit.columns.hashing import MISSING, mix
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.join.events import OutcomeKind, Outcomes
from stream_bandit.engine.join.impressions import AWAITS_RENDER, BY_FLOOR, RATE_OF_CODE
from stream_bandit.engine.outcomes.accounts import (
    ACCOUNTS,
    AWAITED,
    AWAITED_COST,
    CLICK_COST,
    DECIDED,
    DECIDED_COST,
    EXPOSED_COST,
    PREDICTED_COST,
    RESERVED,
    RESERVED_COST,
    WIDTH,
)
from stream_bandit.engine.outcomes.overdelivery import BudgetCap
from stream_bandit.engine.periods import DAY_SPEND, HOUR_SPEND, Calendar
from stream_bandit.evidence import Ledger
from stream_bandit.evidence.ledger import CLICKS, IMPRESSIONS, SPEND

# What each column of an account counts: impressions (0), or their cpm cost (1), cpc price (2) or predicted cost (3).
_UNIT_OF_COLUMN = (0, 1, 1, 1, 2, 3, 3, 0, 0)
# The column of the books that each kind of outcome adds to, and the count of those that the floor chose.
_BOOKED = {OutcomeKind.SHOWN: (IMPRESSIONS, "floor_impressions"), OutcomeKind.CLICKED: (CLICKS, "floor_clicks")}


@kernel
def _book_entries(rows: Array, ads: Array, flags: Array, ad_keys: Array, sign: int) -> tuple[Array, Array, int]:
    """Return the key of each row's ad, the sign as an amount for each, and how many rows the floor chose."""
    keys, amounts, by_floor = np.empty(len(rows), np.uint64), np.empty(len(rows)), 0
    for at in range(len(rows)):
        keys[at], amounts[at] = ad_keys[ads[rows[at]]], sign
        by_floor += flags[rows[at]] & BY_FLOOR != 0
    return keys, amounts, by_floor


@kernel
def _sum_by_account(
    rows: Array, impressions: tuple[Array, ...], catalog: tuple[Array, Array, Array, Array], columns: int
) -> tuple[Array, Array]:
    """Return the accounts of these rows, and what the rows add to the columns whose bits are set in `columns`."""
    ads, prices, rate_codes, amounts = impressions
    ad_keys, campaign, per_click, per_impression = catalog
    accounts = np.empty(len(rows), np.uint64)
    for at, row in enumerate(rows):
        accounts[at] = ad_keys[ads[row]] if campaign[prices[row]] == MISSING else campaign[prices[row]]
    group, first = group_equal(accounts)
    units = np.zeros((len(first), 4))
    for at, row in enumerate(rows):
        units[group[at], 0] += amounts[row]
        units[group[at], 1] += amounts[row] * per_impression[prices[row]]
        units[group[at], 2] += amounts[row] * per_click[prices[row]]
        units[group[at], 3] += amounts[row] * per_click[prices[row]] * RATE_OF_CODE[rate_codes[row]]
    keys, sums = np.empty(len(first), np.uint64), np.zeros((len(first), len(_UNIT_OF_COLUMN)))
    for at, row in enumerate(first):
        keys[at] = accounts[row]
        for column in range(len(_UNIT_OF_COLUMN)):
            sums[at, column] = units[at, _UNIT_OF_COLUMN[column]] * (columns >> column & 1)
    return keys, sums


@kernel
def _sum_charges(
    rows: Array, ads: Array, prices: Array, ad_keys: Array, campaign: Array, cost: Array
) -> tuple[Array, Array, Array]:
    """Return the ad key, the account and the whole cost of each distinct ad and price among these rows."""
    pairs = np.empty(len(rows), np.uint64)
    for at, row in enumerate(rows):
        pairs[at] = mix(np.uint64(ads[row])) + np.uint64(prices[row])
    group, first = group_equal(pairs)
    keys, accounts, amounts = np.empty(len(first), np.uint64), np.empty(len(first), np.uint64), np.zeros(len(first))
    for at, row in enumerate(rows):
        keys[group[at]] = ad_keys[ads[row]]
        accounts[group[at]] = ad_keys[ads[row]] if campaign[prices[row]] == MISSING else campaign[prices[row]]
        amounts[group[at]] += cost[prices[row]]
    return keys, accounts, amounts


class Billing:
    kinds: ClassVar[tuple[OutcomeKind, ...]] = tuple(OutcomeKind)
    takes_corrections: ClassVar[bool] = False

    def __init__(
        self, catalog: Catalog, ledger: Ledger, cap: BudgetCap, counts: Counter[str], calendar: Calendar
    ) -> None:
        self._catalog, self._ledger, self._cap, self._counts, self._calendar = catalog, ledger, cap, counts, calendar

    def apply(self, outcomes: Outcomes) -> None:
        if outcomes.kind in _BOOKED:
            self._book(outcomes, *_BOOKED[outcomes.kind])
        # The books alone are enough for a free impression that has no campaign or goal, and needs no render.
        catalog = self._catalog
        if outcomes.impressions.uses_renders or catalog.prices.has_any or catalog.with_rules:
            awaits_render = outcomes.impressions.has(AWAITS_RENDER, outcomes.rows)
            has_account = awaits_render | (outcomes.column("price") > 0)
            if not has_account.all():
                has_account |= catalog.rules.goal[outcomes.column("ad")] > 0
                outcomes, awaits_render = outcomes.where(has_account), awaits_render[has_account]
            if len(outcomes.rows):
                self._charge(outcomes, awaits_render)

    def _book(self, outcomes: Outcomes, column: int, floor_count: str) -> None:
        table, ad_keys = outcomes.impressions, self._catalog.index.keys
        keys, amounts, by_floor = _book_entries(outcomes.rows, table["ad"], table["flags"], ad_keys, outcomes.sign)
        self._ledger.books.add(keys, column, amounts)
        self._counts[floor_count] += by_floor * outcomes.sign

    def _charge(self, outcomes: Outcomes, awaits_render: Array) -> None:
        catalog, prices = self._catalog, self._catalog.prices
        ads, price, *_ = impressions = tuple(map(outcomes.column, ("ad", "price", "rate", "time")))
        signs = np.full(len(ads), float(outcomes.sign))
        match outcomes.kind:
            case OutcomeKind.DECIDED:
                self._add(impressions, signs, RESERVED, RESERVED_COST, DECIDED, DECIDED_COST, PREDICTED_COST)
                if awaits_render.any():
                    self._add(impressions, signs * awaits_render, AWAITED, AWAITED_COST)
            case OutcomeKind.SHOWN:
                # An ad's own impressions are read from the books, which also hold those from before it had rules.
                if (is_own := prices.campaign[price] == MISSING).any():
                    self._ledger.tally(ACCOUNTS, WIDTH).add(catalog.index.keys[ads[is_own]], RESERVED, -signs[is_own])
                if awaits_render.any():
                    self._add(impressions, -signs * awaits_render, AWAITED, AWAITED_COST)
                self._bill(impressions, prices.per_impression)
            case OutcomeKind.CLICKED:
                self._add(impressions, signs, CLICK_COST)
                self._bill(impressions, prices.per_click)
            case OutcomeKind.AGED:
                assert outcomes.exposure is not None
                self._add(impressions, signs * outcomes.exposure, EXPOSED_COST)
            case OutcomeKind.LAPSED:
                self._add(impressions, -signs, RESERVED, RESERVED_COST, AWAITED, AWAITED_COST)

    def _add(self, impressions: tuple[Array, ...], amounts: Array, *columns: int) -> None:
        """Add to these columns of the impressions' accounts, for all time and for each one's day and hour."""
        ledger, prices, (*own, times) = self._ledger, self._catalog.prices, impressions
        catalog = self._catalog.index.keys, prices.campaign, prices.per_click, prices.per_impression
        for hour, rows in self._calendar.split_by_hour(times):
            keys, sums = _sum_by_account(rows, (*own, amounts), catalog, sum(1 << column for column in columns))
            periods = DAY_SPEND.tally(ledger, hour.day), HOUR_SPEND.tally(ledger, hour.start)
            for tally in (ledger.tally(ACCOUNTS, WIDTH), *periods):
                tally.add_rows(keys, sums)

    def _bill(self, impressions: tuple[Array, ...], cost: Array) -> None:
        """Enter a charge for each impression, given the `cost` by price number, up to each budget."""
        catalog, (ads, price, _, times) = self._catalog, impressions
        if not np.count_nonzero(cost[price]):
            return
        for hour, rows in self._calendar.split_by_hour(times):
            keys, accounts, amounts = _sum_charges(rows, ads, price, catalog.index.keys, catalog.prices.campaign, cost)
            self._ledger.books.add(keys, SPEND, amounts)
            self._cap.apply(keys, accounts, hour.day, amounts)
