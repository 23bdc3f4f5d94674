"""Events that were read before their request, or whose request belongs to another worker."""

from typing import Final

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import KeyedFifo, newest_in_chain, older_in_chain
from stream_bandit.columns.kernel import Array, Arrays, kernel
from stream_bandit.engine.state import State

_COLUMNS = {"key": np.uint64, "time": np.int64, "ad_key": np.uint64, "receipt": np.int64, "stamp": np.int64}


@kernel
def _claim(chains: tuple[Array, Array, Array, int], waiting: Array, wanted: Array) -> Array:
    heads, links, keys, dropped = chains
    rows = np.empty(len(keys), np.int64)
    count = 0
    for key in wanted:
        row = newest_in_chain(heads, dropped, len(keys), key)
        while row >= 0:
            if keys[row] == key and waiting[row]:
                waiting[row] = False
                rows[count] = row
                count += 1
            row = older_in_chain(links, row)
    return rows[:count]


class PendingEvents:
    """Each event has an arrival stamp, on the clock that the caller releases them by. Past the limit the oldest go."""

    scope: Final = "snapshot_only"

    def __init__(self) -> None:
        self._rows = KeyedFifo({**_COLUMNS, "waiting": np.bool_})
        self.waiting = 0
        self.size = 0  # The rows in memory. A claimed event keeps its row until it is released.

    def hold(self, events: Arrays) -> None:
        self._rows.append(len(events["key"]), {**events, "waiting": True})
        self.waiting += len(events["key"])
        self._drop(max(0, len(self._rows) - limits.MAX_PENDING_EVENTS))

    def claim(self, keys: Array) -> Arrays:
        """Take out the events for these requests, in the order in which they came."""
        rows = np.sort(_claim(self._rows.chains(), self._rows["waiting"], keys))
        self.waiting -= len(rows)
        return {name: self._rows[name][rows] for name in _COLUMNS}

    def release(self, stamped_before: int) -> None:
        stamps = self._rows["stamp"]
        if len(stamps) and stamps[0] < stamped_before:
            young = stamps >= stamped_before
            self._drop(int(young.argmax()) if young.any() else len(stamps))

    def cap_stamps(self, latest: int) -> None:
        """Lower wild stamps, since one at the front would keep all events behind it waiting for ever."""
        stamps = self._rows["stamp"]
        if len(stamps) and stamps[0] > latest:
            np.minimum(stamps, latest, out=stamps)

    def column(self, name: str) -> Array:
        values: Array = self._rows[name][self._rows["waiting"]]
        return values

    def save(self, changes_only: bool) -> State:
        return {name: self.column(name) for name in _COLUMNS}

    def load(self, state: State) -> None:
        self.hold(state)

    def _drop(self, count: int) -> None:
        self.waiting -= int(np.count_nonzero(self._rows["waiting"][:count]))
        self._rows.drop_first(count)
        self.size = len(self._rows)
