"""Tables of sums. Workers learn as one by adding each other's changes, in any order."""

from collections.abc import Collection

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays, kernel, resized
from stream_bandit.columns.key_index import KeyIndex

TRIES, CLICKS, EXPOSURE = range(3)  # the columns of the `ads` and `context` tallies
IMPRESSIONS, SPEND = 0, 2  # with CLICKS, the columns of the `books` tally
AD_HALF = np.uint64(0xFFFFFFFF00000000)


def is_record(name: str) -> bool:
    """Whether that tally, or path within one, holds what happened. Unlike what was learned, it is never rolled back."""
    return name.partition("/")[0].partition("@")[0] in ("books", "limits", "traffic")


def cell_keys(ad_keys: Array, features: Array) -> Array:
    """The key of an ad under a feature. Arguments broadcast."""
    keys: Array = (ad_keys & AD_HALF) | features
    return keys


@kernel
def _add_to_column(sums: Array, rows: Array, column: int, amounts: Array) -> None:
    for at in range(len(rows)):
        sums[rows[at], column] += amounts[at]


@kernel
def _add_to_rows(sums: Array, rows: Array, amounts: Array) -> None:
    for at, row in enumerate(rows):
        for column in range(amounts.shape[1]):
            sums[row, column] += amounts[at, column]


class Tally:
    """A row of sums for each key. Column 0 must grow with use: pruning keeps the rows where it is highest."""

    def __init__(self, width: int) -> None:
        self.index = KeyIndex()
        # Always one spare row of zeros at the end, so that row -1 reads as "nothing observed".
        self._sums = np.zeros((1, width))
        self._shared = np.zeros((1, width))  # the part of the sums that other workers can already see

    @property
    def keys(self) -> Array:
        return self.index.keys

    @property
    def sums(self) -> Array:
        return self._sums[: len(self.index)]

    def get(self, keys: Array) -> Array:
        """The sums for keys of any shape, in a new last axis. Zeros where a key is unknown."""
        rows = self.index.find(np.ascontiguousarray(keys).reshape(-1))
        return self._sums.take(rows, axis=0).reshape(*keys.shape, self._sums.shape[1])

    def rows(self, keys: Array) -> Array:
        """Each key's row in `sums`, added if new."""
        rows = self.index.add(keys)
        if len(self.index) >= len(self._sums):
            capacity = 2 * len(self.index)
            self._sums, self._shared = resized(self._sums, capacity), resized(self._shared, capacity)
        return rows

    def add(self, keys: Array, column: int, amounts: Array) -> None:
        rows = self.rows(keys)
        _add_to_column(self._sums, rows, column, amounts)

    def add_rows(self, keys: Array, amounts: Array) -> None:
        """Add `amounts`, which is [keys, width]. Keys may repeat."""
        rows = self.rows(keys)
        _add_to_rows(self._sums, rows, amounts)

    def merge(self, keys: Array, sums: Array, shared: bool) -> None:
        """Add whole rows, one for each distinct key."""
        rows = self.rows(keys)
        self._sums[rows] += sums
        if shared:
            self._shared[rows] += sums

    def unshared(self, keys: Array) -> Array:
        """The part of each key's sums that `take_changes` has yet to hand over."""
        rows = self.index.find(keys)
        change: Array = self._sums[rows] - self._shared[rows]
        return change

    def take_changes(self) -> Arrays:
        change = self.sums - self._shared[: len(self.index)]
        rows = np.flatnonzero(change.any(axis=1))
        self._shared[rows] = self._sums[rows]
        return {"keys": self.keys[rows], "sums": change[rows]}

    def forget_shared(self) -> None:
        self._sums -= self._shared
        self._shared[:] = 0

    def prune(self, keep: int) -> None:
        rows = np.sort(np.argsort(-self.sums[:, 0], kind="stable")[:keep])
        self.index = KeyIndex(self.keys[rows])
        self._sums, self._shared = self._sums[np.append(rows, -1)], self._shared[np.append(rows, -1)]


class Ledger:
    """Named tallies. Three exist whatever the policy, so a change of policy keeps them; a policy may add more."""

    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = {}
        self.ads = self.tally("ads", 3)
        self.context = self.tally("context", 3)
        self.books = self.tally("books", 3)

    @property
    def names(self) -> Collection[str]:
        return self._tallies.keys()

    def tally(self, name: str, width: int) -> Tally:
        """The tally of that name, new if need be. A name has one width for ever, so put any size in it."""
        if name not in self._tallies:
            self._tallies[name] = Tally(width)
        return self._tallies[name]

    def lifetime_totals(self) -> tuple[int, Array]:
        """Return how many ads were ever tried, and their TRIES, CLICKS and EXPOSURE."""
        return len(self.ads.index), self.ads.sums.sum(axis=0)

    def drop(self, name: str) -> None:
        del self._tallies[name]

    def prune(self) -> None:
        for name, tally in self._tallies.items():
            most = 3 * limits.MAX_TALLY_CELLS // max(3, tally.sums.shape[1] // 4)
            if len(tally.index) > most and name != "ads" and not is_record(name):
                tally.prune(most // 2)

    def contents(self) -> Arrays:
        return nest(**{name: {"keys": t.keys, "sums": t.sums} for name, t in self._tallies.items()})

    def take_changes(self) -> Arrays:
        """What was observed here since the last call, in the form of `contents`."""
        return nest(**{name: tally.take_changes() for name, tally in self._tallies.items()})

    def forget_shared(self) -> None:
        """Keep only what `take_changes` has yet to hand over."""
        for tally in self._tallies.values():
            tally.forget_shared()

    def merge(self, contents: Arrays, shared: bool = True) -> None:
        """Add another ledger's contents or changes. `shared` keeps them out of `take_changes`."""
        for name in sorted({path.rpartition("/")[0] for path in contents}):
            part = section(contents, name)
            self.tally(name, part["sums"].shape[1]).merge(part["keys"], part["sums"], shared)
