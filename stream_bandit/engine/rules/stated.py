"""The rules that each ad states, as arrays by slot. Only the ads that change are ever read as objects."""

from collections.abc import Sequence

import numpy as np

from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array, kernel, resized
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.ad import Ad
from stream_bandit.engine.rules.terms import NANOS

METERS = ("max_impressions", "total_budget_micros", "daily_budget_micros")
PLACEMENT = "\0placement"  # as the name of a condition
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
    return {PLACEMENT: ad.placements, **ad.targeting} if ad.placements else ad.targeting


class StatedRules:
    """A slot that was never set, or was cleared, has no restriction."""

    def __init__(self) -> None:
        self.limits = np.zeros((0, len(METERS)))  # in impressions and nanos
        self.flights = np.zeros((0, 2), np.int64)
        self.conditions = np.zeros(0, np.int8)  # how many
        # Every pair of a name and a value that an ad lists in a condition, as a number in `pairs`, with its slot.
        self.pairs = KeyIndex()
        self.listed_pairs, self.listed_slots = np.zeros(0, np.int32), np.zeros(0, np.int32)
        self.in_id_order = np.zeros(0, np.int64)  # the slots that have ever had rules
        self._is_ordered = np.zeros(0, bool)

    def resize(self, slots: int) -> None:
        new = np.arange(len(self.limits), slots)
        self.limits, self.flights = resized(self.limits, slots), resized(self.flights, slots)
        self.conditions, self._is_ordered = resized(self.conditions, slots), resized(self._is_ordered, slots)
        self.clear(new)

    def clear(self, slots: Array) -> None:
        had_conditions = self.conditions[slots].any()
        self.limits[slots], self.flights[slots], self.conditions[slots] = np.inf, (-ALWAYS, ALWAYS), 0
        if had_conditions:
            kept = (self.conditions > 0)[self.listed_slots]
            self.listed_pairs, self.listed_slots = self.listed_pairs[kept], self.listed_slots[kept]

    def set(self, slots: Array, ads: Sequence[Ad], ids: Array) -> None:
        """The slots must be clear. `ids` is by slot."""
        limits = np.array([[getattr(ad, meter) for meter in METERS] for ad in ads], float)
        self.limits[slots] = np.fmin(limits * _UNITS, np.inf)
        self.flights[slots, 0] = [-ALWAYS if ad.starts_at is None else ad.starts_at for ad in ads]
        self.flights[slots, 1] = [ALWAYS if ad.ends_at is None else ad.ends_at for ad in ads]
        self._list(slots, [conditions_of(ad) for ad in ads])
        if len(new := slots[~self._is_ordered[slots]]):
            new, self._is_ordered[new] = new[np.argsort(ids[new], kind="stable")], True
            self.in_id_order = np.insert(self.in_id_order, np.searchsorted(ids[self.in_id_order], ids[new]), new)

    def _list(self, slots: Array, conditions: list[dict[str, list[str]]]) -> None:
        self.conditions[slots] = [len(own) for own in conditions]
        lists = [set(values) for own in conditions for values in own.values()]
        lengths = np.array([len(values) for values in lists], np.int64)
        names = keys_of([name for own in conditions for name in own]).repeat(lengths)
        pairs = self.pairs.add(_pair_keys(names, keys_of([value for values in lists for value in values])))
        listing = slots.repeat(self.conditions[slots]).repeat(lengths)
        self.listed_pairs = np.concatenate([self.listed_pairs, pairs], dtype=np.int32)
        self.listed_slots = np.concatenate([self.listed_slots, listing], dtype=np.int32)
