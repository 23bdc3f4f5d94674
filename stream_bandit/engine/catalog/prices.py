"""What an impression costs and who pays. Both are fixed when it is decided, whatever is bid later."""

from collections.abc import Sequence

import numpy as np

from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array, Arrays, resized
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.batches import Offer

NANOS = 1000  # Nanos in a micro. A cpm bid in micros is the price of one impression in nanos, so sums stay exact.
_COLUMNS = ("campaign", "advertiser", "per_click", "per_impression")


def campaign_keys(campaign_ids: Sequence[str | None]) -> Array:
    # No id holds a NUL, so a campaign and an ad of the same name keep separate accounts.
    return keys_of([name and f"\0{name}" for name in campaign_ids])


def _advertiser_keys(advertiser_ids: Sequence[str | None]) -> Array:
    return keys_of([name and f"\0\0{name}" for name in advertiser_ids])


def price_keys(columns: Arrays) -> Array:
    """Return a key for each row of `Prices.export`. Unlike a price's number, it is the same on every worker."""
    per_click, per_impression = (columns[name].astype(np.uint64) for name in ("per_click", "per_impression"))
    keys: Array = mix(mix(per_click) + per_impression) ^ columns["campaign"] ^ columns["advertiser"]
    return keys


class Prices:
    """Numbers each distinct offer, so that an open impression needs four bytes for it. 0 is free, and nobody's.

    Entries are only ever added, so another thread may read those that it knows of.
    """

    def __init__(self) -> None:
        self.index = KeyIndex(np.zeros(1, np.uint64))
        # These are by number. Money is in nanos, and a campaign or advertiser is its key, or MISSING.
        self.campaign = np.zeros(1, np.uint64)
        self.advertiser = np.zeros(1, np.uint64)
        self.per_click = np.zeros(1, np.int64)
        self.per_impression = np.zeros(1, np.int64)
        self.has_any = False  # Whether there is any entry but the free one.
        self._owner_ids: dict[int, str] = {}  # The ids of campaigns and advertisers, by key.

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Offer:
        campaign_id = self._owner_ids.get(int(self.campaign[number]))
        advertiser_id = self._owner_ids.get(int(self.advertiser[number]))
        if self.per_click[number]:
            return Offer(campaign_id, "cpc", int(self.per_click[number]) // NANOS, advertiser_id)
        if self.per_impression[number]:
            return Offer(campaign_id, "cpm", int(self.per_impression[number]), advertiser_id)
        return Offer(campaign_id, advertiser_id=advertiser_id)

    def numbers_of(self, offers: Sequence[Offer]) -> Array:
        """Return each offer's number, adding those that are new."""
        cpc, cpm = (
            np.array([bid if bid and pricing == unit else 0 for _, pricing, bid, _ in offers], np.int64)
            for unit in ("cpc", "cpm")
        )
        campaigns, advertisers = [offer.campaign_id for offer in offers], [offer.advertiser_id for offer in offers]
        columns = {"campaign": campaign_keys(campaigns), "advertiser": _advertiser_keys(advertisers)}
        columns |= {"per_click": cpc * NANOS, "per_impression": cpm}
        return self.add(columns, [name for name in {*campaigns, *advertisers} if name])

    def add(self, columns: Arrays, owner_ids: Sequence[str]) -> Array:
        """Add what `export` returned, and return each row's number."""
        for keys in (campaign_keys(owner_ids), _advertiser_keys(owner_ids)):
            self._owner_ids.update(zip(keys.tolist(), owner_ids, strict=True))
        numbers = self.index.add(price_keys(columns))
        self.has_any = len(self) > 1
        for name in _COLUMNS:
            if len(self) > len(getattr(self, name)):
                setattr(self, name, resized(getattr(self, name), 2 * len(self)))
            getattr(self, name)[numbers] = columns[name]
        return numbers.astype(np.uint32)

    def export(self, numbers: Array) -> tuple[Arrays, list[str]]:
        """Return these prices as columns, and the ids of their campaigns and advertisers."""
        columns = {name: getattr(self, name)[numbers] for name in _COLUMNS}
        names = map(self._owner_ids.get, np.union1d(columns["campaign"], columns["advertiser"]).tolist())
        return columns, [name for name in names if name]
