"""The ads. Each id has an ad index, which outlives the ad's removal for as long as an impression refers to it."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array, Arrays, resized
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.catalog.ad import Ad, parse_ad
from stream_bandit.engine.catalog.prices import Prices
from stream_bandit.engine.catalog.rule_columns import RuleColumns
from stream_bandit.engine.periods import Calendar
from stream_bandit.engine.state import State, Table
from stream_bandit.errors import InvalidInput
from stream_bandit.evidence import feature_of


class Numbering(NamedTuple):
    """The catalog's numbers at one moment. Another thread can use this to turn them into keys for storage."""

    ad_keys: Array
    prices: Prices

    def to_keys(self, batch: Arrays) -> Arrays:
        """Return a Table's batch with keys in its "ad" and "price" columns."""
        keys = {"ad": self.ad_keys, "price": self.prices.index.keys}
        return {name: keys[name][column] if name in keys else column for name, column in batch.items()}

    def save_prices(self, numbers: Array) -> State:
        """Return these prices in the form that `Catalog.load` takes."""
        columns, owner_ids = self.prices.export(numbers)
        return {"prices": Table([columns]), "owner_ids": owner_ids}


class Catalog:
    scope: Final = "snapshot_only"

    def __init__(self, calendar: Calendar) -> None:
        self.index = KeyIndex()  # From an ad's key to its ad index.
        self.ads: dict[str, Ad] = {}
        self.with_rules: set[str] = set()
        self.rules = RuleColumns(calendar)
        self.prices = Prices()
        self.version = 0
        # These are by ad index. Each has a spare last row, so that index -1 reads as no ad.
        self.ids: Array = np.full(1, None, object)
        self.is_listed: Array = np.zeros(1, bool)  # Whether the ad is in `ads`.
        self.is_active: Array = np.zeros(1, bool)
        self.features: Array = np.zeros((1, 0), np.uint32)
        self.price: Array = np.zeros(1, np.uint32)
        self.caps: Array = np.zeros((1, 3), np.int64)  # As `Ad.cap` gives them.

    def indexes_of_keys(self, keys: Array) -> Array:
        """Return the ad indexes for these keys, making new ones for ads that are not in the catalog."""
        indexes = self.index.add(keys)
        if len(self.index) >= len(self.ids):
            size = 2 * len(self.index)
            self.ids = np.concatenate([self.ids, np.full(size - len(self.ids), None, object)])
            self.is_listed, self.is_active = resized(self.is_listed, size), resized(self.is_active, size)
            self.features = resized(self.features, size)
            self.price, self.caps = resized(self.price, size), resized(self.caps, size)
            self.rules.resize(size)
        return indexes

    def indexes_of(self, ids: Sequence[str]) -> Array:
        indexes = self.indexes_of_keys(keys_of(ids))
        self.ids[indexes] = ids
        return indexes

    def upsert(self, ads: Sequence[Ad]) -> None:
        changed = {ad.ad_id: ad for ad in ads if self.ads.get(ad.ad_id) != ad}
        if not changed:
            return
        if len(self.ads) + sum(ad_id not in self.ads for ad_id in changed) > limits.MAX_ADS:
            raise InvalidInput(f"The catalog holds at most {limits.MAX_ADS} ads. Remove some first.")
        indexes = self.indexes_of(list(changed))
        self.ads.update(changed)
        self.is_listed[indexes], self.is_active[indexes] = True, [ad.active for ad in changed.values()]
        self._set_features(indexes, [ad.features for ad in changed.values()])
        self._set_rules(indexes, list(changed.values()))
        self.version += 1

    def remove(self, ids: Sequence[str]) -> None:
        if present := [ad_id for ad_id in ids if self.ads.pop(ad_id, None)]:
            indexes = self.index.find(keys_of(present))
            self.is_listed[indexes] = self.is_active[indexes] = False
            self.rules.clear(indexes)
            self.with_rules.difference_update(present)
            self.version += 1

    def compact(self, used_ads: Sequence[Array], used_prices: Sequence[Array]) -> tuple[Array, Array] | None:
        """Forget the removed ads and old prices that none of these columns holds.

        If there were any, this returns the new number for each old ad index and for each old price, and the caller
        must renumber its columns.
        """
        current = np.flatnonzero(self.is_listed)
        ads, new_index = _numbers_in_use(len(self.index), [current, *used_ads])
        prices, new_price = _numbers_in_use(len(self.prices), [np.zeros(1, int), self.price[current], *used_prices])
        if len(ads) == len(self.index) and len(prices) == len(self.prices):
            return None
        old_prices, self.prices, rows = self.prices, Prices(), np.append(ads, -1)
        self.prices.add(*old_prices.export(prices))
        self.index = KeyIndex(self.index.keys[ads])
        self.ids, self.is_listed, self.is_active = self.ids[rows], self.is_listed[rows], self.is_active[rows]
        self.features, self.caps = self.features[rows], self.caps[rows]
        self.price = new_price[self.price[rows]].clip(0).astype(np.uint32)
        self.rules.keep(rows, new_index)
        self.version += 1
        return new_index, new_price

    def numbering(self) -> Numbering:
        return Numbering(self.index.keys.copy(), self.prices)

    def from_keys(self, batch: Arrays) -> Arrays:
        """Undo `Numbering.to_keys`. The batch's prices must have been loaded."""
        look_up = {"ad": self.indexes_of_keys, "price": self.prices.index.find}
        return {name: look_up[name](column) if name in look_up else column for name, column in batch.items()}

    def save(self, changes_only: bool) -> State:
        return {
            "ad_ids": self.ids[: len(self.index)].tolist(),
            "ads": [ad.record() for ad in self.ads.values()],
            **self.numbering().save_prices(np.arange(len(self.prices))),
        }

    def load(self, state: State) -> None:
        """A checkpoint holds only the ids and prices that its impressions refer to, so each item is optional."""
        self.indexes_of(state.get("ad_ids", []))
        if "prices" in state:
            self.prices.add(state["prices"], state["owner_ids"])
        self.upsert([parse_ad(record) for record in state.get("ads", ())])

    def _set_rules(self, indexes: Array, ads: list[Ad]) -> None:
        self.price[indexes], self.caps[indexes] = 0, 0
        self.rules.clear(indexes)
        self.with_rules.difference_update(ad.ad_id for ad in ads)
        if rows := [row for row, ad in enumerate(ads) if ad.has_rules]:
            indexes, ads = indexes[rows], [ads[row] for row in rows]
            self.with_rules.update(ad.ad_id for ad in ads)
            self.price[indexes] = self.prices.numbers_of([ad.offer for ad in ads])
            self.caps[indexes] = [ad.cap for ad in ads]
            self.rules.set(indexes, ads, self.ids)

    def _set_features(self, indexes: Array, features: list[dict[str, str]]) -> None:
        names = keys_of([name for pairs in features for name in pairs])
        values = keys_of([value for pairs in features for value in pairs.values()])
        lengths = np.array([len(pairs) for pairs in features])
        rows = Ragged.from_lengths(lengths, feature_of(names, values).astype(np.uint32)).padded()
        if (extra := rows.shape[1] - self.features.shape[1]) > 0:
            self.features = np.pad(self.features, ((0, 0), (0, extra)))
        self.features[indexes] = 0
        self.features[indexes, : rows.shape[1]] = rows


def _numbers_in_use(count: int, columns: Sequence[Array]) -> tuple[Array, Array]:
    """Return the numbers below `count` that these columns hold, and each number's place among them, or -1."""
    is_used = np.zeros(count, bool)
    for column in columns:
        is_used[column] = True
    return np.flatnonzero(is_used), np.where(is_used, is_used.cumsum() - 1, -1).astype(np.int32)
