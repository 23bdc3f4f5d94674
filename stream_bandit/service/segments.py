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

_ROWS_PER_BATCH = 100_000
_AHEAD_MS = 60_000


class Restored(NamedTuple):
    """The "ad" and "terms" columns hold keys. `terms` spells out the latter."""

    impressions: list[Arrays]
    unserved: list[Arrays]
    sightings: list[Arrays]
    terms: list[Arrays]


def _runs(batches: list[Arrays]) -> Iterator[Arrays]:
    """The batches joined into fewer, of a size that is cheap to copy. Empties the list, to free them as it goes."""
    batches.reverse()
    while batches:
        run, rows = [], 0
        while batches and rows < _ROWS_PER_BATCH:
            run.append(batches.pop())
            rows += len(run[-1]["key"])
        yield _joined(run)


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


def _rows_by_segment(batch: Arrays, shards: Collection[int], now: int) -> Iterator[tuple[tuple[int, bool], Array]]:
    """A segment is kept for as long as its newest row, so rows dated ahead get their own."""
    for shard, rows in _rows_by_shard(batch, shards):
        ahead = batch["time"][rows] > now + _AHEAD_MS
        for is_ahead, part in ((False, rows[~ahead]), (True, rows[ahead])):
            if len(part):
                yield (shard, is_ahead), part


def to_segments(
    impressions: list[Arrays],
    marks: list[Arrays],
    unserved: list[Arrays],
    sightings: list[Arrays],
    ad_keys: Array,
    terms: Terms,
    shards: Collection[int],
    now: int,
) -> list[tuple[int, int, bytes]]:
    """Each segment's shard, newest time and bytes. Ads are stored by key, since slots differ between workers."""

    def parts() -> Iterator[tuple[tuple[int, bool], str, Arrays]]:
        for batch in _runs(impressions):
            batch["ad"] = ad_keys[batch["ad"]]
            for place, rows in _rows_by_segment(batch, shards, now):
                yield place, "impressions", take_impressions(batch, rows)
        for kind, batches in (("marks", marks), ("unserved", unserved)):
            for batch in _runs(batches):
                yield from ((place, kind, take(batch, rows)) for place, rows in _rows_by_segment(batch, shards, now))

    bundles: dict[tuple[int, bool], list[dict[str, Arrays]]] = {}
    for place, kind, part in parts():
        own = bundles.setdefault(place, [{}])
        if kind in own[-1]:
            own.append({})
        own[-1].update(_with_terms(part, terms) if kind == "impressions" else {kind: part})
    segments: dict[tuple[int, int], bytes] = {}

    def add(shard: int, until: int, bundle: dict[str, Arrays]) -> None:
        # The time is part of a segment's key, so the pieces of a long one each take the next millisecond.
        while (shard, until) in segments:
            until += 1
        segments[shard, until] = pack(nest(**bundle))

    for (shard, _), own in bundles.items():
        newest = max(int(part["time"].max()) for bundle in own for part in bundle.values() if "time" in part)
        while own:  # Each is freed once packed, so that a checkpoint is in memory only once.
            add(shard, newest, own.pop(0))
    # Frequency caps outlast the click window, so these have segments of their own, dated by when they can go.
    for batch in _runs(sightings):
        batch["ad"] = ad_keys[batch["ad"]]
        for shard, rows in _rows_by_shard(batch, shards):
            part = take(batch, rows)
            add(shard, int(needed_until(part).max()), {"sightings": part})
    return [(*key, data) for key, data in segments.items()]


def _identities(batch: Arrays) -> Array:
    identities: Array = batch["key"] ^ mix(batch["time"].view(np.uint64)) ^ batch["shard"].astype(np.uint64)
    return identities


def from_segments(segments: Iterable[bytes], horizon: int) -> Restored:
    """The impressions from the horizon on, with their marks, and what retries and frequency caps still need."""
    batches: list[Arrays] = []
    pending: list[Arrays] = []
    marks: list[Arrays] = []
    unserved: list[Arrays] = []
    sightings: list[Arrays] = []
    terms: list[Arrays] = []
    rows = 0
    for data in segments:
        arrays, _ = unpack(data)
        for name, parts in (("marks", marks), ("unserved", unserved), ("sightings", sightings), ("terms", terms)):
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
    return Restored(batches, list(_runs(unserved)), list(_runs(sightings)), [concatenate(terms)] if terms else [])
