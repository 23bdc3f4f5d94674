"""Rows of differing length, stored end to end."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array, kernel


@kernel
def _gather_positions(offsets: Array, rows: Array) -> tuple[Array, Array]:
    """Return the offsets of these rows when laid end to end, and the original position of each of their values."""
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
    """Sort the values by group with a counting sort, and return the groups' offsets and the sorted values."""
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
    """A list of rows, in which row i is values[offsets[i] : offsets[i + 1]]."""

    offsets: Array  # [rows + 1] int64, starting at 0
    values: Array

    @classmethod
    def empty(cls, rows: int, dtype: type) -> "Ragged":
        """Return this many rows with no values."""
        return cls(np.zeros(rows + 1, np.int64), np.empty(0, dtype))

    @classmethod
    def from_lengths(cls, lengths: Array, values: Array) -> "Ragged":
        """Cut the values into consecutive rows of these lengths."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(offsets, values)

    @classmethod
    def grouped(cls, groups: Array, count: int, values: Array) -> "Ragged":
        """Collect the values into `count` rows of int32, by each value's group. Negative values are left out."""
        return cls(*_grouped(groups, count, values))

    @property
    def lengths(self) -> Array:
        """[rows] The number of values in each row."""
        lengths: Array = self.offsets[1:] - self.offsets[:-1]
        return lengths

    @property
    def row_of_value(self) -> Array:
        """[values] The row that each value belongs to."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def take(self, rows: Array) -> "Ragged":
        """Return the rows at these positions, in that order."""
        offsets, positions = _gather_positions(self.offsets, rows)
        return Ragged(offsets, self.values[positions])

    def padded(self, rows: Array | None = None) -> Array:
        """Return these rows, or all rows, as a matrix [rows, longest row] that is padded with zeros."""
        return _padded(self.offsets, self.values, np.arange(len(self.offsets) - 1) if rows is None else rows)
