"""Tells an ad that was not displayed from one whose render was lost because the tracker had stopped.

A silence is a run of decisions among which no render was reported. A click does not end one, though it implies a
render, since clicks may still work while renders do not.
"""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.engine.join.impressions import AWAITS_RENDER, CLICKED, RENDERED, OpenImpressions

# Even if only a tenth of all ads is displayed, about one decision in a hundred lies in a run this long by chance.
_LEAST_DECISIONS = 60
_LEAST_MS = 10_000
_LEAST_LATEST, _LEAST_LATEST_MS = 5, 60_000  # A run that has not ended needs fewer decisions, if it has lasted.
# Of these flags, an impression whose render was itself reported has only the second set.
_FLAGS, _REPORTED = AWAITS_RENDER | RENDERED | CLICKED, AWAITS_RENDER | RENDERED


@kernel
def _in_silence(rows: Array, flags: Array, times: Array) -> Array:
    silent, is_long, first, last = np.zeros(len(rows), np.bool_), False, 0, -1
    for at, row in enumerate(rows):
        while is_long and last < row and flags[last + 1] & _FLAGS != _REPORTED:
            last += 1
        if row > last and flags[row] & _FLAGS != _REPORTED:
            # The run is followed in both directions, but no further than it takes to tell.
            first, last, is_long = row, row, False
            while not is_long:
                if last + 1 < len(flags) and flags[last + 1] & _FLAGS != _REPORTED:
                    last += 1
                elif first > 0 and flags[first - 1] & _FLAGS != _REPORTED:
                    first -= 1
                else:
                    is_long = last - first + 1 == len(flags)
                    break
                count, lasted = last - first + 1, abs(times[last] - times[first])
                is_long = count >= _LEAST_DECISIONS and lasted >= _LEAST_MS
                is_long |= last + 1 == len(flags) and count >= _LEAST_LATEST and lasted >= _LEAST_LATEST_MS
        silent[at] = is_long and row <= last
    return silent


def in_silence(impressions: OpenImpressions, rows: Array) -> Array:
    """Return whether each of these rows, in rising order, lies in a long silence or in one that spans all rows."""
    return _in_silence(rows, impressions["flags"], impressions["time"])
