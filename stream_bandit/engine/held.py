"""Clicks that were read before their request, or whose request is another worker's."""

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.fifo import KeyedFifo, newest_in_chain, older_in_chain
from stream_bandit.columns.kernel import Array, Arrays, kernel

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


class HeldEvents:
    """Each has a stamp, on whatever clock the caller releases them by. Past the limit the oldest go."""

    def __init__(self) -> None:
        self._rows = KeyedFifo({**_COLUMNS, "waiting": np.bool_})
        self.waiting = 0

    def __len__(self) -> int:
        return len(self._rows)

    def hold(self, events: Arrays) -> None:
        self._rows.append(len(events["key"]), {**events, "waiting": True})
        self.waiting += len(events["key"])
        self._drop(max(0, len(self._rows) - limits.MAX_HELD_EVENTS))

    def claim(self, keys: Array) -> Arrays:
        """Take out the events for these requests, in the order they came."""
        rows = np.sort(_claim(self._rows.chains(), self._rows["waiting"], keys))
        self.waiting -= len(rows)
        return {name: self._rows[name][rows] for name in _COLUMNS}

    def release(self, stamped_before: int) -> None:
        stamps = self._rows["stamp"]
        if len(stamps) and stamps[0] < stamped_before:
            young = stamps >= stamped_before
            self._drop(int(young.argmax()) if young.any() else len(stamps))

    def bring_forward(self, latest: int) -> None:
        """Cap the stamps, so that a wild one at the front cannot keep all behind it waiting for ever."""
        stamps = self._rows["stamp"]
        if len(stamps) and stamps[0] > latest:
            np.minimum(stamps, latest, out=stamps)

    def _drop(self, count: int) -> None:
        self.waiting -= int(np.count_nonzero(self._rows["waiting"][:count]))
        self._rows.drop_first(count)

    def contents(self, columns: tuple[str, ...] = tuple(_COLUMNS)) -> Arrays:
        return {name: self._rows[name][self._rows["waiting"]] for name in columns}
