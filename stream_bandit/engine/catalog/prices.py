"""What an impression costs and which campaign pays. Both are fixed when it is decided, whatever is bid later."""

from collections.abc import Sequence

import numpy as np

from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array, Arrays, resized
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.batches import Offer

NANOS = 1000  # Nanos in a micro. A cpm bid in micros is the price of one impression in nanos, so sums stay exact.


def campaign_keys(campaign_ids: Sequence[str | None]) -> Array:
    # No id holds a NUL, so a campaign and an ad of the same name keep separate accounts.
    return keys_of([name and f"\0{name}" for name in campaign_ids])


def price_keys(columns: Arrays) -> Array:
    """Return a key for each row of `Prices.export`. Unlike a price's number, it is the same on every worker."""
    per_click, per_impression = (columns[name].astype(np.uint64) for name in ("per_click", "per_impression"))
    keys: Array = mix(mix(per_click) + per_impression) ^ columns["campaign"]
    return keys


class Prices:
    """Numbers each distinct offer, so that an open impression needs four bytes for it. 0 is free, with no campaign.

    Entries are only ever added, so another thread may read those that it knows of.
    """

    def __init__(self) -> None:
        self.index = KeyIndex(np.zeros(1, np.uint64))
        # These are by number. Money is in nanos, and a campaign is its key, or MISSING.
        self.campaign = np.zeros(1, np.uint64)
        self.per_click = np.zeros(1, np.int64)
        self.per_impression = np.zeros(1, np.int64)
        self.has_any = False  # Whether there is any entry but the free one.
        self._campaign_ids: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Offer:
        campaign_id = self._campaign_ids.get(int(self.campaign[number]))
        if self.per_click[number]:
            return Offer(campaign_id, "cpc", int(self.per_click[number]) // NANOS)
        if self.per_impression[number]:
            return Offer(campaign_id, "cpm", int(self.per_impression[number]))
        return Offer(campaign_id)

    def numbers_of(self, offers: Sequence[Offer]) -> Array:
        """Return each offer's number, adding those that are new."""
        cpc, cpm = (
            np.array([bid if bid and pricing == unit else 0 for _, pricing, bid in offers], np.int64)
            for unit in ("cpc", "cpm")
        )
        names = [offer.campaign_id for offer in offers]
        columns = {"campaign": campaign_keys(names), "per_click": cpc * NANOS, "per_impression": cpm}
        return self.add(columns, [name for name in set(names) if name])

    def add(self, columns: Arrays, campaign_ids: Sequence[str]) -> Array:
        """Add what `export` returned, and return each row's number."""
        self._campaign_ids.update(zip(campaign_keys(campaign_ids).tolist(), campaign_ids, strict=True))
        numbers = self.index.add(price_keys(columns))
        self.has_any = len(self) > 1
        if len(self) > len(self.campaign):
            self.campaign, self.per_click, self.per_impression = (
                resized(column, 2 * len(self)) for column in (self.campaign, self.per_click, self.per_impression)
            )
        self.campaign[numbers], self.per_click[numbers] = columns["campaign"], columns["per_click"]
        self.per_impression[numbers] = columns["per_impression"]
        return numbers.astype(np.uint32)

    def export(self, numbers: Array) -> tuple[Arrays, list[str]]:
        """Return these prices as columns, and the ids of their campaigns."""
        columns = {name: getattr(self, name)[numbers] for name in ("campaign", "per_click", "per_impression")}
        names = map(self._campaign_ids.get, np.unique(columns["campaign"]).tolist())
        return columns, [name for name in names if name]
