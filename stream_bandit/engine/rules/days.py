"""The days that daily budgets count in. A day is its date's ordinal, and lasts 23 to 25 hours."""

from datetime import date, datetime, time
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from stream_bandit.columns.kernel import Array

_QUARTER_HOUR = 900_000  # Every zone's midnight falls on one.
_YEAR_9000 = 221_845_392_000_000


def known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("must be an IANA time zone, such as UTC or Europe/Berlin") from None
    return name


class Days:
    def __init__(self, zone: str) -> None:
        self._zone = ZoneInfo(zone)

    def at(self, time_ms: int) -> int:
        return datetime.fromtimestamp(min(max(time_ms, 0), _YEAR_9000) // 1000, self._zone).toordinal()

    def of(self, times: Array) -> Array:
        if (first := self.at(int(times.min()))) == self.at(int(times.max())):
            return np.full(len(times), first)
        quarters, rows = np.unique(times // _QUARTER_HOUR, return_inverse=True)
        return np.array([self.at(quarter * _QUARTER_HOUR) for quarter in quarters.tolist()])[rows]

    def start(self, day: int) -> int:
        return int(datetime.combine(date.fromordinal(day), time(), self._zone).timestamp()) * 1000

    def split(self, times: Array) -> list[tuple[int, Array]]:
        """Each day among these times, with its rows."""
        days = self.of(times)
        distinct = days[:1] if days.min() == days.max() else np.unique(days)
        return [(day, np.flatnonzero(days == day)) for day in distinct.tolist()]
