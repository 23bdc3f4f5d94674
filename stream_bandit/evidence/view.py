"""The ledger as a policy sees it: arrays over the ads that are active now, in catalog order."""

from dataclasses import dataclass

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.evidence.ledger import AD_HALF, CLICKS, EXPOSURE, TRIES, Ledger, cell_keys


@dataclass(frozen=True)
class Evidence:
    """Always current: nothing here is cached, so read it once in `fit` and keep what is needed in the model.

    A feature is a uint32: its name's hash in the high 16 bits and its value's in the low 16. 0 is padding.
    """

    ledger: Ledger
    ad_keys: Array  # [ads] the same on every worker and in every run, unlike an ad's position
    ad_features: Array  # [ads, most features]
    per_click: Array  # [ads] what a click is worth; about 1 on average, and exactly 1 without bids
    per_impression: Array  # [ads] what showing the ad is worth, in the same unit
    exposure_scale: Array | float = 1.0  # [ads] above 1 for an ad clicked sooner, or seen on placements clicked more

    @property
    def ads(self) -> int:
        return len(self.ad_keys)

    def counts(self) -> tuple[Array, Array, Array]:
        """Tries, clicks and exposure for each ad. Its rate is clicks / exposure; tries include pending ones."""
        sums = np.maximum(self.ledger.ads.get(self.ad_keys), 0)
        return sums[:, TRIES], sums[:, CLICKS], np.maximum(sums[:, EXPOSURE] * self.exposure_scale, sums[:, CLICKS])

    def worth(self, rates: Array) -> Array:
        """What an impression of each ad would earn at these click rates."""
        worth: Array = rates * self.per_click + self.per_impression
        return worth

    def in_context(self, ads: Array, features: Array) -> Array:
        """The sums for ads under features, which broadcast. The last axis is TRIES, CLICKS, EXPOSURE."""
        sums: Array = np.maximum(self.ledger.context.get(cell_keys(self.ad_keys[ads], features)), 0)
        return sums

    def cells(self) -> tuple[Array, Array, Array]:
        """Every pair of an active ad and a feature that has been tried: the ad, the feature and the sums."""
        halves = KeyIndex()
        ad_of_half = np.full(self.ads + 1, -1)
        ad_of_half[halves.add(self.ad_keys & AD_HALF)] = np.arange(self.ads)
        context = self.ledger.context
        ads = ad_of_half[halves.find(context.keys & AD_HALF)]
        active = ads >= 0
        return ads[active], context.keys[active].astype(np.uint32), np.maximum(context.sums[active], 0)
