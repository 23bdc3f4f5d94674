"""Tells a good ad from a good placement, for policies that keep one click rate for each ad.

A rate is taken to be the ad's own times its placement's lift. Exposure then counts for more where clicks come
easily, so an ad seen mostly there gains nothing over the others elsewhere.
"""

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.engine.features import placement_name
from stream_bandit.evidence import CLICKS, EXPOSURE, Tally
from stream_bandit.evidence.ledger import AD_HALF

_ROUNDS = 8
_PRIOR_CLICKS = 2.0


class PlacementLifts:
    def __init__(self, context: Tally, ad_keys: Array) -> None:
        self._context = context
        self._halves = KeyIndex()
        self._half_of_ad = self._halves.add(ad_keys & AD_HALF)
        self._index: KeyIndex | None = None
        self._scanned, self._rows = 0, np.empty(0, np.int64)
        self._several = False

    def fit(self) -> Arrays:
        """Return each placement's lift and the mean lift of each ad's exposure, or nothing for a single placement."""
        self._find_new_cells()
        if not self._several:
            return {}
        keys, sums = self._context.keys[self._rows], np.maximum(self._context.sums[self._rows], 0)
        clicks, exposure = sums[:, CLICKS], np.maximum(sums[:, EXPOSURE], sums[:, CLICKS])
        placements, place = np.unique(keys.astype(np.uint32), return_inverse=True)
        ad, first = group_equal(keys & AD_HALF)
        usual = (clicks.sum() + 1) / (exposure.sum() + 1)
        by_place, by_ad = (np.bincount(group, clicks) + _PRIOR_CLICKS for group in (place, ad))
        rate = np.full(len(first), usual)
        for _ in range(_ROUNDS):
            lift = by_place / (np.bincount(place, exposure * rate[ad]) + _PRIOR_CLICKS)
            lift *= (exposure.sum() + 1) / ((exposure * lift[place]).sum() + 1)
            lifted = np.bincount(ad, exposure * lift[place])
            rate = by_ad / (lifted + _PRIOR_CLICKS / usual)
        scale = np.ones(len(self._halves) + 1)
        scale[self._halves.find(keys[first] & AD_HALF)] = (lifted + 1e-9) / (np.bincount(ad, exposure) + 1e-9)
        return {"placements": placements, "placement_lifts": lift, "exposure_scale": scale[self._half_of_ad]}

    def _find_new_cells(self) -> None:
        if self._index is not self._context.index:  # Pruning renumbers the rows.
            self._index, self._scanned, self._rows = self._context.index, 0, self._rows[:0]
        if self._scanned < len(self._index):
            names = self._index.keys[self._scanned :].astype(np.uint32) >> 16
            self._rows = np.append(self._rows, self._scanned + np.flatnonzero(names == placement_name() >> 48))
            self._scanned = len(self._index)
            features = self._index.keys[self._rows].astype(np.uint32)
            self._several = bool((features != features[:1]).any())


def lifts_at(model: Arrays, placements: Array) -> Array:
    """Return the fitted lift for each placement feature, or 1 for an unknown one."""
    known = model["placements"]
    at = np.searchsorted(known, placements).clip(max=len(known) - 1)
    return np.where(known[at] == placements, model["placement_lifts"][at], 1.0)
