"""Finds whether a log was saved before its last clicks had arrived.

Its last rows would then look like misses, and more so for ads whose clicks are slow.
"""

import numpy as np

from stream_bandit.backtest.log import NEVER
from stream_bandit.columns.kernel import Array

_FIRST_DELAYS = 10_000  # The earliest rows have had the longest to be clicked.
_RECENT_CLICKS = 200
# The last click of a complete log leaves about 1 more to be expected, and this many once in 3,000 logs.
_MOST_EXPECTED = 8
_BINS = 1024
_STEEP_FALL, _FALL_Z = 0.75, 4


class Arrivals:
    """Takes a log's rows in time order."""

    def __init__(self, rows: int) -> None:
        self._delays = self._recent = np.empty(0, np.int64)
        self._rows_per_bin, self._done, self._end = -(-rows // _BINS), 0, 0
        self._clicks, self._starts = np.zeros(_BINS), np.zeros(_BINS, np.int64)

    def add(self, time: Array, click_time: Array) -> None:
        clicked = np.flatnonzero(click_time != NEVER)
        if len(self._delays) < _FIRST_DELAYS:
            self._delays = np.append(self._delays, click_time[clicked] - time[clicked])
        self._recent = np.append(self._recent, time[clicked])[-_RECENT_CLICKS:]
        self._clicks += np.bincount((self._done + clicked) // self._rows_per_bin, minlength=_BINS)
        starts = np.arange(-self._done % self._rows_per_bin, len(time), self._rows_per_bin)
        self._starts[(self._done + starts) // self._rows_per_bin] = time[starts]
        self._done, self._end = self._done + len(time), int(time[-1])

    def unsettled_from(self, saved_at: int, window_ms: int, has_click_times: bool) -> int | None:
        """Return the time from which rows evidently lack some of their clicks, or None if the log looks complete.

        `saved_at` is the latest time in the file.
        """
        if has_click_times:
            return self._by_delays(saved_at) if len(self._recent) > 1 else None
        return self._by_falling_rate(saved_at, window_ms)

    def _by_delays(self, saved_at: int) -> int | None:
        clicks_per_ms = (len(self._recent) - 1) / max(1, self._end - int(self._recent[0]))
        # At that pace, this many clicks would have come after the file's latest time. It holds none.
        expected = clicks_per_ms * np.maximum(self._delays - (saved_at - self._end), 0).mean()
        return saved_at - int(np.quantile(self._delays, 0.99)) if expected > _MOST_EXPECTED else None

    def _by_falling_rate(self, saved_at: int, window_ms: int) -> int | None:
        """Compare ever longer tails of the log, within the window, with the rows just before them."""
        bins, found = -(-self._done // self._rows_per_bin), None
        for length in (1 << power for power in range(_BINS.bit_length())):
            first, start = bins - length, max(0, bins - 4 * length)
            if first < length or saved_at - self._starts[first] > window_ms:
                break
            late, early = self._clicks[first:].sum(), self._clicks[start:first].sum()
            share = (self._done - first * self._rows_per_bin) / (self._done - start * self._rows_per_bin)
            is_sure = (late + early) * share - late > _FALL_Z * ((late + early) * share * (1 - share)) ** 0.5
            if is_sure and late / share < _STEEP_FALL * early / (1 - share):
                found = int(self._starts[start])
        return None if found is None else max(found, saved_at - window_ms)
