"""The ads that are open to each kind of request. The table outlives a batch, and is edited as limits open and close.

Where some ads have bids and some have none, a kind has two audiences: its paid ads, then its unpriced ones.
"""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel, resized
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.eligibility import Eligibility, contenders
from stream_bandit.engine.rules.targeting import Targeting

_MOST_CELLS = 32_000_000  # kinds times ads
_MOST_KINDS = 16_384  # Each makes closing an ad dearer.


@kernel
def _open(first: int, last: int, table: tuple[Array, Array, Array], tier: Array, closed: Array) -> None:
    """Work out the audiences of new kinds."""
    targeted, allowed, counts = table
    tiers = len(allowed) // len(targeted)
    for audience in range(first * tiers, last * tiers):
        kind, own, count = audience // tiers, audience % tiers, 0
        for ad in range(len(tier)):
            is_open = targeted[kind, ad] & (tier[ad] == own) & (not closed[ad])
            allowed[audience, ad] = is_open
            count += is_open
        counts[audience] = count


@kernel
def _flip(kinds: int, table: tuple[Array, Array, Array], tier: Array, closed: Array, ads: Array) -> None:
    targeted, allowed, counts = table
    tiers = len(allowed) // len(targeted)
    for ad in ads:
        closed[ad] = not closed[ad]
    for kind in range(kinds if len(ads) else 0):
        for ad in ads:
            if targeted[kind, ad]:
                allowed[kind * tiers + tier[ad], ad] = not closed[ad]
                counts[kind * tiers + tier[ad]] += -1 if closed[ad] else 1


class Audiences:
    def __init__(self, targeting: Targeting, paid: Array) -> None:
        self._targeting, ads = targeting, len(paid)
        self._most_kinds = max(16, _MOST_CELLS // max(1, ads))
        self._tiers = 2 if paid.any() and not paid.all() else 1
        self._tier = (~paid * (self._tiers - 1)).astype(np.int8)
        self._positions = np.arange(ads, dtype=np.int32)
        self._kinds, self._closed = KeyIndex(), np.zeros(ads, bool)
        self._table = np.zeros((1, ads), bool), np.zeros((self._tiers, ads), bool), np.zeros(self._tiers, np.int64)

    def most_at_once(self, requests: Requests) -> int:
        """How many of the first requests are of few enough kinds to fit in the table."""
        if len(requests) <= self._most_kinds:
            return len(requests)
        first = group_equal(self._targeting.match(requests)[0])[1]
        return int(first[self._most_kinds]) if len(first) > self._most_kinds else len(requests)

    def narrow(self, eligibility: Eligibility, requests: Requests, closed: Array) -> Eligibility:
        """The result holds until the next call."""
        keys, pairs = self._targeting.match(requests)
        if len(self._kinds) > min(self._most_kinds, _MOST_KINDS):
            self._kinds = KeyIndex()
        known = len(self._kinds)
        _flip(known, self._table, self._tier, self._closed, (closed != self._closed).nonzero()[0])
        kinds = self._kinds.add(keys)
        if len(self._kinds) > known:
            self._make_room(len(self._kinds))
            first = group_equal(keys)[1]
            self._targeting.allow(self._table[0][known:], requests, pairs, first[kinds[first] >= known])
            _open(known, len(self._kinds), self._table, self._tier, self._closed)
        _, allowed, counts = self._table
        if self._tiers == 1:
            return eligibility._replace(allowed=allowed, allowed_count=counts, audience=kinds)
        paid = eligibility._replace(allowed=allowed, allowed_count=counts, audience=2 * kinds)
        eligible = contenders(paid, np.arange(len(kinds)), self._positions, 0)[2]
        return paid._replace(audience=paid.audience + (eligible == 0))

    def _make_room(self, kinds: int) -> None:
        targeted, allowed, counts = self._table
        if kinds > len(targeted):
            kinds = max(kinds, min(2 * kinds, 2 * self._most_kinds))
            audiences = kinds * self._tiers
            self._table = resized(targeted, kinds), resized(allowed, audiences), resized(counts, audiences)
