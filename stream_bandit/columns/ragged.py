"""Rows of differing length, stored end to end."""

from typing import NamedTuple

import numpy as np

from stream_bandit.columns.kernel import Array, kernel


@kernel
def gather_positions(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """The offsets of the given slices laid end to end, and where each of their items comes from."""
    offsets = np.zeros(len(starts) + 1, np.int64)
    for row in range(len(starts)):
        offsets[row + 1] = offsets[row] + lengths[row]
    positions = np.empty(offsets[-1], np.int64)
    for row in range(len(starts)):
        for item in range(lengths[row]):
            positions[offsets[row] + item] = starts[row] + item
    return offsets, positions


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

    @property
    def lengths(self) -> Array:
        lengths: Array = self.offsets[1:] - self.offsets[:-1]
        return lengths

    @property
    def row_of_value(self) -> Array:
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def take(self, rows: Array) -> "Ragged":
        offsets, positions = gather_positions(self.offsets[rows], self.lengths[rows])
        return Ragged(offsets, self.values[positions])

    def padded(self) -> Array:
        """A matrix with a row for each row, filled out with zeros."""
        lengths = self.lengths
        matrix = np.zeros((len(lengths), lengths.max(initial=0)), self.values.dtype)
        matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = self.values
        return matrix
