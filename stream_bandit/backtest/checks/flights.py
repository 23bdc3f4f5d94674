"""Infers when each ad was running, from the stretches of a log in which it is missing for too long to be chance.

A candidate must not be credited with an ad where the log could not have shown it. Otherwise it has too little
weight in those stretches, and gains or loses whatever the rates did there.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array, kernel

# An ad is absent if it is missing for this many times its usual wait. Chance does that once in e to that power.
_AT_AN_END, _IN_BETWEEN = 12, 18
_OPENING = 10  # So many of an ad's first rows show how often it was shown when it began.
_MOST_GAPS = 200_000
_MOST_EDGES = 2000  # Each one costs every candidate a fit.
_ADS = np.dtype(
    [(name, np.int64) for name in ("count", "first", "last", "first_time", "last_time", "opened")]
    + [(name, np.float64) for name in ("first_chance", "least_chance", "implied", "variance", "waits", "squares")]
)


class Absence(NamedTuple):
    """The rows from `start` up to, but not including, `end`, in which an ad was not running."""

    ad: int
    start: int
    end: int


@kernel
def _follow(ads: Array, first_row: int, ad: Array, time: Array, chance: Array, weight: Array) -> Array:
    """Add some rows to each ad's record. Return the ad, start and end of each wait that its propensities rule out."""
    gaps, found = np.empty((len(ad), 3), np.int64), 0
    for at in range(len(ad)):
        own, row = ads[ad[at]], first_row + at
        if not own["count"]:
            own["first"], own["first_time"], own["first_chance"], own["least_chance"] = row, time[at], chance[at], 1.0
        # An ad that is nearly certain now can be as unlikely as the others are, once another takes the lead.
        own["least_chance"] = min(own["least_chance"], chance[at], 1 - chance[at] if chance[at] < 1 else 1.0)
        wait = row - own["last"]
        if own["count"] and wait * own["least_chance"] > _IN_BETWEEN:
            gaps[found, 0], gaps[found, 1], gaps[found, 2] = ad[at], own["last"] + 1, row
            found += 1
        elif own["count"]:
            own["waits"] += wait
            own["squares"] += wait * wait
        own["count"] += 1
        own["last"], own["last_time"] = row, time[at]
        if own["count"] <= _OPENING:
            own["opened"] = row
        own["implied"] += weight[at] / chance[at]
        own["variance"] += (weight[at] / chance[at]) ** 2
    return gaps[:found]


class FlightFinder:
    """Follows each ad through a log's rows, in order."""

    def __init__(self, ads: int, has_propensities: bool) -> None:
        self.ads = np.zeros(ads, _ADS)
        self._has_propensities = has_propensities
        self._gaps: defaultdict[int, list[Absence]] = defaultdict(list)
        self._rows = self._gap_count = 0
        self._weights = 0.0

    def add(self, ad: Array, time: Array, propensity: Array, weight: Array) -> None:
        # With no propensities, an ad that is running has at least an even share.
        chance = propensity if self._has_propensities else np.full(len(ad), 1 / len(self.ads))
        gaps = _follow(self.ads, self._rows, ad, time.copy(), chance.copy(), weight.copy())
        for gap in gaps[: max(0, _MOST_GAPS - self._gap_count)].tolist():
            self._gaps[gap[0]].append(Absence(*gap))
        self._gap_count += len(gaps)
        self._rows += len(ad)
        self._weights += float(weight.sum())

    def absences(self) -> list[Absence]:
        """Return the stretches in which ads were not running."""
        found = [gap for ad in range(len(self.ads)) for gap in self._absences_of(ad)]
        absent_rows = sum(gap.end - gap.start for gap in found)
        # With no propensities, ads that never overlap may just as well be in a file that is sorted by ad.
        if not self._has_propensities and absent_rows >= (len(self.ads) - 1) * self._rows:
            return []
        if 2 * len(found) <= _MOST_EDGES:
            return found
        grid = -(-self._rows // _MOST_EDGES)
        coarse = (
            Absence(ad, -(-start // grid) * grid, end if end == self._rows else end // grid * grid)
            for ad, start, end in found
        )
        return [gap for gap in coarse if gap.start < gap.end]

    def _absences_of(self, ad: int) -> list[Absence]:
        own = dict(zip(_ADS.names or (), self.ads[ad].tolist(), strict=True))
        if not own["count"]:  # It appears only in rows that were left out.
            return [Absence(ad, 0, self._rows)]
        waits, squares = own["waits"], own["squares"]

        def usual_wait() -> float:
            # Weighting waits by their length allows for an ad that comes in bursts, as it does within one visit.
            return float(max(1 / own["least_chance"], squares / (2 * waits) if waits else 0))

        absences = sorted(self._gaps.get(ad, ()), key=lambda gap: gap.start - gap.end)
        while absences and (wait := absences[-1].end - absences[-1].start + 1) <= _IN_BETWEEN * usual_wait():
            waits, squares = waits + wait, squares + wait * wait
            absences.pop()
        opening_wait = (own["opened"] - own["first"]) / max(1, min(own["count"], _OPENING) - 1)
        if own["first"] > _AT_AN_END * max(1 / own["first_chance"], opening_wait):
            absences.append(Absence(ad, 0, own["first"]))
        if self._rows - 1 - own["last"] > _AT_AN_END * usual_wait():
            absences.append(Absence(ad, own["last"] + 1, self._rows))
        running = 1 - sum(gap.end - gap.start for gap in absences) / self._rows
        # In a file that is sorted by ad, the propensities show that each ad had far more rows to appear in.
        too_many = 1.25 * running * self._weights + 4 * own["variance"] ** 0.5
        return [] if self._has_propensities and own["implied"] > too_many else absences
