"""Where and when an ad may run: placements, targeting and flights, worked out once for each kind of request.

An ad is allowed when the request has one of the listed (name, value) pairs for each of the ad's conditions. Requests
are of one kind if they match the same pairs, and no flight starts or ends between their times.
"""

import numpy as np

from stream_bandit.columns.hashing import key_of, mix
from stream_bandit.columns.kernel import Array, kernel, resized
from stream_bandit.columns.key_index import KeyIndex, bucket_of, group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog.rule_columns import PLACEMENT, RuleColumns, pair_key
from stream_bandit.engine.rules.eligibility import Eligibility, shortlists

_MOST_CELLS = 32_000_000  # Kinds of request times ads.
_MOST_KINDS = 16_384  # Each kind makes it slower to hold an ad back.


@kernel
def _match(
    requests: tuple[Array, Array, Array, Array, Array], known: tuple[Array, Array, Array, Array], placement: np.uint64
) -> tuple[Array, Array]:
    """Return a key for each request's kind, and its pairs: the placement's, then the context's, or -1 if unlisted."""
    times, placements, offsets, names, values = requests
    buckets, keys, listing_offsets, flight_bounds = known
    kinds, pairs = np.empty(len(times), np.uint64), np.empty(len(times) + len(names), np.int64)
    for row, time in enumerate(times):
        period, beyond = 0, len(flight_bounds)
        while period < beyond:
            middle = (period + beyond) // 2
            period, beyond = (middle + 1, beyond) if flight_bounds[middle] <= time else (period, middle)
        kind = mix(np.uint64(2 * period + 1))
        for at in range(offsets[row] - 1, offsets[row + 1]):
            in_context = at >= offsets[row]
            key = pair_key(names[at], values[at]) if in_context else pair_key(placement, placements[row])
            pair = buckets[bucket_of(buckets, keys, key)]
            is_listed = 0 <= pair < len(listing_offsets) - 1 and listing_offsets[pair] < listing_offsets[pair + 1]
            if is_listed and in_context:
                is_listed = names[at] != placement
                # Avro lets a map repeat a key. The last counts, or one condition could be met twice.
                for later in range(at + 1, offsets[row + 1]):
                    is_listed &= names[later] != names[at]
            pairs[row + at + 1] = pair if is_listed else -1
            if is_listed:
                kind += mix(np.uint64(2 * pair + 2))
        kinds[row] = kind
    return kinds, pairs


@kernel
def _fill_targeted(
    allowed: Array,
    rows: Array,
    matched: tuple[Array, Array, Array],
    ads_by_pair: Ragged,
    rules: tuple[Array, Array, Array],
) -> None:
    """Fill in which ads target each new kind, given the row of one request of that kind."""
    times, offsets, pairs = matched
    conditions, starts, ends = rules
    met = np.empty(len(conditions), np.int8)
    for kind, row in enumerate(rows):
        met[:] = 0
        for pair in pairs[offsets[row] + row : offsets[row + 1] + row + 1]:
            if pair >= 0:
                for listing in range(ads_by_pair.offsets[pair], ads_by_pair.offsets[pair + 1]):
                    met[ads_by_pair.values[listing]] += 1
        time = times[row]
        for ad in range(len(conditions)):
            allowed[kind, ad] = (met[ad] == conditions[ad]) & (starts[ad] <= time) & (time < ends[ad])


@kernel
def _fill_audiences(first: int, last: int, table: tuple[Array, Array, Array], tier: Array, closed: Array) -> None:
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
def _toggle_closed(kinds: int, table: tuple[Array, Array, Array], tier: Array, closed: Array, ads: Array) -> None:
    """Close these ads if they are open, and open them if they are closed, for all known kinds."""
    targeted, allowed, counts = table
    tiers = len(allowed) // len(targeted)
    for ad in ads:
        closed[ad] = not closed[ad]
    for kind in range(kinds if len(ads) else 0):
        for ad in ads:
            if targeted[kind, ad]:
                allowed[kind * tiers + tier[ad], ad] = not closed[ad]
                counts[kind * tiers + tier[ad]] += -1 if closed[ad] else 1


