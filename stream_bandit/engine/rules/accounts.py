"""Bills impressions and clicks, and keeps the sums that limits are checked against.

An account is a campaign, or an ad that has none. It has a row of sums for all time, one for each recent day and one
for each recent hour. Whatever an impression costs belongs to the time of its request.
"""

from collections.abc import Sequence

import numpy as np

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.rules.days import Days
from stream_bandit.engine.rules.periods import DAY_SPEND, HOUR_SPEND
from stream_bandit.evidence import Ledger
from stream_bandit.evidence.ledger import IMPRESSIONS, SPEND

# SHOWN and SHOWN_COST include decisions that still wait for a render, and AWAITED_COST is their part. DECIDED_COST
# also has those that never got one. AT_STAKE is the cost if every impression were clicked, and EXPOSED the part of
# that whose clicks should have come by now. Money is in nanos.
SHOWN, SHOWN_COST, AWAITED_COST, DECIDED_COST, CLICK_COST, AT_STAKE, EXPOSED = range(7)
_WIDTH = DAY_SPEND.width
_ALL_TIME = "limits"


def sums_of(ledger: Ledger, accounts: Array, days: Sequence[int], hours: Sequence[int] = ()) -> Array:
    """[accounts, periods, columns] for all time, then for these days, then for the hours with these starts."""
    sums = [ledger.tally(_ALL_TIME, _WIDTH).get(accounts)]
    sums[0][:, SHOWN] += ledger.books.get(accounts)[:, IMPRESSIONS]
    sums += [DAY_SPEND.get(ledger, day, accounts) for day in days]
    return np.stack(sums + [HOUR_SPEND.get(ledger, hour, accounts) for hour in hours], axis=1)


@kernel
def _by_account(
    rows: Array, impressions: tuple[Array, Array, Array], catalog: tuple[Array, Array, Array, Array], columns: int
) -> tuple[Array, Array]:
    """The accounts of these rows, and what they add to the columns whose bits are set."""
    ads, terms, amounts = impressions
    ad_keys, campaign, click_price, impression_price = catalog
    accounts = np.empty(len(rows), np.uint64)
    for at, row in enumerate(rows):
        accounts[at] = ad_keys[ads[row]] if campaign[terms[row]] == MISSING else campaign[terms[row]]
    group, first = group_equal(accounts)
    units = np.zeros((len(first), 3))
    for at, row in enumerate(rows):
        units[group[at], 0] += amounts[row]
        units[group[at], 1] += amounts[row] * impression_price[terms[row]]
        units[group[at], 2] += amounts[row] * click_price[terms[row]]
    keys, sums = np.empty(len(first), np.uint64), np.zeros((len(first), _WIDTH))
    for at, row in enumerate(first):
        keys[at] = accounts[row]
        for column in range(_WIDTH):
            sums[at, column] = units[at, (column > SHOWN) + (column >= CLICK_COST)] * (columns >> column & 1)
    return keys, sums


@kernel
def _add_rows(rows: Array, sums: Array, amounts: Array) -> None:
    for at, row in enumerate(rows):
        for column in range(amounts.shape[1]):
            sums[row, column] += amounts[at, column]


class Accounts:
    """Each method takes the ads (as slots), terms and times of some impressions."""

    def __init__(self, catalog: Catalog, ledger: Ledger, days: Days) -> None:
        self._catalog, self._ledger, self._days = catalog, ledger, days

    def decided(self, ads: Array, terms: Array, times: Array) -> None:
        self._add(
            ads, terms, times, np.ones(len(ads)), 1 << SHOWN | 1 << SHOWN_COST | 1 << DECIDED_COST | 1 << AT_STAKE
        )

    def awaited(self, ads: Array, terms: Array, times: Array, sign: int) -> None:
        """They have begun to wait for a render (1), or have had it (-1)."""
        self._add(ads, terms, times, np.full(len(ads), float(sign)), 1 << AWAITED_COST)

    def lapsed(self, ads: Array, terms: Array, times: Array, signs: Array) -> None:
        self._add(ads, terms, times, -signs, 1 << SHOWN | 1 << SHOWN_COST | 1 << AWAITED_COST)

    def bill_impressions(self, ads: Array, terms: Array, times: Array) -> None:
        keys, prices = self._catalog.index.keys[ads], self._catalog.terms
        self._ledger.books.add(keys, SPEND, prices.impression_price[terms].astype(float))
        # An ad's own impressions are read from the books, which also hold those from before it had rules.
        if len(own := keys[prices.campaign[terms] == MISSING]):
            self._ledger.tally(_ALL_TIME, _WIDTH).add(own, SHOWN, np.full(len(own), -1.0))

    def bill_clicks(self, ads: Array, terms: Array, times: Array) -> None:
        cost = self._catalog.terms.click_price[terms].astype(float)
        self._ledger.books.add(self._catalog.index.keys[ads], SPEND, cost)
        self._add(ads, terms, times, np.ones(len(ads)), 1 << CLICK_COST)

    def expose(self, ads: Array, terms: Array, times: Array, amounts: Array) -> None:
        self._add(ads, terms, times, amounts, 1 << EXPOSED)

    def _add(self, ads: Array, terms: Array, times: Array, amounts: Array, columns: int) -> None:
        if not len(ads):
            return
        ledger, prices = self._ledger, self._catalog.terms
        catalog = self._catalog.index.keys, prices.campaign, prices.click_price, prices.impression_price
        for hour, rows in self._days.split(times):
            keys, sums = _by_account(rows, (ads, terms, amounts), catalog, columns)
            periods = DAY_SPEND.tally(ledger, hour.day), HOUR_SPEND.tally(ledger, hour.start)
            for tally in (ledger.tally(_ALL_TIME, _WIDTH), *periods):
                _add_rows(tally.rows(keys), tally.sums, sums)
