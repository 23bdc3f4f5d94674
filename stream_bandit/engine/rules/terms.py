"""What an impression costs and which campaign pays, fixed when it is decided: a later bid does not change it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array, Arrays, resized
from stream_bandit.columns.key_index import KeyIndex, group_equal

NANOS = 1000  # in a micro. A cpm bid in micros is the price of one impression in nanos, so sums stay exact.


class Terms:
    """Numbers each distinct set of terms, so an open impression holds four bytes. 0 is free, with no campaign.

    The numbers mean nothing to another worker: `export` gives columns that do.
    """

    def __init__(self) -> None:
        self._index = KeyIndex(np.zeros(1, np.uint64))
        self.campaign = np.zeros(1, np.uint64)
        self.click_price = np.zeros(1, np.int64)  # in nanos
        self.impression_price = np.zeros(1, np.int64)
        self.campaign_ids: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._index)

    @property
    def keys(self) -> Array:
        """By number: a name for the terms that is the same on every worker."""
        return self._index.keys

    def numbers_of_keys(self, keys: Array) -> Array:
        return self._index.find(keys).astype(np.uint32)

    def numbers_of(self, offers: Sequence[tuple[str | None, str | None, int | None]]) -> Array:
        """From the campaign_id, pricing and bid_micros of ads or decisions."""
        # No id holds a NUL, so a campaign and an ad of the same name keep separate accounts.
        campaigns = keys_of([name and f"\0{name}" for name, _, _ in offers])
        self.campaign_ids |= {key: name for key, (name, _, _) in zip(campaigns.tolist(), offers, strict=True) if name}
        cpc, cpm = (
            np.array([bid if bid and pricing == unit else 0 for _, pricing, bid in offers], np.int64)
            for unit in ("cpc", "cpm")
        )
        return self.numbers({"campaign": campaigns, "click_price": cpc * NANOS, "impression_price": cpm})

    def numbers(self, columns: Arrays) -> Array:
        """The reverse of `export`."""
        campaign, per_click, per_impression = columns["campaign"], columns["click_price"], columns["impression_price"]
        numbers = self._index.add(mix(mix(per_click.astype(np.uint64)) + per_impression.astype(np.uint64)) ^ campaign)
        if len(self) > len(self.campaign):
            self.campaign, self.click_price, self.impression_price = (
                resized(column, 2 * len(self)) for column in (self.campaign, self.click_price, self.impression_price)
            )
        self.campaign[numbers], self.click_price[numbers] = campaign, per_click
        self.impression_price[numbers] = per_impression
        return numbers.astype(np.uint32)

    def export(self, numbers: Array) -> Arrays:
        return {
            "campaign": self.campaign[numbers],
            "click_price": self.click_price[numbers],
            "impression_price": self.impression_price[numbers],
        }

    def describe(self, numbers: Array, rows: int) -> tuple[dict[str, list[Any]], Array]:
        """A decision's fields for each distinct number, and which of them each row has. No numbers means all 0."""
        distinct, entries = [0], np.zeros(rows, np.int64)
        if len(numbers):
            entries, first = group_equal(numbers.astype(np.uint64))
            distinct = numbers[first].tolist()
        columns = zip(*map(self._fields, distinct), strict=True)
        return dict(zip(("campaign_id", "pricing", "bid_micros"), map(list, columns), strict=True)), entries

    def _fields(self, number: int) -> tuple[str | None, str | None, int | None]:
        campaign_id = self.campaign_ids.get(int(self.campaign[number]))
        if self.click_price[number]:
            return campaign_id, "cpc", int(self.click_price[number]) // NANOS
        if self.impression_price[number]:
            return campaign_id, "cpm", int(self.impression_price[number])
        return campaign_id, None, None
