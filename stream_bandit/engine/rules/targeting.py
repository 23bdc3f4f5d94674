"""Where and when: placements, targeting and flights, worked out once for each kind of request."""

import numpy as np

from stream_bandit.columns.hashing import key_of, mix
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import bucket_of
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.rules.stated import PLACEMENT, StatedRules, pair_key


@kernel
def _match(
    requests: tuple[Array, Array, Array, Array, Array], known: tuple[Array, Array, Array, Array], placement: np.uint64
) -> tuple[Array, Array]:
    """Each request's kind, and its pairs: the placement's, then the context's. -1 for one that no ad lists."""
    times, placements, offsets, names, values = requests
    buckets, keys, taker_offsets, era_starts = known
    kinds, pairs = np.empty(len(times), np.uint64), np.empty(len(times) + len(names), np.int64)
    for row, time in enumerate(times):
        era, beyond = 0, len(era_starts)
        while era < beyond:
            middle = (era + beyond) // 2
            era, beyond = (middle + 1, beyond) if era_starts[middle] <= time else (era, middle)
        kind = mix(np.uint64(2 * era + 1))
        for at in range(offsets[row] - 1, offsets[row + 1]):
            in_context = at >= offsets[row]
            key = pair_key(names[at], values[at]) if in_context else pair_key(placement, placements[row])
            pair = buckets[bucket_of(buckets, keys, key)]
            counts = 0 <= pair < len(taker_offsets) - 1 and taker_offsets[pair] < taker_offsets[pair + 1]
            if counts and in_context:
                counts = names[at] != placement
                # Avro lets a map repeat a key. The last counts, or one condition could be met twice.
                for later in range(at + 1, offsets[row + 1]):
                    counts &= names[later] != names[at]
            pairs[row + at + 1] = pair if counts else -1
            if counts:
                kind += mix(np.uint64(2 * pair + 2))
        kinds[row] = kind
    return kinds, pairs


@kernel
def _allow(
    allowed: Array, rows: Array, matched: tuple[Array, Array, Array], takers: Ragged, rules: tuple[Array, Array, Array]
) -> None:
    times, offsets, pairs = matched
    conditions, starts, ends = rules
    met = np.empty(len(conditions), np.int8)
    for kind, row in enumerate(rows):
        met[:] = 0
        for pair in pairs[offsets[row] + row : offsets[row + 1] + row + 1]:
            if pair >= 0:
                for taker in range(takers.offsets[pair], takers.offsets[pair + 1]):
                    met[takers.values[taker]] += 1
        time = times[row]
        for ad in range(len(conditions)):
            allowed[kind, ad] = (met[ad] == conditions[ad]) & (starts[ad] <= time) & (time < ends[ad])


class Targeting:
    """An ad is allowed when the request matches one listed pair of name and value for each of its conditions.

    Requests are of one kind if they match the same pairs, and no flight starts or ends between them.
    """

    def __init__(self, stated: StatedRules, slots: Array, position_of_slot: Array) -> None:
        """`slots` are those of the active ads."""
        flights = stated.flights[slots].T.copy()
        self._rules = stated.conditions[slots], flights[0], flights[1]
        self._era_starts, self._pairs = np.sort(flights, axis=None), stated.pairs
        self._takers = Ragged.grouped(stated.listed_pairs, len(stated.pairs), position_of_slot[stated.listed_slots])

    def match(self, requests: Requests) -> tuple[Array, Array]:
        """A key for each request's kind, and the pairs that `allow` needs."""
        columns = requests.time, requests.placement, *requests.context_names, requests.context_values.values
        return _match(columns, (*self._pairs.table, self._takers.offsets, self._era_starts), key_of(PLACEMENT))

    def allow(self, allowed: Array, requests: Requests, pairs: Array, rows: Array) -> None:
        """Fill in a row of `allowed` for each of these requests."""
        _allow(allowed, rows, (requests.time, requests.context_names.offsets, pairs), self._takers, self._rules)
