"""Takes over shards, in four steps:

1. Claim them in the database, which fences out their former owners.
2. Load their checkpoints.
3. Replay the decisions that were written after those checkpoints.
4. Resume reading requests and events.
"""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import dataclass
from threading import Event
from typing import TypeVar

import numpy as np

from stream_bandit import wire
from stream_bandit.columns.hashing import keys_of
from stream_bandit.engine import AFTER_TIME, Ad, State, ad_keys_in, parse_ad, read_checkpoint
from stream_bandit.errors import DamagedState
from stream_bandit.kafka.broker import Messages
from stream_bandit.kafka.feed import Feed
from stream_bandit.logs import log
from stream_bandit.service.position import EventOffsets, OffsetChecker, Position
from stream_bandit.service.session import Session
from stream_bandit.service.watermark import Watermark
from stream_bandit.settings import Role
from stream_bandit.store import EvidenceDelta, LastSeen, LogEntry, Store, StoredShard

_ADS_PER_STEP = 10_000
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Loaded:
    """What steps 1 and 2 read from the database. The dicts are by shard."""

    epochs: dict[int, int]
    checkpoints: dict[int, str | None]
    server: str
    positions: dict[int, Position]
    states: list[State]  # One for each checkpoint that the shards point to.
    evidence: EvidenceDelta | None  # This is None if the shards join a session that has the evidence already.
    lost_changes: list[LogEntry]
    ads: list[Ad]  # This is empty if the session has them already.
    catalog_position: tuple[str | None, int]

    @property
    def for_new_session(self) -> bool:
        return self.evidence is not None


def load(
    store: Store,
    owner: str,
    shards: Collection[int],
    held: Mapping[int, int],
    for_new_session: bool,
    model_changes: Collection[LogEntry],
    abandoned: Event,
) -> Loaded:
    """Run steps 1 and 2. They touch only the database, so shards that are already owned go on serving meanwhile.

    `held` has those shards' epochs, and `model_changes` has the entries that the evidence log should still hold. Raises
    CancelledError soon after `abandoned` is set.
    """

    def unless_abandoned(items: Iterable[_Item]) -> Iterator[_Item]:
        for item in items:
            if abandoned.is_set():
                raise CancelledError
            yield item

    claim = store.claim(shards, owner, held)  # Step 1. The rest is step 2.
    try:
        states = []
        for token in dict.fromkeys(stored.checkpoint for stored in claim.shards if stored.checkpoint):
            if token not in claim.states:
                raise DamagedState("Its row in bandit_checkpoints is missing.")
            of_shards = [stored.shard for stored in claim.shards if stored.checkpoint == token]
            with closing(store.segments(of_shards)) as segments:
                state = read_checkpoint(claim.states[token], unless_abandoned(segments))
            states.append({**state, "catalog/ad_ids": store.ad_ids(ad_keys_in(state))})
        positions = {stored.shard: _position_of(stored) for stored in claim.shards}
        evidence = store.read_evidence() if for_new_session else None
    except DamagedState as error:
        raise DamagedState(
            f"Cannot open the checkpoint of shards {sorted(shards)}. {error} Nothing was changed. "
            "Damaged state can be restored from a backup of the database: later events are then read from Kafka."
        ) from None
    records, catalog_offset = store.catalog()
    ads = [parse_ad(record) for record in unless_abandoned(records.values())] if for_new_session else []
    lost = store.lost(model_changes)
    epochs = {stored.shard: stored.epoch for stored in claim.shards}
    tokens = {stored.shard: stored.checkpoint for stored in claim.shards}
    # This took several transactions. They agree if the claim still stands, since a rewind to before it would undo it.
    store.verify(LastSeen(owner, epochs, tokens, LogEntry(), claim.server))
    catalog_position = claim.catalog_topic_id, catalog_offset
    return Loaded(epochs, tokens, claim.server, positions, states, evidence, lost, ads, catalog_position)


def _position_of(stored: StoredShard) -> Position:
    position = Position() if stored.position is None else Position.from_bytes(stored.position)
    if stored.checkpoint is not None:
        return position
    # A new shard has no impressions, so it needs no clicks from before it appeared.
    events = {role: EventOffsets(resume=offsets.resume) for role, offsets in position.events.items()}
    new = Position({role: topic_id for role, topic_id in position.topic_ids.items() if role in events})
    new.events.update(events)
    return new


def resume(session: Session, loaded: Loaded, checker: OffsetChecker) -> Generator[None]:
    """Run steps 3 and 4, yielding often so that the worker can stay in the group however long they take.

    Until this is exhausted, the session must not serve or be checkpointed.
    """
    yield from _restore(session, loaded, checker)
    yield from _replay(session, loaded.positions, checker)
    _resume_requests(session, loaded, checker)


