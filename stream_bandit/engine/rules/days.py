"""The days that budgets count in, and the hours they are paced by. A day is its date's ordinal, 23 to 25 hours long."""

from datetime import date, datetime, time
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from stream_bandit.columns.kernel import Array, kernel

HOUR_MS = 3_600_000
_QUARTER_HOUR = 900_000  # Every zone's midnight falls on one.
YEAR_9000 = 221_845_392_000_000


def known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("must be an IANA time zone, such as UTC or Europe/Berlin") from None
    return name


class Hour(NamedTuple):
    """Hours are counted from midnight."""

    start: int
    end: int
    day: int
    day_start: int
    day_end: int


@lru_cache(maxsize=1024)
def _hour_of(quarter: int, zone: ZoneInfo) -> Hour:
    moment = min(max(quarter * _QUARTER_HOUR, 0), YEAR_9000)
    day = datetime.fromtimestamp(moment // 1000, zone).toordinal()
    midnights = (datetime.combine(date.fromordinal(day + later), time(), zone) for later in range(2))
    day_start, day_end = (int(midnight.timestamp()) * 1000 for midnight in midnights)
    start = moment - (moment - day_start) % HOUR_MS
    return Hour(start, min(start + HOUR_MS, day_end), day, day_start, day_end)


@kernel
def _extremes(times: Array) -> tuple[int, int]:
    return times.min(), times.max()


class Days:
    def __init__(self, zone: str) -> None:
        self._zone = ZoneInfo(zone)

    def hour_at(self, time_ms: int) -> Hour:
        return _hour_of(time_ms // _QUARTER_HOUR, self._zone)

    def at(self, time_ms: int) -> int:
        return self.hour_at(time_ms).day

    def split(self, times: Array) -> list[tuple[Hour, Array]]:
        """Each hour among these times, with its rows."""
        earliest, latest = _extremes(times)
        if latest < (hour := self.hour_at(earliest)).end:
            return [(hour, np.arange(len(times)))]
        quarters, quarter = np.unique(times // _QUARTER_HOUR, return_inverse=True)
        starts = np.array([_hour_of(number, self._zone).start for number in quarters.tolist()])[quarter]
        return [(self.hour_at(start), np.flatnonzero(starts == start)) for start in np.unique(starts).tolist()]
