"""The days that budgets count in, the hours that they are paced by, and the ledger's tallies for each.

A day is numbered by its date's ordinal in the deployment's time zone, and is 23 to 25 hours long.
"""

from collections import Counter
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.evidence import Ledger, Tally

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
YEAR_9000 = 221_845_392_000_000
QUARTER_HOUR_MS = 900_000  # Every zone's midnights and clock changes fall on a quarter hour.
_FIRST_DAY = date(1970, 1, 1).toordinal()
_FORGOTTEN_DAYS = "limits@forgotten"  # This tally is keyed by each day whose spend is no longer known.


def known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("must be an IANA time zone, such as UTC or Europe/Berlin") from None
    return name


class Hour(NamedTuple):
    """An hour counted from local midnight, with the day that it belongs to."""

    start: int
    end: int
    day: int
    day_start: int
    day_end: int


@lru_cache(maxsize=1024)
def _hour_of(quarter: int, zone: ZoneInfo) -> Hour:
    moment = min(max(quarter * QUARTER_HOUR_MS, 0), YEAR_9000)
    day = datetime.fromtimestamp(moment // 1000, zone).toordinal()
    midnights = (datetime.combine(date.fromordinal(day + later), time(), zone) for later in range(2))
    day_start, day_end = (int(midnight.timestamp()) * 1000 for midnight in midnights)
    start = moment - (moment - day_start) % HOUR_MS
    return Hour(start, min(start + HOUR_MS, day_end), day, day_start, day_end)


@lru_cache(maxsize=1024)
def _offset_ms(quarter: int, zone: ZoneInfo) -> int:
    moment = datetime.fromtimestamp(min(max(quarter * QUARTER_HOUR_MS, 0), YEAR_9000) // 1000, zone)
    return (moment.utcoffset() or timedelta()) // timedelta(milliseconds=1)


@kernel
def _extremes(times: Array) -> tuple[int, int]:
    return times.min(), times.max()


class Calendar:
    def __init__(self, zone: str) -> None:
        self._zone = ZoneInfo(zone)

    def hour_at(self, time_ms: int) -> Hour:
        return _hour_of(time_ms // QUARTER_HOUR_MS, self._zone)

    def day_at(self, time_ms: int) -> int:
        return self.hour_at(time_ms).day

    def wall_clock(self, times: Array) -> Array:
        """Return what the zone's clocks show at these times, in milliseconds since they showed 1 January 1970."""
        earliest, latest = _extremes(times)
        if earliest // QUARTER_HOUR_MS == latest // QUARTER_HOUR_MS:
            return times + _offset_ms(earliest // QUARTER_HOUR_MS, self._zone)
        quarters, quarter = np.unique(times // QUARTER_HOUR_MS, return_inverse=True)
        shown: Array = times + np.array([_offset_ms(number, self._zone) for number in quarters.tolist()])[quarter]
        return shown

    def split_by_hour(self, times: Array) -> list[tuple[Hour, Array]]:
        """Return each hour among these times, with the rows that fall in it."""
        earliest, latest = _extremes(times)
        if latest < (hour := self.hour_at(earliest)).end:
            return [(hour, np.arange(len(times)))]
        quarters, quarter = np.unique(times // QUARTER_HOUR_MS, return_inverse=True)
        starts = np.array([_hour_of(number, self._zone).start for number in quarters.tolist()])[quarter]
        return [(self.hour_at(start), np.flatnonzero(starts == start)) for start in np.unique(starts).tolist()]


class Series(NamedTuple):
    """A tally for each day or each hour, named series@number."""

    name: str
    width: int
    kept: int  # Each tally is kept for this many periods after its own has ended.
    is_daily: bool = True  # Days are numbered by their ordinals, and hours by their start.

    def tally(self, ledger: Ledger, number: int) -> Tally:
        return ledger.tally(f"{self.name}@{number}", self.width)

    def get(self, ledger: Ledger, number: int, keys: Array) -> Array:
        return ledger.get(f"{self.name}@{number}", self.width, keys)


DAY_SPEND = Series("limits@day", 10, kept=3)
HOUR_SPEND = Series("limits@hour", 10, kept=2, is_daily=False)
TRAFFIC = Series("traffic@day", 48, kept=8)
WINS = Series("traffic@wins", 2, kept=4)


class _Period(NamedTuple):
    expiry: int
    number: int
    series: Series


@lru_cache(maxsize=4096)
def _period_of(tally_name: str) -> _Period | None:
    prefix, _, suffix = tally_name.rpartition("@")
    for series in (DAY_SPEND, HOUR_SPEND, TRAFFIC, WINS):
        if prefix == series.name:
            number = int(suffix)
            start, length = ((number - _FIRST_DAY) * DAY_MS, DAY_MS) if series.is_daily else (number, HOUR_MS)
            return _Period(start + (1 + series.kept) * length, number, series)
    return None


def forget_past_periods(ledger: Ledger, now: int, horizon: int) -> None:
    """Drop the tallies of old periods. Enough later ones must exist too, so that a leap of time alone drops none.

    A day's spend also stays while any of its impressions is after the horizon, since those can still be charged.
    """
    periods = sorted(filter(None, map(_period_of, ledger.names)))
    if not periods or periods[0].expiry > now:
        return
    left = Counter(period.series for period in periods)
    for expiry, number, series in periods:
        is_settled = series is not DAY_SPEND or expiry - (series.kept - 1) * DAY_MS <= horizon
        if expiry <= now and is_settled and left[series] > series.kept:
            left[series] -= 1
            ledger.drop(f"{series.name}@{number}")
            if series is DAY_SPEND:
                ledger.tally(_FORGOTTEN_DAYS, 1).add(np.array([number], np.uint64), 0, np.ones(1))


def is_forgotten(ledger: Ledger, day: int) -> bool:
    """Whether what was spent on that day is no longer known."""
    return _FORGOTTEN_DAYS in ledger.names and bool(ledger.get(_FORGOTTEN_DAYS, 1, np.array([day], np.uint64)).any())
