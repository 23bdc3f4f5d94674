"""Open impressions as stored: for each shard, one segment a checkpoint, holding only what is new."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stream_bandit.columns.bundle import nest, pack, section, unpack
from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.hashing import mix
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import KeyIndex
from stream_bandit.engine.impressions import take_impressions
from stream_bandit.engine.rules.caps import needed_until
from stream_bandit.engine.rules.terms import Terms

_ROWS_PER_BATCH = 500_000


class Restored(NamedTuple):
    """The "ad" and "terms" columns hold keys. `terms` spells out the latter."""

    impressions: list[Arrays]
    sightings: list[Arrays]
    terms: list[Arrays]


def _runs(batches: list[Arrays]) -> Iterator[Arrays]:
    """The batches joined into fewer, each small enough to be one value in the database."""
    start = rows = 0
    for end, batch in enumerate(batches, 1):
        rows += len(batch["key"])
        if rows >= _ROWS_PER_BATCH or end == len(batches):
            yield _joined(batches[start:end])
            start, rows = end, 0


def _joined(batches: list[Arrays]) -> Arrays:
    """A segment whose impressions were all free has no "terms" column."""
    if any("terms" in batch for batch in batches):
        batches = [b if "terms" in b else {**b, "terms": np.zeros(len(b["key"]), np.uint64)} for b in batches]
    return concatenate(batches)


def _with_terms(impressions: Arrays, terms: Terms) -> dict[str, Arrays]:
    if not (numbers := impressions.pop("terms")).any():
        return {"impressions": impressions}
    return {"impressions": {**impressions, "terms": terms.keys[numbers]}, "terms": terms.export(np.unique(numbers))}


def _rows_by_shard(batch: Arrays, shards: Collection[int]) -> Iterator[tuple[int, Array]]:
    order = np.argsort(batch["shard"], kind="stable")
    ends = np.cumsum(np.bincount(batch["shard"]))
    for shard, rows in enumerate(np.split(order, ends[:-1])):
        if len(rows) and shard in shards:
            yield shard, rows


def to_segments(
    impressions: list[Arrays],
    marks: list[Arrays],
    sightings: list[Arrays],
    ad_keys: Array,
    terms: Terms,
    shards: Collection[int],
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
        own[-1].update(_with_terms(part, terms) if kind == "impressions" else {kind: part})
    segments = []
    for shard, own in bundles.items():
        newest = max(int(part["time"].max()) for bundle in own for part in bundle.values() if "time" in part)
        # The time is part of a segment's key, so the pieces of a long one each take the next millisecond.
        segments += [(shard, newest + at, pack(nest(**bundle))) for at, bundle in enumerate(own)]
    # Frequency caps outlast the click window, so these have segments of their own, dated by when they can go.
    taken = {segment[:2] for segment in segments}
    for batch in _runs(sightings):
        batch["ad"] = ad_keys[batch["ad"]]
        for shard, rows in _rows_by_shard(batch, shards):
            part = take(batch, rows)
            until = int(needed_until(part).max())
            while (shard, until) in taken:
                until += 1
            taken.add((shard, until))
            segments.append((shard, until, pack(nest(sightings=part))))
    return segments


def _identities(batch: Arrays) -> Array:
    identities: Array = batch["key"] ^ mix(batch["time"].view(np.uint64)) ^ batch["shard"].astype(np.uint64)
    return identities


def from_segments(segments: Iterable[bytes], horizon: int) -> Restored:
    """The impressions from the horizon on, with their marks, and what frequency caps still need."""
    batches: list[Arrays] = []
    pending: list[Arrays] = []
    marks: list[Arrays] = []
    sightings: list[Arrays] = []
    terms: list[Arrays] = []
    rows = 0
    for data in segments:
        arrays, _ = unpack(data)
        for name, parts in (("marks", marks), ("sightings", sightings), ("terms", terms)):
            if part := section(arrays, name):
                parts.append(part)
        if part := section(arrays, "impressions"):
            pending.append(part)
            rows += len(part["key"])
        if rows >= _ROWS_PER_BATCH:
            batches.append(_joined(pending))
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
    return Restored(batches, list(_runs(sightings)), [concatenate(terms)] if terms else [])
