"""Bills impressions and clicks, and keeps the sums that limits are checked against.

An account is a campaign, or an ad that has none. It has a row in the ledger's `limits` tally for all time, and
one for each day. Whatever an impression costs belongs to the day of its request.
"""

import numpy as np

from stream_bandit.columns.hashing import MISSING, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.rules.days import Days
from stream_bandit.evidence import Ledger, Tally
from stream_bandit.evidence.ledger import SPEND

# SHOWN and SHOWN_COST include decisions that still wait for a render. AT_STAKE is the cost if every impression
# were clicked, and EXPOSED the part of that whose clicks should have come by now. Money is in nanos.
SHOWN, SHOWN_COST, CLICK_COST, AT_STAKE, EXPOSED = range(5)


def limits_tally(ledger: Ledger) -> Tally:
    return ledger.tally("limits", 5)


def day_keys(accounts: Array, days: Array | int) -> Array:
    keys: Array = mix(accounts + np.asarray(days, np.uint64))
    return keys


class Accounts:
    """Each method takes the ads (as slots), terms and times of some impressions."""

    def __init__(self, catalog: Catalog, ledger: Ledger, days: Days) -> None:
        self._catalog, self._ledger, self._days = catalog, ledger, days

    def reserve(self, ads: Array, terms: Array, times: Array, amounts: Array) -> None:
        """The ads were decided (1), or will never be rendered (-1)."""
        accounts = self._accounts(ads, terms)
        limits_tally(self._ledger).add(accounts, SHOWN, amounts)
        self._add(accounts, times, SHOWN_COST, self._catalog.terms.impression_price[terms] * amounts)

    def stake(self, ads: Array, terms: Array, times: Array) -> None:
        """The ads were decided, and may be clicked."""
        self._add(self._accounts(ads, terms), times, AT_STAKE, self._catalog.terms.click_price[terms].astype(float))

    def bill_impressions(self, ads: Array, terms: Array, times: Array) -> None:
        keys, prices = self._catalog.index.keys[ads], self._catalog.terms
        self._ledger.books.add(keys, SPEND, prices.impression_price[terms].astype(float))
        # An ad's own impressions are read from the books, which also hold those from before it had rules.
        own = keys[prices.campaign[terms] == MISSING]
        limits_tally(self._ledger).add(own, SHOWN, np.full(len(own), -1.0))

    def bill_clicks(self, ads: Array, terms: Array, times: Array) -> None:
        cost = self._catalog.terms.click_price[terms].astype(float)
        self._ledger.books.add(self._catalog.index.keys[ads], SPEND, cost)
        self._add(self._accounts(ads, terms), times, CLICK_COST, cost)

    def expose(self, ads: Array, terms: Array, times: Array, amounts: Array) -> None:
        self._add(self._accounts(ads, terms), times, EXPOSED, self._catalog.terms.click_price[terms] * amounts)

    def _accounts(self, ads: Array, terms: Array) -> Array:
        campaigns = self._catalog.terms.campaign[terms]
        return np.where(campaigns == MISSING, self._catalog.index.keys[ads], campaigns)

    def _add(self, accounts: Array, times: Array, column: int, amounts: Array) -> None:
        if len(rows := np.flatnonzero(amounts)):
            tally, accounts, amounts = limits_tally(self._ledger), accounts[rows], amounts[rows]
            tally.add(accounts, column, amounts)
            tally.add(day_keys(accounts, self._days.of(times[rows])), column, amounts)
