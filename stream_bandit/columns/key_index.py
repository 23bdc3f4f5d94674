"""A hash table that numbers 64-bit keys in the order they were first added."""

import numpy as np

from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, kernel, resized


@kernel
def bucket_of(buckets: Array, keys: Array, key: np.uint64) -> int:
    """Return the bucket that holds the key's number, or else the empty bucket (holding -1) where it would go."""
    mask = len(buckets) - 1
    bucket = int(np.int64(mix(key) >> np.uint64(1))) & mask
    while buckets[bucket] >= 0 and keys[buckets[bucket]] != key:
        bucket = (bucket + 1) & mask
    return bucket


@kernel
def _look_up(buckets: Array, keys: Array, size: int, wanted: Array, add: bool) -> tuple[Array, int]:
    """Return each wanted key's number, and the table's new size. An unknown key is added if `add`, or else gets -1."""
    numbers = np.empty(len(wanted), np.int64)
    for row in range(len(wanted)):
        bucket = bucket_of(buckets, keys, wanted[row])
        if add and buckets[bucket] < 0:
            buckets[bucket] = size
            keys[size] = wanted[row]
            size += 1
        numbers[row] = buckets[bucket]
    return numbers, size


class KeyIndex:
    """Gives distinct uint64 keys the numbers 0, 1, 2 and so on, by open addressing. Keys cannot be removed."""

    def __init__(self, keys: Array | None = None) -> None:
        self._size = 0
        self._keys = np.empty(0, np.uint64)
        self._buckets = np.full(1, -1, np.int32)
        if keys is not None:
            self.add(keys)

    def __len__(self) -> int:
        return self._size

    @property
    def keys(self) -> Array:
        """The keys, in the order of their numbers."""
        return self._keys[: self._size]

    @property
    def table(self) -> tuple[Array, Array]:
        """The buckets and the keys, which a kernel passes to `bucket_of`."""
        return self._buckets, self._keys

    def find(self, keys: Array) -> Array:
        """Return each key's number, or -1 for an unknown key."""
        return _look_up(self._buckets, self._keys, self._size, keys, False)[0]

    def add(self, keys: Array) -> Array:
        """Return each key's number, giving the next free number to each unknown key."""
        if self._size + len(keys) > len(self._keys):
            capacity = 1 << (self._size + len(keys)).bit_length()
            self._keys = resized(self.keys, capacity)
            self._buckets = np.full(2 * capacity, -1, np.int32)
            _look_up(self._buckets, self._keys, 0, self.keys, True)
        numbers, self._size = _look_up(self._buckets, self._keys, self._size, keys, True)
        return numbers


@kernel
def group_equal(keys: Array) -> tuple[Array, Array]:
    """Group the rows that have equal keys. Return each row's group [rows], and each group's first row [groups]."""
    capacity = 2
    while capacity < 2 * len(keys):
        capacity *= 2
    group, count = _look_up(np.full(capacity, -1, np.int32), np.empty_like(keys), 0, keys, True)
    first = np.empty(count, np.int64)
    for row in range(len(keys) - 1, -1, -1):
        first[group[row]] = row
    return group, first


def last_rows(values: Array) -> dict[int, int]:
    """Map each distinct integer to the last row that holds it."""
    rows = len(values) - 1 - group_equal(values[::-1].astype(np.uint64))[1]
    return dict(zip(values[rows].tolist(), rows.tolist(), strict=True))
