"""Takes a checkpoint of a tenure: quickly on the serving thread, with the heavy part left for another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from uuid import uuid4

import numpy as np

from stream_bandit.columns.bundle import pack
from stream_bandit.engine.rules.lease import LeaseClaim
from stream_bandit.engine.snapshot import ordered_state
from stream_bandit.service.segments import to_segments
from stream_bandit.service.tenure import Tenure
from stream_bandit.store import Checkpoint, LastSeen, ShardCheckpoint


@dataclass(frozen=True)
class Capture:
    token: str
    seen: LastSeen  # what the database must still hold for this to follow on from it
    ticket: int  # it may be stored once the outbox has delivered this
    request_offsets: dict[int, int]
    is_empty: bool
    build: Callable[[], Checkpoint]
    lease_claim: LeaseClaim | None


def record_positions(tenure: Tenure) -> None:
    answered = tenure.answered.by_shard(tenure.requests.next_offsets)
    for feed in tenure.events:
        feed.record(tenure.positions)
    for shard, position in tenure.positions.items():
        position.topic_ids = {role: extent.topic_id for role, extent in tenure.extents.items()}
        position.requests = tenure.requests.next_offsets[shard]
        position.decisions = tenure.outbox.next_offsets[shard]
        position.answered = answered[shard]


def capture(tenure: Tenure) -> Capture:
    """Hands over everything unsaved, so a capture that is not empty must be stored, or the tenure doubted."""
    bandit, journal, catalog = tenure.bandit, tenure.journal, tenure.catalog
    bandit.settle()
    record_positions(tenure)
    lag = tenure.requests.lag(tenure.extents["requests"].ends)
    offsets = dict(tenure.requests.next_offsets)
    shards = [
        ShardCheckpoint(shard, position.to_bytes(), offsets[shard], lag.get(shard, 0))
        for shard, position in tenure.positions.items()
    ]
    counts = dict(bandit.counts - tenure.saved_counts)
    tenure.saved_counts = bandit.counts.copy()
    impressions, journal.impressions = journal.impressions, []
    marks, journal.marks = journal.marks, []
    sightings, journal.sightings = journal.sightings, []
    unserved, journal.unserved = journal.unserved, []
    evidence = bandit.ledger.take_changes()
    claim = tenure.leasing.claim(len(shards) / len(tenure.extents["requests"].ends))
    changed_ads, catalog_position = catalog.unsaved or {}, None
    if catalog.unsaved is not None:
        catalog.unsaved = {}
        catalog_position = tenure.extents["catalog"].topic_id, catalog.next_offsets[0]

    shard_count = min(len(tenure.extents[role].ends) for role in ("requests", "decisions"))
    horizon, token, time = bandit.join.horizon, uuid4().hex, tenure.around.clock.now_ms()
    event_time = bandit.clock.now
    arrays, notes = ordered_state(bandit)
    window = bandit.join.window
    notes["windows"] = [(window.ms, bandit.join.impressions.newest), (window.former_ms, window.former_until)]
    state = pack(arrays, {**notes, "horizon": horizon, "options": bandit.options.model_dump()})
    ad_keys = bandit.catalog.index.keys.copy()
    terms = bandit.catalog.terms  # It is only ever added to, so another thread may read it.
    touched = np.union1d(evidence["ads/keys"], evidence["books/keys"])
    ad_ids = bandit.catalog.ids[bandit.catalog.index.find(touched)]

    @cache  # It uses up the journal's batches, and a failed write is tried again.
    def build() -> Checkpoint:
        return Checkpoint(
            token=token,
            time=time,
            shards=shards,
            state=state,
            segments=to_segments(impressions, marks, unserved, sightings, ad_keys, terms, offsets, event_time),
            horizon=horizon,
            evidence=evidence,
            ad_ids=dict(zip(touched.tolist(), ad_ids.tolist(), strict=True)),
            counts=counts,
            catalog=changed_ads,
            catalog_position=catalog_position,
            lease_claim=claim,
            shard_count=shard_count,
        )

    is_empty = not (counts or changed_ads or marks or any(len(array) for array in evidence.values()))
    is_empty &= not tenure.leasing.is_worth_storing(claim)
    return Capture(token, tenure.last_seen(), tenure.outbox.ticket(), offsets, is_empty, build, claim)
