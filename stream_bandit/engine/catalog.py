"""The ads. Each id ever seen keeps one slot, so an open impression can outlive its ad."""

from collections.abc import Sequence

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array, resized
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.ad import Ad
from stream_bandit.engine.features import feature_of
from stream_bandit.engine.rules.stated import StatedRules
from stream_bandit.engine.rules.terms import Terms
from stream_bandit.errors import InvalidInput


class Catalog:
    def __init__(self) -> None:
        self.index = KeyIndex()
        self.ads: dict[str, Ad] = {}
        self.ruled: set[str] = set()  # the ads that have rules
        self.stated = StatedRules()
        self.terms = Terms()
        self.version = 0
        # By slot. Each has a spare last row, so that slot -1 reads as no ad.
        self.ids: Array = np.full(1, None, object)
        self.active: Array = np.zeros(1, bool)
        self.features: Array = np.zeros((1, 0), np.uint32)
        self.terms_of: Array = np.zeros(1, np.uint32)
        self.caps: Array = np.zeros((1, 2), np.int64)  # frequency_cap and frequency_window_s, or zeros

    def slots_of_keys(self, keys: Array) -> Array:
        """Slots for ads that may not have been read from the catalog yet."""
        slots = self.index.add(keys)
        if len(self.index) >= len(self.ids):
            capacity = 2 * len(self.index)
            self.ids = np.concatenate([self.ids, np.full(capacity - len(self.ids), None, object)])
            self.active, self.features = resized(self.active, capacity), resized(self.features, capacity)
            self.terms_of, self.caps = resized(self.terms_of, capacity), resized(self.caps, capacity)
            self.stated.resize(capacity)
        return slots

    def slots_of(self, ids: Sequence[str]) -> Array:
        slots = self.slots_of_keys(keys_of(ids))
        self.ids[slots] = ids
        return slots

    def upsert(self, ads: Sequence[Ad]) -> None:
        latest = {ad.ad_id: ad for ad in ads}
        changed = {ad_id: ad for ad_id, ad in latest.items() if self.ads.get(ad_id) != ad}
        if not changed:
            return
        if len(self.ads) + sum(ad_id not in self.ads for ad_id in changed) > limits.MAX_ADS:
            raise InvalidInput(f"The catalog holds at most {limits.MAX_ADS} ads. Remove some first.")
        slots = self.slots_of(list(changed))
        self.ads.update(changed)
        self.active[slots] = [ad.active for ad in changed.values()]
        self._set_features(slots, [ad.features for ad in changed.values()])
        self._set_rules(slots, list(changed.values()))
        self.version += 1

    def remove(self, ids: Sequence[str]) -> None:
        if present := [ad_id for ad_id in ids if self.ads.pop(ad_id, None)]:
            slots = self.index.find(keys_of(present))
            self.active[slots] = False
            self.stated.clear(slots)
            self.ruled.difference_update(present)
            self.version += 1

    def _set_rules(self, slots: Array, ads: list[Ad]) -> None:
        self.terms_of[slots], self.caps[slots] = 0, 0
        self.stated.clear(slots)
        self.ruled.difference_update(ad.ad_id for ad in ads)
        if rows := [row for row, ad in enumerate(ads) if ad.has_rules]:
            slots, ads = slots[rows], [ads[row] for row in rows]
            self.ruled.update(ad.ad_id for ad in ads)
            self.terms_of[slots] = self.terms.numbers_of([(ad.campaign_id, ad.pricing, ad.bid_micros) for ad in ads])
            self.caps[slots] = [(ad.frequency_cap or 0, ad.frequency_window_s or 0) for ad in ads]
            self.stated.set(slots, ads, self.ids)

    def _set_features(self, slots: Array, features: list[dict[str, str]]) -> None:
        names = keys_of([name for pairs in features for name in pairs])
        values = keys_of([value for pairs in features for value in pairs.values()])
        lengths = np.array([len(pairs) for pairs in features])
        rows = Ragged.from_lengths(lengths, feature_of(names, values).astype(np.uint32)).padded()
        if (extra := rows.shape[1] - self.features.shape[1]) > 0:
            self.features = np.pad(self.features, ((0, 0), (0, extra)))
        self.features[slots] = 0
        self.features[slots, : rows.shape[1]] = rows
