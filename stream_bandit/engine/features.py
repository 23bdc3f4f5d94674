"""Reduces a request's placement, context, tags and numbers to a few uint32 features, in bounded memory."""

from typing import Final

import numpy as np

from stream_bandit.columns.hashing import MISSING, key_of, mix
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.state import State
from stream_bandit.evidence import feature_of

_VOCABULARY = 8192  # Values of all names together. When it is full it starts again, and common values soon return.
_BUCKETS = 2 * _VOCABULARY  # This must be a power of two.
_ADMITTED_AT_ONCE = 128  # So many values of each name join the vocabulary when first seen.
_TIMES_TO_ADMIT = 16  # Later values must come up this often among _VOCABULARY unknown values.
_NUMBER_NAMES = 128
_NUMBER_SAMPLE = 512
_NUMBER_BINS = (2, 8)  # The coarse split learns quickly, and the fine one follows a curve.
# A request's other tags serve only for targeting. With these, its count of features still fits in a byte.
_MOST_TAGS = 32
_SIZE, _MISSES = range(2)


def placement_name() -> np.uint64:
    # No context key is spelled with a NUL, so a context entry called "placement" stays its own feature.
    return key_of("\0placement")


@kernel
def _bucket(feature: int, known: Array) -> int:
    bucket = int(np.int64(mix(np.uint64(feature)) >> np.uint64(1))) & (_BUCKETS - 1)
    while known[bucket] and known[bucket] != feature:
        bucket = (bucket + 1) & (_BUCKETS - 1)
    return bucket


@kernel
def _admitted(feature: int, known: Array, per_name: Array, times_seen: Array, counters: Array) -> int:
    """Add an unknown feature to the vocabulary if it may join. If not, return its name's feature for rare values."""
    scrambled, bucket = int(np.int64(mix(np.uint64(feature)) >> np.uint64(1))), _bucket(feature, known)
    name = (feature >> 16) % len(per_name)
    if per_name[name] < _ADMITTED_AT_ONCE:
        per_name[name] += 1
    else:
        counters[_MISSES] += 1
        if counters[_MISSES] % _VOCABULARY == 0:
            times_seen[:] = 0
        if times_seen[scrambled % len(times_seen)] < _TIMES_TO_ADMIT:
            times_seen[scrambled % len(times_seen)] += 1
            return (feature & 0xFFFF0000) | 1
        times_seen[scrambled % len(times_seen)] = 0
    known[bucket] = feature
    counters[_SIZE] += 1
    if counters[_SIZE] == _VOCABULARY:
        known[:], per_name[:], counters[_SIZE] = 0, 0, 0
    return feature


@kernel
def _rank(name: np.uint64, value: float, names: Array, samples: Array, sizes: Array) -> float:
    """Return the value's rank among the name's first values, from 0 to 1, or -1 if there is no room for the name."""
    bucket = int(np.int64(name % np.uint64(len(names))))
    for _ in range(len(names)):
        if names[bucket] in (name, MISSING):
            break
        bucket = (bucket + 1) % len(names)
    else:
        return -1.0
    names[bucket] = name
    if sizes[bucket] < samples.shape[1]:
        at = sizes[bucket]
        while at and samples[bucket, at - 1] > value:
            samples[bucket, at] = samples[bucket, at - 1]
            at -= 1
        samples[bucket, at] = value
        sizes[bucket] += 1
    below, above = 0, sizes[bucket]
    while below < above:
        middle = (below + above) // 2
        below, above = (middle + 1, above) if samples[bucket, middle] < value else (below, middle)
    above = below
    while above < sizes[bucket] and samples[bucket, above] == value:
        above += 1
    return float((below + above + 1) / (2 * sizes[bucket] + 2))


@kernel
def _first_tags(offsets: Array, names: Array, values: Array) -> tuple[Array, Array]:
    """Return the features of each request's first _MOST_TAGS tags, as offsets and values.

    The names take turns, so that one long list does not crowd out the others.
    """
    chosen_offsets, chosen, end = np.zeros_like(offsets), np.empty(len(names), np.uint32), 0
    for row in range(len(offsets) - 1):
        first, last = offsets[row], offsets[row + 1]
        turn, full, is_left = 0, end + _MOST_TAGS, True
        while is_left and end < full:
            place, is_left = 0, False
            for at in range(first, last):
                place = 0 if at > first and names[at] != names[at - 1] else place
                if values[at] != MISSING and end < full:
                    if place == turn or last - first <= _MOST_TAGS:
                        chosen[end] = feature_of(names[at], values[at])
                        end += 1
                    elif place > turn:
                        is_left = True
                    place += 1
            turn += 1
        chosen_offsets[row + 1] = end
    return chosen_offsets, chosen[:end]


