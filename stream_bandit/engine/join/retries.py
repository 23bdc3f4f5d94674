"""Counts each request once, by its first answer, however often it is retried."""

from collections import Counter
from collections.abc import Collection
from typing import Final

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import take
from stream_bandit.columns.kernel import Array, Arrays, resized
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.batches import NO_AD, REASON_NAMES, DecisionRows, Requests
from stream_bandit.engine.event_time import EventTime
from stream_bandit.engine.join.impressions import RETRY_MS
from stream_bandit.engine.state import State, Table, UnsavedRows


class RequestCounter:
    """A retry is usually recognised by its open impression. Requests that got no ad are kept here instead."""

    scope: Final = "per_shard"

    def __init__(self, counts: Counter[str], time: EventTime, takes_checkpoints: bool) -> None:
        self._counts, self._event_time, self._unsaved = counts, time, UnsavedRows(takes_checkpoints)
        self._clear()

    def count(self, requests: Requests, decisions: DecisionRows, is_retry: Array | None) -> None:
        """`is_retry` marks the requests that repeat an open impression or each other. None means that none does."""
        if len(self._index):
            rows = self._index.find(requests.key + requests.shard.astype(np.uint64))
            repeats_unserved = (rows >= 0) & (np.abs(self._time[rows] - requests.time) <= RETRY_MS)
            is_retry = repeats_unserved if is_retry is None else is_retry | repeats_unserved
        first_answers = decisions.reason if is_retry is None else decisions.reason[~is_retry]
        *_, no_eligible_ad, stale = np.bincount(first_answers, minlength=len(REASON_NAMES)).tolist()
        self._counts["requests"] += len(first_answers)
        self._counts["retries"] += len(decisions.reason) - len(first_answers)
        if no_eligible_ad or stale:
            self._counts.update(no_eligible_ad=no_eligible_ad, stale=stale)
            rows = decisions.ad == NO_AD if is_retry is None else (decisions.ad == NO_AD) & ~is_retry
            unserved = {"key": requests.key[rows], "time": requests.time[rows], "shard": requests.shard[rows]}
            self._add(unserved)
            self._unsaved.add(unserved)

    def expire(self) -> None:
        """Forget old requests. This waits until about half can go, so that the cost for each row is constant."""
        horizon, size = self._event_time.horizon, len(self._index)
        self._unsaved.expire(horizon)
        if size and self._time[size // 2] < (before := horizon + self._event_time.window_ms):
            self._keep(self._time[:size] >= before)

    def keep_shards(self, shards: Collection[int]) -> None:
        self._keep(np.isin(self._shard[: len(self._index)], list(shards)))

    def save(self, changes_only: bool) -> State:
        return {"unserved": self._unsaved.take() if changes_only else Table([self._contents()])}

    def load(self, state: State) -> None:
        self._add(state["unserved"])

    def _clear(self) -> None:
        # There is a row for each request id on each shard, in order of arrival.
        self._index = KeyIndex()
        self._time, self._shard = np.zeros(1, np.int64), np.zeros(1, np.int16)

    def _add(self, requests: Arrays) -> None:
        rows = self._index.add(requests["key"] + requests["shard"].astype(np.uint64))
        if (size := len(self._index)) > len(self._time):
            self._time, self._shard = resized(self._time, 2 * size), resized(self._shard, 2 * size)
        self._time[rows], self._shard[rows] = requests["time"], requests["shard"]
        if size > limits.MAX_UNSERVED:
            self._keep(np.arange(size) >= size // 2)

    def _contents(self) -> Arrays:
        time, shard = self._time[: len(self._index)], self._shard[: len(self._index)]
        return {"key": self._index.keys - shard.astype(np.uint64), "time": time, "shard": shard}

    def _keep(self, wanted: Array) -> None:
        kept = take(self._contents(), wanted)
        self._clear()
        self._add(kept)
