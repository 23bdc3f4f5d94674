"""Enters outcomes in the books, and in the accounts that limits are checked against.

The books hold each ad's impressions, clicks and spend. An account is a campaign, or an ad that has none. It has a
row of sums for all time, one for each recent day and one for each recent hour. Whatever an impression costs belongs
to the time of its request.
"""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.join.events import OutcomeKind, Outcomes
from stream_bandit.engine.join.impressions import AWAITS_RENDER, BY_FLOOR
from stream_bandit.engine.periods import DAY_SPEND, HOUR_SPEND, Calendar
from stream_bandit.evidence import Ledger
from stream_bandit.evidence.ledger import CLICKS, IMPRESSIONS, SPEND

# The columns of an account. Money is in nanos.
RESERVED = 0  # Impressions, with the decisions that still wait for a render.
RESERVED_COST = 1  # The cpm cost of those.
AWAITED_COST = 2  # The part of RESERVED_COST that still waits for a render.
DECIDED_COST = 3  # The cpm cost of all decisions, with those that never got a render.
CLICK_COST = 4  # The cpc cost of the clicks so far.
AT_STAKE = 5  # The cpc cost if every decision were clicked.
EXPOSED = 6  # The part of AT_STAKE whose clicks should have arrived by now.
# What each of those columns counts: impressions (0), their cpm cost (1) or their cpc cost (2).
_UNIT_OF_COLUMN = (0, 1, 1, 1, 2, 2, 2)
ACCOUNTS = "limits"  # The tally of all-time sums.
_WIDTH = DAY_SPEND.width
# The column of the books that each kind of outcome adds to, and the count of those that the floor chose.
_BOOKED = {OutcomeKind.SHOWN: (IMPRESSIONS, "floor_impressions"), OutcomeKind.CLICKED: (CLICKS, "floor_clicks")}


def account_sums(ledger: Ledger, accounts: Array, days: Sequence[int], hours: Sequence[int] = ()) -> Array:
    """Return [accounts, periods, columns] for all time, then these days, then the hours with these starts."""
    sums = [ledger.get(ACCOUNTS, _WIDTH, accounts)]
    sums[0][:, RESERVED] += ledger.books.get(accounts)[:, IMPRESSIONS]
    sums += [DAY_SPEND.get(ledger, day, accounts) for day in days]
    return np.stack(sums + [HOUR_SPEND.get(ledger, hour, accounts) for hour in hours], axis=1)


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
    rows: Array, impressions: tuple[Array, Array, Array], catalog: tuple[Array, Array, Array, Array], columns: int
) -> tuple[Array, Array]:
    """Return the accounts of these rows, and what the rows add to the columns whose bits are set in `columns`."""
    ads, prices, amounts = impressions
    ad_keys, campaign, per_click, per_impression = catalog
    accounts = np.empty(len(rows), np.uint64)
    for at, row in enumerate(rows):
        accounts[at] = ad_keys[ads[row]] if campaign[prices[row]] == MISSING else campaign[prices[row]]
    group, first = group_equal(accounts)
    units = np.zeros((len(first), 3))
    for at, row in enumerate(rows):
        units[group[at], 0] += amounts[row]
        units[group[at], 1] += amounts[row] * per_impression[prices[row]]
        units[group[at], 2] += amounts[row] * per_click[prices[row]]
    keys, sums = np.empty(len(first), np.uint64), np.zeros((len(first), _WIDTH))
    for at, row in enumerate(first):
        keys[at] = accounts[row]
        for column in range(_WIDTH):
            sums[at, column] = units[at, _UNIT_OF_COLUMN[column]] * (columns >> column & 1)
    return keys, sums


class Billing:
    kinds: ClassVar[tuple[OutcomeKind, ...]] = tuple(OutcomeKind)
    takes_corrections: ClassVar[bool] = False

    def __init__(self, catalog: Catalog, ledger: Ledger, counts: Counter[str], calendar: Calendar) -> None:
        self._catalog, self._ledger, self._counts, self._calendar = catalog, ledger, counts, calendar

    def apply(self, outcomes: Outcomes) -> None:
        if outcomes.kind in _BOOKED:
            self._book(outcomes, *_BOOKED[outcomes.kind])
        # The books alone are enough for a free impression that has no campaign and needs no render.
        if outcomes.impressions.uses_renders or self._catalog.prices.has_any:
            awaits_render = outcomes.impressions.has(AWAITS_RENDER, outcomes.rows)
            has_account = awaits_render | (outcomes.column("price") > 0)
            if has_account.all():
                self._charge(outcomes, awaits_render)
            elif has_account.any():
                self._charge(outcomes.where(has_account), awaits_render[has_account])

    def _book(self, outcomes: Outcomes, column: int, floor_count: str) -> None:
        table, ad_keys = outcomes.impressions, self._catalog.index.keys
        keys, amounts, by_floor = _book_entries(outcomes.rows, table["ad"], table["flags"], ad_keys, outcomes.sign)
        self._ledger.books.add(keys, column, amounts)
        self._counts[floor_count] += by_floor * outcomes.sign

    def _charge(self, outcomes: Outcomes, awaits_render: Array) -> None:
        catalog, prices = self._catalog, self._catalog.prices
        ads, price, _ = impressions = outcomes.column("ad"), outcomes.column("price"), outcomes.column("time")
        signs = np.full(len(ads), float(outcomes.sign))
        match outcomes.kind:
            case OutcomeKind.DECIDED:
                self._add(impressions, signs, RESERVED, RESERVED_COST, DECIDED_COST, AT_STAKE)
                if awaits_render.any():
                    self._add(impressions, signs * awaits_render, AWAITED_COST)
            case OutcomeKind.SHOWN:
                keys = catalog.index.keys[ads]
                self._ledger.books.add(keys, SPEND, signs * prices.per_impression[price])
                # An ad's own impressions are read from the books, which also hold those from before it had rules.
                if (is_own := prices.campaign[price] == MISSING).any():
                    self._ledger.tally(ACCOUNTS, _WIDTH).add(keys[is_own], RESERVED, -signs[is_own])
                if awaits_render.any():
                    self._add(impressions, -signs * awaits_render, AWAITED_COST)
            case OutcomeKind.CLICKED:
                self._ledger.books.add(catalog.index.keys[ads], SPEND, signs * prices.per_click[price])
                self._add(impressions, signs, CLICK_COST)
            case OutcomeKind.AGED:
                assert outcomes.exposure is not None
                self._add(impressions, signs * outcomes.exposure, EXPOSED)
            case OutcomeKind.LAPSED:
                self._add(impressions, -signs, RESERVED, RESERVED_COST, AWAITED_COST)

    def _add(self, impressions: tuple[Array, Array, Array], amounts: Array, *columns: int) -> None:
        """Add to these columns of the impressions' accounts, for all time and for each one's day and hour."""
        ledger, prices, (ads, price, times) = self._ledger, self._catalog.prices, impressions
        catalog = self._catalog.index.keys, prices.campaign, prices.per_click, prices.per_impression
        for hour, rows in self._calendar.split_by_hour(times):
            keys, sums = _sum_by_account(rows, (ads, price, amounts), catalog, sum(1 << column for column in columns))
            periods = DAY_SPEND.tally(ledger, hour.day), HOUR_SPEND.tally(ledger, hour.start)
            for tally in (ledger.tally(ACCOUNTS, _WIDTH), *periods):
                tally.add_rows(keys, sums)
