"""Rows of differing length, stored end to end."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array, kernel


@kernel
def _gather_positions(offsets: Array, rows: Array) -> tuple[Array, Array]:
    """The offsets of the given rows laid end to end, and where each of their items comes from."""
    taken = np.zeros(len(rows) + 1, np.int64)
    for at in range(len(rows)):
        taken[at + 1] = taken[at] + offsets[rows[at] + 1] - offsets[rows[at]]
    positions = np.empty(taken[-1], np.int64)
    for at in range(len(rows)):
        for item in range(taken[at + 1] - taken[at]):
            positions[taken[at] + item] = offsets[rows[at]] + item
    return taken, positions


@kernel
def _padded(offsets: Array, values: Array, rows: Array) -> Array:
    width = 0
    for row in rows:
        width = max(width, offsets[row + 1] - offsets[row])
    matrix = np.zeros((len(rows), width), values.dtype)
    for at in range(len(rows)):
        for item in range(offsets[rows[at] + 1] - offsets[rows[at]]):
            matrix[at, item] = values[offsets[rows[at]] + item]
    return matrix


@kernel
def _grouped(groups: Array, count: int, values: Array) -> tuple[Array, Array]:
    offsets = np.zeros(count + 2, np.int64)
    for at, group in enumerate(groups):
        offsets[group + 2] += values[at] >= 0
    for group in range(count):
        offsets[group + 2] += offsets[group + 1]
    ordered = np.empty(offsets[-1], np.int32)
    for at, group in enumerate(groups):
        if values[at] >= 0:
            ordered[offsets[group + 1]] = values[at]
            offsets[group + 1] += 1
    return offsets[:-1], ordered


class Ragged(NamedTuple):
    offsets: Array  # int64, from 0, one more than there are rows
    values: Array

    @classmethod
    def empty(cls, rows: int, dtype: type) -> "Ragged":
        return cls(np.zeros(rows + 1, np.int64), np.empty(0, dtype))

    @classmethod
    def from_lengths(cls, lengths: Array, values: Array) -> "Ragged":
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(offsets, values)

    @classmethod
    def grouped(cls, groups: Array, count: int, values: Array) -> "Ragged":
        """A row of int32 values for each of `count` groups. Negative values are left out."""
        return cls(*_grouped(groups, count, values))

    @property
    def lengths(self) -> Array:
        lengths: Array = self.offsets[1:] - self.offsets[:-1]
        return lengths

    @property
    def row_of_value(self) -> Array:
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def take(self, rows: Array) -> "Ragged":
        offsets, positions = _gather_positions(self.offsets, rows)
        return Ragged(offsets, self.values[positions])

    def padded(self, rows: Array | None = None) -> Array:
        """A matrix of these rows, or of all, filled out with zeros."""
        return _padded(self.offsets, self.values, np.arange(len(self.offsets) - 1) if rows is None else rows)
