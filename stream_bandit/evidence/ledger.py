"""Everything observed so far, as tables of sums. Workers learn as one by adding each other's changes in any order."""

from collections.abc import Collection
from typing import Final

import numpy as np

from stream_bandit import limits
from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays, kernel, resized
from stream_bandit.columns.key_index import KeyIndex

TRIES, CLICKS, EXPOSURE = range(3)  # The columns of the `ads` and `context` tallies.
IMPRESSIONS, SPEND, OVERDELIVERY = 0, 2, 3  # With CLICKS, these are the columns of the `books` tally.
AD_HALF = np.uint64(0xFFFFFFFF00000000)  # In a learned tally, this half of each key names the ad.

FREED_TOTALS = "books@freed"  # One row: the `ads` columns summed over all freed ads, and then their number.
ONLY_ROW = np.ones(1, np.uint64)  # The key of a tally that has a single row.
ROLLBACKS = "rollbacks"  # Keyed by the end of each span that was rolled back, and summing to the span's length.
_NEGLIGIBLE = 1e-6


def is_bookkeeping(name: str) -> bool:
    """Whether this tally, or path within one, records what happened, so that it is never rolled back or pruned.

    What comes before any "@" names a family of tallies. Those of all other families hold what was learned.
    """
    return name.partition("/")[0].partition("@")[0] in ("books", "limits", "traffic")


def cell_keys(ad_keys: Array, features: Array) -> Array:
    """Return the key of each ad under each feature. The arguments broadcast."""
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
    """A row of sums for each key. Column 0 must grow with use, because pruning keeps the rows where it is highest."""

    def __init__(self, width: int) -> None:
        self.index = KeyIndex()
        # A spare row of zeros always stands at the end, so that row -1 reads as "nothing observed".
        self._sums = np.zeros((1, width))
        self._shared = np.zeros((1, width))  # The part of the sums that other workers can already see.

    @property
    def keys(self) -> Array:
        return self.index.keys

    @property
    def sums(self) -> Array:
        return self._sums[: len(self.index)]

    def get(self, keys: Array) -> Array:
        """Return the sums for keys of any shape, in a new last axis. An unknown key has zeros."""
        rows = self.index.find(np.ascontiguousarray(keys).reshape(-1))
        return self._sums.take(rows, axis=0).reshape(*keys.shape, self._sums.shape[1])

    def rows(self, keys: Array) -> Array:
        """Return each key's row in `sums`, adding rows for new keys."""
        rows = self.index.add(keys)
        if len(self.index) >= len(self._sums):
            capacity = 2 * len(self.index)
            self._sums, self._shared = resized(self._sums, capacity), resized(self._shared, capacity)
        return rows

    def add(self, keys: Array, column: int, amounts: Array) -> None:
        """Add one amount for each key to a column. Keys may repeat."""
        rows = self.rows(keys)
        _add_to_column(self._sums, rows, column, amounts)

    def add_rows(self, keys: Array, amounts: Array) -> None:
        """Add `amounts`, which is [keys, width]. Keys may repeat."""
        rows = self.rows(keys)
        _add_to_rows(self._sums, rows, amounts)

    def merge(self, keys: Array, sums: Array, shared: bool) -> None:
        """Add whole rows, one for each distinct key. Shared rows are left out of `take_changes`."""
        rows = self.rows(keys)
        self._sums[rows, : sums.shape[1]] += sums
        if shared:
            self._shared[rows, : sums.shape[1]] += sums

    def widen(self, width: int) -> None:
        """Add columns of zeros, if there are fewer than this."""
        if (more := width - self._sums.shape[1]) > 0:
            self._sums, self._shared = (np.pad(sums, ((0, 0), (0, more))) for sums in (self._sums, self._shared))

    def save(self) -> Arrays:
        return {"keys": self.keys, "sums": self.sums}

    def unshared(self, keys: Array) -> Array:
        """Return the part of each key's sums that `take_changes` has yet to hand over."""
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

    def keep(self, rows: Array) -> None:
        if len(rows) < len(self.index):
            self.index = KeyIndex(self.keys[rows])
            self._sums, self._shared = self._sums[np.append(rows, -1)], self._shared[np.append(rows, -1)]

    def drop_empty_rows(self) -> None:
        largest = np.maximum(abs(self._sums), abs(self._shared)).max(axis=1)
        self.keep(np.flatnonzero(largest > _NEGLIGIBLE))


