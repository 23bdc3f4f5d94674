"""The rules of one version of the catalog, as arrays over its active ads."""

import numpy as np

from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.eligibility import Eligibility
from stream_bandit.engine.rules.budgets import Budgets
from stream_bandit.engine.rules.targeting import Targeting
from stream_bandit.engine.rules.value import paid_first

_MOST_CELLS = 32_000_000  # in one table of audiences by ads


@kernel
def _joined(first: Ragged, second: Ragged) -> tuple[Array, Array]:
    offsets = first.offsets + second.offsets
    values = np.empty(offsets[-1], np.int32)
    for row in range(len(offsets) - 1):
        for at in range(first.offsets[row], first.offsets[row + 1]):
            values[second.offsets[row] + at] = first.values[at]
        for at in range(second.offsets[row], second.offsets[row + 1]):
            values[first.offsets[row + 1] + at] = second.values[at]
    return offsets, values


class Rulebook:
    def __init__(self, catalog: Catalog, position_of_slot: Array, paid: Array) -> None:
        ads = sorted((ad for ad in catalog.ruled.values() if ad.active), key=lambda ad: ad.ad_id)
        slots = catalog.index.find(keys_of([ad.ad_id for ad in ads]))
        positions = position_of_slot[slots]
        self.targeting = Targeting(ads, positions, len(paid))
        self.budgets = Budgets(catalog, ads, positions)
        self.capped = np.zeros(len(paid), bool)
        self.capped[positions] = catalog.caps[slots, 1] > 0
        # Bit i of a decision's `held_back` is the i-th of these: the ads with a limit or cap, in order of id.
        self.holdable = positions[self.capped[positions] | np.isin(positions, self.budgets.positions)]
        self._bit = np.full(len(paid), -1)
        self._bit[self.holdable] = np.arange(len(self.holdable))
        self.held_back_bytes = -(-len(self.holdable) // 8)
        self.most_requests = max(16, _MOST_CELLS // max(1, len(paid)))  # to ask about at once
        self._paid = paid if paid.any() and not paid.all() else None

    def narrow(
        self, eligibility: Eligibility, requests: Requests, closed: Array | None, held: Ragged | None
    ) -> Eligibility:
        """Apply the rules. `closed` ads are held back from every request, and `held` ones from one each."""
        allowed, audience = eligibility.allowed, eligibility.audience
        if self.targeting.in_use:
            allowed, audience = self.targeting.audiences(requests)
        if closed is not None:
            allowed = allowed & ~closed
        narrowed = eligibility._replace(
            allowed=allowed, allowed_count=np.count_nonzero(allowed, axis=1), audience=audience
        )
        if held is not None and len(held.values):
            offsets, exclude = _joined(Ragged(eligibility.exclude_offsets, eligibility.exclude), held)
            narrowed = narrowed._replace(exclude_offsets=offsets, exclude=exclude)
        return narrowed if self._paid is None else paid_first(narrowed, self._paid)

    def pack_held_back(self, closed: Array, held: Ragged) -> Array:
        """A row of bytes for each request."""
        packed = np.tile(np.packbits(closed[self.holdable], bitorder="little"), (len(held.offsets) - 1, 1))
        active = held.values >= 0
        bits = self._bit[held.values[active]]
        np.bitwise_or.at(packed, (held.row_of_value[active], bits // 8), (1 << bits % 8).astype(np.uint8))
        return packed

    def unpack_held_back(self, packed: Array) -> Ragged:
        """For each request, the positions of the ads held back from it."""
        rows, bits = np.nonzero(np.unpackbits(packed, axis=1, count=len(self.holdable), bitorder="little"))
        return Ragged.from_lengths(np.bincount(rows, minlength=len(packed)), self.holdable[bits])