def _restore(session: Session, loaded: Loaded, checker: OffsetChecker) -> Iterator[None]:
    """Put what was loaded into the session, and point the catalog and event feeds at the checkpoints' offsets."""
    if loaded.evidence is None:
        for feed in session.events:
            feed.assign_new_partitions(checker.topics[feed.role])
        session.record_positions()
        # The feeds go back below, so the pending events are dropped here and read again.
        session.core.advance(session.metrics.watermarks._replace(arrivals=AFTER_TIME))
    else:
        session.topics = checker.topics
        session.add_evidence(loaded.evidence)
    yield from _resume_catalog(session, loaded, checker)
    for state in loaded.states:
        yield from session.core.restore(state)
    decisions = checker.topics["decisions"]
    for shard, token in loaded.checkpoints.items():
        if token is None and decisions.ends[shard] > decisions.starts[shard]:
            # The shard has served before, and the database may have lost the record of when it first did.
            loaded.positions[shard] = Position()
    session.checkpoints.update(loaded.checkpoints)
    session.positions.update(loaded.positions)
    for feed in session.events:
        for position in loaded.positions.values():
            _resume_events(feed.role, position, checker)
        feed.start(session.positions)


def _resume_catalog(session: Session, loaded: Loaded, checker: OffsetChecker) -> Iterator[None]:
    feed = session.catalog
    if loaded.for_new_session or 0 in loaded.epochs:
        topic_id, saved = loaded.catalog_position
        offset = checker.offset("catalog", 0, saved if topic_id else None, topic_id)
        feed.assign({0: offset})
        for start in range(0, len(loaded.ads), _ADS_PER_STEP):
            session.core.update_catalog({ad.ad_id: ad for ad in loaded.ads[start : start + _ADS_PER_STEP]})
            yield
        if loaded.for_new_session:
            feed.applied = offset
        if 0 in loaded.epochs:
            feed.unsaved = {}
    with suppress(wire.RegistryUnavailable):  # The rest is read while serving, once its schema can be fetched.
        yield from feed.handle_until(checker.topics["catalog"].ends)


def _resume_events(role: Role, position: Position, checker: OffsetChecker) -> None:
    """Check a shard's saved offsets in one topic of events, and replace them with those to resume from."""
    topic_id, saved = position.topic_ids.get(role), position.events[role]
    # Without an id, the offsets are from before the topic was last switched off.
    read, resume = (dict(enumerate(offsets if topic_id else [])) for offsets in (saved.read, saved.resume))
    checked = position.events[role] = EventOffsets(counted=saved.counted)
    for partition, start in enumerate(checker.topics[role].starts):
        if checker.is_replaced(role, partition, read.get(partition), topic_id):
            resume.pop(partition, None)
            checked.counted = checked.counted[:0]
        checked.resume.append(max(start, resume.get(partition, start)))
        checked.read.append(max(checker.offset(role, partition, read.get(partition), topic_id), checked.resume[-1]))


def _replay(session: Session, positions: dict[int, Position], checker: OffsetChecker) -> Iterator[None]:
    """Step 3: apply the decisions written since the checkpoints, without choosing their ads again."""
    context = session.context
    checkpointed = np.zeros(max(positions) + 1, np.int64)
    offsets = {}
    for shard, position in positions.items():
        checkpointed[shard] = position.requests or 0
        offsets[shard] = checker.offset("decisions", shard, position.decisions, position.topic_ids.get("decisions"))
        if position.answered:
            session.answered.add(**position.answered)

    def apply(messages: Messages) -> None:
        decoded = context.codec.decode("decision", messages.values)
        if decoded.rejected:
            log.warning("decisions_unreadable", count=len(decoded.rejected), cause=decoded.rejected[0][1])
        records, shards = decoded.records, messages.partitions[decoded.rows].astype(np.int16)
        request_offsets = records["request_offset"].to_numpy()
        # A former owner that wrote late repeats requests. Only the first decision in the log counts.
        rows = np.flatnonzero(request_offsets >= checkpointed[shards])
        rows = rows[session.answered.add(shards[rows], request_offsets[rows], keys_of(records["request_id"])[rows])]
        records = records.take(rows)
        requests = wire.requests_of(records)
        requests.shard = shards[rows]
        session.core.replay(requests, wire.logged_decisions(records))

    ends = checker.topics["decisions"].ends
    if any(offset < ends[shard] for shard, offset in offsets.items()):
        with closing(Feed(context.broker.reader("decisions"), apply, context.settings.batch_size)) as feed:
            feed.assign(offsets)
            yield from feed.handle_until(ends)
            offsets = feed.next_offsets
    session.outbox.next_offsets.update(offsets)


def _resume_requests(session: Session, loaded: Loaded, checker: OffsetChecker) -> None:
    """Step 4: read requests from the checkpoints' offsets. Those that the replay found answered will be skipped."""
    topic, offsets = checker.topics["requests"], {}
    answered = session.answered.by_shard(
        {**session.requests.next_offsets, **{shard: p.requests or 0 for shard, p in loaded.positions.items()}}
    )
    for shard, position in loaded.positions.items():
        known = int(np.count_nonzero(answered[shard]["offset"] < topic.starts[shard]))
        offsets[shard] = checker.offset("requests", shard, position.requests, position.topic_ids.get("requests"), known)
    session.epochs.update(loaded.epochs)
    session.requests.assign(offsets)
    session.watermark = Watermark(session.core, session.requests, session.events, session.context.clock)