class Ledger:
    """Named tallies. Three exist under every policy, so a change of policy keeps them. A policy may add more."""

    scope: Final = "summed"

    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = {}
        self.ads = self.tally("ads", 3)  # What was learned about each ad.
        self.context = self.tally("context", 3)  # The same for each ad under each feature.
        self.books = self.tally("books", 4)  # What each ad delivered and cost.

    @property
    def names(self) -> Collection[str]:
        return self._tallies.keys()

    def tally(self, name: str, width: int) -> Tally:
        """Return the tally of this name, creating it if need be. One stored with fewer columns gains the rest."""
        if name not in self._tallies:
            self._tallies[name] = Tally(width)
        self._tallies[name].widen(width)
        return self._tallies[name]

    def get(self, name: str, width: int, keys: Array) -> Array:
        """As `Tally.get`, but without creating a tally that does not exist."""
        return self.tally(name, width).get(keys) if name in self._tallies else np.zeros((*keys.shape, width))

    def lifetime_totals(self) -> tuple[int, Array]:
        """Return how many ads were ever tried, and their TRIES, CLICKS and EXPOSURE. Freed ads are included."""
        freed = self.get(FREED_TOTALS, 4, ONLY_ROW)[0]
        return len(self.ads.index) + int(freed[3]), self.ads.sums.sum(axis=0) + freed[:3]

    def drop(self, name: str) -> None:
        del self._tallies[name]

    def prune(self) -> None:
        """Forget the least-used half of any learned tally that has passed its limit."""
        for name, tally in self._tallies.items():
            most = 3 * limits.MAX_TALLY_CELLS // max(3, tally.sums.shape[1] // 4)
            if len(tally.index) > most and name != "ads" and not is_bookkeeping(name):
                tally.keep(np.sort(np.argsort(-tally.sums[:, 0], kind="stable")[: most // 2]))

    def drop_freed(self) -> None:
        """Drop the rows that were subtracted to free an ad, and all else that was learned about that ad."""
        for name, tally in self._tallies.items():
            if name == "ads" or is_bookkeeping(name):
                tally.drop_empty_rows()
        known = KeyIndex(self.ads.keys & AD_HALF)
        for name, tally in self._tallies.items():
            if name != ROLLBACKS and not is_bookkeeping(name):
                tally.keep(np.flatnonzero(known.find(tally.keys & AD_HALF) >= 0))

    def add_rollback(self, since: int, until: int) -> None:
        """Note a span of time that was unlearned. It is a sum too, so undoing the rollback removes the span."""
        self.tally(ROLLBACKS, 1).add(np.array([until], np.uint64), 0, np.array([float(until - since)]))

    def rollbacks(self) -> Array:
        """Return the spans that were rolled back, in order: since, until, since, until..."""
        tally = self.tally(ROLLBACKS, 1)
        ends, lengths = tally.keys.astype(np.int64), tally.sums[:, 0].astype(np.int64)
        # Spans never overlap, because a rollback removes the spans that come after its target.
        return np.sort(np.concatenate([ends - lengths, ends])[np.tile(lengths > 0, 2)])

    def save(self, changes_only: bool = False) -> Arrays:
        """Return each tally's "keys" and "sums": all of them, or what was observed here since the last such call."""
        if changes_only:
            return nest(**{name: tally.take_changes() for name, tally in self._tallies.items()})
        return nest(**{name: tally.save() for name, tally in self._tallies.items()})

    def load(self, state: Arrays) -> None:
        self.merge(state, shared=False)

    def merge(self, saved: Arrays, shared: bool = True) -> None:
        """Add what another ledger saved. Shared sums are left out of this ledger's own changes."""
        for name in sorted({path.rpartition("/")[0] for path in saved}):
            part = section(saved, name)
            self.tally(name, part["sums"].shape[1]).merge(part["keys"], part["sums"], shared)

    def forget_shared(self) -> None:
        """Keep only the changes that have not been saved yet."""
        for tally in self._tallies.values():
            tally.forget_shared()
