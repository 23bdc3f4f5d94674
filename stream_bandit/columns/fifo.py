"""Columns that grow at the end and expire from the front, optionally with a look-up by key."""

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from stream_bandit.columns.kernel import Array, Arrays, kernel

_SERIAL_MASK = 0xFFFFFFFF  # The hash buckets store serial numbers modulo 2³².
# malloc serves up to 32 MiB from its heap, and would not give an outgrown column's pages back to the system.
# Columns of these sizes, in bytes, are therefore mapped directly.
_MMAP_SIZES = range(1 << 18, 1 << 25)


def _new_column(rows: int, dtype: np.dtype[Any]) -> Array:
    if (size := rows * dtype.itemsize) in _MMAP_SIZES:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype)
    return np.empty(rows, dtype)


class Fifo:
    """A first-in, first-out table of named columns.

    Each column is one contiguous array, so kernels read it directly. A large table grows by a quarter at a time.
    """

    def __init__(self, dtypes: Mapping[str, Any]) -> None:
        self._columns = {name: np.empty(0, dtype) for name, dtype in dtypes.items()}
        self._start = self._end = self._capacity = 0
        self.dropped = 0  # A row's position plus this is a serial number that never changes.

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][self._start : self._end]

    def append(self, count: int, values: Mapping[str, Any]) -> None:
        """Add `count` rows. A value is an array of that length or a scalar; a column left out is uninitialised."""
        if self._end + count > self._capacity:
            self._make_room(len(self) + count)
        columns, added = self._columns, slice(self._end, self._end + count)
        for name, value in values.items():
            columns[name][added] = value
        self._end += count

    def drop_first(self, count: int) -> None:
        """Remove the `count` oldest rows."""
        self._start += count
        self.dropped += count

    def _make_room(self, needed: int) -> None:
        """Move the rows to the front of their arrays, which are replaced if they are nearly full or mostly empty."""
        size = len(self)
        if not 0.3 * self._capacity <= needed <= 0.9 * self._capacity:
            self._capacity = needed + max(needed // 4, min(needed, 65_536), 64)
        for name, old in self._columns.items():
            new = old if len(old) == self._capacity else _new_column(self._capacity, old.dtype)
            new[:size] = old[self._start : self._end]
            self._columns[name] = new
        self._start, self._end = 0, size


@kernel
def newest_in_chain(heads: Array, dropped: int, size: int, key: np.uint64) -> int:
    """Return the newest row that may hold the key, or -1. Follow `older_in_chain` from it, comparing keys."""
    row = (int(heads[key & np.uint64(len(heads) - 1)]) - dropped - 1) & _SERIAL_MASK
    return row if row < size else -1


@kernel
def older_in_chain(links: Array, row: int) -> int:
    """Return the next older row that may hold the same key, or a negative number at the end of the chain."""
    return row - int(links[row]) if links[row] else -1


@kernel
def _link(heads: Array, links: Array, keys: Array, dropped: int, first: int) -> None:
    """Put each row from `first` on at the head of its bucket's chain. A link is the distance to the next older row."""
    for row in range(first, len(keys)):
        older = newest_in_chain(heads, dropped, row, keys[row])
        links[row] = row - older if older >= 0 else 0
        heads[keys[row] & np.uint64(len(heads) - 1)] = (dropped + row + 1) & _SERIAL_MASK


class KeyedFifo(Fifo):
    """A Fifo whose rows can be found by their uint64 "key" column.

    The rows of a hash bucket are chained newest first. A chain therefore ends where it reaches dropped rows, and
    dropping rows needs no update of the index.
    """

    def __init__(self, dtypes: Mapping[str, Any]) -> None:
        super().__init__({"key": np.uint64, "link": np.uint32, **dtypes})
        self.heads = np.zeros(1024, np.uint32)

    def append(self, count: int, values: Mapping[str, Any]) -> None:
        first = len(self)
        super().append(count, values)
        if len(self) > 1.5 * len(self.heads):
            self.heads = np.zeros(1 << int(len(self) / 1.5).bit_length(), np.uint32)
            first = 0
        _link(self.heads, self["link"], self["key"], self.dropped, first)

    def chains(self) -> tuple[Array, Array, Array, int]:
        """Return what a kernel needs to walk the chains: heads, links, keys and the count of dropped rows."""
        return self.heads, self["link"], self["key"], self.dropped


def take(columns: Arrays, rows: Array | slice) -> Arrays:
    """Return these rows of every column."""
    return {name: column[rows] for name, column in columns.items()}


def concatenate(batches: list[Arrays]) -> Arrays:
    """Join one or more batches that have the same columns, end to end."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
