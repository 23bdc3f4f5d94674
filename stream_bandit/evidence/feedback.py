"""One step of learning: some impressions were shown, were clicked, or had more time to be clicked."""

from dataclasses import dataclass

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.ragged import Ragged
from stream_bandit.evidence.ledger import AD_HALF, Ledger


@kernel
def _cells(ad_keys: Array, amounts: Array, offsets: Array, features: Array) -> tuple[Array, Array]:
    keys, repeated = np.empty(len(features), np.uint64), np.empty(len(features))
    for row in range(len(ad_keys)):
        for at in range(offsets[row], offsets[row + 1]):
            keys[at] = (ad_keys[row] & AD_HALF) | np.uint64(features[at])
            repeated[at] = amounts[row]
    return keys, repeated


@dataclass(frozen=True)
class Feedback:
    """Over its life an impression gives 1 of TRIES, 0 or 1 of CLICKS, and EXPOSURE in steps that sum to 1.

    An exposure step is negative when the delay curve turns out slower than was thought.
    """

    column: int  # TRIES, CLICKS or EXPOSURE
    amount: Array
    impression_key: Array  # the same on every visit, to seed draws that belong to an impression
    ad_key: Array
    propensity: Array
    features: Ragged

    def cells(self) -> tuple[Array, Array]:
        """A cell key and an amount for each feature of each impression."""
        return _cells(self.ad_key, self.amount, *self.features)

    def add_to(self, ledger: Ledger) -> None:
        ledger.ads.add(self.ad_key, self.column, self.amount)
        keys, amounts = self.cells()
        ledger.context.add(keys, self.column, amounts)
