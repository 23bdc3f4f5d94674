"""State as bytes: a whole snapshot, or a worker's checkpoint with its rows split into segments by shard.

A segment holds the rows that one shard gained between two checkpoints. It is written once, and deleted when the
horizon passes its newest row.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stream_bandit.columns import bundle
from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.fifo import concatenate
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.catalog.catalog import Numbering
from stream_bandit.engine.join.impressions import OPTIONAL_COLUMNS
from stream_bandit.engine.state import State, Table, take_rows
from stream_bandit.engine.upgrade import from_version_2
from stream_bandit.errors import DamagedState

_VERSION = 3
_ROWS_PER_BATCH = 100_000  # Rows are copied this many at a time, so that all of them are in memory only once.
_AHEAD_MS = 60_000


class Segment(NamedTuple):
    shard: int
    needed_until: int  # It can be deleted when the horizon has passed this time.
    data: bytes


def to_bytes(state: State) -> bytes:
    arrays: Arrays = {}
    values, tables = {}, []
    for path, value in state.items():
        if isinstance(value, Table):
            arrays |= nest(**{path: value[0] if len(value) == 1 else concatenate(value)})
            tables.append(path)
        elif isinstance(value, np.ndarray):
            arrays[path] = value
        else:
            values[path] = value
    return bundle.pack(arrays, {"values": values, "tables": tables}, _VERSION)


def from_bytes(data: bytes) -> State:
    arrays, notes = bundle.unpack(data)
    if bundle.version_of(data) < _VERSION:
        return from_version_2(arrays, notes)
    state: State = {path: Table([section(arrays, path)]) for path in notes["tables"]}
    state |= {path: array for path, array in arrays.items() if path.rpartition("/")[0] not in notes["tables"]}
    return state | dict(notes["values"])


def read_snapshot(data: bytes) -> State:
    state = from_bytes(data)
    if "selector/rng" not in state:
        raise DamagedState("These bytes are part of a checkpoint, not an engine snapshot.")
    return state


def to_segments(tables: dict[str, Table], numbering: Numbering, shards: Collection[int], now: int) -> list[Segment]:
    """Split the rows of these shards into segments. This empties the tables."""
    # A segment lasts as long as its newest row. So rows that are dated ahead of `now`, or that are needed for
    # longer than the click window, get segments of their own.
    pieces: dict[tuple[int, bool, bool], list[dict[str, Arrays]]] = defaultdict(list)
    needed_until: dict[tuple[int, bool, bool], int] = {}
    for path, table in tables.items():
        for batch in _in_large_batches(table):
            until = table.needed_until(batch) if table.needed_until else batch["time"]
            for shard, is_ahead, rows in _split(batch, shards, now):
                place = shard, is_ahead, table.needed_until is not None
                needed_until[place] = max(needed_until.get(place, int(until[rows[0]])), int(until[rows].max()))
                if not pieces[place] or path in pieces[place][-1]:
                    pieces[place].append({})
                pieces[place][-1][path] = take_rows(batch, rows)
    segments: dict[tuple[int, int], bytes] = {}
    for place, own in pieces.items():
        shard, time = place[0], needed_until[place]
        while own:
            # The time is part of a segment's key in the database, so each further piece takes the next millisecond.
            while (shard, time) in segments:
                time += 1
            segments[shard, time] = _pack_segment(own.pop(0), numbering)
    return [Segment(*key, data) for key, data in segments.items()]


def read_checkpoint(worker_state: bytes, segments: Iterable[bytes], only_key: int | None = None) -> State:
    """Put a worker's state and its shards' segments together for `Core.restore`. Any thread may call this.

    With `only_key`, just the rows of that one user or request are kept.
    """
    state = from_bytes(worker_state)
    owner_ids: set[str] = set()
    for data in segments:
        for path, value in from_bytes(data).items():
            if not isinstance(value, Table):
                owner_ids.update(value)
                continue
            [batch] = value
            if only_key is not None and "key" in batch:
                batch = take_rows(batch, np.flatnonzero(batch["key"] == only_key))
            state.setdefault(path, Table()).append(batch)
    state |= {path: Table(_in_large_batches(value)) for path, value in state.items() if isinstance(value, Table)}
    if later_flags := state.pop("join/flags", None):
        _add_flags(state.get("join/impressions", ()), concatenate(later_flags))
    return state | {"catalog/owner_ids": sorted(owner_ids)}


def ad_keys_in(state: State) -> Array:
    """Return the keys of the ads that the rows of this state refer to."""
    tables = [value for value in state.values() if isinstance(value, Table)]
    keys = [np.unique(batch["ad"]) for table in tables for batch in table if "ad" in batch]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *keys]))


def _add_flags(impressions: Iterable[Arrays], later: Arrays) -> None:
    """Give stored impressions the flags that they gained after their segment was written."""

    def identities(batch: Arrays) -> Array:
        place = batch["shard"].astype(np.uint64) | batch["slot"].astype(np.uint64) << np.uint64(16)
        keys: Array = batch["key"] ^ mix(batch["time"].view(np.uint64)) ^ place
        return keys

    index = KeyIndex()
    numbers = index.add(identities(later))
    flags = np.zeros(len(index) + 1, np.uint8)
    np.bitwise_or.at(flags, numbers, later["flags"])
    for batch in impressions:
        batch["flags"] |= flags[index.find(identities(batch))]


def _in_large_batches(table: Table) -> Iterator[Arrays]:
    """Yield the table's batches joined into fewer. This empties the table, to free each batch once it is copied."""
    table.reverse()
    while table:
        run, rows = [], 0
        while table and rows < _ROWS_PER_BATCH:
            run.append(table.pop())
            rows += len(run[-1].get("key", ()))
        yield concatenate(_with_all_columns(run))


def _with_all_columns(batches: list[Arrays]) -> list[Arrays]:
    """Fill in the optional columns, which a segment leaves out if they are all 0."""
    given = {name: batch[name].dtype for batch in batches for name in OPTIONAL_COLUMNS if name in batch}
    return [{name: np.zeros(len(batch["key"]), dtype) for name, dtype in given.items()} | batch for batch in batches]


def _split(batch: Arrays, shards: Collection[int], now: int) -> Iterator[tuple[int, bool, Array]]:
    """Yield the rows of each of these shards, apart from those that are dated ahead."""
    order = np.argsort(batch["shard"], kind="stable")
    for shard, rows in enumerate(np.split(order, np.cumsum(np.bincount(batch["shard"]))[:-1])):
        if shard in shards:
            ahead = batch["time"][rows] > now + _AHEAD_MS
            yield from ((shard, is_ahead, rows[ahead == is_ahead]) for is_ahead in np.unique(ahead).tolist())


def _pack_segment(batches: dict[str, Arrays], numbering: Numbering) -> bytes:
    state: State = {}
    for path, batch in batches.items():
        for name in OPTIONAL_COLUMNS.keys() & batch.keys():
            if not batch[name].any():
                del batch[name]
        if "price" in batch:
            state |= nest(catalog=numbering.save_prices(np.unique(batch["price"])))
        state[path] = Table([numbering.to_keys(batch)])
    return to_bytes(state)
