"""Spans of time in which clicks were evidently not arriving. An impression shown in one teaches nothing."""

import numpy as np

from stream_bandit.columns.kernel import Array

# Gaps are one sorted array of times: since, until, since, until... An odd length leaves the last one open.
NO_GAPS = np.empty(0, np.int64)


def is_open(gaps: Array) -> bool:
    return len(gaps) % 2 == 1


def toggled(gaps: Array, time: int) -> Array:
    """With the open gap closed at this time, or else a new one opened."""
    return np.append(gaps, gaps.max(initial=time))


def inside(gaps: Array, times: Array) -> Array:
    within: Array = np.searchsorted(gaps, times) % 2 == 1
    return within


def since(gaps: Array, time: int) -> Array:
    """Without those that closed before this time."""
    return gaps[np.searchsorted(gaps, time) // 2 * 2 :]
