"""Takes over shards: 1. claim them, 2. load their checkpoints, 3. replay later decisions, 4. read on."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import dataclass
from threading import Event
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import structlog

from stream_bandit import wire
from stream_bandit.columns.bundle import section, unpack
from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine.ad import Ad, parse_ad
from stream_bandit.engine.batches import NO_AD, REASON_NAMES, Choices
from stream_bandit.engine.snapshot import load_ordered_state
from stream_bandit.errors import DamagedState
from stream_bandit.service.broker import Messages
from stream_bandit.service.capture import record_positions
from stream_bandit.service.feed import Feed
from stream_bandit.service.position import Position, Resumption
from stream_bandit.service.segments import Restored, from_segments
from stream_bandit.service.tenure import Tenure
from stream_bandit.service.watermark import Watermark
from stream_bandit.settings import Role
from stream_bandit.store import Change, LastSeen, News, Store, StoredShard

log = structlog.get_logger()

_ADS_PER_STEP = 10_000
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class _SavedState:
    """What one checkpoint holds for the claimed shards that point to it."""

    arrays: Arrays
    notes: dict[str, Any]
    restored: Restored


@dataclass(frozen=True)
class Loaded:
    epochs: dict[int, int]
    checkpoints: dict[int, str | None]
    server: str
    positions: dict[int, Position]
    states: list[_SavedState]
    evidence: News | None  # None if the shards join a tenure that has it already
    lost_changes: list[Change]
    ads: list[Ad]  # empty if the tenure has them already
    catalog_position: tuple[str | None, int]
    ad_ids: list[str]


def load(
    store: Store,
    owner: str,
    shards: Collection[int],
    held: Mapping[int, int],
    afresh: bool,
    model_changes: Collection[Change],
    abandoned: Event,
) -> Loaded:
    """Steps 1 and 2. They touch only the database, so shards already owned go on serving meanwhile.

    `held` has those shards' epochs, and `model_changes` what the worker expects to find in the evidence log. Raises
    CancelledError soon after `abandoned` is set.
    """

    def unless_abandoned(items: Iterable[_Item]) -> Iterator[_Item]:
        for item in items:
            if abandoned.is_set():
                raise CancelledError
            yield item

    claim = store.claim(shards, owner, held)
    try:
        states = []
        for token in dict.fromkeys(stored.checkpoint for stored in claim.shards if stored.checkpoint):
            if token not in claim.states:
                raise DamagedState("Its row in bandit_checkpoints is missing.")
            arrays, notes = unpack(claim.states[token])
            of_shards = [stored.shard for stored in claim.shards if stored.checkpoint == token]
            with closing(store.segments(of_shards)) as segments:
                states.append(_SavedState(arrays, notes, from_segments(unless_abandoned(segments), notes["horizon"])))
        positions = {stored.shard: _position_of(stored) for stored in claim.shards}
        evidence = store.news(None) if afresh else None
    except DamagedState as error:
        raise DamagedState(
            f"Cannot open the checkpoint of shards {sorted(shards)}. {error} Nothing was changed. "
            "Damaged state can be restored from a backup of the database: later events are then read from Kafka."
        ) from None
    records, catalog_offset = store.catalog()
    ads = [parse_ad(record) for record in unless_abandoned(records.values())] if afresh else []
    ad_ids, lost = store.ad_ids(), store.lost(model_changes)
    epochs = {stored.shard: stored.epoch for stored in claim.shards}
    tokens = {stored.shard: stored.checkpoint for stored in claim.shards}
    # This took several transactions. They agree if the claim still stands, since a rewind to before it would undo it.
    store.verify(LastSeen(owner, epochs, tokens, Change(), claim.server))
    catalog_position = claim.catalog_topic_id, catalog_offset
    return Loaded(epochs, tokens, claim.server, positions, states, evidence, lost, ads, catalog_position, ad_ids)


def _position_of(stored: StoredShard) -> Position:
    position = Position() if stored.position is None else Position.from_bytes(stored.position)
    if stored.checkpoint is not None:
        return position
    # A new shard has no impressions, so it needs no clicks from before it appeared.
    topic_ids = {role: topic_id for role, topic_id in position.topic_ids.items() if role in ("clicks", "renders")}
    return Position(topic_ids, clicks_resume=position.clicks_resume, renders_resume=position.renders_resume)


def adopt(tenure: Tenure, loaded: Loaded, resumption: Resumption) -> Generator[None]:
    """Steps 3 and 4, a little at a time, so that the worker can stay in the group however long they take.

    Until this is exhausted, the tenure must not serve or be checkpointed.
    """
    if loaded.evidence is None:
        for feed in tenure.events:
            feed.follow(resumption.extents[feed.role])
        record_positions(tenure)
    else:
        tenure.extents = resumption.extents
        tenure.learn(loaded.evidence)
    yield from _resume_catalog(tenure, loaded, resumption)
    yield from _restore(tenure, loaded)
    decisions = resumption.extents["decisions"]
    for shard, token in loaded.checkpoints.items():
        if token is None and decisions.ends[shard] > decisions.starts[shard]:
            # The shard has served before, and the database may have lost the record of when it first did.
            loaded.positions[shard] = Position()
    tenure.checkpoints.update(loaded.checkpoints)
    tenure.positions.update(loaded.positions)
    for feed in tenure.events:
        for position in loaded.positions.values():
            _resume_events(feed.role, position, resumption)
        feed.start(tenure.positions)
    yield from _replay(tenure, loaded.positions, resumption)
    join = tenure.bandit.join
    for state in loaded.states:
        # The replayed decisions were made under the window of the checkpoint's worker, which is listed first.
        for window_ms, _ in state.notes.get("windows", ())[:1]:
            join.window.honour(window_ms, join.impressions.newest)

    extent, offsets = resumption.extents["requests"], {}
    answered = tenure.answered.by_shard(
        {**tenure.requests.next_offsets, **{shard: p.requests or 0 for shard, p in loaded.positions.items()}}
    )
    for shard, position in loaded.positions.items():
        known = int(np.count_nonzero(answered[shard]["offset"] < extent.starts[shard]))
        offsets[shard] = resumption.offset(
            "requests", shard, position.requests, position.topic_ids.get("requests"), known
        )
    tenure.epochs.update(loaded.epochs)
    tenure.requests.assign(offsets)
    tenure.watermark = Watermark(tenure.bandit, tenure.requests, tenure.events, tenure.around.clock)


def _resume_catalog(tenure: Tenure, loaded: Loaded, resumption: Resumption) -> Iterator[None]:
    catalog, feed = tenure.bandit.catalog, tenure.catalog
    afresh = loaded.evidence is not None
    catalog.slots_of(loaded.ad_ids)
    if afresh or 0 in loaded.epochs:
        topic_id, saved = loaded.catalog_position
        offset = resumption.offset("catalog", 0, saved if topic_id else None, topic_id)
        feed.assign({0: offset})
        for start in range(0, len(loaded.ads), _ADS_PER_STEP):
            catalog.upsert(loaded.ads[start : start + _ADS_PER_STEP])
            yield
        if afresh:
            feed.applied = offset
        if 0 in loaded.epochs:
            feed.unsaved = {}
    with suppress(wire.RegistryUnavailable):  # The rest is read while serving, once its schema can be fetched.
        yield from feed.pump_to(resumption.extents["catalog"].ends)


def _restore(tenure: Tenure, loaded: Loaded) -> Iterator[None]:
    bandit = tenure.bandit
    if loaded.evidence is not None and loaded.states:
        load_ordered_state(bandit, loaded.states[0].arrays, loaded.states[0].notes)
    for state in loaded.states:
        progress = section(state.arrays, "join")
        for window_ms, until in state.notes.get("windows", ()):
            bandit.join.window.honour(window_ms, until)
        # Its impressions must stay open until its own clicks have been read.
        bandit.advance(min(bandit.join.clicks_through, int(progress["clicks_through"])))
        bandit.join.keep_from(state.notes["horizon"])
        bandit.settle()
        impressions, unserved, sightings, terms = state.restored
        for batch in unserved:
            bandit.unserved.add(batch)
        for table in terms:
            bandit.catalog.terms.numbers(table)
        for batch in sightings:
            bandit.gate.sightings.append({**batch, "ad": bandit.catalog.slots_of_keys(batch["ad"])})
            yield
        while impressions:
            batch = impressions.pop(0)
            if "terms" in batch:
                batch["terms"] = bandit.catalog.terms.numbers_of_keys(batch["terms"])
            batch["ad"] = bandit.catalog.slots_of_keys(batch["ad"])
            bandit.join.adopt(batch, progress["cutoffs"], progress["gaps"])
            yield


def _resume_events(role: Role, position: Position, resumption: Resumption) -> None:
    topic_id = position.topic_ids.get(role)
    new_read, new_resume = position.offsets(role)
    # Without an id, the offsets are from before the topic was last switched off.
    read, resume = (dict(enumerate(offsets if topic_id else [])) for offsets in (new_read, new_resume))
    del new_read[:], new_resume[:]
    for partition, start in enumerate(resumption.extents[role].starts):
        if resumption.is_replaced(role, partition, read.get(partition), topic_id):
            resume.pop(partition, None)
            if role == "clicks":
                position.claimed = position.claimed[:0]
        new_resume.append(max(start, resume.get(partition, start)))
        new_read.append(max(resumption.offset(role, partition, read.get(partition), topic_id), new_resume[-1]))


def _replay(tenure: Tenure, positions: dict[int, Position], resumption: Resumption) -> Iterator[None]:
    around, bandit = tenure.around, tenure.bandit
    checkpointed = np.zeros(max(positions) + 1, np.int64)
    offsets = {}
    for shard, position in positions.items():
        checkpointed[shard] = position.requests or 0
        offsets[shard] = resumption.offset("decisions", shard, position.decisions, position.topic_ids.get("decisions"))
        if position.answered:
            tenure.answered.add(**position.answered)

    def apply(messages: Messages) -> None:
        decoded = around.codec.decode("decision", messages.values)
        if decoded.rejected:
            log.warning("decisions_unreadable", count=len(decoded.rejected), cause=decoded.rejected[0][1])
        records, shards = decoded.records, messages.partitions[decoded.rows].astype(np.int16)
        requests, request_offsets = wire.requests_of(records), records["request_offset"].to_numpy()
        requests.shard = shards
        # A former owner that wrote late repeats requests. Only the first decision in the log counts.
        rows = np.flatnonzero(request_offsets >= checkpointed[shards])
        rows = rows[tenure.answered.add(shards[rows], request_offsets[rows], requests.key[rows])]
        ad_ids = records["ad_id"].dictionary_encode()
        slots = np.append(bandit.catalog.slots_of(ad_ids.dictionary.to_pylist()), NO_AD).astype(np.int32)
        reasons = pc.index_in(records["reason"], pa.array(REASON_NAMES)).fill_null(0).to_numpy().astype(np.int8)
        choices = Choices(slots[ad_ids.indices.fill_null(-1).to_numpy()], records["propensity"].to_numpy(), reasons)
        choices = choices._replace(terms=wire.terms_of(records, bandit.catalog.terms))
        bandit.replay(requests.take(rows), choices.take(rows))

    ends = resumption.extents["decisions"].ends
    if any(offset < ends[shard] for shard, offset in offsets.items()):
        with closing(Feed(around.broker.reader("decisions"), apply, around.settings.batch_size)) as feed:
            feed.assign(offsets)
            yield from feed.pump_to(ends)
            offsets = feed.next_offsets
    tenure.outbox.next_offsets.update(offsets)
