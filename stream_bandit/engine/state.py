"""How a part of the engine declares its state. `Core` lists the parts once, and saves and restores by that list."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.ragged import Ragged

# A part's state by name. Each value is a NumPy array, a Table, or something that JSON can hold.
State: TypeAlias = dict[str, Any]

# A snapshot holds every part. The scope says what a worker's checkpoint does with it:
#   summed         Its changes are added to the other workers' in the database.
#   per_shard      Its new rows are stored with their shard, and move with that shard to its next owner.
#   per_worker     It depends on the order of events. It is stored whole, and a worker that starts afresh loads it.
#   snapshot_only  It is not stored, because a worker reads it from Kafka again or derives it.
Scope: TypeAlias = Literal["summed", "per_shard", "per_worker", "snapshot_only"]


class Stateful(Protocol):
    @property
    def scope(self) -> Scope: ...

    def save(self, changes_only: bool) -> State:
        """Return the state. With `changes_only`, sums and rows that an earlier such call returned are left out."""

    def load(self, state: State) -> None:
        """Take in saved state. Sums and rows are added to what is here.

        This is called once for each batch of a Table, with that batch in the Table's place.
        """


@runtime_checkable
class PerShard(Protocol):
    def keep_shards(self, shards: Collection[int]) -> None:
        """Forget the rows of all other shards."""


class Table(list[Arrays]):
    """Rows of state, as batches of equally long columns. Storage gives some column names a meaning.

    "shard" and "time" say where a row is stored and for how long. "ad" and "price" hold catalog numbers, which
    are stored as keys. "features" is ragged: it holds "feature_count" values for each row.
    """

    def __init__(self, batches: Iterable[Arrays] = (), needed_until: Callable[[Arrays], Array] | None = None) -> None:
        """Rows are needed until the horizon passes their time, unless `needed_until` gives a later one."""
        super().__init__(batches)
        self.needed_until = needed_until


def take_rows(batch: Arrays, rows: Array) -> Arrays:
    """Return these rows, given by number, of one batch of a Table."""
    taken = {name: column[rows] for name, column in batch.items() if name != "features"}
    if "features" in batch:
        taken["features"] = Ragged.from_lengths(batch["feature_count"], batch["features"]).take(rows).values
    return taken


class UnsavedRows:
    """The rows that a part has added since the last checkpoint. An engine that takes no checkpoints keeps none."""

    def __init__(self, is_kept: bool, needed_until: Callable[[Arrays], Array] | None = None) -> None:
        self.is_kept, self._table = is_kept, Table((), needed_until)

    def add(self, batch: Arrays) -> None:
        if self.is_kept:
            self._table.append(batch)

    def take(self) -> Table:
        table, self._table = self._table, Table((), self._table.needed_until)
        return table

    def expire(self, horizon: int) -> None:
        """Drop the oldest batches that are no longer needed, which bounds memory while the database is down."""
        table = self._table
        until = table.needed_until or (lambda batch: batch["time"])
        del table[: next((at for at, batch in enumerate(table) if until(batch).max() >= horizon), len(table))]
