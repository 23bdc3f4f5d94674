"""The ads' schedules as arrays, read against the wall clock of the deployment's time zone.

When the clocks go forward, the skipped minutes never come. When they go back, the repeated minutes come twice.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.engine.catalog.dayparts import DAY_MINUTES, WEEK_MINUTES, spans_of
from stream_bandit.engine.periods import QUARTER_HOUR_MS, Calendar

_MINUTE_MS = 60_000
_FIRST_MONDAY_MS = 4 * DAY_MINUTES * _MINUTE_MS  # 1 January 1970 was a Thursday.


@lru_cache(maxsize=4096)
def merged_spans(schedule: tuple[str, ...]) -> Array:
    """Return a schedule's spans in minutes of the week, [spans, 2], in order and with no two touching."""
    merged: list[list[int]] = []
    for start, end in sorted(span for entry in schedule for span in spans_of(entry)):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return np.array(merged, np.int16).reshape(-1, 2)


@kernel
def _add_overlaps(covered: Array, rows: Array, spans: Array, pieces: tuple[Array, Array, Array]) -> None:
    """Add to each span's row the milliseconds that it shares with each piece, in the column of that piece."""
    starts, lengths, columns = pieces
    for at, row in enumerate(rows):
        first, last = _MINUTE_MS * np.int64(spans[at, 0]), _MINUTE_MS * np.int64(spans[at, 1])
        for piece, start in enumerate(starts):
            covered[row, columns[piece]] += max(0, min(last, start + lengths[piece]) - max(first, start))


class Schedules:
    """A row for each span of the week in which an ad may run. An ad with no schedule has no rows."""

    def __init__(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self.ads = np.zeros(0, np.int32)  # Each span's ad index.
        self.spans = np.zeros((0, 2), np.int16)  # In minutes of the week. The start is in, and the end is out.

    def minutes_of_week(self, times: Array) -> Array:
        """Return the minute since Monday 00:00 that the wall clock shows at each of these times."""
        return self._since_monday(times) // _MINUTE_MS

    def shares(self, indexes: Array, edges: Array) -> Array:
        """Return the share of each period that lies in each ad's schedule, [ads, periods]. With no schedule it is 1.

        `indexes` are distinct ad indexes. Period i runs from `edges[i]` to `edges[i + 1]`, in epoch milliseconds.
        """
        edges = np.asarray(edges).round().astype(np.int64)
        row_of_ad = np.full(max(indexes.max(initial=0), self.ads.max(initial=0)) + 1, -1)
        row_of_ad[indexes] = np.arange(len(indexes))
        wanted = row_of_ad[self.ads] >= 0
        rows, covered = row_of_ad[self.ads[wanted]], np.tile(np.diff(edges), (len(indexes), 1))
        if len(rows):
            # The clocks never change, and no week ends, within a quarter of an hour.
            quarters = np.arange(edges[0] // QUARTER_HOUR_MS + 1, edges[-1] // QUARTER_HOUR_MS + 1) * QUARTER_HOUR_MS
            cuts = np.union1d(edges, quarters)
            pieces = self._since_monday(cuts[:-1]), np.diff(cuts), np.searchsorted(edges, cuts[:-1], "right") - 1
            covered[rows] = 0
            _add_overlaps(covered, rows, self.spans[wanted], pieces)
        shares: Array = covered / np.diff(edges).clip(1)
        return shares

    def add(self, indexes: Array, schedules: Sequence[Sequence[str]]) -> None:
        """Enter the schedules of ads that have none."""
        if rows := [row for row, schedule in enumerate(schedules) if schedule]:
            spans = [merged_spans(tuple(schedules[row])) for row in rows]
            self.ads = np.concatenate([self.ads, indexes[rows].repeat([len(own) for own in spans])], dtype=np.int32)
            self.spans = np.concatenate([self.spans, *spans])

    def remove(self, indexes: Array) -> None:
        if len(self.ads):
            kept = np.flatnonzero(~np.isin(self.ads, indexes))
            self.ads, self.spans = self.ads[kept], self.spans.take(kept, axis=0)

    def renumber(self, new_index: Array) -> None:
        self.ads = new_index[self.ads].astype(np.int32)

    def _since_monday(self, times: Array) -> Array:
        since: Array = (self._calendar.wall_clock(times) - _FIRST_MONDAY_MS) % (WEEK_MINUTES * _MINUTE_MS)
        return since
