"""Running sums over groups of rows. Their size depends on the number of groups, and never on the number of rows."""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel


@kernel
def add_rows(sums: Array, group: Array, table: Array, row: Array, scale: Array) -> None:
    """Add `scale[i]` times `table[row[i]]` to `sums[group[i]]`, for each i."""
    for entry in range(len(group)):
        target, source, factor = sums[group[entry]], table[row[entry]], scale[entry]
        for column in range(len(source)):
            target[column] += factor * source[column]


class CrossProducts:
    """For each group, the sums of several terms over its rows, and of their products in pairs."""

    def __init__(self, groups: int, terms: int) -> None:
        self.sums = np.zeros((groups, terms))
        self.products = np.zeros((groups, terms, terms))

    def add(self, terms: Array, group: Array | None) -> None:
        """Add the rows of `terms` [terms, rows] to their groups. With no `group`, all belong to group 0."""
        parts = [(0, terms)]
        if group is not None:
            order = np.argsort(group, kind="stable")
            numbers, starts = np.unique(group[order], return_index=True)
            parts = list(zip(numbers.tolist(), np.split(terms[:, order], starts[1:], axis=1), strict=True))
        for number, part in parts:
            self.sums[number] += part.sum(axis=1)
            self.products[number] += np.einsum("ik,jk->ij", part, part)