@kernel
def _encode(
    placement_name: np.uint64,
    placement: Array,
    context: tuple[Array, Array, Array],
    tags: tuple[Array, Array, Array],
    numbers: tuple[Array, Array, Array],
    vocabulary: tuple[Array, Array, Array, Array],
    scales: tuple[Array, Array, Array],
) -> tuple[Array, Array]:
    known, per_name, times_seen, counters = vocabulary
    context_offsets, context_names, context_values = context
    tag_offsets, tag_features = _first_tags(*tags)
    number_offsets, number_names, number_values = numbers
    offsets = np.zeros(len(placement) + 1, np.int64)
    most = len(placement) + len(context_names) + len(_NUMBER_BINS) * len(number_names)
    features = np.empty(most + len(tag_features), np.uint32)
    end = 0
    for row in range(len(placement)):
        start = end
        features[end] = feature_of(placement_name, placement[row])
        end += 1
        for at in range(context_offsets[row], context_offsets[row + 1]):
            if context_names[at] != MISSING:
                features[end] = feature_of(context_names[at], context_values[at])
                end += 1
        for at in range(start, end):
            feature = int(np.int64(features[at]))
            if not known[_bucket(feature, known)]:
                features[at] = _admitted(feature, known, per_name, times_seen, counters)
        for at in range(tag_offsets[row], tag_offsets[row + 1]):
            feature, is_new = int(np.int64(tag_features[at])), True
            if not known[_bucket(feature, known)]:
                feature = _admitted(feature, known, per_name, times_seen, counters)
            # Rare values share one feature, and a value may be given twice. A repeat would double its evidence.
            for earlier in range(start, end):
                is_new &= features[earlier] != feature
            features[end] = feature
            end += is_new
        for at in range(number_offsets[row], number_offsets[row + 1]):
            name = number_names[at]
            rank = _rank(name, number_values[at], *scales) if name != MISSING else -1.0
            if rank >= 0:
                for bins in _NUMBER_BINS:
                    value = np.uint64(2 + int(rank * bins)) << np.uint64(48)
                    features[end] = feature_of(mix(name + np.uint64(bins)), value)
                    end += 1
        offsets[row + 1] = end
    return offsets, features[:end]


class FeatureEncoder:
    """Features are hashes, so they mean the same on every worker. A row's first feature is its placement.

    Values too rare to learn from, such as ids, share one feature. A number becomes its half and its eighth
    by rank, so neither its scale nor its outliers matter. A tag is the same feature as a context entry of its value.
    """

    scope: Final = "per_worker"

    def __init__(self) -> None:
        self._state: Arrays = {
            "known": np.zeros(_BUCKETS, np.uint32),
            "per_name": np.zeros(4096, np.uint8),
            "times_seen": np.zeros(_VOCABULARY, np.uint8),
            "counters": np.zeros(2, np.int64),
            "number_names": np.zeros(_NUMBER_NAMES, np.uint64),
            "number_samples": np.zeros((_NUMBER_NAMES, 0)),
            "number_sizes": np.zeros(_NUMBER_NAMES, np.int64),
        }

    def encode(self, requests: Requests) -> Ragged:
        """Return each request's features. This also updates the vocabulary and the samples of numbers."""
        state = self._state
        if len(requests.number_names.values) and not state["number_samples"].size:
            state["number_samples"] = np.zeros((_NUMBER_NAMES, _NUMBER_SAMPLE))
        return Ragged(
            *_encode(
                placement_name(),
                requests.placement,
                (*requests.context_names, requests.context_values.values),
                (*requests.tag_names, requests.tag_values.values),
                (*requests.number_names, requests.number_values.values),
                (state["known"], state["per_name"], state["times_seen"], state["counters"]),
                (state["number_names"], state["number_samples"], state["number_sizes"]),
            )
        )

    def save(self, changes_only: bool) -> State:
        return self._state

    def load(self, state: State) -> None:
        self._state = state
