"""Dense tables over the most used ads and features, and how requests find their place in them."""

import numpy as np

from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.columns.key_index import bucket_of, group_equal
from stream_bandit.evidence import TRIES, Evidence, Groups


def highest(values: Array, most: int) -> Array:
    """The positions of the `most` highest values, in order of position."""
    if len(values) <= most:
        return np.arange(len(values))
    # A partition is slow when most values are equal, as they are in a large catalog of untried ads.
    cutoff = np.sort(values)[-most]
    above = np.flatnonzero(values > cutoff)
    return np.sort(np.append(above, np.flatnonzero(values == cutoff)[: most - len(above)]))


@kernel
def _places(known: Array, wanted: Array) -> Array:
    size = 4
    while size < 4 * len(known):
        size *= 2
    buckets, found = np.full(size, -1, np.int32), np.empty(len(wanted), np.int64)
    for at in range(len(known)):
        buckets[bucket_of(buckets, known, known[at])] = at
    for at in range(len(wanted)):
        found[at] = buckets[bucket_of(buckets, known, wanted[at])]
    return found


def places(known: Array, wanted: Array) -> Array:
    """Where each wanted key is among the known ones, or -1, which tables answer with a spare last entry."""
    return _places(known.astype(np.uint64), wanted.astype(np.uint64).ravel()).reshape(wanted.shape)


def columns_of(ads: Array, catalog_size: int) -> Array:
    """For every ad, its place among `ads`, or the spare one after them."""
    columns = np.full(catalog_size, len(ads), np.uint32)
    columns[ads] = np.arange(len(ads))
    return columns


def known_features(evidence: Evidence, most: int) -> tuple[Array, Array]:
    """The commonest features that tell requests apart, sorted, and the share of requests that has each."""
    _, features, sums = evidence.cells()
    group, first = group_equal(features.astype(np.uint64))
    shares = np.bincount(group, sums[:, TRIES]) / max(1, evidence.counts()[0].sum())
    telling = np.flatnonzero((shares > 0) & (shares < 0.999))
    kept = telling[highest(shares[telling], most)]
    kept = kept[np.argsort(features[first[kept]])]
    return features[first[kept]], shares[kept]


def by_name(features: Array) -> Array:
    """[features, names] 1 where the feature has that name."""
    names = features >> 16
    membership: Array = (names[:, None] == np.unique(names)).astype(float)
    return membership


@kernel
def _add_up(base: Array, table: Array, columns: Array, rows: Array, ads: Array) -> Array:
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


def add_up(base: Array, table: Array, columns: Array, rows: Array, groups: Groups) -> Array:
    """[groups, width] each ad's base, plus its column of the float32 table over the group's rows (-1: none)."""
    return _add_up(base, table, columns, rows, groups.ads)
