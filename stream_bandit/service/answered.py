"""Requests whose decision is in the log already, but which the worker has not read past yet."""

import numpy as np

from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex, group_equal


def _identities(shard: Array, offset: Array, key: Array) -> Array:
    # The request's key is part of it, because a topic that was created again uses the same offsets.
    identities: Array = key ^ mix((offset.astype(np.uint64) << np.uint64(16)) | shard.astype(np.uint64))
    return identities


class Answered:
    def __init__(self) -> None:
        self._reset({"shard": np.empty(0, np.int16), "offset": np.empty(0, np.int64), "key": np.empty(0, np.uint64)})

    def _reset(self, rows: Arrays) -> None:
        self._batches = [rows]
        self._index = KeyIndex(_identities(**rows))

    def __len__(self) -> int:
        return len(self._index)

    def add(self, shard: Array, offset: Array, key: Array) -> Array:
        """Note these answers, and return the rows that are the first for their request."""
        identities = _identities(shard, offset, key)
        first = group_equal(identities)[1]
        first = first[self._index.find(identities[first]) < 0]
        self._index.add(identities[first])
        self._batches.append(take({"shard": shard, "offset": offset, "key": key}, first))
        return first

    def has(self, shard: Array, offset: Array, key: Array) -> Array:
        found: Array = self._index.find(_identities(shard, offset, key)) >= 0
        return found

    def by_shard(self, next_offsets: dict[int, int]) -> dict[int, Arrays]:
        """Those that are still ahead of their shard. The rest, and those of other shards, are forgotten."""
        rows = concatenate(self._batches)
        ahead = {
            shard: take(rows, (rows["shard"] == shard) & (rows["offset"] >= offset))
            for shard, offset in next_offsets.items()
        }
        if len(self):
            self._reset(concatenate([take(rows, slice(0)), *ahead.values()]))
        return ahead
