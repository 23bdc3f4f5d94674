"""Frees the state of removed ads and old prices once a day, so that memory does not grow with every ad ever served.

An ad's index and a price go as soon as no impression refers to them. An ad's or campaign's rows in the ledger go when
it has been out of the catalog for `limits.REMOVED_AD_DAYS`.
"""

from typing import Final

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.kernel import Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.event_time import EventTime
from stream_bandit.engine.join.impressions import OpenImpressions
from stream_bandit.engine.outcomes.accounts import ACCOUNTS, WIDTH
from stream_bandit.engine.periods import DAY_MS
from stream_bandit.engine.rules.frequency_log import FrequencyLog
from stream_bandit.engine.state import State
from stream_bandit.evidence import Ledger
from stream_bandit.evidence.ledger import FREED_TOTALS, ONLY_ROW

_DAYS_ABSENT = "books@absent"  # This tally counts the days that each ad or campaign has been out of the catalog.
_MOST_DAYS_AT_ONCE = 7  # A longer leap of time may be a wrong clock.


class Retention:
    scope: Final = "per_worker"

    def __init__(
        self, time: EventTime, catalog: Catalog, ledger: Ledger, impressions: OpenImpressions, caps: FrequencyLog
    ) -> None:
        self._time, self._catalog, self._ledger = time, catalog, ledger
        self._impressions, self._caps = impressions, caps
        self._last_day: int | None = None

    def days_passed(self) -> int:
        """Return how many days of event time have begun since the last call that returned any.

        The number is negative when time has gone back, so that the days of a wrong clock are taken off again.
        """
        if self._time.now // DAY_MS == self._last_day or (day := self._time.certain // DAY_MS) < 0:
            return 0
        last = day if self._last_day is None else self._last_day
        if day == last - 1:  # Sources that are hours apart disagree about the day around midnight.
            return 0
        self._last_day = day
        return min(day - last, _MOST_DAYS_AT_ONCE)

    def ledger_change(self, days: int) -> Arrays:
        """Return the change that counts these days of absence, and subtracts the rows of those absent too long.

        Call this before `compact_catalog`, while the catalog still knows of every ad that it held during the day.
        """
        ledger, change, catalog = self._ledger, Ledger(), self._catalog
        tallies = {"ads": ledger.ads, "books": ledger.books, ACCOUNTS: ledger.tally(ACCOUNTS, WIDTH)}
        absence = ledger.tally(_DAYS_ABSENT, 1)
        keys = np.unique(np.concatenate([tally.keys for tally in (*tallies.values(), absence)]))
        is_absent = KeyIndex(np.append(catalog.index.keys, catalog.prices.campaign)).find(keys) < 0
        before = absence.get(keys)[:, 0]
        after = is_absent * np.where(before > 0, np.maximum(before + days, 1), 1)
        # The limit must have been reached on an earlier day, so that one leap of time cannot free anything.
        is_freed = (before >= limits.REMOVED_AD_DAYS) & (after > before)
        after[is_freed] = 0
        change.tally(_DAYS_ABSENT, 1).add(keys[after != before], 0, (after - before)[after != before])
        for name, tally in tallies.items():
            freed = keys[is_freed][tally.index.find(keys[is_freed]) >= 0]
            change.tally(name, tally.sums.shape[1]).add_rows(freed, -tally.get(freed))
        totals = np.append(-change.ads.sums.sum(axis=0), len(change.ads.keys))
        change.tally(FREED_TOTALS, 4).add_rows(ONLY_ROW, totals[None])
        return change.save() if len(change.tally(_DAYS_ABSENT, 1).keys) else {}

    def compact_catalog(self) -> None:
        """Renumber ads and prices. No decision or unsaved row may be holding the old numbers."""
        self._caps.sweep(self._time.certain)
        ad, price = self._impressions["ad"], self._impressions["price"]
        if renumbered := self._catalog.compact([ad], [price]):
            new_index, new_price = renumbered
            ad[:], price[:] = new_index[ad], new_price[price]

    def save(self, changes_only: bool) -> State:
        return {"last_day": self._last_day}

    def load(self, state: State) -> None:
        self._last_day = state["last_day"]
