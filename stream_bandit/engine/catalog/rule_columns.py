"""Each ad's limits, flight, schedule and targeting, as arrays by ad index. Only changed ads are read as objects."""

from collections.abc import Sequence

import numpy as np

from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array, kernel, resized
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.catalog.ad import Ad, literal
from stream_bandit.engine.catalog.prices import NANOS
from stream_bandit.engine.catalog.schedules import Schedules
from stream_bandit.engine.periods import Calendar

LIMIT_FIELDS = ("max_impressions", "total_budget_micros", "daily_budget_micros")
PLACEMENT = "\0placement"  # The name under which `placements` is matched like a targeting key.
ALWAYS = 2**62
_UNITS = np.array([1, NANOS, NANOS])


@kernel
def pair_key(name: np.uint64, value: np.uint64) -> np.uint64:
    return np.uint64(mix(name) ^ value)


@kernel
def _pair_keys(names: Array, values: Array) -> Array:
    for at in range(len(names)):
        names[at] = pair_key(names[at], values[at])
    return names


def conditions_of(ad: Ad) -> dict[str, list[str]]:
    """Return the ad's conditions. A request must have one of the listed values for each name."""
    return {PLACEMENT: ad.placements, **ad.targeting} if ad.placements else ad.targeting


class RuleColumns:
    """An ad that was never set, or was cleared, has no restriction."""

    def __init__(self, calendar: Calendar) -> None:
        self.limits = np.zeros((0, len(LIMIT_FIELDS)))  # In impressions and nanos. Infinity is no limit.
        self.flights = np.zeros((0, 2), np.int64)
        self.schedules = Schedules(calendar)
        self.priority = np.zeros(0, np.int32)
        self.goal = np.zeros(0)  # In impressions. 0 is no goal.
        self.condition_count = np.zeros(0, np.int8)
        # `pairs` numbers every (name, value) that a condition lists. The two arrays say which ad lists which pair.
        # A listed pair is twice the pair's number, plus 1 if it is in `targeting_not`.
        self.pairs = KeyIndex()
        self.listed_pairs, self.listing_ads = np.zeros(0, np.int32), np.zeros(0, np.int32)
        self.in_id_order = np.zeros(0, np.int64)  # The ads that have, or once had, rules.
        self._is_ordered = np.zeros(0, bool)
        self._lists_pairs = np.zeros(0, bool)

    def resize(self, size: int) -> None:
        new = np.arange(len(self.limits), size)
        self.limits, self.flights = resized(self.limits, size), resized(self.flights, size)
        self.condition_count, self._is_ordered = resized(self.condition_count, size), resized(self._is_ordered, size)
        self.priority, self.goal = resized(self.priority, size), resized(self.goal, size)
        self._lists_pairs = resized(self._lists_pairs, size)
        self.clear(new)

    def keep(self, rows: Array, new_index: Array) -> None:
        """Keep only these rows, and the pairs that they list. `new_index` gives each old row's number, or -1."""
        self.limits, self.flights = self.limits[rows], self.flights[rows]
        self.priority, self.goal = self.priority[rows], self.goal[rows]
        self.condition_count, self._is_ordered = self.condition_count[rows], self._is_ordered[rows]
        self._lists_pairs = self._lists_pairs[rows]
        self.schedules.renumber(new_index)
        old_pairs, self.pairs = self.pairs, KeyIndex()
        numbers, is_exclusion = np.divmod(self.listed_pairs, 2)
        self.listed_pairs = (2 * self.pairs.add(old_pairs.keys[numbers]) + is_exclusion).astype(np.int32)
        self.listing_ads = new_index[self.listing_ads].astype(np.int32)
        ordered = new_index[self.in_id_order].astype(np.int64)
        self.in_id_order = ordered[ordered >= 0]

    def clear(self, indexes: Array) -> None:
        self.limits[indexes], self.flights[indexes], self.condition_count[indexes] = np.inf, (-ALWAYS, ALWAYS), 0
        self.priority[indexes], self.goal[indexes] = 0, 0
        self.schedules.remove(indexes)
        if self._lists_pairs[indexes].any():
            self._lists_pairs[indexes] = False
            kept = self._lists_pairs[self.listing_ads]
            self.listed_pairs, self.listing_ads = self.listed_pairs[kept], self.listing_ads[kept]

    def set(self, indexes: Array, ads: Sequence[Ad], ids: Array) -> None:
        """Enter the rules of ads that have been cleared. `ids` holds the id for every ad index."""
        limits = np.array([[getattr(ad, field) for field in LIMIT_FIELDS] for ad in ads], float)
        self.limits[indexes] = np.fmin(limits * _UNITS, np.inf)
        self.flights[indexes, 0] = [-ALWAYS if ad.starts_at is None else ad.starts_at for ad in ads]
        self.flights[indexes, 1] = [ALWAYS if ad.ends_at is None else ad.ends_at for ad in ads]
        self.schedules.add(indexes, [ad.schedule for ad in ads])
        self.priority[indexes] = [ad.priority for ad in ads]
        self.goal[indexes] = [ad.impression_goal or 0 for ad in ads]
        conditions = [conditions_of(ad) for ad in ads]
        self.condition_count[indexes] = [len(own) for own in conditions]
        self._list_pairs(indexes, conditions, is_exclusion=False)
        self._list_pairs(indexes, [ad.targeting_not for ad in ads], is_exclusion=True)
        if len(new := indexes[~self._is_ordered[indexes]]):
            new, self._is_ordered[new] = new[np.argsort(ids[new], kind="stable")], True
            self.in_id_order = np.insert(self.in_id_order, np.searchsorted(ids[self.in_id_order], ids[new]), new)

    def _list_pairs(self, indexes: Array, by_name: list[dict[str, list[str]]], is_exclusion: bool) -> None:
        if not any(by_name):
            return
        lists = [set(map(literal, values)) for own in by_name for values in own.values()]
        lengths = np.array([len(values) for values in lists], np.int64)
        names = keys_of([name for own in by_name for name in own]).repeat(lengths)
        pairs = self.pairs.add(_pair_keys(names, keys_of([value for values in lists for value in values])))
        listing = indexes.repeat([len(own) for own in by_name]).repeat(lengths)
        self._lists_pairs[listing] = True
        self.listed_pairs = np.concatenate([self.listed_pairs, 2 * pairs + is_exclusion], dtype=np.int32)
        self.listing_ads = np.concatenate([self.listing_ads, listing], dtype=np.int32)
