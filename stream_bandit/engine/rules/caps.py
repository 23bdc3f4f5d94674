"""The frequency caps of one version of the catalog.

A cap has an owner: an ad, a campaign or an advertiser. It counts the impressions of all the owner's ads together, and
holds them all back. Every cap that any of those ads states applies, so an owner may have several.
"""

import numpy as np

from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.catalog.ad import FREQUENCY_SCOPES
from stream_bandit.engine.catalog.catalog import Catalog


def owner_keys(catalog: Catalog, scope: int, ads: Array, prices: Array) -> Array:
    """Return the keys of these ads, or of their campaigns or advertisers, by the place in FREQUENCY_SCOPES."""
    keys: Array = getattr(catalog.prices, FREQUENCY_SCOPES[scope])[prices] if scope else catalog.index.keys[ads]
    return keys


@kernel
def _spelled_out(held: Ragged, ads: int, members: Ragged) -> tuple[Array, Array]:
    """Replace each group in these rows with its members."""
    starts = np.zeros(len(held.values) + 1, np.int64)
    for at, item in enumerate(held.values):
        size = 1 if item < ads else members.offsets[item - ads + 1] - members.offsets[item - ads]
        starts[at + 1] = starts[at] + size
    values = np.empty(starts[-1], np.int32)
    for at, item in enumerate(held.values):
        for place in range(starts[at + 1] - starts[at]):
            values[starts[at] + place] = item if item < ads else members.values[members.offsets[item - ads] + place]
    offsets = np.empty_like(held.offsets)
    for row, at in enumerate(held.offsets):
        offsets[row] = starts[at]
    return offsets, values


class Caps:
    """Numbers the owners of caps, and says what each one holds back.

    That is one number, so that it stays small in a decision: an ad's active index, or else a group. The groups are the
    capped campaigns and then advertisers that have an active ad, in order of their first ad_id. Their numbers follow
    on from the last active index.
    """

    def __init__(self, catalog: Catalog, indexes: Array, by_id: Array) -> None:
        """`indexes` are the active ads' ad indexes. `by_id` is the active indexes of those with rules, by ad_id."""
        # Paused ads count: pausing the one that states a cap must not free the rest of its campaign.
        stating = np.flatnonzero(catalog.is_listed & (catalog.caps[:, 1] > 0))
        cap, window_s, scope_of = catalog.caps[stating].T
        self.scopes: list[int] = np.flatnonzero(np.bincount(scope_of)).tolist()  # Those that any cap has.
        keys = np.zeros(len(stating), np.uint64)
        for scope in self.scopes:
            ads = stating[scope_of == scope]
            keys[scope_of == scope] = owner_keys(catalog, scope, ads, catalog.price[ads])
        self.index = KeyIndex()  # From an owner's key to its number.
        owner = self.index.add(keys).astype(np.int32)

        # Each owner's distinct caps are next to each other.
        distinct = group_equal(mix(mix(keys + cap.astype(np.uint64)) + window_s.astype(np.uint64)))[1]
        self.offsets, rows = Ragged.grouped(owner[distinct], len(self.index), distinct)
        self.cap, self.window_s = cap[rows], window_s[rows]
        self.lowest_cap = np.minimum.reduceat(self.cap, self.offsets[:-1])  # By owner.
        # These two are by owner, with a spare last entry so that -1 reads as no cap.
        self.longest_window_s = np.append(np.maximum.reduceat(self.window_s, self.offsets[:-1]), 0)
        self.holds_back = np.full(len(self.index) + 1, -1, np.int32)

        self._ads = len(indexes)
        self.is_capped = np.zeros(len(indexes), bool)  # By active index: whether the ad has a cap of its own.
        # The owner that counts each active ad in each of `scopes`, or -1. The spare last row is for no ad.
        self.owners = np.full((len(indexes) + 1, len(self.scopes)), -1, np.int32)
        self._group_scopes: list[int] = []
        for scope, owners in zip(self.scopes, self.owners.T, strict=True):
            owners[:-1] = self.index.find(owner_keys(catalog, scope, indexes, catalog.price[indexes]))
            counted = by_id[owners[by_id] >= 0]
            if scope:
                in_order = owners[counted[group_equal(owners[counted].astype(np.uint64))[1]]]
                self.holds_back[in_order] = self._ads + self.groups + np.arange(len(in_order))
                self._group_scopes += [scope] * len(in_order)
            else:
                self.holds_back[owners[counted]], self.is_capped[counted] = counted, True
        held = self.holds_back[self.owners]
        is_group = held >= self._ads
        self._members = Ragged.grouped(held[is_group] - np.int32(self._ads), self.groups, is_group.nonzero()[0].copy())
        self.all_held = self.holds_back[self.holds_back >= 0]  # What is held back if every cap is reached.

    @property
    def groups(self) -> int:
        return len(self._group_scopes)

    @property
    def members(self) -> int:
        """How many ads the groups have between them."""
        return len(self._members.values)

    def ads_in(self, held: Ragged) -> Ragged:
        """Return rows of ads and groups as rows of active indexes alone."""
        return Ragged(*_spelled_out(held, self._ads, self._members)) if self.groups else held

    def ad_counts(self, held: Ragged) -> Array:
        """Return the length of each row that `ads_in` would return."""
        sizes = np.append(1, self._members.lengths)[(held.values - self._ads + 1).clip(0)]
        return np.bincount(held.row_of_value, sizes, len(held.lengths))

    def scopes_reached(self, held: Array) -> dict[int, str]:
        """Return for each active index in these ads and groups the narrowest scope that holds it back."""
        reached: dict[int, str] = {}
        for item in sorted(held.tolist(), reverse=True):
            scope = self._group_scopes[item - self._ads] if item >= self._ads else 0
            ads = self.ads_in(Ragged(np.arange(2), np.array([item], np.int32))).values
            reached |= dict.fromkeys(ads.tolist(), FREQUENCY_SCOPES[scope])
        return reached
