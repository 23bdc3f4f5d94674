"""The ledger's tallies for single days and hours, and when each is forgotten. Their names are series@number."""

from collections import Counter
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.rules.days import HOUR_MS
from stream_bandit.evidence import Ledger, Tally

_DAY_MS = 24 * HOUR_MS
_FIRST_DAY = date(1970, 1, 1).toordinal()
_FORGOTTEN = "limits@forgotten"  # keyed by each day whose spend is gone


class Series(NamedTuple):
    name: str
    width: int
    kept: int  # periods after each one's end
    is_daily: bool = True  # Days are numbered by their ordinals, and hours by their start.

    def tally(self, ledger: Ledger, number: int) -> Tally:
        return ledger.tally(f"{self.name}@{number}", self.width)

    def get(self, ledger: Ledger, number: int, keys: Array) -> Array:
        """As `Tally.get`. Looking does not bring a period into being."""
        if f"{self.name}@{number}" not in ledger.names:
            return np.zeros((len(keys), self.width))
        return self.tally(ledger, number).get(keys)


DAY_SPEND = Series("limits@day", 7, kept=3)
HOUR_SPEND = Series("limits@hour", 7, kept=2, is_daily=False)
TRAFFIC = Series("traffic@day", 48, kept=8)


class _Period(NamedTuple):
    expiry: int
    number: int
    series: Series


@lru_cache(maxsize=4096)
def _period_of(name: str) -> _Period | None:
    prefix, _, suffix = name.rpartition("@")
    for series in (DAY_SPEND, HOUR_SPEND, TRAFFIC):
        if prefix == series.name:
            number = int(suffix)
            start, length = ((number - _FIRST_DAY) * _DAY_MS, _DAY_MS) if series.is_daily else (number, HOUR_MS)
            return _Period(start + (1 + series.kept) * length, number, series)
    return None


def forget_past(ledger: Ledger, now: int) -> None:
    """A period goes when `now` is well past it and enough later ones exist, so a leap of time alone cannot end it."""
    periods = sorted(filter(None, map(_period_of, ledger.names)))
    if not periods or periods[0].expiry > now:
        return
    left = Counter(period.series for period in periods)
    for expiry, number, series in periods:
        if expiry <= now and left[series] > series.kept:
            left[series] -= 1
            ledger.drop(f"{series.name}@{number}")
            if series is DAY_SPEND:
                ledger.tally(_FORGOTTEN, 1).add(np.array([number], np.uint64), 0, np.ones(1))


def is_forgotten(ledger: Ledger, day: int) -> bool:
    """Whether what was spent on that day is no longer known."""
    return _FORGOTTEN in ledger.names and bool(ledger.tally(_FORGOTTEN, 1).get(np.array([day], np.uint64)).any())