class Targeting:
    """A table of the ads that are open to each kind of request. It is edited as limits hold ads back or free them.

    Paid ads come before unpriced ones. So where there are both, each kind of request has two audiences, one for each
    tier, and a request takes the second only if nothing in the first is eligible.
    """

    def __init__(self, rules: RuleColumns, indexes: Array, active_index: Array, is_paid: Array) -> None:
        """`indexes` are the active ads' ad indexes, and `active_index` maps each ad index back, or to -1."""
        flights, ads = rules.flights[indexes].T.copy(), len(indexes)
        self._rules = rules.condition_count[indexes], flights[0], flights[1]
        self._flight_bounds, self._pairs = np.sort(flights, axis=None), rules.pairs
        self._ads_by_pair = Ragged.grouped(rules.listed_pairs, len(rules.pairs), active_index[rules.listing_ads])
        self._most_kinds = max(16, _MOST_CELLS // max(1, ads))
        self._tiers = 2 if is_paid.any() and not is_paid.all() else 1
        self._tier = (~is_paid * (self._tiers - 1)).astype(np.int8)
        self._all_ads = np.arange(ads, dtype=np.int32)
        self._kinds, self._closed = KeyIndex(), np.zeros(ads, bool)
        # What each kind is targeted by, what each audience is allowed, and how many ads that is.
        self._table = np.zeros((1, ads), bool), np.zeros((self._tiers, ads), bool), np.zeros(self._tiers, np.int64)

    def most_at_once(self, requests: Requests) -> int:
        """Return how many of the first requests are of few enough kinds to fit in the table."""
        if len(requests) <= self._most_kinds:
            return len(requests)
        first = group_equal(self._kinds_and_pairs(requests)[0])[1]
        return int(first[self._most_kinds]) if len(first) > self._most_kinds else len(requests)

    def narrow(self, eligibility: Eligibility, requests: Requests, closed: Array) -> Eligibility:
        """Allow only the ads that target each request and are not `closed`. The result holds until the next call."""
        keys, pairs = self._kinds_and_pairs(requests)
        if len(self._kinds) > min(self._most_kinds, _MOST_KINDS):
            self._kinds = KeyIndex()
        known = len(self._kinds)
        _toggle_closed(known, self._table, self._tier, self._closed, (closed != self._closed).nonzero()[0])
        kinds = self._kinds.add(keys)
        if len(self._kinds) > known:
            self._make_room(len(self._kinds))
            first = group_equal(keys)[1]
            matched = requests.time, requests.context_names.offsets, pairs
            _fill_targeted(
                self._table[0][known:], first[kinds[first] >= known], matched, self._ads_by_pair, self._rules
            )
            _fill_audiences(known, len(self._kinds), self._table, self._tier, self._closed)
        _, allowed, counts = self._table
        if self._tiers == 1:
            return eligibility._replace(allowed=allowed, allowed_count=counts, audience=kinds)
        paid = eligibility._replace(allowed=allowed, allowed_count=counts, audience=2 * kinds)
        eligible = shortlists(paid, np.arange(len(kinds)), self._all_ads, 0)[2]
        return paid._replace(audience=paid.audience + (eligible == 0))

    def _kinds_and_pairs(self, requests: Requests) -> tuple[Array, Array]:
        columns = requests.time, requests.placement, *requests.context_names, requests.context_values.values
        return _match(columns, (*self._pairs.table, self._ads_by_pair.offsets, self._flight_bounds), key_of(PLACEMENT))

    def _make_room(self, kinds: int) -> None:
        targeted, allowed, counts = self._table
        if kinds > len(targeted):
            kinds = max(kinds, min(2 * kinds, 2 * self._most_kinds))
            audiences = kinds * self._tiers
            self._table = resized(targeted, kinds), resized(allowed, audiences), resized(counts, audiences)
