"""The rules of one version of the catalog, as arrays over its active ads."""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.eligibility import Eligibility
from stream_bandit.engine.rules.audiences import Audiences
from stream_bandit.engine.rules.budgets import Budgets
from stream_bandit.engine.rules.held_back import HeldBack
from stream_bandit.engine.rules.targeting import Targeting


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
        slots = np.flatnonzero(position_of_slot >= 0)
        self.audiences = Audiences(Targeting(catalog.stated, slots, position_of_slot), paid)
        self.budgets = Budgets(catalog, slots)
        self.capped = catalog.caps[slots, 1] > 0
        self.has_caps = bool(self.capped.any())
        by_id = position_of_slot[catalog.stated.in_id_order]
        holdable = np.append(self.capped | (self.budgets.limited_at >= 0), False)
        self.held_back = HeldBack(by_id[holdable[by_id]], len(slots))
        self._none_closed = np.zeros(len(slots), bool)

    def narrow(
        self, eligibility: Eligibility, requests: Requests, closed: Array | None, held: Ragged | None
    ) -> Eligibility:
        """Apply the rules. `closed` ads are held back from every request, and `held` ones from one each."""
        if held is not None and len(held.values):
            offsets, exclude = _joined(Ragged(eligibility.exclude_offsets, eligibility.exclude), held)
            eligibility = eligibility._replace(exclude_offsets=offsets, exclude=exclude)
        return self.audiences.narrow(eligibility, requests, self._none_closed if closed is None else closed)
