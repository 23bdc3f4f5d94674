"""Where and when: placements, targeting and flights, worked out once for each kind of request in a batch."""

from collections.abc import Sequence

import numpy as np

from stream_bandit.columns.hashing import key_of, keys_of, mix
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import KeyIndex, group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.ad import Ad
from stream_bandit.engine.batches import Requests

PLACEMENT = "\0placement"  # as the name of a condition
_ALWAYS = 2**62


@kernel
def _pair_keys(names: Array, values: Array) -> Array:
    keys = np.empty(len(names), np.uint64)
    for at in range(len(names)):
        keys[at] = mix(names[at]) ^ values[at]
    return keys


@kernel
def _kinds(era: Array, placement_pairs: Array, offsets: Array, names: Array, pairs: Array) -> Array:
    """Equal for requests that match the same pairs in the same era. Blanks pairs whose name comes again."""
    kinds = np.empty(len(era), np.uint64)
    for row in range(len(era)):
        kind = mix(np.uint64(2 * era[row] + 1)) + mix(np.uint64(2 * placement_pairs[row] + 2))
        for at in range(offsets[row], offsets[row + 1]):
            if pairs[at] >= 0:
                # Avro lets a map repeat a key. The last counts, or one condition could be met twice.
                for later in range(at + 1, offsets[row + 1]):
                    if names[later] == names[at]:
                        pairs[at] = -1
                kind += mix(np.uint64(2 * pairs[at] + 2))
        kinds[row] = kind
    return kinds


@kernel
def _allowed(
    rows: Array, times: Array, matched: tuple[Array, Array, Array], takers: Ragged, rules: tuple[Array, Array, Array]
) -> Array:
    placement_pairs, offsets, pairs = matched
    conditions, starts, ends = rules
    allowed = np.empty((len(rows), len(conditions)), np.bool_)
    met = np.empty(len(conditions), np.int8)
    for kind, row in enumerate(rows):
        met[:] = 0
        for at in range(offsets[row] - 1, offsets[row + 1]):
            pair = pairs[at] if at >= offsets[row] else placement_pairs[row]
            if pair >= 0:
                for taker in range(takers.offsets[pair], takers.offsets[pair + 1]):
                    met[takers.values[taker]] += 1
        time = times[row]
        for ad in range(len(conditions)):
            allowed[kind, ad] = (met[ad] == conditions[ad]) & (starts[ad] <= time) & (time < ends[ad])
    return allowed


def conditions_of(ad: Ad) -> dict[str, list[str]]:
    return {PLACEMENT: ad.placements, **ad.targeting} if ad.placements else ad.targeting


def flights_of(ads: Sequence[Ad]) -> tuple[Array, Array]:
    starts = np.array([-_ALWAYS if ad.starts_at is None else ad.starts_at for ad in ads], np.int64)
    return starts, np.array([_ALWAYS if ad.ends_at is None else ad.ends_at for ad in ads], np.int64)


class Targeting:
    """An ad is allowed when the request matches one listed pair of name and value for each of its conditions."""

    def __init__(self, ads: Sequence[Ad], positions: Array, active: int) -> None:
        """`ads` are those with rules, at these positions among the `active` ones."""
        conditions = np.zeros(active, np.int8)
        starts, ends = np.full(active, -_ALWAYS), np.full(active, _ALWAYS)
        conditions[positions] = [len(conditions_of(ad)) for ad in ads]
        starts[positions], ends[positions] = flights_of(ads)
        self._rules = conditions, starts, ends
        self._era_starts = np.unique(np.concatenate([starts, ends]))
        self.in_use = bool(conditions.any() or (np.abs(self._era_starts) != _ALWAYS).any())

        listed = [
            (name, value, position)
            for ad, position in zip(ads, positions.tolist(), strict=True)
            for name, values in conditions_of(ad).items()
            for value in set(values)
        ]
        names, values, takers = ([item[part] for item in listed] for part in range(3))
        self._pairs = KeyIndex()
        pairs = self._pairs.add(_pair_keys(keys_of(names), keys_of(values)))
        self._takers = Ragged.from_lengths(np.bincount(pairs), np.array(takers, np.int32)[np.argsort(pairs)])

    def audiences(self, requests: Requests) -> tuple[Array, Array]:
        """The ads allowed for each kind of request, and each request's kind."""
        offsets, names = requests.context_names
        placements = self._pairs.find(_pair_keys(np.full(len(requests), key_of(PLACEMENT)), requests.placement))
        pairs = self._pairs.find(_pair_keys(names, requests.context_values.values))
        pairs[names == key_of(PLACEMENT)] = -1
        era = np.searchsorted(self._era_starts, requests.time, side="right")
        audience, first = group_equal(_kinds(era, placements, offsets, names, pairs))
        return _allowed(first, requests.time, (placements, offsets, pairs), self._takers, self._rules), audience
