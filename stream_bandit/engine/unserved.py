"""Recent requests that got no ad. They leave no impression, so only this tells their retries from new requests."""

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import take
from stream_bandit.columns.kernel import Array, Arrays, resized
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.batches import Requests
from stream_bandit.engine.impressions import RETRY_MS


class Unserved:
    """A row for each request id on each shard, in order of arrival."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._index = KeyIndex()
        self._time, self._shard = np.zeros(1, np.int64), np.zeros(1, np.int16)

    def __len__(self) -> int:
        return len(self._index)

    def add(self, requests: Arrays) -> None:
        rows = self._index.add(requests["key"] + requests["shard"].astype(np.uint64))
        if len(self) > len(self._time):
            self._time, self._shard = resized(self._time, 2 * len(self)), resized(self._shard, 2 * len(self))
        self._time[rows], self._shard[rows] = requests["time"], requests["shard"]
        if len(self) > limits.MAX_UNSERVED:
            self.keep(np.arange(len(self)) >= len(self) // 2)

    def retried_by(self, requests: Requests) -> Array:
        """Which of these requests repeat one that is here."""
        rows = self._index.find(requests.key + requests.shard.astype(np.uint64))
        retried: Array = (rows >= 0) & (np.abs(self._time[rows] - requests.time) <= RETRY_MS)
        return retried

    def expire(self, before: int) -> None:
        """Waits until about half can go, so that the cost for each row is constant."""
        if len(self) and self._time[len(self) // 2] < before:
            self.keep(self._time[: len(self)] >= before)

    def contents(self) -> Arrays:
        time, shard = self._time[: len(self)], self._shard[: len(self)]
        return {"key": self._index.keys - shard.astype(np.uint64), "time": time, "shard": shard}

    def keep(self, wanted: Array) -> None:
        kept = take(self.contents(), wanted)
        self._clear()
        self.add(kept)
