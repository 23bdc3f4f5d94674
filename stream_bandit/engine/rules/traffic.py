"""Counts requests by the half hour, and from that forecasts how a day's will be spread."""

from typing import Any, NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.periods import TRAFFIC, Calendar, Hour
from stream_bandit.evidence import Ledger, Tally
from stream_bandit.evidence.ledger import ONLY_ROW

SLICES = TRAFFIC.width  # A day is cut into this many slices.
_DAYS_BACK = 7
# A slice with less than this share of the busiest is a test or a wrong clock, not a sign that counting had begun.
_TRICKLE = 1 / 50

# Slices that have never been seen are filled in by a Gaussian process on the logarithm of the count. It expects a
# free level, waves of 24, 12, 8 and 6 hours with these standard deviations, and noise.
_WAVES = np.array([10, 0.5, 0.2, 0.1, 0.05])
_NOISE = 0.05
_APART = 2 * np.pi * np.subtract.outer(np.arange(SLICES), np.arange(SLICES)) / SLICES
_COVARIANCE = np.cos(_APART[..., None] * np.arange(len(_WAVES))) @ _WAVES**2
_MOST_SURPRISE = 3  # A guess stays within this factor of the counts that were seen.


def slice_of(time: Any, hour: Hour) -> Any:
    return (time - hour.day_start) * SLICES // (hour.day_end - hour.day_start)


class _Slice(NamedTuple):
    start: int
    end: int
    tally: Tally
    column: int


class Traffic:
    """Requests are counted whether or not any ad has rules, so that a first budget finds the curve already learned."""

    def __init__(self, ledger: Ledger, calendar: Calendar) -> None:
        self._ledger, self._calendar = ledger, calendar
        self._slice = _Slice(0, 0, Tally(SLICES), 0)  # That of the last batch, where the next one usually falls too.

    def count(self, times: Array) -> None:
        """Count requests with these times. Those that are not on the same day as the middle one are left out."""
        if not self._slice.start <= times.item(0) <= times.item(-1) < self._slice.end:
            hour = self._calendar.hour_at(middle := times.item(len(times) // 2))
            tally, at = TRAFFIC.tally(self._ledger, hour.day), min(max(slice_of(middle, hour), 0), SLICES - 1)
            tally.rows(ONLY_ROW)
            start, end = (hour.day_start + edge * (hour.day_end - hour.day_start) // SLICES for edge in (at, at + 1))
            self._slice = _Slice(start, end, tally, at)
            if not start <= times.item(0) <= times.item(-1) < end:
                times = times[(times >= hour.day_start) & (times < hour.day_end)]
                tally.sums[0] += np.bincount(slice_of(times, hour), minlength=SLICES)
                return
        self._slice.tally.sums[0, self._slice.column] += len(times)

    def shares(self, hour: Hour) -> Array:
        """Return the share of a day's requests that is expected in each slice, as known when the hour began."""
        days = [TRAFFIC.get(self._ledger, day, ONLY_ROW)[0] for day in range(hour.day - _DAYS_BACK, hour.day + 1)]
        counts = np.concatenate(days)[: _DAYS_BACK * SLICES + slice_of(hour.start, hour)]
        return forecast(counts)


def forecast(counts: Array) -> Array:
    """Return each slice's share of a day, from the counts since some midnight. With no counts, shares are equal."""
    day, slices = np.divmod(np.arange(len(counts)), SLICES)
    busy = counts > counts.max(initial=0) * _TRICKLE
    # Counting began partway through the first busy slice.
    known = (np.cumsum(busy) > busy) & (np.bincount(day, busy) > 0)[day]
    days_known = np.bincount(slices, known, SLICES)
    weights = np.ones(SLICES)
    if len(seen := np.flatnonzero(days_known)):
        means = np.bincount(slices, counts * known, SLICES)[seen] / days_known[seen]
        means += means.mean() / 100 + 1e-9
        noise = np.diag(_NOISE**2 + 1 / (means * days_known[seen] + 1))
        levels = np.log(means / means.mean())
        guess = _COVARIANCE[:, seen] @ np.linalg.solve(_COVARIANCE[np.ix_(seen, seen)] + noise, levels)
        weights = np.exp(guess.clip(levels.min() - np.log(_MOST_SURPRISE), levels.max() + np.log(_MOST_SURPRISE)))
        weights[seen] = np.exp(levels)
    shares: Array = weights / weights.sum()
    return shares
