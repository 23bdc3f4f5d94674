"""Dense tables over the most used ads and features, and the look-ups that lead from a request into them.

A table has a row for each known feature and a column for each modelled ad. One spare last column serves all the
other ads, and the position -1, which a failed look-up returns, reads that column too.
"""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import bucket_of, group_equal
from stream_bandit.evidence import TRIES, Evidence, Groups


def top_positions(values: Array, most: int) -> Array:
    """Return the positions of the `most` highest values, in increasing order. Ties go to the earlier position."""
    if len(values) <= most:
        return np.arange(len(values))
    # A partition is slow when most values are equal, as they are in a large catalog of untried ads.
    cutoff = np.sort(values)[-most]
    above = np.flatnonzero(values > cutoff)
    return np.sort(np.append(above, np.flatnonzero(values == cutoff)[: most - len(above)]))


@kernel
def _find_positions(known: Array, wanted: Array) -> Array:
    size = 4
    while size < 4 * len(known):
        size *= 2
    buckets, found = np.full(size, -1, np.int32), np.empty(len(wanted), np.int64)
    for at in range(len(known)):
        buckets[bucket_of(buckets, known, known[at])] = at
    for at in range(len(wanted)):
        found[at] = buckets[bucket_of(buckets, known, wanted[at])]
    return found


def find_positions(known: Array, wanted: Array) -> Array:
    """Return the last position of each wanted key among the known keys, or -1, in the shape of `wanted`."""
    return _find_positions(known.astype(np.uint64), wanted.astype(np.uint64).ravel()).reshape(wanted.shape)


def table_columns(modelled: Array, catalog_size: int) -> Array:
    """Return every ad's column, [catalog_size], in a table over the `modelled` ad indexes and a spare column."""
    columns = np.full(catalog_size, len(modelled), np.uint32)
    columns[modelled] = np.arange(len(modelled))
    return columns


def commonest_features(evidence: Evidence, most: int) -> tuple[Array, Array]:
    """Return up to `most` of the commonest request features, sorted, and the share of tries that has each.

    A feature that nearly every request has tells requests apart no better than none, and is left out.
    """
    _, features, sums = evidence.cells()
    group, first = group_equal(features.astype(np.uint64))
    shares = np.bincount(group, sums[:, TRIES]) / max(1, evidence.counts()[0].sum())
    informative = np.flatnonzero((shares > 0) & (shares < 0.999))
    kept = informative[top_positions(shares[informative], most)]
    kept = kept[np.argsort(features[first[kept]])]
    return features[first[kept]], shares[kept]


def name_indicators(features: Array) -> Array:
    """Return a matrix [features, names] that is 1 where the feature has that name, as geo=de has the name geo."""
    names = features >> 16
    indicators: Array = (names[:, None] == np.unique(names)).astype(float)
    return indicators


@kernel
def _sum_terms(base: Array, table: Array, columns: Array, rows: Array, ads: Array) -> Array:
    result, total = np.empty(ads.shape, np.float32), np.empty(table.shape[1], np.float32)
    for group in range(len(ads)):
        for column in range(len(total)):
            total[column] = 0
        for at in range(rows.shape[1]):
            row = rows[group, at]
            if row >= 0:
                for column in range(len(total)):
                    total[column] += table[row, column]
        for entry in range(ads.shape[1]):
            ad = np.uint32(ads[group, entry])
            result[group, entry] = base[ad] + total[columns[ad]]
    return result


def sum_terms(base: Array, table: Array, columns: Array, rows: Array, groups: Groups) -> Array:
    """Return base[ad] plus the sum of table[row, columns[ad]] over the group's rows, for each entry [groups, width].

    `base` and `columns` are [ads], `table` is float32, and `rows` is [groups, any number], where -1 adds nothing.
    """
    return _sum_terms(base, table, columns, rows, groups.ads)
