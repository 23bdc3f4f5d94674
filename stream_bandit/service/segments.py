"""Open impressions as stored: for each shard, one segment a checkpoint, holding only what is new."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from stream_bandit.columns.bundle import nest, pack, section, unpack
from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.impressions import take_impressions

_ROWS_PER_BATCH = 500_000


def _runs(batches: list[Arrays]) -> Iterator[Arrays]:
    """The batches joined into fewer, each small enough to be one value in the database."""
    start = rows = 0
    for end, batch in enumerate(batches, 1):
        rows += len(batch["key"])
        if rows >= _ROWS_PER_BATCH or end == len(batches):
            yield concatenate(batches[start:end])
            start, rows = end, 0


def _rows_by_shard(batch: Arrays, shards: Collection[int]) -> Iterator[tuple[int, Array]]:
    order = np.argsort(batch["shard"], kind="stable")
    ends = np.cumsum(np.bincount(batch["shard"]))
    for shard, rows in enumerate(np.split(order, ends[:-1])):
        if len(rows) and shard in shards:
            yield shard, rows


def to_segments(
    impressions: list[Arrays], marks: list[Arrays], ad_keys: Array, shards: Collection[int]
) -> list[tuple[int, int, bytes]]:
    """Each segment's shard, newest time and bytes. Ads are stored by key, since slots differ between workers."""
    parts: list[tuple[int, str, Arrays]] = []
    for batch in _runs(impressions):
        batch["ad"] = ad_keys[batch["ad"]]
        parts += [(s, "impressions", take_impressions(batch, rows)) for s, rows in _rows_by_shard(batch, shards)]
    for batch in _runs(marks):
        parts += [(shard, "marks", take(batch, rows)) for shard, rows in _rows_by_shard(batch, shards)]
    bundles: dict[int, list[dict[str, Arrays]]] = {}
    for shard, kind, part in parts:
        own = bundles.setdefault(shard, [{}])
        if kind in own[-1]:
            own.append({})
        own[-1][kind] = part
    segments = []
    for shard, own in bundles.items():
        newest = max(int(part["time"].max()) for bundle in own for part in bundle.values())
        # The time is part of a segment's key, so the pieces of a long one each take the next millisecond.
        segments += [(shard, newest + at, pack(nest(**bundle))) for at, bundle in enumerate(own)]
    return segments


def _identities(batch: Arrays) -> Array:
    identities: Array = batch["key"] ^ mix(batch["time"].view(np.uint64)) ^ batch["shard"].astype(np.uint64)
    return identities


def from_segments(segments: Iterable[bytes], horizon: int) -> list[Arrays]:
    """The impressions from the horizon on, with their marks, in batches whose "ad" column holds keys."""
    batches: list[Arrays] = []
    pending: list[Arrays] = []
    marks: list[Arrays] = []
    rows = 0
    for data in segments:
        arrays, _ = unpack(data)
        if part := section(arrays, "marks"):
            marks.append(part)
        if part := section(arrays, "impressions"):
            pending.append(part)
            rows += len(part["key"])
        if rows >= _ROWS_PER_BATCH:
            batches.append(concatenate(pending))
            pending, rows = [], 0
    batches += _runs(pending)

    if marks:
        marked = concatenate(marks)
        index = KeyIndex()
        numbers = index.add(_identities(marked))
        flags = np.zeros(len(index) + 1, np.uint8)
        np.bitwise_or.at(flags, numbers, marked["marks"])
        for batch in batches:
            batch["marks"] |= flags[index.find(_identities(batch))]
    for at, batch in enumerate(batches):
        if batch["time"].min() < horizon:
            batches[at] = take_impressions(batch, np.flatnonzero(batch["time"] >= horizon))
    return batches
