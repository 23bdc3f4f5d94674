"""Where and when an ad may run: placements, targeting and flights, worked out once for each kind of request.

An ad is allowed when the request has one of the listed (name, value) pairs for each of the ad's conditions. Requests
are of one kind if they match the same pairs, and no flight starts or ends between their times.
"""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.hashing import key_of, mix
from stream_bandit.columns.kernel import Array, kernel, resized
from stream_bandit.columns.key_index import KeyIndex, bucket_of, group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.catalog.rule_columns import PLACEMENT, RuleColumns, pair_key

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


class Targeted(NamedTuple):
    """The ads that target each request of a batch. It holds until `Targeting` is next called."""

    table: Array  # [at least `known` kinds, active ads]
    kinds: Array  # [requests] Each request's row in the table.
    unchanged: int  # So many rows are as they were after the last call.
    known: int  # So many rows are in use.


class Targeting:
    """A table of the ads that target each kind of request."""

    def __init__(self, rules: RuleColumns, indexes: Array, active_index: Array) -> None:
        """`indexes` are the active ads' ad indexes, and `active_index` maps each ad index back, or to -1."""
        flights, ads = rules.flights[indexes].T.copy(), len(indexes)
        self._rules = rules.condition_count[indexes], flights[0], flights[1]
        self._flight_bounds, self._pairs = np.sort(flights, axis=None), rules.pairs
        self._ads_by_pair = Ragged.grouped(rules.listed_pairs, len(rules.pairs), active_index[rules.listing_ads])
        self._most_kinds = max(16, _MOST_CELLS // max(1, ads))
        self._kinds, self._table = KeyIndex(), np.zeros((1, ads), bool)

    def most_at_once(self, requests: Requests) -> int:
        """Return how many of the first requests are of few enough kinds to fit in the table."""
        if len(requests) <= self._most_kinds:
            return len(requests)
        first = group_equal(self._kinds_and_pairs(requests)[0])[1]
        return int(first[self._most_kinds]) if len(first) > self._most_kinds else len(requests)

    def match(self, requests: Requests) -> Targeted:
        keys, pairs = self._kinds_and_pairs(requests)
        if len(self._kinds) > min(self._most_kinds, _MOST_KINDS):
            self._kinds = KeyIndex()
        known = len(self._kinds)
        kinds = self._kinds.add(keys)
        if len(self._kinds) > known:
            self._make_room(len(self._kinds))
            first = group_equal(keys)[1]
            matched = requests.time, requests.context_names.offsets, pairs
            _fill_targeted(self._table[known:], first[kinds[first] >= known], matched, self._ads_by_pair, self._rules)
        return Targeted(self._table, kinds, known, len(self._kinds))

    def _kinds_and_pairs(self, requests: Requests) -> tuple[Array, Array]:
        columns = requests.time, requests.placement, *requests.context_names, requests.context_values.values
        return _match(columns, (*self._pairs.table, self._ads_by_pair.offsets, self._flight_bounds), key_of(PLACEMENT))

    def _make_room(self, kinds: int) -> None:
        if kinds > len(self._table):
            self._table = resized(self._table, max(kinds, min(2 * kinds, 2 * self._most_kinds)))
